"""Time: which steps each plate holds at, and a model written out for the steps that a query names."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from graphlib import TopologicalSorter

import numpy as np

from pgmlang import limits
from pgmlang.errors import Error, Span
from pgmlang.ir.arrays import Bools, Ints
from pgmlang.ir.model import BEFORE, FIRST, NOW, STEP_SHIFT, HorizonTooShort, Model, Plate, Variables

STATIC = -1


class Steps:
    """For each id: which `copy` of a series it is, and the ids of the same variable `now` and at the `first` step."""

    def __init__(self, variables: Variables) -> None:
        self.variables = variables
        self.copy = np.full(len(variables.cards), STATIC)
        self.now, self.first = np.arange(len(self.copy)), np.arange(len(self.copy))
        for block in variables.blocks:
            if block.is_series:
                in_block = slice(block.ids.start, block.ids.stop)
                self.copy[in_block], at = np.divmod(np.arange(3 * block.size), block.size)
                self.now[in_block], self.first[in_block] = block.first + at, block.first + FIRST * block.size + at

    def require_valid(self, model: Model) -> None:
        groups = [(plate.scopes, plate.kind.has_child, plate.span) for plate in model.plates]
        groups += [(pairs, True, span) for pairs, span in model.arcs] + [
            (pairs, False, span) for pairs, span in model.links
        ]
        for scopes, has_child, span in groups:
            self._require_valid(self.copy[scopes], has_child, span)

    def _require_valid(self, copies: Ints, has_child: bool, span: Span) -> None:
        recurs = ((copies == NOW) | (copies == BEFORE)).any(axis=1)
        if (recurs & (copies == FIRST).any(axis=1)).any():
            raise Error("this mixes step 1 with every step", span, "write one statement with x[1], and one with x[t]")
        if has_child and (copies[:, -1] == BEFORE).any():
            raise Error("the step before cannot be a child", span, "time runs forwards: x[t-1] -> x[t]")
        if has_child and (recurs & (copies[:, -1] == STATIC)).any():
            raise Error("a variable outside time cannot depend on every step", span, "make it a series too: var y[t]")

    def timed(self, plates: list[Plate]) -> Iterator[tuple[Plate, bool, bool]]:
        """Each plate, or part of one, with whether it holds at the first step and at later ones."""
        has_own_first = np.zeros(len(self.copy), bool)
        for plate in plates:
            if plate.kind.has_child:
                has_own_first[plate.scopes[:, -1]] = True
        for plate in plates:
            copies = self.copy[plate.scopes]
            is_later = ((copies == NOW) | (copies == BEFORE)).any(axis=1)
            is_first = ~(copies == BEFORE).any(axis=1)
            if plate.kind.has_child:
                is_first &= ~is_later | ~has_own_first[self.first[plate.scopes[:, -1]]]
            for when in ((True, False), (False, True), (True, True)):
                if (at := np.flatnonzero((is_first == when[0]) & (is_later == when[1]))).size:
                    yield plate if len(at) == len(copies) else plate.members(at), *when


def in_order(tables: list[Plate], steps: Steps) -> list[int]:
    """The places of one-member tables, each after those of its parents within a step."""
    heads, giving = steps.variables.heads, dict[int, list[int]]()
    for at, plate in enumerate(tables):
        giving.setdefault(int(steps.now[plate.scopes[0, -1]]), []).append(at)
    parents = (heads(steps.now[ids[steps.copy[ids] != BEFORE]]) for ids in (plate.scopes[0, :-1] for plate in tables))
    earlier = {at: [i for parent in ids.tolist() for i in giving.get(parent, ())] for at, ids in enumerate(parents)}
    return list(TopologicalSorter(earlier).static_order())


class Unrolling:
    """A series' ids for steps 1, 2, ... follow the model's own ids, a block at a time."""

    def __init__(self, variables: Variables, steps: int) -> None:
        self.steps, self._copies = steps, Steps(variables)
        self._base, self._stride = np.arange(len(variables.cards)), np.zeros(len(variables.cards), np.int64)
        self._cards, self._count, self._blocks = [variables.cards], len(variables.cards), []
        for block in variables.blocks:
            if block.is_series:
                first = self._repeat(np.arange(block.size) + block.first)
                block = block._replace(shape=(steps, *block.shape), first=first, is_series=False)
            self._blocks.append(block)

    def _repeat(self, ids: Ints) -> int:
        first, self._count = self._count, self._count + self.steps * len(ids)
        limits.require(
            self._count, limits.VARIABLES, "variables", None, "ask about earlier steps, or pass the series as data"
        )
        self._base[ids], self._stride[ids] = first + np.arange(len(ids)), len(ids)
        self._cards.append(np.tile(self._cards[0][ids], self.steps))
        return first

    def variables(self) -> Variables:
        return Variables(self._blocks, np.concatenate(self._cards))

    def of_query(self, ids: Ints) -> Ints:
        """The ids for those that a query's text gives."""
        steps, series_ids = np.divmod(ids, 1 << STEP_SHIFT)
        if steps.max(initial=0) > self.steps:
            raise HorizonTooShort(int(steps.max()))
        dense: Ints = self._base[series_ids] + (steps - 1) * self._stride[series_ids]
        return dense

    def marks(self, marks: Bools) -> Bools:
        unrolled = np.zeros(self._count, bool)
        unrolled[self._at(np.flatnonzero(marks & (self._copies.copy <= NOW)), np.arange(self.steps))] = True
        return unrolled

    def _at(self, ids: Ints, steps: Ints) -> Ints:
        """(steps, *ids.shape), for steps from 0."""
        now, own_steps = self._copies.now[ids], steps.reshape(-1, *[1] * ids.ndim) - (self._copies.copy[ids] == BEFORE)
        dense: Ints = self._base[now] + own_steps * self._stride[now]
        return dense

    def plates(self, plates: list[Plate]) -> Iterable[Plate]:
        """With circuits opened, as each step has its own helpers."""
        for plate, is_first, is_later in self._copies.timed(plates):
            parts, steps = plate.parts, np.arange(0 if is_first else 1, self.steps if is_later else 1)
            if is_later and parts[0] is not plate:
                self._repeat(np.setdiff1d(np.concatenate([part.scopes for part in parts], axis=None), plate.scopes))
            for part in parts if len(steps) else ():
                members = np.tile(np.arange(len(part.scopes)), len(steps))
                yield part.members(members)._replace(scopes=self._at(part.scopes, steps).reshape(len(members), -1))
