"""Student's t distribution: p(x) is proportional to (1 + z^2 / dof)^(-(dof + 1) / 2), for z = (x - mean) / scale."""

from typing import Any

import numpy as np

from pgmlang.families.constraints import POSITIVE, REAL
from pgmlang.families.family import Array, Family, Information, scipy_stats
from pgmlang.ir.operations import operation


class StudentT(Family):
    name, support = "student_t", "real"
    arguments = {"dof": POSITIVE, "mean": REAL, "scale": POSITIVE}
    named, spread = ("scale",), "scale"

    def log_prob(self, x: Array, dof: Array, mean: Array, scale: Array) -> Array:
        constant = operation("log_rising")(dof / 2, 0.5) - np.log(scale) - 0.5 * np.log(2 * np.pi)
        return constant - (dof + 1) / 2 * np.log1p(((x - mean) / scale) ** 2 / dof)

    def information(self, x: Array, dof: Array, mean: Array, scale: Array) -> Information:
        of_mean, of_scale = (dof + 1) / (dof + 3) / scale**2, 2 * dof / (dof + 3)
        return [(mean - x, of_mean), (np.log(scale + scale / dof), of_scale), (np.log(dof), 1.5 / (dof + 0.9) ** 2)]

    def distribution(self, dof: Array, mean: Array, scale: Array) -> Any:
        return scipy_stats().t(dof, mean, scale)
