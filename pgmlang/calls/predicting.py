"""The calls that run the model over data: `loglik`, `gradient`, `predict` and `impute`."""

from __future__ import annotations

from collections.abc import Sequence

from pgmlang.density import likelihood
from pgmlang.density.predicting import Filling
from pgmlang.elaborate.variables import tabled
from pgmlang.errors import Error, listing
from pgmlang.ir.answer import Answer
from pgmlang.ir.arrays import plain_number
from pgmlang.ir.data import Data
from pgmlang.lower.encoding import encode
from pgmlang.lower.streaming import encode_in_parts
from pgmlang.methods import chosen, options_by_method
from pgmlang.passes.unroll import Steps
from pgmlang.runtime.call import Invocation
from pgmlang.runtime.registry import built_in
from pgmlang.syntax import tree


def targets_of(call: Invocation, nodes: Sequence[tree.Expr]) -> list[int]:
    """A series stands for its variable at each step."""
    ids = tabled(call.evaluator, nodes)[0]
    return list(dict.fromkeys(Steps(call.runtime.state.declared.model.variables).now[ids].tolist()))


def _data(call: Invocation, node: tree.Expr, asked: Sequence[int] = ()) -> tuple[Data, list[str]]:
    """And the names of the variables that have no column, of which the user is told."""
    data, declared = call.data(node), call.runtime.state.declared
    if data.rows == 0:
        raise Error("the data has no rows", node.span, "check the file, or the share of a split")
    lacking = encode(declared.model, data.head).absent
    if absent := list(dict.fromkeys(column for variable, column in lacking if variable not in asked)):
        call.remark(f"the data has no column for {listing(absent)}, which is taken as unobserved")
    return data, absent


@built_in("loglik(data)", is_query=False, reads="numbers", methods=options_by_method("loglik"))
def loglik(call: Invocation) -> Answer:
    settings, (data, absent), context = call.settings("loglik"), _data(call, call.arguments(1, 1)[0][0]), call.context()
    encoded = encode_in_parts(context.model, data)
    if not (rows := float(encoded.rows.weights.sum())):
        raise Error("the data's weights are all 0", call.node.span, "check the `weight` column")
    total = likelihood.loglik(context, encoded, call.method[0], settings, call.resources(is_own=True))
    errors = None if total.std_error is None else {"total": total.std_error, "per_row": total.std_error / rows}
    value = {"total": total.value, "per_row": total.value / rows, "rows": plain_number(rows)}
    return total._replace(value=value | ({"unobserved": absent} if absent else {}), std_error=errors)


@built_in("gradient(data)", is_query=False, reads="numbers", methods=options_by_method("gradient"))
def gradient(call: Invocation) -> Answer:
    settings, (data, _), context = call.settings("gradient"), _data(call, call.arguments(1, 1)[0][0]), call.context()
    return likelihood.gradient(
        context, encode(context.model, data), call.method[0], settings, call.resources(is_own=True)
    )


def _filled(topic: str, call: Invocation, filling: Filling) -> Answer:
    answer: Answer = chosen(topic, call.method[0], filling)[0].run(
        filling._replace(is_insisted=call.method[0] == "exact")
    )
    return answer


@built_in("predict(data, A)", is_query=False, reads="numbers", methods=options_by_method("predict"))
def predict(call: Invocation) -> Answer:
    (node, *asked), options = call.arguments(2, None, ("filter", "path", "own"))
    targets, variables = targets_of(call, asked), call.runtime.state.declared.model.variables
    given = [word for word, option in (("past", "filter"), ("path", "path")) if call.flag(options.get(option), False)]
    if given and (len(given) > 1 or not all((block := variables.block_of(v)) and block.is_series for v in targets)):
        raise Error("`filter` and `path` are for a series, one at a time", call.node.span, "leave one out")
    if given == ["path"] and variables.dims[targets].any():
        raise Error("a real variable has no most probable path", call.node.span, "leave out `path`")
    sees_other_steps, data = call.flag(options.get("own"), False), _data(call, node, targets)[0]
    return _filled(
        "predict", call, Filling(call.context(), data, False, targets, (given or ["all"])[0], sees_other_steps)
    )


@built_in("impute(data)", is_query=False, reads="numbers", methods=options_by_method("impute"))
def impute(call: Invocation) -> Answer:
    return _filled("impute", call, Filling(call.context(), _data(call, call.arguments(1, 1)[0][0])[0]))
