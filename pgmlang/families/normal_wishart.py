"""Updates for a free Gaussian: the maximum, and the Normal-Wishart posterior."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pgmlang.engines.rows.model import Normals
from pgmlang.ir.arrays import Floats
from pgmlang.lower.problem import Moments, outer

VARIANCE_FLOOR = 1e-6  # of the column's
_DEFAULT_COUNT = 0.01
_NO_VARIANCE, _FEW_ROWS = 1e-14, 10


class Spread(NamedTuple):
    """The mean and the standard deviation of some real columns, which set the scale of starts, floors and priors."""

    mean: Floats
    sd: Floats

    def of(self, columns: tuple[int, ...]) -> Spread:
        return Spread(self.mean[list(columns)], self.sd[list(columns)])


def packed(mean: Floats, cov: Floats) -> Floats:
    """As a table's rows. A lone variance is made the square of a float, so that its `sd` can be written exactly."""
    cov = np.sqrt(cov) ** 2 if mean.shape[1] == 1 else (cov + cov.swapaxes(1, 2)) / 2
    return np.concatenate([mean, cov.reshape(len(mean), -1)], axis=1)


def floored(cov: Floats, spread: Spread) -> tuple[Floats, bool]:
    """The nearest covariance that is at least the floor in every direction; and whether that changed it."""
    scale = outer(spread.sd)
    values, vectors = np.linalg.eigh(cov / scale)
    is_low = values.min(axis=1) < VARIANCE_FLOOR
    if not is_low.any():
        return cov, False
    raised = (vectors * np.maximum(values, VARIANCE_FLOOR)[:, None]) @ vectors.swapaxes(1, 2) * scale
    return np.where(is_low[:, None, None], raised, cov), True


def has_collapsed(moments: Moments, spread: Spread) -> bool:
    """Whether a setting is below the floor because it holds few rows, or one value; and not merely for being narrow."""
    least = np.linalg.eigvalsh(moments.cov / outer(spread.sd)).min(axis=1)
    is_thin = (least < _NO_VARIANCE) | (moments.weight < _FEW_ROWS * len(spread.sd))
    return bool((is_thin & (least < VARIANCE_FLOOR) & (moments.weight > 1e-280)).any())


def maximum(moments: Moments, spread: Spread) -> tuple[Floats, bool]:
    """The rows' own means and covariances. A setting with no rows gets those of the columns."""
    is_seen = moments.weight > 1e-280
    cov, is_floored = floored(np.where(is_seen[:, None, None], moments.cov, np.diag(spread.sd**2)), spread)
    return packed(np.where(is_seen[:, None], moments.mean, spread.mean), cov), is_floored


def expected_log_density(moments: Moments, normals: Normals) -> float:
    """The sum over settings of -n/2 (d log 2 pi + log det C + trace(C^-1 (S + (mean - m)(mean - m)')))."""
    scatter = moments.cov + outer(moments.mean - normals.mean)
    misfit = np.trace(np.linalg.solve(normals.cov, scatter), axis1=1, axis2=2)
    constant = normals.mean.shape[1] * np.log(2 * np.pi) + np.linalg.slogdet(normals.cov)[1]
    return float(moments.weight @ (normals.bonus - (constant + misfit) / 2))


def slopes_of_density(moments: Moments, normals: Normals) -> Floats:
    """Of `expected_log_density`, as a table's rows: n C^-1 (mean - m), and n/2 (C^-1 scatter C^-1 - C^-1)."""
    inverse, gap = np.linalg.inv(normals.cov), moments.mean - normals.mean
    of_cov = (inverse @ (moments.cov + outer(gap)) @ inverse - inverse) / 2
    slopes: Floats = np.column_stack([(inverse @ gap[..., None])[..., 0], of_cov.reshape(len(gap), -1)])
    return moments.weight[:, None] * slopes


