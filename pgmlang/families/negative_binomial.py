"""The negative binomial distribution, whose variance is mean + mean^2 / size."""

from typing import Any

import numpy as np

from pgmlang.families.constraints import NON_NEGATIVE, POSITIVE
from pgmlang.families.family import Array, Family, Information, scipy_stats
from pgmlang.ir.operations import operation, special


class NegativeBinomial(Family):
    name, support = "negative_binomial", "count"
    arguments = {"mean": NON_NEGATIVE, "size": POSITIVE}
    named = ("size",)

    def log_prob(self, x: Array, mean: Array, size: Array) -> Array:
        of_size = operation("log_rising")(size, x) - (size + x) * np.log1p(mean / size)
        return of_size + special("xlogy")(x, mean) - operation("log_factorial")(x)

    def information(self, x: Array, mean: Array, size: Array) -> Information:
        """That of the size has no closed form, so each row gives the square of its own score."""
        share = mean / (size + mean)
        score = size * (operation("log_rising_slope")(size, x) - np.log1p(mean / size)) + (size + x) * share
        return [(np.log(mean), size * share), (np.log(size), score**2)]

    def distribution(self, mean: Array, size: Array) -> Any:
        return scipy_stats().nbinom(size, size / (size + mean))
