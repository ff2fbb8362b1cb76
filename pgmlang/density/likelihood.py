"""The likelihood of a model with factors, and its gradient: exactly, or with log Z by annealing."""

from __future__ import annotations

from typing import Any

import numpy as np

from pgmlang.density import scoring
from pgmlang.density.boltzmann import LayeredTarget
from pgmlang.density.choice import BYTES_A_UNIT, MOST_TABULAR_MEMBERS, Lowered, as_machine, as_tables, member_count
from pgmlang.density.marginalizer import Schedule, Target
from pgmlang.density.scoring import Bench
from pgmlang.density.streaming import gathered
from pgmlang.density.tables import TabularTarget
from pgmlang.engines.approximate.driver import Diagnostics, Resources, Unreliable
from pgmlang.engines.approximate.loops import LANES
from pgmlang.engines.approximate.sinks import spread
from pgmlang.errors import Error, listing
from pgmlang.families.normal_wishart import slopes_of_density
from pgmlang.fit.contrastive import likelihood
from pgmlang.ir.arrays import Floats
from pgmlang.ir.derivative import differentiate
from pgmlang.lower.budget import TooCostly
from pgmlang.lower.encoding import EncodedData
from pgmlang.lower.problem import FitError, Statistics
from pgmlang.passes.complete import present_theta
from pgmlang.query.methods.reduced import Answer

MOST_EXACT_COST = 1e11  # about nanoseconds
_CHEAP = 1e8
_GROUPS = 16
_PAST = "summing Z exactly is past the budget"


def annealed_loglik(
    target: Target, logs: Floats, control: Resources, **options: int
) -> tuple[float, float, Diagnostics]:
    """With its standard error."""
    trial = target.annealed(logs, control, False, **options)
    totals = trial.sink.log_means()
    return (
        target.data_term(logs)[0] - target.total * float(totals[0]),
        target.total * float(spread(totals)),
        trial.diagnostics,
    )


def loglik(bench: Bench, coded: EncodedData, method: str | None, control: Resources, options: dict[str, Any]) -> Answer:
    coded, is_large = (
        gathered(coded, BYTES_A_UNIT, bench.budget.memory_bytes).counted(),
        member_count(bench.model) > MOST_TABULAR_MEMBERS,
    )
    machine = as_machine(bench, coded, None, keeps_params=False) if method != "mean_field" else None
    if machine and method != "ais":
        cost = machine.target.model_cost + machine.target.data_cost
        if cost <= (_CHEAP if not is_large else 1e14 if method else MOST_EXACT_COST):
            return Answer(
                likelihood(machine.target)(machine.surface.logs(np.zeros(machine.surface.size))[0])[0],
                "exact",
                "exact",
                {},
            )
    if method != "ais" and not (machine and is_large):
        try:
            return Answer(scoring.loglik(bench, coded), "exact", "exact", {})
        except TooCostly:
            if method or bench.model.variables.has_time:
                raise
    if method == "exact":
        raise Error(_PAST, None, "leave out `using exact`")
    lowered = machine or as_tables(bench, coded, None)
    target, logs = lowered.target, lowered.surface.logs(lowered.surface.point(_theta(bench, lowered)))[0]
    try:
        if isinstance(target, LayeredTarget) and target.data_cost > MOST_EXACT_COST:
            trial = target.annealed(logs, control, False, **options)
            total = float(target.lower_bound(logs) - target.total * trial.sink.log_means()[0])
            why = f"{_PAST}, as is summing each row's hidden units: this estimates a lower bound"
            return Answer(
                total,
                "ais",
                "approximate",
                trial.diagnostics,
                why=why,
                remark="this is a lower bound, and may be far below the truth",
            )
        total, error, diagnostics = annealed_loglik(target, logs, control, **options)
    except Unreliable as fault:
        raise Error(
            f"ais gives no answer here: {fault.reason}", None, "try `using ais(temperatures = 100000)`"
        ) from None
    except FitError as unfit:
        raise Error("ais cannot run on a model in time", None, "leave out `using`") from unfit
    return Answer(total, "ais", "estimate", diagnostics, error, None if method else _PAST)


def _theta(bench: Bench, lowered: Lowered) -> Floats:
    theta = present_theta(bench.model, bench.learned)
    if lacking := [param.name for param in lowered.surface.params if np.isnan(theta[param.cells]).any()]:
        raise Error(f"{listing(lacking)} must have values first", None, "`fit` the model, or give start values")
    return np.nan_to_num(theta)


