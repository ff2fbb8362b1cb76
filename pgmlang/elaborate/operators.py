"""Arithmetic, logic, comparisons and `if`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pgmlang import limits
from pgmlang.elaborate import values
from pgmlang.elaborate.evaluator import Evaluator
from pgmlang.elaborate.names import Beside
from pgmlang.elaborate.values import UNKNOWN, Array, Step, Value, as_array, as_numbers, as_truth, elementwise
from pgmlang.errors import Error, Span
from pgmlang.ir import expr as ex
from pgmlang.ir.domain import state_named
from pgmlang.syntax import tree

_LONG_CHAIN = 8


def unary(evaluator: Evaluator, node: tree.Unary) -> Array:
    operand = evaluator.value(node.operand)
    if node.op == "not":
        return elementwise("not", [as_truth(operand, node.operand.span)], node.span, is_truth=True)
    array = replace(as_numbers(operand, node.operand.span), is_truth=False)
    return elementwise("negate", [array], node.span) if node.op == "-" else array


def chain(evaluator: Evaluator, node: tree.Chain) -> Array | Step:
    if node.ops[0] in ("and", "or"):
        return _logic(evaluator, node)
    terms = [evaluator.value(operand) for operand in node.operands]
    if isinstance(terms[0], Step):
        if terms[0].lag or node.ops != ("-",) or evaluator.integer(node.operands[1], "a lag") != 1:
            hint = "for a longer memory, add a series that copies the last step: before[t] := x[t-1]"
            raise Error("a step is t, t-1 or 1", node.span, hint)
        return Step(1)
    arrays = [as_numbers(value, operand.span) for value, operand in zip(terms, node.operands, strict=True)]
    if len(arrays) > _LONG_CHAIN and (set(node.ops) <= {"+", "-"} or set(node.ops) == {"*"}):
        signed = zip(("+", *node.ops), arrays, strict=True)
        arrays = [elementwise("negate", [a], node.span) if op == "-" else a for op, a in signed]
        return evaluator.defined(combine("*" if node.ops[0] == "*" else "+", arrays, node.span), node.span)
    total = arrays[0]
    for op, array in zip(node.ops, arrays[1:], strict=True):
        operands = [total, array]
        total = _matmul(total, array, node.span) if op == "@" else elementwise(op, operands, node.span)
        if op != "/" and _has_infinity(total) and not any(map(_has_infinity, operands)):
            raise Error(f"{node.span.brief} is too large for a number", node.span, "the limit is about 1e308")
    return evaluator.defined(total, node.span)


def _has_infinity(array: Array) -> bool:
    return array.is_constant and bool(np.isinf(array.values).any())


def combine(op: str, arrays: list[Array], span: Span) -> Array:
    """One operator over many arrays, as a flat reduction and not a deep tree."""
    stacked = values.stack(values.aligned(arrays, span), span)
    if len(stacked.shape) > 1:
        stacked = stacked.pick(np.moveaxis(stacked.places(), 1, -1))
    return values.reduce_last(op, stacked)


def _logic(evaluator: Evaluator, node: tree.Chain) -> Array:
    op = node.ops[0]
    arrays: list[Array] = []
    for operand in node.operands:
        array = as_truth(evaluator.value(operand), operand.span)
        # What a constant settles is not evaluated: `i > 1 and x[i - 1] == 0`.
        is_settling = array.is_constant and not array.shape and operand is not node.operands[-1]
        if is_settling and not arrays and values.uniform(array) == (op == "or"):
            return array
        if not is_settling or arrays:
            arrays.append(array)
    return combine(op, arrays, node.span)


def _matmul(left: Array, right: Array, span: Span) -> Array:
    """sum over k of left[.., k] * right[k, ..], for vectors and matrices."""
    if not (1 <= len(left.shape) <= 2 and 1 <= len(right.shape) <= 2) or left.shape[-1] != right.shape[0]:
        message = f"@ cannot multiply {values.describe(left)} by {values.describe(right)}"
        raise Error(message, span, "the last length on the left must equal the first on the right")
    inner, shape = left.shape[-1], left.shape[:-1] + right.shape[1:]
    rows, columns = (left.shape[0] if left.shape[1:] else 1), (right.shape[1] if right.shape[1:] else 1)
    limits.require(max(left.lanes, right.lanes) * rows * columns, limits.ELEMENTS, "elements", span)
    if left.is_constant and right.is_constant:
        with np.errstate(all="ignore"):
            product = left.values.reshape(-1, rows, inner) @ right.values.reshape(-1, inner, columns)
        return values.numbers(product.reshape(len(product), *shape))
    right = right.pick(right.places().reshape(right.lanes, inner, columns).swapaxes(1, 2))
    terms = elementwise("*", [left.reshape((rows, 1, inner)), right], span)
    return values.reduce_last("+", terms).reshape(shape)


def comparison(evaluator: Evaluator, node: tree.Comparison) -> Array:
    left, right = sides(evaluator, node.left, node.right)
    if evaluator.context.compared is not None:
        evaluator.context.compared.extend([(node.left, left), (node.right, right)])
    if node.op == "in":
        return _membership(left, right, node)
    if node.op in ("==", "!="):
        return equality(node.op, as_array(left, node.left.span), as_array(right, node.right.span), node.span)
    pair = [as_numbers(left, node.left.span), as_numbers(right, node.right.span)]
    return elementwise(node.op, pair, node.span, is_truth=True)


def sides(evaluator: Evaluator, left: tree.Expr, right: tree.Expr) -> tuple[Value, Value]:
    """Both sides of a comparison, where either may name a state of the other."""
    if isinstance(left, tree.Name | tree.String) and not _is_defined(evaluator, left):
        if not isinstance(right, tree.Name) or _is_defined(evaluator, right):
            other = evaluator.value(right)
            return _next_to(evaluator, left, other, right.span), other
        return evaluator.value(left), evaluator.value(right)
    first = evaluator.value(left)
    second = _next_to(evaluator, right, first, left.span)
    if isinstance(left, tree.Name) and isinstance(second, Array) and not second.is_constant:
        _next_to(evaluator, left, second, right.span)  # in case the left is ambiguous
    return first, second


def _is_defined(evaluator: Evaluator, node: tree.Name | tree.String) -> bool:
    return isinstance(node, tree.Name) and evaluator.names.may_exist(node.text)


def _next_to(evaluator: Evaluator, node: tree.Expr, other: Value, other_span: Span) -> Value:
    if other is UNKNOWN:
        return UNKNOWN
    if isinstance(other, Array) and other.labels is not None and not other.is_constant:
        return evaluator.value(node, Beside(other_span.brief, other.labels))
    is_state = isinstance(other, str) or (isinstance(other, Array) and other.labels is not None)
    is_free_name = isinstance(node, tree.Name) and not _is_defined(evaluator, node)
    if is_state and is_free_name and _is_some_state(evaluator, node):
        return values.states([state_named(node.span.text.strip("`"))], ())
    return evaluator.value(node)


def _is_some_state(evaluator: Evaluator, node: tree.Expr) -> bool:
    """A state that a query gave has no variable beside it, so any variable's state may be named."""
    blocks = evaluator.context.builder.blocks.values()
    return isinstance(node, tree.Name) and any(node.text in block.domain.positions for block in blocks)


