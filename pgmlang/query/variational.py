"""Answers from mean field and from belief propagation.

Each gives a distribution narrow enough for the exact engine, to which the question is then put.
"""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from pgmlang.engines.approximate import blocks, structured
from pgmlang.engines.approximate.driver import Diagnostics, Unreliable
from pgmlang.engines.approximate.field import LogFactorGraph, cells_of
from pgmlang.engines.approximate.mean_field import entropy, mean_field
from pgmlang.engines.approximate.propagation import Propagation
from pgmlang.engines.exact.planner import Outcome, Weights
from pgmlang.errors import Error
from pgmlang.ir.answer import Answer
from pgmlang.ir.arrays import NO_INTS
from pgmlang.query.context import QueryContext, ReducedModel, Summary
from pgmlang.query.query import Run, Task

_MOST_JOINT_CELLS = 1024  # for belief propagation, which runs again for each row of them
_CIRCUIT_CELLS = 1 << 20


def rounded_away(bound: float, sign: int, reduced: ReducedModel) -> float:
    """A field's bound as one on log Z, moved past any rounding."""
    scale = reduced.compact.log_scale
    return bound + scale + sign * 1e-13 * (1 + abs(bound) + abs(scale)) if np.isfinite(bound) else bound


def unsettled(diagnostics: Diagnostics) -> tuple[str, ...]:
    is_settled = diagnostics["converged"]
    return () if is_settled else (f"this has not converged after {diagnostics['iterations']:,} iterations",)


def by_mean_field(context: QueryContext) -> Answer:
    max_cells = (options := dict(context.options)).pop("max_cells", None)
    reduced, resources = context.reduce(*context.above_reals(), collapses=True), context.resources
    field = reduced.compact.field
    bound, chances, diagnostics = mean_field(field, resources, **options)
    q = structured.product_field(field.cards, chances)
    # A product over the helpers of a wide expression could not move, so they share a block with its variables.
    if max_cells or reduced.is_helper.any():
        cells, least = (max_cells, 0.0) if max_cells else (_CIRCUIT_CELLS, blocks.HARD)
        try:
            bound, q, own = structured.over_strong_joins(
                field, resources, chances, cells, least, options.get("iterations")
            )
        except MemoryError:
            raise Error(
                "the blocks of this mean field are past the budget of memory", None, "lower `max_cells`"
            ) from None
        diagnostics |= own
    if context.query.task is Task.TOTAL:
        return Answer(rounded_away(bound, -1, reduced), "mean_field", "lower_bound", diagnostics)
    if context.query.task is Task.ENTROPY:
        if max_cells or reduced.is_helper.any():
            raise Unreliable("so wide an entropy needs a plain product", "use ais or importance")
        return Answer(entropy(chances), "mean_field", "approximate", diagnostics)
    runs = list(context.query.runs(context.budget))
    value = context.finish(runs, [_under(context, reduced, run, q) for run in runs])
    return Answer(value, "mean_field", "approximate", diagnostics, notes=unsettled(diagnostics))


def _under(context: QueryContext, reduced: ReducedModel, run: Run, q: LogFactorGraph) -> Outcome | None:
    """The run, with q in the place of the core."""
    whole, factors = context.beyond(reduced, run)
    graph = whole.graph.extended(reduced.compact.expanded(q, whole.graph.cards))
    factors = np.sort(np.append(factors, np.arange(len(whole.graph.child), len(graph.child))))
    allowed, live = whole.allowed.copy(), reduced.compact.support.live()
    allowed[: len(live)] &= live
    goal = run.goal._replace(beliefs=np.searchsorted(factors, run.goal.beliefs))
    if job := context.resources.planner.job(graph, factors, allowed, goal):
        context.budget.require(job.cost)
    return outcome if job and (outcome := job.run()).is_possible else None


def by_propagation(context: QueryContext) -> Answer:
    reduced = context.reduce(context.posterior.targets)
    found = Propagation(reduced.compact.field, context.resources, **context.options)
    if context.query.task is Task.TOTAL:
        value = found.log_total() + reduced.compact.log_scale
    else:
        runs = list(context.query.runs(context.budget))
        value = context.finish(runs, [_from_beliefs(context, reduced, run, found) for run in runs])
    return Answer(value, "bp", "approximate", found.diagnostics, notes=unsettled(found.diagnostics))


def _from_beliefs(
    context: QueryContext, reduced: ReducedModel, run: Run, found: Propagation
) -> Outcome | Summary | None:
    """Marginals and small scopes are read one by one. Anything else needs one joint table of what it touches."""
    (field, _, variables, support), (whole, factors) = reduced.compact, context.beyond(reduced, run)
    graph, goal, number = (
        whole.graph,
        run.goal,
        dict(zip(reduced.compact.variables.tolist(), range(len(variables)), strict=True)),
    )

    def joint(scope: list[int]) -> tuple[list[int], np.ndarray[Any, Any]]:
        own = [number[variable] for variable in scope if variable in number]
        if prod(field.cards[own[:-1]].tolist()) > _MOST_JOINT_CELLS:
            raise Unreliable(
                f"it cannot give the joint distribution of {len(own):,} variables", "use gibbs or mean_field"
            )
        return own, found.joint(own)

    if len(goal.marginals):
        return _under(
            context, reduced, run, structured.product_field(field.cards, np.exp(found.beliefs[: field.state_count]))
        )
    if len(goal.beliefs) and len(factors) == len(goal.beliefs):
        tables = []
        for scope in map(graph.scope, goal.beliefs.tolist()):
            tables.append(np.zeros(graph.cards[scope]))
            tables[-1][np.ix_(*map(support.of, scope))] = np.exp(joint(scope.tolist())[1]).reshape(support.cards[scope])
        return Summary(goal, Weights(np.ones(()), 0.0), np.concatenate(tables, axis=None))
    touched = [graph.members[cells_of(graph.starts, factors)], goal.keep, np.flatnonzero(whole.seen >= 0)]
    own, logs = joint(np.unique(np.concatenate(touched)).tolist())
    q = LogFactorGraph.over(field.cards, np.array([0, len(own)]), np.array(own), logs.ravel()) if own else None
    return _under(context, reduced, run, q or LogFactorGraph.over(field.cards, np.zeros(1, np.int64), NO_INTS))
