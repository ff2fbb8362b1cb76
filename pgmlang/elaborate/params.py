"""Elaborates `param` and `prior`."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

import numpy as np

from pgmlang import limits
from pgmlang.elaborate import values
from pgmlang.elaborate.arguments import refuse_query_parts, require_count, split_options
from pgmlang.elaborate.builder import ModelBuilder
from pgmlang.elaborate.cells import read_cells
from pgmlang.elaborate.distributions import gaussian_axis
from pgmlang.elaborate.evaluator import Evaluator
from pgmlang.elaborate.names import Beside
from pgmlang.elaborate.values import Array, Series, Split
from pgmlang.elaborate.variables import read_shape, tabled
from pgmlang.errors import Error, Span, did_you_mean, listing
from pgmlang.ir import expr as ex
from pgmlang.ir.arrays import Floats, normalisers
from pgmlang.ir.domain import Domain
from pgmlang.ir.model import Param, Plate, Prior, Variables
from pgmlang.passes.tabulate import BadCell, with_params
from pgmlang.syntax import tree

ALL_DISCRETE, ALL_REAL = None, -1  # the keys of `prior all`
_KINDS = {"real": "finite", "positive": "above 0", "unit": "from 0 to 1", "simplex": "0 or more, each row summing to 1"}
_PRIORS = {
    "dirichlet": "dirichlet(2), or dirichlet([3, 1]) with a count for each state",
    "bdeu": "bdeu(10)",
    "beta": "beta(2, 2)",
    "normal": "normal(0, sd = 1)",
    "normal_wishart": "normal_wishart()",
}
_SUITS = {"real": ("normal",), "positive": ("normal",), "unit": ("beta", "dirichlet"), "simplex": ("dirichlet", "bdeu")}


def read_param(evaluator: Evaluator, node: tree.ParamDecl) -> Param:
    kind = node.kind.text if node.kind else "real"
    if node.kind and kind not in _KINDS:
        raise Error(
            f"there is no kind of param {kind}",
            node.kind.span,
            did_you_mean(kind, _KINDS, f"there are {listing(_KINDS)}"),
        )
    axes = tuple(_axis(evaluator, length) for length in node.shape)
    shape = tuple(
        len(over) if over else read_shape(evaluator, [length])[0] for over, length in zip(axes, node.shape, strict=True)
    )
    if kind == "simplex" and not shape:
        raise Error("a simplex needs an axis", node.name.span, f"write param {node.name.text}[3] : simplex")
    first = sum(prod(param.shape) for param in evaluator.context.builder.params.values())
    limits.require(first + prod(shape), limits.ELEMENTS, "params", node.span)
    limits.require(len(shape), limits.AXES, "axes", node.span)
    param = Param(evaluator.scope.prefix + node.name.text, shape, axes, kind, first, None, node.name.span)
    return param._replace(start=None if node.start is None else read_values(evaluator, param, node.start))


def _axis(evaluator: Evaluator, node: tree.Expr) -> Domain | None:
    """The states that an axis is declared over: those of a variable, or of a series."""
    found = evaluator.value(node)
    over = (
        found.block.domain
        if isinstance(found, Series)
        else found.labels
        if isinstance(found, Array) and found.is_variables
        else None
    )
    if over is not None and over.dims:
        raise Error("an axis cannot be over a real variable", node.span, "give its length as a number")
    return over


def param_axes(param: Param) -> list[Beside]:
    pairs = enumerate(zip(param.axes, param.shape, strict=True), 1)
    return [
        Beside(f"axis {at} of {param.name}", over or Domain(tuple(range(1, n + 1))), True) for at, (over, n) in pairs
    ]


def _constants(array: Array, shape: tuple[int, ...], span: Span) -> Floats:
    if not array.is_constant:
        raise Error(f"expected numbers, but this is {values.describe(array)}", span, "use numbers and consts")
    return np.array(np.broadcast_to(values.uniform(array), shape))


def read_values(evaluator: Evaluator, param: Param, node: tree.Expr) -> Floats:
    """A number fills the array, and a shorter array fills its last axes."""
    found = _constants(read_cells(evaluator, node, param_axes(param), is_whole=False), param.shape, node.span)
    low, high = (-np.inf if param.kind == "real" else 0), (1 if param.kind == "unit" else np.inf)
    is_valid = (np.isfinite(found) & (found >= low) & (found <= high)).all() and (
        param.kind != "positive" or found.all()
    )
    if not is_valid or (param.kind == "simplex" and (np.abs(found.sum(axis=-1) - 1) > 0.001 + 1e-12).any()):
        raise Error(f"this does not suit a {param.kind} param", node.span, f"its values are {_KINDS[param.kind]}")
    return found / normalisers(found.sum(axis=-1))[..., None] if param.kind == "simplex" else found


def theta_of(params: Sequence[Param], known: dict[str, Floats]) -> Floats:
    """Every param end to end: its known values, or its start, or NaN."""
    found = (known.get(param.name, param.start) for param in params)
    parts = [np.full(p.shape, np.nan) if own is None else own for p, own in zip(params, found, strict=True)]
    return np.concatenate([np.zeros(0), *parts], axis=None)


def check_start(builder: ModelBuilder, plate: Plate) -> None:
    """The params' start values must make the plate valid."""
    try:
        if builder.params and not isinstance(plate.values, np.ndarray):
            with_params(plate, theta_of(list(builder.params.values()), {}))
    except BadCell as bad:
        error = bad.error(builder.variables(), plate.span)
        error.message = f"at the params' start values, {error.message}"
        raise error from None


