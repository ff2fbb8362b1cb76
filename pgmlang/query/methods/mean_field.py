"""Mean field: the product distribution that is nearest to the posterior."""

from __future__ import annotations

from pgmlang.ir.answer import Answer
from pgmlang.methods import SEED, Method, Option, requested, whole
from pgmlang.query.context import QueryContext

_OPTIONS = {
    "optimizer": Option("optimizer", words=("coordinate", "gradient")),
    "max_cells": whole("max_cells", 2, 1e9),
    "restarts": whole("restarts", 1, 1e6),
    "iterations": whole("iterations", 1, 1e9),
    "tolerance": Option("tolerance"),
    "seed": SEED,
}


def _run(context: QueryContext) -> Answer:
    from pgmlang.query.variational import by_mean_field

    return by_mean_field(context)


for topic in ("probability", "logZ"):
    Method(topic, "mean_field", "The nearest product distribution, which bounds log Z.", _OPTIONS, requested, _run)
