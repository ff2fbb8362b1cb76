"""Runs the statements that are not declarations: a bare expression, `let` and `assert`."""

import json
from time import perf_counter

from pgmlang.calls import (
    bayesian,  # noqa: F401
    diagnosing,  # noqa: F401
    drawing,  # noqa: F401
    files,  # noqa: F401
    graphs,  # noqa: F401
    learning,  # noqa: F401
    observing,  # noqa: F401
    predicting,  # noqa: F401
    queries,  # noqa: F401
    structure,  # noqa: F401
    uncertainty,  # noqa: F401
    variational,  # noqa: F401
)
from pgmlang.elaborate import values
from pgmlang.elaborate.evaluator import Evaluator
from pgmlang.elaborate.expressions import ExpressionEvaluator
from pgmlang.elaborate.values import UNKNOWN, Array, Deferred, Value
from pgmlang.errors import Error, listing
from pgmlang.ir import evidence as ev
from pgmlang.ir.answer import Answer
from pgmlang.ir.data import Data
from pgmlang.query.conflict import spelt
from pgmlang.runtime.call import ask
from pgmlang.runtime.marks import mark_on
from pgmlang.runtime.registry import BUILT_INS
from pgmlang.runtime.state import Runtime
from pgmlang.runtime.tracing import LetSource, Tracer
from pgmlang.session.fitted import restore
from pgmlang.session.result import Result
from pgmlang.syntax import tree

_FINDINGS_SHOWN = 6


def run_command(statement: tree.Command, runtime: Runtime) -> Result | None:
    state = runtime.state
    compared: list[tuple[tree.Expr, Value]] = []
    evaluator = Tracer.of(runtime, ask).replacing(compared=compared)
    match statement:
        case tree.Let():
            _let(statement, evaluator, runtime)
        case tree.Assert():
            _assert(statement, evaluator, compared, runtime.is_check)
        case tree.Fitted():
            try:
                runtime.state = state._replace(
                    declared=restore(statement, ExpressionEvaluator(evaluator.context), state.declared)
                )
            except Deferred:
                runtime.state = state._replace(is_vague=True)
        case tree.Show():
            result = _show(statement, evaluator, runtime)
            for mark in mark_on(statement):  # a saved `observe`
                runtime.rest_on(mark, [one for one in runtime.state.evidence if one not in state.evidence])
            return result
    return None


def _let(statement: tree.Let, evaluator: Tracer, runtime: Runtime) -> None:
    name, before = statement.name.text, runtime.state
    if (earlier := before.declared.builder.names.get(name)) is not None:
        error = Error(f"{name} is already defined", statement.name.span, "`let` needs a name of its own")
        raise error.note("it is defined here", earlier.span)
    kept = Answer(UNKNOWN)
    try:
        answer = evaluator.answer(statement.value).built_on(mark_on(statement))
        if values.kept(answer.value, statement.span) is None and isinstance(statement.value, tree.Call):
            raise Error(
                f"{statement.value.name.text} gives no value to keep",
                statement.value.span,
                "leave out the `let`",
            )
        kept = answer._replace(origin=LetSource(statement.value, before) if answer.is_fitted else None)
    finally:  # so that a check does not go on to call the name undefined
        texts = {key: text for key, text in runtime.state.texts.items() if key != name} | {name: statement}
        runtime.state = runtime.state._replace(lets={**runtime.state.lets, name: kept}, texts=texts)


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


def _show(statement: tree.Show, evaluator: Tracer, runtime: Runtime) -> Result | None:
    start, node = perf_counter(), statement.value
    answer = evaluator.answer(node)
    value = answer.value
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
    return Result(
        plain,
        statement.span.text,
        statement.span.line,
        perf_counter() - start,
        answer.method,
        answer.quality,
        values.to_python(answer.std_error),  # a copy, as the session may hold it too
        answer.why,
        dict(answer.diagnostics) or None,
        answer.is_inferred or not answer.is_exact,
        data=value if isinstance(value, Data) else None,
        query=query,
        axes=answer.axes,
        evidence=_standing(answer),
        given=answer.given,
    )


def _standing(answer: Answer) -> str:
    if not answer.standing or not answer.standing[0]:
        return ""
    evidence, variables = answer.standing
    words = [word for finding in evidence[:_FINDINGS_SHOWN] for word in spelt(finding, variables, _FINDINGS_SHOWN)]
    more = sum(len(f.variables) if isinstance(f, ev.Assignment) else 1 for f in evidence) - _FINDINGS_SHOWN
    return listing([*words[:_FINDINGS_SHOWN], *([f"{more:,} more"] if more > 0 else [])])
