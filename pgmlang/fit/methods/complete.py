"""Fits rows that hide nothing: by `counts`, and then by `newton` for any params that have no closed form."""

from __future__ import annotations

from itertools import count

import numpy as np

from pgmlang.algorithms.information import whitening
from pgmlang.algorithms.optimum import Optimum
from pgmlang.density.statistics import Statistics
from pgmlang.engines.rows.engine import RowEngine
from pgmlang.fit.em.sampling import trial_rows
from pgmlang.fit.fisher import GRADIENT, INFORMATION, Pass
from pgmlang.fit.m_step import BAYES, Estimate
from pgmlang.fit.problem import UNCONVERGED, FitProblem, Solution, diverging
from pgmlang.ir.arrays import Floats
from pgmlang.lower.layout import BYTES_PER_CELL
from pgmlang.methods import Method, MethodPlan, Refusal, whole

_NUDGES = 6
_OPTIONS = {"iterations": whole("the number of iterations", 1)}
_WARM_UP_ROWS, _GUIDED_STEPS = 30_000, 7


def counting_plan(problem: FitProblem, why: str) -> MethodPlan | Refusal:
    """For any method that works on expected counts."""
    if problem.changes_z:
        message = f"{problem.options.method} cannot learn a factor, or a table that leads into one: that changes Z"
        return Refusal(message, "leave it out; or use lbfgs, pcd, cd or pseudolikelihood")
    return MethodPlan(why, problem.tables.engine.cost, BYTES_PER_CELL * len(problem.layout.parameters.cells))


def _plan(problem: FitProblem) -> MethodPlan | Refusal:
    if not problem.changes_z and not problem.tables.engine.is_complete:
        name = problem.options.method
        what = "counting" if name == "counts" else name
        return Refusal(
            f"{what} needs every variable in every row", f"leave out `using {name}`, and EM fills in the rest"
        )
    return counting_plan(problem, "nothing is hidden")


def _plan_counts(problem: FitProblem) -> MethodPlan | Refusal:
    plan = _plan(problem)
    is_numerical = isinstance(plan, MethodPlan) and not problem.options.method and problem.m_step.scoring
    return Refusal("some params have no closed form") if is_numerical else plan


def run(problem: FitProblem) -> Solution:
    """Params that start where nothing has a slope are nudged at random, and each way may lead to another peak."""
    m_step = problem.m_step
    starts = [m_step.neutral()]
    if m_step.scoring and not np.array_equal(starts[0].theta, problem.starts.theta):
        nudged = map(m_step.neutral, range(1, _NUDGES))
        starts += [start for start in nudged if not np.array_equal(start.theta, starts[0].theta)]
    return max((_from(problem, start) for start in starts), key=lambda solution: solution.fields["trace"][-1])


def _from(problem: FitProblem, start: Estimate) -> Solution:
    m_step, engine, iterations = problem.m_step, problem.tables.engine, problem.options.settings.get("iterations")
    scoring, optimum = m_step.scoring, Optimum(np.zeros(0), 0.0, True, [])
    if scoring and problem.layout.parameters.has_row_params:
        theta, optimum, statistics = _over_rows(problem, start)
        start = m_step.plain(start.cells, theta)
        statistics = _centred(engine, start, statistics)
        estimate = m_step.with_theta(m_step.closed_forms(statistics, start), theta, statistics)
    else:
        statistics = _centred(engine, start, Statistics.of(engine.run(start.potentials)[0], start.potentials))
        estimate = m_step.closed_forms(statistics, start)
        if scoring:
            estimate, optimum = m_step.scored(statistics, estimate, 0, iterations)
            value = scoring.objective(estimate.theta, lambda theta, _: scoring.expected(statistics, theta)).value
            diverging(scoring.coordinates, value, optimum._replace(drift=None) if estimate.is_floored else optimum)

    logs = problem.layout.parameters.logs(estimate.cells, estimate.theta)
    normaliser, loglik = problem.tables.log_normaliser(logs), statistics.expected_log_joint(m_step.potentials(logs))
    if not loglik > -np.inf or (problem.layout.parameters.terms and (estimate.is_floored or not scoring)):
        loglik, impossible = problem.tables.loglik(logs)
        problem.require_possible(impossible)
        loglik += normaliser
    objective = statistics.expected_log_joint(estimate.potentials) + estimate.penalty - normaliser
    trace = [value - optimum.value + objective for value in optimum.trace] or [objective]
    stopped = "nothing is hidden" if not scoring else "no step gains more" if optimum.converged else UNCONVERGED
    quality, loglik = "exact" if optimum.converged else "approximate", loglik - normaliser
    solution = Solution(estimate, quality, loglik, len(trace), optimum.converged, stopped, {"trace": trace})
    log_marginal = objective if m_step.target == BAYES else None
    return solution._replace(statistics=statistics if problem.tables.prunes else None, log_marginal=log_marginal)


