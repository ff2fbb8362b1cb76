"""Learning on any factor graph: the row engine gives both terms of the likelihood, or Gibbs chains give one."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar

import numpy as np

from pgmlang.density.boltzmann import Batches
from pgmlang.density.marginalizer import Schedule, Term
from pgmlang.engines.approximate.annealing import ais
from pgmlang.engines.approximate.chains import Chains
from pgmlang.engines.approximate.driver import Resources, Trial
from pgmlang.engines.approximate.field import LogFactorGraph
from pgmlang.engines.approximate.loops import LANES, log_sum
from pgmlang.engines.approximate.search import start_apart
from pgmlang.engines.approximate.sinks import Kept
from pgmlang.engines.rows.engine import RowEngine
from pgmlang.engines.rows.model import SufficientStats
from pgmlang.execution.jit import kernel
from pgmlang.ir.arrays import NO_INTS, Floats, Ints, States, ranks_within, starts_of
from pgmlang.ir.rows import Rows
from pgmlang.lower.problem import FitError, Problem

_MOST_BLANKED = 400  # columns of a pseudolikelihood with anything hidden


class TabularTarget:
    """`cells` holds the Gaussians. `blank` are rows that show nothing, or None if Z is 1."""

    sweep = "single-site sweeps, with blocks over tight factors"

    def __init__(
        self, problem: Problem, engine: RowEngine, blank: Rows | None, engine_for: Callable[[Rows], RowEngine]
    ) -> None:
        self.problem, self.engine, self.cells, self.engine_for = problem, engine, problem.cells.copy(), engine_for
        self._blank, rows = blank and engine_for(blank), engine.own_rows
        self.total, self.data_cost = float(rows.weights.sum()), engine.cost
        self.model_cost = self._blank.cost if self._blank else 0.0
        self._firsts = np.array([table.offset for table in problem.tables if table.rows * table.width], np.int64)
        model, self._is_factor = engine.whole_model, np.isin(np.arange(len(self.cells)), problem.exact_logs[0])
        self._families = model.first.families
        self._variables = np.unique(np.array([v for family in self._families for v in family.scope], np.int64))
        self._columns = model.column_of[self._variables]
        self.codes = np.where(self._columns[:, None] >= 0, rows.codes[self._columns], -1).astype(np.int32)
        self.has_hidden = bool((self.codes < 0).all(axis=1).any())
        self.is_complete = bool((self.codes >= 0).all())

    def run(self, engine: RowEngine, logs: Floats) -> SufficientStats:
        """Each factor is scaled to at most 1, which its counts then undo."""
        numbers, end = self.problem.numbers(self.cells), self.problem.tables[-1].cells.stop
        peaks = np.zeros(len(logs))
        peaks[:end] = np.repeat(
            np.maximum.reduceat(logs[:end], self._firsts).clip(min=-1e300), np.diff(self._firsts, append=end)
        )
        peaks *= self._is_factor
        tally = engine.run(numbers._replace(cells=np.exp(logs - peaks), logs=logs - peaks))[0]
        tally.loglik += float(tally.counts @ peaks)
        return tally

    def _term(self, engine: RowEngine | None, logs: Floats) -> Term:
        tally = engine and self.run(engine, logs)
        return (tally.loglik, tally.counts) if tally else (0.0, np.zeros(len(logs)))

    def data_term(self, logs: Floats) -> Term:
        return self._term(self.engine, logs)

    def model_term(self, logs: Floats) -> Term:
        return self._term(self._blank, logs)

    @cached_property
    def _layout(self) -> tuple[LogFactorGraph, Ints]:
        """A field with a flat factor for each variable, and then the families; and the places of their cells."""
        if self.engine.whole_model.later:
            raise FitError("a model in time is fitted only by its exact likelihood", "use lbfgs, with a narrower step")
        count, members = len(self._variables), [v for family in self._families for v in family.scope]
        widths = np.array([1] * count + [len(family.scope) for family in self._families], np.int64)
        members = [*range(count), *np.searchsorted(self._variables, members).tolist()]
        field = LogFactorGraph.over(
            self.engine.whole_model.cards[self._variables], starts_of(widths), np.array(members, np.int64)
        )
        sizes = np.diff(field.offsets)[count:]
        return field, np.repeat([family.offset for family in self._families], sizes) + ranks_within(sizes)

    def field(self, logs: Floats) -> LogFactorGraph:
        field, places = self._layout
        return field._replace(logs=np.append(np.zeros(field.state_count), logs[places]))

    def _by_cell(self, sums: Floats) -> Floats:
        field, places = self._layout
        return np.bincount(places, sums[field.state_count :], len(self.cells)).astype(float)

    def statistics(self, states: States, weights: Floats) -> Floats:
        sums = np.zeros((len(self._layout[0].logs), LANES))
        self._layout[0].tally(np.ascontiguousarray(states, np.int32), np.ascontiguousarray(weights), sums)
        return self._by_cell(sums.sum(axis=1))

    def _of_whole_rows(self, logs: Floats, at: slice = slice(None)) -> Term:
        field, weights = self.field(logs), self.engine.own_rows.weights[at]
        total, gradient = _conditionals.compiled(field, np.ascontiguousarray(self.codes[:, at]), weights.copy())
        return total, self._by_cell(gradient)

    def pseudolikelihood(self) -> tuple[Callable[[Floats], Term], float]:
        rows = self.engine.own_rows
        if self.is_complete and not self.problem.gaussians:
            return self._of_whole_rows, 20.0 * len(self._layout[0].members) * rows.size
        self._layout  # noqa: B018  (refuses a model in time)
        if len(rows.codes) > _MOST_BLANKED:
            return self.data_term, np.inf
        columns, is_shown = np.arange(len(rows.codes))[:, None], rows.codes >= 0
        counted = self.engine_for(rows._replace(weights=rows.weights * is_shown.sum(axis=0)))
        blanked = [
            self.engine_for(rows._replace(codes=np.where(columns == at, -1, rows.codes)).take(own))
            for at, own in enumerate(is_shown)
            if own.any()
        ]

        def objective(logs: Floats) -> Term:
            terms = [self._term(engine, logs) for engine in blanked]
            total, gradient = self._term(counted, logs)
            return total - sum(term[0] for term in terms), gradient - sum(term[1] for term in terms)

        return objective, sum(engine.cost for engine in blanked)

    def contrast(self, logs: Floats, schedule: Schedule, control: Resources) -> _Contrast:
        if not schedule.is_persistent and not self.is_complete:
            raise FitError("cd needs whole rows, unless the model is of two-state units in pairs", "use pcd")
        return _Contrast(self, logs, schedule, control)

    def measure(self, logs: Floats) -> tuple[str, float]:
        if not self.is_complete:  # the data's weight beside that of a row at random, which needs no Z
            random = np.random.default_rng(0).integers(self._layout[0].cards[:, None], size=(len(self._variables), 64))
            return "log weight over noise", self.data_term(logs)[0] / self.total - float(
                np.median(self.field(logs).log_weights(random))
            )
        some = slice(None, None, -(-self.codes.shape[1] // 300))
        return "pseudolikelihood", self._of_whole_rows(logs, some)[0] / float(self.engine.own_rows.weights[some].sum())

    def annealed(self, logs: Floats, control: Resources, with_states: bool, **options: int) -> Trial:
        watched = np.arange(len(self._variables)) if with_states else NO_INTS
        return ais(self.field(logs), control, lambda: Kept(watched), 20_000 * with_states, **options)


class _Contrast:
    """The data's term is over all the rows, and with anything hidden is renewed as often as is worth it."""

    KEPT: ClassVar[tuple[str, ...]] = ("_steps", "_shown", "_chains.states", "_chains.streams", "_batches.pending")

    def __init__(self, target: TabularTarget, logs: Floats, schedule: Schedule, control: Resources) -> None:
        self.target, self.schedule, self._steps, self._shown = target, schedule, 0, np.zeros(len(logs))
        self._chains = Chains(target.field(logs), control, -(-schedule.batch // LANES))
        self._count = len(self._chains.streams) * LANES
        self._batches = Batches(target.engine.own_rows.weights, self._count, control.random)
        self._chains.start(target.codes[:, next(self._batches)]) if target.is_complete else start_apart(self._chains)
        self.price = (schedule.k + 2) * self._chains.price + 3e5 + 100 * len(logs)
        self._period = int(np.clip(target.data_cost / self.price, 1, 20))

    def step(self, logs: Floats) -> Floats:
        target, shares = self.target, np.full(self._count, 1 / self._count)
        if not self.schedule.is_persistent:
            self._chains.start(target.codes[:, next(self._batches)])
            self._shown = target.statistics(self._chains.present(), shares)
        elif self._steps == 0 or (not target.is_complete and self._steps % self._period == 0):
            self._shown = target.data_term(logs)[1] / target.total
        self._steps += 1
        self._chains.advance("", np.ones(self.schedule.k), target.field(logs).logs)
        return self._shown - target.statistics(self._chains.present(), shares)


@kernel
def _conditionals(field: LogFactorGraph, states: States, weights: Floats) -> tuple[float, Floats]:
    """The weighted sum of log P(variable | the others) over rows and variables, and its gradient by the logs."""
    cards, starts, members, offsets, logs, use_starts, uses, owners = field
    total, gradient, odds = 0.0, np.zeros(len(logs)), np.empty(cards.max())
    places, strides = np.empty(len(starts) - 1, np.int64), np.empty(len(members), np.int64)
    for row in range(states.shape[1]):
        for factor in range(len(places)):
            places[factor], stride = offsets[factor], 1
            for member in range(starts[factor + 1] - 1, starts[factor] - 1, -1):
                places[factor] += stride * states[members[member], row]
                strides[member], stride = stride, stride * cards[members[member]]
        for variable in range(len(cards)):
            own, card = states[variable, row], cards[variable]
            odds[:card] = 0
            for member in uses[use_starts[variable] : use_starts[variable + 1]]:
                for state in range(card):
                    odds[state] += logs[places[owners[member]] + (state - own) * strides[member]]
            normaliser = log_sum(odds, 0, card, 1.0)
            total += weights[row] * (odds[own] - normaliser)
            for state in range(card):
                miss = weights[row] * ((state == own) - math.exp(odds[state] - normaliser))
                for member in uses[use_starts[variable] : use_starts[variable + 1]]:
                    gradient[places[owners[member]] + (state - own) * strides[member]] += miss
    return total, gradient
