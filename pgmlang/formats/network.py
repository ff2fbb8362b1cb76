"""Gathers the variables and tables of a Bayesian network as a reader finds them, and checks them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from math import prod

import numpy as np

from pgmlang import limits
from pgmlang.errors import Error, Span, count, did_you_mean
from pgmlang.formats.imported import Imported, is_off, to_floats
from pgmlang.ir.arrays import Floats, normalisers
from pgmlang.ir.domain import Domain, state_named
from pgmlang.ir.model import Block, Kind, Model, Plate, Variables


def unsupported(kind: str, name: str, span: Span) -> Error:
    hint = "export its chance nodes alone, as tables"
    return Error(f"{name} is a {kind} node, which pgmlang cannot represent", span, hint)


class FileNetwork:
    """A network that is being read. A variable has a `key` by which its file refers to it, if that is not its name."""

    def __init__(self) -> None:
        self.blocks: dict[str, Block] = {}
        self._declared_at: dict[str, Span] = {}
        self._domains: dict[tuple[str, ...], Domain] = {}
        self._plates: dict[int, Plate] = {}
        self._cells = 0
        self.remarks: list[tuple[str, Span]] = []

    def add_variable(self, key: str, states: Sequence[str], span: Span, name: str | None = None) -> None:
        name = name or key
        if re.search("[\udc80-\udcff]", "".join([name, *states])):  # such bytes may stand in comments and labels
            raise Error("a name or a state here is not UTF-8 text", span, "save the file as UTF-8")
        if not key:
            raise Error("this variable has no name", span, "give each its own")
        if earlier := self.blocks[key].span if key in self.blocks else self._declared_at.get(name):
            raise Error(f"{name} is already defined", span, "remove one").note("it was first defined here", earlier)
        if not states or len(set(states)) < len(states):
            fault = "lists a state twice" if states else "has no states"
            raise Error(f"{name} {fault}", span, "give each state its own name")
        if (words := tuple(states)) not in self._domains:
            self._domains[words] = Domain(tuple(map(state_named, words)))
        self._declared_at[name] = span
        self.blocks[key] = Block(name, (), self._domains[words], len(self.blocks), span)

    def shape(self, keys: Sequence[str], span: Span) -> tuple[int, ...]:
        """The shape of the table over these variables, the child last."""
        for key in [key for key in keys if key not in self.blocks][:1]:
            raise Error(f"there is no variable {key}", span, did_you_mean(key, self.blocks, "declare it in the file"))
        if len(set(keys)) < len(keys):
            hint = "its parents are distinct, and other than itself"
            raise Error("a variable is listed twice in this table", span, hint)
        limits.require(len(keys), limits.AXES, "axes", span)
        shape = tuple(len(self.blocks[key].domain) for key in keys)
        limits.require(self._cells + prod(shape), limits.STATEMENT_CELLS, "table cells", span)
        return shape

    def numbers(self, words: list[str], wanted: int, span: Span) -> Floats:
        if len(words) != wanted:
            hint = "check the states and the parents"
            raise Error(f"expected {count(wanted, 'number')}, but found {len(words):,}", span, hint)
        if np.isnan(values := to_floats(words)).any():
            word = words[int(np.isnan(values).argmax())]
            raise Error(f"{word[:40]} is not a probability", span, "write a number of 0 or more")
        return np.minimum(values, 1e300)

    def add_table(self, keys: Sequence[str], cells: Floats, span: Span, is_scaled: bool = False) -> None:
        """Add a table whose child's state changes fastest. If `is_scaled`, a row may have any positive sum."""
        shape, child = self.shape(keys, span), self.blocks[keys[-1]]
        sums = (rows := cells.reshape(-1, shape[-1])).sum(axis=1)
        for row in (np.flatnonzero(sums == 0) if is_scaled else is_off(sums))[:1].tolist():
            message = f"row {row + 1:,} of the table of {child.name} sums to {sums[row]:.6g}"
            raise Error(message, span, "each row must sum to 1")
        if is_scaled and len(is_off(sums)):
            self.remarks.append((f"some rows of the table of {child.name} do not sum to 1, and are scaled", span))
        self.add_normalised(keys, (rows / normalisers(sums)[:, None]).reshape(shape), span)

    def add_normalised(self, keys: Sequence[str], table: Floats, span: Span) -> None:
        """Add a table that has an axis for each key, and whose rows sum to 1."""
        if (child := self.blocks[keys[-1]]).first in self._plates:
            raise Error(f"{child.name} already has a table", span, "remove one")
        scope = np.array([[self.blocks[key].first for key in keys]])
        self._plates[child.first] = Plate(Kind.TABLE, scope, table.shape, table[None], span)
        self._cells += table.size

    def finished(self, span: Span) -> Imported:
        if not self.blocks:
            raise Error("this file declares no variables", span, "is it the kind of file that its name says?")
        for block in [block for block in self.blocks.values() if block.first not in self._plates][:1]:
            raise Error(f"{block.name} has no table", block.span, "was the file cut short?")
        cards = np.array([len(block.domain) for block in self.blocks.values()])
        model = Model(Variables(self.blocks.values(), cards), tuple(self._plates.values()))
        return Imported(model, tuple(self.remarks))
