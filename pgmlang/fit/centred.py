"""Centred stochastic gradient steps, taken on a machine's own arrays.

They suit a model in which each weight that moves, and every bias, has a param of its own. Centring takes the gradient
of W on x - offsets, which stops the weights from doing the biases' job, and so makes bits and spins learn alike.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from pgmlang.density.boltzmann import LayeredTarget, Phases
from pgmlang.density.parameters import Surface
from pgmlang.engines.boltzmann.machine import Array, BoltzmannMachine, Coloring
from pgmlang.ir.arrays import Floats, Ints

_FORGETTING = 0.02  # of the offsets, each step
_FIRST_SPREAD = 0.01


class Untied(NamedTuple):
    """Coefficient `rows[i]` is moved by entry `columns[i]` of the point: weights first, and then every bias."""

    base: Floats
    matrix: Any
    rows: Ints
    columns: Ints
    weight_count: int

    def point(self, coefficients: Floats, point: Floats) -> Floats:
        """A weight between spins adds to two biases as well, so the biases are solved for second."""
        point, slopes = point.copy(), np.asarray(self.matrix[self.rows, self.columns]).ravel()
        for at in (slice(self.weight_count), slice(self.weight_count, None)):
            point[self.columns[at]] += (coefficients - self.base - self.matrix @ point)[self.rows[at]] / slopes[at]
        return point


def untied(surface: Surface, layers: Coloring) -> Untied | None:
    if surface.linear is None or surface.free:
        return None
    base, matrix = surface.linear
    entries = matrix[:-1].tocoo()
    rows, columns = (own[np.abs(entries.data) > 1e-12] for own in entries.coords)
    is_weight = rows < layers.weight_count
    is_bias = ~is_weight & ~np.isin(columns, columns[is_weight])
    found = Untied(base, matrix, rows[is_weight | is_bias], columns[is_weight | is_bias], int(is_weight.sum()))
    is_own = max(np.bincount(found.rows).max(initial=0), np.bincount(found.columns).max(initial=0)) == 1
    has_prior = np.zeros(surface.size, bool)
    for param, _ in surface.priors:
        has_prior[param.cells] = True
    is_prior_direct = is_own and (np.bincount(rows)[found.rows[has_prior[found.columns]]] == 1).all()
    return found if is_prior_direct and is_bias.sum() == len(layers.order) else None


def first_point(
    own: Untied, target: LayeredTarget, point: Floats, is_given: Any, random: np.random.Generator
) -> Floats:
    """What has no start value gets a small weight, or the bias that gives its unit the data's mean."""
    coefficients, layers, is_open = own.base + own.matrix @ point, target.layers, ~is_given[own.columns]
    shown, ones = target.weights @ (target.codes >= 0), target.weights @ (target.codes > 0)
    wanted = np.r_[
        random.normal(size=layers.weight_count) * _FIRST_SPREAD * target.has_hidden,
        np.log((ones + 0.5) / (shown - ones + 0.5)),
    ]
    coefficients[own.rows[is_open]] = wanted[own.rows[is_open]]
    return np.where(is_given, point, own.point(coefficients, point))


class Centred:
    def __init__(self, own: Untied, surface: Surface, target: LayeredTarget, phases: Phases, point: Floats) -> None:
        self.own, self.phases, self.price, self._point, layers = own, phases, phases.price, point, target.layers
        self.kept = ("machine.weights", "machine.biases", "_offsets", *(f"phases.{name}" for name in phases.KEPT))
        self._start = own.base + own.matrix @ point
        self.machine = layers.machine(self._start, np.float32)
        shown, ones = target.weights @ (target.codes >= 0), target.weights @ (target.codes > 0)
        self._offsets = ((ones + 0.5) / (shown + 1)).astype(np.float32)
        moves = np.zeros(len(own.base))
        moves[own.rows] = 1
        self._mask = None if own.weight_count == layers.weight_count else layers.machine(moves, np.float32).weights
        self._prior: tuple[BoltzmannMachine, BoltzmannMachine] | None = None
        if surface.priors:
            means, precisions = np.zeros((2, surface.size))
            for param, prior in surface.priors:
                means[param.cells], precisions[param.cells] = (
                    prior.numbers[..., 0].ravel(),
                    prior.numbers[..., 1].ravel() ** -2,
                )
            moves[own.rows] = (
                precisions[own.columns] / np.asarray(own.matrix[own.rows, own.columns]).ravel() ** 2 / target.total
            )
            self._prior = layers.machine(own.base + own.matrix @ means, np.float32), layers.machine(moves, np.float32)

    def step(self, rate: float) -> None:
        """W += rate * c[left]' (signs c[right]) for c = x - offsets; the biases then take what that left to them."""
        self.phases.advance(self.machine)
        (layers, weights, biases), states, offsets = self.machine, self.phases.states, self._offsets
        left, right, signs = layers.left, layers.right, self.phases.signs * rate
        offsets += _FORGETTING * (self.phases.signs[: len(states) // 2] @ states[: len(states) // 2] - offsets)
        centred = states - offsets
        pulled = centred[:, right] * signs[:, None]
        change = centred[:, left].T @ pulled
        biases += signs @ states
        if self._mask is None and self._prior is None:
            biases[left] -= (pulled @ offsets[right]) @ centred[:, left]
            biases[right] -= (centred[:, left] @ offsets[left]) @ pulled
        else:
            self._constrain(change, rate)
            biases[left] -= change @ offsets[right]
            biases[right] -= offsets[left] @ change
        weights += change

    def _constrain(self, change: Array, rate: float) -> None:
        """A prior's pull is taken implicitly, so that a strong one cannot overshoot."""
        (layers, weights, biases), offsets = self.machine, self._offsets
        if self._prior:
            (_, mean, centre), (_, precision, firmness) = self._prior
            pull = (centre - biases) * (rate * firmness / (1 + rate * firmness))
            biases += pull
            change += (mean - weights) * (rate * precision) - pull[layers.left, None] * offsets[layers.right]
            change -= offsets[layers.left, None] * pull[layers.right]
            change /= 1 + rate * precision
        if self._mask is not None:
            change *= self._mask

    def logs(self) -> Floats:
        return np.concatenate([self.machine.weights.ravel(), self.machine.biases, self._start[-1:]], dtype=float)

    def point(self) -> Floats:
        return self.own.point(self.logs(), self._point)
