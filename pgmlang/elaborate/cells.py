"""Reads the right side of a table or a factor: a nested list, rows by name, or an expression."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from pgmlang import limits
from pgmlang.elaborate import operators, values
from pgmlang.elaborate.distributions import read_distribution
from pgmlang.elaborate.evaluator import Evaluator
from pgmlang.elaborate.names import Beside
from pgmlang.elaborate.values import Array, Value
from pgmlang.errors import Error, Span, count, listing
from pgmlang.ir.domain import spell
from pgmlang.syntax import tree

_NESTED = tree.List | tree.Numbers | tree.NamedRows


def read_cells(evaluator: Evaluator, node: tree.Expr, axes: Sequence[Beside], is_whole: bool = True) -> Array:
    """Numbers whose shape is that of the last few axes. If `is_whole`, a plain list must cover all."""
    is_numeric = bool(axes and axes[-1].leaf)
    if isinstance(node, tree.NamedRows):
        # In a branch of `if`, named numbers are for the innermost axes, as a list there would be.
        is_innermost = not is_whole and not is_numeric and not any(isinstance(row.value, _NESTED) for row in node.rows)
        return _rows(evaluator, node, axes[-len(node.rows[0].keys) :] if is_innermost else axes)
    if isinstance(node, tree.Choice):
        chosen = operators.choice(evaluator, node, lambda branch: read_cells(evaluator, branch, axes, False))
        return _fitted(chosen, axes, node.span, is_whole and not is_numeric)
    items = node.items if isinstance(node, tree.List) and is_whole and axes else ()
    is_nested = len(axes) > 1 if is_numeric else any(isinstance(item, _NESTED) for item in items)
    if is_nested and items and len(items) == len(axes[0].domain):
        rest = tuple(len(axis.domain) for axis in axes[1:])
        rows = [_row(evaluator, item, axes[1:]) for item in items]
        return values.stack([row.broadcast(row.lanes, rest, node.span) for row in rows], node.span)
    if is_numeric:
        return read_distribution(evaluator, node, axes)
    return _fitted(evaluator.value(node), axes, node.span, is_whole)


def _fitted(value: Value, axes: Sequence[Beside], span: Span, is_whole: bool) -> Array:
    if isinstance(value, dict) and axes:
        if not is_whole and all(not isinstance(v, dict | list) and not getattr(v, "shape", ()) for v in value.values()):
            axes = axes[-1:]
        axis = axes[0]
        for key in sorted(value.keys() - axis.domain.keys):
            raise axis.lacks(key, span)
        for key in sorted(set(axis.domain.keys) - value.keys()):
            raise Error(f"there is no value for {axis.name} = {key}", span, "give one for every state")
        return values.stack([_fitted(value[key], axes[1:], span, True) for key in axis.domain.keys], span)
    array = values.as_numbers(value, span)
    shape, rank = tuple(len(axis.domain) for axis in axes), len(array.shape)
    must_cover = is_whole and array.is_constant and rank > 0
    if array.shape == (shape if must_cover else shape[len(shape) - rank :]):
        for axis, over in zip(reversed(axes), reversed(array.axes), strict=False):
            if over is not None and over != axis.domain:
                hint = f"declare the param's axis over {axis.name}, or index it: T[..., {axis.name}]"
                raise Error(f"this has an axis over other states than those of {axis.name}", span, hint)
        return array
    if not axes:
        hint = "a table for one state, such as P(A = yes | B), has one number for each setting of the parents"
        raise Error(f"expected one number, but this is {values.describe(array)}", span, hint)
    if len(axes) == rank == 1:
        message = f"{axes[0].name} has {count(shape[0], 'state')}, but this list has {count(array.size, 'number')}"
        raise Error(message, span, f"give one for each of {listing(map(spell, axes[0].domain.states))}, in that order")
    message = f"expected an array of {' x '.join(map(str, shape))}, but this is {values.describe(array)}"
    hint = f"nest the lists by {listing(axis.name for axis in axes)}, outermost first"
    raise Error(message, span, f"{hint}; to pair the elements of arrays, use `for`" if "[" in axes[0].name else hint)


def _row(evaluator: Evaluator, node: tree.Expr, axes: Sequence[Beside]) -> Array:
    array = read_cells(evaluator, node, axes)
    if axes and array.is_constant and not array.shape:
        name, domain = axes[-1][:2]
        hint = f"give a list; or, for one state's probability, begin P({name} = {spell(domain.states[0])} | ...)"
        raise Error(f"expected a number for each state of {axes[0].name}, but this is one number", node.span, hint)
    return array


def _rows(evaluator: Evaluator, node: tree.NamedRows, axes: Sequence[Beside]) -> Array:
    depth = len(node.rows[0].keys)
    depth = min(depth, len(axes) - 1) if axes and axes[-1].leaf else depth
    keyed, rest = axes[:depth], tuple(len(axis.domain) for axis in axes[depth:])
    shape = tuple(len(axis.domain) for axis in keyed)
    limits.require(prod(shape) * prod(rest), limits.ELEMENTS, "table cells", node.span, "write it as an expression")
    limits.require(len(axes), limits.AXES, "axes", node.span, "write it as an expression")
    row_of, row_values = np.full(shape, -1), []
    for number, row in enumerate(node.rows):
        if len(row.keys) != len(keyed):
            wanted = f"a state for each of {listing(a.name for a in keyed)}" if keyed else "one number, with no key"
            raise Error(f"this row has {count(len(row.keys), 'key')}, not {len(keyed)}", row.span, f"give {wanted}")
        matched = np.ix_(*(_matches(evaluator, key, axis) for key, axis in zip(row.keys, keyed, strict=True)))
        taken = row_of[matched]
        if (taken >= 0).all():
            error = Error("this row can never match", row.span, "the first match wins: remove it, or move it up")
            raise error.note("this row matches first", node.rows[taken.flat[0]].span) if taken.size else error
        row_of[matched] = np.where(taken < 0, number, taken)
        row_values.append(_row(evaluator, row.value, axes[depth:]))
    if (row_of < 0).any():
        missing = zip(keyed, np.argwhere(row_of < 0)[0], strict=True)
        setting = [f"{axis.name} = {spell(axis.domain.states[at])}" for axis, at in missing]
        hint = f"add one, or end with a row for everything else: {', '.join('_' * depth)}: ..."
        raise Error(f"there is no row for {listing(setting)}", node.span, hint)
    stacked = values.stack([array.broadcast(array.lanes, rest, node.span) for array in row_values], node.span)
    return stacked.pick(stacked.places()[:, row_of])


def _matches(evaluator: Evaluator, key: tree.Expr, axis: Beside) -> list[int]:
    if isinstance(key, tree.Blank):
        return list(range(len(axis.domain)))
    return [int(at) for at in values.uniform(evaluator.positions(key, axis)).flat]


def locate(evaluator: Evaluator, node: tree.Expr, axes: Sequence[Beside], states: Sequence[int]) -> Span:
    """The innermost row or list that gave the cell at these states."""
    if isinstance(node, tree.List) and states and len(node.items) == len(axes[0].domain):
        return locate(evaluator, node.items[states[0]], axes[1:], states[1:])
    for row in node.rows if isinstance(node, tree.NamedRows) else ():
        depth = len(row.keys)
        pairs = zip(row.keys, axes, states, strict=False)
        if depth <= len(states) and all(state in _matches(evaluator, key, axis) for key, axis, state in pairs):
            return locate(evaluator, row.value, axes[depth:], states[depth:])
    return node.span
