"""Derivatives of an expression over params alone, carried forward as sparse triples."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pgmlang.ir import expr as ex
from pgmlang.ir.arrays import NO_INTS, Floats, Ints
from pgmlang.ir.operations import ELEMENTWISE, REDUCTIONS


class Slopes(NamedTuple):
    """The derivative of lane `lanes[i]` by `theta[cells[i]]` includes `amounts[i]`. A pair may repeat."""

    lanes: Ints
    cells: Ints
    amounts: Floats


_FLAT = Slopes(NO_INTS, NO_INTS, np.zeros(0))

# Each gives the partial derivatives, from the result and then the arguments. Any other operation is a step function.
_PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "+": lambda _, a, b: (1, 1),
    "-": lambda _, a, b: (1, -1),
    "*": lambda _, a, b: (b, a),
    "/": lambda y, a, b: (1 / b, -y / b),
    "%": lambda _, a, b: (1, -np.floor(a / b)),
    "^": lambda y, a, b: (np.where(b == 0, 0, b * a ** (b - 1)), np.where(y == 0, 0, y * np.log(a))),
    "if": lambda _, condition, a, b: (0, condition == 1, condition == 0),
    "min": lambda _, a, b: (a <= b, a > b),
    "max": lambda _, a, b: (a >= b, a < b),
    "not": lambda _, a: (-1,),
    "negate": lambda _, a: (-1,),
    "probability": lambda _, a: (1,),
    "positive": lambda _, a: (1,),
    "exp": lambda y, a: (y,),
    "expm1": lambda y, a: (y + 1,),
    "log": lambda _, a: (1 / a,),
    "log1p": lambda _, a: (1 / (1 + a),),
    "sqrt": lambda y, a: (0.5 / y,),
    "abs": lambda _, a: (np.sign(a),),
    "sin": lambda _, a: (np.cos(a),),
    "cos": lambda _, a: (-np.sin(a),),
    "tanh": lambda y, a: (1 - y * y,),
    "sigmoid": lambda y, a: (y * ELEMENTWISE["sigmoid"](-a),),
}


def differentiate(expr: ex.Expr, theta: Floats) -> tuple[Floats, Slopes]:
    """Each lane's value and its slopes."""
    with np.errstate(all="ignore"):
        return _differentiate(expr, theta)


def _differentiate(expr: ex.Expr, theta: Floats) -> tuple[Floats, Slopes]:
    match expr:
        case ex.Const(values):
            return values, _FLAT
        case ex.Theta(ex.Const(index)):
            cells = np.nan_to_num(index).astype(np.int64)
            return np.where(np.isnan(index), np.nan, theta[cells]), Slopes(
                np.arange(len(cells)), cells, np.ones(len(cells))
            )
        case ex.Apply(op, args) if op in _PARTIALS:
            found = [_differentiate(arg, theta) for arg in args]
            values = ELEMENTWISE[op](*(value for value, _ in found))
            partials = _PARTIALS[op](values, *(value for value, _ in found))
            pairs = zip(found, partials, strict=True)
            return values, joined([_scaled(slopes, np.broadcast_to(by, len(values))) for (_, slopes), by in pairs])
        case ex.Reduce(op, operand, width) if op in ("+", "*", "min", "max"):
            inner, slopes = _differentiate(operand, theta)
            rows = inner.reshape(-1, width)
            slopes = slopes if op == "+" else _scaled(slopes, _reduction_partials(op, rows).ravel())
            return REDUCTIONS[op](rows), slopes._replace(lanes=slopes.lanes // width)
        case ex.Merge(parts):
            values, pieces = np.empty(ex.lane_count(expr)), []
            for part, at in zip(parts, expr.places(), strict=True):
                values[at], slopes = _differentiate(part, theta)
                pieces.append(slopes._replace(lanes=at[slopes.lanes]))
            return values, joined(pieces)
    return _differentiate(ex.bind(expr, theta), theta)


def _reduction_partials(op: str, rows: Floats) -> Floats:
    if op != "*":
        return np.array(
            np.arange(rows.shape[1]) == (rows.argmin if op == "min" else rows.argmax)(axis=1)[:, None], float
        )
    padded = np.pad(rows, ((0, 0), (1, 1)), constant_values=1)
    return np.array(padded.cumprod(axis=1)[:, :-2] * padded[:, ::-1].cumprod(axis=1)[:, -3::-1])


def _scaled(slopes: Slopes, by: Floats) -> Slopes:
    """A zero on either side wins, so that a branch not taken cannot leave a NaN."""
    by = by[slopes.lanes]
    return slopes._replace(amounts=np.where((by == 0) | (slopes.amounts == 0), 0, slopes.amounts * by))


def joined(pieces: list[Slopes]) -> Slopes:
    return Slopes(*map(np.concatenate, zip(_FLAT, *pieces, strict=True)))


def theta_cells(expr: ex.Expr) -> Ints:
    """The cells of theta that an expression over params alone names."""
    if isinstance(expr, ex.Theta) and isinstance(expr.index, ex.Const):
        return expr.index.values[~np.isnan(expr.index.values)].astype(np.int64)
    return np.concatenate([NO_INTS, *map(theta_cells, ex.operands(expr))])
