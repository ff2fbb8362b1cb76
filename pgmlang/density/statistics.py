"""A pass's sums as a fit reads them: expected counts, each Gaussian's moments, and the row terms' derivatives."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pgmlang.algorithms.information import summed
from pgmlang.engines.rows.model import Potentials, SufficientStats
from pgmlang.families.normal_moments import density_gradient, expected_log_density
from pgmlang.ir.arrays import Floats, outer
from pgmlang.ir.rows import Moments
from pgmlang.lower.parameters import ParameterLayout


class RowDerivatives(NamedTuple):
    """The row terms' expected log weight at `theta`, its gradient, and its information's root if that was asked for."""

    theta: Floats
    value: float
    gradient: Floats
    root: Floats | None
    is_floored: bool
    is_rough: bool = False  # whether the root is borrowed from other rows or an earlier point


class Statistics(NamedTuple):
    counts: Floats
    moments: tuple[Moments, ...]
    rows: RowDerivatives

    @staticmethod
    def of(sums: SufficientStats, potentials: Potentials) -> Statistics:
        moments = []
        for (weight, first, second), normals in zip(sums.sums, potentials.normals, strict=True):
            total = np.maximum(weight, 1e-290)[:, None]
            shift = first / total
            moments.append(Moments(weight, normals.mean + shift, second / total[..., None] - outer(shift)))
        root = summed(sums.roots) if sums.roots else None
        rows = RowDerivatives(potentials.theta, sums.expected, sums.gradient, root, sums.is_floored)
        return Statistics(sums.counts, tuple(moments), rows)

    def with_root_of(self, other: Statistics) -> Statistics:
        """The information only guides steps, and is most of the cost of a pass."""
        return self._replace(rows=self.rows._replace(root=other.rows.root, is_rough=True))

    def expected_log_joint(self, potentials: Potentials) -> float:
        """E[log P(cells, hidden)] under these potentials, but with the row terms at their own theta."""
        is_used, pairs = self.counts > 0, zip(self.moments, potentials.normals, strict=True)
        of_tables = float(self.counts[is_used] @ potentials.logs[is_used])
        return of_tables + sum(expected_log_density(*pair) for pair in pairs) + self.rows.value

    def gradient(self, layout: ParameterLayout, potentials: Potentials) -> Floats:
        """Of that, by the layout's logs. At the potentials that gave the statistics, it is the log-likelihood's."""
        gradient = np.concatenate([self.counts, self.rows.gradient])
        for table, moments, normals in zip(layout.gaussians, self.moments, potentials.normals, strict=True):
            table.of(gradient)[:] = density_gradient(moments, normals)
        return gradient
