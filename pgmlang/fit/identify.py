"""Counts how many directions in the parameters change the distribution of what data shows."""

from collections.abc import Callable
from math import prod

import numpy as np

from pgmlang.engines.rows.engine import RowEngine
from pgmlang.fit.m_step import MStep
from pgmlang.ir.arrays import Floats
from pgmlang.ir.rows import Rows
from pgmlang.lower.problem import Estimate

_MOST_DIRECTIONS = 300


def identifiable(
    updater: MStep, engine: RowEngine, engine_for: Callable[[Rows], RowEngine], fitted: Estimate
) -> int | None:
    """The rank of the scores of possible rows at a random point. None if that is not known.

    It is for discrete models outside time. For a large one, this is only the number of possible rows less one.
    """
    model, rows, problem = engine.model, engine.own_rows, updater.problem
    if model.later or problem.gaussians:
        return None
    variables = np.flatnonzero(model.column_of >= 0)
    cards = np.ones(len(rows.codes), np.int64)
    cards[model.column_of[variables]] = model.cards[variables]
    cards[(rows.codes < 0).all(axis=1)] = 1
    patterns, dimension = prod(cards.tolist()), updater.dimension
    if dimension > _MOST_DIRECTIONS or not engine.has_lanes:
        return patterns - 1 if patterns <= dimension else None

    random = np.random.default_rng(0)
    cells = fitted.cells.copy()
    cells[updater.free_cells] = updater.simplices.normalised(random.uniform(0.02, 1, len(updater.free_cells)) ** 2)
    theta = fitted.theta if updater.formulas is None else updater.formulas.random_theta(random)
    point = updater.plain(cells, theta)
    if not (point.cells >= 0).all():
        return None
    if is_whole := patterns <= 4 * dimension + 100:
        codes = np.indices(cards[cards > 1].tolist()).reshape(-1, patterns)
    else:
        codes = random.integers(cards[cards > 1, None], size=((cards > 1).sum(), 4 * dimension + 100))
    probe = engine_for(rows.take(slice(0, 1))._replace(codes=np.where(cards > 1, 0, -1)[:, None], weights=np.ones(1)))
    scores = []
    for pattern in codes.T:
        probe.replace_codes(np.flatnonzero(cards > 1), pattern[:, None])
        tally, _ = probe.run(point.numbers)
        scores += [] if tally.impossible else [_score(updater, point, tally.counts)]
    if not scores:
        return None
    values = np.linalg.svd(np.array(scores) / np.maximum(np.abs(scores).max(axis=0), 1), compute_uv=False)
    rank = int((values > 1e-11 * max(values[0], 1e-3)).sum())
    # Random rows can miss a rare setting, so only a gap in the spectrum with every cell exercised is trusted.
    return rank if is_whole or (np.abs(scores).sum(axis=0) > 0).all() or rank == dimension else None


def _score(updater: MStep, point: Estimate, counts: Floats) -> Floats:
    """The gradient of one row's log probability, within the simplices."""
    own, chances, simplices = counts[updater.free_cells], point.cells[updater.free_cells], updater.simplices
    score: Floats = own - chances * np.repeat(simplices.sums(own), simplices.widths)
    if updater.formulas is None:
        return score
    values, (lanes, entries, amounts) = updater.formulas.slopes(point.theta)
    by_cell = counts[updater.formulas.cells] / np.where(values > 0, values, 1)
    gradient = np.bincount(entries, by_cell[lanes] * amounts, len(point.theta)).astype(float)
    for param in updater.problem.params:
        if param.kind == "simplex":
            rows = gradient[param.cells].reshape(-1, param.shape[-1])
            rows -= rows.mean(axis=1, keepdims=True)
    return np.concatenate([score, gradient[updater.formulas.is_used]])