def equality(op: str, left: Array, right: Array, span: Span) -> Array:
    for one, other in ((left, right), (right, left)):
        if one.labels is None or one.is_constant or not np.isnan(one.labels.numbers).all():
            continue
        if other.labels is None or one.labels.positions.keys().isdisjoint(other.labels.states):
            hint = f"states go by name, never by position: {one.labels.suggest(0)}"
            raise Error("the two sides can never be equal", span, hint)
    pair = []
    for array, other in ((left, right), (right, left)):
        if array.labels is not None and other.labels is None:
            as_number = np.nan_to_num(array.labels.numbers, nan=np.inf)  # a name equals no number
            array = Array(ex.lookup(as_number, array.expr), array.lanes, array.shape)
        pair.append(array)
    return elementwise(op, values.unify(pair, span), span, is_truth=True)


def _membership(item: Value, collection: Value, node: tree.Comparison) -> Array:
    if isinstance(collection, dict):
        collection = list(collection)
    one, many = as_array(item, node.left.span), as_array(collection, node.right.span)
    if not many.shape:
        hint = "write a set, a list or a range after `in`; to compare with one value, write =="
        raise Error(f"`in` needs several values, but this is {values.describe(many)}", node.right.span, hint)
    if many.size == 0:
        return values.numbers(np.zeros((1, *one.shape)), is_truth=True)
    return values.reduce_last("or", equality("==", one.reshape((*one.shape, 1)), many.reshape((many.size,)), node.span))


def choice(
    evaluator: Evaluator,
    node: tree.Choice,
    branch: Callable[[tree.Expr], Value],
    beside: Beside | None = None,
) -> Value:
    """`if`. A constant condition leaves the other branch unevaluated."""
    condition = as_truth(evaluator.value(node.condition), node.condition.span)
    if condition.is_constant and not condition.shape:
        return branch(node.then if values.uniform(condition) else node.otherwise)
    branches = [(branch(part), part.span) for part in (node.then, node.otherwise)]
    then, otherwise = values.unify([as_array(*part) for part in branches], node.span, beside and beside.domain)
    chosen = elementwise("if", [condition, then, otherwise], node.span, then.is_truth and otherwise.is_truth)
    return replace(chosen, labels=then.labels)
