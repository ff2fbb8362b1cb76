"""Importance sampling from a mini-bucket proposal."""

from __future__ import annotations

from pgmlang.ir.answer import Answer
from pgmlang.methods import REQUESTED, SEED, Method, MethodPlan, Refusal, whole
from pgmlang.query.context import QueryContext

_OPTIONS = {"max_cells": whole("max_cells", 2, 1e9), "samples": whole("samples", 100, 1e9), "seed": SEED}


def _plan(context: QueryContext) -> MethodPlan | Refusal:
    from pgmlang.engines.approximate import blocks
    from pgmlang.engines.approximate.layered import layered

    if context.method:
        return REQUESTED
    if layered(field := context.model.compact.field):
        return Refusal("mini-buckets make a poor proposal for a Boltzmann machine")
    if (blocks.couplings(field) >= blocks.TIGHT).any():
        return MethodPlan("zeros or tight couplings would slow a Markov chain", is_preferred=True)
    return MethodPlan("its samples are independent")


def _run(context: QueryContext) -> Answer:
    from pgmlang.engines.approximate.importance import importance
    from pgmlang.query.estimates import Sampling

    return Sampling(context, "importance", importance).answer()


for topic in ("probability", "logZ", "sample"):
    Method(topic, "importance", "Weighted, independent samples from mini-buckets.", _OPTIONS, _plan, _run, rank=3)
