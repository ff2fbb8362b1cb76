"""`x[i, j]` and `result.field`."""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

from pgmlang import limits
from pgmlang.elaborate import values
from pgmlang.elaborate.evaluator import Evaluator
from pgmlang.elaborate.names import Beside
from pgmlang.elaborate.values import UNKNOWN, Array, Deferred, Series, Step, Value, as_numbers, elementwise
from pgmlang.errors import Error, Span, count, did_you_mean, listing
from pgmlang.ir import expr as ex
from pgmlang.ir.arrays import Ints
from pgmlang.ir.data import Data
from pgmlang.ir.domain import Domain
from pgmlang.ir.model import BEFORE, FIRST, NOW, STEP_SHIFT
from pgmlang.syntax import tree


def field(base: Value, name: str, span: Span) -> Value:
    if base is UNKNOWN:
        raise Deferred
    if isinstance(base, Data):
        if name in base.names and name not in ("rows", "columns"):
            limits.require(base.rows, limits.ELEMENTS, "elements", span)
            return base.column(name)
        base = {**dict.fromkeys(base.names), **base.summary()}
    if not isinstance(base, dict):
        raise Error(f"{values.describe(base)} has no field {name}", span, "only results and groups have fields")
    if name not in base:
        raise Error(f"there is no {name} here", span, did_you_mean(name, base, f"there are {listing(base)}"))
    value: Value = base[name]
    return value


def index(evaluator: Evaluator, node: tree.Index, beside: Beside | None) -> Value:
    base = evaluator.unexpanded(node.base, beside if isinstance(node.base, tree.List) else None)
    for at, item in enumerate(node.indices):
        if isinstance(base, Series):
            return _index_series(evaluator, base, node)
        if isinstance(base, list) and all(isinstance(one, Series) for one in base) and _is_step(evaluator, item):
            return [_index_series(evaluator, one, node) for one in base]
        if isinstance(base, dict) or (isinstance(base, Data) and isinstance(item, tree.String)):
            base = _by_key(evaluator, base, item)
        elif isinstance(base, Data) or (isinstance(base, list) and _is_one_number(evaluator, item)):
            length = base.rows if isinstance(base, Data) else len(base)
            place = _checked(evaluator, node, item, np.array([evaluator.integer(item, "an index")]), length)[0]
            base = base.row(place) if isinstance(base, Data) else base[place]
        else:
            return _index_array(evaluator, values.as_array(base, node.base.span), node, node.indices[at:])
    return base


def _by_key(evaluator: Evaluator, base: dict[str, Any] | Data, item: tree.Expr) -> Value:
    """A variable as the key chooses by its state."""
    if isinstance(item, tree.Name) and (
        (isinstance(base, dict) and item.text in base) or not evaluator.names.bound(item.text)
    ):
        return field(base, item.text, item.span)
    key = values.as_array(evaluator.value(item), item.span)
    if key.is_constant or key.labels is None or key.shape:
        return field(base, str(evaluator.state(item)), item.span)
    options = values.as_array([field(base, state, item.span) for state in key.labels.keys], item.span)
    inner = prod(options.shape[1:])
    shift = elementwise("*", [Array(key.expr, key.lanes), values.number(inner)], item.span)
    return _select(options, values.numbers(np.arange(inner).reshape(1, *options.shape[1:])), shift, item.span)


def _is_step(evaluator: Evaluator, item: tree.Expr) -> bool:
    return not isinstance(item, tree.Blank) and isinstance(evaluator.value(item), Step)


def _index_series(evaluator: Evaluator, series: Series, node: tree.Index) -> Array:
    item, rest, steps = node.indices[0], node.indices[1:], evaluator.context.steps
    step = (
        values.numbers(np.arange(1, (steps or 0) + 1)[None]) if isinstance(item, tree.Blank) else evaluator.value(item)
    )
    if steps is None:
        if not isinstance(step, Step) and (isinstance(item, tree.Blank) or evaluator.integer(item, "a step") != 1):
            raise Error("a declaration's step is t, t-1 or 1", item.span, "a series has one table for all later steps")
        copy = (NOW, BEFORE)[step.lag] if isinstance(step, Step) else FIRST
        return _index_array(evaluator, series.copy(copy), node, rest)
    if isinstance(step, Step):
        hint = f"write {node.base.span.brief}[3], or the bare name for all"
        raise Error("a query needs the number of a step", item.span, hint)
    numbers, within = values.as_array(step, item.span), _index_array(evaluator, series.copy(NOW), node, rest)
    if not numbers.is_constant or not isinstance(within.expr, ex.Var):
        raise Error("a part of a series cannot depend on a variable", node.span, "use a number, a const or an index")
    chosen = 1 + _checked(evaluator, node, item, evaluator.whole(numbers, item.span, "a step"), limits.VARIABLES)
    ids = (chosen.reshape(len(chosen), -1, 1) << STEP_SHIFT) + within.expr.ids.reshape(within.lanes, 1, -1)
    return Array(ex.Var(ids.ravel()), len(ids), chosen.shape[1:] + within.shape, within.labels)


def _is_one_number(evaluator: Evaluator, item: tree.Expr) -> bool:
    array = None if isinstance(item, tree.Blank) else values.as_array(evaluator.value(item), item.span)
    return array is not None and array.is_constant and not array.shape


