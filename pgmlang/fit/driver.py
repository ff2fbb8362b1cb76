"""`fit`: chooses the estimate and the method, runs the learner, and gives its findings names."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import log
from typing import Any, NamedTuple

import numpy as np

from pgmlang.density.scoring import Bench, log_normaliser, without_helpers_if_variational
from pgmlang.errors import Error, count, did_you_mean, listing
from pgmlang.fit import learner
from pgmlang.fit.em.run import EMOptions
from pgmlang.fit.formulas import Formulas
from pgmlang.fit.identify import identifiable
from pgmlang.fit.m_step import BAYES, COVARIANCE, MAP, MLE, MStep
from pgmlang.ir.arrays import Bools
from pgmlang.ir.learned import Learned, LearnedParam, LearnedTable
from pgmlang.lower.encoding import EncodedData
from pgmlang.lower.layout import Layout, Member, Wish
from pgmlang.lower.problem import FitError, Role, Table
from pgmlang.query.placeholders import row_name

_MOST_UNSEEN = 1000


class Request(NamedTuple):
    estimate: str | None
    method: str | None
    wish: Wish
    settings: EMOptions
    random: Callable[[], np.random.Generator]


class Fitted(NamedTuple):
    report: dict[str, Any]
    learned: Learned
    method: str


def prepared(bench: Bench, coded: EncodedData, merges: bool = True) -> EncodedData:
    _require_columns(bench, coded)
    coded = coded.counted(merges)
    if coded.rows.size == 0:
        raise Error("there are no rows to fit", None, "the data is empty, or its weights are all 0")
    return coded


@without_helpers_if_variational
def fit(bench: Bench, coded: EncodedData, request: Request, diagnoses: bool = True) -> Fitted:
    """For a model whose Z is the same whatever is learned."""
    coded = prepared(bench, coded)
    layout = Layout(bench.model, bench.learned, coded, bench.budget, request.wish)
    try:
        return _Fitter(bench, layout, request).run(diagnoses)
    except FitError as unfit:
        raise explained(unfit, layout) from None
    except learner.Impossible as impossible:
        hint = "a written table or function gives it probability zero; mend the row, or relearn with free = all"
        raise Error(f"the model makes {coded.place(impossible.row)} impossible", None, hint) from None


def _require_columns(bench: Bench, coded: EncodedData) -> None:
    if coded.absent:
        variable, column = coded.absent[0]
        block = bench.model.variables.block_of(variable)
        assert block is not None
        others = f" (nor for {count(len(coded.absent) - 1, 'other variable')})" if len(coded.absent) > 1 else ""
        near = did_you_mean(column, coded.data.names)
        hint = f"if it is never observed, declare it: latent {block.name}; or name its column with `columns`"
        error = Error(f"the data has no column {column}{others}", None, f"{near} Or, {hint}" if near else hint)
        raise error.note("the variable is declared here", block.span)


def explained(unfit: FitError, layout: Layout) -> Error:
    variables, coded = layout.model.variables, layout.coded
    if unfit.column is not None:
        (variable,) = np.flatnonzero(coded.is_real & (coded.column_of == unfit.column)).tolist()
        name = coded.column_name(variable) if coded.source[variable] >= 0 else variables.name(variable)
        return Error(f"{name} {unfit.message}", None, unfit.hint)
    for member, table in zip(layout.members, layout.problem.tables, strict=True):
        if table.offset == unfit.cell:
            error = Error(
                f"the table of {variables.name(int(member.plate.scopes[0, -1]))} {unfit.message}", None, unfit.hint
            )
            return error.note("it is here", member.plate.span)
    return Error(unfit.message, None, unfit.hint)


class _Fitter:
    def __init__(self, bench: Bench, layout: Layout, request: Request) -> None:
        self.bench, self.layout, self.request, self.problem = bench, layout, request, layout.problem
        self.variables = bench.model.variables
        self.free = [(m, t) for m, t in zip(layout.members, self.problem.tables, strict=True) if t.role is Role.FREE]
        self.formulas = Formulas(self.problem) if self.problem.formula is not None else None
        if self.formulas:
            self.formulas.require_normalised()
        self.engine = bench.engine(layout, layout.coded.rows)
        self.engine_for = partial(bench._replace(patience=0 if self.engine.is_variational else np.inf).engine, layout)

    def _estimate(self) -> str:
        formulas, priors = self.formulas, self.problem.priors
        on_params = [priors[param.name] for param in (formulas.params if formulas else ()) if param.name in priors]
        declared = [*filter(None, (self.layout.prior_of(member.plate) for member, _ in self.free)), *on_params]
        is_conjugate = (
            not formulas or not formulas.numerical or (formulas.is_linear_gaussian and self.engine.is_complete)
        )
        wanted = self.request.estimate or {"vb": BAYES}.get(self.request.method or "")
        default = MLE if not declared else BAYES if is_conjugate and self.request.method != "em" else MAP
        estimate = wanted or default
        if estimate == BAYES and not is_conjugate:
            assert formulas is not None
            message = f"{listing(param.name for param in formulas.numerical)} would have no posterior in closed form"
            raise Error(
                message, None, "use estimate = map; or free tables, and `unit` and `simplex` params as probabilities"
            )
        if (self.request.method == "vb") != (estimate == BAYES) and self.request.method in ("em", "vb"):
            raise Error(
                f"{self.request.method} cannot give the estimate {estimate}",
                None,
                "`em` gives mle and map, and `vb` gives bayes",
            )
        if estimate == MAP:
            low = [
                self.layout.prior_of(m.plate)
                for m, t in self.free
                if not t.columns and t.prior is not None and t.prior.min() < 1
            ]
            for prior in filter(None, [*low, *(p for p in on_params if p.name == "dirichlet" and p.numbers.min() < 1)]):
                error = Error(
                    "map needs every count of a prior to be 1 or more",
                    None,
                    "raise the counts, or use estimate = bayes",
                )
                raise error.note("this prior has one below 1", prior.span)
        return estimate

    def _is_multimodal(self) -> bool:
        """Whether a mostly hidden variable has children, and something to be learned has no values to start from."""
        layout, total = self.layout, self.layout.coded.rows.weights.sum()
        defined = {
            int(p.scopes[at, -1]) for p in self.bench.model.plates if p.is_function for at in range(len(p.scopes))
        }
        templates = filter(None, (layout.row_model.first, layout.row_model.later))
        parents = {
            v
            for t in templates
            for scope in (*(f.scope[:-1] for f in t.families), *(b.parents for b in t.bells))
            for v in scope
        }
        named = [int(layout.steps.now[v]) for v in parents if v < len(layout.holes) and self.variables.block_of(v)]
        has_latent = any(layout.holes[v] > total / 2 and v not in defined for v in named)
        is_resumed = self.request.wish.resume and all(param.start is not None for param in self.problem.params)
        return has_latent and (
            not all(table.has_start for _, table in self.free) or bool(self.formulas and not is_resumed)
        )

    def run(self, diagnoses: bool) -> Fitted:
        layout, request, rows = self.layout, self.request, self.layout.coded.rows
        estimate = self._estimate()
        if request.method == "counts" and not self.engine.is_complete:
            raise Error(
                "counting needs every variable in every row", None, "leave out `using counts`, and EM fills in the rest"
            )
        updater = MStep(self.problem, learner.spread_of(self.problem, self.engine), estimate, self.formulas)
        settings = request.settings._replace(executor=self.bench.executor, journal=self.bench.journal)
        if self.engine.is_variational:  # each pass is dear, and is itself only roughly converged
            if settings.decompose:
                raise Error("a mean-field E-step has no exact gap to show", None, "leave out `decompose`")
            settings = settings._replace(restarts=settings.restarts or 1 + 3 * self._is_multimodal())
            settings = settings._replace(tolerance=settings.tolerance and max(settings.tolerance, 1e-4))
        found = learner.fit(updater, self.engine, self.engine_for, settings, self._is_multimodal(), request.random)
        normaliser = log_normaliser(self.bench, layout, found.estimate.cells)

        total, loglik, dimension = float(rows.weights.sum()), found.loglik - normaliser, updater.dimension
        report: dict[str, Any] = {"estimate": estimate, "loglik": loglik}
        report |= {"log_marginal": found.objective - normaliser} if estimate == BAYES else {}
        report |= {
            "parameters": dimension,
            "bic": -2 * loglik + dimension * log(total),
            "aic": -2 * loglik + 2 * dimension,
        }
        report |= {"rows": whole(total), "missing_cells": whole(layout.holes[layout.coded.source >= 0].sum())}
        report |= {"unseen": self._unseen(found)} | self._progress(found, normaliser)
        report |= {"collapsed": True} if found.estimate.has_collapsed else {}
        report |= {"e_step": "mean_field"} if self.engine.is_variational else {}
        if diagnoses:
            self._diagnose(report, updater, found)
        method = "counts" if found.search is None else "vb" if estimate == BAYES else "em"
        return Fitted(report, self._learned(found, estimate), method)

    def _progress(self, found: learner.Fit, normaliser: float) -> dict[str, Any]:
        if found.search is None:
            return {
                "iterations": 1,
                "converged": True,
                "stopped": "nothing is hidden",
                "trace": [found.objective - normaliser],
            }
        climb, started, finished, agreed = found.search
        stopped = "the gain left is within tolerance" if climb.has_converged else "it reached the limit of iterations"
        report = {"iterations": len(climb.trace), "converged": climb.has_converged, "stopped": stopped}
        report |= {"starts": {"tried": started, "finished": finished, "agreed": agreed}}
        report |= {"trace": [objective - normaliser for objective in climb.trace]}
        return report | ({"decomposition": climb.parts} if self.request.settings.decompose else {})

    def _diagnose(self, report: dict[str, Any], updater: MStep, found: learner.Fit) -> None:
        remark, dimension = self.bench.remark, report["parameters"]
        if self.engine.is_variational and self.bench.patience:
            remark("the exact E-step is too wide, so mean field stands in for it, and loglik is a lower bound")
        if dimension == 0:
            remark("nothing in the model is free; free = all relearns written tables, but not factors")
        if found.estimate.is_floored:
            cause = "explains too few distinct values" if "collapsed" in report else "is narrower still; fit the logs"
            remark(f"a variance is at its floor, 1e-6 of its column's: some setting {cause}")
        if updater.scorer and updater.scorer.is_saturated(found.estimate.cells):
            remark("a probability is all but 0, so some params may have no finite best value; a prior gives them one")
        if not report["converged"] and self.request.settings.tolerance > 0:
            remark("this has not converged; go on with resume = true")
        if dimension and (self.formulas or self._is_multimodal()):
            rank = report["identifiable"] = identifiable(updater, self.engine, self.engine_for, found.estimate)
            if rank is not None and rank < dimension:
                remark(f"data can identify only {rank:,} of the {dimension:,} parameters: other values fit as well")

    def _is_unseen(self, found: learner.Fit, table: Table) -> Bools:
        """For each of its parent settings."""
        if table.columns:
            at = [gaussian.offset for gaussian in self.problem.gaussians].index(table.offset)
            return found.statistics.moments[at].weight < 1e-280
        return np.array(table.of(found.statistics.counts).sum(axis=1) < 1e-280)

    def _unseen(self, found: learner.Fit) -> list[str]:
        names: list[str] = []
        total = 0
        for member, table in self.free:
            total += len(empty := np.flatnonzero(self._is_unseen(found, table)))
            for row in empty[: _MOST_UNSEEN - len(names)].tolist():
                names.append(row_name(self.variables, member.plate.scopes[0].tolist(), row))
        return names + [f"and {total - len(names):,} more"] * (total > len(names))

    def _learned(self, found: learner.Fit, target: str) -> Learned:
        estimate, tables = found.estimate, dict(self.bench.learned.tables)

        def learned_table(member: Member, table: Table) -> LearnedTable:
            plate, posterior = member.plate, estimate.posteriors.get(table.offset)
            posterior = None if posterior is None else posterior.reshape(*plate.shape[:-1], -1)
            values = estimate.cells[table.cells].reshape(plate.shape)
            has_prior = target == BAYES or (target == MAP and table.prior is not None)
            is_unseen = self._is_unseen(found, table).reshape(plate.shape[:-1])
            placeholders = is_unseen if is_unseen.any() and not has_prior and table.width > 1 else None
            return LearnedTable(
                tuple(plate.scopes[0].tolist()), values, posterior, member.written and member.written.span, placeholders
            )

        tables |= {int(member.plate.scopes[0, -1]): learned_table(member, table) for member, table in self.free}
        params = {
            param.name: LearnedParam(
                estimate.theta[param.cells].reshape(param.shape), estimate.posteriors.get(param.name), param.span
            )
            for param in (self.formulas.params if self.formulas else ())
        }
        covariance = estimate.posteriors.get(COVARIANCE)
        jointly = (
            tuple(param.name for param in self.formulas.numerical) if self.formulas and covariance is not None else ()
        )
        return Learned(tables, params, jointly, covariance)


def whole(number: float) -> float:
    return int(number) if number % 1 == 0 and number < 2**53 else float(number)
