"""A Boltzmann machine under its rows, run by matrix products."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from pgmlang.density.marginalizer import ContrastOptions, Marginalizer, Prediction, Term
from pgmlang.engines.approximate.driver import Resources, Trial
from pgmlang.engines.approximate.layered_annealing import ais, sweep_price
from pgmlang.engines.approximate.sinks import Kept
from pgmlang.engines.boltzmann.machine import Array, BoltzmannMachine, Coloring, logistic_noise, sigmoid, softplus
from pgmlang.engines.boltzmann.summing import Summer, by_mean_field, of_nothing
from pgmlang.ir.arrays import NO_INTS, Floats, Ints
from pgmlang.ir.rows import Rows
from pgmlang.lower.encoding import EncodedData
from pgmlang.lower.labels import Target

_MEASURED_ROWS = 300
_CLAMPED_SWEEPS = 2
_NOISES = 1 << 20
_MOST_ROUNDS = 20
_MOST_EXACT_COST = 1e11  # of a prediction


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


class Units(NamedTuple):
    """A machine's colouring, with each unit's variable and its column of codes or -1."""

    coloring: Coloring
    ids: Ints
    columns: Ints


class BoltzmannMarginalizer(Marginalizer):
    """A Boltzmann machine under its rows, with the hidden units summed out.

    `codes` are (n, units): 0, 1, or -1 for hidden. Unless it `is_exact`, it predicts by mean field.
    """

    is_exact = True

    def __init__(self, units: Units, codes: Array, weights: Floats) -> None:
        self.units, self.coloring, self.codes, self.weights = units, units.coloring, codes, weights
        self.total, self.sweep, self._unclamped = float(weights.sum()), units.coloring.sweep, of_nothing(units.coloring)

    def on(self, data: EncodedData) -> BoltzmannMarginalizer:
        columns = data.column_of[self.units.ids]
        return BoltzmannMarginalizer(
            self.units._replace(columns=columns), unit_codes(data.rows, columns), data.rows.weights
        )

    @cached_property
    def has_hidden(self) -> bool:
        return bool((self.codes < 0).all(axis=0).any())

    @property
    def model_cost(self) -> float:
        return self._unclamped.cost

    @cached_property
    def summer(self) -> Summer:
        return Summer(self.coloring, self.codes)

    @property
    def data_cost(self) -> float:
        return self.summer.cost

    def _term(self, summer: Summer, logs: Floats, weights: Floats) -> Term:
        summed = summer.run(self.coloring.machine(logs), weights)
        return float(weights @ (summed.logs + logs[-1])), summed.statistics

    def data_term(self, logs: Floats) -> Term:
        return self._term(self.summer, logs, self.weights)

    def lower_bound(self, logs: Floats) -> float:
        """On the data's term, by mean field."""
        return float(self.weights @ (by_mean_field(self.coloring.machine(logs), self.codes)[0] + logs[-1]))

    def model_term(self, logs: Floats) -> Term:
        return self._term(self._unclamped, logs, np.array([self.total]))

    def pseudolikelihood(self) -> tuple[Callable[[Floats], Term], float]:
        if (self.codes >= 0).all():
            return self._of_complete_rows, 3 * self.data_cost
        units, is_observed = np.arange(self.codes.shape[1]), self.codes >= 0
        if (cost := 2 * self.data_cost * is_observed.any(axis=0).sum()) > 1e13:
            return self.data_term, cost
        blanked = [
            (Summer(self.coloring, np.where(units == unit, -1, self.codes[rows])), self.weights[rows])
            for unit, rows in enumerate(is_observed.T)
            if rows.any()
        ]

        def objective(logs: Floats) -> Term:
            total, gradient = self._term(self.summer, logs, self.weights * is_observed.sum(axis=1))
            for value, blanked_gradient in (self._term(summer, logs, weights) for summer, weights in blanked):
                total, gradient = total - value, gradient - blanked_gradient
            return total, gradient

        return objective, cost

    def _fields(self, machine: BoltzmannMachine, states: Array) -> Array:
        if self.coloring.is_bipartite:
            return np.concatenate([machine.fields(states, colour) for colour in self.coloring.colours], axis=1)
        return machine.fields(states, self.coloring.left)

    def _of_complete_rows(self, logs: Floats) -> Term:
        """The sum of x f - softplus(f) over units, whose slope by the log odds f is x - sigmoid(f)."""
        states, (left, right) = self.codes.astype(float), (self.coloring.left, self.coloring.right)
        fields = self._fields(self.coloring.machine(logs), states)
        misses = (states - sigmoid(fields)) * self.weights[:, None]
        pairs = misses[:, left].T @ states[:, right] + states[:, left].T @ misses[:, right]
        gradient = np.r_[np.ravel(pairs if self.coloring.is_bipartite else np.triu(pairs, 1)), misses.sum(axis=0), 0]
        return float(self.weights @ (states * fields - softplus(fields)).sum(axis=1)), gradient

    def contrast(self, logs: Floats, options: ContrastOptions, resources: Resources) -> Phases:
        return Phases(self, options, resources.random)

    @cached_property
    def _measured(self) -> Array:
        return self.codes[next(Batches(self.weights, _MEASURED_ROWS, np.random.default_rng(0)))]

    def measure(self, logs: Floats) -> tuple[str, float]:
        return self.measure_machine(self.coloring.machine(logs, np.float32))

    def measure_machine(self, machine: BoltzmannMachine) -> tuple[str, float]:
        """The log probability of the shown cells, each given the others and a draw of the hidden ones."""
        codes, random = self._measured, np.random.default_rng(0)
        states, (*others, last) = (codes > 0).astype(np.float32), self.coloring.colours
        for _ in range(5 if (codes[:, : last.start] < 0).any() else 1):
            noise = self._noise if _ == 0 else logistic_noise(random, states.shape)
            machine.sweep(states, noise, (last, *others) if _ else (last,), codes < 0)
        fields = self._fields(machine, states)
        name = "reconstruction" if (codes < 0).any() else "pseudolikelihood"
        return name, float(((states * fields - softplus(fields)) * (codes >= 0)).sum(dtype=float) / len(codes))

    @cached_property
    def _noise(self) -> Array:
        return logistic_noise(np.random.default_rng(1), self._measured.shape)

    def annealed(self, logs: Floats, resources: Resources, with_states: bool, **options: int) -> Trial:
        watched = self.coloring.order[: len(self.coloring.order) * with_states]
        return ais(self.coloring, logs, resources, lambda: Kept(watched), 20_000 * with_states, **options)

    def statistics(self, states: Floats, weights: Floats) -> Floats:
        return self.coloring.statistics(states.T.astype(float), weights)

    def _means(self, machine: BoltzmannMachine, codes: Array, runs: int) -> Floats:
        summer = Summer(self.coloring, codes)
        if self.is_exact and summer.cost * runs <= _MOST_EXACT_COST:
            return summer.run(machine, with_means=True).means
        self.is_approximate = True
        return by_mean_field(machine, codes)[1]

    def predict(self, logs: Floats, targets: Sequence[Target], given: str) -> list[Prediction]:
        """The targets that no row shows share one run."""
        machine, unit_of = (
            self.coloring.machine(logs),
            {variable: at for at, variable in enumerate(self.units.ids.tolist())},
        )
        units = [unit_of[target.variable] for target in targets]
        is_observed = (self.codes[:, units] >= 0).any(axis=0)
        shared, predictions = None if is_observed.all() else self._means(machine, self.codes, 1), []
        for unit, has_cells in zip(units, is_observed.tolist(), strict=True):
            blanked = np.where(np.arange(len(unit_of)) == unit, -1, self.codes) if has_cells else self.codes
            on = (self._means(machine, blanked, int(is_observed.sum())) if has_cells or shared is None else shared)[
                :, unit
            ]
            predictions.append(Prediction(np.stack([1 - on, on]), (on > 0.5).astype(np.int8)))
        return predictions

    def impute(self, logs: Floats, rows: Rows) -> Rows:
        """From mean field, each hole takes its likelier state given the latent units' means, until none moves."""
        machine, columns, codes = self.coloring.machine(logs), self.units.columns, self.codes.copy()
        if not (is_missing := (codes < 0) & (columns >= 0)).any():
            return rows
        self.is_approximate, codes[is_missing] = True, by_mean_field(machine, codes)[1][is_missing] > 0.5
        for _ in range(_MOST_ROUNDS):
            states, before = by_mean_field(machine, codes)[1], codes.copy()
            machine.sweep(states, np.zeros(states.shape), self.coloring.colours, is_missing)
            codes[is_missing] = states[is_missing]
            if np.array_equal(before, codes):
                break
        filled = rows.codes.copy()
        filled[columns[columns >= 0]] = codes.T[columns >= 0]
        return rows._replace(codes=filled)


