"""The calls that learn from data: `fit`, and `select` and `crossval`, which fit many times."""

from __future__ import annotations

from collections.abc import Collection
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from pgmlang.compiler import fitting, using, values
from pgmlang.compiler.coding import Coded, code
from pgmlang.compiler.layout import BYTES_PER_CELL, Layout, Wish, has_params
from pgmlang.compiler.using import Bench
from pgmlang.compiler.values import Value
from pgmlang.compiler.variables import tabled
from pgmlang.data.resampling import Population
from pgmlang.errors import Error, did_you_mean
from pgmlang.interpreter.bayesian import current_tables
from pgmlang.interpreter.call import Call, Options
from pgmlang.interpreter.declared import Declared
from pgmlang.interpreter.methods import options_of
from pgmlang.interpreter.predicting import bench_of, targets_of, total_loglik
from pgmlang.interpreter.registry import built_in
from pgmlang.interpreter.structure import SEARCH_OPTIONS, SEARCHES, search_of, with_edges_from
from pgmlang.ir.data import Data
from pgmlang.ir.learned import Learned
from pgmlang.learn.climb import Settings
from pgmlang.syntax import tree

if TYPE_CHECKING:
    from pgmlang.compiler.energy.fitting import EnergyFit

_ITERATIVE = ("restarts", "iterations", "tolerance", "accelerate", "e_step", "seed")
_CONTRASTIVE = ("k", "epochs", "batch", "rate", "seed")
_FOR_ENERGIES: dict[str, tuple[str, ...]] = dict.fromkeys(
    ("lbfgs", "pseudolikelihood"), ("iterations", "tolerance", "seed")
)
_FOR_ENERGIES |= dict.fromkeys(("cd", "pcd"), _CONTRASTIVE)
_METHODS = {"counts": (), **_FOR_ENERGIES, "vb": _ITERATIVE, "em": (*_ITERATIVE, "decompose")}
_OPTIONS = ("estimate", "free", "resume", "validation", "seed")
_PASSES = 10  # that must fit in one query's budget, for the E-step to be exact
_QUALITY = {"counts": "exact", "em": "approximate", "vb": "lower_bound"}


def _settings(call: Call) -> Settings:
    """A tolerance of 0 asks for exactly so many textbook steps."""
    given, settings, passes = call.method[1], Settings(), count(1)
    tolerance = call.number(given["tolerance"], "a tolerance", 0) if "tolerance" in given else settings.tolerance
    decompose = call.flag(given.get("decompose"), False)
    return Settings(
        call.count(given["restarts"], "the number of starts", 1) if "restarts" in given else None,
        call.count(given["iterations"], "the number of iterations", 1)
        if "iterations" in given
        else settings.iterations,
        tolerance,
        call.flag(given.get("accelerate"), tolerance > 0) and not decompose,
        decompose,
        lambda steps, objective: call.runtime.progress(
            f"fitting: pass {next(passes):,}, iteration {steps:,} of its start, {objective:.4f}"
        ),
    )


def _request(call: Call, options: Options, declared: Declared, also_freed: Collection[int] = ()) -> fitting.Request:
    freed: set[int] = set()
    if (node := options.get("free")) is not None:
        if isinstance(node, tree.All):
            plates = [p for p in declared.model.plates if p.kind.has_child and not p.is_function and not has_params(p)]
            freed = {child for plate in plates for child in plate.scopes[:, -1].tolist()}
        else:
            freed = set(tabled(call.evaluator.replacing(draft=declared.draft), [node])[0].tolist())
    wish = Wish(freed.union(also_freed), call.flag(options.get("resume"), False))
    estimate = call.word(options.get("estimate"), ("mle", "map", "bayes"))
    # Every fit of one call, and of one seed, starts alike, whatever has been drawn before.
    call.seed = options.get("seed")
    entropy = call.fixed_seed()
    options_of(call) if call.method[0] in _FOR_ENERGIES else None
    return fitting.Request(
        estimate, call.method[0], wish, _settings(call), lambda: np.random.default_rng([entropy, 0, 1])
    )


