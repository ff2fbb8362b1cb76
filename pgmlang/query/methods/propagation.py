"""Loopy belief propagation: sum-product, or max-product for an `argmax`."""

from __future__ import annotations

from pgmlang.engines.approximate.driver import Unreliable
from pgmlang.ir.answer import Answer
from pgmlang.methods import Method, Option, requested, whole
from pgmlang.query.context import QueryContext
from pgmlang.query.query import Task

_OPTIONS = {
    "damping": Option("damping", 0, 0.99),
    "iterations": whole("iterations", 1, 1e9),
    "tolerance": Option("tolerance"),
}


def _run(context: QueryContext) -> Answer:
    from pgmlang.query.argmax import most_probable
    from pgmlang.query.variational import by_propagation

    if context.query.task is Task.ENTROPY:
        raise Unreliable("so wide an entropy needs log Z", "use ais, importance or mean_field")
    return most_probable(context, by_max_product=True) if context.query.task is Task.BEST else by_propagation(context)


for topic in ("probability", "logZ", "argmax"):
    Method(topic, "bp", "Loopy belief propagation: fast, and exact on a tree.", _OPTIONS, requested, _run)
