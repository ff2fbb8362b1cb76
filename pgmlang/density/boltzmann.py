"""Learning on a machine, by matrix products."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import ClassVar

import numpy as np

from pgmlang.density.marginalizer import Schedule, Term
from pgmlang.engines.approximate.driver import Resources, Trial
from pgmlang.engines.approximate.sinks import Kept
from pgmlang.engines.boltzmann.annealing import ais, sweep_price
from pgmlang.engines.boltzmann.machine import Array, BoltzmannMachine, Coloring, logistic_noise, sigmoid, softplus
from pgmlang.engines.boltzmann.summing import Summer, by_mean_field, of_nothing
from pgmlang.ir.arrays import NO_INTS, Floats, Ints
from pgmlang.ir.rows import Rows

_MEASURED_ROWS = 300
_CLAMPED_SWEEPS = 2
_NOISES = 1 << 20


def evenly(totals: Floats, count: int, offset: float) -> Ints:
    """Systematic sampling: the rows at (i + offset) / count of the way through their running total of weights."""
    rows: Ints = np.searchsorted(totals, (np.arange(count) + offset) * (totals[-1] / count))
    return rows.clip(max=len(totals) - 1)


class Batches:
    """Shuffled passes without end, in each of which a row stands about as often as its weight says."""

    def __init__(self, weights: Floats, size: int, random: np.random.Generator) -> None:
        self._count = max(int(min(weights.sum(), 20 * len(weights) + 1e6)), len(weights), size)
        self._totals, self._size, self._random, self.pending = np.cumsum(weights), size, random, NO_INTS

    def __next__(self) -> Ints:
        if not len(self.pending):
            rows = evenly(self._totals, self._count, self._random.random())
            self.pending = self._random.permutation(rows)[: self._count - self._count % self._size]
        batch, self.pending = self.pending[: self._size], self.pending[self._size :]
        return batch


def unit_codes(rows: Rows, columns: Ints) -> Array:
    """(n, units), from each unit's column or -1."""
    return np.ascontiguousarray(np.where(columns[:, None] >= 0, rows.codes[columns], -1).astype(np.int8).T)


class LayeredTarget:
    """`codes` are (n, units): 0, 1, or -1 for hidden."""

    def __init__(self, layers: Coloring, codes: Array, weights: Floats) -> None:
        self.layers, self.codes, self.weights, self.total = layers, codes, weights, float(weights.sum())
        self.has_hidden, self.sweep, self._whole = bool((codes < 0).all(axis=0).any()), layers.sweep, of_nothing(layers)
        self.model_cost = self._whole.cost

    @cached_property
    def summer(self) -> Summer:
        return Summer(self.layers, self.codes)

    @property
    def data_cost(self) -> float:
        return self.summer.cost

    def _term(self, summer: Summer, logs: Floats, weights: Floats) -> Term:
        found = summer.run(self.layers.machine(logs), weights)
        return float(weights @ (found.logs + logs[-1])), found.statistics

    def data_term(self, logs: Floats) -> Term:
        return self._term(self.summer, logs, self.weights)

    def lower_bound(self, logs: Floats) -> float:
        """On the data's term, by mean field."""
        return float(self.weights @ (by_mean_field(self.layers.machine(logs), self.codes)[0] + logs[-1]))

    def model_term(self, logs: Floats) -> Term:
        return self._term(self._whole, logs, np.array([self.total]))

    def pseudolikelihood(self) -> tuple[Callable[[Floats], Term], float]:
        if (self.codes >= 0).all():
            return self._of_whole_rows, 3 * self.data_cost
        units, is_shown = np.arange(self.codes.shape[1]), self.codes >= 0
        if (cost := 2 * self.data_cost * is_shown.any(axis=0).sum()) > 1e13:
            return self.data_term, cost
        blanked = [
            (Summer(self.layers, np.where(units == unit, -1, self.codes[rows])), self.weights[rows])
            for unit, rows in enumerate(is_shown.T)
            if rows.any()
        ]

        def objective(logs: Floats) -> Term:
            total, gradient = self._term(self.summer, logs, self.weights * is_shown.sum(axis=1))
            for value, slopes in (self._term(summer, logs, weights) for summer, weights in blanked):
                total, gradient = total - value, gradient - slopes
            return total, gradient

        return objective, cost

    def _fields(self, machine: BoltzmannMachine, states: Array) -> Array:
        if self.layers.is_bipartite:
            return np.concatenate([machine.fields(states, colour) for colour in self.layers.colours], axis=1)
        return machine.fields(states, self.layers.left)

    def _of_whole_rows(self, logs: Floats) -> Term:
        """The sum of x f - softplus(f) over units, whose slope by the log odds f is x - sigmoid(f)."""
        states, (left, right) = self.codes.astype(float), (self.layers.left, self.layers.right)
        fields = self._fields(self.layers.machine(logs), states)
        misses = (states - sigmoid(fields)) * self.weights[:, None]
        pairs = misses[:, left].T @ states[:, right] + states[:, left].T @ misses[:, right]
        gradient = np.r_[np.ravel(pairs if self.layers.is_bipartite else np.triu(pairs, 1)), misses.sum(axis=0), 0]
        return float(self.weights @ (states * fields - softplus(fields)).sum(axis=1)), gradient

    def contrast(self, logs: Floats, schedule: Schedule, control: Resources) -> Phases:
        return Phases(self, schedule, control.random)

    @cached_property
    def _measured(self) -> Array:
        return self.codes[next(Batches(self.weights, _MEASURED_ROWS, np.random.default_rng(0)))]

    def measure(self, logs: Floats) -> tuple[str, float]:
        return self.measure_machine(self.layers.machine(logs, np.float32))

    def measure_machine(self, machine: BoltzmannMachine) -> tuple[str, float]:
        """The log probability of the shown cells, each given the others and a draw of the hidden ones."""
        codes, random = self._measured, np.random.default_rng(0)
        states, (*others, last) = (codes > 0).astype(np.float32), self.layers.colours
        for _ in range(5 if (codes[:, : last.start] < 0).any() else 1):
            noise = self._noise if _ == 0 else logistic_noise(random, states.shape)
            machine.sweep(states, noise, (last, *others) if _ else (last,), codes < 0)
        fields = self._fields(machine, states)
        name = "reconstruction" if (codes < 0).any() else "pseudolikelihood"
        return name, float(((states * fields - softplus(fields)) * (codes >= 0)).sum(dtype=float) / len(codes))

    @cached_property
    def _noise(self) -> Array:
        return logistic_noise(np.random.default_rng(1), self._measured.shape)

    def annealed(self, logs: Floats, control: Resources, with_states: bool, **options: int) -> Trial:
        watched = self.layers.order[: len(self.layers.order) * with_states]
        return ais(self.layers, logs, control, lambda: Kept(watched), 20_000 * with_states, **options)

    def statistics(self, states: Floats, weights: Floats) -> Floats:
        return self.layers.statistics(states.T.astype(float), weights)


