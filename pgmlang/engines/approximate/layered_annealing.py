"""Annealed importance sampling for a machine, with its last colour summed out of the weights."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from pgmlang.engines.approximate.annealing import Schedule, anneal, chain_count
from pgmlang.engines.approximate.driver import Resources, Sink, Trial
from pgmlang.engines.approximate.search import highest
from pgmlang.engines.boltzmann.machine import Coloring, cooled, logistic_noise, sigmoid, softplus
from pgmlang.ir.arrays import Floats

_LONG = 6000  # temperatures, past which chains differ by the mode that they froze in, and more of them help more


def sweep_price(layers: Coloring, chains: int) -> float:
    return chains * (0.035 * layers.weight_count + 5 * len(layers.order)) + 4e4 * len(layers.colours)


class _MachinePath:
    """The annealing path, log f(beta) = (1 - beta) b . x + beta * log weight. b comes from the last run's means."""

    lengths, widens = range(300, 1 << 20), True

    def __init__(
        self, layers: Coloring, coefficients: Floats, resources: Resources, count: int, most_times: int
    ) -> None:
        self.machine, self.constant = layers.machine(coefficients, np.float32), float(coefficients[-1])
        self.resources, self.count, self.most_times = resources, count, most_times
        self.schedule, self.price = Schedule(1), sweep_price(layers, count)
        self.next_base = np.clip(self.machine.biases, -3, 3)

    def start(self, length: int) -> tuple[int, int]:
        times, self.base = int(np.clip(length // _LONG, 1, self.most_times)), self.next_base
        noise = logistic_noise(self.resources.random, (self.count * times, len(self.base)))
        self.states = (self.base > noise).astype(np.float32)
        self.log_base = self.constant + float(softplus(self.base.astype(float)).sum())
        return length // times, len(noise)

    def start_at_peaks(self) -> bool:
        machine, last = self.machine, self.machine.layers.colours[-1]
        states = cooled(machine, self.resources.random)
        log_weights = machine.without(states, last) + softplus(machine.fields(states, last)).sum(axis=1)
        self.states = highest(states.T, log_weights).T.copy()
        return True

    def move(self, betas: Floats) -> Iterator[Floats]:
        machine, states, base, (*others, last) = self.machine, self.states, self.base, self.machine.layers.colours
        for step, (before, beta) in enumerate(pairwise(betas.tolist()), 1):
            rise, noise = machine.fields(states, last) - base[last], logistic_noise(self.resources.random, states.shape)
            odds, rest = base[last] + beta * rise, slice(0, last.start)
            gains = (softplus(odds) - softplus(base[last] + before * rise)).sum(axis=1, dtype=float)
            yield gains[None] + (beta - before) * (machine.without(states, last) - states[:, rest] @ base[rest])
            states[:, last] = odds > noise[:, last]
            for colour in others:
                states[:, colour] = (1 - beta) * base[colour] + beta * machine.fields(states, colour) > noise[:, colour]
            self.resources.progress(f"ais: temperature {step:,} of {len(betas) - 1:,}")

    def stay(self, sweeps: int, sink: Sink, log_weights: Floats) -> None:
        machine, states, (order, colours) = self.machine, self.states, self.machine.layers
        means = np.concatenate([sigmoid(machine.fields(states, colour)).mean(axis=0) for colour in colours])
        self.next_base, watched = np.log((means + 0.005) / (1.005 - means)), np.argsort(order)[sink.watched]
        for _ in range(sweeps):
            machine.sweep(states, logistic_noise(self.resources.random, states.shape), (colours[-1], *colours[:-1]))
            sink.add(states[:, watched].T.astype(np.int32, order="C"), log_weights)


def ais(
    layers: Coloring,
    coefficients: Floats,
    resources: Resources,
    new_sink: Callable[[], Sink],
    wanted_size: float,
    chains: int | None = None,
    temperatures: int | None = None,
) -> Trial:
    most_times = 1 if chains or temperatures else 32
    path = _MachinePath(layers, coefficients, resources, chain_count(chains, wanted_size), most_times)
    # A trained machine has no other method to fall back on, so it gets more time.
    return anneal(
        path, resources._replace(work_fraction=3 * resources.work_fraction), new_sink, wanted_size, temperatures
    )
