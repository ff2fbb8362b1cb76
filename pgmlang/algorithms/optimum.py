"""What an optimiser finds, and whether that is a maximum at all."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pgmlang.ir.arrays import Floats


class Optimum(NamedTuple):
    """An optimiser's result. `trace` has each iteration's objective; `drift` is the way that z was still moving."""

    z: Floats
    value: float
    converged: bool
    trace: list[float]
    drift: Floats | None = None


def is_unbounded(value: Callable[[Floats], float], z: Floats, peak: float, direction: Floats) -> bool:
    """Whether the objective falls behind z and levels off ahead of it, so that its supremum lies at infinity.

    About a true maximum it falls on both sides, and along a direction that changes nothing it falls on neither.
    """
    for length in 4.0 ** np.arange(-1, 16):
        if (fall := peak - value(z - length * direction)) > 0.1:
            return bool(-1 < peak - value(z + length * direction) < 1e-3 * min(fall, 1))
        if peak - value(z + length * direction) > 0.1:
            break
    return False
