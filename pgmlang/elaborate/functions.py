"""The functions that work on numbers and arrays, whether constant or over variables."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from pgmlang.elaborate import operators, values
from pgmlang.elaborate.arguments import refuse_query_parts, require_count, split_options
from pgmlang.elaborate.evaluator import Evaluator
from pgmlang.elaborate.values import UNKNOWN, Array, Deferred, Value, as_numbers, elementwise, reduce_last
from pgmlang.errors import Error, Span
from pgmlang.ir.data import Data
from pgmlang.syntax import tree


class Given(NamedTuple):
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


FUNCTIONS = {
    **{
        name: MathFunction(f"{name}(x)", _elementwise)
        for name in ("exp", "log", "sqrt", "abs", "sin", "cos", "tanh", "sigmoid")
    },
    "softmax": MathFunction("softmax([a, b, c])", _softmax),
    "sum": MathFunction("sum([a, b, c])", _sum),
    "min": MathFunction("min(a, b) or min([a, b])", _extreme, None),
    "max": MathFunction("max(a, b) or max([a, b])", _extreme, None),
    "size": MathFunction("size(x) or size(x, axis)", _size, 2),
    "noisy_or": MathFunction("noisy_or(0.9 * A, 0.4 * B, leak = 0.01)", _noisy_or, None),
}
