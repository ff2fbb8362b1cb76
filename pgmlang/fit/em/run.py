"""One run of EM, accelerated by SQUAREM on the statistics, whose objective never falls."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy, deepcopy
from typing import Any, NamedTuple

import numpy as np

from pgmlang.engines.rows.engine import RowEngine
from pgmlang.engines.rows.model import Normals, Potentials, SufficientStats
from pgmlang.execution.checkpoint import NO_JOURNAL, Journal, Slot
from pgmlang.execution.executor import LOCAL, Executor, quiet
from pgmlang.fit.m_step import MStep
from pgmlang.ir.arrays import Floats
from pgmlang.lower.problem import Estimate, Moments, Role, Statistics, outer

_STATE_TYPES = (Estimate, Statistics, Moments, Potentials, Normals)
_WINDOW = 6  # iterations over which gains are judged: two rounds of acceleration


class EMOptions(NamedTuple):
    """`tolerance` is the gain, for each row, that may be left when a run stops."""

    restarts: int | None = None
    iterations: int = 10_000
    tolerance: float = 1e-9
    accelerate: bool = True
    decompose: bool = False
    on_iteration: Callable[[int, float], None] = quiet
    executor: Executor = LOCAL
    journal: Journal = NO_JOURNAL


class EMRun:
    def __init__(self, updater: MStep, engine: RowEngine, start: Estimate, settings: EMOptions) -> None:
        self.updater, self.engine, self.settings = updater, engine, settings
        self.tolerance = settings.tolerance * float(engine.rows.weights.sum())
        tally, _ = engine.run(start.numbers)
        self.estimate, self.loglik, self.impossible = start, tally.loglik, tally.impossible
        self._guesses = tally.guesses
        self.objective = -np.inf  # a start has none that compares, as it need not be a posterior
        self.trace: list[float] = []
        self.parts: list[dict[str, float]] = []
        self.has_converged = False
        self._trail = [Statistics.of(tally, start.numbers)]  # each is the E-step of the one before's M-step
        self._longest_step, self._idle_steps = 4.0, 0

    @property
    def statistics(self) -> Statistics:
        return self._trail[-1]

    @property
    def rank(self) -> tuple[bool, float]:
        """A run that has collapsed onto a few points wins only if all have."""
        return not self.estimate.has_collapsed, self.objective

    def state(self) -> dict[str, Any]:
        return {name: copy(own) for name, own in vars(self).items() if name not in ("updater", "engine", "settings")}

    def run(self, iterations: int) -> EMRun:
        slot = self.settings.journal.slot(*_STATE_TYPES) if iterations else Slot()
        vars(self).update(slot.saved or {})
        while (
            len(self.trace) < min(iterations, self.settings.iterations)
            and not self.has_converged
            and not self.impossible
        ):
            self._leap() if len(self._trail) == 3 else self._step()
            self.trace.append(self.objective)
            self.has_converged = self.tolerance > 0 and self._is_at_top()
            slot.save(self.state().copy)
            self.settings.on_iteration(len(self.trace), self.objective)
        return self

    def _try(self, statistics: Statistics) -> tuple[Estimate, SufficientStats, Statistics]:
        estimate = self.updater.update(statistics, self.estimate)
        tally, _ = self.engine.run(estimate.numbers._replace(guesses=self._guesses))
        return estimate, tally, Statistics.of(tally, estimate.numbers)

    def _accept(self, estimate: Estimate, tally: SufficientStats) -> None:
        self.estimate, self.loglik, self._guesses = estimate, tally.loglik, tally.guesses
        self.objective = tally.loglik + estimate.penalty

    def _step(self) -> None:
        estimate, tally, statistics = self._try(self.statistics)
        loglik = tally.loglik
        if self.settings.decompose:
            entropy = self.loglik - self.updater.expected_log_joint(self.statistics, self.estimate)
            joint = self.updater.expected_log_joint(self.statistics, estimate)
            self.parts.append(
                {"expected_log_joint": joint, "entropy": entropy, "kl": loglik - joint - entropy, "loglik": loglik}
            )
        gain = loglik + estimate.penalty - self.objective
        self._idle_steps = 0 if gain > 1e-14 * abs(loglik) else self._idle_steps + 1
        if gain >= 0:  # rounding, or a variance floor, can lose a little
            self._accept(estimate, tally)
            self._trail = [*self._trail, statistics] if self.settings.accelerate else [statistics]

    def _leap(self) -> None:
        """From statistics x, with r = x1 - x0 and v = x2 - 2 x1 + x0, try x0 + 2 a r + a^2 v for a = |r| / |v|."""
        x0, x1, x2 = map(self._coordinates, self._trail)
        r, v = x1 - x0, x2 - 2 * x1 + x0
        length = float(np.clip(np.sqrt((r * r).sum() / max((v * v).sum(), 1e-300)), 1, self._longest_step))
        estimate, tally, statistics = self._try(self._statistics(x0 + 2 * length * r + length**2 * v))
        if tally.loglik + estimate.penalty >= self.objective and estimate.has_collapsed <= self.estimate.has_collapsed:
            self._accept(estimate, tally)
            self._trail = [statistics]
            self._longest_step *= 4 if length == self._longest_step else 1
        else:
            self._trail, self._longest_step = self._trail[-1:], max(2.0, length / 4)

    def _is_at_top(self) -> bool:
        """Whether steps gain nothing, or the gains are shrinking so that all those to come are within tolerance."""
        if self._idle_steps >= 2 or len(self.trace) <= 2 * _WINDOW:
            return self._idle_steps >= 2
        first, middle, last = self.trace[-1 - 2 * _WINDOW :: _WINDOW]
        earlier, latest = middle - first, last - middle
        return latest < earlier and latest / (1 - latest / earlier) < self.tolerance

    def _coordinates(self, statistics: Statistics) -> Floats:
        """Square roots, so that any point gives counts and covariances that are not negative; on one scale."""
        parts = [np.sqrt(statistics.counts)]
        for table, (weight, mean, cov) in zip(self.updater.problem.gaussians, statistics.moments, strict=True):
            if table.role is not Role.FIXED:
                centre, sd = self._scale(table.columns)
                values, vectors = np.linalg.eigh(cov / outer(sd))
                root = (vectors * np.sqrt(np.maximum(values, 0))[:, None]) @ vectors.swapaxes(1, 2)
                own = np.column_stack([np.ones(len(mean)), (mean - centre) / sd, root.reshape(len(mean), -1)])
                parts.append((np.sqrt(weight)[:, None] * own).ravel())
        return np.concatenate(parts)

    def _statistics(self, point: Floats) -> Statistics:
        end, moments = len(self.statistics.counts), []
        counts = point[:end] ** 2
        for table, latest in zip(self.updater.problem.gaussians, self.statistics.moments, strict=True):
            if table.role is not Role.FIXED:
                (centre, sd), d = self._scale(table.columns), len(table.columns)
                own = point[end : (end := end + table.rows * (1 + table.width))].reshape(table.rows, -1)
                unit = own[:, 1:] / np.where(np.abs(own[:, :1]) > 1e-100, own[:, :1], np.inf)
                root = unit[:, d:].reshape(-1, d, d)
                latest = Moments(own[:, 0] ** 2, centre + sd * unit[:, :d], root @ root * outer(sd))
            moments.append(latest)
        return Statistics(counts, tuple(moments))

    def _scale(self, columns: tuple[int, ...]) -> tuple[Floats, Floats]:
        centre, sd = self.updater.spread.of(columns)
        return centre, np.where(sd > 0, sd, 1)


def advance(climbs: list[EMRun], iterations: int) -> list[EMRun]:
    """Runs on one engine. On a cluster each is a task, unless the engine's passes are."""
    updater, engine, settings = climbs[0].updater, climbs[0].engine, climbs[0].settings
    if not settings.executor.is_remote or engine.parts or len(climbs) == 1:
        return [climb.run(iterations) for climb in climbs]
    slots = [settings.journal.slot(*_STATE_TYPES) for _ in climbs]
    bare = settings._replace(on_iteration=quiet, executor=LOCAL, journal=NO_JOURNAL)
    setting = settings.executor.shared({"updater": updater, "engine": engine, "settings": bare})
    states = [slot.saved or climb.state() for slot, climb in zip(slots, climbs, strict=True)]
    for climb, slot, state in zip(
        climbs, slots, settings.executor.map(_advanced, states, setting, iterations), strict=True
    ):
        vars(climb).update(state)
        slot.save(climb.state().copy)
        settings.on_iteration(len(climb.trace), climb.objective)
    return climbs


def _advanced(state: dict[str, Any], setting: dict[str, Any], iterations: int) -> dict[str, Any]:
    climb = EMRun.__new__(EMRun)
    vars(climb).update(deepcopy(state), **setting)
    return climb.run(iterations).state()
