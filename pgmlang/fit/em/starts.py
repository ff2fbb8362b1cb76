"""Looks for EM's best optimum: many short runs from random starts, of which the best are carried on."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pgmlang.engines.rows.engine import RowEngine
from pgmlang.fit.em.run import EMOptions, EMRun, advance
from pgmlang.fit.em.sampling import trial_rows
from pgmlang.fit.m_step import BAYES, MStep
from pgmlang.ir.arrays import Floats
from pgmlang.ir.rows import Rows
from pgmlang.lower.problem import Estimate, Moments, Role, Statistics, Table

_TRIAL_OPERATIONS = 2e7  # for a pass over the rows that starts are tried on
_FEWEST_TRIAL_ROWS = 2000
_MOST_PRUNED = 4  # latent variables


class Search(NamedTuple):
    """Of the runs `started`, some were `finished`, and of those some `agreed` with the best."""

    best: EMRun
    started: int = 1
    finished: int = 1
    agreed: int = 1


def single(updater: MStep, engine: RowEngine, start: Estimate, settings: EMOptions) -> Search:
    climb = EMRun(updater, engine, start, settings)
    if climb.impossible:  # the zeros of a start must not rule out the data
        cells = start.cells.copy()
        cells[updater.free_cells] = updater.simplices.normalised(cells[updater.free_cells] + 1e-3)
        climb = EMRun(updater, engine, updater.plain(cells, start.theta), settings)
    return Search(climb.run(settings.iterations))


def tournament(
    updater: MStep,
    engine: RowEngine,
    engine_for: Callable[[Rows], RowEngine],
    settings: EMOptions,
    random: np.random.Generator,
) -> Search:
    neutral = updater.neutral()
    flat = single(updater, engine, neutral, settings._replace(iterations=0)).best
    if flat.impossible:
        return Search(flat)
    most_rows = max(_FEWEST_TRIAL_ROWS, int(_TRIAL_OPERATIONS / engine.operations_a_row))
    sample, is_sampled = trial_rows(engine, most_rows, random)
    is_apart = (is_sampled and settings.restarts != 1) or (engine.parts and not is_sampled)
    trial, is_sampled = engine_for(sample) if is_apart else engine, is_sampled and settings.restarts != 1
    count = settings.restarts or (48 if trial.size * trial.operations_a_row < _TRIAL_OPERATIONS / 8 else 16)

    starts = [_random_start(updater, flat, sample, random, is_first=at == 0) for at in range(count)]
    climbs = [single(updater, trial, start, settings._replace(iterations=0)).best for start in starts]
    given = climbs[0]
    for climb in climbs:
        climb.settings = settings
    for iterations, kept in ((25, max(count // 3, 4)), (100, max(count // 8, 3))):
        climbs = _best(advance(climbs, iterations), kept)
    # The first start holds the values that the user gave, whose labelling of the states is kept if it is as good.
    has_given = any(table.has_start for table in updater.problem.tables) or any(
        p.start is not None for p in updater.problem.params
    )
    climbs = [given, *(climb for climb in climbs if climb is not given)] if has_given else climbs
    if is_sampled:
        carried = [
            updater.update(_blended(climb.statistics, flat.statistics), climb.estimate)
            for climb in advance(climbs, 500)
        ]
        climbs = [EMRun(updater, engine, start, settings) for start in carried]
    (top,) = _best(advance(climbs, settings.iterations), 1)
    top = _pruned(top) if updater.target == BAYES and settings.restarts != 1 else top
    slack = max(1e-3, 100 * top.tolerance)
    agreeing = [climb for climb in climbs if climb.rank[0] == top.rank[0] and climb.objective >= top.objective - slack]
    return Search(given if has_given and given in agreeing else top, count, len(climbs), max(len(agreeing), 1))


def _best(climbs: list[EMRun], count: int) -> list[EMRun]:
    """In their own order. The earlier wins a near tie, lest rounding choose among labellings of one optimum."""
    left = list(climbs)
    for _ in range(min(count, len(climbs))):
        is_sound, top = max(climb.rank for climb in left)
        left.remove(next(climb for climb in left if climb.rank >= (is_sound, top - 1e-9 * abs(top))))
    return [climb for climb in climbs if climb not in left]


def _pruned(climb: EMRun) -> EMRun:
    """Variational Bayes empties the states that it does not need, but a small one can hang on in a local optimum.

    So each latent variable's least used state is ruled out and the run goes on, for as long as that gains.
    """
    model, tables = climb.engine.model, {table.offset: table for table in climb.updater.free}
    families = [f for template in filter(None, (model.first, model.later)) for f in template.families]
    latents: dict[int, list[Table]] = {}
    for family in families:
        if family.offset in tables and model.column_of[family.scope[-1]] < 0:
            latents.setdefault(family.scope[-1], []).append(tables[family.offset])
    for own in list(latents.values())[:_MOST_PRUNED]:
        while ((uses := np.concatenate([t.of(climb.statistics.counts) for t in own]).sum(axis=0)) > 0.5).sum() > 1:
            numbers, state = climb.estimate.numbers, int(np.where(uses > 0.5, uses, np.inf).argmin())
            cells, logs = numbers.cells.copy(), numbers.logs.copy()
            for table in own:
                table.of(cells)[:, state], table.of(logs)[:, state] = 0, -np.inf
            start = climb.estimate._replace(numbers=numbers._replace(cells=cells, logs=logs))
            trial = EMRun(climb.updater, climb.engine, start, climb.settings).run(50)
            if not trial.objective > climb.objective + 1e-3:
                break
            climb = trial.run(climb.settings.iterations)
    return climb


def _blended(sampled: Statistics, whole: Statistics) -> Statistics:
    """So that what the sample happened to lack is not impossible in the whole."""
    return sampled._replace(counts=sampled.counts + 1e-4 * whole.counts)


def _random_start(updater: MStep, flat: EMRun, rows: Rows, random: np.random.Generator, is_first: bool) -> Estimate:
    """The M-step of the data's own statistics, randomly tilted. The first start keeps any values that were given."""
    problem, neutral, (counts, moments) = updater.problem, flat.estimate, flat.statistics
    concentration = random.choice([1.0, 2.0, 5.0])
    counts = counts * random.gamma(concentration, 1 / concentration, len(counts))
    for table in problem.tables:
        if (
            not table.columns
            and table.rows == table.width
            and _is_transition(flat.engine, table)
            and random.random() < 0.5
        ):
            table.of(counts)[np.diag_indices(table.rows)] *= 3 * table.rows
    pairs = zip(problem.gaussians, moments, strict=True)
    moments = tuple(_scattered(own, rows.reals[list(table.columns)], updater, table, random) for table, own in pairs)
    theta = neutral.theta.copy()
    if updater.scorer:  # a param may need a nudge to leave a point of symmetry
        size = 0.1 * updater.scorer.formulas.scale
        for param in updater.scorer.params:
            theta[param.cells] += random.normal(size=len(theta[param.cells])) * size * (param.kind == "real")
        if updater.scorer.objective(theta, updater.plain(neutral.cells, theta).cells, flat.statistics) == -np.inf:
            theta = neutral.theta
    start = updater.update(Statistics(counts, moments), updater.plain(neutral.cells, theta))
    cells, theta = start.cells.copy(), start.theta.copy()
    for table in problem.tables if is_first else ():
        cells[table.cells] = neutral.cells[table.cells] if table.has_start else cells[table.cells]
    for param in problem.params if is_first and updater.formulas else ():
        theta[param.cells] = theta[param.cells] if param.start is None else param.start.ravel()
    return updater.plain(cells, theta)


