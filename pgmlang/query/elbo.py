"""The terms of log P(e) = E_q[log P(s, e)] + H(q) + KL(q || P(s | e)), for a product distribution q."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod

import numpy as np

from pgmlang.engines.approximate import mean_field
from pgmlang.engines.approximate.driver import NoWeight
from pgmlang.engines.approximate.field import LogFactorGraph
from pgmlang.engines.approximate.search import solved
from pgmlang.engines.exact.planner import Goal
from pgmlang.errors import Error, listing
from pgmlang.ir.arrays import Floats
from pgmlang.lower.budget import TooCostly
from pgmlang.query.conflict import impossible
from pgmlang.query.context import QueryContext
from pgmlang.query.query import Query

_MOST_ENUMERATED_CELLS = 1 << 18


def terms(context: QueryContext, normaliser: Query, q: Mapping[int, Floats]) -> dict[str, float | None]:
    """`context` is for the total weight of the evidence, and `normaliser` for that of the model."""
    posterior, planner, budget = context.posterior, context.planner, context.budget

    def exactly(query: Query) -> float | None:
        try:
            return float(query.answer(planner, budget))
        except TooCostly:
            return None

    total, log_z = exactly(context.query), exactly(normaliser)
    entropy = sum(map(mean_field.entropy, q.values()), 0.0)
    try:
        weight, kl = _against_the_model(context, q)
    except NoWeight:
        raise impossible(posterior.network, posterior.evidence, planner, budget) from None
    except TooCostly:
        weight = kl = None
    if kl is None and weight is not None and total is not None:
        kl = max(0.0, total - weight - entropy)
    joint = weight if weight == -np.inf else None if weight is None or log_z is None else weight - log_z
    return {
        "expected_log_joint": joint,
        "entropy": entropy,
        "elbo": None if joint is None else joint + entropy,
        "log_evidence": None if total is None or log_z is None else total - log_z,
        "kl": kl,
    }


def _against_the_model(context: QueryContext, q: Mapping[int, Floats]) -> tuple[float | None, float | None]:
    """E_q[log weight]; and the KL as a sum over all joint states, where those are few."""
    reduced = context.reduce(context.posterior.targets, collapses=True)
    field, log_scale, variables, support = reduced.compact
    if lacking := [v for v in variables[~reduced.is_auxiliary].tolist() if v not in q]:
        names = listing(map(context.posterior.network.variables.name, lacking[:100]))
        raise Error(f"q has no distribution for {names}", None, "give one for every variable that is not observed")
    if any(np.delete(probs, support.of(variable)).any() for variable, probs in q.items()):
        return -np.inf, np.inf
    if reduced.is_auxiliary.any():
        return None, None
    flat = np.concatenate([np.zeros(0), *(q[v][support.of(v)] for v in variables.tolist())])
    everyone = np.arange(len(variables))
    weight = mean_field.expected_log_weight(field, flat) + log_scale
    is_small = len(variables) > 0 and prod(field.cards[:64].tolist()) <= _MOST_ENUMERATED_CELLS
    outcome = is_small and solved(field, context.resources, Goal(keep=everyone), context.budget.operations)
    if not outcome:
        return weight, np.inf if weight == -np.inf else None
    table = outcome.weights()
    probs = LogFactorGraph.over(field.cards, np.array([0, len(everyone)]), everyone).probs(flat)
    logs = table.over(table.summed_from(0)).log_probabilities().ravel()[probs > 0]
    return weight, max(0.0, float((probs[probs > 0] * (np.log(probs[probs > 0]) - logs)).sum()))
