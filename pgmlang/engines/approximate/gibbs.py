"""Gibbs sampling, run until chains that began far apart agree."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pgmlang.engines.approximate.driver import Resources, Sink, Trial, Unreliable, lengthen
from pgmlang.engines.approximate.field import LogFactorGraph
from pgmlang.engines.approximate.layered import chains_for
from pgmlang.engines.approximate.loops import LANES
from pgmlang.engines.approximate.search import peaks, start_apart
from pgmlang.ir.arrays import Floats

_SOUND, _GOOD = 1.05, 1.01  # R-hat
_DEPTH = 20  # a peak so far below those that scattered chains reach would only trap a chain
_PIECES = 16  # of half a run, after each of which the chains' log weights are taken


def gibbs(
    field: LogFactorGraph,
    resources: Resources,
    new_sink: Callable[[], Sink],
    wanted_size: float,
    chains: int = 64,
    sweeps: int | None = None,
) -> Trial:
    """Each run goes on from the one before, which is its burn-in. The first has a burn-in of half its length."""
    walkers = chains_for(field, resources, -(-chains // LANES))
    start_apart(walkers)
    if (states := peaks(walkers, _DEPTH)) is not None:  # scattered starts can all slide into one wrong mode
        walkers.states[::2, :, ::2], walkers.states[1::2, :, ::2] = states[:, ::2], states[:, 1::2]
    walkers.advance("gibbs", np.ones((sweeps or 64) // 2))

    def attempt(length: int) -> Trial:
        sink, half = new_sink(), max(2, length // 2)
        sums = np.zeros((2, len(walkers.streams), 2, len(field.cards), LANES))
        levels = np.zeros((2, min(_PIECES, half), len(walkers.streams) * LANES))
        for half_sums, half_levels in zip(sums, levels, strict=True):
            for level, betas in zip(half_levels, np.array_split(np.ones(half), len(half_levels)), strict=True):
                for records in walkers.run("gibbs", betas, watched=sink.watched):
                    for total, record in zip(half_sums, records, strict=True):
                        total += record.sums
                        count = record.states.shape[1] * LANES
                        sink.add(record.states.reshape(len(sink.watched), count), np.zeros(count))
                level[:] = field.log_weights(walkers.present())
        means, squares = np.moveaxis(sums / half, (2, 3), (0, 1)).reshape(
            2, len(field.cards), 2 * len(half_sums) * LANES
        )
        r_hat, size = _agreement(means, squares, half)
        spans = np.maximum(field.cards[:, None] - 1, 1)
        level = levels.mean(axis=1).ravel() / (4 * levels.std() + 1e-6)
        is_stuck = _is_stuck(np.vstack([means / spans, squares / spans**2, level]))
        sign = f"R-hat is {r_hat:.3g}, and should be below {_SOUND}" if r_hat > _SOUND else "some keep apart throughout"
        fault = Unreliable(
            f"its chains disagree after {2 * half:,} sweeps ({sign})",
            "the model has modes that a chain cannot move between; try `using ais` or `using importance`",
        )
        diagnostics = {"chains": len(half_sums) * LANES, "sweeps": 2 * half, "blocks": walkers.blocks, "r_hat": r_hat}
        shortfall = max(wanted_size / size, (r_hat - 1) / (_GOOD - 1), 4 * is_stuck)
        is_sound = not (r_hat > _SOUND or is_stuck)
        return Trial(sink, diagnostics | {"ess": size}, shortfall, None if is_sound else fault, r_hat > _GOOD)

    return lengthen(resources, attempt, sweeps, range(64, 1 << 18), walkers.price)


def _is_stuck(means: Floats) -> bool:
    """Whether chains differ from each other far more than from themselves, as R-hat can miss if only a few do.

    `means` are (statistics, half chains), first halves first, on a scale of about 1. If the chains mix, the sum of
    one's halves varies no more than their difference.
    """
    first, second = np.split(means, 2, axis=1)
    return bool(((first + second).var(axis=1) > 5 * (first - second).var(axis=1) + 0.04**2).any())


def _agreement(means: Floats, squares: Floats, length: int) -> tuple[float, float]:
    """The worst variable's split R-hat and effective sample size, from its (variables, half chains) moments.

    With B the variance between the halves' means and W the mean variance within one, R-hat^2 = 1 + B / W, and the
    size is halves * (W + B) / B.
    """
    between, within = means.var(axis=1, ddof=1), (squares - means**2).mean(axis=1)
    ratio = float((between / np.maximum(within, 1e-12)).max(initial=1 / length))
    return float(np.sqrt(1 + ratio)), means.shape[1] * min(1 + 1 / ratio, length)
