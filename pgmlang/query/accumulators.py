"""Accumulates a sampler's output: as weighted counts for each run of a query, or as a set of draws."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pgmlang.engines.approximate.field import LogFactorGraph, cells_of, members_of
from pgmlang.engines.approximate.loops import LANES
from pgmlang.engines.approximate.sinks import Weighing, leaving_out
from pgmlang.engines.exact import trace
from pgmlang.engines.exact.graph import FactorGraph
from pgmlang.engines.exact.planner import Cost, Goal, Weights
from pgmlang.engines.exact.support import propagate
from pgmlang.ir import evidence as ev
from pgmlang.ir import expr as ex
from pgmlang.ir.arrays import Bools, Floats, Ints, States, starts_of
from pgmlang.query.context import EstimatedOutcome, QueryContext, ReducedModel
from pgmlang.query.query import Run

_STATES_AT_ONCE = 1 << 20
_MOST_TESTED = 256
_FEW = 10  # effective samples in a cell, below which their spread says little about its error


class CellCounter:
    """Counts samples of the reduced model for one run: it draws the other tables, and weighs by the other factors."""

    def __init__(self, context: QueryContext, reduced: ReducedModel, run: Run) -> None:
        conditioned, factors = context.beyond(reduced, run)
        graph, goal, self.run, self.reduced = conditioned.graph, run.goal, run, reduced
        probes, is_new = goal.beliefs, conditioned.seen >= 0
        is_new[np.flatnonzero(context.posterior.base.seen >= 0)] = False
        self._seen = np.flatnonzero(is_new)
        counted = np.concatenate([goal.marginals, members_of(graph, probes), goal.keep])
        widths = np.r_[np.ones(len(goal.marginals), np.int64), np.diff(graph.starts)[probes], len(goal.keep)]
        self.used = np.unique(np.concatenate([members_of(graph, factors), counted, self._seen]))
        members, child = np.searchsorted(self.used, graph.members), np.searchsorted(self.used, graph.child)
        self._graph = graph._replace(cards=graph.cards[self.used], members=members, child=child)
        self._tables, self._states_seen = factors[graph.child[factors] >= 0], conditioned.seen[self._seen]
        others = np.setdiff1d(factors[graph.child[factors] < 0], probes)
        self._weigher = self._field(np.diff(graph.starts)[others], members_of(graph, others))
        with np.errstate(divide="ignore"):
            self._weigher.logs[:] = np.log(np.concatenate([np.zeros(0), *map(graph.cells, others.tolist())]))
        self.histogram = self._field(widths, counted)
        context.budget.require(Cost(0, 16.0 * LANES * len(self.histogram.logs)), "counting the samples")

        complete = context.posterior.filled(run.conditioned, run.wanted, context.budget)
        self._complete, self._network, self.cells = complete, context.posterior.network, len(self.histogram.logs)
        pruned = propagate(complete.graph, complete.needed(run.wanted), complete.allowed)
        self.is_possible = pruned is not None
        self.is_live: Bools = np.zeros(len(self.histogram.logs), bool)  # for each cell: not plainly impossible
        if pruned:
            states = pruned[0].live()[cells_of(pruned[0].starts, self.used)]
            self.is_live = self.histogram.probs(states.astype(float)) > 0

    def _field(self, widths: Ints, members: Ints) -> LogFactorGraph:
        return LogFactorGraph.over(self._graph.cards, starts_of(widths), np.searchsorted(self.used, members))

    def count(self, watched: Ints, states: States, weights: Floats, sums: Floats, random: np.random.Generator) -> None:
        full = np.zeros((len(self.used), len(weights)), np.int32)
        self.reduced.compact.restore(watched, states, self.used, full)
        if len(self._tables):
            trace.descend(self._graph, self._tables, random.random(full.shape), full)
        if len(self._seen) or len(self._weigher.logs):
            agrees = (full[np.searchsorted(self.used, self._seen)] == self._states_seen[:, None]).all(axis=0)
            weights = weights * agrees * np.exp(self._weigher.log_weights(full))
        self._count_cells(full, weights, sums)

    def _count_cells(self, states: States, weights: Floats, sums: Floats) -> None:
        self.histogram.tally(states, weights, sums)

    def may_occur(self, is_unseen: Bools) -> Bools:
        """For each cell. A few of the joint table's that no sample hit are each put to the zeros."""
        first, keep, is_live = self.histogram.offsets[-2], self.run.goal.keep, self.is_live.copy()
        graph, factors = self._complete.graph, self._complete.needed(self.run.wanted)
        for cell in np.flatnonzero((is_live & is_unseen)[first:])[: _MOST_TESTED * bool(len(keep))].tolist():
            states = np.array(np.unravel_index(cell, graph.cards[keep]))
            allowed = self._complete.given((ev.Assignment(keep, states, None),), self._network).allowed
            is_live[first + cell] = propagate(graph, factors, allowed) is not None
        return is_live

    def summary(self, sums: Floats, log_scale: float) -> EstimatedOutcome:
        *_, first, end = self.histogram.offsets.tolist()
        table = sums[first:end].reshape(self.run.conditioned.graph.cards[self.run.goal.keep])
        totals = np.add.reduceat(sums, self.histogram.offsets[:-1])
        probs = sums[:first] / np.repeat(totals[:-1], np.diff(self.histogram.offsets[:-1]))
        return EstimatedOutcome(self.run.goal, Weights(table, log_scale), probs)


