"""What expressions evaluate to.

A statement with `for` is evaluated once for all its rounds, each round a *lane*. Where lanes must agree
and do not, evaluation raises `Split`, and the loop tries again on each group that does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pgmlang import limits
from pgmlang.errors import Error, Span, listing
from pgmlang.ir import expr as ex
from pgmlang.ir.arrays import Floats, Ints
from pgmlang.ir.data import Data
from pgmlang.ir.domain import Domain, State, spell, state_named
from pgmlang.ir.model import STEP_SHIFT, Block


class Split(Exception):
    """A signal that lanes with different `keys` cannot be evaluated together."""

    def __init__(self, keys: NDArray[Any]) -> None:
        self.keys = keys


class Deferred(Exception):
    """A check has met a value that only running, or mending an earlier error, will give."""


class Unknown(Enum):
    UNKNOWN = "unknown"


UNKNOWN = Unknown.UNKNOWN


@dataclass(frozen=True)
class Namespace:
    """The `m` of `use ... as m`."""

    prefix: str


@dataclass(frozen=True)
class Step:
    """`t` or `t - 1`."""

    lag: int


@dataclass(frozen=True, eq=False)
class Series:
    """A series with no step chosen. In a query, step k of id i is the id `(k << STEP_SHIFT) + i`."""

    block: Block

    def copy(self, which: int) -> Array:
        block = self.block
        return Array(ex.Var(np.arange(block.size) + block.first + which * block.size), 1, block.shape, block.domain)

    def through(self, steps: int) -> Array:
        limits.require(steps * self.block.size, limits.VARIABLES, "variables", None)
        ids = (np.arange(1, steps + 1)[:, None] << STEP_SHIFT) + self.block.first + np.arange(self.block.size)
        return Array(ex.Var(ids.ravel()), 1, (steps, *self.block.shape), self.block.domain)


@dataclass(eq=False, slots=True)
class Array:
    """An array of `shape` in each lane, or one for all lanes. It may depend on variables.

    With `labels`, its elements are states, held as positions in that domain. `axes` are the domains that a
    param's axes were declared over.
    """

    expr: ex.Expr
    lanes: int = 1
    shape: tuple[int, ...] = ()
    labels: Domain | None = None
    is_truth: bool = False
    axes: tuple[Domain | None, ...] = ()

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_constant(self) -> bool:
        return isinstance(self.expr, ex.Const)

    @property
    def is_variables(self) -> bool:
        return isinstance(self.expr, ex.Var) and self.labels is not None

    @property
    def values(self) -> Floats:
        """(lanes, *shape), of a constant."""
        assert isinstance(self.expr, ex.Const)
        return self.expr.values.reshape(self.lanes, *self.shape)

    def places(self) -> Ints:
        """(lanes, *shape): each element's lane in `expr`."""
        return np.arange(self.lanes * self.size).reshape(self.lanes, *self.shape)

    def pick(self, places: Ints) -> Array:
        """The array whose (lanes, *shape) elements are those at these places."""
        return Array(ex.take(self.expr, places.ravel()), len(places), places.shape[1:], self.labels, self.is_truth)

    def broadcast(self, lanes: int, shape: tuple[int, ...], span: Span | None = None) -> Array:
        if (lanes, shape) == (self.lanes, self.shape):
            return self
        limits.require(lanes * prod(shape), limits.ELEMENTS, "elements", span)
        places = self.places().reshape(self.lanes, *[1] * (len(shape) - len(self.shape)), *self.shape)
        return self.pick(np.broadcast_to(places, (lanes, *shape)))

    def reshape(self, shape: tuple[int, ...]) -> Array:
        return replace(self, shape=shape, axes=())


# Queries give plain Python values. A list holds what no one array can, such as variables of mixed domains.
Value = Array | Series | Step | Namespace | Data | Unknown | dict[str, Any] | list[Any] | float | str | None


