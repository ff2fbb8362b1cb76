"""Annealed importance sampling for a machine, with its last colour summed out of the weights."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pgmlang.infer.approximate.annealing import Schedule, chain_count, judged, stay_for
from pgmlang.infer.approximate.driver import Control, Sink, Trial, lengthen
from pgmlang.infer.layers.machine import Array, Layers, logistic_noise, sigmoid, softplus
from pgmlang.ir.arrays import Floats

_LONG = 6000  # temperatures, past which chains differ by the mode that they froze in, and more of them help more


def sweep_price(layers: Layers, chains: int) -> float:
    return chains * (0.035 * layers.weight_count + 5 * len(layers.order)) + 4e4 * len(layers.colours)


def ais(
    layers: Layers,
    coefficients: Floats,
    control: Control,
    new_sink: Callable[[], Sink],
    wanted_size: float,
    chains: int | None = None,
    temperatures: int | None = None,
) -> Trial:
    """From independent units with log odds b, through (1 - beta) b . x + beta * log weight.

    Each run takes b from the means at which the one before ended.
    """
    machine, is_watched = layers.machine(coefficients, np.float32), wanted_size > 0
    count, (*others, last) = chain_count(chains, is_watched), layers.colours
    base, schedule, unit = np.clip(machine.biases, -3, 3), Schedule(1), np.argsort(layers.order)

    def attempt(length: int) -> Trial:
        nonlocal base
        times = 1 if chains or temperatures else int(np.clip(length // _LONG, 1, 32))
        steps, shape = length // times, (count * times, len(layers.order))
        sink, betas, spreads = new_sink(), schedule.betas(steps), np.empty(steps)
        states = (base > logistic_noise(control.random, shape)).astype(np.float32)
        log_weights = np.full(shape[0], coefficients[-1] + softplus(base.astype(float)).sum())
        for step, (before, beta) in enumerate(zip(betas[:-1].tolist(), betas[1:].tolist(), strict=True)):
            rise, noise = machine.fields(states, last) - base[last], logistic_noise(control.random, shape)
            odds, rest = base[last] + beta * rise, slice(0, last.start)
            gains = (softplus(odds) - softplus(base[last] + before * rise)).sum(axis=1, dtype=float)
            gains += (beta - before) * (machine.without(states, last) - states[:, rest] @ base[rest])
            log_weights, spreads[step] = log_weights + gains, gains.std() / max(beta - before, 1e-300)
            states[:, last] = odds > noise[:, last]
            for colour in others:
                states[:, colour] = (1 - beta) * base[colour] + beta * machine.fields(states, colour) > noise[:, colour]
            control.progress(f"ais: temperature {step + 1:,} of {steps:,}")
        schedule.learn(betas, spreads)
        base = _log_odds(np.concatenate([sigmoid(machine.fields(states, c)).mean(axis=0) for c in layers.colours]))
        for _ in range(stay_for(steps, wanted_size / shape[0]) if is_watched else 1):
            machine.sweep(states, logistic_noise(control.random, shape), (last, *others))
            sink.add(states[:, unit[sink.watched]].T.astype(np.int32, order="C"), log_weights)
        return judged(sink, log_weights, steps, is_watched)

    attempt(min(temperatures or 100, 100))
    patient = control._replace(patience=3 * control.patience)  # a trained machine has no other method to fall back on
    return lengthen(patient, attempt, temperatures, range(300, 1 << 20), sweep_price(layers, count))


def _log_odds(means: Array) -> Array:
    return np.log((means + 0.005) / (1.005 - means))
