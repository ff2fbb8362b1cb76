"""The gamma distribution: p(x) = rate^shape x^(shape - 1) exp(-rate x) / Gamma(shape)."""

from typing import Any

import numpy as np

from pgmlang.families.constraints import POSITIVE
from pgmlang.families.family import Array, Family, Information, scipy_stats
from pgmlang.ir.operations import special


class Gamma(Family):
    name, support = "gamma", "positive"
    arguments = {"shape": POSITIVE, "rate": POSITIVE}
    named = ("rate",)

    def log_prob(self, x: Array, shape: Array, rate: Array) -> Array:
        return shape * np.log(rate) + special("xlogy")(shape - 1, x) - rate * x - special("gammaln")(shape)

    def information(self, x: Array, shape: Array, rate: Array) -> Information:
        return [(np.log(shape) - np.log(rate * x), shape), (np.log(shape), 0.5 + 0.5 / (1 + 2.5 * shape))]

    def distribution(self, shape: Array, rate: Array) -> Any:
        return scipy_stats().gamma(shape, scale=1 / rate)
