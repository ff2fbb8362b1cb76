"""The calls that learn from data: `fit`, and `select` and `crossval`, which fit many times."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import numpy as np

from pgmlang.calls.predicting import bench_of, targets_of
from pgmlang.calls.structure import SEARCH_OPTIONS, SEARCHES, search_of
from pgmlang.data.resampling import Population
from pgmlang.density.streaming import code_in_parts
from pgmlang.elaborate import values
from pgmlang.elaborate.values import Value
from pgmlang.elaborate.variables import tabled
from pgmlang.errors import Error, did_you_mean
from pgmlang.execution.checkpoint import Journal
from pgmlang.fit import training
from pgmlang.fit.driver import Request
from pgmlang.fit.em.run import EMOptions
from pgmlang.fit.training import Recipe
from pgmlang.ir.answer import QUALITIES, Answer, collected
from pgmlang.ir.data import Data
from pgmlang.ir.learned import Learned
from pgmlang.lower.encoding import encode
from pgmlang.lower.layout import Wish, has_params
from pgmlang.runtime.call import Invocation, Options
from pgmlang.runtime.checkpoints import journal_of
from pgmlang.runtime.declared import Declared
from pgmlang.runtime.methods import options_of
from pgmlang.runtime.registry import built_in
from pgmlang.syntax import tree

_ITERATIVE = ("restarts", "iterations", "tolerance", "accelerate", "e_step", "seed")
_CONTRASTIVE = ("k", "epochs", "batch", "rate", "seed")
_FOR_ENERGIES: dict[str, tuple[str, ...]] = dict.fromkeys(
    ("lbfgs", "pseudolikelihood"), ("iterations", "tolerance", "seed")
)
_FOR_ENERGIES |= dict.fromkeys(("cd", "pcd"), _CONTRASTIVE)
_METHODS = {"counts": (), **_FOR_ENERGIES, "vb": _ITERATIVE, "em": (*_ITERATIVE, "decompose")}
_OPTIONS = ("estimate", "free", "resume", "validation", "checkpoint", "seed")
_PASSES = 10  # that must fit in one query's budget, for the E-step to be exact


def _settings(call: Invocation) -> EMOptions:
    """A tolerance of 0 asks for exactly so many textbook steps."""
    given, usual = call.method[1], EMOptions()
    tolerance = call.number(given["tolerance"], "a tolerance", 0) if "tolerance" in given else usual.tolerance
    decompose = call.flag(given.get("decompose"), False)
    return EMOptions(
        int(call.number(given["restarts"], "the number of starts", 1, 10_000, True)) if "restarts" in given else None,
        call.count(given["iterations"], "the number of iterations", 1) if "iterations" in given else usual.iterations,
        tolerance,
        call.flag(given.get("accelerate"), tolerance > 0) and not decompose,
        decompose,
    )


def _recipe(call: Invocation, options: Options, declared: Declared, also_freed: Collection[int] = ()) -> Recipe:
    freed: set[int] = set()
    if isinstance(node := options.get("free"), tree.All):
        plates = [p for p in declared.model.plates if p.kind.has_child and not p.is_function and not has_params(p)]
        freed = {child for plate in plates for child in plate.scopes[:, -1].tolist()}
    elif node is not None:
        freed = set(tabled(call.evaluator.replacing(builder=declared.builder), [node])[0].tolist())
    wish = Wish(freed.union(also_freed), call.flag(options.get("resume"), False))
    estimate = call.word(options.get("estimate"), ("mle", "map", "bayes"))
    # Every fit of one call, and of one seed, starts alike, whatever has been drawn before.
    call.seed = options.get("seed")
    random = partial(np.random.default_rng, [call.fixed_seed(), 0, 1])
    e_step = call.word(call.method[1].get("e_step"), ("exact", "mean_field"))
    patience = {"exact": np.inf, "mean_field": 0, None: call.budget.operations / _PASSES}[e_step]
    request = Request(estimate, call.method[0], wish, _settings(call), random)
    recipe = Recipe(request, patience, options_of(call) if request.method in _FOR_ENERGIES else {})
    if (node := options.get("validation")) is None:
        return recipe
    if not (validation := encode(declared.model, call.data(node))).rows.weights.any():
        raise Error("the validation data has no rows", node.span, "check the share of a split")
    return recipe._replace(validation=validation)


def _fit(
    call: Invocation, declared: Declared, data: Data, options: Options, journal: Journal, diagnoses: bool = True
) -> tuple[Answer, Declared]:
    bench, recipe = bench_of(call, declared)._replace(journal=journal), _recipe(call, options, declared)
    found = training.train(bench, code_in_parts(declared.model, data), recipe, call.runtime.progress, diagnoses)
    return Answer(found.report, found.method, found.quality, why=found.why), declared.with_fit(
        found.learned, found.method
    )


def explained_fit(call: Invocation) -> dict[str, Any]:
    (node,), options = call.arguments(1, 1, _OPTIONS)
    declared, data = call.runtime.state.declared, call.data(node)
    return training.explained(
        bench_of(call, declared), code_in_parts(declared.model, data), _recipe(call, options, declared)
    )


def _begin(call: Invocation, node: tree.Expr, options: Options) -> Data:
    """A check cannot know what has values after this."""
    runtime = call.runtime
    runtime.state = runtime.state._replace(is_vague=runtime.is_check)
    data = call.evaluator.value(node)
    _recipe(call, {name: own for name, own in options.items() if name != "validation"}, runtime.state.declared)
    return call.data(node, data)


@built_in("fit(data)", is_query=False, methods=_METHODS, reads="declarations")
def fit(call: Invocation) -> Answer:
    (node,), options = call.arguments(1, 1, _OPTIONS)
    data = _begin(call, node, options)
    with journal_of(call, options, declared := call.runtime.state.declared, data) as journal:
        report, declared = _fit(call, declared, data, options, journal)
    call.runtime.state = call.runtime.state._replace(declared=declared)
    return report


@built_in("select(data, K = 1..6)", is_query=False, methods=_METHODS, reads="declarations")
def select(call: Invocation) -> Answer:
    runtime = call.runtime
    runtime.state = runtime.state._replace(is_unknowable=runtime.is_check)
    builder = runtime.state.declared.builder
    named = [a.left for a in call.node.arguments if isinstance(a, tree.Equation) and isinstance(a.left, tree.Name)]
    consts = [name for name in named if name.text not in ("by", *_OPTIONS)]
    if len(consts) != 1:
        raise Error("select varies one const", call.node.span, f"it is written {call.built_in.usage}")
    name = consts[0].text
    if name not in builder.const_names() and not builder.is_open and name not in builder.doubtful:
        hint = did_you_mean(name, builder.const_names(), f"declare it, and use it in the model: const {name} = 2")
        raise Error(f"there is no const {name}", consts[0].span, hint)
    (node,), options = call.arguments(1, 1, ("by", name, *_OPTIONS))
    by = call.word(options.get("by"), ("bic", "aic", "log_marginal")) or "bic"
    candidates = call.evaluator.constant(options[name], f"the values of {name}")
    if not candidates.shape or not candidates.shape[0]:
        raise Error(f"expected some values for {name}", options[name].span, "write a range or a list, such as 1..6")
    options |= {"estimate": tree.Name(node.span, "bayes")} if by == "log_marginal" and "estimate" not in options else {}
    data, table, answers, best = _begin(call, node, options), [], [], None

    def fits() -> Iterator[tuple[Value, Answer, Declared]]:
        with journal_of(call, options, runtime.state.declared, data) as journal:
            for value in (candidates.pick(places[None]) for places in candidates.places()[0]):
                yield value, *_fit(call, runtime.state.declared.with_const(name, value), data, options, journal, False)

    for value, answer, declared in fits():
        answers.append(answer)
        report = answer.value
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
    return collected({"best": best[1], "table": table}, answers)


@built_in("crossval(data, folds = 10, target = A)", is_query=False, methods=_METHODS | SEARCHES, reads="declarations")
def crossval(call: Invocation) -> Answer:
    (node,), options = call.arguments(1, 1, ("folds", "target", "estimate", "free", *SEARCH_OPTIONS))
    folds = call.count(options["folds"], "the number of folds", 2) if "folds" in options else 10
    declared, random = call.runtime.state.declared, call.random(options)
    target = targets_of(call, [options["target"]]) if "target" in options else []
    if len(target) > 1 or any(variable in declared.builder.reals for variable in target):
        raise Error("the target must be one discrete variable", options["target"].span, "name one")
    # What an earlier fit put in written tables may have seen the held-out rows, so each fold learns those afresh.
    refitted = {child for child, table in declared.learned_tables.items() if table.replaces}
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
    recipe = _recipe(call, options, declared, refitted)
    population = Population(call.data(node), declared.builder.has_time)
    if population.total < folds:
        units = "series" if declared.builder.has_time or population.data.by else "rows"
        raise Error(
            f"{folds} folds need as many {units}, and there are {population.total}",
            node.span,
            "use fewer folds; a series is never cut",
        )

    parts, done = population.deal([(population.total + fold) // folds for fold in range(folds)], random), []
    bench = bench_of(call, declared.with_edges(None) if search else declared)
    for fold in training.Validation(bench, population, recipe, search, next(iter(target), None)).folds(parts):
        done.append(fold)
        call.runtime.progress(f"crossval: fold {len(done):,} of {folds:,}")
    for text in [text for fold in done for text in fold.remarks][:1]:
        call.remark(text)
    total, rows, judged, right, resting = np.sum([fold[:5] for fold in done], axis=0).tolist()
    if resting:
        bench.on_placeholders(resting)
    fits = [Answer(None, fold.method, max(fold.quality, "estimate", key=QUALITIES.index)) for fold in done]
    return collected({"per_row": total / rows, "accuracy": right / judged if judged else None}, fits)
