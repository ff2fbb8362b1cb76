"""A Boltzmann machine whose rows are too many to hold: sums go by chunks, and batches by windows drawn from many."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pgmlang.density.boltzmann import BoltzmannMarginalizer, Phases, Units, evenly, unit_codes
from pgmlang.density.marginalizer import ContrastOptions, Term
from pgmlang.engines.approximate.driver import Resources
from pgmlang.engines.boltzmann.machine import Array
from pgmlang.engines.rows.parts import Partitions
from pgmlang.ir.arrays import Floats, Ints
from pgmlang.ir.rows import Rows

_WINDOW_CELLS, _FEWEST_ROWS = 4_000_000, 1000
_MOST_CHUNKS = 64  # that one window draws from


def _drawn(rows: Rows, columns: Ints, count: int, offset: float) -> Array:
    return unit_codes(rows.take(evenly(np.cumsum(rows.weights), count, offset)), columns)


def _term(rows: Rows, units: Units, logs: Floats, name: str) -> Term:
    if not rows.size:
        return 0.0, np.zeros(len(logs))
    marginalizer = BoltzmannMarginalizer(units, unit_codes(rows, units.columns), rows.weights)
    if name == "bound":
        return marginalizer.lower_bound(logs), np.zeros(len(logs))
    return (marginalizer.data_term if name == "data" else marginalizer.pseudolikelihood()[0])(logs)


class StreamedMarginalizer(BoltzmannMarginalizer):
    """Its own `codes` are one window, from which starts and quick measures are taken."""

    def __init__(self, units: Units, parts: Partitions) -> None:
        self.parts, self.columns = parts, units.columns
        codes = self.window(np.random.default_rng(0))
        super().__init__(units, codes, np.full(len(codes), parts.weights.sum() / len(codes)))
        self.total = float(parts.weights.sum())

    def window(self, random: np.random.Generator) -> Array:
        """Rows in proportion to their weights, evenly from the whole file, which may be sorted."""
        totals = np.cumsum(self.parts.weights)
        each = max(_WINDOW_CELLS // len(self.columns), _FEWEST_ROWS) // _MOST_CHUNKS
        picks = evenly(totals, _MOST_CHUNKS, 1 - random.random())
        chunks, times = np.unique(picks.clip(max=np.argmax(totals)), return_counts=True)
        pairs = zip(chunks.tolist(), times.tolist(), strict=True)
        return np.concatenate(
            [self.parts.of_one(at, _drawn, self.columns, each * n, random.random()) for at, n in pairs]
        )

    def _summed(self, logs: Floats, name: str) -> Term:
        total, gradient = 0.0, np.zeros(len(logs))
        for value, part in self.parts.map(_term, self.units, logs, name):
            total, gradient = total + value, gradient + part
        return total, gradient

    @property
    def data_cost(self) -> float:
        return self.summer.cost * self.parts.size / len(self.codes)

    def data_term(self, logs: Floats) -> Term:
        return self._summed(logs, "data")

    def lower_bound(self, logs: Floats) -> float:
        return self._summed(logs, "bound")[0]

    def pseudolikelihood(self) -> tuple[Callable[[Floats], Term], float]:
        return lambda logs: self._summed(logs, "pseudo"), super().pseudolikelihood()[1]

    def contrast(self, logs: Floats, options: ContrastOptions, resources: Resources) -> Phases:
        return Phases(self, options, resources.random, self.window)