def numbers(values: NDArray[Any], is_truth: bool = False) -> Array:
    """A constant from (lanes, *shape) values."""
    return Array(ex.Const(values.astype(float, copy=False).ravel()), len(values), values.shape[1:], None, is_truth)


def number(value: float, is_truth: bool = False) -> Array:
    return Array(ex.constant(value, 1), is_truth=is_truth)


def states(items: Sequence[State], shape: tuple[int, ...]) -> Array:
    if all(isinstance(item, int) for item in items):
        return numbers(np.array(items).reshape(1, *shape))
    domain = Domain(tuple(dict.fromkeys(items)))
    return Array(ex.Const(np.array([domain.positions[item] for item in items], float)), 1, shape, domain)


_KINDS = {
    dict: "a table of named values", list: "a list", Data: "data", Namespace: "a template's group", str: "a state",
    Series: "a whole series", Step: "the time", type(None): "nothing",
}  # fmt: skip


def describe(value: Value) -> str:
    """What kind of thing it is, for a message."""
    if not isinstance(value, Array):
        return next((words for kind, words in _KINDS.items() if isinstance(value, kind)), "a number")
    if value.shape:
        return f"an array of {' x '.join(map(str, value.shape))}"
    if not value.is_constant:
        over = "params" if ex.has_params(value.expr) else "variables"
        return "a variable" if value.is_variables else f"an expression over {over}"
    return "true or false" if value.is_truth else "a state" if value.labels else "a number"


def as_array(value: Value, span: Span) -> Array:
    if isinstance(value, Array):
        return value
    if value is UNKNOWN:
        raise Deferred
    if isinstance(value, str):
        return states([state_named(value)], ())
    if isinstance(value, int | float):
        return number(value, isinstance(value, bool))
    if isinstance(value, list):
        if value and all(type(item) in (int, float) for item in value):
            return numbers(np.array([value]))
        if value and all(isinstance(item, str) for item in value):
            return states([state_named(item) for item in value], (len(value),))
        return stack([as_array(item, span) for item in value], span)
    hint = "pick one part with .name or [key]" if value is not None else "this gives no value to use"
    hint = "a series takes a step: x[t], x[t-1] or x[1]" if isinstance(value, Series | Step) else hint
    raise Error(f"expected a number, a state or an array, but this is {describe(value)}", span, hint)


def as_numbers(value: Value, span: Span) -> Array:
    """Integer states stand for themselves, true for 1 and false for 0."""
    array = as_array(value, span)
    if array.labels is None:
        return array
    table = array.labels.numbers
    expr = array.expr if np.array_equal(table, np.arange(len(table))) else ex.lookup(table, array.expr)
    if np.isnan(expr.values if isinstance(expr, ex.Const) else table).any():
        named = [spell(state) for state, n in zip(array.labels.states, table, strict=True) if np.isnan(n)]
        if array.is_constant:
            raise Error(f"expected a number, but this is the text {listing(named, 4)}", span, "write a number here")
        hint = f"compare it with a state, as in ({span.brief} == {named[0]})"
        raise Error(f"{span.brief} is not a number: its states are {listing(named)}", span, hint)
    return Array(expr, array.lanes, array.shape, None, set(array.labels.states) <= {"true", "false"})


def as_truth(value: Value, span: Span) -> Array:
    """A condition: true or false, or 1 or 0."""
    array = as_array(value, span)
    if array.is_truth:
        return array
    possible = array.labels.numbers if array.labels else array.values if array.is_constant else np.zeros(0)
    if not np.isin(possible, (0, 1)).all() or (array.labels and array.labels.dims):
        example = spell(array.labels.states[0]) if array.labels else "1"
        hint = f"compare it, as in {span.brief} == {example}"
        raise Error(f"expected true or false, but {span.brief} is {describe(array)} that is neither", span, hint)
    return Array(ex.apply("truth", as_numbers(array, span).expr), array.lanes, array.shape, None, True)


