"""The calls that run the model over data: `loglik`, `predict` and `impute`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from pgmlang.compiler import using
from pgmlang.compiler.budget import TooCostly
from pgmlang.compiler.coding import Coded, code
from pgmlang.compiler.complete import all_plates
from pgmlang.compiler.fitting import whole
from pgmlang.compiler.series import Steps
from pgmlang.compiler.using import Bench
from pgmlang.compiler.values import Value
from pgmlang.compiler.variables import tabled
from pgmlang.errors import Error, listing
from pgmlang.interpreter.call import Call
from pgmlang.interpreter.declared import Declared
from pgmlang.interpreter.methods import options_of, told
from pgmlang.interpreter.registry import built_in
from pgmlang.ir.data import Data
from pgmlang.syntax import tree

if TYPE_CHECKING:
    from pgmlang.compiler.approximate.core import Answer
    from pgmlang.compiler.energy.predicting import OnRows

_AIS = ("chains", "temperatures", "seed")


def bench_of(call: Call, declared: Declared, patience: float = np.inf, quality: str = "approximate") -> Bench:
    """`quality` is that of the answer if mean field stands in."""
    runtime, patience = call.runtime, {"mean_field": 0, "exact": np.inf}.get(call.method[0] or "", patience)
    on_variational = partial(runtime.rate, quality, "mean_field")
    return Bench(
        declared.model,
        declared.learned,
        runtime.engine.planner.threads,
        call.budget,
        call.remark,
        patience,
        on_variational,
    )


def targets_of(call: Call, nodes: Sequence[tree.Expr]) -> list[int]:
    """A series stands for its variable at each step."""
    ids = tabled(call.evaluator, nodes)[0]
    return list(dict.fromkeys(Steps(call.runtime.state.declared.model.variables).now[ids].tolist()))


def _coded(call: Call, node: tree.Expr, asked: Sequence[int] = ()) -> tuple[Bench, Coded, list[str]]:
    """And the names of the variables that have no column, of which the user is told."""
    data, declared = call.data(node), call.runtime.state.declared
    if data.rows == 0:
        raise Error("the data has no rows", node.span, "check the file, or the share of a split")
    coded = code(declared.model, data)
    absent = list(dict.fromkeys(column for variable, column in coded.absent if variable not in asked))
    if absent:
        call.remark(f"the data has no column for {listing(absent)}, which is taken as unobserved")
    call.runtime.has_asked = True
    return bench_of(call, declared), coded, absent


def total_loglik(call: Call, bench: Bench, coded: Coded, method: str | None = None) -> Answer:
    from pgmlang.compiler.approximate.core import Answer
    from pgmlang.compiler.energy import scoring

    if method != "ais" and all(plate.kind.has_child for plate in all_plates(bench.model, bench.learned)):
        return Answer(using.loglik(bench, coded), "exact", "exact", {})
    return scoring.loglik(bench, coded, method, call.control(is_own=True), options_of(call) if method else {})


@built_in("loglik(data)", is_query=False, methods={"exact": (), "mean_field": (), "ais": _AIS})
def loglik(call: Call) -> Value:
    options_of(call)
    _, coded, absent = _coded(call, call.arguments(1, 1)[0][0])
    bench = bench_of(call, call.runtime.state.declared, call.budget.operations, "lower_bound")
    if not (rows := float(coded.rows.weights.sum())):
        raise Error("the data's weights are all 0", call.node.span, "check the `weight` column")
    found = total_loglik(call, bench, coded, call.method[0])
    errors = None if found.std_error is None else {"total": found.std_error, "per_row": found.std_error / rows}
    total = told(call, found._replace(std_error=errors))
    return {"total": total, "per_row": total / rows, "rows": whole(rows)} | ({"unobserved": absent} if absent else {})


@built_in("gradient(data)", is_query=False, methods={"exact": (), "ais": _AIS, "cd": ("k", "seed")})
def gradient(call: Call) -> Value:
    from pgmlang.compiler.energy import scoring

    options = options_of(call)
    bench, coded, _ = _coded(call, call.arguments(1, 1)[0][0])
    found: Value = told(call, scoring.gradient(bench, coded, call.method[0], call.control(is_own=True), options))
    return found


def _on_tables_or_machine(
    call: Call, bench: Bench, coded: Coded, on_tables: Callable[[], Data], on_machine: Callable[[OnRows], Data]
) -> Data:
    """A machine runs by matrix products if it is large, or too wide as tables."""
    from pgmlang.compiler.energy.lowering import MOST_TABULAR_MEMBERS, member_count
    from pgmlang.compiler.energy.predicting import OnRows

    may_move = call.method[0] != "exact"
    if may_move and member_count(bench.model) > MOST_TABULAR_MEMBERS / 10 and (machine := OnRows.of(bench, coded)):
        return on_machine(machine)
    try:
        return on_tables()
    except TooCostly:
        if may_move and (machine := OnRows.of(bench, coded)):
            return on_machine(machine)
        raise


@built_in("predict(data, A)", is_query=False, methods={"exact": (), "mean_field": ()})
def predict(call: Call) -> Value:
    (node, *asked), options = call.arguments(2, None, ("filter", "path"))
    targets, draft = targets_of(call, asked), call.runtime.state.declared.draft
    chosen = [
        given for given, option in (("past", "filter"), ("path", "path")) if call.flag(options.get(option), False)
    ]
    variables = call.runtime.state.declared.model.variables
    if chosen and (len(chosen) > 1 or not all((block := variables.block_of(v)) and block.is_series for v in targets)):
        raise Error("`filter` and `path` are for a series, one at a time", call.node.span, "leave one out")
    if chosen == ["path"] and draft.reals.intersection(targets):
        raise Error("a real variable has no most probable path", call.node.span, "leave out `path`")
    bench, coded, _ = _coded(call, node, targets)
    on_tables = partial(using.predict, bench, coded, targets, (chosen or ["all"])[0])
    return _on_tables_or_machine(call, bench, coded, on_tables, lambda machine: machine.predict(targets))


@built_in("impute(data)", is_query=False, methods={"exact": ()})
def impute(call: Call) -> Value:
    bench, coded, _ = _coded(call, call.arguments(1, 1)[0][0])
    return _on_tables_or_machine(call, bench, coded, partial(using.impute, bench, coded), lambda own: own.impute())
