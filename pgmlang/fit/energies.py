"""`fit` where Z depends on what is learned: by the exact likelihood if that fits the budget, and else by PCD."""

from __future__ import annotations

from contextlib import suppress
from functools import cached_property
from itertools import combinations
from math import log, prod
from typing import Any, NamedTuple

import numpy as np

from pgmlang.density.boltzmann import LayeredTarget, unit_codes
from pgmlang.density.choice import BYTES_A_UNIT, MOST_TABULAR_MEMBERS, Lowered, as_machine, as_tables, member_count
from pgmlang.density.likelihood import MOST_EXACT_COST, annealed_loglik
from pgmlang.density.marginalizer import Schedule
from pgmlang.density.scoring import Bench
from pgmlang.density.streaming import gathered
from pgmlang.density.tables import TabularTarget
from pgmlang.engines.approximate.driver import Resources, Unreliable
from pgmlang.errors import Error
from pgmlang.fit import centred, contrastive
from pgmlang.fit.contrastive import Trained
from pgmlang.fit.driver import Fitted, Request, explained, prepared, whole
from pgmlang.fit.formulas import neutral, require_smooth
from pgmlang.fit.learner import spread_of
from pgmlang.fit.m_step import BAYES, MAP, MLE, MStep
from pgmlang.fit.training import ENERGY_METHODS
from pgmlang.ir.arrays import Floats
from pgmlang.ir.learned import Learned, LearnedParam, LearnedTable
from pgmlang.ir.model import Kind
from pgmlang.lower.encoding import EncodedData
from pgmlang.lower.problem import FitError, Role, Statistics

_STEP_COST, _INSISTED_STEP_COST = 4e8, 3e10  # of one exact gradient, in about nanoseconds
_ALL_STEPS_COST = 4e10
_REFINING_STEPS = 150  # after PCD; more would overfit hidden units
_GAUSSIAN_ROUNDS = 200
_LARGE = 300  # units


class Plan(NamedTuple):
    method: str
    why: str
    cost: float


