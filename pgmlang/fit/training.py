"""One fit of any model, by the learner that suits it; and the same on each fold of some data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pgmlang.data.resampling import Population
from pgmlang.density import scoring
from pgmlang.density.perturbing import differ
from pgmlang.density.scoring import Bench
from pgmlang.engines.approximate.driver import Resources
from pgmlang.engines.exact.planner import Planner
from pgmlang.errors import Error
from pgmlang.execution.executor import quiet
from pgmlang.fit import driver
from pgmlang.ir.arrays import Ints
from pgmlang.ir.learned import Learned
from pgmlang.ir.model import Edges
from pgmlang.lower.encoding import EncodedData, encode
from pgmlang.lower.labels import targets_in
from pgmlang.lower.layout import BYTES_PER_CELL, Layout
from pgmlang.lower.network import NOWHERE
from pgmlang.passes.complete import all_plates
from pgmlang.query.placeholders import resting

if TYPE_CHECKING:
    from pgmlang.fit.energies import EnergyFit
    from pgmlang.query.methods.reduced import Answer
    from pgmlang.structure.learning import Search

ENERGY_METHODS = ("lbfgs", "pseudolikelihood", "cd", "pcd")
_QUALITY = {"counts": "exact", "em": "approximate", "vb": "lower_bound"}


class Recipe(NamedTuple):
    """All that a fit is asked. `patience` is the bench's, and `options` are those of a method for energies."""

    request: driver.Request
    patience: float
    options: Mapping[str, Any]
    validation: EncodedData | None = None


class Trained(NamedTuple):
    report: dict[str, Any]
    learned: Learned
    method: str
    quality: str
    why: str | None = None


def _control(bench: Bench, recipe: Recipe, progress: Callable[[str], None]) -> Resources:
    random, memory = recipe.request.random(), bench.budget.memory_bytes
    return Resources(random, Planner(bench.threads), memory, progress, journal=bench.journal)


def _energy_fit(bench: Bench, coded: EncodedData, recipe: Recipe, progress: Callable[[str], None]) -> EnergyFit | None:
    from pgmlang.density.choice import changes_z
    from pgmlang.fit.energies import EnergyFit

    request, _, options, validation = recipe
    if request.method in ENERGY_METHODS or changes_z(bench.model, bench.learned, request.wish):
        return EnergyFit(bench, coded, request, _control(bench, recipe, progress), dict(options), validation)
    if validation:
        raise Error("`validation` is for the training of energies and factors", None, "use loglik, or crossval")
    return None


def train(
    bench: Bench, coded: EncodedData, recipe: Recipe, progress: Callable[[str], None], diagnoses: bool
) -> Trained:
    bench, request, passes = bench._replace(patience=recipe.patience, on_variational=quiet), recipe.request, count(1)
    if energy_fit := _energy_fit(bench, coded, recipe, progress):
        report, learned, method = energy_fit.run(diagnoses)
        is_whole = not energy_fit.target.has_hidden and not report["missing_cells"]
        quality = "exact" if method == "lbfgs" and report["converged"] and is_whole else "approximate"
        return Trained(
            report, learned, method, quality, None if request.method or method == "lbfgs" else energy_fit.plan.why
        )

    def tell(steps: int, objective: float) -> None:
        progress(f"fitting: pass {next(passes):,}, iteration {steps:,} of its start, {objective:.4f}")

    found = driver.fit(bench, coded, request._replace(settings=request.settings._replace(on_iteration=tell)), diagnoses)
    return Trained(*found, _QUALITY[found.method])


