"""The M-step: from statistics to an estimate, family by family."""

from __future__ import annotations

import numpy as np

from pgmlang.families import normal_wishart
from pgmlang.families.dirichlet import Simplices
from pgmlang.families.normal_wishart import NormalWishart, Spread
from pgmlang.fit.fisher import Scorer
from pgmlang.fit.formulas import Formulas, neutral
from pgmlang.ir.arrays import NO_INTS, Floats
from pgmlang.lower.problem import Estimate, FitError, Moments, Problem, Role, Statistics, Table

MLE, MAP, BAYES = "mle", "map", "bayes"
COVARIANCE = "covariance of the params"  # a key among the posteriors


class MStep:
    def __init__(self, problem: Problem, spread: Spread, target: str, formulas: Formulas | None) -> None:
        self.problem, self.spread, self.target, self.formulas = problem, spread, target, formulas
        self.free = [table for table in problem.tables if table.role is Role.FREE and not table.columns]
        self.free_cells = np.concatenate([NO_INTS, *(np.arange(t.cells.start, t.cells.stop) for t in self.free)])
        priors = [np.ones(t.rows * t.width) if t.prior is None or target == MLE else t.prior.ravel() for t in self.free]
        widths = np.repeat([t.width for t in self.free], [t.rows for t in self.free]).astype(np.int64)
        self.simplices = Simplices(widths, np.concatenate([np.zeros(0), *priors]))
        self.scorer = Scorer(formulas, target != MLE) if formulas and formulas.numerical else None

    @property
    def dimension(self) -> int:
        free = [(t.rows, t.width, len(t.columns)) for t in self.problem.tables if t.role is Role.FREE]
        cells = sum(rows * (d * (d + 3) // 2 if d else width - 1) for rows, width, d in free)
        return cells + (self.formulas.dimension if self.formulas else 0)

    def plain(self, cells: Floats, theta: Floats) -> Estimate:
        cells = self.formulas.filled(cells, theta) if self.formulas else cells
        return Estimate(cells, theta, self.problem.numbers(cells))

    def neutral(self, attempt: int = 0) -> Estimate:
        """The given starting values; and elsewhere uniform tables, and Gaussians as wide as their columns."""
        cells = self.problem.cells.copy()
        for table in self.problem.tables:
            if table.role is Role.FREE and not table.has_start:
                mean, sd = self.spread.of(table.columns)
                table.of(cells)[:] = np.r_[mean, np.diag(sd**2).ravel()] if table.columns else 1 / table.width
        if self.formulas is None:
            return self.plain(cells, np.zeros(0))
        # A real param with no start is tried at 0, and then at values that can be a probability or a covariance.
        for guess in (0.0, 0.1, None):
            theta = np.zeros(self.formulas.size)
            for param in self.problem.params:
                own = neutral(param)
                if param.kind == "real":
                    is_square = len(param.shape) > 1 and param.shape[-1] == param.shape[-2]
                    own += guess if guess is not None else np.eye(param.shape[-1]) if is_square else 0.5
                theta[param.cells] = (own if param.start is None else param.start).ravel()
            estimate = self.plain(cells, self.formulas.nudged(theta, attempt))
            if (wrong := self._first_invalid(estimate, needs_room=guess is not None)) is None:
                return estimate
        assert wrong is not None
        raise FitError(
            "is not a distribution at the start", "give its params kinds, or start values", cell=wrong.offset
        )

    def _first_invalid(self, estimate: Estimate, needs_room: bool) -> Table | None:
        assert self.formulas is not None
        generic = self.formulas.filled(estimate.cells, self.formulas.random_theta(np.random.default_rng(0)))
        for table in self.formulas.tables:
            own = estimate.cells[table.cells]
            if not np.isfinite(own).all():
                return table
            if table.columns and not (np.linalg.eigvalsh(table.normals(estimate.cells).cov) > 0).all():
                return table
            if not table.columns and ((own < 0).any() or (needs_room and generic[table.cells][own == 0].any())):
                return table
        return None

    def update(self, statistics: Statistics, before: Estimate, precision: float = 1e-3) -> Estimate:
        cells, theta, counts = before.cells.copy(), before.theta.copy(), statistics.counts
        logs = np.zeros(len(cells))  # what an expected log adds to the log of the mean
        posteriors: dict[int | str, Floats] = {}
        cells[self.free_cells], logs[self.free_cells], penalty = self._rows(self.simplices, counts[self.free_cells])
        is_floored, expected = False, {}

        for table, moments in zip(self.problem.gaussians, statistics.moments, strict=True):
            if table.role is not Role.FREE:
                continue
            spread = self.spread.of(table.columns)
            if self.target == MLE or (self.target == MAP and table.prior is None):
                table.of(cells)[:], hit = normal_wishart.maximum(moments, spread)
                is_floored |= hit
                continue
            prior = NormalWishart.prior(table.prior, table.rows, spread)
            after = prior.updated(moments)
            cov, hit = normal_wishart.floored(after.mode() if self.target == MAP else after.mean_cov(), spread)
            table.of(cells)[:], is_floored = normal_wishart.packed(after.mean, cov), is_floored or hit
            if self.target == MAP:
                penalty += prior.log_density(after.mean, cov)
            else:
                posteriors[table.offset], expected[table.offset] = after.rows(), after.expected()
                penalty += prior.log_evidence(after) - normal_wishart.expected_log_density(moments, after.expected())

        if self.formulas:
            powers = self.formulas.powers
            slots = (
                powers.simplices
                if self.target != MLE
                else Simplices(powers.simplices.widths, np.ones_like(powers.simplices.prior))
            )
            chances, gaps, cost = self._rows(slots, powers.counts(counts))
            powers.store(chances, theta)
            np.add.at(logs, powers.cells, powers.powers * gaps[powers.slots])
            cells, penalty = self.formulas.filled(cells, theta), penalty + cost
            posteriors |= powers.by_name(slots.prior + powers.counts(counts)) if self.target == BAYES else {}
        if self.scorer:
            theta, cells, hit = self._scored(theta, cells, statistics, precision)
            is_floored, penalty = is_floored or hit, penalty + self.scorer.log_prior(theta)
            if self.target == BAYES:
                penalty += self._linear_posterior(theta, cells, statistics, posteriors)

        numbers = self.problem.numbers(cells)
        if self.target == BAYES:
            posteriors |= {t.offset: (1.0 if t.prior is None else t.prior) + t.of(counts) for t in self.free}
            normals = tuple(
                expected.get(t.offset, n) for t, n in zip(self.problem.gaussians, numbers.normals, strict=True)
            )
            numbers = numbers._replace(cells=cells * np.exp(logs), logs=numbers.logs + logs, normals=normals)
        pairs = zip(self.problem.gaussians, statistics.moments, strict=True)
        spreads = ((own, self.spread.of(table.columns)) for table, own in pairs if table.role is not Role.FIXED)
        has_collapsed = is_floored and any(normal_wishart.has_collapsed(*pair) for pair in spreads if pair[1].sd.all())
        return Estimate(cells, theta, numbers, penalty, is_floored, has_collapsed, posteriors)

    def _rows(self, simplices: Simplices, counts: Floats) -> tuple[Floats, Floats, float]:
        """The probabilities, what their expected logs add to their logs, and their part of the penalty."""
        if self.target != BAYES:
            chances, log_prior = simplices.mode(counts)
            return chances, np.zeros(len(counts)), log_prior
        chances, (logs, divergence) = simplices.normalised(simplices.prior + counts), simplices.expected_logs(counts)
        return chances, logs - np.log(chances), -divergence

    def _scored(
        self, theta: Floats, cells: Floats, statistics: Statistics, precision: float
    ) -> tuple[Floats, Floats, bool]:
        """If a variance falls through its floor, climb again towards statistics that are at the floor."""
        assert self.scorer is not None
        found = self.scorer.maximise(theta, cells, statistics, precision)
        raised, is_floored = [], False
        for table, (weight, mean, cov) in zip(self.problem.gaussians, statistics.moments, strict=True):
            spread, own = self.spread.of(table.columns), table.normals(found[1]).cov
            is_low = (
                table.role is Role.FORMULA and spread.sd.all() and normal_wishart.floored(own * (1 - 1e-9), spread)[1]
            )
            is_low = is_low and not np.array_equal(own, table.normals(self.neutral().cells).cov)
            raised.append(Moments(weight, mean, normal_wishart.floored(cov, spread)[0] if is_low else cov))
            is_floored |= bool(is_low)
        if is_floored:
            found = self.scorer.maximise(theta, cells, statistics._replace(moments=tuple(raised)), 0)
        return *found, is_floored

    def _linear_posterior(
        self, theta: Floats, cells: Floats, statistics: Statistics, posteriors: dict[int | str, Floats]
    ) -> float:
        """Linear means under normal priors have a normal posterior. Gives log det(posterior / prior covariance) / 2."""
        assert self.scorer is not None
        design = self.scorer.system(theta, cells, statistics)[0]
        root = np.linalg.inv(np.linalg.qr(design, mode="r"))
        posteriors[COVARIANCE] = root @ root.T
        prior_sds = [np.broadcast_to(prior.numbers[..., 1], param.shape).ravel() for param, prior in self.scorer.priors]
        return float(np.log(np.abs(np.diag(root))).sum() - np.log(np.concatenate(prior_sds)).sum())

    def expected_log_joint(self, statistics: Statistics, estimate: Estimate) -> float:
        """E[log P(cells, hidden | estimate)], under the distribution that gave the statistics."""
        numbers, used = estimate.numbers, statistics.counts > 0
        pairs = zip(statistics.moments, numbers.normals, strict=True)
        return float(statistics.counts[used] @ numbers.logs[used]) + sum(
            normal_wishart.expected_log_density(*pair) for pair in pairs
        )
