"""The functions that work on numbers and arrays, whether constant or over variables."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pgmlang import limits
from pgmlang.elaborate import operators, values
from pgmlang.elaborate.arguments import refuse_query_parts, require_count, split_options
from pgmlang.elaborate.evaluator import Evaluator
from pgmlang.elaborate.values import UNKNOWN, Array, Deferred, Value, as_numbers, elementwise, reduce_last
from pgmlang.errors import Error, Span
from pgmlang.ir.data import Data
from pgmlang.ir.domain import state_named
from pgmlang.ir.operations import ELEMENTWISE
from pgmlang.syntax import tree


class Given(NamedTuple):
    """An argument's value, and where it is written."""

    value: Value
    span: Span

    def numbers(self) -> Array:
        """As numbers, where a distribution stands for its probabilities."""
        value = list(self.value.values()) if isinstance(self.value, dict) else self.value
        return as_numbers(value, self.span)

    def flat(self) -> Array:
        array = self.numbers()
        return array.reshape((array.size,))


class MathFunction(NamedTuple):
    usage: str
    run: Callable[[tree.Call, list[Given]], Array]
    most: int | None = 1


def call(evaluator: Evaluator, node: tree.Call) -> Array:
    return evaluator.defined(FUNCTIONS[node.name.text].run(node, arguments_of(evaluator, node)), node.span)


def arguments_of(evaluator: Evaluator, node: tree.Call) -> list[Given]:
    """The values given. A leak is just one more cause."""
    function = FUNCTIONS[node.name.text]
    refuse_query_parts(node)
    plain, named = split_options(node, ("leak",) if node.name.text == "noisy_or" else ())
    require_count(node, plain, 1, function.most, function.usage)
    return [Given(evaluator.value(argument), argument.span) for argument in (*plain, *named.values())]


def _elementwise(node: tree.Call, given: list[Given]) -> Array:
    return elementwise(node.name.text, [given[0].numbers()], node.span)


def _sum(node: tree.Call, given: list[Given]) -> Array:
    return reduce_last("+", given[0].flat())


def _extreme(node: tree.Call, given: list[Given]) -> Array:
    if len(given) > 1:
        return operators.combine(node.name.text, [one.numbers() for one in given], node.span)
    if (array := given[0].flat()).size == 0:
        raise Error(f"there is no {node.name.text} of an empty list", node.span, "give it at least one value")
    return reduce_last(node.name.text, array)


def _softmax(node: tree.Call, given: list[Given]) -> Array:
    """exp(x - max x) / its sum, along the last axis."""
    array = given[0].numbers()
    if not array.shape or not array.size:
        raise Error("softmax needs a list", given[0].span, "write softmax([a, b, c]), or sigmoid(x) for one number")
    column = (*array.shape[:-1], 1)
    shifted = elementwise("-", [array, reduce_last("max", array).reshape(column)], node.span)
    weights = elementwise("exp", [shifted], node.span)
    return elementwise("/", [weights, reduce_last("+", weights).reshape(column)], node.span)


def _size(node: tree.Call, given: list[Given]) -> Array:
    value, span = given[0]
    if value is UNKNOWN:
        raise Deferred
    if len(given) == 1 and isinstance(value, Data | dict | list):
        return values.number(value.rows if isinstance(value, Data) else len(value))
    array = values.as_array(value, span)
    if len(given) == 1:
        return values.number(array.size)
    axis = given[1].numbers()
    if not axis.is_constant or axis.shape or values.uniform(axis) not in range(1, len(array.shape) + 1):
        message = f"{span.brief} has no axis {given[1].span.brief}: it is {values.describe(array)}"
        raise Error(message, node.span, "a grid is declared with two lengths, as in var s[4, 5] : spin")
    return values.number(array.shape[int(values.uniform(axis)) - 1])


def causes(given: list[Given], span: Span) -> Array:
    """The strengths of a noisy-OR, in one list. Each is undefined unless it is a probability."""
    arrays = [one.flat() for one in given]
    for array, one in zip(arrays, given, strict=True):
        if array.is_constant and (wrong := array.values[(array.values < 0) | (array.values > 1)]).size:
            raise Error(f"{wrong[0]:g} is not a probability", one.span, "each strength lies between 0 and 1")
    return elementwise("probability", [values.concatenate(arrays, span)], span)


def _noisy_or(node: tree.Call, given: list[Given]) -> Array:
    """1 - product of (1 - each), as -expm1(sum of log1p(-each)), which keeps tiny strengths."""
    array = causes(given, node.span)
    for op in ("negate", "log1p"):
        array = elementwise(op, [array], node.span)
    return elementwise("abs", [elementwise("expm1", [reduce_last("+", array)], node.span)], node.span)


