"""Data as the engines see it, and the Gaussians that they run over it."""

from __future__ import annotations

from collections.abc import Sequence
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

    @staticmethod
    def joined(parts: Sequence[Rows]) -> Rows:
        return Rows(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True)))

    def series_of(self) -> Ints:
        return np.cumsum(self.is_first) - 1

    def of_whole_series(self, cells: NDArray[Any]) -> NDArray[Any]:
        """Each series' first cells on all its rows, as a variable outside time is answered at the first step."""
        return cells if self.is_first.all() else cells[..., np.flatnonzero(self.is_first)[self.series_of()]]

    def merged(self) -> tuple[Rows, Ints]:
        """Each distinct row of discrete cells once, with its total weight; and one place where each stood."""
        keys, span = self.is_first.astype(np.int64), 2
        for column in self.codes:
            radix = int(column.max(initial=0)) + 2
            if span * radix >= 2**62:
                keys, span = np.unique(keys, return_inverse=True)[1], self.size
            keys *= radix
            keys += column
            keys += 1
            span *= radix
        if span <= self.size:  # few enough to count, which is quicker than sorting
            which = (np.cumsum(np.bincount(keys) > 0) - 1)[keys]
        else:
            which = np.unique(keys, return_inverse=True)[1]
        kept = np.empty(which.max(initial=-1) + 1, np.int64)
        kept[which[::-1]] = np.arange(self.size)[::-1]
        weights = np.bincount(which, self.weights).astype(float)
        return Rows(self.codes.take(kept, axis=1), self.reals[:, kept], weights, self.is_first[kept]), kept


class Normals(NamedTuple):
    """One Gaussian for each of k parent settings. `bonus` adds to its log density, as variational Bayes needs."""

    mean: Floats  # (k, d)
    cov: Floats  # (k, d, d)
    bonus: Floats  # (k,)


class Moments(NamedTuple):
    """The weight, the mean and the covariance of the rows that each of a Gaussian's k settings explains."""

    weight: Floats  # (k,)
    mean: Floats  # (k, d)
    cov: Floats  # (k, d, d)
