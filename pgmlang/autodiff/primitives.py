"""The elementwise operations that have derivatives. Any other is a step function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pgmlang.ir.arrays import Floats
from pgmlang.ir.operations import ELEMENTWISE, special


class Primitive(NamedTuple):
    """An operation. `partials` has a function for each argument, or None where it has no derivative.

    Each takes the result and then all the arguments.
    """

    value: Callable[..., Any]
    partials: tuple[Callable[..., Any] | None, ...]


def _log_sigmoid(x: Floats) -> Floats:
    """min(x, 0) - log(1 + exp(-|x|))."""
    tail: Floats = np.abs(x)
    np.log1p(np.exp(np.negative(tail, out=tail), out=tail), out=tail)
    return np.subtract(np.minimum(x, 0), tail, out=tail)


def _log(x: Floats) -> Floats:
    """1 - 0.9 - 0.1 is a little below 0, and counts as 0."""
    return np.log(np.where((x < 0) & (x > -1e-15), 0, x) if x.min() < 0 else x)


def _times_log(weight: Floats, log: Floats) -> Floats:
    """weight * log, where a weight of 0 outweighs the log of 0."""
    product = weight * log
    return product if np.isfinite(log.min()) else np.where(weight == 0, 0, product)


def _one(*_: Any) -> int:
    return 1


def _minus_one(*_: Any) -> int:
    return -1


_PARTIALS: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    "+": (_one, _one),
    "-": (_one, _minus_one),
    "*": (lambda _, a, b: b, lambda _, a, b: a),
    "/": (lambda _, a, b: 1 / b, lambda y, a, b: -y / b),
    "%": (_one, lambda _, a, b: -np.floor(a / b)),
    "^": (lambda _, a, b: np.where(b == 0, 0, b * a ** (b - 1)), lambda y, a, b: np.where(y == 0, 0, y * np.log(a))),
    "if": (None, lambda _, condition, a, b: condition == 1, lambda _, condition, a, b: condition == 0),
    "min": (lambda _, a, b: a <= b, lambda _, a, b: a > b),
    "max": (lambda _, a, b: a >= b, lambda _, a, b: a < b),
    "not": (_minus_one,),
    "negate": (_minus_one,),
    "probability": (_one,),
    "positive": (_one,),
    "exp": (lambda y, a: y,),
    "expm1": (lambda y, a: y + 1,),
    "log": (lambda _, a: 1 / a,),
    "log1p": (lambda _, a: 1 / (1 + a),),
    "sqrt": (lambda y, a: 0.5 / y,),
    "abs": (lambda _, a: np.sign(a),),
    "sin": (lambda _, a: np.cos(a),),
    "cos": (lambda _, a: -np.sin(a),),
    "tanh": (lambda y, a: 1 - y * y,),
    "sigmoid": (lambda y, a: y * ELEMENTWISE["sigmoid"](-a),),
    "normal_cdf": (lambda _, a: np.exp(-a * a / 2) / np.sqrt(2 * np.pi),),
    "log_factorial": (lambda _, a: special("digamma")(a + 1),),
    "log_rising": (
        lambda _, a, x: ELEMENTWISE["log_rising_slope"](a, x),
        lambda _, a, x: special("digamma")(a + x) - np.log(a),
    ),
}
# The language's own arithmetic also cleans up rounding, which a smooth function has no use for.
_PLAIN: dict[str, Callable[..., Any]] = {"+": np.add, "-": np.subtract, "/": np.divide, "log": _log}

PRIMITIVES = {op: Primitive(_PLAIN.get(op, ELEMENTWISE[op]), partials) for op, partials in _PARTIALS.items()} | {
    "square": Primitive(np.square, (lambda _, a: 2 * a,)),
    "log_sigmoid": Primitive(_log_sigmoid, (lambda y, a: -np.expm1(y),)),
    "log_normal_cdf": Primitive(special("log_ndtr"), (lambda y, a: np.exp(-a * a / 2 - y) / np.sqrt(2 * np.pi),)),
    "times_log": Primitive(_times_log, (lambda _, a, b: b, lambda _, a, b: a)),
    "gammaln": Primitive(special("gammaln"), (lambda _, a: special("digamma")(a),)),
}
SMOOTH_REDUCTIONS = ("+", "*", "min", "max")


def elementwise(op: str, *operands: Floats) -> Floats:
    result: Floats = (PRIMITIVES[op].value if op in PRIMITIVES else ELEMENTWISE[op])(*operands)
    return result


def reduction_partials(op: str, groups: Floats) -> Floats:
    """The derivative of each group's reduction by each of its members. `groups` is (lanes, width, rows)."""
    if op == "+":
        return np.ones((*groups.shape[:2], 1))
    if op != "*":
        is_best = (groups == (groups.min if op == "min" else groups.max)(axis=1, keepdims=True)) * 1.0
        return np.array(is_best / is_best.sum(axis=1, keepdims=True))
    padded = np.pad(groups, ((0, 0), (1, 1), (0, 0)), constant_values=1)
    return np.array(padded.cumprod(axis=1)[:, :-2] * padded[:, ::-1].cumprod(axis=1)[:, -3::-1])