class Phases:
    """`states` holds a batch of rows and then as many chains. The last colour's hidden units are at their means."""

    KEPT: ClassVar[tuple[str, ...]] = (
        "states",
        "_rows",
        "_is_hidden",
        "_has_holes",
        "_is_layer_hidden",
        "_has_begun",
        "_batches.pending",
    )

    def __init__(
        self, target: LayeredTarget, schedule: Schedule, random: np.random.Generator,
        window: Callable[[np.random.Generator], Array] | None = None,
    ) -> None:  # fmt: skip
        """`window` gives as many other rows, after each pass over the present ones."""
        self.layers, self.schedule, self.random, size = target.layers, schedule, random, schedule.batch
        weights = np.ones(len(target.codes)) if window else target.weights
        self._batches, self._last, self._window = Batches(weights, size, random), self.layers.colours[-1], window
        self._take(target.codes)
        self.states = np.zeros((2 * size, len(self.layers.order)), np.float32)
        self.signs = np.repeat(np.array([1, -1], np.float32) / size, size)
        # Slices of one long run of noise, at random places, cost nothing to draw.
        self._noises, self._has_begun = logistic_noise(random, (_NOISES + self.states.size,)), False
        self._uniforms = sigmoid(self._noises)
        self.price = sweep_price(self.layers, size) * (1.6 + schedule.k + _CLAMPED_SWEEPS * self._has_holes)

    def _take(self, codes: Array) -> None:
        self._is_hidden = codes < 0
        self._has_holes = bool(self._is_hidden[:, : self._last.start].any())
        self._is_layer_hidden = bool(self._is_hidden[:, self._last].all())
        # Hidden units outside the last colour are drawn, and each row keeps its draws for its next turn.
        self._rows = np.where(self._is_hidden, self.random.random(codes.shape, np.float32) < 0.5, codes).astype(
            np.uint8
        )

    def _draw(self, pool: Array) -> Array:
        first, shape = self.random.integers(_NOISES), (len(self.states) // 2, self.states.shape[1])
        return pool[first : first + shape[0] * shape[1]].reshape(shape)

    def advance(self, machine: BoltzmannMachine) -> None:
        if self._window and self._has_begun and not len(self._batches.pending):
            self._take(self._window(self.random))
        rows, last, colours = next(self._batches), self._last, self.layers.colours
        data, chains = self.states[: len(rows)], self.states[len(rows) :]
        data[:] = self._rows[rows]
        if self._has_holes:
            for _ in range(_CLAMPED_SWEEPS):
                machine.sweep(data, self._draw(self._noises), colours[::-1], self._is_hidden[rows])
            self._rows[rows] = data
        is_fresh = not (self.schedule.is_persistent and self._has_begun)
        if is_fresh:
            self._fill_in(rows, sigmoid(machine.fields(data, last)))
            chains[:], self._has_begun = data, True
        for left in reversed(range(self.schedule.k)):
            chains[:, last] = chains[:, last] > self._draw(self._uniforms)[:, last]
            machine.sweep(chains, self._draw(self._noises), colours[:-1])
            is_shared = not (is_fresh or left)  # one product for the rows and the chains is quicker than two
            means = sigmoid(machine.fields(self.states if is_shared else chains, last))
            chains[:, last] = means[-len(rows) :]
        if not is_fresh:
            self._fill_in(rows, means[: len(rows)])

    def _fill_in(self, rows: Ints, means: Array) -> None:
        own = self.states[: len(rows), self._last]
        own[:] = means if self._is_layer_hidden else np.where(self._is_hidden[rows, self._last], means, own)

    def step(self, logs: Floats) -> Floats:
        self.advance(self.layers.machine(logs, np.float32))
        return self.layers.statistics(self.states, self.signs)