def _is_transition(engine: RowEngine, table: Table) -> bool:
    families = engine.model.later.families if engine.model.later else ()
    return any(f.offset == table.offset and engine.model.previous.get(f.scope[-1]) == f.scope[0] for f in families)


def _scattered(moments: Moments, values: Floats, updater: MStep, table: Table, random: np.random.Generator) -> Moments:
    """Means at rows that lie well apart, as k-means++ picks them, or at any rows; and narrower covariances."""
    if table.rows == 1 or table.role is Role.FIXED:
        return moments
    centre, sd = updater.spread.of(table.columns)
    sd = np.where(sd > 0, sd, 1)
    points = np.nan_to_num((values[:, random.integers(values.shape[1], size=1000)].T - centre) / sd)
    picks, distances, power = [], np.full(len(points), 1e6), random.choice([0, 1, 1])
    for _ in range(table.rows):
        chances = (distances + 1e-12) ** power
        picks.append(points[random.choice(len(points), p=chances / chances.sum())])
        distances = np.minimum(distances, ((points - picks[-1]) ** 2).sum(axis=1))
    cov = np.broadcast_to(np.diag(sd**2) * random.choice([0.05, 0.2, 0.5]), moments.cov.shape)
    return Moments(np.full(table.rows, moments.weight.mean()), centre + sd * np.array(picks), cov.copy())