def _pair(node: tree.Call, given: list[Given], ranks: tuple[int, int], what: str) -> tuple[Array, Array]:
    arrays = [one.numbers() for one in given]
    if tuple(len(array.shape) for array in arrays) != ranks:
        raise Error(f"{node.name.text} takes {what}", node.span, f"it is written {FUNCTIONS[node.name.text].usage}")
    return arrays[0], arrays[1]


def _ordinal(node: tree.Call, given: list[Given]) -> Array:
    """F(c_k - s) - F(c_(k-1) - s) for the sigmoid F, as F(c_k - s) F(s - c_(k-1)) (1 - exp(c_(k-1) - c_k))."""
    score, cuts = _pair(node, given, (0, 1), "one score, and a list of cuts")
    if cuts.is_constant and (np.diff(cuts.values) <= 0).any():
        raise Error("the cuts must increase", given[1].span, "for cuts that are learned, declare the param `ordered`")

    def of(op: str, *arrays: Array) -> Array:
        return elementwise(op, arrays, node.span)

    def part(array: Array, at: slice) -> Array:
        return array.pick(array.places()[:, at])

    below, above, lower, upper = of("-", cuts, score), of("-", score, cuts), slice(None, -1), slice(1, None)
    below, above = of("sigmoid", below), of("sigmoid", above)
    parts = [part(below, slice(1)), part(above, slice(-1, None))]
    if cuts.size > 1:
        gaps = of("negate", of("expm1", of("-", part(cuts, lower), part(cuts, upper))))
        parts.insert(1, of("*", part(below, upper), of("*", part(above, lower), gaps)))
    return values.concatenate(parts, node.span)


def _binomial(node: tree.Call, given: list[Given]) -> Array:
    """The probabilities of 0..n, as exp(log C(n, k) + k log p + (n - k) log(1 - p))."""
    trials, p = _pair(node, given, (0, 0), "a number of trials, and a probability")
    if not trials.is_constant or not 1 <= (n := float(values.uniform(trials))) <= limits.STATES or n % 1:
        hint = "where it varies, declare the variable as a `count`"
        raise Error("over states, the number of trials is a constant whole number above 0", given[0].span, hint)
    k, log_factorial, span = np.arange(n + 1), ELEMENTWISE["log_factorial"], node.span
    logs = values.numbers((log_factorial(n) - log_factorial(k) - log_factorial(n - k))[None])
    for power, base in ((k, p), (n - k, elementwise("not", [p], span))):
        term = elementwise("*", [values.numbers(power[None]), elementwise("log", [base], span)], span)
        term = elementwise("if", [values.numbers(power[None] > 0), term, values.number(0)], span)
        logs = elementwise("+", [logs, term], span)
    return elementwise("exp", [logs], span)


def _states(node: tree.Call, given: list[Given]) -> Array:
    """The distinct values of a column, in order, with numbers before names."""
    value, span = given[0]
    if value is UNKNOWN:
        raise Deferred
    cells = values.to_python(value) if values.is_plain(value) else None
    if not isinstance(cells, list) or not all(isinstance(cell, int | float | str | None) for cell in cells):
        raise Error(f"expected a column, but this is {values.describe(value)}", span, "write states(d.county)")
    spelt = {str(cell).lower() if isinstance(cell, bool) else cell for cell in cells if cell is not None}
    states = {state_named(c) if isinstance(c, str) else str(c) if c % 1 or abs(c) >= 1e15 else int(c) for c in spelt}
    return values.states(sorted(states, key=lambda state: (isinstance(state, str), state)), (len(states),))


FUNCTIONS = {
    **{
        name: MathFunction(f"{name}(x)", _elementwise)
        for name in ("exp", "log", "sqrt", "abs", "sin", "cos", "tanh", "sigmoid", "normal_cdf")
    },
    "softmax": MathFunction("softmax([a, b, c])", _softmax),
    "ordinal": MathFunction("ordinal(score, cuts)", _ordinal, 2),
    "binomial": MathFunction("binomial(n, p)", _binomial, 2),
    "states": MathFunction("states(d.column)", _states),
    "sum": MathFunction("sum([a, b, c])", _sum),
    "min": MathFunction("min(a, b) or min([a, b])", _extreme, None),
    "max": MathFunction("max(a, b) or max([a, b])", _extreme, None),
    "size": MathFunction("size(x) or size(x, axis)", _size, 2),
    "noisy_or": MathFunction("noisy_or(0.9 * A, 0.4 * B, leak = 0.01)", _noisy_or, None),
}
