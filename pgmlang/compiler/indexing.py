"""`x[i, j]` and `result.field`."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING

import numpy as np

from pgmlang import limits
from pgmlang.compiler import values
from pgmlang.compiler.values import UNKNOWN, Array, Deferred, Value, as_numbers, elementwise
from pgmlang.errors import Error, Span, count, did_you_mean, listing
from pgmlang.ir import expr as ex
from pgmlang.ir.arrays import Ints
from pgmlang.ir.data import Data
from pgmlang.syntax import tree

if TYPE_CHECKING:
    from pgmlang.compiler.evaluator import Evaluator


def field(base: Value, name: str, span: Span) -> Value:
    if base is UNKNOWN:
        raise Deferred
    if isinstance(base, Data):
        base = {name: base.column(name)} if name in base.columns else {**dict.fromkeys(base.columns), **base.summary()}
    if not isinstance(base, dict):
        raise Error(f"{values.describe(base)} has no field {name}", span, "only results and groups have fields")
    if name not in base:
        raise Error(f"there is no {name} here", span, did_you_mean(name, base, f"there are {listing(base)}"))
    found: Value = base[name]
    return found


def index(evaluator: Evaluator, node: tree.Index) -> Value:
    base = evaluator.value(node.base)
    for at, item in enumerate(node.indices):
        if isinstance(base, dict):
            is_key = isinstance(item, tree.Name) and (item.text in base or not evaluator.names.bound(item.text))
            key = item.text if isinstance(item, tree.Name) and is_key else str(evaluator.state(item))
            base = field(base, key, item.span)
        elif isinstance(base, Data) or (isinstance(base, list) and _is_one_number(evaluator, item)):
            length = base.rows if isinstance(base, Data) else len(base)
            place = _checked(evaluator, node, item, np.array([evaluator.integer(item, "an index")]), length)[0]
            base = base.row(place) if isinstance(base, Data) else base[place]
        else:
            return _index_array(evaluator, values.as_array(base, node.base.span), node, node.indices[at:])
    return base


def _is_one_number(evaluator: Evaluator, item: tree.Expr) -> bool:
    found = None if isinstance(item, tree.Blank) else values.as_array(evaluator.value(item), item.span)
    return found is not None and found.is_constant and not found.shape


def _checked(evaluator: Evaluator, node: tree.Index, item: tree.Expr, found: Ints, length: int) -> Ints:
    """Indices from 1 as places from 0."""
    if (outside := (found < 1) | (found > length)).any():
        place = tuple(np.argwhere(outside)[0])
        message = f"index {found[place]} is outside 1..{length}{evaluator.scope.when(int(place[0]))}"
        raise Error(message, item.span, f"{node.base.span.brief} counts from 1, and a range includes both ends")
    return found - 1


def _index_array(evaluator: Evaluator, base: Array, node: tree.Index, items: tuple[tree.Expr, ...]) -> Array:
    """A number takes its axis away; a list, a range or `_` keeps it; a variable chooses by its state."""
    if len(items) > len(base.shape):
        name = node.base.span.brief
        if not base.shape:
            raise Error(f"{name} is {values.describe(base)}, not an array", node.span, "leave out the [ ]")
        message = f"{name} takes {count(len(base.shape), 'subscript')}, not {len(items)}"
        raise Error(message, node.span, f"it is {values.describe(base)}")
    places: Ints = np.zeros(1, np.int64)
    shift: Array | None = None
    for axis, length in enumerate(base.shape):
        item, stride = (items[axis] if axis < len(items) else None), prod(base.shape[axis + 1 :])
        if item is None or isinstance(item, tree.Blank):
            along = np.arange(length)[None]
        elif (found := values.as_array(evaluator.value(item), item.span)).is_constant:
            along = _checked(evaluator, node, item, evaluator.whole(found, item.span, "an index"), length)
        else:
            step = elementwise("*", [_position(found, item, length), values.number(stride)], item.span)
            shift = step if shift is None else elementwise("+", [shift, step], item.span)
            continue
        size = max(len(places), len(along)) * prod(places.shape[1:]) * prod(along.shape[1:])
        limits.require(size, limits.ELEMENTS, "elements", node.span)
        along = along.reshape(len(along), *[1] * (places.ndim - 1), *along.shape[1:])
        places = places.reshape(places.shape + (1,) * (along.ndim - places.ndim)) + along * stride
    if shift is not None:
        return _select(base, values.numbers(places), shift, node.span)
    if base.lanes > 1:
        places = places + (np.arange(base.lanes) * base.size).reshape(-1, *[1] * (places.ndim - 1))
    return base.pick(places)


def _position(variable: Array, item: tree.Expr, length: int) -> Array:
    name = item.span.brief
    if variable.shape:
        raise Error("only one variable at a time can be an index", item.span, "write [T[v] for v in x]")
    if variable.is_variables and variable.labels is not None:
        states = variable.labels.states
        if not all(isinstance(state, int) and 1 <= state <= length for state in states):
            message = f"{name} cannot index an axis of 1..{length}: its states are {listing(states)}"
            hint = f"write {name} + 1" if set(states) == set(range(length)) else "give a row for each state by name"
            raise Error(message, item.span, hint)
    return elementwise("position", [as_numbers(variable, item.span), values.number(length)], item.span)


def _select(base: Array, places: Array, shift: Array, span: Span) -> Array:
    """The elements at `places + shift` of each lane's array, where `shift` depends on variables."""
    if base.is_constant:
        origins = values.numbers(np.arange(base.lanes) * base.size)
        at = elementwise("+", [elementwise("+", [places, origins], span), shift], span)
        return Array(ex.lookup(base.values.ravel(), at.expr), at.lanes, at.shape, base.labels, base.is_truth)
    at = elementwise("+", [places, shift], span)
    is_it = elementwise("==", [at.reshape((*at.shape, 1)), values.numbers(np.arange(base.size)[None])], span)
    total = values.reduce_last("+", elementwise("if", [is_it, base.reshape((base.size,)), values.number(0)], span))
    return Array(total.expr, total.lanes, total.shape, base.labels, base.is_truth)
