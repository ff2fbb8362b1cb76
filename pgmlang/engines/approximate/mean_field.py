"""Mean field: the product distribution q with the highest bound E_q[log weight] + H(q), and so the least KL(q || p).

q is flat: each variable's chances in turn. A state that meets a zero within the others' support gets none.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from pgmlang.engines.approximate.driver import Diagnostics, Resources, best_of, settle
from pgmlang.engines.approximate.field import LogFactorGraph, cells_of, compact, fill_chances
from pgmlang.engines.approximate.loops import log_sum
from pgmlang.engines.approximate.search import QUICK, best_state, no_state_found
from pgmlang.engines.exact.graph import FactorGraph
from pgmlang.engines.exact.planner import Goal
from pgmlang.execution.jit import helper, kernel
from pgmlang.ir.arrays import Bools, Floats, Ints, starts_of

_WORK = 2e9  # for all the starts, if their number is not given


def expected_logs(field: LogFactorGraph, q: Floats, variables: Ints) -> Floats:
    """For each state of those variables, E_q[log of the factors that hold it | that state]; laid out as q is."""
    return _expected_logs.costing(5 * len(field.logs))(field, starts_of(field.cards), q, variables)


def expected_log_weight(field: LogFactorGraph, q: Floats) -> float:
    chances = field.chances(q)
    return float((chances[chances > 0] * field.logs[chances > 0]).sum())


def entropy(chances: Floats) -> float:
    return float(-(chances * np.log(np.where(chances > 0, chances, 1))).sum())


def bound(field: LogFactorGraph, q: Floats) -> float:
    return expected_log_weight(field, q) + entropy(q)


def ascend(field: LogFactorGraph, resources: Resources, q: Floats, iterations: int, tolerance: float) -> Diagnostics:
    """Coordinate ascent, in place: q(v) is set proportional to exp(E[log weight | v]) for each v in turn."""
    firsts = starts_of(field.cards)
    return settle(
        resources, "mean field", lambda: _sweep.costing(5 * len(field.logs))(field, firsts, q), iterations, tolerance
    )


def descend(field: LogFactorGraph, resources: Resources, q: Floats, iterations: int, tolerance: float) -> Diagnostics:
    """L-BFGS on the logs of q, in place. The slope by one is q * (g - E_q[g]), where g = E[log weight | v] - log q.

    No slope leads out of a zero, so sweeps of coordinate ascent first settle which states have any chance.
    """
    from scipy.optimize import minimize

    is_live, firsts, everyone = q > 0, starts_of(field.cards)[:-1], np.arange(len(field.cards))
    while ascend(field, resources, q, 1, 0) and (q[~is_live] > 0).any():
        is_live |= q > 0
    is_live = q > 0
    if not is_live.any():
        return {"converged": True, "iterations": 0}

    def loss(logits: Floats) -> tuple[float, Floats]:
        logs = np.full(len(q), -np.inf)
        logs[is_live] = logits
        logs -= np.repeat(np.logaddexp.reduceat(logs, firsts), field.cards)
        q[:], gains = np.exp(logs), np.zeros(len(q))
        gains[q > 0] = expected_logs(field, q, everyone)[q > 0] - logs[q > 0]
        resources.progress(f"mean field: bound {(value := bound(field, q)):.6f}")
        return -value, (q * (np.repeat(np.add.reduceat(q * gains, firsts), field.cards) - gains))[is_live]

    options = {"maxiter": iterations, "gtol": max(tolerance, 1e-7), "ftol": 1e-15}
    found = minimize(loss, np.log(q[is_live]), jac=True, method="L-BFGS-B", options=options)
    return {"converged": bool(np.abs(loss(found.x)[1]).max() < 1e-5), "iterations": int(found.nit)}


def starts(field: LogFactorGraph, resources: Resources, count: int) -> Iterator[Floats]:
    """A most probable state; the uniform distribution; and then random ones, as far as the zeros allow them."""
    state, firsts = best_state(field, resources, effort=QUICK)[0], starts_of(field.cards)[:-1]
    state = best_state(field, resources)[0] if state is None else state
    if state is None:
        raise no_state_found()
    yield field.point_mass(state)
    for at in range(1, count):
        if field.has_zeros:  # the best state of a randomly tilted field
            logs = 0.5 * field.logs
            logs[: field.state_count] += resources.random.gumbel(size=field.state_count)
            other = best_state(field._replace(logs=logs), resources, effort=QUICK / 8)[0]
            yield field.point_mass(state if other is None else other)
        else:
            weights = resources.random.exponential(size=field.state_count) if at > 1 else np.ones(field.state_count)
            yield weights / np.repeat(np.add.reduceat(weights, firsts) if len(firsts) else weights, field.cards)


def mean_field(
    field: LogFactorGraph,
    resources: Resources,
    optimizer: str = "coordinate",
    restarts: int | None = None,
    iterations: int = 2000,
    tolerance: float = 1e-9,
) -> tuple[float, Floats, Diagnostics]:
    optimise = ascend if optimizer == "coordinate" else descend

    def run(q: Floats) -> tuple[float, tuple[Floats, Diagnostics]]:
        stop = optimise(field, resources, q, iterations, tolerance)
        return bound(field, q), (q, stop)

    count = restarts or int(np.clip(_WORK / (3000 * len(field.logs) + 1), 2, 8))
    best, (q, stop), agreement = best_of(map(run, starts(field, resources, count)))
    return best, q, stop | agreement


class Product(NamedTuple):
    """A mean field in the place of the exact engine's outcome. `q` is over all the graph's states."""

    bound: float
    q: Floats
    chances: Floats

    def log_total(self) -> float:
        return self.bound

    def beliefs(self) -> Floats:
        return self.chances


def in_place_of_exact(
    graph: FactorGraph, allowed: Bools, goal: Goal, resources: Resources, guess: Floats | None
) -> Product:
    """Going on from the `guess`, if that has a finite bound; so that the bound of variational EM never falls."""
    field, log_scale, variables, support = compact(graph, np.arange(len(graph.child)), allowed)
    live = support.live()
    places = (own := cells_of(support.starts, variables))[live[own]]
    q = 1 / np.repeat(field.cards, field.cards) if guess is None else guess[places]
    if bound(field, q) == -np.inf or (guess is not None and guess[own][~live[own]].any()):
        q = next(starts(field, resources, 1))
    ascend(field, resources, q, 50, 1e-4)
    whole = live / np.repeat(support.cards, graph.cards)
    whole[places] = q
    of_factors = (
        LogFactorGraph.over(graph.cards, graph.starts, graph.members).chances(whole) if len(goal.beliefs) else whole[:0]
    )
    return Product(
        bound(field, q) + log_scale, whole, np.append(whole[cells_of(support.starts, goal.marginals)], of_factors)
    )


@helper
def _gather(field: LogFactorGraph, firsts: Ints, q: Floats, variable: int, chances: Floats, logs: Floats) -> None:
    first, card = firsts[variable], field.cards[variable]
    logs[first : first + card] = 0
    for use in range(field.use_starts[variable], field.use_starts[variable + 1]):
        factor = field.owners[field.uses[use]]
        stride, origin = fill_chances(field, firsts, q, factor, field.uses[use], chances), field.offsets[factor]
        for outer in range(0, field.offsets[factor + 1] - origin, stride * card):
            for state in range(card):
                for cell in range(outer + state * stride, outer + (state + 1) * stride):
                    if chances[cell] > 0:
                        logs[first + state] += chances[cell] * field.logs[origin + cell]


@kernel
def _expected_logs(field: LogFactorGraph, firsts: Ints, q: Floats, variables: Ints) -> Floats:
    chances, logs = np.empty(len(field.logs)), np.zeros(len(q))
    for variable in variables:
        _gather(field, firsts, q, variable, chances, logs)
    return logs


@kernel
def _sweep(field: LogFactorGraph, firsts: Ints, q: Floats) -> float:
    """Gives the largest change in a chance."""
    chances, logs, change = np.empty(len(field.logs)), np.empty(len(q)), 0.0
    for variable in range(len(field.cards)):
        _gather(field, firsts, q, variable, chances, logs)
        total = log_sum(logs, firsts[variable], field.cards[variable], 1.0)
        for at in range(firsts[variable], firsts[variable + 1] if total > -np.inf else 0):
            chance = math.exp(logs[at] - total)
            change, q[at] = max(change, abs(chance - q[at])), chance
    return change
