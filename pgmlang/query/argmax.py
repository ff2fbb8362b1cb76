"""An approximate `argmax`. Its `gap` bounds how much higher the log probability of the true best can be."""

from __future__ import annotations

from contextlib import suppress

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
from pgmlang.methods import ranked
from pgmlang.query import questions
from pgmlang.query.context import QueryContext, ReducedModel
from pgmlang.query.variational import unsettled


def most_probable(context: QueryContext, by_max_product: bool = False) -> Answer:
    """The best of the states that mini-buckets and local search find, or the one that max-product finds.

    The gap is an upper bound on the best log weight, less that state's or a lower bound on it.
    """
    targets, resources, most_cells = context.posterior.targets, context.resources, context.options.get("max_cells")
    reduced = context.reduce(targets)
    field, log_scale, variables, _ = reduced.compact
    base = context.posterior.filled(context.posterior.base, targets, context.budget)
    maximised = np.flatnonzero(np.isin(variables, np.append(targets, questions.determined(base, targets))))
    diagnostics, notes, tried = {}, tuple[str, ...](), list[Ints | None]()
    if len(maximised) == len(variables):
        state, upper = best_state(field, resources, most_cells)
        tried.append(state)
    else:
        buckets = MiniBuckets(field, resources, most_cells, maximised)
        upper = buckets.bound
        tried.append(buckets.draw(new_streams(resources.random), 1, is_greedy=True)[0][:, 0])
        tried.append(best_state(field, resources, most_cells)[0])
    if by_max_product:
        propagation = Propagation(field, resources, maximises=True, **context.options)
        tried, diagnostics = [propagation.best_states()], propagation.diagnostics
        notes = unsettled(diagnostics)
    distinct = {state[maximised].tobytes(): state for state in tried if state is not None}.values()
    scored = [(_weight(context, field, maximised, state, most_cells), state) for state in distinct]
    (weight, is_exact), state = max(scored, key=lambda pair: pair[0], default=((-np.inf, False), NO_INTS))
    if weight == -np.inf:
        raise no_state_found()

    states = np.zeros((len(ordered := np.sort(targets)), 1), np.int64)
    reduced.compact.restore(np.arange(len(variables)), state[:, None], ordered, states)
    assignment = questions.assignment(context.posterior.network, targets, states[np.searchsorted(ordered, targets), 0])
    value, error = {"assignment": assignment, "logP": None, "gap": max(0.0, upper - weight)}, None
    with suppress(Unreliable):
        if is_exact and (total := _log_total(context, reduced)).quality != "lower_bound":
            value["logP"] = min(0.0, weight + log_scale - total.value)
            error = total.std_error and {"logP": total.std_error}
    return Answer(value, "bp" if by_max_product else "bounds", "approximate", diagnostics, error, notes=notes)


def _log_total(context: QueryContext, reduced: ReducedModel) -> Answer:
    """Log Z: exactly if that fits, and else by the sampler that suits."""
    if outcome := solved(reduced.compact.field, context.resources, Goal(), context.budget.operations):
        return Answer(outcome.log_total() + reduced.compact.log_scale, "exact", "exact", {})
    context = context.for_total(reduced)
    answer: Answer = ranked("logZ", context)[0][0].run(context)
    return answer


def _weight(
    context: QueryContext, field: LogFactorGraph, maximised: Ints, state: Ints, most_cells: int | None
) -> tuple[float, bool]:
    """The log weight with the others summed out, or a lower bound on it; and whether it is exact."""
    if len(maximised) == len(state):
        return float(field.log_weights(state[:, None])[0]), True
    clamped = field.clamped(maximised, state[maximised].astype(np.int64))
    try:
        if outcome := solved(clamped, context.resources, Goal(), context.budget.operations):
            return outcome.log_total(), True
        rest = compact(clamped.graph(), np.arange(len(field.starts) - 1), np.ones(field.state_count, bool))
        return bounds(rest.field, context.resources, most_cells)[0] + rest.log_scale, False
    except NoWeight:
        return -np.inf, True