class Phases:
    """The positive and negative phases of contrastive divergence.

    `states` holds a batch of rows and then as many chains. The last colour's hidden units are at their means.
    """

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
        self,
        marginalizer: BoltzmannMarginalizer,
        options: ContrastOptions,
        random: np.random.Generator,
        window: Callable[[np.random.Generator], Array] | None = None,
    ) -> None:
        """`window` gives as many other rows, after each pass over the present ones."""
        self.coloring, self.options, self.random, size = marginalizer.coloring, options, random, options.batch
        weights = np.ones(len(marginalizer.codes)) if window else marginalizer.weights
        self._batches, self._last, self._window = Batches(weights, size, random), self.coloring.colours[-1], window
        self._take(marginalizer.codes)
        self.states = np.zeros((2 * size, len(self.coloring.order)), np.float32)
        self.signs = np.repeat(np.array([1, -1], np.float32) / size, size)
        # Slices of one long run of noise, at random places, cost nothing to draw.
        self._noises, self._has_begun = logistic_noise(random, (_NOISES + self.states.size,)), False
        self._uniforms = sigmoid(self._noises)
        self.price = sweep_price(self.coloring, size) * (1.6 + options.k + _CLAMPED_SWEEPS * self._has_holes)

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
        rows, last, colours = next(self._batches), self._last, self.coloring.colours
        data, chains = self.states[: len(rows)], self.states[len(rows) :]
        data[:] = self._rows[rows]
        if self._has_holes:
            for _ in range(_CLAMPED_SWEEPS):
                machine.sweep(data, self._draw(self._noises), colours[::-1], self._is_hidden[rows])
            self._rows[rows] = data
        is_fresh = not (self.options.is_persistent and self._has_begun)
        if is_fresh:
            self._fill_in(rows, sigmoid(machine.fields(data, last)))
            chains[:], self._has_begun = data, True
        for left in reversed(range(self.options.k)):
            chains[:, last] = chains[:, last] > self._draw(self._uniforms)[:, last]
            machine.sweep(chains, self._draw(self._noises), colours[:-1])
            is_shared = not (is_fresh or left)  # one product for the rows and the chains is quicker than two
            means = sigmoid(machine.fields(self.states if is_shared else chains, last))
            chains[:, last] = means[-len(rows) :]
        if not is_fresh:
            self._fill_in(rows, means[: len(rows)])

    def _fill_in(self, rows: Ints, means: Array) -> None:
        last_layer = self.states[: len(rows), self._last]
        last_layer[:] = (
            means if self._is_layer_hidden else np.where(self._is_hidden[rows, self._last], means, last_layer)
        )

    def step(self, logs: Floats) -> Floats:
        self.advance(self.coloring.machine(logs, np.float32))
        return self.coloring.statistics(self.states, self.signs)
