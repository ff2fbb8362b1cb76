"""A Gaussian over the weighted moments of its rows: its density, its maximum, and the floor on its variance."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pgmlang.families.normal import VARIANCE_FLOOR
from pgmlang.ir.arrays import Floats, outer
from pgmlang.ir.rows import Moments, Normals

_NO_VARIANCE, _FEW_ROWS = 1e-14, 10


class ColumnScale(NamedTuple):
    """The mean and the standard deviation of some real columns, which set the scale of starts, floors and priors."""

    mean: Floats
    sd: Floats

    def of(self, columns: tuple[int, ...]) -> ColumnScale:
        return ColumnScale(self.mean[list(columns)], self.sd[list(columns)])


def packed(mean: Floats, cov: Floats) -> Floats:
    """As a table's rows. A lone variance is made the square of a float, so that its `sd` can be written exactly."""
    cov = np.sqrt(cov) ** 2 if mean.shape[1] == 1 else (cov + cov.swapaxes(1, 2)) / 2
    return np.concatenate([mean, cov.reshape(len(mean), -1)], axis=1)


def floored(cov: Floats, scale: ColumnScale) -> tuple[Floats, bool]:
    """The nearest covariance that is at least the floor in every direction; and whether that changed it."""
    unit = outer(scale.sd)
    values, vectors = np.linalg.eigh(cov / unit)
    is_low = values.min(axis=1) < VARIANCE_FLOOR
    if not is_low.any():
        return cov, False
    raised = (vectors * np.maximum(values, VARIANCE_FLOOR)[:, None]) @ vectors.swapaxes(1, 2) * unit
    return np.where(is_low[:, None, None], raised, cov), True


def has_collapsed(moments: Moments, scale: ColumnScale) -> bool:
    """Whether a setting is below the floor because it holds few rows, or one value; and not merely for being narrow."""
    least = np.linalg.eigvalsh(moments.cov / outer(scale.sd)).min(axis=1)
    is_thin = (least < _NO_VARIANCE) | (moments.weight < _FEW_ROWS * len(scale.sd))
    return bool((is_thin & (least < VARIANCE_FLOOR) & (moments.weight > 1e-280)).any())


def maximum(moments: Moments, scale: ColumnScale) -> tuple[Floats, bool]:
    """The rows' own means and covariances. A setting with no rows gets those of the columns."""
    is_seen = moments.weight > 1e-280
    cov, is_floored = floored(np.where(is_seen[:, None, None], moments.cov, np.diag(scale.sd**2)), scale)
    return packed(np.where(is_seen[:, None], moments.mean, scale.mean), cov), is_floored


def expected_log_density(moments: Moments, normals: Normals) -> float:
    """The sum over settings of -n/2 (d log 2 pi + log det C + trace(C^-1 (S + (mean - m)(mean - m)')))."""
    scatter = moments.cov + outer(moments.mean - normals.mean)
    misfit = np.trace(np.linalg.solve(normals.cov, scatter), axis1=1, axis2=2)
    constant = normals.mean.shape[1] * np.log(2 * np.pi) + np.linalg.slogdet(normals.cov)[1]
    return float(moments.weight @ (normals.bonus - (constant + misfit) / 2))


def density_gradient(moments: Moments, normals: Normals) -> Floats:
    """Of `expected_log_density`, as a table's rows: n C^-1 (mean - m), and n/2 (C^-1 scatter C^-1 - C^-1)."""
    inverse, gap = np.linalg.inv(normals.cov), moments.mean - normals.mean
    of_cov = (inverse @ (moments.cov + outer(gap)) @ inverse - inverse) / 2
    gradient: Floats = np.column_stack([(inverse @ gap[..., None])[..., 0], of_cov.reshape(len(gap), -1)])
    return moments.weight[:, None] * gradient


def whitened(normals: Normals, weight: Floats, jacobian: Floats) -> Floats:
    """Rows A whose A'A is the Fisher information, from the (k, d + d^2, p) Jacobian of the means and covariances.

    With C = L L', they are sqrt(n) L^-1 dm, and sqrt(n / 2) L^-1 dC L^-T.
    """
    (k, d), white = normals.mean.shape, np.linalg.inv(np.linalg.cholesky(normals.cov))
    of_cov = np.einsum("kia,kabp,kjb->kijp", white, jacobian[:, d:].reshape(k, d, d, -1), white, optimize=d > 3)
    rows = np.concatenate([white @ jacobian[:, :d], of_cov.reshape(k, d * d, -1) / np.sqrt(2)], axis=1)
    return np.array(np.sqrt(weight)[:, None, None] * rows).reshape(-1, jacobian.shape[2])
