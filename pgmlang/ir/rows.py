"""Data as the engines see it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pgmlang.ir.arrays import Bools, Floats, Ints


class Rows(NamedTuple):
    """n rows, a series' steps adjacent and in order. Outside time, each row is a series of one."""

    codes: NDArray[Any]  # (discrete columns, n): a state's position, or -1 for missing
    reals: Floats  # (real columns, n), NaN for missing
    weights: Floats  # (n,), the same all along a series
    is_first: Bools  # (n,): whether it begins a series

    @property
    def size(self) -> int:
        return len(self.weights)

    def take(self, at: slice | Ints | Bools) -> Rows:
        return Rows(self.codes[:, at], self.reals[:, at], self.weights[at], self.is_first[at])

    def series_of(self) -> Ints:
        return np.cumsum(self.is_first) - 1

    def merged(self) -> tuple[Rows, Ints]:
        """Each distinct row of discrete cells once, with its total weight; and one place where each stood."""
        keys, span = np.zeros(self.size, np.int64), 1
        for column in self.codes:
            radix = int(column.max(initial=0)) + 2
            if span * radix >= 2**62:
                keys = np.unique(keys, return_inverse=True)[1]
                span = self.size
            keys *= radix
            keys += column
            span *= radix
        order = np.argsort(keys)
        firsts = np.flatnonzero(np.diff(keys[order], prepend=keys[order[:1]] - 1))
        kept = order[firsts]
        weights = np.add.reduceat(self.weights[order], firsts) if self.size else self.weights
        return Rows(self.codes.take(kept, axis=1), self.reals[:, kept], weights, self.is_first[kept]), kept
