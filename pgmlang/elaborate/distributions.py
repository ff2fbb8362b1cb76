"""Reads `normal(...)` and `normal_wishart(...)` as one axis of numbers, so that tables can hold them."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from pgmlang.elaborate import values
from pgmlang.elaborate.arguments import refuse_query_parts, split_options
from pgmlang.elaborate.evaluator import Evaluator
from pgmlang.elaborate.names import Beside
from pgmlang.elaborate.values import Array, elementwise
from pgmlang.errors import Error, count
from pgmlang.ir import expr as ex
from pgmlang.ir.domain import Domain
from pgmlang.syntax import tree

_USAGE = {
    "normal": "write normal(mean, sd = 1), or normal(mean, cov = ...) for a vector",
    "normal_wishart": "write normal_wishart(mean = ..., scale = ..., count = 1, dof = 4), each part optional",
}


def gaussian_axis(name: str, dims: int, leaf: str) -> Beside:
    """The axis that holds the numbers of `normal` or `normal_wishart` for d components."""
    return Beside(name, Domain(tuple(range(dims + dims * dims + 2 * (leaf != "normal")))), True, leaf)


def _options(node: tree.Expr, name: str, leaf: str) -> dict[str, tree.Expr]:
    if not isinstance(node, tree.Call) or node.name.text != leaf:
        raise Error(f"{name} is real, so this must be a {leaf}", node.span, _USAGE[leaf])
    refuse_query_parts(node)
    plain, named = split_options(node, ("mean", "sd", "cov") if leaf == "normal" else ("mean", "scale", "count", "dof"))
    means = len(plain) + ("mean" in named)
    if means > 1 or (leaf == "normal" and (means, len(named) + len(plain)) != (1, 2)):
        raise Error(f"{leaf} takes a mean, and its spread by name", node.span, _USAGE[leaf])
    return named | dict(zip(["mean"], plain, strict=False))


def read_gaussian(evaluator: Evaluator, node: tree.Expr, axes: Sequence[Beside]) -> Array:
    """Each part may be one number, or have the components' axes; and before those, the last few parents' axes."""
    *parents, (name, numbers, _, leaf) = axes
    d, named, span = int(np.sqrt(len(numbers) - 2 * (leaf != "normal"))), _options(node, name, leaf), node.span
    outer = tuple(len(axis.domain) for axis in parents)

    def part(option: str, inner: tuple[int, ...]) -> Array:
        given = named.get(option)
        array = values.number(np.nan) if given is None else values.as_numbers(evaluator.value(given), given.span)
        if len(inner) == 2 and not array.shape:
            array = elementwise("*", [array, values.numbers(np.eye(d)[None])], span)
        has_inner = array.shape[max(0, len(array.shape) - len(inner)) :] == inner
        lead = array.shape[: len(array.shape) - len(inner)] if has_inner else array.shape
        if lead != outer[len(outer) - len(lead) :] or (lead and not has_inner and d > 1):
            message = f"the {option} of {name} cannot be {values.describe(array)}"
            raise Error(message, (given or node).span, f"it has {count(d, 'component')}; give one for each")
        array = array.reshape((*lead, prod(inner) if has_inner else 1))
        return array.broadcast(array.lanes, (*lead, prod(inner)), span)

    if "sd" in named:
        variances = elementwise("^", [elementwise("positive", [part("sd", (d,))], span), values.number(2)], span)
        repeated = variances.pick(np.repeat(variances.places(), d, axis=-1))
        matrix = elementwise("*", [repeated, values.numbers(np.eye(d).reshape(1, -1))], span)
    else:
        matrix = part("cov" if leaf == "normal" else "scale", (d, d))
        if ex.has_params(matrix.expr):  # a fit then keeps it symmetric
            mirror = matrix.pick(matrix.places()[..., np.arange(d * d).reshape(d, d).T.ravel()])
            matrix = elementwise("/", [elementwise("+", [matrix, mirror], span), values.number(2)], span)
    parts = [part("mean", (d,)), matrix, *([] if leaf == "normal" else [part("count", ()), part("dof", ())])]
    lead, lanes = max((array.shape[:-1] for array in parts), key=len), max(array.lanes for array in parts)
    parts = [array.broadcast(lanes, (*lead, array.shape[-1]), span) for array in parts]
    joined = values.concatenate(parts, span)
    pieces = np.split(joined.places(), np.cumsum([array.size for array in parts])[:-1], axis=1)
    return joined.pick(np.concatenate([piece.reshape(lanes, *lead, -1) for piece in pieces], axis=-1))
