"""Reads delimited text as a grid of strings, one row for each of its records, the empty ones included."""

import csv
import gzip
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import TextIO

import numpy as np
import polars as pl

from pgmlang import limits
from pgmlang.errors import Error
from pgmlang.ir.arrays import Ints

_SEPARATORS = "\t;|,"  # a comma is last, as it may be a decimal mark between any of the others
_SNIFFED_CHARACTERS = 1 << 20
_ENCODING_HINT = 'give its encoding, as in encoding = "cp1252" for Windows text or "utf-16" for Excel\'s Unicode text'
_PADDING = b' \t\r\v\f"'
_QUOTE, _NEWLINE = ord('"'), ord("\n")


@contextmanager
def decoding(path: Path, encoding: str | None) -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise Error(f"{path} is not {encoding or 'UTF-8'} text", None, _ENCODING_HINT) from None
    except LookupError:
        raise Error(f"there is no encoding {encoding}", None, _ENCODING_HINT) from None


@contextmanager
def opened(path: Path, encoding: str | None) -> Iterator[TextIO]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    with decoding(path, encoding), opener(path, "rt", encoding=encoding or "utf-8") as file:
        yield file


def checked(text: str, path: Path, encoding: str | None) -> str:
    if "\0" in text:
        raise Error(f"{path} holds NUL bytes, so it is not {encoding or 'UTF-8'} text", None, _ENCODING_HINT)
    return text.removeprefix("\ufeff")


def commonest(lengths: Iterable[int]) -> tuple[int, int]:
    """The most frequent length, the longest if several tie, and how often it occurs."""
    return max(Counter(lengths).items(), key=lambda pair: pair[::-1], default=(1, 0))


def sniff(text: str) -> str:
    """The separator that cuts the records into the same number of cells most often. With none, a comma."""
    sample, best, best_score = text[:_SNIFFED_CHARACTERS], ",", 0.0
    for separator in _SEPARATORS:
        try:
            lengths = [len(row) for row in islice(csv.reader(io.StringIO(sample), delimiter=separator), 200) if row]
        except csv.Error:
            continue
        length, times = commonest(lengths)
        if length > 1 and times / len(lengths) > best_score:
            best, best_score = separator, times / len(lengths)
    return best


def grid(text: str, separator: str, name: str, shift: int = 0) -> tuple[pl.DataFrame, Ints]:
    """The trimmed cells, and how many each record has. `shift` records of the file come before these."""
    hint = "is the separator right?"
    first_width = text.count(separator, 0, text.find("\n") % (len(text) + 1)) * ('"' not in text[:1000]) + 1
    limits.require(first_width, limits.COLUMNS, "columns", None, hint)
    content = (text if text.endswith("\n") else text + "\n").encode()
    lengths = _lengths(content, ord(separator))
    if lengths is None:  # a quote inside a cell, or after a space, which only a lenient reader takes
        content = _requoted(text, separator, name, shift).encode()
        lengths = _lengths(content, ord(separator))
        assert lengths is not None
    width = int(lengths.max())
    limits.require(width, limits.COLUMNS, "columns", None, hint)
    limits.require(width * len(lengths), 8 * len(content) + 10**6, "cells, nearly all empty", None, hint)
    header = separator.join(f"c{at}" for at in range(width)).encode() + b"\n"
    cells = pl.read_csv(header + content, separator=separator, infer_schema=False)
    is_bare = content.isascii() and not any(mark in content for mark in _PADDING if mark != ord(separator))
    return cells if is_bare else trimmed(cells), lengths


def trimmed(cells: pl.DataFrame) -> pl.DataFrame:
    return cells.select(pl.all().str.strip_chars().replace("", None))


def _lengths(content: bytes, separator: int) -> Ints | None:
    """The cells in each record; or None if a quote does more than enclose a cell or stand doubled inside one."""
    characters = np.frombuffer(content, np.uint8)
    is_separator, is_end = characters == separator, characters == _NEWLINE
    if b'"' in content:
        is_quote = characters == _QUOTE
        quotes, is_edge = np.flatnonzero(is_quote), is_separator | is_end | is_quote
        if len(quotes) % 2 or not (is_edge[quotes[::2] - 1].all() and is_edge[quotes[1::2] + 1].all()):
            return None
        is_outside = ~np.logical_xor.accumulate(is_quote)
        is_separator, is_end = is_separator & is_outside, is_end & is_outside
    # Eight characters to a byte: the separators up to the end of each byte, less those past the line's end in it.
    ends, bits = np.flatnonzero(is_end), np.packbits(is_separator, bitorder="little")
    running = np.cumsum(np.bitwise_count(bits), dtype=np.int32)
    before = running[ends >> 3].astype(np.int64) - np.bitwise_count(bits[ends >> 3] >> (ends & 7))
    lengths: Ints = np.diff(before, prepend=0) + 1
    return lengths


def _requoted(text: str, separator: str, name: str, shift: int) -> str:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=separator != " ", strict=True)
    written, rows = io.StringIO(), 0
    writer = csv.writer(written, delimiter=separator, lineterminator="\n")
    try:
        for rows, record in enumerate(reader, 1):  # noqa: B007
            writer.writerow(record)
    except csv.Error:
        hint = 'a quoted cell ends with " just before the separator, and a " inside it is doubled'
        raise Error(f"{name}, row {shift + rows + 1}: a quote is not closed where it should be", None, hint) from None
    return written.getvalue()
