"""Sinks for samples: weighted counts for each run of a question, or a set of draws."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pgmlang.engines.approximate.field import LogFactorGraph, cells_of
from pgmlang.engines.approximate.loops import LANES
from pgmlang.engines.approximate.sinks import Weighing, leaving_out
from pgmlang.engines.exact import trace
from pgmlang.engines.exact.graph import FactorGraph
from pgmlang.engines.exact.planner import Cost, Goal, Weights
from pgmlang.engines.exact.support import propagate
from pgmlang.ir import evidence as ev
from pgmlang.ir import expr as ex
from pgmlang.ir.arrays import Bools, Floats, Ints, States, starts_of
from pgmlang.query.context import QueryContext, ReducedModel, Summary
from pgmlang.query.query import Run

_STATES_AT_ONCE = 1 << 20
_MOST_TESTED = 256
_FEW = 10  # effective samples in a cell, below which their spread says little about its error


class Reader:
    """Takes samples of the core on to one run: draws its other tables, weighs by its other factors, and counts."""

    def __init__(self, context: QueryContext, reduced: ReducedModel, run: Run) -> None:
        whole, factors = context.beyond(reduced, run)
        graph, goal, self.run, self.reduced = whole.graph, run.goal, run, reduced
        probes, is_new = goal.beliefs, whole.seen >= 0
        is_new[np.flatnonzero(context.posterior.base.seen >= 0)] = False
        self._seen = np.flatnonzero(is_new)
        counted = np.concatenate([goal.marginals, graph.members[cells_of(graph.starts, probes)], goal.keep])
        widths = np.r_[np.ones(len(goal.marginals), np.int64), np.diff(graph.starts)[probes], len(goal.keep)]
        self.used = np.unique(np.concatenate([graph.members[cells_of(graph.starts, factors)], counted, self._seen]))
        self._graph = graph._replace(
            cards=graph.cards[self.used],
            members=np.searchsorted(self.used, graph.members),
            child=np.searchsorted(self.used, graph.child),
        )
        self._tables, self._states_seen = factors[graph.child[factors] >= 0], whole.seen[self._seen]
        others = np.setdiff1d(factors[graph.child[factors] < 0], probes)
        self._weigher = self._field(np.diff(graph.starts)[others], graph.members[cells_of(graph.starts, others)])
        for at, factor in enumerate(others.tolist()):
            with np.errstate(divide="ignore"):
                self._weigher.logs[self._weigher.offsets[at] : self._weigher.offsets[at + 1]] = np.log(
                    graph.cells(factor)
                )
        self.counter = self._field(widths, counted)
        context.budget.require(Cost(0, 16.0 * LANES * len(self.counter.logs)), "counting the samples")

        complete = context.posterior.filled(run.whole, run.wanted, context.budget)
        self._complete, self._network, self.cells = complete, context.posterior.network, len(self.counter.logs)
        reduced = propagate(complete.graph, complete.needed(run.wanted), complete.allowed)
        self.is_possible = reduced is not None
        self.is_live: Bools = np.zeros(len(self.counter.logs), bool)  # for each cell: not plainly impossible
        if reduced:
            states = reduced[0].live()[cells_of(reduced[0].starts, self.used)]
            self.is_live = self.counter.chances(states.astype(float)) > 0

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
        self._tally(full, weights, sums)

    def _tally(self, states: States, weights: Floats, sums: Floats) -> None:
        self.counter.tally(states, weights, sums)

    def may_occur(self, is_unseen: Bools) -> Bools:
        """For each cell. A few of the joint table's that no sample hit are each put to the zeros."""
        first, keep, whole, is_live = self.counter.offsets[-2], self.run.goal.keep, self._complete, self.is_live.copy()
        for cell in np.flatnonzero((is_live & is_unseen)[first:])[: _MOST_TESTED * bool(len(keep))].tolist():
            states = np.array(np.unravel_index(cell, whole.graph.cards[keep]))
            allowed = whole.given((ev.Assignment(keep, states, None),), self._network).allowed
            is_live[first + cell] = propagate(whole.graph, whole.needed(self.run.wanted), allowed) is not None
        return is_live

    def summary(self, sums: Floats, log_scale: float) -> Summary:
        *_, first, end = self.counter.offsets.tolist()
        table = sums[first:end].reshape(self.run.whole.graph.cards[self.run.goal.keep])
        totals = np.add.reduceat(sums, self.counter.offsets[:-1])
        chances = sums[:first] / np.repeat(totals[:-1], np.diff(self.counter.offsets[:-1]))
        return Summary(self.run.goal, Weights(table, log_scale), chances)


