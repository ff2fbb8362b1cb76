"""Sorts factors into buckets along an elimination order, splitting any bucket whose table would be too large."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from pgmlang.engines.exact.support import Scopes
from pgmlang.ir.arrays import Ints, starts_of

_CANDIDATES = 12  # tables that a scope is tried in, which keeps a huge bucket linear


class Tree(NamedTuple):
    """A bucket tree. Node n has a table over `axes[starts[n]:starts[n + 1]]` at `offsets[n]`, and removes the last of
    those variables. Its message, over the rest, is at `message_offsets[n]`.

    It multiplies `inputs[input_starts[n]:input_starts[n + 1]]`: factors, and ~m for the message of node m.
    A variable's nodes are adjacent.
    """

    starts: Ints
    axes: Ints
    input_starts: Ints
    inputs: Ints
    offsets: Ints
    message_offsets: Ints

    @property
    def variables(self) -> Ints:
        return self.axes[self.starts[1:] - 1]

    @property
    def operations(self) -> float:
        return float((np.diff(self.offsets) * (np.diff(self.input_starts) + 2.0)).sum())


Item = tuple[int, frozenset[int]]  # an input, and its scope


def listed(scopes: Scopes) -> list[frozenset[int]]:
    axes = scopes.axes.tolist()
    return [frozenset(axes[first:end]) for first, end in pairwise(scopes.starts.tolist())]


class BucketTreeBuilder:
    def __init__(self, cards: Ints) -> None:
        self.cards: list[int] = cards.tolist()
        self.scopes: list[list[int]] = []
        self.inputs: list[list[int]] = []

    def cells(self, scope: Iterable[int]) -> int:
        return prod(map(self.cards.__getitem__, scope))

    def eliminate(self, items: Iterable[Item], order: Sequence[int], most_cells: float = np.inf) -> BucketTreeBuilder:
        turn = {variable: at for at, variable in enumerate(order)}.__getitem__
        buckets: list[list[Item]] = [[] for _ in order]
        for item in items:
            buckets[min(map(turn, item[1]))].append(item)
        for bucket in buckets:
            for inputs, scope in self._split(bucket, most_cells):
                axes = sorted(scope, key=turn, reverse=True)
                if len(axes) > 1:
                    buckets[turn(axes[-2])].append((~len(self.scopes), frozenset(axes[:-1])))
                self.scopes.append(axes)
                self.inputs.append(inputs)
            bucket.clear()
        return self

    def _split(self, bucket: list[Item], most_cells: float) -> list[tuple[list[int], set[int]]]:
        """Widest first, each goes into the table that it enlarges least."""
        union = set[int]().union(*(scope for _, scope in bucket))
        if self.cells(union) <= most_cells:
            return [([number for number, _ in bucket], union)]
        tables: list[tuple[list[int], set[int]]] = []
        sizes: list[int] = []
        for number, scope in sorted(bucket, key=lambda item: -len(item[1])):
            tried = range(max(0, len(tables) - _CANDIDATES), len(tables))
            growths = ((self.cells(scope - tables[at][1]), at) for at in tried)
            growth, at = min(((g, at) for g, at in growths if g == 1 or g * sizes[at] <= most_cells), default=(0, -1))
            if at < 0:
                tables.append(([number], set(scope)))
                sizes.append(self.cells(scope))
            else:
                tables[at][0].append(number)
                tables[at][1].update(scope)
                sizes[at] *= growth
        return tables

    def tree(self) -> Tree:
        def flat(lists: list[list[int]]) -> tuple[Ints, Ints]:
            return starts_of(np.array(list(map(len, lists)), np.int64)), np.fromiter(chain(*lists), np.int64)

        sizes = np.array([(self.cells(axes), self.cells(axes[:-1])) for axes in self.scopes], np.int64).reshape(-1, 2)
        return Tree(*flat(self.scopes), *flat(self.inputs), starts_of(sizes[:, 0]), starts_of(sizes[:, 1]))
