"""Gaussians over a chunk of rows: their densities, and their statistics, with any components missing.

Rows are taken in groups that share their observed parents' states and their missing columns. With the
observed components first, the Cholesky factor L of the covariance gives all that a group needs:
z = L_oo^-1 (x_o - m_o), log density = -|z|^2 / 2 - log det L_oo - o log(2 pi) / 2,
E[x_m | x_o] = m_m + L_mo z, and Cov[x_m | x_o] = L_mm L_mm'.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from pgmlang.engines.rows.model import NormalSums, Potentials, RowModel, SufficientStats
from pgmlang.engines.rows.stage import offsets_over, strides_of
from pgmlang.execution.jit import helper, vector_kernel
from pgmlang.ir.arrays import Bools, Floats, Ints
from pgmlang.ir.rows import Normals, Rows

_BLOCK = 256


class NormalEmission(NamedTuple):
    """A Gaussian over some real columns, given discrete parents. `table` is its place among the normals."""

    parents: tuple[int, ...]
    columns: tuple[int, ...]
    table: int
    is_table: bool = False

    @property
    def operations(self) -> float:
        return len(self.columns) ** 2

    def prepared(self, model: RowModel, is_hidden: Bools) -> Callable[[Potentials, Rows], "NormalBatch"]:
        strides = strides_of(self.parents, model.cards)
        hidden = offsets_over([v for v in self.parents if is_hidden[v]], strides, model.cards)
        keys = [(int(model.column_of[v]), stride) for v, stride in strides.items() if not is_hidden[v]]
        return partial(NormalBatch, self, keys, hidden)


class NormalBatch:
    """A Gaussian emission under some rows.

    Row i may come from the settings `bases[i] + hidden`. `keys` are the observed parents' columns and strides.
    """

    def __init__(
        self, emission: NormalEmission, keys: list[tuple[int, int]], hidden: Ints, potentials: Potentials, rows: Rows
    ) -> None:
        self.table, self.hidden, self.normals = emission.table, hidden, potentials.normals[emission.table]
        self.values, self.bases = rows.reals[list(emission.columns)], np.zeros(rows.size, np.int64)
        for column, stride in keys:
            self.bases += rows.codes[column].astype(np.int64) * stride
        is_missing = np.isnan(self.values)
        self.blanks = np.flatnonzero(is_missing.all(axis=0)) if (has_missing := is_missing.any()) else self.bases[:0]
        if has_missing or self.bases.any():
            self.order = np.lexsort((*np.packbits(is_missing, axis=0), self.bases))
            groups = np.vstack([self.bases[self.order], np.packbits(is_missing[:, self.order], axis=0)])
            self.cuts = np.flatnonzero(np.r_[True, (groups[:, 1:] != groups[:, :-1]).any(axis=0), True])
        else:
            self.order, self.cuts = np.arange(rows.size), np.array([0, rows.size])

    def log_weights(self) -> Floats:
        logs = np.empty((len(self.hidden), len(self.bases)))
        self._sweep(logs, _DENSITIES, NormalSums(np.zeros(0), np.zeros((0, 0)), np.zeros((0, 0, 0))))
        logs[:, self.blanks] = 0
        return logs

    def accumulate(self, responsibilities: Floats, statistics: SufficientStats) -> None:
        """A row that shows no component says nothing of the Gaussian."""
        if len(self.blanks):
            responsibilities = responsibilities.copy()
            responsibilities[:, self.blanks] = 0
        self._sweep(responsibilities, _STATISTICS, statistics.sums[self.table])

    def filled(self, responsibilities: Floats) -> Floats:
        means = np.zeros(self.values.shape)
        self._sweep(responsibilities, _MEANS, NormalSums(np.zeros(0), means, np.zeros((0, 0, 0))))
        return np.where(np.isnan(self.values), means, self.values)

    def moments(self) -> tuple[Floats, Floats]:
        settings, variances = self.hidden[:, None] + self.bases, np.diagonal(self.normals.cov, axis1=1, axis2=2)
        return self.normals.mean[settings].swapaxes(1, 2), variances[settings].swapaxes(1, 2)

    def _sweep(self, by_setting: Floats, task: int, sums: NormalSums) -> None:
        normals, values = Normals(*map(np.ascontiguousarray, self.normals)), np.ascontiguousarray(self.values)
        arrays = values, self.order, self.cuts, self.bases, self.hidden, np.ascontiguousarray(by_setting)
        _sweep.compiled(normals, *arrays, task, sums)


_DENSITIES, _STATISTICS, _MEANS = range(3)


@vector_kernel
def _sweep(
    normals: Normals, values: Floats, order: Ints, cuts: Ints, bases: Ints, hidden: Ints, by_setting: Floats,
    task: int, sums: NormalSums,
) -> None:  # fmt: skip
    d = len(values)
    axes, roots = np.empty(d, np.int64), np.empty((len(hidden), d, d))
    x, centred, z, lane = np.empty((d, _BLOCK)), np.empty((d, _BLOCK)), np.empty((d, _BLOCK)), np.empty(_BLOCK)
    for group in range(len(cuts) - 1):
        if cuts[group] == cuts[group + 1]:
            continue
        leader, seen, last = order[cuts[group]], 0, d
        for axis in range(d):
            if math.isnan(values[axis, leader]):
                last -= 1
                axes[last] = axis
            else:
                axes[seen] = axis
                seen += 1
        for at in range(len(hidden)):
            _cholesky(normals.cov[bases[leader] + hidden[at]], axes, roots[at])

        for start in range(cuts[group], cuts[group + 1], _BLOCK):
            rows = order[start : min(start + _BLOCK, cuts[group + 1])]
            n = len(rows)
            for i in range(seen):
                for row in range(n):
                    x[i, row] = values[axes[i], rows[row]]
            for at in range(len(hidden)):
                setting, root = bases[leader] + hidden[at], roots[at]
                for i in range(seen):
                    mean = normals.mean[setting, axes[i]]
                    for row in range(n):
                        centred[i, row] = x[i, row] - mean
                if task == _DENSITIES or seen < d:
                    _whiten(root, centred, z, seen, n)
                if task == _DENSITIES:
                    constant = normals.bonus[setting] - 0.5 * seen * math.log(2 * math.pi)
                    for i in range(seen):
                        constant -= math.log(root[i, i])
                    lane[:n] = constant
                    for i in range(seen):
                        for row in range(n):
                            lane[row] -= 0.5 * z[i, row] * z[i, row]
                    for row in range(n):
                        by_setting[at, rows[row]] = lane[row]
                    continue
                for i in range(seen, d):
                    centred[i, :n] = 0.0
                    for j in range(seen):
                        for row in range(n):
                            centred[i, row] += root[i, j] * z[j, row]
                for row in range(n):
                    lane[row] = by_setting[at, rows[row]]
                if task == _STATISTICS:
                    _add_statistics(centred, lane, z[0], root, axes, seen, n, setting, sums)
                    continue
                for i in range(seen, d):
                    for row in range(n):
                        sums.first[axes[i], rows[row]] += lane[row] * (normals.mean[setting, axes[i]] + centred[i, row])


@helper
def _cholesky(cov: Floats, axes: Ints, root: Floats) -> None:
    for i in range(len(axes)):
        for j in range(i + 1):
            rest = cov[axes[i], axes[j]]
            for k in range(j):
                rest -= root[i, k] * root[j, k]
            root[i, j] = math.sqrt(rest) if i == j else rest / root[j, j]


@helper
def _whiten(root: Floats, centred: Floats, z: Floats, seen: int, n: int) -> None:
    """Forward substitution, all rows side by side."""
    for i in range(seen):
        zi, inverse = z[i], 1 / root[i, i]
        for row in range(n):
            zi[row] = centred[i, row] * inverse
        for j in range(0, i - 1, 2):
            a, b, za, zb = root[i, j] * inverse, root[i, j + 1] * inverse, z[j], z[j + 1]
            for row in range(n):
                zi[row] -= a * za[row] + b * zb[row]
        if i % 2:
            a, za = root[i, i - 1] * inverse, z[i - 1]
            for row in range(n):
                zi[row] -= a * za[row]


@helper
def _add_statistics(
    centred: Floats,
    responsibilities: Floats,
    scratch: Floats,
    root: Floats,
    axes: Ints,
    seen: int,
    n: int,
    setting: int,
    sums: NormalSums,
) -> None:
    weight = 0.0
    for row in range(n):
        weight += responsibilities[row]
    sums.weight[setting] += weight
    for i in range(len(axes)):
        total = 0.0
        for row in range(n):
            scratch[row] = responsibilities[row] * centred[i, row]
            total += scratch[row]
        sums.first[setting, axes[i]] += total
        for j in range(i + 1):
            total, other = 0.0, centred[j]
            for row in range(n):
                total += scratch[row] * other[row]
            for k in range(seen, j + 1):
                total += weight * root[i, k] * root[j, k]
            sums.second[setting, axes[i], axes[j]] += total
            if i != j:
                sums.second[setting, axes[j], axes[i]] += total
