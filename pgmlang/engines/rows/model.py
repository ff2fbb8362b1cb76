"""A model for one row, or for the first and the later steps of a series; its potentials; and its statistics."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np

from pgmlang.algorithms.information import summed
from pgmlang.ir.arrays import NO_INTS, Bools, Floats, Ints
from pgmlang.ir.rows import Normals, Rows

_NONE = np.zeros(0)


class Factor(NamedTuple):
    """A table or a factor, whose cells begin at `offset`. A table's child is last in its scope."""

    scope: tuple[int, ...]
    offset: int
    is_table: bool = True


class EmissionBatch(Protocol):
    """An emission under n rows. `responsibilities` (h, n) are each row's weight on each hidden parent setting."""

    def log_weights(self) -> Floats:
        """(h, n)."""

    def accumulate(self, responsibilities: Floats, statistics: SufficientStats) -> None: ...

    def filled(self, responsibilities: Floats) -> Floats:
        """(d, n): each cell of the numeric child or, where that is missing, its mean."""

    def moments(self) -> tuple[Floats, Floats]:
        """The numeric child's (h, d, n) means and variances, whatever its cells are."""


class Emission(Protocol):
    """A factor whose log weights are computed for each row: from its numbers, or as its table would be too large.

    `parents` are its discrete variables, the last of which is its child if `is_table`. `columns` are a numeric child's.
    `operations` is its cost for one row and setting.
    """

    @property
    def parents(self) -> tuple[int, ...]: ...

    @property
    def columns(self) -> tuple[int, ...]: ...

    @property
    def is_table(self) -> bool: ...

    @property
    def operations(self) -> float: ...

    def prepared(self, model: RowModel, is_hidden: Bools) -> Callable[[Potentials, Rows], EmissionBatch]: ...


class TimeSlice(NamedTuple):
    """The factors and emissions of one row, or of one step of a series."""

    factors: tuple[Factor, ...]
    emissions: tuple[Emission, ...]

    def scopes(self) -> list[tuple[int, ...]]:
        return [factor.scope for factor in self.factors] + [emission.parents for emission in self.emissions]


class RowModel(NamedTuple):
    """The structure of a model for one row of data, without its numbers.

    `later` is None outside time. There, `previous` maps each variable of a step to its id a step before.
    """

    cards: Ints
    column_of: Ints  # each variable's column of codes, or -1
    cells: int  # of all its families
    first: TimeSlice
    later: TimeSlice | None = None
    previous: dict[int, int] = {}  # noqa: RUF012

    @property
    def slices(self) -> list[TimeSlice]:
        return [self.first] if self.later is None else [self.first, self.later]


class Potentials(NamedTuple):
    """What a pass runs on: every factor's cells, none above 1; their logs, which hold what underflows; the Gaussians;
    and the params.

    A fit also gives the `entries` of theta whose information it wants, and each real column's (2, columns) mean and sd,
    for the floor on a spread. `guesses` are those of a variational pass before, to go on from.
    """

    cells: Floats
    logs: Floats
    normals: tuple[Normals, ...] = ()
    theta: Floats = _NONE
    entries: Ints = NO_INTS
    scales: Floats = _NONE
    guesses: dict[tuple[int, int], Floats] = {}  # noqa: RUF012


class NormalSums(NamedTuple):
    """A Gaussian's expected statistics, about the mean that it had: sums of r, r (x - m), r (x - m)(x - m)'."""

    weight: Floats  # (k,)
    first: Floats  # (k, d)
    second: Floats  # (k, d, d)


class SufficientStats:
    """What a pass over some rows finds. They add, so chunks can be anywhere, as long as their order is fixed."""

    def __init__(self, potentials: Potentials) -> None:
        self.loglik = 0.0
        self.impossible: list[int] = []  # some of the rows with no weight, which the sums leave out
        self.guesses: dict[tuple[int, int], Floats] = {}  # a variational pass's q, by first row and number of rows
        self.counts = np.zeros(len(potentials.cells))
        self.sums = [
            NormalSums(np.zeros(len(n.mean)), np.zeros(n.mean.shape), np.zeros(n.cov.shape)) for n in potentials.normals
        ]
        # Of the emissions that are formulas: their expected log weight, its gradient by theta, and its information.
        self.expected, self.gradient, self.roots = 0.0, np.zeros(len(potentials.theta)), list[Floats]()
        self.is_floored = False

    def add(self, other: SufficientStats) -> None:
        self.loglik += other.loglik
        self.impossible += other.impossible[: max(0, 10 - len(self.impossible))]
        self.counts += other.counts
        for sums, more in zip(self.sums, other.sums, strict=True):
            for total, part in zip(sums, more, strict=True):
                total += part
        self.expected += other.expected
        self.gradient += other.gradient
        self.roots = [summed(self.roots + other.roots)] if len(self.roots) > 8 else self.roots + other.roots
        self.is_floored |= other.is_floored


class Requested(NamedTuple):
    """What to find for each row, beyond the statistics.

    For a `variable`, that is its distribution given every other cell. For a numeric one's `columns`, it is their means
    and then their variances. With `fills`, it is each real cell's mean given all cells.
    With `only_past`, later steps are ignored.
    """

    variable: int = -1
    columns: tuple[int, ...] = ()
    fills: bool = False
    only_past: bool = False