class NormalWishart(NamedTuple):
    """C ~ inverse Wishart(scale, dof), and the mean ~ Normal(mean, C / count); for each of k settings."""

    mean: Floats
    scale: Floats
    weight: Floats
    dof: Floats

    @staticmethod
    def of(rows: Floats, d: int) -> NormalWishart:
        return NormalWishart(rows[:, :d], rows[:, d:-2].reshape(-1, d, d), rows[:, -2], rows[:, -1])

    @staticmethod
    def prior(given: Floats | None, rows: int, spread: Spread) -> NormalWishart:
        """What is not given is weak, and on the scale of the data."""
        d = len(spread.mean)
        default = np.tile(np.r_[spread.mean, np.diag(spread.sd**2).ravel(), _DEFAULT_COUNT, d + 2], (rows, 1))
        return NormalWishart.of(default if given is None else np.where(np.isnan(given), default, given), d)

    def rows(self) -> Floats:
        return np.column_stack([self.mean, self.scale.reshape(len(self.mean), -1), self.weight, self.dof])

    def updated(self, moments: Moments) -> NormalWishart:
        n, gap = moments.weight, moments.mean - self.mean
        weight = self.weight + n
        scale = self.scale + n[:, None, None] * (moments.cov + (self.weight / weight)[:, None, None] * outer(gap))
        return NormalWishart(
            self.mean + (n / weight)[:, None] * gap, (scale + scale.swapaxes(1, 2)) / 2, weight, self.dof + n
        )

    def mode(self) -> Floats:
        divisor: Floats = self.dof + self.mean.shape[1] + 2
        return self.scale / divisor[:, None, None]

    def mean_cov(self) -> Floats:
        """E[C] or, where too few degrees of freedom leave that infinite, the inverse of E[C^-1]."""
        spare = self.dof - self.mean.shape[1] - 1
        return self.scale / np.where(spare > 0, spare, self.dof)[:, None, None]

    def log_density(self, mean: Floats, cov: Floats) -> float:
        """Less its constant."""
        scatter = self.scale + self.weight[:, None, None] * outer(mean - self.mean)
        misfit = np.trace(np.linalg.solve(cov, scatter), axis1=1, axis2=2)
        return float(-((self.dof + mean.shape[1] + 2) * np.linalg.slogdet(cov)[1] + misfit).sum() / 2)

    def expected(self) -> Normals:
        """E[log N(x | mean, C)] as the log of one Gaussian, plus a constant."""
        from scipy.special import digamma

        d = self.mean.shape[1]
        log_det = digamma((self.dof[:, None] - np.arange(d)) / 2).sum(axis=1) + d * np.log(2 / self.dof)
        return Normals(self.mean.copy(), self.scale / self.dof[:, None, None], (log_det - d / self.weight) / 2)

    def log_evidence(self, after: NormalWishart) -> float:
        """The log marginal likelihood of the rows that updated this to `after`."""
        from scipy.special import gammaln

        def log_normaliser(own: NormalWishart) -> Floats:
            d = own.mean.shape[1]
            gammas: Floats = gammaln((own.dof[:, None] - np.arange(d)) / 2).sum(axis=1)
            log_det: Floats = np.linalg.slogdet(np.pi * own.scale)[1]
            return np.array(gammas - (own.dof * log_det + d * np.log(own.weight)) / 2)

        return float((log_normaliser(after) - log_normaliser(self)).sum())

    def draw(self, random: np.random.Generator) -> Floats:
        """By Bartlett's decomposition."""
        k, d = self.mean.shape
        bartlett = np.tril(random.normal(size=(k, d, d)), -1)
        bartlett[:, range(d), range(d)] = np.sqrt(random.chisquare(self.dof[:, None] - np.arange(d)))
        root = np.linalg.cholesky(self.scale) @ np.linalg.inv(bartlett).swapaxes(1, 2)
        noise = (root @ random.normal(size=(k, d, 1)))[..., 0] / np.sqrt(self.weight)[:, None]
        return packed(self.mean + noise, root @ root.swapaxes(1, 2))
