"""The Normal-Wishart distribution: the conjugate prior and posterior of a free Gaussian."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pgmlang.families.normal_moments import ColumnScale, packed
from pgmlang.ir.arrays import Floats, outer
from pgmlang.ir.operations import special
from pgmlang.ir.rows import Moments, Normals

_DEFAULT_COUNT = 0.01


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
    def prior(given: Floats | None, rows: int, columns: ColumnScale) -> NormalWishart:
        """What is not given is weak, and on the scale of the data."""
        d = len(columns.mean)
        default = np.tile(np.r_[columns.mean, np.diag(columns.sd**2).ravel(), _DEFAULT_COUNT, d + 2], (rows, 1))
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

    def log_density_gradient(self, mean: Floats, cov: Floats) -> Floats:
        """As a table's rows: by the means, and then by the covariances."""
        inverse, gap = np.linalg.inv(cov), mean - self.mean
        scatter = self.scale + self.weight[:, None, None] * outer(gap)
        of_cov = (inverse @ scatter @ inverse - (self.dof + mean.shape[1] + 2)[:, None, None] * inverse) / 2
        return np.column_stack(
            [-self.weight[:, None] * (inverse @ gap[..., None])[..., 0], of_cov.reshape(len(gap), -1)]
        )

    def expected(self) -> Normals:
        """E[log N(x | mean, C)] as the log of one Gaussian, plus a constant."""
        d = self.mean.shape[1]
        log_det = special("digamma")((self.dof[:, None] - np.arange(d)) / 2).sum(axis=1) + d * np.log(2 / self.dof)
        return Normals(self.mean.copy(), self.scale / self.dof[:, None, None], (log_det - d / self.weight) / 2)

    def log_evidence(self, after: NormalWishart) -> float:
        """The log marginal likelihood of the rows that updated this to `after`."""

        def log_normaliser(law: NormalWishart) -> Floats:
            d = law.mean.shape[1]
            gammas: Floats = special("gammaln")((law.dof[:, None] - np.arange(d)) / 2).sum(axis=1)
            log_det: Floats = np.linalg.slogdet(np.pi * law.scale)[1]
            return np.array(gammas - (law.dof * log_det + d * np.log(law.weight)) / 2)

        return float((log_normaliser(after) - log_normaliser(self)).sum())

    def draw(self, random: np.random.Generator) -> Floats:
        """By Bartlett's decomposition."""
        k, d = self.mean.shape
        bartlett = np.tril(random.normal(size=(k, d, d)), -1)
        bartlett[:, range(d), range(d)] = np.sqrt(random.chisquare(self.dof[:, None] - np.arange(d)))
        root = np.linalg.cholesky(self.scale) @ np.linalg.inv(bartlett).swapaxes(1, 2)
        noise = (root @ random.normal(size=(k, d, 1)))[..., 0] / np.sqrt(self.weight)[:, None]
        return packed(self.mean + noise, root @ root.swapaxes(1, 2))


def for_components(numbers: Floats, d: int) -> Floats:
    """In a prior for all, one number stands for each of the d components."""
    if numbers.shape[-1] == d + d * d + 2:
        return numbers
    scale = (numbers[1] * np.eye(d)).ravel()
    return np.concatenate([np.full(d, numbers[0]), scale, numbers[2:3], np.maximum(numbers[3:], d)])
