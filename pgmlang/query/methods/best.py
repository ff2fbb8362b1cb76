"""An approximate `argmax`. Its `gap` bounds how much higher the log probability of the true best can be."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from pgmlang.engines.approximate.bounds import bounds
from pgmlang.engines.approximate.driver import NoWeight, Unreliable
from pgmlang.engines.approximate.field import LogFactorGraph, compact
from pgmlang.engines.approximate.loops import new_streams
from pgmlang.engines.approximate.minibucket import MiniBuckets
from pgmlang.engines.approximate.propagation import Propagation
from pgmlang.engines.approximate.search import best_state, no_state_found, solved
from pgmlang.engines.exact.planner import Goal
from pgmlang.ir.answer import Answer
from pgmlang.ir.arrays import NO_INTS, Ints
from pgmlang.query import questions
from pgmlang.query.methods.reduced import QueryContext, ReducedModel
from pgmlang.query.methods.variational import unsettled
from pgmlang.query.query import Query

_MOST_COMPARED_CELLS = 256
_ERRORS = 3  # standard errors that a gap between estimates allows on each side

Estimator = Callable[[Query], Answer]


def has_few_states(asking: QueryContext) -> bool:
    return prod(asking.posterior.network.graph.cards[asking.posterior.targets[:64]].tolist()) <= _MOST_COMPARED_CELLS


def among_few(asking: QueryContext, estimate: Estimator) -> Answer:
    """The largest cell of an estimated table."""
    network, evidence, targets = asking.posterior.network, asking.posterior.evidence, asking.posterior.targets
    found = estimate(
        questions.probability(network, evidence, (), targets, NO_INTS, lambda w: w.probabilities().ravel().tolist())
    )
    chances, errors = np.array(found.value), np.array(found.std_error)
    best = int(chances.argmax())
    rival = np.delete(chances + _ERRORS * errors, best).max(initial=0)
    gap = np.log(max(1, rival / max(chances[best] - _ERRORS * errors[best], 1e-300)))
    states = np.array(np.unravel_index(best, network.graph.cards[targets]), np.int64)
    value = {"assignment": questions.assignment(network, targets, states), "logP": float(np.log(chances[best]))}
    return found._replace(value=value | {"gap": float(gap)}, std_error={"logP": float(errors[best] / chances[best])})


def searched(
    asking: QueryContext, method: str, options: dict[str, Any], log_total: Callable[[ReducedModel], Answer]
) -> Answer:
    """The gap is an upper bound on the best weight, less the found one's or a lower bound on it."""
    targets, resources, most_cells = asking.posterior.targets, asking.resources, options.get("max_cells")
    core = asking.core(targets)
    field, log_scale, variables, _ = core.compact
    base = asking.posterior.filled(asking.posterior.base, targets, asking.budget)
    own = np.flatnonzero(np.isin(variables, np.append(targets, questions.determined(base, targets))))
    diagnostics, notes, tried = {}, tuple[str, ...](), list[Ints | None]()
    if len(own) == len(variables):
        state, upper = best_state(field, resources, most_cells)
        tried.append(state)
    else:
        buckets = MiniBuckets(field, resources, most_cells, own)
        upper = buckets.bound
        tried += [
            buckets.draw(new_streams(resources.random), 1, is_greedy=True)[0][:, 0],
            best_state(field, resources, most_cells)[0],
        ]
    if method == "bp":
        found = Propagation(field, resources, maximises=True, **options)
        tried, diagnostics, notes = [found.best_states()], found.diagnostics, unsettled(found.diagnostics)
    distinct = {state[own].tobytes(): state for state in tried if state is not None}.values()
    scored = [(_weight(asking, field, own, state, most_cells), state) for state in distinct]
    (weight, is_exact), state = max(scored, key=lambda pair: pair[0], default=((-np.inf, False), NO_INTS))
    if weight == -np.inf:
        raise no_state_found()

    states = np.zeros((len(ordered := np.sort(targets)), 1), np.int64)
    core.compact.restore(np.arange(len(variables)), state[:, None], ordered, states)
    assignment = questions.assignment(asking.posterior.network, targets, states[np.searchsorted(ordered, targets), 0])
    value, error = {"assignment": assignment, "logP": None, "gap": max(0.0, upper - weight)}, None
    with suppress(Unreliable):
        if is_exact and (total := log_total(core)).quality != "lower_bound":
            value["logP"] = min(0.0, weight + log_scale - total.value)
            error = total.std_error and {"logP": total.std_error}
    return Answer(value, method, "approximate", diagnostics, error, notes=notes)


def _weight(
    asking: QueryContext, field: LogFactorGraph, own: Ints, state: Ints, most_cells: int | None
) -> tuple[float, bool]:
    """The log weight with the others summed out, or a lower bound on it; and whether it is exact."""
    if len(own) == len(state):
        return float(field.log_weights(state[:, None])[0]), True
    clamped = field.clamped(own, state[own].astype(np.int64))
    try:
        if outcome := solved(clamped, asking.resources, Goal(), asking.budget.operations):
            return outcome.log_total(), True
        rest = compact(clamped.graph(), np.arange(len(field.starts) - 1), np.ones(field.state_count, bool))
        return bounds(rest.field, asking.resources, most_cells)[0] + rest.log_scale, False
    except NoWeight:
        return -np.inf, True
