"""The queries: from a call's syntax to an inquiry, and from its arrays to a value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pgmlang.compiler import questions, values
from pgmlang.compiler.budget import format_bytes
from pgmlang.compiler.findings import read_conditions
from pgmlang.compiler.inquiry import Inquiry
from pgmlang.compiler.values import UNKNOWN, Value
from pgmlang.errors import Error
from pgmlang.infer.exact import Weights
from pgmlang.interpreter.call import Call
from pgmlang.interpreter.registry import BUILT_INS, built_in
from pgmlang.ir import evidence as ev
from pgmlang.ir.arrays import NO_INTS, Floats
from pgmlang.syntax import tree


@built_in("P(A, B = b | evidence)")
def probability(call: Call) -> Inquiry:
    def plain(ratio: Weights) -> Floats:
        chances = ratio.probabilities()
        if chances.ndim == 0 and chances < 1e-300 and ratio.logs() > -np.inf:
            power = float(ratio.logs()) / np.log(10)
            call.runtime.remark(f"this is 10^{power:.2f}, too small for a number; logP keeps it", call.node.span)
        return chances

    return _probability(call, plain)


@built_in("logP(A = a | evidence)")
def log_probability(call: Call) -> Inquiry:
    return _probability(call, Weights.log_probabilities)


def _probability(call: Call, numbers: Callable[[Weights], Floats]) -> Inquiry:
    node = call.node
    if not node.arguments:
        raise Error(
            f"{node.name.text} needs a variable or an event",
            node.span,
            f"it is written {call.built_in.usage}",
        )
    evidence, given = call.conditions(node.given)
    event: ev.Evidence = ()
    parts = [NO_INTS]
    for argument in node.arguments:
        if isinstance(argument, tree.All):
            parts.append(call.variables([argument], evidence, given))
            continue
        findings, bare = read_conditions(call.evaluator, [argument])
        if any(isinstance(finding, ev.Likelihood) or ev.is_imposed(finding) for finding in findings):
            raise Error("this is evidence, not an event", argument.span, "put it after the |")
        event += findings
        parts.append(bare)
    targets, variables = np.concatenate(parts), call.network.variables
    keep = np.concatenate([given, targets])
    if len(call.distinct(keep)) < len(keep):
        raise Error(f"{variables.name(int(np.bincount(keep).argmax()))} is listed twice", node.span, "remove one")

    def finish(ratio: Weights) -> Any:
        names, domains = variables.describe(keep.tolist())
        call.runtime.axes = tuple(names)
        return _nested(numbers(ratio), [domain.keys for domain in domains], len(given))

    return questions.probability(call.network, evidence, event, targets, given, finish)


def _nested(table: Floats, keys: Sequence[tuple[str, ...]], conditions: int) -> Any:
    """`{state: {state: number}}`, with None for each setting of the first axes that is impossible."""
    level: list[Any] = table.ravel().tolist()
    for axis in range(len(keys), -1, -1):
        if axis == conditions:
            for at in np.flatnonzero(np.isnan(table.reshape(len(level), -1)[:, 0])).tolist():
                level[at] = None
        if axis:
            items, own = iter(level), keys[axis - 1]
            level = [dict(zip(own, items, strict=False)) for _ in range(len(level) // len(own))]
    return level[0]


@built_in("marginals(all | evidence)")
def marginals(call: Call) -> Inquiry:
    evidence = call.evidence()
    targets = call.variables(call.arguments(1, None)[0], evidence)
    return questions.marginals(call.network, evidence, call.distinct(targets))


@built_in("argmax(A, B | evidence)")
def argmax(call: Call) -> Inquiry:
    evidence = call.evidence()
    targets = call.variables(call.arguments(1, None)[0], evidence)
    return questions.most_probable(call.network, evidence, call.distinct(targets))


@built_in("logZ(evidence)")
def log_partition(call: Call) -> Inquiry:
    return questions.log_partition(call.network, call.evidence(call.node.arguments + call.node.given))


@built_in("expect(expression | evidence)")
def expect(call: Call) -> Inquiry:
    (node,), _ = call.arguments(1, 1)
    evidence, array = call.evidence(), values.as_numbers(call.evaluator.value(node), node.span)

    def finish(means: Floats) -> Any:
        if np.isnan(means).any():
            hint = "look for a division by zero, the log of a negative number, or infinities that cancel"
            raise Error(f"{node.span.brief} is undefined in a state that can occur", node.span, hint)
        return means.reshape(array.shape).tolist()

    return questions.expectation(call.network, evidence, array.expr, node.span, finish)


@built_in("entropy(A, B | evidence)")
def entropy(call: Call) -> Inquiry:
    """H(A | C) = H(A, C) - H(C)."""
    evidence, given = call.conditions(call.node.given)
    targets = call.variables(call.arguments(1, None)[0], evidence, given)
    return questions.entropies(call.network, evidence, [(1, np.concatenate([targets, given])), (-1, given)])


@built_in("information(A, B | evidence)")
def information(call: Call) -> Inquiry:
    """I(A; B | C) = H(A, C) + H(B, C) - H(A, B, C) - H(C)."""
    evidence, given = call.conditions(call.node.given)
    a, b = (np.concatenate([call.variables([node], evidence, given), given]) for node in call.arguments(2, 2)[0])
    return questions.entropies(call.network, evidence, [(1, a), (1, b), (-1, np.concatenate([a, b])), (-1, given)])


@built_in("sample(n | evidence)")
def sample(call: Call) -> Inquiry:
    (node,), options = call.arguments(1, 1, ("seed",))
    rows = call.evaluator.integer(node, "the number of rows")
    if rows < 0:
        raise Error("the number of rows cannot be negative", node.span, "write 0 or more")
    return questions.samples(call.network, call.evidence(), rows, call.random(options))


@built_in("explain(query)", is_query=False)
def explain(call: Call) -> Value:
    (node,), _ = call.arguments(1, 1)
    if not (isinstance(node, tree.Call) and node.name.text in BUILT_INS and BUILT_INS[node.name.text].is_query):
        call.evaluator.value(node) if isinstance(node, tree.Call) and node.name.text not in BUILT_INS else None
        raise Error("explain needs a query", node.span, "write explain(P(A | B = b))")
    runtime = call.runtime
    query, before = Call(node, call.evaluator, runtime), runtime.state
    inquiry = query.inquiry()
    runtime.state = before  # a plan draws no random numbers
    if runtime.is_check:
        return UNKNOWN
    cost, budget = inquiry.cost(runtime.engine.planner, query.budget), query.budget
    limit = f"the budget of {format_bytes(budget.memory_bytes)} and {budget.operations:.2g} operations"
    why = f"it fits {limit}" if budget.allows(cost) else f"it would be refused: it is past {limit}"
    why += ", and these figures are only a floor" if cost.is_floor else ""
    return {
        "method": "exact",
        "why": why,
        "operations": int(cost.operations),
        "memory_bytes": int(cost.memory_bytes),
    }
