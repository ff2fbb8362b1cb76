"""The calls that run the model over data: `loglik`, `predict` and `impute`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from pgmlang.density.scoring import Bench
from pgmlang.density.streaming import code_in_parts, piecewise
from pgmlang.elaborate.variables import tabled
from pgmlang.errors import Error, listing
from pgmlang.fit import training
from pgmlang.fit.driver import whole
from pgmlang.ir.answer import Answer
from pgmlang.ir.data import Data
from pgmlang.lower.encoding import encode
from pgmlang.passes.unroll import Steps
from pgmlang.query.placeholders import resting
from pgmlang.runtime.call import Invocation
from pgmlang.runtime.declared import Declared
from pgmlang.runtime.methods import as_answer, options_of
from pgmlang.runtime.registry import built_in
from pgmlang.syntax import tree

_AIS = ("chains", "temperatures", "seed")


def bench_of(call: Invocation, declared: Declared, patience: float = np.inf, quality: str = "approximate") -> Bench:
    """`quality` is that of the answer if mean field stands in."""
    runtime, patience = call.runtime, {"mean_field": 0, "exact": np.inf}.get(call.method[0] or "", patience)
    on_variational = partial(call.fallbacks.append, Answer(None, "mean_field", quality))
    return Bench(
        declared.model,
        declared.learned,
        runtime.engine.planner.threads,
        call.budget,
        call.remark,
        patience,
        on_variational,
        runtime.engine.executor,
        on_placeholders=partial(note_placeholders, call),
    )


def note_placeholders(call: Invocation, rows: float) -> None:
    call.fallbacks.append(Answer(None, quality="approximate"))
    call.remark(resting("1 row rests" if rows == 1 else f"{whole(rows):,} rows rest"))


def targets_of(call: Invocation, nodes: Sequence[tree.Expr]) -> list[int]:
    """A series stands for its variable at each step."""
    ids = tabled(call.evaluator, nodes)[0]
    return list(dict.fromkeys(Steps(call.runtime.state.declared.model.variables).now[ids].tolist()))


def _data(call: Invocation, node: tree.Expr, asked: Sequence[int] = ()) -> tuple[Bench, Data, list[str]]:
    """And the names of the variables that have no column, of which the user is told."""
    data, declared = call.data(node), call.runtime.state.declared
    if data.rows == 0:
        raise Error("the data has no rows", node.span, "check the file, or the share of a split")
    lacking = encode(declared.model, data.head).absent
    if absent := list(dict.fromkeys(column for variable, column in lacking if variable not in asked)):
        call.remark(f"the data has no column for {listing(absent)}, which is taken as unobserved")
    return bench_of(call, declared), data, absent


@built_in("loglik(data)", is_query=False, reads="numbers", methods={"exact": (), "mean_field": (), "ais": _AIS})
def loglik(call: Invocation) -> Answer:
    options_of(call)
    _, data, absent = _data(call, call.arguments(1, 1)[0][0])
    bench = bench_of(call, call.runtime.state.declared, call.budget.operations, "lower_bound")
    coded = code_in_parts(bench.model, data)
    if not (rows := float(coded.rows.weights.sum())):
        raise Error("the data's weights are all 0", call.node.span, "check the `weight` column")
    found = training.loglik(bench, coded, call.method[0], call.control(is_own=True), options_of(call))
    errors = None if found.std_error is None else {"total": found.std_error, "per_row": found.std_error / rows}
    value = {"total": found.value, "per_row": found.value / rows, "rows": whole(rows)}
    return as_answer(found)._replace(value=value | ({"unobserved": absent} if absent else {}), std_error=errors)


@built_in("gradient(data)", is_query=False, reads="numbers", methods={"exact": (), "ais": _AIS, "cd": ("k", "seed")})
def gradient(call: Invocation) -> Answer:
    from pgmlang.density import likelihood

    options = options_of(call)
    bench, data, _ = _data(call, call.arguments(1, 1)[0][0])
    coded = encode(bench.model, data)
    return as_answer(likelihood.gradient(bench, coded, call.method[0], call.control(is_own=True), options))


@built_in("predict(data, A)", is_query=False, reads="numbers", methods={"exact": (), "mean_field": ()})
def predict(call: Invocation) -> Answer:
    (node, *asked), options = call.arguments(2, None, ("filter", "path", "own"))
    targets, builder = targets_of(call, asked), call.runtime.state.declared.builder
    chosen = [
        given for given, option in (("past", "filter"), ("path", "path")) if call.flag(options.get(option), False)
    ]
    variables = call.runtime.state.declared.model.variables
    if chosen and (len(chosen) > 1 or not all((block := variables.block_of(v)) and block.is_series for v in targets)):
        raise Error("`filter` and `path` are for a series, one at a time", call.node.span, "leave one out")
    if chosen == ["path"] and builder.reals.intersection(targets):
        raise Error("a real variable has no most probable path", call.node.span, "leave out `path`")
    from pgmlang.density.predicting import predict as on_rows

    sees_other_steps, given = call.flag(options.get("own"), False), (chosen or ["all"])[0]
    bench, data, _ = _data(call, node, targets)
    work = partial(
        on_rows, may_move=call.method[0] != "exact", targets=targets, given=given, sees_other_steps=sees_other_steps
    )
    return Answer(piecewise(bench, data, work, call.runtime.progress))


@built_in("impute(data)", is_query=False, reads="numbers", methods={"exact": ()})
def impute(call: Invocation) -> Answer:
    from pgmlang.density.predicting import impute as on_rows

    bench, data, _ = _data(call, call.arguments(1, 1)[0][0])
    return Answer(piecewise(bench, data, partial(on_rows, may_move=call.method[0] != "exact"), call.runtime.progress))