def _fit(
    call: Call, declared: Declared, data: Data, options: Options, diagnoses: bool = True, freed: Collection[int] = ()
) -> tuple[dict[str, Any], Declared]:
    e_step = call.word(call.method[1].get("e_step"), ("exact", "mean_field"))
    patience = {"exact": np.inf, "mean_field": 0, None: call.budget.operations / _PASSES}[e_step]
    bench = bench_of(call, declared, patience)._replace(on_variational=lambda: None)
    request, coded = _request(call, options, declared, freed), code(declared.model, data)
    if energy_fit := _energy_fit(call, bench, coded, request, options):
        report, learned, method = energy_fit.run(diagnoses)
        is_exact = (
            method == "lbfgs"
            and report["converged"]
            and not energy_fit.target.has_hidden
            and not report["missing_cells"]
        )
        call.runtime.why = None if call.method[0] or method == "lbfgs" else energy_fit.plan.why
    else:
        (report, learned, method), is_exact = fitting.fit(bench, coded, request, diagnoses), False
    call.runtime.rate("exact" if is_exact else _QUALITY.get(method, "approximate"), method)
    return report, declared.with_learned(learned)


def _energy_fit(call: Call, bench: Bench, coded: Coded, request: fitting.Request, options: Options) -> EnergyFit | None:
    from pgmlang.compiler.energy.fitting import EnergyFit
    from pgmlang.compiler.energy.lowering import changes_z

    node = options.get("validation")
    if request.method not in _FOR_ENERGIES and not changes_z(bench.model, bench.learned, request.wish):
        if node:
            raise Error(
                "`validation` is for the training of energies and factors", node.span, "use loglik, or crossval"
            )
        return None
    validation, own = (
        node and code(bench.model, call.data(node)),
        options_of(call) if request.method in _FOR_ENERGIES else {},
    )
    if validation and not validation.rows.weights.any():
        raise Error("the validation data has no rows", node and node.span, "check the share of a split")
    return EnergyFit(bench, coded, request, call.control(is_own=True), own, validation)


def explained_fit(call: Call) -> dict[str, Any]:
    """The operations are those of one exact pass."""
    (node,), options = call.arguments(1, 1, _OPTIONS)
    declared, data = call.runtime.state.declared, call.data(node)
    bench, coded, request = bench_of(call, declared), code(declared.model, data), _request(call, options, declared)
    if energy_fit := _energy_fit(call, bench, coded, request, options):
        (method, why, cost), cells = energy_fit.plan, len(energy_fit.surface.fixed)
    else:
        coded = fitting.prepared(bench, coded)
        engine = bench.engine(
            layout := Layout(bench.model, bench.learned, coded, bench.budget, request.wish), coded.rows
        )
        method, why = (
            ("counts", "nothing is hidden") if engine.is_complete else (request.method or "em", "some cells are hidden")
        )
        cost, cells = engine.cost, len(layout.problem.cells)
    return {"method": method, "why": why, "operations": int(min(cost, 1e300)), "memory_bytes": BYTES_PER_CELL * cells}


def _begin(call: Call, node: tree.Expr, options: Options) -> Data:
    """A check cannot know what has values after this."""
    runtime = call.runtime
    runtime.state = runtime.state._replace(is_vague=runtime.is_check)
    data = call.evaluator.value(node)
    _request(call, options, runtime.state.declared)
    return call.data(node, data)


@built_in("fit(data)", is_query=False, methods=_METHODS)
def fit(call: Call) -> Value:
    (node,), options = call.arguments(1, 1, _OPTIONS)
    data = _begin(call, node, options)
    report, declared = _fit(call, call.runtime.state.declared, data, options)
    call.runtime.state = call.runtime.state._replace(declared=declared)
    return report


