"""The beta distribution: p(x) = x^(a - 1) (1 - x)^(b - 1) / B(a, b)."""

from typing import Any

import numpy as np

from pgmlang.families.constraints import POSITIVE
from pgmlang.families.family import Array, Family, Information, scipy_stats
from pgmlang.ir.operations import special


class Beta(Family):
    name, support = "beta", "unit"
    arguments = {"a": POSITIVE, "b": POSITIVE}

    def log_prob(self, x: Array, a: Array, b: Array) -> Array:
        xlogy, gammaln = special("xlogy"), special("gammaln")
        return xlogy(a - 1, x) + xlogy(b - 1, 1 - x) + gammaln(a + b) - gammaln(a) - gammaln(b)

    def information(self, x: Array, a: Array, b: Array) -> Information:
        total = a + b
        return [(np.log(a / b * (1 - x) / x), a * b / total + 0.5), (np.log(total), 0.5 + 0.5 / (1 + total))]

    def distribution(self, a: Array, b: Array) -> Any:
        return scipy_stats().beta(a, b)
