"""Gathers the variables and tables of a Bayesian network, for the readers that find them one by one."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from pgmlang import limits
from pgmlang.errors import Error, Span, count, did_you_mean
from pgmlang.formats.imported import Imported, is_off, require_decoded, to_floats
from pgmlang.ir.arrays import Floats, normalisers
from pgmlang.ir.domain import Domain, state_named
from pgmlang.ir.model import Block, Kind, Model, Plate, Variables


def unsupported(kind: str, name: str, span: Span) -> Error:
    return Error(
        f"{name} is a {kind} node, which pgmlang cannot represent", span, "export its chance nodes alone, as tables"
    )


class FileNetwork:
    """A variable has a `key` by which its file refers to it, if that is not its name."""

    def __init__(self) -> None:
        self.blocks: dict[str, Block] = {}
        self._names: set[str] = set()
        self._plates: dict[int, Plate] = {}
        self._cells = 0
        self._remarks: list[tuple[str, Span]] = []

    def add_variable(self, key: str, states: Sequence[str], span: Span, name: str | None = None) -> None:
        name = name or key
        require_decoded("".join([name, *states]), span)
        if not key or key in self.blocks or name in self._names:
            raise Error(f"{name} is already defined" if key else "this variable has no name", span, "give each its own")
        if not states or len(set(states)) < len(states):
            raise Error(
                f"{name} {'lists a state twice' if states else 'has no states'}", span, "give each its own name"
            )
        self._names.add(name)
        self.blocks[key] = Block(name, (), Domain(tuple(map(state_named, states))), len(self.blocks), span)

    def shape(self, keys: Sequence[str], span: Span) -> tuple[int, ...]:
        """Of the table over these variables, the child last."""
        for key in [key for key in keys if key not in self.blocks][:1]:
            raise Error(f"there is no variable {key}", span, did_you_mean(key, self.blocks, "declare it in the file"))
        if len(set(keys)) < len(keys):
            raise Error(
                "a variable is listed twice in this table", span, "its parents are distinct, and other than itself"
            )
        limits.require(len(keys), limits.AXES, "axes", span)
        shape = tuple(len(self.blocks[key].domain) for key in keys)
        limits.require(self._cells + prod(shape), limits.STATEMENT_CELLS, "table cells", span)
        return shape

    def numbers(self, words: list[str], wanted: int, span: Span) -> Floats:
        if len(words) != wanted:
            raise Error(
                f"expected {count(wanted, 'number')}, but found {len(words):,}",
                span,
                "check the states and the parents",
            )
        if np.isnan(values := to_floats(words)).any():
            raise Error(
                f"{words[int(np.isnan(values).argmax())][:40]} is not a probability",
                span,
                "write a number of 0 or more",
            )
        return np.minimum(values, 1e300)

    def add_table(self, keys: Sequence[str], cells: Floats, span: Span, is_scaled: bool = False) -> None:
        """The child's state changes fastest. If `is_scaled`, a row may have any positive sum."""
        shape, child = self.shape(keys, span), self.blocks[keys[-1]]
        sums = (rows := cells.reshape(-1, shape[-1])).sum(axis=1)
        for row in (np.flatnonzero(sums == 0) if is_scaled else is_off(sums))[:1].tolist():
            message = f"row {row + 1:,} of the table of {child.name} sums to {sums[row]:.6g}"
            raise Error(message, span, "each row must sum to 1")
        if is_scaled and len(is_off(sums)):
            self._remarks.append((f"some rows of the table of {child.name} do not sum to 1, and are scaled", span))
        if child.first in self._plates:
            raise Error(f"{child.name} already has a table", span, "remove one")
        scope, values = np.array([[self.blocks[key].first for key in keys]]), rows / normalisers(sums)[:, None]
        self._plates[child.first], self._cells = (
            Plate(Kind.TABLE, scope, shape, values.reshape(1, *shape), span),
            self._cells + cells.size,
        )

    def finished(self, span: Span) -> Imported:
        if not self.blocks:
            raise Error("this file declares no variables", span, "is it the kind of file that its name says?")
        for block in [block for block in self.blocks.values() if block.first not in self._plates][:1]:
            raise Error(f"{block.name} has no table", block.span, "was the file cut short?")
        cards = np.array([len(block.domain) for block in self.blocks.values()])
        return Imported(
            Model(Variables(self.blocks.values(), cards), tuple(self._plates.values())), tuple(self._remarks)
        )
