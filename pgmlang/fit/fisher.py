"""Maximises the expected log-likelihood over params that have no closed form, by Fisher scoring.

Each step solves a weighted least-squares problem, so it is the same in any unit and at any offset. It lands on
the maximum at once for a mean that is linear in its params, and for a variance or an `sd` that is one.
"""

from __future__ import annotations

import numpy as np

from pgmlang.families.normal_wishart import expected_log_density
from pgmlang.fit.formulas import Formulas
from pgmlang.ir.arrays import Floats
from pgmlang.ir.model import Param
from pgmlang.lower.problem import FitError, Statistics, outer

_MOST_STEPS = 300
_MOST_SLOPES = 100_000_000
_LONGEST_LOGIT_STEP = 4
_LARGEST_MISFIT = 1e3  # of a variance, so that a far mean can arrive before the variance grows to meet it


class Scorer:
    def __init__(self, formulas: Formulas, has_priors: bool) -> None:
        self.formulas, self.problem, self.params = formulas, formulas.problem, formulas.numerical
        self.entries = np.flatnonzero(formulas.is_of(self.params))
        self.priors = [
            (p, self.problem.priors[p.name]) for p in self.params if has_priors and p.name in self.problem.priors
        ]
        if len(self.entries) * max(len(self.entries), len(formulas.cells)) > _MOST_SLOPES:
            message = f"{len(self.entries):,} params in {len(formulas.cells):,} cells are too many to fit numerically"
            raise FitError(message, "leave a table free, or give it rows of a `simplex` param")

    def is_saturated(self, cells: Floats) -> bool:
        """Whether real params with no prior have driven a probability almost to 0, as when classes separate."""
        formulas, free = (
            self.formulas,
            [p for p in self.params if p.kind == "real" and p.name not in self.problem.priors],
        )
        lanes = formulas.lanes_of(free)
        return bool((cells[formulas.cells[lanes[~formulas.is_gaussian[lanes]]]] < 1e-10).any())

    def log_prior(self, theta: Floats) -> float:
        """Less its constant."""
        total = 0.0
        for param, prior in self.priors:
            own = theta[param.cells].reshape(param.shape)
            if prior.name == "normal":
                total -= (((own - prior.numbers[..., 0]) / prior.numbers[..., 1]) ** 2).sum() / 2
            else:
                chances = np.stack([own, 1 - own], axis=-1) if param.kind == "unit" else own
                total += ((prior.numbers - 1) * np.log(np.maximum(chances, 1e-300))).sum()
        return total

    def objective(self, theta: Floats, cells: Floats, statistics: Statistics) -> float:
        """Minus infinity where a cell is no probability or a covariance is not positive."""
        total = self.log_prior(theta)
        if not np.isfinite(cells[self.formulas.cells]).all():
            return -np.inf
        moments = dict(zip((table.offset for table in self.problem.gaussians), statistics.moments, strict=True))
        for table in self.formulas.tables:
            if table.columns:
                normals = table.normals(cells)
                try:
                    np.linalg.cholesky(normals.cov)
                except np.linalg.LinAlgError:
                    return -np.inf
                total += expected_log_density(moments[table.offset], normals)
                continue
            own, counts = cells[table.cells], statistics.counts[table.cells]
            if (own < 0).any() or not own[counts > 0].all():
                return -np.inf
            total += float(counts[counts > 0] @ np.log(own[counts > 0]))
        return total

    def system(self, theta: Floats, cells: Floats, statistics: Statistics) -> tuple[Floats, Floats]:
        """(A, r) such that A'r is the gradient and A'A the Fisher information, both over `entries` of theta."""
        _, (lanes, entries, amounts) = self.formulas.slopes(theta)
        column_of = np.full(len(theta), -1)
        column_of[self.entries] = np.arange(len(self.entries))
        places, columns, amounts = (
            self.formulas.cells[lanes],
            column_of[entries],
            np.nan_to_num(amounts, posinf=0, neginf=0),
        )
        moments = dict(zip((table.offset for table in self.problem.gaussians), statistics.moments, strict=True))
        blocks = []
        for table in self.formulas.tables:
            own = (places >= table.offset) & (places < table.cells.stop) & (columns >= 0)
            slopes = np.zeros((table.rows, table.width, len(self.entries)))
            slopes.reshape(-1, len(self.entries))[places[own] - table.offset, columns[own]] = amounts[own]
            if not table.columns:
                blocks.append(_multinomial(slopes, table.of(cells), table.of(statistics.counts)))
                continue
            (weight, mean, cov), normals, d = moments[table.offset], table.normals(cells), len(table.columns)
            white, gap, root = (
                np.linalg.inv(np.linalg.cholesky(normals.cov)),
                mean - normals.mean,
                np.sqrt(weight)[:, None, None],
            )
            blocks.append((root * white @ slopes[:, :d], root * white @ gap[..., None]))
            of_cov = np.einsum(
                "kia,kabp,kjb->kijp", white, slopes[:, d:].reshape(table.rows, d, d, -1), white, optimize=d > 3
            )
            misfit = white @ (cov + outer(gap)) @ white.swapaxes(1, 2) - np.eye(d)
            misfit /= max(1, np.abs(misfit).max() / _LARGEST_MISFIT)
            blocks.append((root[..., None] * of_cov / np.sqrt(2), root * misfit / np.sqrt(2)))
        for param, prior in self.priors:
            own = theta[param.cells].reshape(param.shape)
            slopes = (
                (column_of[param.cells, None] == np.arange(len(self.entries))).reshape(*param.shape, -1).astype(float)
            )
            if prior.name == "normal":
                mean, sd = prior.numbers[..., 0], np.broadcast_to(prior.numbers[..., 1], param.shape)
                blocks.append((slopes / sd[..., None], (mean - own) / sd))
            else:
                if param.kind == "unit":
                    slopes, own = np.stack([slopes, -slopes], axis=-2), np.stack([own, 1 - own], axis=-1)
                blocks.append(_multinomial(slopes, own, np.broadcast_to(prior.numbers - 1, own.shape)))
        design = np.concatenate([block.reshape(-1, len(self.entries)) for block, _ in blocks])
        return design, np.concatenate([np.ravel(residual) for _, residual in blocks])

    def maximise(self, theta: Floats, cells: Floats, statistics: Statistics, precision: float) -> tuple[Floats, Floats]:
        """Climb from theta until a step gains less than `precision` times all the gain so far, or nothing."""
        best = start = self.objective(theta, cells, statistics)
        for _ in range(_MOST_STEPS):
            design, residual = self.system(theta, cells, statistics)
            for param in self.params:
                self._change_coordinates(design, param, theta)
            scales = np.abs(design).max(axis=0)
            scales[scales == 0] = 1
            step = np.linalg.lstsq(design / scales, residual, rcond=1e-12)[0] / scales
            value, trial, trial_cells = self._along(theta, cells, step, statistics, best)
            gain, best, theta, cells = value - best, value, trial, trial_cells
            if not gain > max(1e-15 * abs(best), precision * min(best - start, 1)):
                break
        return theta, cells

    def _along(
        self, theta: Floats, cells: Floats, step: Floats, statistics: Statistics, least: float
    ) -> tuple[float, Floats, Floats]:
        """The best of the step and its halves, which is no worse than not moving."""
        best = least, theta, cells
        for halvings in range(60):
            trial = self._moved(theta, step / 2**halvings)
            trial_cells = self.formulas.filled(cells, trial)
            value = self.objective(trial, trial_cells, statistics)
            if value > best[0]:
                best = value, trial, trial_cells
            elif best[0] > least or value == least:
                break
        return best

    def _columns(self, param: Param) -> slice:
        first = int(np.searchsorted(self.entries, param.first))
        return slice(first, first + param.cells.stop - param.first)

    def _change_coordinates(self, design: Floats, param: Param, theta: Floats) -> None:
        """To those that `_moved` steps in: the square of a positive, the logit of a unit, the logs of a simplex."""
        columns, own = self._columns(param), theta[param.cells]
        if param.kind == "simplex":
            rows = (design[:, columns] * own).reshape(len(design), -1, param.shape[-1])
            design[:, columns] = (rows - rows.sum(axis=2, keepdims=True) * own.reshape(rows.shape[1:])).reshape(
                len(design), -1
            )
        elif param.kind != "real":
            design[:, columns] *= 0.5 / own if param.kind == "positive" else own * (1 - own)

    def _moved(self, theta: Floats, step: Floats) -> Floats:
        theta = theta.copy()
        for param in self.params:
            own, change = theta[param.cells], step[self._columns(param)]
            ratio = np.exp(np.clip(change, -_LONGEST_LOGIT_STEP, _LONGEST_LOGIT_STEP))
            if param.kind == "real":
                own += change
            elif param.kind == "positive":
                own[:] = np.sqrt(np.maximum(own**2 + change, np.maximum(1e-4 * own**2, 1e-280)))
            elif param.kind == "unit":
                own[:] = own * ratio / (own * ratio + 1 - own)
            else:
                rows = (own * ratio).reshape(-1, param.shape[-1])
                own[:] = (rows / rows.sum(axis=1, keepdims=True)).ravel()
        return theta


def _multinomial(slopes: Floats, chances: Floats, counts: Floats) -> tuple[Floats, Floats]:
    """For rows with n counts in all: A = sqrt(n / p) dp, and r = (counts - n p) / sqrt(n p)."""
    totals = counts.sum(axis=-1, keepdims=True)
    expected = totals * chances
    inverse_root = np.where(expected > 1e-290, 1 / np.sqrt(np.maximum(expected, 1e-290)), 0)
    return slopes * (totals * inverse_root)[..., None], (counts - expected) * inverse_root
