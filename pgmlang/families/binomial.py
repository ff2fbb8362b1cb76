"""The binomial distribution: P(x) = n! / (x! (n - x)!) p^x (1 - p)^(n - x)."""

from typing import Any

import numpy as np

from pgmlang.families.constraints import COUNT, UNIT
from pgmlang.families.family import Array, Family, Information, scipy_stats
from pgmlang.ir.operations import operation, special


class Binomial(Family):
    name, support = "binomial", "count"
    arguments = {"n": COUNT, "p": UNIT}

    def log_prob(self, x: Array, n: Array, p: Array) -> Array:
        log_factorial, xlogy, rest = operation("log_factorial"), special("xlogy"), np.maximum(n - x, 0)
        ways = log_factorial(n) - log_factorial(x) - log_factorial(rest)
        return np.where(x <= n, ways + xlogy(x, p) + xlogy(rest, 1 - p), -np.inf)

    def information(self, x: Array, n: Array, p: Array) -> Information:
        return [(np.log(p) - np.log(1 - p), n * np.exp(np.log(p) + np.log(1 - p)))]

    def distribution(self, n: Array, p: Array) -> Any:
        return scipy_stats().binom(np.asarray(n).astype(np.int64), p)