class Averager(Reader):
    """Evaluates an expression on each sample, so that it needs no table."""

    def __init__(self, context: QueryContext, reduced: ReducedModel, expr: ex.Expr) -> None:
        variables = ex.variables_in(expr)
        super().__init__(
            context, reduced, Run(context.posterior.base, Goal(marginals=variables), variables, lambda _: None)
        )
        self.expr, self.cells = ex.rename(expr, lambda ids: np.searchsorted(self.used, ids)), ex.lane_count(expr)

    def _tally(self, states: States, weights: Floats, sums: Floats) -> None:
        samples = np.flatnonzero(weights)
        lanes = ex.take(self.expr, np.repeat(np.arange(self.cells), len(samples)))
        values = np.zeros((self.cells, len(weights)))
        values[:, samples] = ex.evaluate(lanes, lambda ids, at: states[ids, samples[at % len(samples)]]).reshape(
            self.cells, -1
        )
        sums += (values * weights).reshape(self.cells, -1, LANES).sum(axis=1)


class Tallies(Weighing):
    def __init__(self, readers: list[Reader], reduced: ReducedModel, random: np.random.Generator) -> None:
        super().__init__()
        self.readers, self.random = readers, random
        self.watched = np.flatnonzero(np.isin(reduced.compact.variables, np.concatenate([r.used for r in readers])))
        self.sums = [np.zeros((reader.cells, LANES)) for reader in readers]

    def _take(self, states: States, weights: Floats, ratio: float) -> None:
        for reader, sums in zip(self.readers, self.sums, strict=True):
            sums *= ratio
            step = LANES * max(1, _STATES_AT_ONCE // LANES // (len(reader.used) + 1))
            for at in range(0, len(weights), step):
                reader.count(self.watched, states[:, at : at + step], weights[at : at + step], sums, self.random)

    def versions(self, size: float) -> Iterator[list[Summary | None]]:
        """Each run's summary: from all the groups; from all but each; and with one more of the `size` effective
        samples in every cell that has few."""
        one, columns = self.totals.sum() / size, []
        for reader, sums in zip(self.readers, self.sums, strict=True):
            own = leaving_out(sums)
            columns.append(
                np.column_stack([own, own[:, 0] + one * (reader.may_occur(own[:, 0] == 0) & (own[:, 0] < _FEW * one))])
            )
        log_scale = self.peak - np.log(self.count) + self.readers[0].reduced.compact.log_scale
        for at in range(LANES + 2):
            pairs = zip(self.readers, columns, strict=True)
            yield [reader.summary(own[:, at], log_scale) if reader.is_possible else None for reader, own in pairs]


class Reservoir(Weighing):
    """Each of its rows is an independent pick from all the samples, by weight."""

    def __init__(self, reduced: ReducedModel, graph: FactorGraph, rows: int, random: np.random.Generator) -> None:
        super().__init__()
        self.reduced, self.graph, self.random, self.watched = (
            reduced,
            graph,
            random,
            np.arange(len(reduced.compact.variables)),
        )
        self.states = np.zeros((len(self.watched), rows), np.min_scalar_type(int(graph.cards.max(initial=1))))

    def _take(self, states: States, weights: Floats, ratio: float) -> None:
        rows, total = self.states.shape[1], weights.sum()
        if count := self.random.binomial(rows, min(1, total / self.totals.sum())):
            picks = self.random.choice(len(weights), count, p=weights / total)
            self.states[:, self.random.choice(rows, count, replace=False)] = states[:, picks]

    def draws(self, rows: int, tables: Ints, random: np.random.Generator) -> Iterator[States]:
        everyone = np.arange(len(self.graph.cards))
        for first in range(0, rows, step := max(16, _STATES_AT_ONCE // len(everyone))):
            own = self.states[:, first : first + step]
            full = np.zeros((len(everyone), own.shape[1]), np.int32)
            self.reduced.compact.restore(self.watched, own, everyone, full)
            trace.descend(self.graph, tables, random.random(full.shape), full)
            yield full