def _checked(evaluator: Evaluator, node: tree.Index, item: tree.Expr, indices: Ints, length: int) -> Ints:
    """Indices from 1 as places from 0."""
    if (outside := (indices < 1) | (indices > length)).any():
        place = tuple(np.argwhere(outside)[0])
        message = f"index {indices[place]} is outside 1..{length}{evaluator.scope.when(int(place[0]))}"
        raise Error(message, item.span, f"{node.base.span.brief} counts from 1, and a range includes both ends")
    return indices - 1


def _index_array(evaluator: Evaluator, base: Array, node: tree.Index, items: tuple[tree.Expr, ...]) -> Array:
    """A number takes its axis away; a list, a range or `_` keeps it; a variable chooses by its state."""
    if len(items) > len(base.shape):
        _subscript(evaluator, node, items[0], None) if not base.shape and not isinstance(items[0], tree.Blank) else None
        name = node.base.span.brief
        if not base.shape:
            raise Error(f"{name} is {values.describe(base)}, not an array", node.span, "leave out the [ ]")
        message = f"{name} takes {count(len(base.shape), 'subscript')}, not {len(items)}"
        raise Error(message, node.span, f"it is {values.describe(base)}")
    places: Ints = np.zeros(1, np.int64)
    shift: Array | None = None
    axes: list[Domain | None] = []
    for axis, length in enumerate(base.shape):
        item, stride = (items[axis] if axis < len(items) else None), prod(base.shape[axis + 1 :])
        over = base.axes[axis] if base.axes else None
        if item is None or isinstance(item, tree.Blank):
            along = np.arange(length)[None]
            axes.append(over)
        elif (subscript := _subscript(evaluator, node, item, over)).is_constant:
            whole = subscript.values.astype(np.int64) + 1 if over else evaluator.whole(subscript, item.span, "an index")
            along = _checked(evaluator, node, item, whole, length)
            axes += [None] * len(subscript.shape)
        else:
            position = (
                Array(subscript.expr, subscript.lanes)
                if over and not subscript.shape
                else _position(subscript, item, length)
            )
            step = elementwise("*", [position, values.number(stride)], item.span)
            shift = step if shift is None else elementwise("+", [shift, step], item.span)
            continue
        size = max(len(places), len(along)) * prod(places.shape[1:]) * prod(along.shape[1:])
        limits.require(size, limits.ELEMENTS, "elements", node.span)
        along = along.reshape(len(along), *[1] * (places.ndim - 1), *along.shape[1:])
        places = places.reshape(places.shape + (1,) * (along.ndim - places.ndim)) + along * stride
    if shift is None and base.lanes > 1:
        places = places + (np.arange(base.lanes) * base.size).reshape(-1, *[1] * (places.ndim - 1))
    picked = base.pick(places) if shift is None else _select(base, values.numbers(places), shift, node.span)
    picked.axes = tuple(axes) if base.axes else ()
    return picked


def _subscript(evaluator: Evaluator, node: tree.Index, item: tree.Expr, over: Domain | None) -> Array:
    """On an axis declared over some states, the position of the state."""
    name = node.base.span.brief
    if over is None:
        value = evaluator.value(item)
        if isinstance(value, Step):
            base = evaluator.value(node.base)
            if isinstance(base, Array) and isinstance(
                base.expr, ex.Var
            ):  # by its own name, and not a template's for it
                name = evaluator.context.builder.variables().name(int(base.expr.ids[0])).partition("[")[0]
            raise Error(
                f"{name} is not a series", node.span, f"declare it with the time as its first axis: var {name}[t]"
            )
        return values.as_array(value, item.span)
    beside = Beside(f"this axis of {name}", over)
    array = values.as_array(evaluator.value(item, beside), item.span)
    if array.is_constant:
        return evaluator.require_states(array, beside, item.span)
    for state in [state for state in (array.labels.states if array.labels else ()) if state not in over.positions][:1]:
        raise beside.lacks(state, item.span, f", which {item.span.brief} has")
    return values.as_positions(array, over, item.span)


def _position(variable: Array, item: tree.Expr, length: int) -> Array:
    name = item.span.brief
    if ex.has_params(variable.expr):
        raise Error("a param cannot be an index", item.span, "use a number, a const or a variable")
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
    cells = base.expr.index if isinstance(base.expr, ex.Theta) else base.expr
    if isinstance(cells, ex.Const):
        origins = values.numbers(np.arange(base.lanes) * base.size)
        at = elementwise("+", [elementwise("+", [places, origins], span), shift], span)
        selected = ex.lookup(cells.values, at.expr)
        return Array(
            selected if base.is_constant else ex.Theta(selected), at.lanes, at.shape, base.labels, base.is_truth
        )
    at = elementwise("+", [places, shift], span)
    is_it = elementwise("==", [at.reshape((*at.shape, 1)), values.numbers(np.arange(base.size)[None])], span)
    total = values.reduce_last("+", elementwise("if", [is_it, base.reshape((base.size,)), values.number(0)], span))
    return Array(total.expr, total.lanes, total.shape, base.labels, base.is_truth)
