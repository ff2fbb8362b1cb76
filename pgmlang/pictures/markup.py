"""Values as HTML, in which every name and state stays text."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Callable, Iterable
from html import escape
from typing import Any

from pgmlang.errors import printable

_MOST_ROWS, _MOST_ITEMS = 500, 30


def text(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ", ".join([*map(text, value[:_MOST_ITEMS]), *["..."] * (len(value) > _MOST_ITEMS)]) + "]"
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) < 1000 else f"{value:.10g}"
    return escape(
        printable({True: "true", False: "false", None: "null"}[value] if isinstance(value, bool | None) else str(value))
    )


def _rows(rows: Iterable[str], count: int) -> str:
    more = f"<tr><td>and {count - _MOST_ROWS:,} more</td></tr>" * (count > _MOST_ROWS)
    return f"<table>{''.join(f'<tr>{row}</tr>' for _, row in zip(range(_MOST_ROWS), rows, strict=False))}{more}</table>"


def table(value: Any, error: Any = None) -> str:
    if isinstance(value, list) and isinstance(error, list):
        return _rows((f"<td>{table(*pair)}</td>" for pair in zip(value, error, strict=True)), len(value))
    cell: Callable[[str, Any], str] = lambda tag, own: f"<{tag}>{table(own)}</{tag}>"  # noqa: E731
    if isinstance(value, dict):
        errors = error if isinstance(error, dict) else {}
        return _rows(
            (f"<th>{text(key)}</th><td>{table(own, errors.get(key))}</td>" for key, own in value.items()), len(value)
        )
    if (
        isinstance(value, list)
        and value
        and all(isinstance(own, dict) and own.keys() == value[0].keys() for own in value)
    ):
        body = ("".join(cell("td", item) for item in own.values()) for own in value)
        return _rows(["".join(cell("th", key) for key in value[0]), *body], len(value) + 1)
    if isinstance(value, list) and value and all(isinstance(own, list | str) for own in value):
        return _rows((f"<td>{text(own)}</td>" for own in value), len(value))
    return text(value) + (f" &plusmn; {error:.2g}" if isinstance(error, float) else "")


def image(svg: bytes) -> str:
    """As an image of its own, nothing in a picture can reach the page."""
    return f'<img alt="picture" src="data:image/svg+xml;base64,{b64encode(svg).decode()}">'