@built_in("select(data, K = 1..6)", is_query=False, methods=_METHODS)
def select(call: Call) -> Value:
    runtime = call.runtime
    runtime.state = runtime.state._replace(is_unknowable=runtime.is_check)
    draft = runtime.state.declared.draft
    named = [a.left for a in call.node.arguments if isinstance(a, tree.Equation) and isinstance(a.left, tree.Name)]
    consts = [name for name in named if name.text not in ("by", *_OPTIONS)]
    if len(consts) != 1:
        raise Error("select varies one const", call.node.span, f"it is written {call.built_in.usage}")
    name = consts[0].text
    if name not in draft.const_names() and not draft.is_open and name not in draft.doubtful:
        hint = did_you_mean(name, draft.const_names(), f"declare it, and use it in the model: const {name} = 2")
        raise Error(f"there is no const {name}", consts[0].span, hint)
    (node,), options = call.arguments(1, 1, ("by", name, *_OPTIONS))
    by = call.word(options.get("by"), ("bic", "aic", "log_marginal")) or "bic"
    candidates = call.evaluator.constant(options[name], f"the values of {name}")
    if not candidates.shape or not candidates.shape[0]:
        raise Error(f"expected some values for {name}", options[name].span, "write a range or a list, such as 1..6")
    options |= {"estimate": tree.Name(node.span, "bayes")} if by == "log_marginal" and "estimate" not in options else {}
    data, table, best = _begin(call, node, options), [], None
    for places in candidates.places()[0]:
        value = candidates.pick(places[None])
        report, declared = _fit(call, runtime.state.declared.with_const(name, value), data, options, diagnoses=False)
        if by not in report:
            raise Error("log_marginal needs estimate = bayes", call.node.span, "leave out `estimate`")
        if report[by] is None:
            raise Error(
                f"with {name} = {values.to_python(value)}, the likelihood is out of reach",
                None,
                "compare with crossval",
            )
        fields = ("loglik", "log_marginal", "parameters", "bic", "aic", "converged")
        table.append({name: values.to_python(value)} | {field: report[field] for field in fields if field in report})
        table[-1]["collapsed"] = "collapsed" in report
        loss = table[-1]["collapsed"], -report[by] if by == "log_marginal" else report[by]
        best = best if best and best[0] <= loss else (loss, table[-1][name], declared)
    assert best is not None
    runtime.adopt(best[2], call.node.span)
    if any(row["collapsed"] for row in table):
        call.remark("a fit whose Gaussian has collapsed onto a few values scores too well, and wins only if all have")
    else:
        table = [{field: row[field] for field in row if field != "collapsed"} for row in table]
    return {"best": best[1], "table": table}


@built_in("crossval(data, folds = 10, target = A)", is_query=False, methods=_METHODS | SEARCHES)
def crossval(call: Call) -> Value:
    (node,), options = call.arguments(1, 1, ("folds", "target", "estimate", "free", *SEARCH_OPTIONS))
    folds = call.count(options["folds"], "the number of folds", 2) if "folds" in options else 10
    declared, random = call.runtime.state.declared, call.random(options)
    target = targets_of(call, [options["target"]]) if "target" in options else []
    if len(target) > 1 or any(variable in declared.draft.reals for variable in target):
        raise Error("the target must be one discrete variable", options["target"].span, "name one")
    _request(call, options, declared)
    # What an earlier fit put in written tables may have seen the held-out rows, so each fold learns those afresh.
    refitted = {child for child, table in current_tables(declared).items() if table.replaces}
    declared, search = declared.with_learned(Learned()), None
    if call.method[0] in SEARCHES or options.keys() & {"by", "max_parents"}:
        search = search_of(call, options)
        call.method = (None, {})  # the fits inside choose their own
    elif declared.edges:  # so may the edges that were learned
        search = declared.edges.search or search_of(call, options)._replace(options={})
        if not declared.edges.search:
            call.remark(
                "each fold learns its edges by the default search; give `by` or `max_parents` if they were used"
            )
    population = Population(call.data(node), declared.draft.has_time)
    if population.total < folds:
        units = "series" if declared.draft.has_time or population.data.by else "rows"
        raise Error(
            f"{folds} folds need as many {units}, and there are {population.total}",
            node.span,
            "use fewer folds; a series is never cut",
        )

    said: dict[str, None] = {}
    total = rows = right = judged = 0.0
    for held in population.deal([(population.total + fold) // folds for fold in range(folds)], random):
        rest = population.part(population.sizes - held)
        fold = with_edges_from(call, declared, rest, search)[1] if search else declared
        _, fitted = _fit(call, fold, rest, options, False, refitted)
        bench, coded = (
            bench_of(call, fitted, call.budget.operations)._replace(remark=said.setdefault),
            code(declared.model, population.part(held)),
        )
        total, rows = total + total_loglik(call, bench, coded).value, rows + coded.rows.weights.sum()
        for variable in target:
            if coded.source[variable] < 0:
                raise Error(
                    "the target has no column to be judged against", options["target"].span, "name an observed variable"
                )
            truth, best = coded.rows.codes[coded.column_of[variable]], using.predictions(bench, coded, variable)[1]
            judged, right = (
                judged + coded.rows.weights[truth >= 0].sum(),
                right + coded.rows.weights[(truth >= 0) & (best == truth)].sum(),
            )
    for text in list(said)[:1]:
        call.remark(text)
    call.runtime.rate("estimate")
    return {"per_row": float(total / rows), "accuracy": float(right / judged) if judged else None}
