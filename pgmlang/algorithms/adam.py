"""Adam: stochastic gradient steps whose size does not depend on the gradient's."""

from collections.abc import Callable

import numpy as np

from pgmlang.ir.arrays import Floats


class Adam:
    """The Adam optimiser. `gradient` is None outside the domain. A step moves each number by about rate * `scales`."""

    KEPT = ("z", "before", "mean", "square", "steps")

    def __init__(self, gradient: Callable[[Floats], Floats | None], z: Floats, scales: Floats) -> None:
        self.gradient, self.scales = gradient, scales
        self.z, self.before, self.steps = z.copy(), z, 0
        self.mean, self.square = np.zeros((2, len(z)))

    def step(self, rate: float) -> None:
        if (gradient := self.gradient(self.z)) is None:
            self.z, self.mean = (self.z + self.before) / 2, 0 * self.mean
            return
        gradient, self.steps = gradient * self.scales, self.steps + 1
        self.mean += 0.1 * (gradient - self.mean)
        self.square += max(0.001, 1 / self.steps) * (gradient**2 - self.square)
        self.before, self.z = self.z, self.z + rate * self.scales * self.mean / (np.sqrt(self.square) + 1e-8)