class _Remembered:
    """A pass that keeps the statistics of its latest step. With a `guide`, it borrows that one's information."""

    def __init__(self, run: Pass, guide: Statistics | None = None) -> None:
        self.run, self.guide, self.latest = run, guide, guide

    def __call__(self, theta: Floats, wanted: int) -> tuple[float, Statistics]:
        value, statistics = self.run(theta, min(wanted, GRADIENT) if self.guide else wanted)
        if wanted == INFORMATION:
            self.latest = statistics = statistics.with_root_of(self.guide) if self.guide else statistics
        return value, statistics


def _warmed_up(problem: FitProblem, start: Estimate) -> tuple[Floats, Statistics | None]:
    """The fit to a sample of the rows, if it is sound; and its statistics, if they inform every param."""
    m_step, scoring = problem.m_step, problem.m_step.scoring
    assert scoring is not None
    rows = trial_rows(problem.tables.engine, _WARM_UP_ROWS, np.random.default_rng(0))[0]
    rows = rows._replace(weights=rows.weights * (problem.tables.total / rows.weights.sum()))
    run = _Remembered(m_step.over_rows(problem.engine_for(rows), start.cells))
    theta, optimum = scoring.maximise(start.theta, run, 30, precision=0.1)
    if not (optimum.converged and len(optimum.trace) < 15 and run.latest):
        return start.theta, None
    is_informed = whitening(scoring.root(theta, run.latest)).shape[1] == scoring.coordinates.size
    return theta, run.latest if is_informed and m_step.target != BAYES else None


def _over_rows(problem: FitProblem, start: Estimate) -> tuple[Floats, Optimum, Statistics]:
    """Where the rows are many, most of the way is gone on a sample of them, whose information then guides the rest."""
    m_step, engine, theta, guide, steps = problem.m_step, problem.tables.engine, start.theta, None, count(1)
    scoring, iterations = m_step.scoring, problem.options.settings.get("iterations")
    assert scoring is not None
    if engine.size > 4 * _WARM_UP_ROWS and scoring.is_dense and not iterations and not problem.options.resume:
        theta, guide = _warmed_up(problem, start)

    def tell(value: float) -> None:
        problem.context.progress(f"fitting: iteration {next(steps):,}, {value:.4f}")

    run = _Remembered(m_step.over_rows(engine, start.cells), guide)
    fitted, optimum = scoring.maximise(theta, run, _GUIDED_STEPS if guide else iterations, on_step=tell)
    is_impossible = optimum.value == -np.inf and theta is not start.theta  # what suits the sample rules out a row
    if is_impossible or (guide and not (optimum.converged and optimum.drift is None)):
        run.guide = None
        fitted, optimum = scoring.maximise(start.theta if is_impossible else fitted, run, iterations, on_step=tell)
    if optimum.value == -np.inf:
        problem.require_possible(engine.run(start.potentials, counts=False)[0].impossible)
    diverging(scoring.coordinates, scoring.objective(fitted, run).value, optimum)
    is_there = optimum.converged and optimum.drift is None and scoring.is_dense
    return fitted, optimum, run.latest if is_there and run.latest else run(fitted, INFORMATION)[1]


def _centred(engine: RowEngine, estimate: Estimate, statistics: Statistics) -> Statistics:
    """Gaussians take a second pass, about their own means, so that a far offset costs no accuracy."""
    if not statistics.moments:
        return statistics
    pairs = zip(estimate.potentials.normals, statistics.moments, strict=True)
    centred = estimate.potentials._replace(normals=tuple(normals._replace(mean=m.mean) for normals, m in pairs))
    return Statistics.of(engine.run(centred)[0], centred)


Method("fit", "counts", "Counts rows that hide nothing.", {}, _plan_counts, run, rank=1)
Method("fit", "newton", "Fisher scoring, or L-BFGS for over 300 numbers.", _OPTIONS, _plan, run, rank=2)