class EnergyFit:
    """`options` are the method's own. `validation` is data to measure the quality on."""

    def __init__(
        self,
        bench: Bench,
        coded: EncodedData,
        request: Request,
        control: Resources,
        options: dict[str, Any],
        validation: EncodedData | None,
    ) -> None:
        self.bench, self.request, self.control, self.options, self.validation = (
            bench,
            request,
            control,
            options,
            validation,
        )
        if request.method not in (None, *ENERGY_METHODS) or request.estimate == BAYES:
            what = request.method or "estimate = bayes"
            raise Error(
                f"{what} cannot learn a factor, or a table that leads into one: that changes Z",
                None,
                "leave it out; or use lbfgs, pcd, cd or pseudolikelihood",
            )
        self.coded = gathered(prepared(bench, coded), BYTES_A_UNIT, bench.budget.memory_bytes)
        self.lowered = self._lower()
        self.target, self.surface = self.lowered.target, self.lowered.surface
        if self.coded.parts and isinstance(self.target, TabularTarget) and self.plan.method != "lbfgs":
            message = (
                f"{self.plan.method} needs all the rows in memory, unless the model is of two-state units in pairs"
            )
            raise Error(message, None, "raise --memory, or use lbfgs")
        if self.coded.parts and self.plan.method in ("cd", "pcd"):
            bench.remark("the rows are shuffled a window at a time, so more --memory would give another random run")

    def _lower(self) -> Lowered:
        """A sparse machine may be exact by contraction, where its layers are too large to list."""
        machine = as_machine(self.bench, self.coded, self.request.wish)
        is_exact = machine and machine.target.model_cost <= _STEP_COST and machine.target.data_cost <= _STEP_COST
        if machine and (is_exact or member_count(self.bench.model) > MOST_TABULAR_MEMBERS):
            return machine
        tables = as_tables(self.bench, self.coded, self.request.wish)
        cost = tables.target.model_cost + tables.target.data_cost
        is_better = self.request.method in (None, "lbfgs") and cost <= (
            _INSISTED_STEP_COST if self.request.method else _STEP_COST
        )
        return (
            machine
            if machine and not (is_better and cost < machine.target.model_cost + machine.target.data_cost)
            else tables
        )

    @cached_property
    def plan(self) -> Plan:
        target, method = self.target, self.request.method
        cost = target.model_cost + (target.data_cost if target.model_cost < 1e13 else 0)
        is_timed = self.bench.model.variables.has_time
        if method is None and (cost <= _STEP_COST or is_timed):
            first = f", after pcd by {target.sweep}" if self._warms_up else ""
            return Plan("lbfgs", f"the exact likelihood fits the budget{first}", cost)
        why = "it was asked for" if method else "the exact likelihood is past the budget"
        return Plan(
            method or "pcd", why + (f"; it samples by {target.sweep}" if method in (None, "cd", "pcd") else ""), cost
        )

    @property
    def _warms_up(self) -> bool:
        return self.target.has_hidden and isinstance(self.target, LayeredTarget) and not self.request.wish.resume

    def run(self, diagnoses: bool) -> Fitted:
        surface, estimate = self.surface, self.request.estimate
        has_priors = bool(surface.priors) or any(own.prior is not None for own in surface.free)
        if estimate == MLE:
            surface.priors, surface.free = [], [own._replace(prior=None) for own in surface.free]
        counts = [p.numbers for _, p in surface.priors if p.name != "normal"] + [f.prior for f in surface.free]
        if any(own is not None and own.min() < 1 for own in counts):
            raise Error("map needs every count of a prior to be 1 or more", None, "raise the counts")
        try:
            require_smooth(surface.formula[0] if surface.formula else None, self.lowered.params, surface.is_used)
            found = (
                self._with_gaussians()
                if self.lowered.layout and self.lowered.layout.problem.gaussians
                else self._best()
            )
        except FitError as unfit:
            raise (
                explained(unfit, self.lowered.layout) if self.lowered.layout else Error(unfit.message, None, unfit.hint)
            ) from None
        except Unreliable as fault:
            raise Error(f"{self.plan.method} cannot start: {fault.reason}", None, fault.hint) from None
        if not np.isfinite(found.point).all():
            raise Error("the fit has diverged", None, "lower the `rate`")
        report = self._report(found, estimate or (MAP if has_priors else MLE), diagnoses)
        return Fitted(report, self._learned(found.point), self.plan.method)

    def _start(self) -> Floats:
        """Noise breaks any symmetry. A real param with no start is tried at 0, and then as a weight."""
        surface, random, params = self.surface, self.control.random, self.lowered.params
        is_given = np.zeros(surface.size, bool)
        for param in params:
            is_given[param.cells] = param.start is not None
        is_given[surface.theta_size :] = self.request.wish.resume
        noise = random.normal(size=surface.size) * np.append(
            0.02 * surface.is_used, np.ones(surface.size - surface.theta_size)
        )
        noise[: surface.theta_size] *= 10 if surface.is_curved else 1
        noise *= (
            (self.target.has_hidden or surface.is_curved) * (not self.request.wish.resume) * np.where(is_given, 0.01, 1)
        )
        tried: list[tuple[int, float, Floats]] = []
        for guess in (0, 0.5, 0.05):
            starts = (neutral(p) + guess * (p.kind == "real") if p.start is None else p.start for p in params)
            point = surface.point(np.concatenate([np.zeros(0), *starts], axis=None)) + noise
            logs = surface.logs(point)[0]
            tried += [(int((logs == -np.inf).sum()), guess, point)] if (logs < np.inf).all() else []
            if tried and tried[-1][0] == 0:
                break
        if not tried:
            raise Error("a factor or a table is not valid at the start", None, "give its params kinds, or start values")
        point = min(tried, key=lambda trial: trial[:2])[2]
        if self._untied and isinstance(self.target, LayeredTarget):
            return centred.first_point(self._untied, self.target, point, is_given, random)
        return point

    @cached_property
    def _untied(self) -> centred.Untied | None:
        return centred.untied(self.surface, self.target.layers) if isinstance(self.target, LayeredTarget) else None

    def _best(self) -> Trained:
        is_cheap = (
            self.plan.method in ("lbfgs", "pseudolikelihood")
            and self.plan.cost < _STEP_COST / 40
            and not self._warms_up
        )
        count = (
            4 if is_cheap and (self.target.has_hidden or self.surface.is_curved) and not self.request.wish.resume else 1
        )
        return max((self._train(self._start()) for _ in range(count)), key=lambda found: found.objective)

    def _train(self, point: Floats) -> Trained:
        target, surface, control, options, (method, _, cost) = (
            self.target,
            self.surface,
            self.control,
            self.options,
            self.plan,
        )
        if isinstance(target, TabularTarget):
            self._require_possible(target, surface.logs(point)[0])
        judge = target if self.validation is None else self._judge(self.validation)
        if method in ("cd", "pcd"):
            # With one sweep a step, the chains of a large machine leave deep false modes unvisited, and so unmended.
            is_large = method == "pcd" and isinstance(target, LayeredTarget) and len(target.layers.order) > _LARGE
            schedule = Schedule(method == "pcd", **{"k": 4 if is_large else 1, **options})
            return contrastive.stochastic(target, judge, surface, self._untied, point, schedule, control)
        objective, name = contrastive.likelihood(target), "loglik"
        if method == "pseudolikelihood":
            (objective, cost), name = target.pseudolikelihood(), method
        if cost > _INSISTED_STEP_COST:
            raise Error(
                f"the exact {'likelihood' if method == 'lbfgs' else method} is past the budget", None, "use pcd"
            )
        if self._warms_up and method == "lbfgs":
            point = contrastive.stochastic(target, judge, surface, self._untied, point, Schedule(), control, 0.5).point
        most = _REFINING_STEPS if self._warms_up else int(np.clip(_ALL_STEPS_COST / (cost + 1e6), 150, 5000))
        iterations, tolerance = options.get("iterations", most), options.get("tolerance", 1e-8)
        watched = None if self.validation is None else judge
        return contrastive.lbfgs(objective, name, surface, target.total, watched, point, control, iterations, tolerance)

    def _judge(self, coded: EncodedData) -> LayeredTarget | TabularTarget:
        coded = coded.counted()
        if isinstance(self.target, TabularTarget):
            return as_tables(self.bench, coded, self.request.wish).target
        columns = coded.column_of[self.bench.model.variables.declared[self.target.layers.order]]
        return LayeredTarget(self.target.layers, unit_codes(coded.rows, columns), coded.rows.weights)

    def _require_possible(self, target: TabularTarget, logs: Floats) -> None:
        assert self.lowered.layout is not None
        for row in target.run(target.engine, logs).impossible[:1]:
            hint = "a written table or factor gives it weight zero; mend the row, or that"
            raise Error(f"the model makes {self.coded.place(row)} impossible", None, hint)
        for member, table in zip(self.lowered.layout.members, target.problem.tables, strict=True):
            is_written = table.role is Role.FORMULA and member.plate.kind is Kind.TABLE
            if is_written and np.abs(np.exp(table.of(logs)).sum(axis=1) - 1).max() > 1e-3:
                raise FitError(
                    "sums to 1 only for some values of its params", "use a `simplex`, or a softmax", cell=table.offset
                )

    def _with_gaussians(self) -> Trained:
        """They leave Z alone, so their own M-step takes turns with the rest."""
        target, problem = self.target, self.target.problem  # type: ignore[union-attr]
        assert isinstance(target, TabularTarget)
        for table in [table for table in problem.gaussians if table.role is Role.FORMULA][:1]:
            reason = "is a Gaussian with params, which cannot be fitted together with factors or energies"
            raise FitError(reason, "leave it free, or write its numbers", cell=table.offset)
        updater = MStep(problem, spread_of(problem, target.engine), self.request.estimate or MAP, None)
        estimate, point, before = updater.neutral(), self._start(), -np.inf
        for table in problem.gaussians if target.has_hidden else ():
            if table.role is Role.FREE and not table.has_start:
                sd = updater.spread.of(table.columns).sd
                table.of(estimate.cells)[:, : len(sd)] += sd * self.control.random.normal(size=(table.rows, len(sd)))
        for _ in range(_GAUSSIAN_ROUNDS if self.plan.method == "lbfgs" else 2):
            target.cells = estimate.cells
            tally = target.run(target.engine, self.surface.logs(point)[0])
            estimate = updater.update(Statistics.of(tally, problem.numbers(target.cells)), estimate)
            target.cells = estimate.cells
            found = self._train(point)
            if found.objective - before < 1e-8 * target.total:
                break
            point, before = found.point, found.objective
        return found

    def _report(self, found: Trained, estimate: str, diagnoses: bool) -> dict[str, Any]:
        target, logs, dimension = self.target, self.surface.logs(found.point)[0], self._dimension()
        if isinstance(target, TabularTarget):
            self._require_possible(target, logs)
        report: dict[str, Any] = {"estimate": estimate, "loglik": None}
        if self.plan.cost <= MOST_EXACT_COST / 10:
            report["loglik"] = contrastive.likelihood(target)(logs)[0]
        elif target.data_cost <= MOST_EXACT_COST and not self.bench.model.variables.has_time:
            with suppress(Unreliable, FitError):
                report["loglik"], report["loglik_error"], _ = annealed_loglik(
                    target, logs, self.control._replace(patience=0.2)
                )
        loglik, holes = report["loglik"], self.coded.holes()[self.coded.source >= 0].sum()
        report |= {"parameters": dimension, "bic": loglik and -2 * loglik + dimension * log(target.total)}
        report |= {
            "aic": loglik and -2 * loglik + 2 * dimension,
            "rows": whole(target.total),
            "missing_cells": whole(holes),
        }
        stopped = {
            True: "the gradient is level",
            False: "it reached the limit of iterations, or no step could gain",
            None: "it ran all its epochs",
        }
        report |= {"unseen": [], "iterations": found.iterations, "converged": bool(found.converged)}
        report |= {"stopped": stopped[found.converged], "measure": found.measure, "trace": found.trace}
        report["measure"] += ", on the validation data" * (self.validation is not None)
        tabled = [prior for key, prior in self.bench.model.priors.items() if not isinstance(key, str)]
        if (
            diagnoses
            and tabled
            and not any(member.plate.kind.has_child for member in self.lowered.free)
            and not self.bench.model.variables.dims.any()
        ):
            self.bench.remark(
                "a prior on tables has no effect here; to hold a factor back, give it params with a normal prior"
            )
        if diagnoses and loglik is None:
            self.bench.remark("loglik is null, as it could not be estimated quickly; loglik(data) tries for longer")
        if diagnoses and found.converged is False and not self._warms_up:
            self.bench.remark("this has not converged; go on with resume = true, or give the params a prior")
        return report

    def _dimension(self) -> int:
        """Free factors span one function for each state but the first of each variable in each part of a scope."""
        surface, cards, parts = self.surface, self.bench.model.variables.cards, set[tuple[int, ...]]()
        simplices = (surface.is_used[p.cells].reshape(-1, p.shape[-1]) for p in surface.params if p.kind == "simplex")
        total = int(surface.is_used.sum() - sum(rows.all(axis=1).sum() for rows in simplices))
        for member, own in zip(self.lowered.free, surface.free, strict=True):
            scope = sorted(member.plate.scopes[0].tolist())
            total += len(own.start) - len(own.start) // own.width if own.width else 0
            parts.update(
                part for size in range(0 if own.width else len(scope)) for part in combinations(scope, size + 1)
            )
        gaussians = self.lowered.layout.problem.gaussians if self.lowered.layout else []
        total += sum(t.rows * len(t.columns) * (len(t.columns) + 3) // 2 for t in gaussians if t.role is Role.FREE)
        return total + sum(prod((cards[list(part)] - 1).tolist()) for part in parts)

    def _learned(self, point: Floats) -> Learned:
        surface, layout, tables = self.surface, self.lowered.layout, dict(self.bench.learned.tables)
        factors: dict[tuple[int, ...], Floats] = {}
        found = [
            (member, point[at].reshape(member.plate.shape))
            for member, at in zip(self.lowered.free, surface.free_places, strict=True)
        ]
        for (plate, *_, written), logs in found:
            scope = tuple(plate.scopes[0].tolist())
            if plate.kind.has_child:
                chances = np.exp(logs - np.logaddexp.reduce(logs, axis=-1, keepdims=True))
                tables[scope[-1]] = LearnedTable(scope, chances, None, written and written.span)
            else:
                factors[scope] = factors.get(scope, 0) + logs
        for member, table in zip(layout.members, layout.problem.tables, strict=True) if layout else ():
            if table.columns and table.role is Role.FREE and isinstance(self.target, TabularTarget):
                scope, cells = (
                    tuple(member.plate.scopes[0].tolist()),
                    self.target.cells[table.cells].reshape(member.plate.shape),
                )
                tables[scope[-1]] = LearnedTable(scope, cells, None, member.written and member.written.span)
        theta = surface.theta(point)
        params = {p.name: LearnedParam(theta[p.cells].reshape(p.shape), None, p.span) for p in surface.params}
        return Learned(tables, params, factors={scope: np.exp(logs - logs.max()) for scope, logs in factors.items()})
