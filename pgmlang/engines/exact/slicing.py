"""Trades time for memory: a plan too large to hold is run once for each setting of a few variables."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from pgmlang.engines.exact import order, plan
from pgmlang.engines.exact.planner import Cost, Job, Outcome, Weights, planned, stages_of
from pgmlang.engines.exact.support import Scopes
from pgmlang.ir.arrays import Floats, Ints, States, ranks_within

_EFFORT = 4  # times the usual search for an order
_OPERATIONS_A_SLICE, _OPERATIONS_A_STEP = 1e5, 200  # beyond the arithmetic
_MOST_CUTS = 40


@dataclass
class Sliced:
    """A sliced job. `job` has each `cut` variable in the first of `counts` states. Uncut, it costs `whole`."""

    job: Job
    cut: list[int]
    counts: list[int]
    whole: Cost
    progress: Callable[[str], None] = lambda text: None

    @property
    def cost(self) -> Cost:
        """The cost of all the slices. Draws run a slice again, once its probability is known."""
        each, graph, goal = self.job.cost, self.job.graph, self.job.goal
        steps = len(self.job.plan.steps) if self.job.plan else 0
        operations = each.operations + bool(self.cut) * (_OPERATIONS_A_SLICE + _OPERATIONS_A_STEP * steps)
        sums = prod(graph.cards[goal.keep].tolist()) + graph.cards[goal.marginals].sum()
        sums += sum(len(graph.cells(factor)) for factor in self.job.factors[goal.beliefs].tolist())
        return Cost(operations * prod(self.counts) * (1 + goal.draws), each.memory_bytes + 32.0 * sums, each.is_floor)

    def slice(self, number: int) -> Job:
        support = self.job.support
        firsts, states = support.starts[self.cut], support.states.copy()
        states[firsts] = support.states[firsts + np.array(np.unravel_index(number, self.counts), np.int64)]
        return replace(self.job, support=support._replace(states=states))

    def run(self) -> SlicedOutcome:
        outcome, count = SlicedOutcome(self), prod(self.counts)
        for number in range(count):
            outcome.add(number, self.slice(number).run())
            self.progress(f"exact inference: slice {number + 1:,} of {count:,}")
        return outcome


class SlicedOutcome:
    """The slices' outcomes together, which reads as one outcome does."""

    def __init__(self, sliced: Sliced) -> None:
        self._sliced, self.goal = sliced, sliced.job.goal
        self._totals: dict[int, float] = {}  # of the slices that have any weight
        self._logs: Floats = np.array(-np.inf)
        self._beliefs: Floats = np.zeros(())
        self._best: Ints = np.zeros(0, np.int64)

    @property
    def is_possible(self) -> bool:
        return bool(self._totals)

    def add(self, number: int, outcome: Outcome) -> None:
        if not outcome.is_possible:
            return
        weights, before = outcome.weights(), self._logs
        logs = weights.logs() + weights.log_scale
        self._totals[number] = float(logs.max())
        self._logs = (np.maximum if len(self.goal.maximise) else np.logaddexp)(before, logs)
        if len(self.goal.maximise) and logs.max() > before.max():
            self._best = outcome.best_states()
        if len(self.goal.marginals) or len(self.goal.beliefs):
            self._beliefs = self._beliefs * np.exp(before - self._logs) + outcome.beliefs() * np.exp(logs - self._logs)

    def log_total(self) -> float:
        return float(self._logs)

    def weights(self) -> Weights:
        return Weights(np.asarray(self._logs), 0.0, in_logs=True)

    def beliefs(self) -> Floats:
        return np.array(np.minimum(self._beliefs, 1) if self._beliefs.ndim else np.zeros(0))

    def best_states(self) -> Ints:
        return self._best

    def draws(self, rows: int, tables: Ints, random: np.random.Generator) -> Iterator[States]:
        probs = np.exp(np.array(list(self._totals.values())) - self._logs)
        chosen = random.choice(list(self._totals), rows, p=probs / probs.sum())
        cards = self._sliced.job.graph.cards
        states = np.empty((len(cards), rows), np.min_scalar_type(-cards.max()))
        for number in np.unique(chosen).tolist():
            at = np.flatnonzero(chosen == number)
            for block in self._sliced.slice(number).run().draws(len(at), tables, random):
                states[:, at[: block.shape[1]]], at = block, at[block.shape[1] :]
        yield states


def within(start: Job | Sliced, memory_bytes: float, most_operations: float) -> Sliced | None:
    """A longer search for an order, and then one cut after another. None if that does not get there."""
    if start.cost.is_floor or start.cost.operations > most_operations:
        return None
    sliced = start if isinstance(start, Sliced) else _reordered(Sliced(start, [], [], start.cost), _EFFORT)
    while sliced.cost.operations <= most_operations and len(sliced.cut) <= _MOST_CUTS:
        if sliced.cost.memory_bytes <= memory_bytes:
            return sliced
        if (variable := _next_cut(sliced.job)) is None:
            break
        counts = [*sliced.counts, int(sliced.job.support.cards[variable])]
        cut = replace(sliced, job=_fixing(sliced.job, variable), cut=[*sliced.cut, variable], counts=counts)
        sliced = _reordered(cut, 1 / _EFFORT)
    return None


def _reordered(sliced: Sliced, effort: float) -> Sliced:
    job, cards = sliced.job, sliced.job.support.cards
    ordering = order.search(cards, stages_of(len(cards), job.goal), job.scopes, job.threads, effort)
    other = replace(job, order=ordering, plan=planned(cards, job.scopes, ordering, job.goal))
    return replace(sliced, job=min(job, other, key=lambda choice: choice.cost.memory_bytes * choice.cost.operations))


def _next_cut(job: Job) -> int | None:
    """The variable that most of the large tensors hold, and most of the work, which then is not done twice."""
    assert job.plan is not None
    steps, cards = job.plan.steps, job.support.cards
    ranks, sizes = steps[:, plan.RANK], steps[:, plan.SIZE].astype(float)
    axes = job.plan.axes[np.repeat(steps[:, plan.START], ranks) + ranks_within(ranks)]
    fractions = sizes**2 / (sizes**2).sum() + steps[:, plan.WORK] / steps[:, plan.WORK].sum() / 2
    gains = np.bincount(axes, np.repeat(fractions, ranks), len(cards)) / np.log(cards + 6)
    if len(job.goal.maximise):  # a sum cannot come outside a maximum
        gains *= stages_of(len(cards), job.goal) == plan.MAXIMISED
    return int(gains.argmax()) if gains.any() else None


def _fixing(job: Job, variable: int) -> Job:
    is_kept, cards = job.scopes.axes != variable, job.support.cards.copy()
    cards[variable] = 1
    scopes = Scopes(np.append(0, np.cumsum(is_kept))[job.scopes.starts], job.scopes.axes[is_kept])
    rest = job.order._replace(variables=job.order.variables[job.order.variables != variable])
    support = job.support._replace(cards=cards)
    return replace(job, support=support, scopes=scopes, order=rest, plan=planned(cards, scopes, rest, job.goal))
