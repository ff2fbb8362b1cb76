"""The numbers of a BIF file. They are converted and checked all together, which is most of its speed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import product
from math import prod
from typing import NamedTuple, cast

import numpy as np

from pgmlang import limits
from pgmlang.errors import Error, Source, Span, count, listing
from pgmlang.formats.imported import is_off, to_floats, unquoted
from pgmlang.ir.arrays import Floats, normalisers, starts_of
from pgmlang.ir.model import Block

STRING = r'"(?:[^"\\\n]|\\.)*+"'
_WORD = re.compile(rf'{STRING}|[^\s,|"]+')
_ENTRY = re.compile(
    rf'(?:\((?P<label>(?:[^)"]++|{STRING})*+)\)|(?P<keyword>table|default)\b)(?P<numbers>[^;]*+);', re.I
)

Label = tuple[str, ...]


class BifFamily(NamedTuple):
    """A probability block. `entries` is its text less the properties, and begins at `start` in the file."""

    head: Span
    child: Block
    parents: list[Block]
    shape: tuple[int, ...]
    entries: str
    start: int


def split_names(text: str, expected: int | None = None) -> list[str]:
    """Names, quoted or bare. Commas are white space, unless they alone give the expected number of names."""
    if '"' in text:
        return list(map(unquoted, _WORD.findall(text)))
    words = text.replace(",", " ").replace("|", " ").split()
    if expected is not None and len(words) != expected == text.count(",") + 1:
        return [word.strip() for word in text.split(",")]
    return words


class Tables:
    """The probability blocks of a file."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.families: dict[str, BifFamily] = {}
        self.cells = 0
        self.words: list[str] = []  # every number, as written
        self.rows: list[int] = []  # where each row of each table begins among them

    def add(self, family: BifFamily) -> None:
        if self.families.setdefault(family.child.name, family) is not family:
            raise Error(f"{family.child.name} already has a table", family.head, "remove one")
        self.cells += prod(family.shape)
        limits.require(self.cells, limits.STATEMENT_CELLS, "table cells", family.head)
        keys, width = [parent.domain.keys for parent in family.parents], family.shape[-1]
        rows = self._regular_rows(family.entries, keys, width)
        self.rows += self._any_rows(family, keys, width) if rows is None else rows

    def _regular_rows(self, entries: str, keys: list[Label], width: int) -> list[int] | None:
        """The usual block, one row of bare words for each setting, read a column at a time."""
        words = entries.replace(",", " ").replace("(", " ").replace(")", " ) ").replace(";", " ; ").split()
        depth, settings = len(keys), prod(map(len, keys))
        stride = depth + width + 2
        if len(words) != stride * settings or words[depth::stride] + words[stride - 1 :: stride] != (
            [")"] * settings + [";"] * settings
        ):
            return None
        first = len(self.words)
        labels = zip(*[words[axis::stride] for axis in range(depth)], strict=True)
        starts = dict(zip(labels, range(first, first + settings * width, width), strict=True))
        rows = list(map(starts.get, product(*keys)))
        if None in rows:
            return None
        del words[stride - 1 :: stride]
        for left in range(stride - 1, width, -1):
            del words[::left]
        self.words += words
        return cast(list[int], rows)

    def _any_rows(self, family: BifFamily, keys: list[Label], width: int) -> list[int]:
        """Any block. A labelled row overrides a `table`, whose child changes slowest, and that a `default`."""
        settings = list(product(*keys))
        starts: dict[Label | str, int] = {}
        for entry in _ENTRY.finditer(family.entries):
            key, words = _key(family, entry), entry["numbers"].replace(",", " ").split()
            wanted = width * len(settings) if key == "table" else width
            if isinstance(key, tuple):
                self._check_label(family, entry, key)
            if starts.setdefault(key, len(self.words)) != len(self.words):
                raise Error("this entry is given twice", self._span(family, entry), "remove one")
            if len(words) != wanted:
                hint = f"{family.child.name} has {count(width, 'state')}; an entry ends with `;`, and 1/2 is 0.5"
                message = f"expected {count(wanted, 'number')}, but found {len(words)}"
                raise Error(message, self._span(family, entry), hint)
            self.words += (
                words if wanted == width else [w for at in range(len(settings)) for w in words[at :: len(settings)]]
            )
        rows = []
        for at, setting in enumerate(settings):
            start = starts.get(setting, starts["table"] + at * width if "table" in starts else starts.get("default"))
            if start is None:
                raise self._missing(family, setting)
            rows.append(start)
        return rows

    def _span(self, family: BifFamily, entry: re.Match[str]) -> Span:
        return Span(self.source, family.start + entry.start(), family.start + entry.end())

    def _check_label(self, family: BifFamily, entry: re.Match[str], label: Label) -> None:
        parents = family.parents
        if len(label) != len(parents):
            hint = f"give a state for each of {listing(p.name for p in parents)}" if parents else "use `table`"
            message = f"this row names {count(len(label), 'state')}, not {len(parents)}"
            raise Error(message, self._span(family, entry), hint)
        for parent, state in zip(parents, label, strict=True):
            if state not in parent.domain.keys:
                message = f"{parent.name} has no state {state}"
                raise Error(message, self._span(family, entry), parent.domain.suggest(state))

    def _missing(self, family: BifFamily, setting: Label) -> Error:
        states = [f"{parent.name} = {state}" for parent, state in zip(family.parents, setting, strict=True)]
        is_noisy = "property function" in self.source.text[family.start :][: len(family.entries)]
        hint = "noisy-MAX (`property function`) is not read; export full tables" if is_noisy else "add it"
        lacks = f"row for {listing(states)}" if states else "numbers"
        return Error(f"{family.child.name} has no {lacks}", family.head, hint)

    def normalised(self) -> Iterator[tuple[list[str], Floats, Span]]:
        """Each block's variables, the child last; its table; and its place."""
        shapes = [family.shape for family in self.families.values()]
        widths = np.repeat([shape[-1] for shape in shapes], [prod(shape[:-1]) for shape in shapes])
        starts = starts_of(widths)[:-1]
        values = to_floats(self.words)[np.repeat(self.rows - starts, widths) + np.arange(self.cells)]
        sums = np.add.reduceat(np.minimum(values, 1e300), starts)
        for row in is_off(sums)[:1].tolist():
            raise self._bad_row(row, float(sums[row]))
        values /= np.repeat(normalisers(sums), widths)
        for head, child, parents, shape, _, _ in self.families.values():
            table, values = values[: prod(shape)], values[prod(shape) :]
            yield [block.name for block in (*parents, child)], table.reshape(shape), head

    def _bad_row(self, row: int, total: float) -> Error:
        firsts = starts_of(np.array([prod(family.shape[:-1]) for family in self.families.values()]))
        at = int(np.searchsorted(firsts, row, side="right")) - 1
        family = list(self.families.values())[at]
        setting = list(product(*(parent.domain.keys for parent in family.parents)))[row - firsts[at]]
        entries = {_key(family, entry): entry for entry in _ENTRY.finditer(family.entries)}
        span = self._span(family, entries.get(setting) or entries.get("table") or entries["default"])
        words = self.words[self.rows[row] :][: family.shape[-1]]
        if np.isnan(total):
            word = words[int(np.isnan(to_floats(words)).argmax())]
            return Error(f"{word} is not a probability", span, "write a number from 0 to 1")
        hint = "each row must sum to 1; in a `table`, the child's state changes slowest"
        return Error(f"these probabilities sum to {total:.6g}", span, hint)


def _key(family: BifFamily, entry: re.Match[str]) -> Label | str:
    if entry["keyword"]:
        return entry["keyword"].lower()
    return tuple(split_names(entry["label"], len(family.parents)))