def gradient(
    bench: Bench, coded: EncodedData, method: str | None, control: Resources, options: dict[str, Any]
) -> Answer:
    """By each param's own values. An estimate's error is the spread over independent groups."""
    if not bench.model.params:
        raise Error("the model has no params", None, "declare them with `param`")
    coded = coded.counted()
    lowered = as_machine(bench, coded, None)
    cost = lowered.target.model_cost + lowered.target.data_cost if lowered else np.inf
    if lowered is None or (
        cost > _CHEAP and member_count(bench.model) <= MOST_TABULAR_MEMBERS and method in (None, "exact")
    ):
        tables = as_tables(bench, coded, None)
        own = tables.target.model_cost + tables.target.data_cost
        lowered, cost = (lowered, cost) if lowered and cost < own else (tables, own)
    target, surface, theta = lowered.target, lowered.surface, _theta(bench, lowered)
    cells, to_theta = surface.by_theta(theta)
    logs = cells if surface.transform is None else surface.transform @ cells

    def shaped(numbers: Floats) -> dict[str, Any]:
        return {param.name: numbers[param.cells].reshape(param.shape).tolist() for param in bench.model.params}

    def pulled(slopes: Floats) -> Floats:
        return to_theta(slopes if surface.transform is None else slopes @ surface.transform) + of_gaussians

    of_gaussians = _of_gaussians(target, logs, theta) if isinstance(target, TabularTarget) else np.zeros(len(theta))
    if method == "exact" or (method is None and cost <= MOST_EXACT_COST):
        if cost > 1e14:
            raise Error(_PAST, None, "leave out `using exact`")
        value, slopes = likelihood(target)(logs)
        if not value > -np.inf:
            raise Error("the model makes a row impossible, so there is no gradient", None, "loglik names the row")
        return Answer(shaped(pulled(slopes)), "exact", "exact", {})
    try:
        groups, diagnostics = (
            _contrasts(target, logs, control, options) if method == "cd" else _annealed(target, logs, control, options)
        )
    except FitError as unfit:
        raise Error(unfit.message, None, "leave out `using`") from None
    except Unreliable as fault:
        raise Error(f"{method or 'ais'} gives no answer here: {fault.reason}", None, fault.hint) from None
    found = np.array(list(map(pulled, groups)))
    errors = shaped(found.std(axis=0, ddof=1) / np.sqrt(len(found)))
    quality = "approximate" if method == "cd" else "estimate"
    return Answer(shaped(found.mean(axis=0)), method or "ais", quality, diagnostics, errors, None if method else _PAST)


def _of_gaussians(target: TabularTarget, logs: Floats, theta: Floats) -> Floats:
    problem = target.problem
    if problem.formula is None or not problem.gaussians:
        return np.zeros(len(theta))
    values, (lanes, cells, amounts) = differentiate(problem.formula, theta)
    target.cells[problem.formula_cells] = values
    numbers, slopes = problem.numbers(target.cells), np.zeros(len(target.cells))
    moments = Statistics.of(target.run(target.engine, logs), numbers).moments
    for table, own, normals in zip(problem.gaussians, moments, numbers.normals, strict=True):
        table.of(slopes)[:] = slopes_of_density(own, normals)
    return np.bincount(cells, slopes[problem.formula_cells[lanes]] * amounts, len(theta)).astype(float)


def _contrasts(
    target: Target, logs: Floats, control: Resources, options: dict[str, Any]
) -> tuple[list[Floats], Diagnostics]:
    contrast = target.contrast(logs, Schedule(False, options.get("k", 1), batch=1024), control)
    steps = int(np.clip(2e9 / _GROUPS / contrast.price, 1, 32))
    groups = [target.total * np.mean([contrast.step(logs) for _ in range(steps)], axis=0) for _ in range(_GROUPS)]
    return groups, {"chains": 1024 * steps * _GROUPS}


def _annealed(
    target: Target, logs: Floats, control: Resources, options: dict[str, Any]
) -> tuple[list[Floats], Diagnostics]:
    """Each group's term is the whole ratio, moved by its own share of the numerator and of the denominator."""
    if target.data_cost > MOST_EXACT_COST:
        raise Unreliable("summing each row's hidden units is past the budget", "use cd")
    trial = target.annealed(logs, control, True, **options)
    states, log_weights = np.concatenate(trial.sink.states, axis=1), np.concatenate(trial.sink.log_weights)
    weights = np.exp(log_weights - np.logaddexp.reduce(log_weights))
    places = [np.flatnonzero(np.arange(len(weights)) % LANES % _GROUPS == group) for group in range(_GROUPS)]
    sums = [target.statistics(states[:, at], weights[at]) for at in places]
    mean, shown = np.sum(sums, axis=0), target.data_term(logs)[1]
    moved = (mean + _GROUPS * (own - weights[at].sum() * mean) for own, at in zip(sums, places, strict=True))
    return [shown - target.total * own for own in moved], trial.diagnostics
