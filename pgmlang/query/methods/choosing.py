"""Runs the method that was asked for, or chooses among those that can state their error."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

from pgmlang.engines.approximate import blocks
from pgmlang.engines.approximate.bounds import bounds
from pgmlang.engines.approximate.driver import NoWeight, Unreliable
from pgmlang.engines.approximate.search import solved
from pgmlang.engines.approximate.sinks import spread
from pgmlang.engines.boltzmann.fields import layered
from pgmlang.engines.exact.planner import Goal
from pgmlang.errors import Error
from pgmlang.ir.answer import Answer
from pgmlang.ir.arrays import NO_INTS
from pgmlang.query.conflict import impossible
from pgmlang.query.methods import best, variational
from pgmlang.query.methods.reduced import QueryContext, ReducedModel
from pgmlang.query.methods.sampling import SAMPLERS, Sampling
from pgmlang.query.query import Query, Task

_CHECKING_OPERATIONS = 1e9


def answer(asking: QueryContext, method: str | None, options: dict[str, Any], why: str = "") -> Answer:
    """With no method, `why` says what ruled out exact inference."""
    posterior = asking.posterior
    try:
        try:
            return _by(asking, method, options) if method else _by_default(asking, why)
        except Unreliable as fault:
            solved(asking.core(NO_INTS).compact.field, asking.resources, Goal(), _CHECKING_OPERATIONS)  # or NoWeight
            raise Error(
                f"{method} gives no answer here: {fault.reason}" if method else fault.reason, None, fault.hint
            ) from None
    except NoWeight:
        raise impossible(posterior.network, posterior.evidence, asking.resources.planner, asking.budget) from None


def _by(asking: QueryContext, method: str, options: dict[str, Any]) -> Answer:
    if asking.inquiry.task is Task.BEST:
        return best.searched(asking, method, options, partial(_log_total, asking))
    if asking.inquiry.task is Task.ENTROPY and method in ("gibbs", "bp"):
        raise Unreliable("so wide an entropy needs log Z", "use ais, importance or mean_field")
    if method in SAMPLERS:
        return Sampling(asking, method, options).answer()
    if method == "bounds":
        core = asking.core(NO_INTS)
        lower, upper, diagnostics = bounds(core.compact.field, asking.resources, **options)
        ends = {"lower": variational.rounded_away(lower, -1, core), "upper": variational.rounded_away(upper, 1, core)}
        return Answer(ends, method, "bounds", diagnostics)
    return (variational.by_propagation if method == "bp" else variational.by_mean_field)(asking, **options)


def preferred(asking: QueryContext, core: ReducedModel | None = None) -> tuple[list[str], str]:
    """The methods to try in turn, and the reason for the first."""
    task = Task.TOTAL if core or asking.inquiry.task is Task.ENTROPY else asking.inquiry.task
    if task is Task.BEST and not best.has_few_states(asking):
        return ["bounds"], "mini-buckets bound the distance from the best"
    field = (core or asking.core(NO_INTS)).compact.field
    if found := layered(field):
        methods = ["ais"] if task is Task.TOTAL else ["gibbs", "ais"]
        return methods, f"it suits {found.layers.sweep}"
    if (blocks.couplings(field) >= blocks.TIGHT).any():
        methods = ["importance", "ais"] if task is Task.TOTAL else ["importance", "gibbs", "ais"]
        return methods, "zeros or tight couplings would slow a Markov chain"
    methods = ["ais", "importance"] if task is Task.TOTAL else ["gibbs", "ais", "importance"]
    return methods, "the couplings are mild enough for single-site sweeps"


def sweep_of(asking: QueryContext) -> str:
    found = layered(asking.core(NO_INTS).compact.field)
    return found.layers.sweep if found else "single-site sweeps, with blocks over tight factors"


def _by_default(asking: QueryContext, why: str) -> Answer:
    (methods, reason), task, faults = preferred(asking), asking.inquiry.task, list[str]()
    if task is Task.BEST and methods != ["bounds"]:
        return best.among_few(asking, partial(_of_another, asking, why))
    for method in methods:
        try:
            return _by(asking, method, {})._replace(why="; ".join([why, *(faults or [reason])]))
        except Unreliable as fault:
            faults.append(f"{method} failed, as {fault.reason}")
    if task is not Task.TOTAL:
        hint = "`using bp` or `using mean_field` gives an answer with no guarantee"
        raise Unreliable("; ".join([why, *faults]), hint if task is Task.MEANS else "observe more variables")
    found = _by(asking, "bounds", {})
    ends, why = found.value, "; ".join([why, *faults])
    return Answer(ends["lower"], "bounds", "lower_bound", found.diagnostics | {"upper": ends["upper"]}, why=why)


def _of_another(asking: QueryContext, why: str, inquiry: Query) -> Answer:
    return _by_default(replace(asking, inquiry=inquiry), why)


def _log_total(asking: QueryContext, core: ReducedModel) -> Answer:
    """Exactly if that fits, and else by the sampler that suits."""
    if outcome := solved(core.compact.field, asking.resources, Goal(), asking.budget.operations):
        return Answer(outcome.log_total() + core.compact.log_scale, "exact", "exact", {})
    method = preferred(asking, core)[0][0]
    logs, diagnostics = Sampling(asking, method, {}).log_totals(core)
    return Answer(float(logs[0]), method, "estimate", diagnostics, float(spread(logs)))