def explained(bench: Bench, coded: EncodedData, recipe: Recipe) -> dict[str, Any]:
    """The operations are those of one exact pass."""
    if energy_fit := _energy_fit(bench, coded, recipe, quiet):
        (method, why, cost), cells = energy_fit.plan, len(energy_fit.surface.fixed)
    else:
        coded = driver.prepared(bench, coded)
        layout = Layout(bench.model, bench.learned, coded, bench.budget, recipe.request.wish)
        engine, hidden = bench.engine(layout, coded.rows), (recipe.request.method or "em", "some cells are hidden")
        method, why = ("counts", "nothing is hidden") if engine.is_complete else hidden
        cost, cells = engine.cost, len(layout.problem.cells)
    return {"method": method, "why": why, "operations": int(min(cost, 1e300)), "memory_bytes": BYTES_PER_CELL * cells}


def loglik(bench: Bench, coded: EncodedData, method: str | None, control: Resources, options: dict[str, Any]) -> Answer:
    found, other = _loglik(bench, coded, method, control, options), bench.perturbed()
    if other and (found.quality != "exact" or differ(found.value, scoring.loglik(other, coded))):
        remark = resting(f"the likelihood {'rests' if found.quality == 'exact' else 'may rest'}")
        return found._replace(quality="approximate", remark=remark)
    return found


def _loglik(
    bench: Bench, coded: EncodedData, method: str | None, control: Resources, options: dict[str, Any]
) -> Answer:
    from pgmlang.query.methods.reduced import Answer

    if method != "ais" and all(plate.kind.has_child for plate in all_plates(bench.model, bench.learned)):
        return Answer(scoring.loglik(bench, coded), "exact", "exact", {})
    from pgmlang.density import likelihood

    return likelihood.loglik(bench, coded, method, control, options)


class Fold(NamedTuple):
    """Weights of the held-out rows: of all, of those that show the target, of those predicted right, and of those
    that rest on placeholders."""

    loglik: float
    rows: float
    judged: float
    right: float
    resting: float
    remarks: list[str]
    method: str
    quality: str


class Validation(NamedTuple):
    """`bench` has no learned edges. If there is a `search`, each fold learns its own."""

    bench: Bench
    population: Population
    recipe: Recipe
    search: Search | None
    target: int | None

    def folds(self, parts: list[Ints]) -> Iterator[Fold]:
        executor = self.bench.executor
        return executor.map(_fold, parts, executor.shared(self._replace(bench=self.bench.portable())))


def _fold(held: Ints, validation: Validation) -> Fold:
    from pgmlang.structure.learning import Learner

    (bench, population, recipe, search, target), remarks, variational = validation, list[str](), list[bool]()
    bench, rest = bench._replace(remark=remarks.append), population.part(population.sizes - held)
    if search:
        _, added = Learner(bench, encode(bench.model, rest), quiet).learn(search)
        edges = Edges(np.array(sorted(added), np.int64).reshape(-1, 2), NOWHERE)
        bench = bench._replace(model=replace(bench.model, arcs=(*bench.model.arcs, edges)))
    fitted, coded = (
        train(bench, encode(bench.model, rest), recipe, quiet, False),
        encode(bench.model, population.part(held)),
    )
    bench = bench._replace(
        learned=fitted.learned, patience=bench.budget.operations, on_variational=lambda: variational.append(True)
    )
    total, weights = _loglik(bench, coded, None, _control(bench, recipe, quiet), {}).value, coded.rows.weights
    judged, right, is_resting = 0.0, 0.0, scoring.rests_on_placeholders(bench, coded)
    if target is not None:
        if coded.source[target] < 0:
            raise Error("the target has no column to be judged against", None, "name an observed variable")
        (label,) = targets_in(bench.model, coded, [target])
        truth, (answers, best) = coded.rows.codes[coded.column_of[target]], scoring.predictions(bench, coded, label)
        is_resting |= (truth >= 0) & scoring.answers_rest_on_placeholders(bench, coded, label, answers)
        judged, right = weights[truth >= 0].sum(), weights[(truth >= 0) & (best == truth)].sum()
    quality = "approximate" if variational else fitted.quality
    return Fold(total, weights.sum(), judged, right, weights[is_resting].sum(), remarks, fitted.method, quality)
