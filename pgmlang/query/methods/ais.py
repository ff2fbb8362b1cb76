"""Annealed importance sampling."""

from __future__ import annotations

from typing import Any

from pgmlang.engines.approximate.driver import Trial
from pgmlang.engines.approximate.field import LogFactorGraph
from pgmlang.ir.answer import Answer
from pgmlang.methods import SEED, Method, whole
from pgmlang.query.context import QueryContext
from pgmlang.query.methods.gibbs import sweep_plan

_OPTIONS = {"chains": whole("chains", 2, 4096), "temperatures": whole("temperatures", 2, 1e8), "seed": SEED}


def _sample(field: LogFactorGraph, *arguments: Any, **options: Any) -> Trial:
    """By whole layers if the model is a Boltzmann machine."""
    from pgmlang.engines.approximate import layered_annealing
    from pgmlang.engines.approximate.annealing import ais
    from pgmlang.engines.approximate.layered import layered

    if machine := layered(field):
        return layered_annealing.ais(machine.layers, machine.transform @ field.logs, *arguments, **options)
    return ais(field, *arguments, **options)


def _run(context: QueryContext) -> Answer:
    from pgmlang.query.estimates import Sampling

    return Sampling(context, "ais", _sample, total_size=0).answer()


for topic in ("probability", "logZ", "sample"):
    Method(topic, "ais", "Annealed importance sampling.", _OPTIONS, sweep_plan, _run, rank=2)
