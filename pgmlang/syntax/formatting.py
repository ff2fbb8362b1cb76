"""One layout for a program. It keeps the author's line breaks and comments, and sets every space."""

from __future__ import annotations

import re
from itertools import groupby
from typing import NamedTuple

from lark import Token

from pgmlang.errors import Source, raise_all, width
from pgmlang.syntax import layout
from pgmlang.syntax.parser import parse, tokens_of

_NAMES = frozenset({"NAME", "QUOTED_NAME"})
_OPERANDS = _NAMES | layout.CLOSERS | {"NUMBER", "NUMBERS", "STRING", "BLANK", "ALL"}
_TIGHT = frozenset({"_DOT", "_DOTS"})


class _Line(NamedTuple):
    """A table's row has a `key`, up to its colon, and its `code` is what follows."""

    indent: int
    key: str
    code: str
    comment: str


def formatted(source: Source) -> str:
    raise_all(parse(source)[1])
    text, lines = source.text, list[_Line]()
    tokens = tokens_of(text)
    heads = {statement[0].start_pos for statement in layout.statements(tokens)}
    enclosing: list[tuple[Token, int]] = []  # each open bracket, with the indent of its line
    own: list[Token] = []
    last: Token | None = None  # of the lines before
    start = 0
    for token in [*tokens, Token("_END", "\n", len(text))]:
        if token != "\n":
            own.append(token)
            continue
        comment, start = text[own[-1].end_pos if own else start : token.start_pos].strip(), (token.start_pos or 0) + 1
        indent = enclosing[-1][1] + (not own or own[0].type not in layout.CLOSERS) if enclosing else 0
        is_continued = (
            own
            and last
            and (own[0].start_pos not in heads if not enclosing else layout.continues(last, own[0], enclosing[-1][0]))
        )
        lines.append(
            _Line(
                indent + bool(is_continued), *_spaced(own, last if is_continued else None, enclosing, indent), comment
            )
        )
        own, last = [], own[-1] if own else last
    laid = [
        line
        for _, group in groupby(lines, lambda line: (bool(line.key), line.indent))
        for line in _aligned(list(group))
    ]
    return re.sub(r"\n{3,}", "\n\n", "\n".join(laid)).strip("\n") + "\n" * any(laid)


def _spaced(
    tokens: list[Token], before: Token | None, enclosing: list[tuple[Token, int]], indent: int
) -> tuple[str, str]:
    key, code, is_sign, depth = "", "", False, len(enclosing)
    is_rows = (
        bool(enclosing)
        and enclosing[-1][0].type == "LBRACE"
        and tokens[:1] != []
        and tokens[0].type not in layout.DECLARING
    )
    for token in tokens:
        kind, last = token.type, before.type if before else ""
        is_tight = (
            not code
            or last in layout.OPENERS
            or kind in (*layout.CLOSERS, "_COMMA", "_END")
            or bool((_TIGHT & {kind, last} and not token.startswith(".")) or kind in _TIGHT)
            or (is_sign and kind != "MINUS")
            or (kind == "LPAR" and last in (*_NAMES, "FACTOR"))
            or (kind in ("LSQB", "NUMBERS") and last in _OPERANDS)
            or (kind == "_COLON" and bool(enclosing) and not _declares(tokens, token))
        )
        code += " " * (not is_tight) + (
            "[" + ", ".join(n.strip() for n in token[1:-1].split(",")) + "]"
            if kind == "NUMBERS" and "\n" not in token
            else token
        )
        is_sign, before = kind in ("MINUS", "PLUS") and last not in _OPERANDS, token
        if kind == "_COLON" and is_rows and not key and len(enclosing) == depth:
            key, code = code, ""
        if kind in layout.OPENERS:
            enclosing.append((token, indent))
        elif kind in layout.CLOSERS:
            enclosing.pop()
    return key, code


def _declares(tokens: list[Token], colon: Token) -> bool:
    """Whether the colon is that of a declaration in a template's body."""
    since = [token.type for token in tokens if (token.start_pos or 0) < (colon.start_pos or 0)][::-1]
    latest = next((kind for kind in since if kind in ("VAR", "LATENT", "PARAM", "_END", "LBRACE", "_COLON")), "")
    return latest in ("VAR", "LATENT", "PARAM")


def _aligned(lines: list[_Line]) -> list[str]:
    """Rows' values start in one column, and so do the numbers of lists of one length."""
    keys, codes = max(width(line.key) for line in lines), [line.code for line in lines]
    cells = [code.split(" ") for code in codes]
    if keys and all(re.fullmatch(r"\[[-\d.e, ]+\],?", code) for code in codes) and len(set(map(len, cells))) == 1:
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        codes = [" ".join(cell.ljust(size) for cell, size in zip(row, widths, strict=True)).rstrip() for row in cells]
    laid = (
        "  " * line.indent + (line.key + " " * (keys - width(line.key) + 1)) * bool(keys) + code
        for line, code in zip(lines, codes, strict=True)
    )
    return [
        (code.rstrip() + "  " + line.comment if code.strip() else code + line.comment).rstrip()
        for code, line in zip(laid, lines, strict=True)
    ]