def as_positions(value: Value, domain: Domain, span: Span) -> Array:
    """The same as states of `domain`: NaN where it is not one."""
    array = as_array(value, span)
    if array.labels == domain:
        return array
    known = ~np.isnan(domain.numbers)
    order = np.flatnonzero(known)[np.argsort(domain.numbers[known])]

    def of_number(expr: ex.Expr) -> ex.Expr:
        if not len(order):
            return ex.apply("*", expr, ex.constant(np.nan, ex.lane_count(expr)))
        return ex.lookup(order.astype(float), expr, domain.numbers[order])

    if array.labels is None:
        return Array(of_number(array.expr), array.lanes, array.shape, domain)
    by_number = of_number(ex.Const(array.labels.numbers))
    assert isinstance(by_number, ex.Const)
    table = [domain.positions.get(s, n) for s, n in zip(array.labels.states, by_number.values, strict=True)]
    return Array(ex.lookup(np.array(table, float), array.expr), array.lanes, array.shape, domain)


def unify(arrays: Sequence[Array], span: Span, wanted: Domain | None = None) -> Sequence[Array]:
    """The arrays as all numbers, or as all states of one domain."""
    if all(array.labels == arrays[0].labels for array in arrays):
        return arrays
    if not any(array.labels and np.isnan(array.labels.numbers).any() for array in arrays):
        return [as_numbers(array, span) for array in arrays]
    all_states: list[State] = []
    for array in arrays:
        if array.labels is not None or (wanted is not None and not array.is_constant):
            all_states += (array.labels or wanted or Domain(())).states
        elif array.is_constant and not (array.values % 1).any():
            all_states += np.unique(array.values).astype(int).tolist()
        else:
            raise Error("this mixes numbers with named states", span, "make every part a number, or a state")
    domain = Domain(tuple(dict.fromkeys(all_states)))
    return [as_positions(array, domain, span) for array in arrays]


def stack(items: Sequence[Array], span: Span) -> Array:
    """Arrays of one shape, along a new first axis."""
    if not items:
        return numbers(np.zeros((1, 0)))
    for item in items:
        if item.shape != items[0].shape:
            message = f"this list holds both {describe(items[0])} and {describe(item)}"
            raise Error(message, span, "give every row the same length")
    shape = (len(items), *items[0].shape)
    limits.require(len(shape), limits.AXES, "axes", span)
    return concatenate(items, span).reshape(shape)


def concatenate(items: Sequence[Array], span: Span) -> Array:
    """All the elements, in one list."""
    lanes, ends = max(item.lanes for item in items), np.cumsum([item.size for item in items])
    limits.require(lanes * ends[-1], limits.ELEMENTS, "elements", span)
    items = unify(items, span)
    parts = [item.broadcast(lanes, item.shape).expr for item in items if item.size] or [items[0].expr]
    places = None
    if lanes > 1 and ends[-1]:
        grid = np.arange(lanes * ends[-1]).reshape(lanes, -1)
        places = [columns.ravel() for columns in np.split(grid, ends[:-1], axis=1) if columns.size]
    is_truth = all(item.is_truth for item in items)
    return Array(ex.merge(parts, places), lanes, (int(ends[-1]),), items[0].labels, is_truth)


def gather(items: list[Value], span: Span) -> Value:
    """A list as one array, if that loses nothing."""
    if any(item is UNKNOWN for item in items):
        return UNKNOWN
    if not all(isinstance(item, Array | int | float | str) for item in items):
        return items
    arrays = [as_array(item, span) for item in items]
    return stack(arrays, span) if are_alike(arrays) else items


def are_alike(arrays: Sequence[Array]) -> bool:
    """Whether they have one shape, and are all numbers, all given states, or all over one domain."""
    if any(array.shape != arrays[0].shape for array in arrays):
        return False
    return all(a.labels == arrays[0].labels for a in arrays) or all(a.is_constant and a.labels for a in arrays)


