"""Runs the statements that are not declarations: a bare expression, `let` and `assert`."""

import json
from functools import partial
from time import perf_counter

from pgmlang.compiler import values
from pgmlang.compiler.complete import present_theta
from pgmlang.compiler.conflict import spelt
from pgmlang.compiler.evaluator import Context, Evaluator
from pgmlang.compiler.values import UNKNOWN, Array, Deferred, Value
from pgmlang.errors import Error, listing
from pgmlang.interpreter import (  # noqa: F401  (they fill the registry)
    bayesian,
    diagnosing,
    drawing,
    files,
    graphs,
    learning,
    observing,
    predicting,
    queries,
    structure,
    variational,
)
from pgmlang.interpreter.call import Call
from pgmlang.interpreter.fitted import restore
from pgmlang.interpreter.queries import standard_error
from pgmlang.interpreter.registry import BUILT_INS
from pgmlang.interpreter.result import Result
from pgmlang.interpreter.state import Runtime
from pgmlang.ir import evidence as ev
from pgmlang.ir.arrays import Floats
from pgmlang.ir.data import Data
from pgmlang.syntax import tree

_FINDINGS_SHOWN = 6


def run_command(statement: tree.Command, runtime: Runtime) -> Result | None:
    state = runtime.state
    compared: list[tuple[tree.Expr, Value]] = []
    ask = lambda node, evaluator: Call(node, evaluator, runtime).value()  # noqa: E731
    theta = partial(_theta, runtime)
    evaluator = Evaluator(Context(state.declared.draft, state.lets, BUILT_INS, ask, state.steps, theta, compared))
    for name in state.qualities.keys() & tree.names_in(statement) if state.qualities else ():
        runtime.rate(state.qualities[name])
    match statement:
        case tree.Let():
            _let(statement, evaluator, runtime)
        case tree.Assert():
            _assert(statement, evaluator, compared, runtime.is_check)
        case tree.Fitted():
            try:
                runtime.state = state._replace(declared=restore(statement, evaluator, state.declared))
            except Deferred:
                runtime.state = state._replace(is_vague=True)
        case tree.Show():
            return _show(statement, evaluator, runtime)
    return None


def _theta(runtime: Runtime) -> Floats:
    if runtime.state.is_vague:
        raise Deferred
    return present_theta(runtime.state.declared.model, runtime.state.declared.learned)


def _let(statement: tree.Let, evaluator: Evaluator, runtime: Runtime) -> None:
    name = statement.name.text
    if (earlier := runtime.state.declared.draft.names.get(name)) is not None:
        error = Error(f"{name} is already defined", statement.name.span, "`let` needs a name of its own")
        raise error.note("it is defined here", earlier.span)
    found: Value = UNKNOWN
    try:
        found = values.kept(evaluator.value(statement.value), statement.span)
        if found is None and isinstance(statement.value, tree.Call):
            raise Error(
                f"{statement.value.name.text} gives no value to keep",
                statement.value.span,
                "leave out the `let`",
            )
    finally:  # so that a check does not go on to call the name undefined
        qualities = {key: quality for key, quality in runtime.state.qualities.items() if key != name}
        qualities |= {} if runtime.quality == "exact" else {name: runtime.quality}
        texts = {key: text for key, text in runtime.state.texts.items() if key != name} | {name: statement}
        runtime.state = runtime.state._replace(texts=texts)
        errors = {**runtime.state.errors, name: standard_error(statement.value, runtime)}
        runtime.state = runtime.state._replace(
            lets={**runtime.state.lets, name: found}, qualities=qualities, errors=errors
        )


def _assert(
    statement: tree.Assert, evaluator: Evaluator, compared: list[tuple[tree.Expr, Value]], is_check: bool
) -> None:
    node = statement.condition
    try:
        condition = values.as_truth(evaluator.value(node), node.span)
    except Deferred:
        return
    if not condition.is_constant:
        hint = f"to assert that it is certain, write: assert P({node.span.brief}) > 0.999999"
        raise Error("an assertion cannot depend on a variable", node.span, hint)
    if not is_check and not condition.values.all():
        sides = [(side, value) for side, value in compared[-4:] if values.is_plain(value)]
        shown = [f"{side.span.brief} is {_brief(value)}" for side, value in sides if not isinstance(side, tree.Number)]
        is_equality = isinstance(node, tree.Comparison) and node.op == "=="
        hint = "to allow a margin, write abs(a - b) < 1e-6" if is_equality else "mend the model, or the claim"
        raise Error(f"the assertion is false{': ' if shown else ''}{listing(shown)}", node.span, hint)


def _brief(value: Value) -> str:
    """Rounded where that hides only the last digit's noise, and then with the full figure too."""
    plain = values.to_python(value)
    if isinstance(plain, float) and float(short := f"{plain:.12g}") != plain:
        return f"{short} (exactly {plain!r})" if len(short) < 10 else repr(plain)
    text = json.dumps(plain, ensure_ascii=False)
    return text if len(text) <= 200 else text[:197] + "..."


def _show(statement: tree.Show, evaluator: Evaluator, runtime: Runtime) -> Result | None:
    start, node = perf_counter(), statement.value
    value = evaluator.value(node)
    query = node.name.text if isinstance(node, tree.Call) and node.name.text in BUILT_INS else None
    if value is UNKNOWN or (value is None and isinstance(node, tree.Call | tree.Comprehension)):
        return None
    if query is None and not values.is_plain(value):
        is_condition = isinstance(value, Array) and (value.is_truth or value.is_variables)
        hint = f"ask about it, as in {'P' if is_condition else 'expect'}({node.span.brief})"
        hint = "an edge points the other way: A -> B" if "<-" in node.span.text else hint
        raise Error(f"{node.span.brief} is {values.describe(value)}, which has no one value", node.span, hint)
    if runtime.is_check:
        return None
    plain = value if query and not isinstance(value, Data | list) else values.to_python(value)
    is_derived = not query and not isinstance(node, tree.Name | tree.Field)  # arithmetic on a bound need not be one
    return Result(
        plain,
        statement.span.text,
        statement.span.line,
        perf_counter() - start,
        runtime.method,
        "approximate" if is_derived and runtime.quality in ("lower_bound", "bounds") else runtime.quality,
        standard_error(node, runtime),
        runtime.why,
        runtime.diagnostics if query else None,
        runtime.has_asked,
        data=value if isinstance(value, Data) else None,
        query=query,
        axes=runtime.axes if query in ("P", "logP", "table") else (),
        evidence=_standing(runtime),
        given=runtime.given,
    )


def _standing(runtime: Runtime) -> str:
    if not runtime.used_evidence or not runtime.used_evidence[0]:
        return ""
    evidence, variables = runtime.used_evidence
    words = [word for finding in evidence[:_FINDINGS_SHOWN] for word in spelt(finding, variables, _FINDINGS_SHOWN)]
    more = sum(len(f.variables) if isinstance(f, ev.Assignment) else 1 for f in evidence) - _FINDINGS_SHOWN
    return listing([*words[:_FINDINGS_SHOWN], *([f"{more:,} more"] if more > 0 else [])])
