"""The optimisers: L-BFGS on an exact objective, and stochastic steps on a contrast."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from pgmlang.density.boltzmann import LayeredTarget
from pgmlang.density.marginalizer import Contrast, Schedule, Target, Term
from pgmlang.density.parameters import Surface
from pgmlang.engines.approximate.driver import Resources
from pgmlang.execution.checkpoint import NO_JOURNAL, restore, state_of
from pgmlang.fit.centred import Centred, Untied
from pgmlang.ir.arrays import Floats

_WORK, _FEWEST_STEPS, _MOST_STEPS = 3.4e10, 2000, 30_000  # when no epochs are given
_FEWEST_EPOCHS = 3
_MOST_MEASURES = 100
_MEASURING_COST = 2e7  # up to which the measure is the exact likelihood
_CENTRED_RATE, _ADAM_RATE = 0.2, 0.02


class Trained(NamedTuple):
    """`trace` is of the `measure`. Stochastic steps have no test of convergence."""

    point: Floats
    iterations: int
    converged: bool | None
    measure: str
    trace: list[float]
    objective: float = 0.0


def likelihood(target: Target) -> Callable[[Floats], Term]:
    def objective(logs: Floats) -> Term:
        (shown, by_data), (whole, by_model) = target.data_term(logs), target.model_term(logs)
        return shown - whole, by_data - by_model

    return objective


def quality(judge: Target, logs: Floats, most_cost: float) -> tuple[str, float]:
    """A measure's name and its mean over the rows: the exact log-likelihood, if that is within the cost."""
    is_exact = judge.model_cost <= most_cost and judge.data_cost <= most_cost
    name, value = ("loglik", likelihood(judge)(logs)[0] / judge.total) if is_exact else judge.measure(logs)
    return f"{name} a row", value


def lbfgs(
    objective: Callable[[Floats], Term], name: str, surface: Surface, total: float, judge: Target | None, point: Floats,
    control: Resources, iterations: int, tolerance: float,
) -> Trained:  # fmt: skip
    """`tolerance` is on the largest slope, for each row. With a `judge`, the trace is of the quality on its rows."""
    from scipy.optimize import minimize

    trace, reached, slot, calls = list[float](), 0.0, control.journal.slot(), count()
    answers: list[tuple[float, Floats]] = slot.saved or []
    is_moved = np.append(surface.is_used, np.ones(surface.size - surface.theta_size, bool))

    def loss(moved: Floats) -> tuple[float, Floats]:
        point[is_moved] = moved
        logs, pull = surface.logs(point)
        value, gradient = objective(logs) if (logs < np.inf).all() else (-np.inf, logs)
        if not value > -np.inf:  # a step too far, from which the line search comes back
            return 1e6 * (1 + abs(reached / total or 1e3)), np.zeros(len(moved))
        log_prior, slopes = surface.log_prior(point)
        return -(value + log_prior) / total, -(pull(gradient) + slopes)[is_moved] / total

    def remembered(moved: Floats) -> tuple[float, Floats]:
        """SciPy's own state cannot be kept, so a run that resumes gives it the same answers again."""
        if (at := next(calls)) == len(answers):
            answers.append(loss(moved))
            slot.save(answers.copy)
        return answers[at][0], answers[at][1].copy()

    def record(intermediate_result: Any) -> None:
        nonlocal name, reached
        reached = value = -float(intermediate_result.fun) * total
        if judge:
            point[is_moved] = intermediate_result.x
            name, value = quality(judge, surface.logs(point)[0], _MEASURING_COST * 20)
        trace.append(value)
        control.progress(f"fitting: iteration {len(trace):,}, {name} {value:.4f}")

    point = point.copy()
    if not is_moved.any():
        return Trained(point, 0, True, name, [-loss(point[is_moved])[0] * total])
    options = {"maxiter": iterations, "maxfun": 3 * iterations + 50, "gtol": tolerance, "ftol": 1e-15, "maxcor": 20}
    function = loss if control.journal is NO_JOURNAL else remembered
    found = minimize(function, point[is_moved], jac=True, method="L-BFGS-B", options=options, callback=record)
    point[is_moved] = found.x
    is_level = bool(np.abs(found.jac).max() <= max(tolerance, 1e-6 if found.status == 1 else 1e-3))  # or no step gains
    return Trained(point, len(trace), is_level, name, trace or [-float(found.fun) * total], -float(found.fun) * total)