def aligned(arrays: Sequence[Array], span: Span) -> Sequence[Array]:
    """The arrays broadcast to the same lanes and shape."""
    lanes, shape = max(array.lanes for array in arrays), arrays[0].shape
    if any(array.shape != shape for array in arrays):
        try:
            shape = np.broadcast_shapes(*(array.shape for array in arrays))
        except ValueError:
            message = f"these do not fit together: {listing(map(describe, arrays))}"
            raise Error(message, span, "arrays work elementwise, so their shapes must match") from None
    return [array.broadcast(lanes, shape, span) for array in arrays]


def elementwise(op: str, arrays: Sequence[Array], span: Span, is_truth: bool = False) -> Array:
    arrays = aligned(arrays, span)
    return Array(ex.apply(op, *(a.expr for a in arrays)), arrays[0].lanes, arrays[0].shape, None, is_truth)


def reduce_last(op: str, array: Array) -> Array:
    """Combine along the last axis. Over no elements, `and` and `*` give 1, and the others 0."""
    shape, is_truth = array.shape[:-1], op in ("and", "or")
    if array.shape[-1] == 0:
        return numbers(np.full((1, *shape), op in ("and", "*")), is_truth)
    return Array(ex.reduce(op, array.expr, array.shape[-1]), array.lanes, shape, None, is_truth)


def uniform(array: Array) -> Floats:
    """A constant's one value, of its `shape`, which all lanes must share."""
    values = array.values
    if array.lanes > 1 and (values != values[0]).any():
        raise Split(values)
    return values[0, ...]


def take_lanes(value: Value, lanes: Ints) -> Value:
    if isinstance(value, list):
        return [take_lanes(item, lanes) for item in value]
    if isinstance(value, dict):
        return {key: take_lanes(item, lanes) for key, item in value.items()}
    if not isinstance(value, Array) or value.lanes == 1:
        return value
    limits.require(len(lanes) * value.size, limits.ELEMENTS, "elements", None)
    return value.pick((lanes[:, None] * value.size + np.arange(value.size)).reshape(len(lanes), *value.shape))


def kept(value: Value, span: Span) -> Value:
    """A value that is given a name. Reuse can double an expression's size each time, so that is bounded."""
    if isinstance(value, list | dict):
        limits.require(_item_count(value, {}), limits.ELEMENTS, "elements", span)
    pending = [item.expr for item in (value if isinstance(value, list) else [value]) if isinstance(item, Array)]
    nodes = 0
    while pending:
        pending += ex.operands(pending.pop())
        nodes += 1
        limits.require(nodes, limits.OPERATIONS, "or more operations", span, "give a part to a variable, with :=")
    return value


def _item_count(value: list[Any] | dict[str, Any], known: dict[int, int]) -> int:
    """A part that stands twice counts twice, but is walked once."""
    if id(value) not in known:
        items = value.values() if isinstance(value, dict) else value
        known[id(value)] = len(value) + sum(_item_count(item, known) for item in items if isinstance(item, list | dict))
    return known[id(value)]


def is_plain(value: Value) -> bool:
    """Whether it is free of variables."""
    if isinstance(value, list | dict):
        return all(map(is_plain, value.values() if isinstance(value, dict) else value))
    return value.is_constant if isinstance(value, Array) else not isinstance(value, Namespace | Series | Step)


def to_python(value: Value, lane: int = 0) -> Any:
    """A plain value in the shape that JSON prints."""
    if isinstance(value, list):
        return [to_python(item, lane) for item in value]
    if isinstance(value, dict):
        return {key: to_python(item, lane) for key, item in value.items()}
    if not isinstance(value, Array):
        return value.summary() if isinstance(value, Data) else value
    values = value.values[min(lane, value.lanes - 1), ...]
    if value.labels is not None:
        return np.array(value.labels.states, object)[values.astype(int)[None]].tolist()[0]
    if value.is_truth:
        return values.astype(bool).tolist()
    is_whole = (np.abs(values) < 2**53).all() and not (values % 1).any()
    return (values.astype(int) if is_whole else values).tolist()
