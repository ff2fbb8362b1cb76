"""Answers from mean field and from belief propagation.

Each gives a distribution narrow enough for the exact engine, to which the question is then put.
"""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from pgmlang.engines.approximate import blocks, structured
from pgmlang.engines.approximate.driver import Diagnostics, Unreliable
from pgmlang.engines.approximate.field import LogFactorGraph, members_of
from pgmlang.engines.approximate.mean_field import entropy, mean_field
from pgmlang.engines.approximate.propagation import Propagation
from pgmlang.engines.exact.planner import Outcome, Weights
from pgmlang.errors import Error
from pgmlang.ir.answer import Answer
from pgmlang.query.context import EstimatedOutcome, QueryContext, ReducedModel
from pgmlang.query.query import Run, Task

_MOST_JOINT_CELLS = 1024  # for belief propagation, which runs again for each row of them
_CIRCUIT_CELLS = 1 << 20


def rounded_away(bound: float, sign: int, reduced: ReducedModel) -> float:
    """A field's bound as one on log Z, moved past any rounding."""
    scale = reduced.compact.log_scale
    return bound + scale + sign * 1e-13 * (1 + abs(bound) + abs(scale)) if np.isfinite(bound) else bound


def unsettled(diagnostics: Diagnostics) -> tuple[str, ...]:
    note = f"this has not converged after {diagnostics['iterations']:,} iterations"
    return () if diagnostics["converged"] else (note,)


def by_mean_field(context: QueryContext) -> Answer:
    max_cells = (options := dict(context.options)).pop("max_cells", None)
    reduced, resources = context.reduce(*context.above_reals(), collapses=True), context.resources
    field = reduced.compact.field
    bound, probs, diagnostics = mean_field(field, resources, **options)
    q = structured.product_field(field.cards, probs)
    # A product over the auxiliaries of a wide expression could not move, so they share a block with its variables.
    if max_cells or reduced.is_auxiliary.any():
        cells, least = (max_cells, 0.0) if max_cells else (_CIRCUIT_CELLS, blocks.HARD)
        iterations = options.get("iterations")
        try:
            bound, q, of_blocks = structured.over_strong_joins(field, resources, probs, cells, least, iterations)
        except MemoryError:
            message = "the blocks of this mean field are past the budget of memory"
            raise Error(message, None, "lower `max_cells`") from None
        diagnostics |= of_blocks
    if context.query.task is Task.TOTAL:
        return Answer(rounded_away(bound, -1, reduced), "mean_field", "lower_bound", diagnostics)
    if context.query.task is Task.ENTROPY:
        if max_cells or reduced.is_auxiliary.any():
            raise Unreliable("so wide an entropy needs a plain product", "use ais or importance")
        return Answer(entropy(probs), "mean_field", "approximate", diagnostics)
    runs = list(context.query.runs(context.budget))
    value = context.finish(runs, [_under(context, reduced, run, q) for run in runs])
    return Answer(value, "mean_field", "approximate", diagnostics, notes=unsettled(diagnostics))


def _under(context: QueryContext, reduced: ReducedModel, run: Run, q: LogFactorGraph) -> Outcome | None:
    """The run, with q in the place of the reduced model."""
    conditioned, factors = context.beyond(reduced, run)
    graph = conditioned.graph.extended(reduced.compact.expanded(q, conditioned.graph.cards))
    factors = np.sort(np.append(factors, np.arange(len(conditioned.graph.child), len(graph.child))))
    allowed, live = conditioned.allowed.copy(), reduced.compact.support.live()
    allowed[: len(live)] &= live
    goal = run.goal._replace(beliefs=np.searchsorted(factors, run.goal.beliefs))
    if job := context.resources.planner.job(graph, factors, allowed, goal):
        context.budget.require(job.cost)
    return outcome if job and (outcome := job.run()).is_possible else None


def by_propagation(context: QueryContext) -> Answer:
    reduced = context.reduce(context.posterior.targets)
    propagation = Propagation(reduced.compact.field, context.resources, **context.options)
    if context.query.task is Task.TOTAL:
        value = propagation.log_total() + reduced.compact.log_scale
    else:
        runs = list(context.query.runs(context.budget))
        value = context.finish(runs, [_from_beliefs(context, reduced, run, propagation) for run in runs])
    return Answer(value, "bp", "approximate", propagation.diagnostics, notes=unsettled(propagation.diagnostics))


def _from_beliefs(
    context: QueryContext, reduced: ReducedModel, run: Run, propagation: Propagation
) -> Outcome | EstimatedOutcome | None:
    """Marginals and small scopes are read one by one. Anything else needs one joint table of what it touches."""
    field, _, variables, support = reduced.compact
    conditioned, factors = context.beyond(reduced, run)
    graph, goal, number = conditioned.graph, run.goal, {variable: at for at, variable in enumerate(variables.tolist())}

    def joint(scope: list[int]) -> tuple[list[int], np.ndarray[Any, Any]]:
        members = [number[variable] for variable in scope if variable in number]
        if prod(field.cards[members[:-1]].tolist()) > _MOST_JOINT_CELLS:
            reason = f"it cannot give the joint distribution of {len(members):,} variables"
            raise Unreliable(reason, "use gibbs or mean_field")
        return members, propagation.joint(members)

    if len(goal.marginals):
        marginals = np.exp(propagation.beliefs[: field.state_count])
        return _under(context, reduced, run, structured.product_field(field.cards, marginals))
    if len(goal.beliefs) and len(factors) == len(goal.beliefs):
        tables = []
        for scope in map(graph.scope, goal.beliefs.tolist()):
            tables.append(np.zeros(graph.cards[scope]))
            tables[-1][np.ix_(*map(support.of, scope))] = np.exp(joint(scope.tolist())[1]).reshape(support.cards[scope])
        return EstimatedOutcome(goal, Weights(np.ones(()), 0.0), np.concatenate(tables, axis=None))
    touched = [members_of(graph, factors), goal.keep, np.flatnonzero(conditioned.seen >= 0)]
    members, logs = joint(np.unique(np.concatenate(touched)).tolist())
    starts = np.array([0, len(members)] if members else [0])
    q = LogFactorGraph.over(field.cards, starts, np.array(members, np.int64), logs.ravel() if members else None)
    return _under(context, reduced, run, q)
