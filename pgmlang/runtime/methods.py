"""What may follow `using` after a query, and how a query is answered by it."""

from __future__ import annotations

from contextlib import suppress
from math import prod
from typing import TYPE_CHECKING, Any

from pgmlang.elaborate.values import UNKNOWN
from pgmlang.engines.approximate.driver import NoWeight
from pgmlang.engines.exact.slicing import Sliced
from pgmlang.errors import listing
from pgmlang.ir.answer import Answer
from pgmlang.lower.budget import TooCostly, format_bytes
from pgmlang.query.query import Planned, Query

if TYPE_CHECKING:
    from pgmlang.query.methods.reduced import QueryContext
    from pgmlang.runtime.call import Invocation

_SAMPLERS = {"importance": ("max_cells", "samples", "seed"), "ais": ("chains", "temperatures", "seed")}
_GIBBS = {"gibbs": ("chains", "sweeps", "seed")}
_BP = {"bp": ("damping", "iterations", "tolerance")}
_MEAN_FIELD = {"mean_field": ("optimizer", "max_cells", "restarts", "iterations", "tolerance", "seed")}
_BOUNDS = {"bounds": ("max_cells", "seed")}

FOR_MEANS = {"exact": (), **_MEAN_FIELD, **_BP, **_GIBBS, **_SAMPLERS}
FOR_TOTALS = {"exact": (), **_MEAN_FIELD, **_BP, **_SAMPLERS, **_BOUNDS}
FOR_BEST = {"exact": (), **_BP, **_BOUNDS}
FOR_DRAWS = {"exact": ("seed",), **_GIBBS, **_SAMPLERS}

_COUNTS = {
    "max_cells": (2, 1e9),
    "samples": (100, 1e9),
    "chains": (2, 4096),
    "temperatures": (2, 1e8),
    "sweeps": (4, 1e8),
    "restarts": (1, 1e6),
    "iterations": (1, 1e9),
    "k": (1, 1e6),
    "width": (1, 1000),
    "steps": (100, 1e10),
    "epochs": (1, 1e9),
    "batch": (1, 1e5),
}


def options_of(call: Invocation) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, node in call.method[1].items():
        if name in _COUNTS:
            found[name] = int(call.number(node, name, *_COUNTS[name], is_whole=True))
        elif name == "optimizer":
            found[name] = call.word(node, ("coordinate", "gradient"))
        elif name != "seed":
            found[name] = call.number(
                node, name, *{"damping": (0, 0.99), "rate": (1e-12, 100), "seconds": (1e-3, 1e9)}.get(name, (0, 1e18))
            )
    return found


def asking_of(call: Invocation, inquiry: Query, is_own: bool = False) -> QueryContext:
    from pgmlang.query.methods.reduced import QueryContext

    return QueryContext(inquiry, call.resources(is_own), call.budget)


def answered(call: Invocation, inquiry: Query) -> Answer:
    """Past the budget, a query with no `using` moves to a method that can state its error."""
    method, options, runtime, why = call.method[0], options_of(call), call.runtime, ""
    if runtime.is_check:
        return Answer(UNKNOWN)
    if method in (None, "exact"):
        try:
            return Answer(inquiry.answer(runtime.engine.planner, call.budget, runtime.progress))
        except TooCostly as refusal:
            if method or not _may_move(call, inquiry):
                raise
            why = refusal.message
    inquiry.require_room(call.budget)

    from pgmlang.query.methods.choosing import answer

    return answer(asking_of(call, inquiry), method, options, why)


def _may_move(call: Invocation, inquiry: Query) -> bool:
    return inquiry.answer_bytes <= call.budget.memory_bytes


def _trade(inquiry: Query, planned: Planned) -> str:
    """What slicing has cost, and what it has saved."""
    sliced = [job for _, job in planned.jobs if isinstance(job, Sliced) and job.cut]
    if not sliced:
        return ""
    names = dict.fromkeys(inquiry.posterior.network.variables.name(variable) for job in sliced for variable in job.cut)
    memory, operations = max(job.whole.memory_bytes for job in sliced), sum(job.whole.operations for job in sliced)
    slices = f"{sum(prod(job.counts) for job in sliced):,} slices, on {listing(names, 6)}"
    return f", in {slices}; whole, it would take {format_bytes(memory)} and {operations:.2g} operations"


def explained(call: Invocation, inquiry: Query) -> dict[str, Any]:
    """The figures are always those of exact inference."""
    method, budget, trade = call.method[0], call.budget, ""
    try:
        planned = inquiry.plan(call.runtime.engine.planner, budget)
        cost, trade = planned.cost, _trade(inquiry, planned)
    except TooCostly as refusal:
        cost = refusal.cost
    options_of(call)
    limit = f"the budget of {format_bytes(budget.memory_bytes)} and {budget.operations:.2g} operations"
    why = f"it fits {limit}{trade}" if budget.allows(cost) else f"it would be refused: it is past {limit}"
    if method not in (None, "exact"):
        why = "it was asked for"
        if method in ("gibbs", "ais"):
            from pgmlang.query.methods.choosing import sweep_of

            with suppress(TooCostly, NoWeight):
                why += f", and runs by {sweep_of(asking_of(call, inquiry))}"
    elif method is None and not budget.allows(cost) and _may_move(call, inquiry):
        from pgmlang.query.methods.choosing import preferred

        with suppress(TooCostly, NoWeight):
            (method, *_), reason = preferred(asking_of(call, inquiry))
            why = f"exact inference is past {limit}, and {reason}"
    why += "; the figures are only a floor" if cost.is_floor else ""
    return {
        "method": method or "exact",
        "why": why,
        "operations": int(cost.operations),
        "memory_bytes": int(cost.memory_bytes),
    }