def param_named(evaluator: Evaluator, node: tree.Argument) -> Param | None:
    """The param that the node is the whole of, if it is any part of one."""
    found = evaluator.replacing(theta=None, steps=None).value(node)
    if not isinstance(found, Array) or not ex.has_params(found.expr):
        return None
    for name, param in evaluator.context.builder.params.items():
        if evaluator.context.builder.value_of(name) is found:
            return param
    raise Error("expected a whole param", node.span, "name it alone; an array of numbers gives each entry its own")


def read_priors(evaluator: Evaluator, node: tree.PriorDecl) -> list[tuple[int | str | None, Prior]]:
    if evaluator.scope.lanes > 1:
        raise Split(np.arange(evaluator.scope.lanes))
    call = node.distribution
    if not isinstance(call, tree.Call) or call.name.text not in _PRIORS:
        word = call.name.text if isinstance(call, tree.Call) else call.span.brief
        raise Error(
            f"there is no prior {word}", call.span, did_you_mean(word, _PRIORS, f"there are {listing(_PRIORS)}")
        )
    refuse_query_parts(call)
    found: list[tuple[int | str | None, Prior]] = []
    for item in node.items:
        if isinstance(item, tree.All):
            found.append(_on_all(evaluator, call))
        elif (param := param_named(evaluator, item)) is not None:
            found.append((param.name, _on_param(evaluator, call, param)))
        else:
            found += [(child, _on_table(evaluator, call, child)) for child in tabled(evaluator, [item])[0].tolist()]
    return found


def _require_suits(call: tree.Call, suits: tuple[str, ...], what: str) -> None:
    if call.name.text not in suits:
        raise Error(f"{call.name.text} is no prior for {what}", call.name.span, f"write {_PRIORS[suits[0]]}")


def _counts(evaluator: Evaluator, call: tree.Call, axes: list[Beside]) -> Floats:
    """For `dirichlet` and `bdeu`, counts over the last few axes; for `beta`, the pair after them."""
    plain, _ = split_options(call)
    wanted = 2 if call.name.text == "beta" else 1
    require_count(call, plain, wanted, wanted, _PRIORS[call.name.text])
    arrays = [read_cells(evaluator, node, axes if call.name.text != "bdeu" else [], is_whole=False) for node in plain]
    parts = [_constants(array, array.shape, call.span) for array in arrays]
    counts = np.stack(np.broadcast_arrays(*parts), axis=-1) if wanted == 2 else parts[0]
    if not ((counts > 0) & (counts < 1e300)).all():
        raise Error(
            "a prior's counts must be above 0", call.span, "a count of 1 adds nothing to the most probable value"
        )
    return counts


def _on_all(evaluator: Evaluator, call: tree.Call) -> tuple[int | None, Prior]:
    if call.name.text == "normal":
        raise Error(
            "`all` stands for the free tables, and normal is for params", call.span, "name them: prior W, b ~ ..."
        )
    _require_suits(call, ("dirichlet", "bdeu", "normal_wishart"), "all tables")
    if call.name.text != "normal_wishart":
        return ALL_DISCRETE, Prior(call.name.text, _counts(evaluator, call, []), call.span)
    return ALL_REAL, Prior(
        "normal_wishart", _normal_wishart(evaluator, call, [gaussian_axis("all", 1, "normal_wishart")]), call.span
    )


