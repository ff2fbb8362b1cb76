"""Sinks for a sampler's output: its total weight, and the samples themselves."""

from __future__ import annotations

import numpy as np

from pgmlang.engines.approximate.loops import LANES
from pgmlang.ir.arrays import NO_INTS, Floats, Ints, States

_MOST_KEPT = 30_000_000


class Weighing:
    """Each of LANES independent groups' total weight, relative to exp(peak)."""

    watched = NO_INTS
    unseen = 0.0

    def __init__(self) -> None:
        self.peak, self.count, self.totals = -np.inf, 0, np.zeros(LANES)

    def add(self, states: States, log_weights: Floats) -> None:
        self.count += len(log_weights)
        if (peak := max(self.peak, float(log_weights.max()))) > -np.inf:
            weights, ratio, self.peak = np.exp(log_weights - peak), np.exp(self.peak - peak), peak
            self.totals = ratio * self.totals + weights.reshape(-1, LANES).sum(axis=0)
            self._take(states, weights, ratio)

    def _take(self, states: States, weights: Floats, ratio: float) -> None:
        pass

    def log_means(self) -> Floats:
        """The log of the mean weight: of all the groups, and then of all but each, spread by the `unseen` error."""
        moves = np.append(0, np.resize([1, -1], LANES)) * self.unseen / np.sqrt(LANES - 1)
        with np.errstate(divide="ignore"):
            return np.array(np.log(leaving_out(self.totals)) + self.peak - np.log(self.count) + moves)


def leaving_out(sums: Floats) -> Floats:
    """(..., LANES) to (..., 1 + LANES): the total, and then the totals without each group, scaled up to match."""
    total = sums.sum(axis=-1, keepdims=True)
    return np.concatenate([total, np.maximum(total - sums, 0) * (LANES / (LANES - 1))], axis=-1)


def spread(versions: Floats) -> Floats:
    """The jackknife's standard error, from the value on all the groups and then those that leave out each."""
    return np.array(np.sqrt(LANES - 1) * (versions[1:] - versions[0]).std(axis=0))


class Kept(Weighing):
    """The first few million states, with their log weights."""

    def __init__(self, watched: Ints) -> None:
        super().__init__()
        self.watched, self._size = watched, 0
        self.states: list[States] = []
        self.log_weights: list[Floats] = []

    def add(self, states: States, log_weights: Floats) -> None:
        super().add(states, log_weights)
        if states.size > 0 and (self._size < _MOST_KEPT or len(self.states) < 8):
            self.states.append(states)
            self.log_weights.append(log_weights)
            self._size += states.size
