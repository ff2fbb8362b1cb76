"""Annealed importance sampling: from independent variables to the whole field, by slowly raising its factors."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pgmlang.infer.approximate.chains import Chains, softened
from pgmlang.infer.approximate.driver import Control, Sink, Trial, Unreliable, effective_size, lengthen
from pgmlang.infer.approximate.field import Field
from pgmlang.infer.approximate.loops import LANES
from pgmlang.ir.arrays import Floats

_WANTED_ERROR = 0.01  # of log Z
_SOUND_VARIANCE, _GOOD_VARIANCE = 1.5, 0.5  # of the log weights
_AMPLE_SIZE, _MOST_VARIANCE = 30, 4  # many chains can make up for more


class Schedule:
    """Powers from 0 to 1, spaced so that each step adds the same variance to the log weights."""

    def __init__(self, scale: float) -> None:
        """`scale` is about the largest log of one factor, below whose inverse nothing much happens."""
        rising = np.geomspace(0.01 / max(scale, 1), 1, 200)
        self._betas = np.append(0, rising)
        self._lengths = np.append(0, rising + np.linspace(0.005, 1, 200))

    def betas(self, steps: int) -> Floats:
        return np.array(np.interp(np.linspace(0, self._lengths[-1], steps + 1), self._lengths, self._betas))

    def learn(self, betas: Floats, spreads: Floats) -> None:
        """`spreads` are the standard deviations of the log weight, across chains, at all but the last of the betas."""
        gains = np.diff(betas) * spreads
        self._betas, self._lengths = betas, np.append(0, np.cumsum(gains + 0.1 * gains.mean() + 1e-300))


def chain_count(chains: int | None, is_watched: bool) -> int:
    return LANES * -(-(chains or (256 if is_watched else 64)) // LANES)


def stay_for(steps: int, wanted: float) -> int:
    """The sweeps to take at the end, which average out the noise within a mode."""
    return max(min(steps // 4, 2000), int(min(wanted, 4 * steps)))


def judged(sink: Sink, log_weights: Floats, temperatures: int, is_watched: bool) -> Trial:
    """A run is sound only while its weights are alike, as a few large ones can hide larger ones still."""
    size, kept, count = effective_size(log_weights), log_weights[log_weights > -np.inf], len(log_weights)
    variance = max(float(kept.var()), float(np.log(count / size))) if size else np.inf
    fault = Unreliable(
        f"its weights have collapsed: after {temperatures:,} temperatures, {count} chains count as {size:,.0f}",
        "raise `temperatures`, or try `using importance` or `using bounds`",
    )
    is_sound = variance <= _SOUND_VARIANCE or (size >= _AMPLE_SIZE and variance <= _MOST_VARIANCE)
    diagnostics = {"chains": count, "temperatures": temperatures, "ess": size}
    shortfall = variance / (_GOOD_VARIANCE / 4 if is_watched else count * _WANTED_ERROR**2)
    return Trial(sink, diagnostics, shortfall, None if is_sound else fault, variance > _GOOD_VARIANCE)


def ais(
    field: Field,
    control: Control,
    new_sink: Callable[[], Sink],
    wanted_size: float,
    chains: int | None = None,
    temperatures: int | None = None,
) -> Trial:
    """log w = log Z(0) + sum over steps of (the rise in beta) * (log weight of the factors of several variables).

    Zeros are finite costs on the way, and a chain that ends on one has no weight. The chains then go on at the
    field itself, keeping their weights, if the `wanted_size` is not 0.
    """
    is_watched = wanted_size > 0
    walkers = Chains(field, control, chain_count(chains, is_watched) // LANES)
    logs, own = softened(field), slice(field.state_count)
    logs[own] = field.logs[own]
    base = np.logaddexp.reduceat(logs[own], field.offsets[: len(field.cards)]).sum() if len(field.cards) else 0.0
    schedule = Schedule(-logs[own.stop :].min(initial=0))

    def attempt(steps: int) -> Trial:
        sink, betas, spreads, done = new_sink(), schedule.betas(steps), [], 0
        log_weights = np.full(len(walkers.streams) * LANES, base)
        walkers.advance("ais", betas[:1], logs)
        for records in walkers.run("ais", betas[1:], logs, measures=True):
            levels = np.concatenate([record.levels for record in records], axis=1)
            log_weights += (np.diff(betas)[done : (done := done + len(levels)), None] * levels).sum(axis=0)
            spreads.append(levels.std(axis=1))
        schedule.learn(betas, np.concatenate(spreads))
        log_weights[field.log_weights(walkers.present()) == -np.inf] = -np.inf
        stay = stay_for(steps, wanted_size / len(log_weights)) if is_watched else 1
        for records in walkers.run("ais", np.ones(stay), watched=sink.watched):
            for record, weights in zip(records, log_weights.reshape(-1, LANES), strict=True):
                count = record.states.shape[1]
                sink.add(record.states.reshape(len(sink.watched), count * LANES), np.tile(weights, count))
        return judged(sink, log_weights, steps, is_watched)

    if temperatures:
        attempt(min(temperatures, 100))  # to learn the schedule
    return lengthen(control, attempt, temperatures, range(100, 1 << 20), 1.5 * walkers.price)
