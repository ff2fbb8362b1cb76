"""A model for one row, or for the first and the later steps of a series; its numbers; and its statistics."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pgmlang.ir.arrays import Floats, Ints


class Factor(NamedTuple):
    """A table or a factor, whose cells begin at `offset`. A table's child is last in its scope."""

    scope: tuple[int, ...]
    offset: int
    is_table: bool = True


class Emission(NamedTuple):
    """A Gaussian over some real columns, given discrete parents. `table` is its place among the normals."""

    parents: tuple[int, ...]
    columns: tuple[int, ...]
    table: int


class TimeSlice(NamedTuple):
    families: tuple[Factor, ...]
    bells: tuple[Emission, ...]

    def scopes(self) -> list[tuple[int, ...]]:
        return [family.scope for family in self.families] + [bell.parents for bell in self.bells]


class RowModel(NamedTuple):
    """`later` is None outside time. There, `previous` maps each variable of a step to its id a step before."""

    cards: Ints
    column_of: Ints  # each variable's column of codes, or -1
    cells: int  # of all its families
    first: TimeSlice
    later: TimeSlice | None = None
    previous: dict[int, int] = {}  # noqa: RUF012

    def blank_normals(self) -> tuple[Normals, ...]:
        """Standard Gaussians of the right shapes."""
        bells = {bell.table: bell for template in (self.first, self.later) if template for bell in template.bells}
        own = (bells.get(table, Emission((), (0,), table)) for table in range(max(bells, default=-1) + 1))
        shapes = [(int(self.cards[list(bell.parents)].prod()), len(bell.columns)) for bell in own]
        return tuple(Normals(np.zeros((k, d)), np.tile(np.eye(d), (k, 1, 1)), np.zeros(k)) for k, d in shapes)


class Normals(NamedTuple):
    """One Gaussian for each of k parent settings. `bonus` adds to its log density, as variational Bayes needs."""

    mean: Floats  # (k, d)
    cov: Floats  # (k, d, d)
    bonus: Floats  # (k,)


class Potentials(NamedTuple):
    """Every family's cells, none above 1; their logs, which hold what underflows; and the Gaussians.

    `guesses` are a tally's, for a variational pass to go on from.
    """

    cells: Floats
    logs: Floats
    normals: tuple[Normals, ...]
    guesses: dict[tuple[int, int], Floats] = {}  # noqa: RUF012


class NormalSums(NamedTuple):
    """A Gaussian's expected statistics, about the mean that it had: sums of r, r (x - m), r (x - m)(x - m)'."""

    weight: Floats  # (k,)
    first: Floats  # (k, d)
    second: Floats  # (k, d, d)


class SufficientStats:
    """What a pass over some rows finds. Tallies add, so chunks can be anywhere, as long as their order is fixed."""

    def __init__(self, numbers: Potentials) -> None:
        self.loglik = 0.0
        self.impossible: list[int] = []  # some of the rows with no weight, which the sums leave out
        self.guesses: dict[tuple[int, int], Floats] = {}  # a variational pass's q, by first row and number of rows
        self.counts = np.zeros(len(numbers.cells))
        self.sums = [
            NormalSums(np.zeros(len(n.mean)), np.zeros(n.mean.shape), np.zeros(n.cov.shape)) for n in numbers.normals
        ]

    def add(self, other: SufficientStats) -> None:
        self.loglik += other.loglik
        self.impossible += other.impossible[: max(0, 10 - len(self.impossible))]
        self.counts += other.counts
        for own, more in zip(self.sums, other.sums, strict=True):
            for total, part in zip(own, more, strict=True):
                total += part


class Requested(NamedTuple):
    """What to find for each row, beyond the tally.

    For a `variable` or a Gaussian's `columns`, that is the distribution or the mean given every other cell.
    With `fills`, it is each real cell's mean given all cells. With `only_past`, later steps are ignored.
    """

    variable: int = -1
    columns: tuple[int, ...] = ()
    fills: bool = False
    only_past: bool = False