class _Adam:
    """Steps whose size does not depend on how many cells a param is tied to, or on its unit."""

    def __init__(self, surface: Surface, contrast: Contrast, total: float, point: Floats) -> None:
        self.surface, self.contrast, self.total, self._point, self._steps = surface, contrast, total, point.copy(), 0
        self._mean, self._square = np.zeros((2, len(point)))
        self._before: Floats = point
        self.kept = ("_point", "_before", "_mean", "_square", "_steps", *(f"contrast.{name}" for name in contrast.KEPT))
        self.price = contrast.price + (30.0 if surface.linear else 300.0) * len(point) + 1e5 * (not surface.linear)

    def step(self, rate: float) -> None:
        logs, pull = self.surface.logs(self._point)
        if not (logs < np.inf).all():  # outside what the formulas allow: go half the way back
            self._point, self._mean = (self._point + self._before) / 2, 0 * self._mean
            return
        gradient, self._steps = pull(self.contrast.step(logs)), self._steps + 1
        gradient += self.surface.log_prior(self._point)[1] / self.total
        self._mean += 0.1 * (gradient - self._mean)
        self._square += max(0.001, 1 / self._steps) * (gradient**2 - self._square)
        self._before, self._point = self._point, self._point + rate * self._mean / (np.sqrt(self._square) + 1e-8)

    def logs(self) -> Floats:
        return self.surface.logs(self.point())[0]

    def point(self) -> Floats:
        return self._point if (self.surface.logs(self._point)[0] < np.inf).all() else self._before


def stochastic(
    target: Target, judge: Target, surface: Surface, own: Untied | None, point: Floats, schedule: Schedule,
    control: Resources, share: float = 1,
) -> Trained:  # fmt: skip
    """The rate falls to 0 along half a cosine. Quality is measured on the `judge`'s rows. `share` scales the work."""
    quiet = control._replace(progress=lambda _: None)
    stepper: Centred | _Adam
    if own and isinstance(target, LayeredTarget):
        stepper = Centred(own, surface, target, target.contrast(own.base, schedule, quiet), point)
        rate = schedule.rate or _CENTRED_RATE * min(
            1, 15 / len(target.layers.order) ** 0.5, 10 / len(target.layers.colours) ** 0.75
        )
    else:
        stepper = _Adam(surface, target.contrast(surface.logs(point)[0], schedule, quiet), target.total, point)
        rate = schedule.rate or _ADAM_RATE * min(1, (3000 / surface.size) ** 0.5)
    steps_each = int(np.clip(round(target.total / schedule.batch), 1, 10_000))
    wanted = share * np.clip(_WORK / stepper.price, _FEWEST_STEPS, _MOST_STEPS if own else _MOST_STEPS / 5)
    epochs, trace, name = schedule.epochs or max(_FEWEST_EPOCHS, round(wanted / steps_each)), [], ""
    slot, first = control.journal.slot(), 0
    if slot.saved:
        first, trace, name, control.random.bit_generator.state, kept = slot.saved
        restore(stepper, kept)
    for epoch in range(first, epochs):
        for step in range(epoch * steps_each, (epoch + 1) * steps_each):
            stepper.step(rate * float(1 + np.cos(np.pi * step / (epochs * steps_each))) / 2)
        if (epochs - 1 - epoch) % -(-epochs // _MOST_MEASURES) == 0:
            name, value = quality(judge, stepper.logs(), _MEASURING_COST)
            trace.append(value)
        reached = [epoch + 1, trace, name, control.random.bit_generator.state, state_of(stepper, stepper.kept)]
        slot.save(reached.copy)
        control.progress(f"fitting: epoch {epoch + 1:,} of {epochs:,}" + (f", {name} {trace[-1]:.4f}" if trace else ""))
    return Trained(stepper.point(), epochs, None, name, trace)
