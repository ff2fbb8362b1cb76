"""Fits a problem to rows: by counting if nothing is hidden, and otherwise by EM."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pgmlang.engines.rows.engine import RowEngine
from pgmlang.families.normal_wishart import Spread
from pgmlang.fit.em import starts
from pgmlang.fit.em.run import EMOptions
from pgmlang.fit.m_step import BAYES, MStep
from pgmlang.ir.arrays import Floats
from pgmlang.ir.rows import Rows
from pgmlang.lower.problem import Estimate, FitError, Problem, Role, Statistics

_SUMMED_AT_ONCE = 1 << 16
_NUDGES = 6


class Impossible(Exception):
    """Whatever the free numbers are, the fixed ones rule out this row."""

    def __init__(self, row: int) -> None:
        self.row = row


class Fit(NamedTuple):
    estimate: Estimate
    statistics: Statistics
    loglik: float
    objective: float
    search: starts.Search | None


def _sums(rows: Rows, centre: Floats, power: int) -> Floats:
    """(2, columns): the weighted sum of (x - centre)^power over the cells shown, and their weight."""
    sums = np.zeros((2, len(rows.reals)))
    for chunk in (rows.take(slice(at, at + _SUMMED_AT_ONCE)) for at in range(0, rows.size, _SUMMED_AT_ONCE)):
        terms = (chunk.reals - centre[:, None]) ** power
        is_shown = ~np.isnan(terms)
        sums += [np.einsum("cr,r->c", own, chunk.weights) for own in (np.where(is_shown, terms, 0), is_shown)]
    return sums


def spread_of(problem: Problem, engine: RowEngine) -> Spread:
    def average(centre: Floats, power: int) -> Floats:
        total, weight = np.sum(list(engine.each(_sums, centre, power)), axis=0) if len(centre) else (centre, centre)
        return np.array(total / np.where(weight > 0, weight, 1))

    mean = average(np.zeros(len(engine.rows.reals)), 1)
    sd = np.sqrt(average(mean, 2))
    sd[sd <= 1e-15 * np.abs(mean)] = 0
    for table in problem.gaussians:
        for column in table.columns:
            if table.role is Role.FREE and sd[column] == 0:
                hint = "a Gaussian needs at least two different values; fix its `sd`, or make it discrete"
                raise FitError("never varies in this data", hint, column=column)
    return Spread(mean, sd)


def fit(
    updater: MStep,
    engine: RowEngine,
    engine_for: Callable[[Rows], RowEngine],
    settings: EMOptions,
    is_multimodal: bool,
    random: Callable[[], np.random.Generator],
) -> Fit:
    if engine.is_complete:
        # Params that start where nothing has a slope are nudged at random, and each way may lead to another peak.
        first, *others = (updater.neutral(attempt) for attempt in range(_NUDGES if updater.scorer else 1))
        distinct = [first, *(own for own in others if not np.array_equal(own.theta, first.theta))]
        return max((_count(updater, engine, start) for start in distinct), key=lambda found: found.objective)
    if is_multimodal or (settings.restarts or 1) > 1:
        search = starts.tournament(updater, engine, engine_for, settings, random())
    else:
        search = starts.single(updater, engine, updater.neutral(), settings)
    best = search.best
    if best.impossible:
        raise Impossible(best.impossible[0])
    is_plain = updater.target != BAYES
    loglik = (
        best.loglik if is_plain else engine.run(updater.problem.numbers(best.estimate.cells), counts=False)[0].loglik
    )
    return Fit(best.estimate, best.statistics, loglik, best.objective, search)


def _count(updater: MStep, engine: RowEngine, estimate: Estimate) -> Fit:
    """Gaussians take a second pass, about their own means, so that a far offset costs no accuracy."""
    statistics = Statistics.of(engine.run(estimate.numbers)[0], estimate.numbers)
    if statistics.moments:
        pairs = zip(estimate.numbers.normals, statistics.moments, strict=True)
        centred = estimate.numbers._replace(normals=tuple(n._replace(mean=own.mean) for n, own in pairs))
        statistics = Statistics.of(engine.run(centred)[0], centred)
    estimate = updater.update(statistics, estimate, precision=0)
    tally, _ = engine.run(updater.problem.numbers(estimate.cells), counts=False)
    if tally.impossible:
        raise Impossible(tally.impossible[0])
    return Fit(
        estimate, statistics, tally.loglik, updater.expected_log_joint(statistics, estimate) + estimate.penalty, None
    )
