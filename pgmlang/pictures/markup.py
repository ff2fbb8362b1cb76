"""Values as HTML, in which every name and state stays text."""

from __future__ import annotations

import json
from base64 import b64encode
from collections.abc import Iterable
from html import escape
from itertools import chain, islice
from typing import Any

from pgmlang.errors import printable
from pgmlang.pictures.tables import PrintedTable

_MOST_ROWS, _MOST_ITEMS = 500, 30


def text(value: Any) -> str:
    if isinstance(value, list):
        return "[" + ", ".join([*map(text, value[:_MOST_ITEMS]), *["..."] * (len(value) > _MOST_ITEMS)]) + "]"
    if isinstance(value, float) or (isinstance(value, int) and abs(value) > 2**53):
        return f"{value:.6g}" if abs(value) < 1000 else f"{value:.10g}"
    return json.dumps(value) if isinstance(value, bool | None) else escape(printable(str(value)))


def _rows(rows: Iterable[str], count: int) -> str:
    more = f"<tr><td>and {count - _MOST_ROWS:,} more</td></tr>" * (count > _MOST_ROWS)
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in islice(rows, _MOST_ROWS))}{more}</table>"


def laid_out(tables: list[PrintedTable]) -> str:
    more = f"and {len(tables) - _MOST_ITEMS:,} more" * (len(tables) > _MOST_ITEMS)
    return "<br>".join(map(_table, tables[:_MOST_ITEMS])) + more


def _table(cells: PrintedTable) -> str:
    def row(items: list[Any], tag: str) -> str:
        names = (f'<th style="text-align: left">{text(item)}</th>' for item in items[: cells.stub])
        numbers = (f'<{tag} style="text-align: right">{text(item)}</{tag}>' for item in items[cells.stub :])
        return "".join([*names, *numbers])

    rows = chain((row(items, "th") for items in cells.head), (row(items, "td") for items in cells.rows))
    return _rows(rows, len(cells.head) + len(cells.rows))


def table(value: Any, error: Any = None) -> str:
    if isinstance(value, list) and isinstance(error, list):
        return _rows((f"<td>{table(*pair)}</td>" for pair in zip(value, error, strict=True)), len(value))
    if isinstance(value, dict):
        errors = error if isinstance(error, dict) else {}
        rows = (f"<th>{text(key)}</th><td>{table(item, errors.get(key))}</td>" for key, item in value.items())
        return _rows(rows, len(value))
    if isinstance(value, list) and value:
        if all(isinstance(item, dict) and item.keys() == value[0].keys() for item in value):
            body = ("".join(f"<td>{table(cell)}</td>" for cell in record.values()) for record in value)
            return _rows(["".join(f"<th>{table(key)}</th>" for key in value[0]), *body], len(value) + 1)
        if all(isinstance(item, list | str) for item in value):
            return _rows((f"<td>{text(item)}</td>" for item in value), len(value))
    return text(value) + (f" &plusmn; {error:.2g}" if isinstance(error, float) else "")


def image(svg: bytes) -> str:
    """An <img> that holds the SVG, from which nothing can reach the page."""
    return f'<img alt="picture" src="data:image/svg+xml;base64,{b64encode(svg).decode()}">'
