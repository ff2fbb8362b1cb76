"""The calls that learn from data: `fit`, and `select` and `crossval`, which fit many times."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from pgmlang.calls.predicting import targets_of
from pgmlang.calls.structure import SEARCH_OPTIONS, SEARCHES, search_of
from pgmlang.data.resampling import Population
from pgmlang.density.perturbing import rows_resting
from pgmlang.elaborate import values
from pgmlang.elaborate.values import Value
from pgmlang.elaborate.variables import tabled
from pgmlang.errors import Error, did_you_mean
from pgmlang.execution.checkpoint import Checkpoint
from pgmlang.fit import driver
from pgmlang.ir.answer import Answer, collected
from pgmlang.ir.data import Data
from pgmlang.ir.learned import Learned
from pgmlang.lower.context import FitOptions
from pgmlang.lower.encoding import encode
from pgmlang.lower.streaming import encode_in_parts
from pgmlang.methods import options_by_method
from pgmlang.runtime.call import Invocation, Options
from pgmlang.runtime.checkpoints import checkpoint_of
from pgmlang.runtime.declared import Declared
from pgmlang.runtime.registry import built_in
from pgmlang.structure.folds import CrossValidation
from pgmlang.syntax import tree

_METHODS = options_by_method("fit")
_OPTIONS = ("estimate", "free", "resume", "validation", "checkpoint", "seed")


def _fit_options(
    call: Invocation, options: Options, declared: Declared, also_freed: Collection[int] = ()
) -> FitOptions:
    freed: set[int] = set()
    if isinstance(node := options.get("free"), tree.All):
        plates = [p for p in declared.model.plates if p.kind.has_child and not p.is_function and not p.has_params]
        freed = {child for plate in plates for child in plate.scopes[:, -1].tolist()}
    elif node is not None:
        freed = set(tabled(call.evaluator.replacing(builder=declared.builder), [node])[0].tolist())
    estimate, resume = (
        call.word(options.get("estimate"), ("mle", "map", "bayes")),
        call.flag(options.get("resume"), False),
    )
    call.seed = options.get("seed")
    chosen = FitOptions(
        estimate, call.method[0], call.settings("fit"), freed.union(also_freed), resume, call.fixed_seed()
    )
    if (node := options.get("validation")) is None:
        return chosen
    if not (validation := encode(declared.model, call.data(node))).rows.weights.any():
        raise Error("the validation data has no rows", node.span, "check the share of a split")
    return chosen._replace(validation=validation)


def _fit(
    call: Invocation, declared: Declared, data: Data, options: Options, checkpoint: Checkpoint, diagnoses: bool = True
) -> tuple[Answer, Declared]:
    context, encoded = call.context(declared)._replace(checkpoint=checkpoint), encode_in_parts(declared.model, data)
    answer, learned = driver.fit(context, encoded, _fit_options(call, options, declared), diagnoses)
    return answer, declared.with_fit(learned, answer.method)


def explained_fit(call: Invocation) -> dict[str, Any]:
    (node,), options = call.arguments(1, 1, _OPTIONS)
    declared, data = call.runtime.state.declared, call.data(node)
    return driver.explain(call.context(), encode_in_parts(declared.model, data), _fit_options(call, options, declared))


def _begin(call: Invocation, node: tree.Expr, options: Options) -> Data:
    """A check cannot know what has values after this."""
    runtime = call.runtime
    runtime.state = runtime.state._replace(is_vague=runtime.is_check)
    data = call.evaluator.value(node)
    _fit_options(call, {name: own for name, own in options.items() if name != "validation"}, runtime.state.declared)
    return call.data(node, data)


@built_in("fit(data)", is_query=False, methods=_METHODS, reads="declarations")
def fit(call: Invocation) -> Answer:
    (node,), options = call.arguments(1, 1, _OPTIONS)
    data = _begin(call, node, options)
    with checkpoint_of(call, options, declared := call.runtime.state.declared, data) as checkpoint:
        report, declared = _fit(call, declared, data, options, checkpoint)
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
        with checkpoint_of(call, options, runtime.state.declared, data) as checkpoint:
            for value in (candidates.pick(places[None]) for places in candidates.places()[0]):
                yield (
                    value,
                    *_fit(call, runtime.state.declared.with_const(name, value), data, options, checkpoint, False),
                )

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
    fit_options = _fit_options(call, options, declared, refitted)
    population = Population(call.data(node), declared.builder.has_time)
    if population.total < folds:
        units = "series" if declared.builder.has_time or population.data.by else "rows"
        raise Error(
            f"{folds} folds need as many {units}, and there are {population.total}",
            node.span,
            "use fewer folds; a series is never cut",
        )

    parts, done = population.deal([(population.total + fold) // folds for fold in range(folds)], random), []
    context = call.context(declared.with_edges(None) if search else declared)
    for fold in CrossValidation(context, population, fit_options, search, next(iter(target), None)).folds(parts):
        done.append(fold)
        call.runtime.progress(f"crossval: fold {len(done):,} of {folds:,}")
    total, rows, judged, right, resting = np.sum([fold[:5] for fold in done], axis=0).tolist()
    answer = collected(
        {"per_row": total / rows, "accuracy": right / judged if judged else None}, [fold.answer for fold in done]
    )
    return answer._replace(notes=(*[note for fold in done for note in fold.answer.notes][:1], *rows_resting(resting)))
