"""What there is to learn, and an estimate of it."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

import numpy as np

from pgmlang.engines.rows.model import Normals, Potentials, SufficientStats
from pgmlang.ir.arrays import Floats, Ints
from pgmlang.ir.expr import Expr
from pgmlang.ir.model import Param, Prior


class Role(Enum):
    FIXED = "fixed"
    FREE = "free"
    FORMULA = "formula"


class Table(NamedTuple):
    """`rows` x `width` cells from `offset`. A Gaussian's row is its `columns`' means, then their covariance."""

    offset: int
    rows: int
    width: int
    role: Role
    columns: tuple[int, ...] = ()
    prior: Floats | None = None  # a row of numbers for each row
    has_start: bool = False

    @property
    def cells(self) -> slice:
        return slice(self.offset, self.offset + self.rows * self.width)

    def of(self, cells: Floats) -> Floats:
        return cells[self.cells].reshape(self.rows, self.width)

    def normals(self, cells: Floats) -> Normals:
        own, d = self.of(cells), len(self.columns)
        return Normals(own[:, :d].copy(), own[:, d:].reshape(-1, d, d).copy(), np.zeros(self.rows))


class Problem(NamedTuple):
    """`cells` holds the fixed values and the starting ones. `formula` gives those at `formula_cells`, from theta.

    `exact_logs` are (cells, their logs) for factors, whose weights may underflow.
    """

    tables: tuple[Table, ...]
    cells: Floats
    exact_logs: tuple[Ints, Floats]
    formula: Expr | None
    formula_cells: Ints
    params: tuple[Param, ...]
    priors: dict[str, Prior]

    @property
    def gaussians(self) -> list[Table]:
        return [table for table in self.tables if table.columns]

    def numbers(self, cells: Floats) -> Potentials:
        with np.errstate(divide="ignore", invalid="ignore"):
            logs = np.log(cells)
        logs[self.exact_logs[0]] = self.exact_logs[1]
        gaussians = self.gaussians
        for table in gaussians:
            logs[table.cells] = 0
        return Potentials(cells, logs, tuple(table.normals(cells) for table in gaussians))


class Moments(NamedTuple):
    """The weight, the mean and the covariance of the rows that each of a Gaussian's k settings explains."""

    weight: Floats  # (k,)
    mean: Floats  # (k, d)
    cov: Floats  # (k, d, d)


class Statistics(NamedTuple):
    counts: Floats
    moments: tuple[Moments, ...]

    @staticmethod
    def of(tally: SufficientStats, numbers: Potentials) -> Statistics:
        moments = []
        for (weight, first, second), normals in zip(tally.sums, numbers.normals, strict=True):
            total = np.maximum(weight, 1e-290)[:, None]
            shift = first / total
            moments.append(Moments(weight, normals.mean + shift, second / total[..., None] - outer(shift)))
        return Statistics(tally.counts, tuple(moments))


class Estimate(NamedTuple):
    """A point, and the `numbers` that the next E-step takes: the point's own, or expected logs under a posterior.

    The objective is the E-step's log likelihood plus `penalty`: a log prior, or minus a divergence from the prior.
    """

    cells: Floats
    theta: Floats
    numbers: Potentials
    penalty: float = 0.0
    is_floored: bool = False
    has_collapsed: bool = False
    posteriors: dict[int | str, Floats] = {}  # noqa: RUF012  (by a table's offset, or a param's name)


class FitError(Exception):
    """The model cannot be fitted as it stands. `cell` or `column` says where the fault lies, if either does."""

    def __init__(self, message: str, hint: str, cell: int | None = None, column: int | None = None) -> None:
        self.message, self.hint, self.cell, self.column = message, hint, cell, column


def outer(vectors: Floats) -> Floats:
    return vectors[..., :, None] * vectors[..., None, :]
