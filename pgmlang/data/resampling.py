"""Deals the individuals of data, or its whole series, into random parts."""

from __future__ import annotations

from typing import Literal

import numpy as np

from pgmlang.data.columns import bad_cell, series_of, weights_of
from pgmlang.errors import Error
from pgmlang.ir.arrays import Floats, Ints
from pgmlang.ir.data import Column, Data


class Population:
    """Data to resample. A unit is a row or a series, and stands for as many individuals as its weight."""

    def __init__(self, data: Data, has_time: bool) -> None:
        self.data = data = data.whole
        weights = weights_of(data)
        if data.weight is not None and (weights % 1).any():
            hint = "drawing individuals needs weights that count them"
            raise bad_cell(data, data.names[data.weight], weights % 1 != 0, "is a fractional weight", hint)
        self.unit_of = series_of(data) if has_time or data.by else np.arange(data.rows)
        self.sizes = np.zeros(self.unit_of.max(initial=-1) + 1, np.int64)
        self.sizes[self.unit_of] = np.minimum(weights, 1e12)
        self.total = int(self.sizes.sum())
        if self.total >= 10**9:
            message = "the weights add up to a billion or more, which is past the limit for drawing"
            raise Error(message, None, "scale them down")

    def deal(self, part_sizes: list[int], random: np.random.Generator) -> list[Ints]:
        """For each part, how many of each unit's individuals it gets."""
        left, parts = self.sizes.copy(), []
        method: Literal["count", "marginals"] = "count" if self.total < 10**7 else "marginals"
        for size in part_sizes:
            parts.append(random.multivariate_hypergeometric(left, size, method=method))
            left -= parts[-1]
        return parts

    def part(self, counts: Ints, random: np.random.Generator | None = None) -> Data:
        """The rows of the units with these weights; shuffled by unit if `random` is given."""
        rows = np.flatnonzero(counts[self.unit_of])
        if random is not None:
            rows = rows[np.argsort(random.permutation(len(counts))[self.unit_of[rows]], kind="stable")]
        data = self.data.take(rows)
        weights: Floats = counts[self.unit_of[rows]].astype(float)
        return data if data.weight is None else data.with_columns([Column.of_numbers(data.weight, weights)])
