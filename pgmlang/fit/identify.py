"""Whether data can pin a model's numbers down: if there are several peaks, and how many directions matter."""

from math import prod

import numpy as np

from pgmlang.algorithms.information import whitening
from pgmlang.density.parameterization import Parameterization
from pgmlang.density.statistics import Statistics
from pgmlang.fit.problem import FitProblem, Solution
from pgmlang.lower.parameters import Role

_MOST_DIRECTIONS = 300


def is_multimodal(problem: FitProblem) -> bool:
    """Whether a mostly hidden variable has children, and something to be learned has no values to start from."""
    layout, model, parameters = problem.layout, problem.context.model, problem.layout.parameters
    defined = {child for plate in model.plates if plate.is_function for child in plate.scopes[:, -1].tolist()}
    members = [member for member in (*layout.tabled, *layout.termed) if member.is_needed]
    parents = {v for member in members for v in layout.steps.now[member.plate.scopes[0, :-1]].tolist()} - defined
    is_hidden = layout.missing > problem.lowered.marginalizer.total / 2
    if not any(is_hidden[v] and model.variables.block_of(v) for v in parents):
        return False
    is_resumed = problem.options.resume and all(param.start is not None for param in parameters.params)
    has_starts = all(table.has_start for table in parameters.where(Role.FREE))
    return not has_starts or any(p.start is None or (p.child is None and not is_resumed) for p in parameters.params)


def identifiable(problem: FitProblem, solution: Solution, dimension: int) -> int | None:
    """How many of the parameters data can determine; None if that is not known.

    Where nothing is hidden, it is the rank of the information. Otherwise it is that of the scores of possible rows at
    a random point, which is found for discrete models outside time.
    """
    m_step, engine, layout = problem.m_step, problem.tables.engine, problem.layout.parameters
    if layout.terms and engine.is_complete and m_step.scoring and m_step.scoring.is_dense and solution.statistics:
        coordinates = m_step.scoring.coordinates
        rank = whitening(m_step.scoring.root(solution.estimate.theta, solution.statistics)).shape[1]
        return min(dimension, dimension + rank - coordinates.size + int((~layout.is_used[coordinates.entries]).sum()))
    model, rows = engine.whole_model, engine.own_rows
    if model.later or layout.gaussians or layout.terms:
        return None
    variables, cards = np.flatnonzero(model.column_of >= 0), np.ones(len(rows.codes), np.int64)
    cards[model.column_of[variables]] = model.cards[variables]
    cards[(rows.codes < 0).all(axis=1)] = 1
    patterns = prod(cards.tolist())
    if dimension > _MOST_DIRECTIONS or not engine.has_lanes:
        return patterns - 1 if patterns <= dimension else None

    random, cells = np.random.default_rng(0), solution.estimate.cells.copy()
    cells[m_step.free_cells] = m_step.simplices.normalised(random.uniform(0.02, 1, len(m_step.free_cells)) ** 2)
    point = Parameterization(layout, cells, problem.starts.random(random), problem.columns)
    logs, pull_back = point.logs(point.start)
    if layout.first_invalid(logs):
        return None
    if is_exhaustive := patterns <= 4 * dimension + 100:
        codes = np.indices(cards[cards > 1].tolist()).reshape(-1, patterns)
    else:
        codes = random.integers(cards[cards > 1, None], size=((cards > 1).sum(), 4 * dimension + 100))
    one_row = rows.take(slice(0, 1))._replace(codes=np.where(cards > 1, 0, -1)[:, None], weights=np.ones(1))
    probe, potentials, scores = problem.tables.engine_for(one_row, max_exact_cost=np.inf), layout.potentials(logs), []
    for pattern in codes.T:
        probe.replace_codes(np.flatnonzero(cards > 1), pattern[:, None])
        sums, _ = probe.run(potentials)
        scores += [] if sums.impossible else [pull_back(Statistics.of(sums, potentials).gradient(layout, potentials))]
    if not scores:
        return None
    sizes = np.abs(scores).max(axis=0)
    scales = np.where(sizes * point.step_sizes > 1e-9, sizes, np.inf)
    values = np.linalg.svd(np.array(scores) / scales, compute_uv=False)
    rank = int((values > 1e-11 * max(values[0], 1e-3)).sum())
    # Random rows can miss a rare setting, so only a gap in the spectrum with every cell exercised is trusted.
    return rank if is_exhaustive or (sizes > 0).sum() >= dimension or rank == dimension else None
