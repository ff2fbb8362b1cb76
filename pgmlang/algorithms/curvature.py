"""The curvature H of an objective at its peak, which is minus its Hessian, from differences of its gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pgmlang.ir.arrays import Floats

STEP = 0.01  # along a direction, whose length should be about one standard error
_AGREEMENT = 1e-4


class Curvature(NamedTuple):
    """Minus the Hessian at z. Where the objective is nearly quadratic, one side will do, given the gradient `at_z`."""

    gradient: Callable[[Floats], Floats]
    z: Floats
    at_z: Floats | None = None

    def times(self, basis: Floats) -> Floats:
        """H B, for (p, k) directions B."""
        ups, downs = self.z + STEP * basis.T, self.z - STEP * basis.T
        if self.at_z is not None and np.abs(self.z).max() < 1e3:
            falls = [self.at_z - self.gradient(self.z + STEP / 10 * direction) for direction in basis.T]
            return np.reshape(falls, ups.shape).T / (STEP / 10)
        falls = [self.gradient(down) - self.gradient(up) for up, down in zip(ups, downs, strict=True)]
        return np.reshape(falls, ups.shape).T / (2 * STEP)

    def rounded(self, basis: Floats) -> Floats:
        """What rounding leaves of each direction, beside a large z."""
        return ((self.z + STEP * basis.T) - (self.z - STEP * basis.T)).T / (2 * STEP)

    def principal(self, basis: Floats, may_be_white: bool) -> tuple[Floats, Floats]:
        """The eigenvalues and eigenvectors of B'HB. One random direction shows whether that is the identity."""
        count = basis.shape[1]
        probe = np.random.default_rng(0).choice([-1, 1], (count, 1)) / np.sqrt(max(count, 1))
        if may_be_white and np.linalg.norm(basis.T @ self.times(basis @ probe) - probe) < _AGREEMENT:
            return np.ones(count), np.eye(count)
        matrix = basis.T @ self.times(basis)
        return np.linalg.eigh((matrix + matrix.T) / 2)

    def diagonal(self, scales: Floats) -> Floats | None:
        """H's diagonal where the scales are not 0, if H is 0 between those coordinates, as between group effects."""
        signs = np.random.default_rng(0).choice([-1, 1], len(scales))
        plain, signed = scales * self.times(np.column_stack([scales, scales * signs])).T
        is_diagonal = np.abs(plain - signed * signs).max() < 1e-3
        return plain / np.where(scales > 0, scales, 1) ** 2 if is_diagonal else None

    def profiled(self, basis: Floats, variances: Floats) -> Floats:
        """The directions, with some coordinates following at their peak. Then B'HB is a Schur complement.

        `variances` are the inverse of those coordinates' diagonal, and 0 elsewhere.
        """
        return basis - variances[:, None] * self.times(basis)
