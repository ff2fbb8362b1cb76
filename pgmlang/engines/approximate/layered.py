"""Finds the machine in a field, if it has one, and runs Markov chains on it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pgmlang.engines.approximate import blocks
from pgmlang.engines.approximate.chains import Chains, Record
from pgmlang.engines.approximate.driver import Resources
from pgmlang.engines.approximate.field import LogFactorGraph
from pgmlang.engines.approximate.loops import LANES, new_streams
from pgmlang.engines.boltzmann.machine import MOST_UNITS, BoltzmannMachine, Coloring, logistic_noise
from pgmlang.ir.arrays import NO_INTS, Floats, Ints

_MOST_COLOURS = 8  # past which single-site sweeps are quicker
_MOST_BLOCKED = 24  # units whose tight couplings are better served by blocks
_RECORDED_AT_ONCE = 1 << 21


class Layered(NamedTuple):
    layers: Coloring
    transform: Any  # from the field's logs to coefficients


def layered(field: LogFactorGraph) -> Layered | None:
    """The field as a machine, if it is binary and pairwise, with no zeros, few colours, and dense weights."""
    count, pairs = len(field.cards), len(field.starts) - 1 - len(field.cards)
    is_pairwise = (field.cards == 2).all() and len(field.members) == count + 2 * pairs and not field.has_zeros
    if not is_pairwise or not 0 < count <= min(MOST_UNITS, pairs / 1.2) or pairs < count**2 / 500:
        return None
    if count <= _MOST_BLOCKED and blocks.couplings(field).max() >= blocks.TIGHT:
        return None
    layers = Coloring.of(count, scopes := field.members[count:].reshape(-1, 2), np.ones(count))
    if len(layers.colours) > _MOST_COLOURS or pairs < layers.weight_count / (5 if layers.is_bipartite else 10):
        return None
    return Layered(layers, layers.transform([field.members[:count, None], scopes]))


class LayeredChains(Chains):
    """Block Gibbs chains on a Boltzmann machine. They run only at a beta of 1."""

    def __init__(self, field: LogFactorGraph, resources: Resources, packs: int, layering: Layered) -> None:
        self.field, self.resources, (self.layers, self._transform) = field, resources, layering
        self.streams = [new_streams(resources.random) for _ in range(packs)]
        self.states, self.blocks = np.zeros((packs, len(field.cards), LANES), np.int32), len(self.layers.colours)
        self.price = packs * LANES * (0.08 * self.layers.weight_count + 8 * len(field.cards)) + 3e4 * self.blocks

    def machine(self, logs: Floats) -> BoltzmannMachine:
        return self.layers.machine(self._transform @ logs, np.float32)

    def run(
        self, name: str, betas: Floats, logs: Floats | None = None, watched: Ints = NO_INTS, measures: bool = False
    ) -> Iterator[list[Record]]:
        layers, packs, unit = self.layers, len(self.streams), np.argsort(self.layers.order)
        machine = self.machine(self.field.logs if logs is None else logs)
        states = self.present().T[:, layers.order].astype(np.float32, order="C")
        length = int(np.clip(_RECORDED_AT_ONCE / len(states) / max(len(watched), 1), 1, 200))
        for first in range(0, len(betas), length):
            count = min(length, len(betas) - first)
            seen, sums = np.empty((count, len(states), len(watched)), np.int32), np.zeros_like(states)
            for sweep in range(count):
                machine.sweep(states, logistic_noise(self.resources.random, states.shape), layers.colours)
                seen[sweep], sums = states[:, unit[watched]], sums + states
            self.start(states[:, unit].T)
            samples, totals = np.split(seen.transpose(2, 0, 1), packs, axis=2), np.split(sums[:, unit].T, packs, axis=1)
            by_pack = zip(map(np.ascontiguousarray, samples), totals, strict=True)
            yield [Record(sample, np.stack([total, total]), np.zeros(0)) for sample, total in by_pack]
            self.resources.progress(f"{name}: sweep {first + count:,} of {len(betas):,}")


def chains_for(field: LogFactorGraph, resources: Resources, packs: int) -> Chains:
    layering = layered(field)
    return LayeredChains(field, resources, packs, layering) if layering else Chains(field, resources, packs)
