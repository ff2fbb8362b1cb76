"""Gibbs sampling, run until chains that began far apart agree."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from pgmlang.infer.approximate.driver import Control, Sink, Trial, Unreliable, lengthen
from pgmlang.infer.approximate.field import Field
from pgmlang.infer.approximate.loops import LANES
from pgmlang.infer.approximate.search import QUICK, best_state, start_apart
from pgmlang.infer.layers.fields import chains_for
from pgmlang.ir.arrays import Floats

_SOUND, _GOOD = 1.05, 1.01  # R-hat


def gibbs(
    field: Field,
    control: Control,
    new_sink: Callable[[], Sink],
    wanted_size: float,
    chains: int = 64,
    sweeps: int | None = None,
) -> Trial:
    """Each run goes on from the one before, which is its burn-in. The first has a burn-in of half its length."""
    walkers = chains_for(field, control, -(-chains // LANES))
    start_apart(walkers)
    if len(field.cards) and (best := best_state(field, control, effort=QUICK)[0]) is not None:
        walkers.states[:, :, :2] = best[:, None]  # scattered starts can all slide into one wrong mode
    walkers.advance("gibbs", np.ones((sweeps or 64) // 2))

    def attempt(length: int) -> Trial:
        sink, half = new_sink(), max(2, length // 2)
        sums = np.zeros((2, len(walkers.streams), 2, len(field.cards), LANES))
        for own in sums:
            for records in walkers.run("gibbs", np.ones(half), watched=sink.watched):
                for total, record in zip(own, records, strict=True):
                    total += record.sums
                    count = record.states.shape[1] * LANES
                    sink.add(record.states.reshape(len(sink.watched), count), np.zeros(count))
        means, squares = np.moveaxis(sums / half, (2, 3), (0, 1)).reshape(2, len(field.cards), 2 * len(own) * LANES)
        r_hat, size = _agreement(means, squares, half)
        fault = Unreliable(
            f"its chains disagree after {2 * half:,} sweeps (R-hat is {r_hat:.3g}, and should be below {_SOUND})",
            "the model has modes that a chain cannot move between; try `using ais` or `using importance`",
        )
        found = {"chains": len(own) * LANES, "sweeps": 2 * half, "blocks": walkers.blocks, "r_hat": r_hat}
        shortfall = max(wanted_size / size, (r_hat - 1) / (_GOOD - 1))
        return Trial(sink, found | {"ess": size}, shortfall, fault if r_hat > _SOUND else None, r_hat > _GOOD)

    return lengthen(control, attempt, sweeps, range(64, 1 << 18), walkers.price)


def _agreement(means: Floats, squares: Floats, length: int) -> tuple[float, float]:
    """The worst variable's split R-hat and effective sample size, from its (variables, half chains) moments.

    With B the variance between the halves' means and W the mean variance within one, R-hat^2 = 1 + B / W, and the
    size is halves * (W + B) / B.
    """
    between, within = means.var(axis=1, ddof=1), (squares - means**2).mean(axis=1)
    ratio = float((between / np.maximum(within, 1e-12)).max(initial=1 / length))
    return float(np.sqrt(1 + ratio)), means.shape[1] * min(1 + 1 / ratio, length)
