"""Annealed importance sampling: from independent variables to the whole model, and then back as a check."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from pgmlang.engines.approximate.chains import Chains, softened
from pgmlang.engines.approximate.driver import Resources, Sink, Trial, Unreliable, effective_size, lengthen, missed_mode
from pgmlang.engines.approximate.field import LogFactorGraph
from pgmlang.engines.approximate.loops import LANES
from pgmlang.engines.approximate.search import peaks
from pgmlang.ir.arrays import Floats

_WANTED_ERROR = 0.01  # of log Z
_SOUND_VARIANCE, _GOOD_VARIANCE = 1.5, 0.5  # of the log weights
_AMPLE_SIZE, _MOST_VARIANCE = 30, 4  # many chains can make up for more
_MOST_UNSEEN = 10  # the widest error of log Z that is worth stating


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
        """`spreads` are the standard deviations, across chains, of what each step added to the log weight."""
        self._betas, self._lengths = betas, np.append(0, np.cumsum(spreads + 0.1 * spreads.mean() + 1e-300))


class Path(Protocol):
    """Chains on distributions f(beta), from independent variables at 0 to the model at 1."""

    schedule: Schedule
    log_base: float  # log Z(0)
    price: float  # of a step
    lengths: range  # of a run, in steps
    widens: bool  # whether a missed mode widens the error of log Z, where no other method could do better

    def start(self, length: int) -> tuple[int, int]:
        """Draws from f(0). Gives the numbers of steps and of chains, between which it may share the length out."""

    def start_at_peaks(self) -> bool:
        """Leaves LANES chains at states of high weight, if there are any."""

    def move(self, betas: Floats) -> Iterator[Floats]:
        """Each step sweeps at the next beta. Gives (steps, chains) pieces of log f(next) - log f(last), before it."""

    def stay(self, sweeps: int, sink: Sink, log_weights: Floats) -> None:
        """Sweeps at the model itself, into the sink. A chain that has ended on a zero loses its weight, in place."""


def anneal(
    path: Path, resources: Resources, new_sink: Callable[[], Sink], wanted_size: float, temperatures: int | None
) -> Trial:
    """log w = log Z(0) + the sum over steps of log f(next beta) - log f(last beta).

    The chains then go on at the model, keeping their weights, if the `wanted_size` is not 0. At a first-order
    transition they all stay in one phase, with weights that look alike; so others take the same path from its far end.
    """
    widened: list[Trial] = []

    def attempt(length: int) -> Trial:
        steps, count = path.start(length)
        sink, betas, spreads, log_weights = new_sink(), path.schedule.betas(steps), [], np.full(count, path.log_base)
        for gains in path.move(betas):
            log_weights += gains.sum(axis=0)
            spreads.append(gains.std(axis=1))
        path.schedule.learn(betas, np.concatenate(spreads))
        stay = max(min(steps // 4, 2000), int(min(wanted_size / count, 4 * steps)), 1)
        path.stay(stay if wanted_size else 1, sink, log_weights)

        trial = _judged(sink, log_weights, steps, wanted_size > 0)

        def in_reverse() -> Unreliable | None:
            if not path.start_at_peaks():
                return None
            back = np.append(np.ones(max(steps // 4, 50)), betas[::-1])
            reverse = path.log_base - np.concatenate([*path.move(back)]).sum(axis=0)
            if fault := missed_mode(log_weights, reverse):
                # Two errors span what three chains of that weight would add: were they likelier, one would be seen.
                sink.unseen = np.logaddexp(0, np.log(3) + reverse.max() - np.logaddexp.reduce(log_weights)) / 2
                if path.widens and not wanted_size and sink.unseen <= _MOST_UNSEEN:
                    widened.append(trial._replace(diagnostics=trial.diagnostics | {"unseen": float(sink.unseen)}))
            return fault

        return trial._replace(cross_check=in_reverse)

    if temperatures or path.lengths.start > 100:
        attempt(min(temperatures or 100, 100))  # to learn the schedule
    try:
        return lengthen(resources, attempt, temperatures, path.lengths, path.price)
    except Unreliable:
        if not widened:
            raise
        return widened[-1]


def chain_count(chains: int | None, wanted_size: float) -> int:
    return LANES * -(-(chains or (256 if wanted_size else 64)) // LANES)


def _judged(sink: Sink, log_weights: Floats, temperatures: int, is_watched: bool) -> Trial:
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


class _FieldPath:
    """f(beta) raises the factors of several variables to beta. Zeros are finite costs on the way."""

    lengths, widens = range(100, 1 << 20), False

    def __init__(self, field: LogFactorGraph, resources: Resources, count: int) -> None:
        self.field, self.logs, single = field, softened(field), slice(field.state_count)
        self.logs[single] = field.logs[single]
        self.forward = self.chains = Chains(field, resources, count // LANES)
        self.log_base = float(np.logaddexp.reduceat(self.logs[single], field.offsets[: len(field.cards)]).sum())
        self.schedule, self.price = Schedule(-self.logs[single.stop :].min(initial=0)), 1.5 * self.chains.price

    def start(self, length: int) -> tuple[int, int]:
        self.chains = self.forward
        self.chains.advance("ais", np.zeros(1), self.logs)
        return length, len(self.chains.streams) * LANES

    def start_at_peaks(self) -> bool:
        self.chains = self.forward.resized(1)
        if (states := peaks(self.chains)) is not None:
            self.chains.start(states)
        return states is not None

    def move(self, betas: Floats) -> Iterator[Floats]:
        rises = np.diff(betas)[:, None]
        for records in self.chains.run("ais", betas[1:], self.logs, measures=True):
            levels = np.concatenate([record.levels for record in records], axis=1)
            yield rises[: len(levels)] * levels
            rises = rises[len(levels) :]

    def stay(self, sweeps: int, sink: Sink, log_weights: Floats) -> None:
        log_weights[self.field.log_weights(self.chains.present()) == -np.inf] = -np.inf
        for records in self.chains.run("ais", np.ones(sweeps), watched=sink.watched):
            for record, weights in zip(records, log_weights.reshape(-1, LANES), strict=True):
                count = record.states.shape[1]
                sink.add(record.states.reshape(len(sink.watched), count * LANES), np.tile(weights, count))


def ais(
    field: LogFactorGraph,
    resources: Resources,
    new_sink: Callable[[], Sink],
    wanted_size: float,
    chains: int | None = None,
    temperatures: int | None = None,
) -> Trial:
    path = _FieldPath(field, resources, chain_count(chains, wanted_size))
    return anneal(path, resources, new_sink, wanted_size, temperatures)
