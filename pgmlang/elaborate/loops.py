"""`for` and `where`, which multiply and filter the lanes of a scope."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from pgmlang import limits
from pgmlang.elaborate import values
from pgmlang.elaborate.evaluator import Evaluator
from pgmlang.elaborate.names import Beside
from pgmlang.elaborate.scope import Scope, each_group
from pgmlang.elaborate.values import UNKNOWN, Array, Deferred, Series, Split, Value
from pgmlang.errors import Error
from pgmlang.ir import expr as ex
from pgmlang.ir.arrays import ranks_within
from pgmlang.ir.data import Data
from pgmlang.syntax import tree


def expand(evaluator: Evaluator, clauses: Sequence[tree.Loop | tree.Filter]) -> list[Scope]:
    """Scopes that together have one lane for each round."""
    _require_few_rounds(evaluator, clauses)
    scopes = [evaluator.scope]
    for clause in clauses:
        expanded: list[Scope] = []
        rounds = 0
        for scope in scopes:
            for _, parts in each_group(scope, partial(_apply, evaluator, clause)):
                expanded += [part for part in parts if part.lanes]
                rounds += sum(part.lanes for part in parts)
                limits.require(rounds, limits.ELEMENTS, "rounds", clause.span)
        scopes = expanded
    return scopes


def _require_few_rounds(evaluator: Evaluator, clauses: Sequence[tree.Loop | tree.Filter]) -> None:
    """The first ranges that do not depend on one another can be counted before any is made."""
    rounds, bound = np.ones(evaluator.scope.lanes), set[str]()
    for clause in clauses if len(clauses) > 2 else ():
        if not isinstance(clause, tree.Loop) or not isinstance(clause.over, tree.Range) or not rounds.all():
            return
        if bound & tree.names_in(clause.over):
            return
        rounds = rounds * evaluator.bounds(clause.over)[1]
        limits.require(rounds.sum(), limits.ELEMENTS, "rounds", clause.span)
        bound.add(clause.name.text)


def _apply(outer: Evaluator, clause: tree.Loop | tree.Filter, scope: Scope) -> list[Scope]:
    evaluator = outer.within(scope)
    if isinstance(clause, tree.Filter):
        condition = values.as_truth(evaluator.constant(clause.condition, "`where`"), clause.span)
        if condition.shape:
            raise Error("`where` needs one condition, not an array", clause.span, "compare single elements")
        return [scope.take(np.flatnonzero(condition.broadcast(scope.lanes, ()).values))]

    if isinstance(clause.over, tree.Range):
        low, counts = (np.broadcast_to(part, scope.lanes) for part in evaluator.bounds(clause.over))
        limits.require(counts.sum(dtype=float), limits.ELEMENTS, "rounds", clause.span)
        owners, rounds = np.repeat(np.arange(scope.lanes), counts), ranks_within(counts)
        return [scope.take(owners).bind(clause.name.text, values.numbers(low[owners] + rounds), rounds)]

    over = evaluator.value(clause.over)
    if over is UNKNOWN:
        raise Deferred
    if isinstance(over, Series):
        over = [over]
    if isinstance(over, Data):
        over = [over.row(at) for at in range(over.rows)]
    if isinstance(over, list | dict):
        return [scope.bind(clause.name.text, item, np.full(scope.lanes, at)) for at, item in enumerate(over)]
    if not isinstance(over, Array) or not over.shape:
        hint = "write a range such as 1..N, a list, or an array of variables"
        if isinstance(over, Array) and over.is_variables:
            hint = "declare it as a series, var x[t], or as an array"
        raise Error(f"`for` cannot walk {values.describe(over)}", clause.over.span, hint)
    # An array of variables is walked one variable at a time, and one of numbers a row at a time.
    if over.is_variables and over.labels is not None:
        dims = over.labels.dims
        over = over.reshape((over.size // dims, dims) if over.labels.is_vector else (over.size,))
    length = over.shape[0]
    places = over.broadcast(scope.lanes, over.shape, clause.span)
    item = Array(places.expr, scope.lanes * length, over.shape[1:], over.labels, over.is_truth)
    owners, rounds = np.divmod(np.arange(scope.lanes * length), max(length, 1))
    return [scope.take(owners).bind(clause.name.text, item, rounds)]


def comprehension(evaluator: Evaluator, node: tree.Comprehension, beside: Beside | None) -> Value:
    lanes = evaluator.scope.lanes
    start = evaluator.within(evaluator.scope._replace(trail=np.arange(lanes)[:, None]))
    groups = [
        group
        for scope in expand(start, node.clauses)
        for group in each_group(scope, lambda inner: evaluator.within(inner).value(node.body, beside))
    ]
    if not groups:
        return values.stack([], node.span)
    if any(value is UNKNOWN for _, value in groups):
        raise Deferred
    trail = np.concatenate([scope.trail for scope, _ in groups])
    length = int(values.uniform(values.numbers(np.bincount(trail[:, 0], minlength=lanes))))
    ranks = np.arange(len(trail)) if len(groups) == 1 else np.argsort(np.lexsort(trail.T[::-1]))
    places = np.split(ranks, np.cumsum([scope.lanes for scope, _ in groups])[:-1])

    if all(isinstance(value, Array | int | float | str) for _, value in groups):
        arrays = [values.as_array(value, node.body.span) for _, value in groups]
        if values.are_alike(arrays):
            first, *_ = arrays = list(values.unify(arrays, node.span))
            limits.require(len(trail) * first.size, limits.ELEMENTS, "elements", node.span)
            limits.require(len(first.shape) + 1, limits.AXES, "axes", node.span)
            parts = [array.broadcast(len(at), first.shape).expr for array, at in zip(arrays, places, strict=True)]
            cells = [(at[:, None] * first.size + np.arange(first.size)).ravel() for at in places]
            expr = parts[0] if len(parts) == 1 or not first.size else ex.merge(parts, cells)
            return Array(expr, lanes, (length, *first.shape), first.labels, all(a.is_truth for a in arrays))
    if lanes > 1:
        raise Split(np.arange(lanes))
    items: list[Value] = [None] * length
    for (scope, value), at in zip(groups, places, strict=True):
        for lane, place in enumerate(at.tolist()):
            items[place] = value if scope.lanes == 1 else values.take_lanes(value, np.array([lane]))
    return None if all(item is None for item in items) else items