def _on_param(evaluator: Evaluator, call: tree.Call, param: Param) -> Prior:
    _require_suits(call, _SUITS[param.kind], f"a {param.kind} param")
    axes = param_axes(param)
    if call.name.text != "normal":
        counts = _counts(evaluator, call, axes if param.kind == "simplex" or call.name.text == "beta" else [])
        return Prior("dirichlet", counts / prod(param.shape) if call.name.text == "bdeu" else counts, call.span)
    plain, named = split_options(call, ("mean", "sd"))
    parts = [*plain, *(named[option] for option in ("mean", "sd") if option in named)]
    if len(parts) != 2 or "sd" not in named:
        raise Error("normal takes a mean, and its spread by name", call.span, f"write {_PRIORS['normal']}")
    mean, sd = (_constants(read_cells(evaluator, node, axes, is_whole=False), param.shape, node.span) for node in parts)
    if not (np.isfinite(mean) & (sd > 0) & (sd < 1e150)).all():
        raise Error("a normal prior needs a finite mean and an sd above 0", call.span, f"write {_PRIORS['normal']}")
    return Prior("normal", np.stack([mean, sd], axis=-1), call.span)


def table_axes(variables: Variables, scope: list[int], leaf: str) -> list[Beside]:
    """The axes of a variable's table, with those of `leaf` for a real one."""
    *axes, child = [Beside(variables.name(variable), variables.domain(variable), True) for variable in scope]
    return [*axes, gaussian_axis(child.name, child.domain.dims, leaf) if child.domain.dims else child]


def _on_table(evaluator: Evaluator, call: tree.Call, child: int) -> Prior:
    parents = evaluator.context.builder.parents_of(child)
    axes = table_axes(evaluator.context.builder.variables(), [*parents, child], "normal_wishart")
    name, domain, _, leaf = axes[-1]
    _require_suits(call, (leaf,) if leaf else ("dirichlet", "bdeu", "beta")[: 2 + (len(domain) == 2)], name)
    if leaf:
        numbers = _normal_wishart(evaluator, call, axes)
    elif call.name.text == "beta":
        # beta(a, b) is about the probability of 1 or true if there is such a state, and else of the first.
        numbers = _counts(evaluator, call, axes[:-1])[..., :: -1 if domain.numbers[1] == 1 else 1]
    else:
        numbers = _counts(evaluator, call, axes)
    kind = "dirichlet" if call.name.text == "beta" else call.name.text
    return Prior(kind, numbers, call.span, tuple(parents) if numbers.ndim > 1 else None)


def _normal_wishart(evaluator: Evaluator, node: tree.Expr, axes: list[Beside]) -> Floats:
    array = read_cells(evaluator, node, axes)
    numbers, d = _constants(array, array.shape, node.span), int(np.sqrt(array.shape[-1] - 2))
    scale = numbers[..., d:-2].reshape(-1, d, d)
    is_definite = np.isnan(scale).all() or (
        np.isfinite(scale).all()
        and np.allclose(scale, scale.swapaxes(1, 2), atol=0)
        and (np.linalg.eigvalsh(scale) > 0).all()
    )
    if not is_definite or np.isinf(numbers).any() or (numbers[..., -2] <= 0).any() or (numbers[..., -1] <= d - 1).any():
        hint = f"its scale is symmetric and positive definite, its count is above 0, and its dof above {d - 1}"
        raise Error("this is no Normal-Wishart distribution", node.span, hint)
    return numbers


def normal_wishart_for(numbers: Floats, d: int) -> Floats:
    """In a prior for all, one number stands for each of the d components."""
    if numbers.shape[-1] == d + d * d + 2:
        return numbers
    return np.concatenate(
        [np.full(d, numbers[0]), (numbers[1] * np.eye(d)).ravel(), numbers[2:3], np.maximum(numbers[3:], d)]
    )


def read_posterior(evaluator: Evaluator, node: tree.Expr, axes: list[Beside]) -> Floats:
    """The whole of a saved posterior."""
    shape = tuple(len(axis.domain) for axis in axes)
    found = (
        _normal_wishart(evaluator, node, axes)
        if axes[-1].leaf
        else _constants(read_cells(evaluator, node, axes), shape, node.span)
    )
    if not (np.isfinite(found).all() and (axes[-1].leaf or (found > 0).all())):
        raise Error("this is no posterior", node.span, "every number is given, and counts are above 0")
    return np.array(np.broadcast_to(found, shape))


def add_prior(builder: ModelBuilder, key: int | str | None, prior: Prior) -> None:
    if key in builder.priors and builder.priors[key][1] == builder.turn:
        name = (
            builder.variables().name(key)
            if isinstance(key, int) and key >= 0
            else key
            if isinstance(key, str)
            else "all"
        )
        error = Error(f"{name} already has a prior", prior.span, "keep one of the two")
        raise error.note("its first is here", builder.priors[key][0].span)
    builder.priors[key] = (prior, builder.turn)
    builder.record([("prior", key)])
