"""Importance sampling from the mini-bucket proposal."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from pgmlang.engines.approximate.driver import Resources, Sink, Trial, Unreliable, effective_size, lengthen, missed_mode
from pgmlang.engines.approximate.field import LogFactorGraph
from pgmlang.engines.approximate.layered import chains_for
from pgmlang.engines.approximate.loops import LANES, new_streams
from pgmlang.engines.approximate.minibucket import MiniBuckets
from pgmlang.engines.approximate.search import no_state_found, peaks
from pgmlang.execution.workers import share
from pgmlang.ir.arrays import Floats

_SOUND_SIZE, _GOOD_SIZE = 100, 1000
_SOUND_TAIL, _GOOD_TAIL = 0.8, 0.6
_STATES_AT_ONCE, _TRIAL_STATES = 1 << 19, 1 << 23
_HOPELESS_SPREAD = 15  # of the log weights


def importance(
    field: LogFactorGraph,
    resources: Resources,
    new_sink: Callable[[], Sink],
    wanted_size: float,
    max_cells: int | None = None,
    samples: int | None = None,
) -> Trial:
    proposal = MiniBuckets(field, resources, max_cells) if max_cells else _proposal(field, resources)
    packs = int(np.clip(_STATES_AT_ONCE // LANES // max(len(field.cards), 1), 1, 64))

    def attempt(length: int) -> Trial:
        sink, batches, count = new_sink(), [], -(-length // LANES)
        pieces = [(new_streams(resources.random), min(packs, count - first)) for first in range(0, count, packs)]
        draws = share(lambda piece: proposal.draw(*piece), pieces, resources.planner.threads, each=4)
        for states, log_weights in draws:
            sink.add(states[sink.watched], log_weights)
            batches.append(log_weights)
            resources.progress(f"importance: {len(batches) * packs * LANES:,} of {length:,} samples")
        logs = np.concatenate(batches)
        if (size := effective_size(logs)) == 0:
            return Trial(sink, {}, np.inf, no_state_found())
        # No weight passes the bound, so a total of many times that leaves no room for an unseen tail.
        tail, is_bounded = _tail(logs), np.logaddexp.reduce(logs) - proposal.bound > np.log(_SOUND_SIZE)
        fault = Unreliable(
            f"its weights have collapsed: {len(logs):,} samples count as {size:,.0f}, with a tail of shape {tail:.2g}",
            "raise `max_cells` or `samples`, or try `using ais` or `using bounds`",
        )
        is_sound = size >= _SOUND_SIZE and (tail < _SOUND_TAIL or is_bounded)
        is_good = size >= _GOOD_SIZE and (tail < _GOOD_TAIL or is_bounded)
        diagnostics = {"samples": len(logs), "max_cells": proposal.most_cells, "ess": size, "tail": tail}
        shortfall, check = max(wanted_size / size, 2 * (not is_good)), partial(_from_peaks, proposal, resources, logs)
        return Trial(sink, diagnostics, shortfall, None if is_sound else fault, not is_good, check)

    return lengthen(resources, attempt, samples, range(4096, 1 << 23), 2 * proposal.price + 200)


def _from_peaks(proposal: MiniBuckets, resources: Resources, log_weights: Floats) -> Unreliable | None:
    """Weighs the states that chains from the peaks settle in, unless even a weight at the bound would do no harm."""
    if not missed_mode(log_weights, np.full(LANES, proposal.bound)):
        return None
    chains = chains_for(proposal.field, resources, 1)
    if (states := peaks(chains)) is None:
        return None
    chains.start(states)
    chains.advance("importance", np.ones(int(np.clip(len(log_weights) * proposal.price / chains.price / 4, 20, 5000))))
    reverse = proposal.weigh(chains.present().copy(), new_streams(resources.random))
    return missed_mode(log_weights, np.minimum(reverse, proposal.bound))  # a proposal below e^-40 rounds to 0


def _proposal(field: LogFactorGraph, resources: Resources) -> MiniBuckets:
    """With small tables if a trial shows those to be enough, or hopeless; and else with large ones."""
    small = MiniBuckets(field, resources, None, effort=1 / 4)
    packs = int(np.clip(_TRIAL_STATES / LANES / (len(field.cards) + 1), 4, 256))
    logs = small.draw(new_streams(resources.random), packs)[1]
    is_hopeless = logs.max() > -np.inf and logs[logs > -np.inf].std() > _HOPELESS_SPREAD
    is_enough = effective_size(logs) > 0.03 * len(logs) and _tail(logs) < _GOOD_TAIL
    return small if is_enough or is_hopeless or small.is_exact else MiniBuckets(field, resources, None, effort=4)


def _tail(log_weights: Floats) -> float:
    """Hill's estimate of k, where P(weight > w) falls as w^(-1/k). The variance is finite only for k < 1/2."""
    logs = np.sort(log_weights[log_weights > -np.inf])
    top = logs[-1 - int(min(len(logs) / 5, 3 * np.sqrt(len(logs)))) :]
    return float((top - top[0]).mean())