class ExpressionMean(CellCounter):
    """Evaluates an expression on each sample, so that it needs no table."""

    def __init__(self, context: QueryContext, reduced: ReducedModel, expr: ex.Expr) -> None:
        variables = ex.variables_in(expr)
        run = Run(context.posterior.base, Goal(marginals=variables), variables, lambda _: None)
        super().__init__(context, reduced, run)
        self.expr, self.cells = ex.rename(expr, lambda ids: np.searchsorted(self.used, ids)), ex.lane_count(expr)

    def _count_cells(self, states: States, weights: Floats, sums: Floats) -> None:
        samples = np.flatnonzero(weights)
        lanes = ex.take(self.expr, np.repeat(np.arange(self.cells), len(samples)))
        values = np.zeros((self.cells, len(weights)))
        flat = ex.evaluate(lanes, lambda ids, at: states[ids, samples[at % len(samples)]])
        values[:, samples] = flat.reshape(self.cells, -1)
        sums += (values * weights).reshape(self.cells, -1, LANES).sum(axis=1)


class WeightedCounts(Weighing):
    """The weighted counts of each run's cells, in LANES independent groups."""

    def __init__(self, counters: list[CellCounter], reduced: ReducedModel, random: np.random.Generator) -> None:
        super().__init__()
        self.counters, self.random = counters, random
        self.watched = np.flatnonzero(np.isin(reduced.compact.variables, np.concatenate([r.used for r in counters])))
        self.sums = [np.zeros((counter.cells, LANES)) for counter in counters]

    def _take(self, states: States, weights: Floats, ratio: float) -> None:
        for counter, sums in zip(self.counters, self.sums, strict=True):
            sums *= ratio
            step = LANES * max(1, _STATES_AT_ONCE // LANES // (len(counter.used) + 1))
            for at in range(0, len(weights), step):
                counter.count(self.watched, states[:, at : at + step], weights[at : at + step], sums, self.random)

    def versions(self, size: float) -> Iterator[list[EstimatedOutcome | None]]:
        """Each run's summary: from all the groups; from all but each; and with one more of the `size` effective
        samples in every cell that has few."""
        one, columns = self.totals.sum() / size, []
        for counter, sums in zip(self.counters, self.sums, strict=True):
            jackknifed = leaving_out(sums)
            is_sparse = counter.may_occur(jackknifed[:, 0] == 0) & (jackknifed[:, 0] < _FEW * one)
            columns.append(np.column_stack([jackknifed, jackknifed[:, 0] + one * is_sparse]))
        log_scale = self.peak - np.log(self.count) + self.counters[0].reduced.compact.log_scale
        for at in range(LANES + 2):
            pairs = zip(self.counters, columns, strict=True)
            yield [counter.summary(sums[:, at], log_scale) if counter.is_possible else None for counter, sums in pairs]


class Reservoir(Weighing):
    """A weighted reservoir sample: each of its rows is an independent pick from all the samples."""

    def __init__(self, reduced: ReducedModel, graph: FactorGraph, rows: int, random: np.random.Generator) -> None:
        super().__init__()
        self.reduced, self.graph, self.random = reduced, graph, random
        self.watched = np.arange(len(reduced.compact.variables))
        self.states = np.zeros((len(self.watched), rows), np.min_scalar_type(int(graph.cards.max(initial=1))))

    def _take(self, states: States, weights: Floats, ratio: float) -> None:
        rows, total = self.states.shape[1], weights.sum()
        if count := self.random.binomial(rows, min(1, total / self.totals.sum())):
            picks = self.random.choice(len(weights), count, p=weights / total)
            self.states[:, self.random.choice(rows, count, replace=False)] = states[:, picks]

    def draws(self, rows: int, tables: Ints, random: np.random.Generator) -> Iterator[States]:
        everyone = np.arange(len(self.graph.cards))
        for first in range(0, rows, step := max(16, _STATES_AT_ONCE // len(everyone))):
            picked = self.states[:, first : first + step]
            full = np.zeros((len(everyone), picked.shape[1]), np.int32)
            self.reduced.compact.restore(self.watched, picked, everyone, full)
            trace.descend(self.graph, tables, random.random(full.shape), full)
            yield full
