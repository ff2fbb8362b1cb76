"""What the iterative methods share: when to stop, and how to report and draw."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from pgmlang.engines.exact.planner import Planner
from pgmlang.execution.checkpoint import NO_CHECKPOINT, Checkpoint
from pgmlang.ir.arrays import Floats, Ints, States

Diagnostics = dict[str, Any]

WORK = 5e10  # that a sampler may do before it gives up: under a minute. A unit is about a nanosecond of one core.
_SHARE_FOR_PRECISION = 1 / 8  # of that, once its answer is sound


class Unreliable(Exception):
    """The method has no answer that can be trusted."""

    def __init__(self, reason: str, hint: str) -> None:
        self.reason, self.hint = reason, hint


class NoWeight(Exception):
    """It is proved that no state has positive weight."""


class Resources(NamedTuple):
    """What an iterative method may use."""

    random: np.random.Generator
    planner: Planner
    memory_bytes: float
    progress: Callable[[str], None] = lambda text: None
    work_fraction: float = 1  # the fraction of WORK that a sampler may spend
    checkpoint: Checkpoint = NO_CHECKPOINT


class Sink(Protocol):
    """Takes samples of the `watched` variables. Columns a multiple of LANES apart may be correlated, and no others."""

    watched: Ints
    unseen: float  # an error in the log of the total weight that the samples themselves do not show

    def add(self, states: States, log_weights: Floats) -> None: ...


def settle(resources: Resources, name: str, step: Callable[[], float], most: int, tolerance: float) -> Diagnostics:
    """Take steps until the change that one reports is within the tolerance."""
    for iteration in range(1, most + 1):
        change = step()
        resources.progress(f"{name}: iteration {iteration:,}, change {change:.2g}")
        if change <= tolerance:
            return {"converged": True, "iterations": iteration}
    return {"converged": False, "iterations": most}


class Trial(NamedTuple):
    """A sampler's run. `shortfall` is how many times longer it should have been. `fault` is why it cannot be used."""

    sink: Any
    diagnostics: Diagnostics
    shortfall: float
    fault: Unreliable | None
    is_marginal: bool = False  # usable, but worth all the work that there is
    cross_check: Callable[[], Unreliable | None] = lambda: None  # costly, so only for a run that would be the last


def lengthen(
    resources: Resources, attempt: Callable[[int], Trial], given: int | None, lengths: range, price: float
) -> Trial:
    """Try ever longer runs, each costing `price` a unit of length, until one is long enough or the work is spent."""
    length, spent = given or lengths.start, 0.0

    def next_length(trial: Trial) -> int | None:
        allowed = WORK * resources.work_fraction * (1 if trial.fault or trial.is_marginal else _SHARE_FOR_PRECISION)
        longer = int(min(length * np.clip(1.3 * trial.shortfall, 2, 8), (allowed - spent) / price, lengths.stop))
        return None if given or longer < 1.5 * length or (trial.shortfall <= 1 and not trial.fault) else longer

    while True:
        trial = attempt(length)
        spent += length * price
        if not next_length(trial) and not trial.fault and (fault := trial.cross_check()):
            trial = trial._replace(fault=fault, shortfall=np.inf)
        if longer := next_length(trial):
            length = longer
        elif trial.fault:
            raise trial.fault
        else:
            return trial


def missed_mode(log_weights: Floats, reverse: Floats) -> Unreliable | None:
    """Compares the samples' log weights with the `reverse` ones, of chains that began at `peaks` of the model.

    A sample that reached a mode would weigh about (the mode's total) / (the chance of reaching it). So a reverse weight
    beyond all those drawn, and enough to move their total, marks a mode that may hold any share of Z.
    """
    weights, top = np.exp(log_weights - log_weights.max()), log_weights.max()
    slack, noise = 0.003 * weights.sum(), np.sqrt(len(weights)) * weights.std()
    excess = max(
        np.sort(reverse)[-len(reverse) // 4] - top - np.log(np.partition(weights, -2)[-2] + slack),
        reverse.max() - top - np.log(1 + slack + 4 * noise),
    )
    reason = f"its samples miss a mode: one from there would have a log weight {reverse.max() - top:.3g} above them all"
    return Unreliable(reason, "try `using bounds`, or a longer run") if excess > 0 else None


def effective_size(log_weights: Floats) -> float:
    """(sum of w)^2 / sum of w^2."""
    if log_weights.max() == -np.inf:
        return 0.0
    weights = np.exp(log_weights - log_weights.max())
    return float(weights.sum() ** 2 / (weights * weights).sum())
