"""Gibbs sampling."""

from __future__ import annotations

from pgmlang.engines.approximate.driver import Unreliable
from pgmlang.ir.answer import Answer
from pgmlang.methods import REQUESTED, SEED, Method, MethodPlan, Refusal, whole
from pgmlang.query.context import QueryContext
from pgmlang.query.query import Task

_OPTIONS = {"chains": whole("chains", 2, 4096), "sweeps": whole("sweeps", 4, 1e8), "seed": SEED}
_NEEDS_TOTAL = Refusal("so wide an entropy needs log Z", "use ais, importance or mean_field")


def sweep_plan(context: QueryContext) -> MethodPlan:
    """The plan of any method that moves by Gibbs sweeps."""
    from pgmlang.engines.approximate.layered import layered

    machine = layered(context.model.compact.field)
    sweep = machine.layers.sweep if machine else "single-site sweeps, with blocks over tight factors"
    if context.method:
        return MethodPlan(f"{REQUESTED.why}, and runs by {sweep}")
    return MethodPlan(f"it suits {sweep}" if machine else "the couplings are mild enough for single-site sweeps")


def _plan(context: QueryContext) -> MethodPlan | Refusal:
    return _NEEDS_TOTAL if context.query.task is Task.ENTROPY and not context.method else sweep_plan(context)


def _run(context: QueryContext) -> Answer:
    from pgmlang.engines.approximate.gibbs import gibbs
    from pgmlang.query.estimates import Sampling

    if context.query.task is Task.ENTROPY:
        raise Unreliable(_NEEDS_TOTAL.message, _NEEDS_TOTAL.hint or "")
    return Sampling(context, "gibbs", gibbs).answer()


for topic in ("probability", "sample"):
    Method(topic, "gibbs", "Markov chains that draw each variable given the rest.", _OPTIONS, _plan, _run, rank=1)
