"""The form of a table that is left out: for each setting of its discrete parents, it is linear in its numeric ones.

That is the mean of a normal, the mean of the log of a positive number, the log of a Poisson's mean, or the log odds
of each state against the first.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import isqrt, prod
from typing import NamedTuple

import numpy as np

from pgmlang.families.constraints import POSITIVE, REAL, Constraint
from pgmlang.families.registry import FAMILIES
from pgmlang.ir import expr as ex
from pgmlang.ir.arrays import Floats, Ints
from pgmlang.ir.model import Formula, Plate


class Part(NamedTuple):
    """Some of a free table's numbers: `width` of them for each setting of its discrete parents."""

    name: str
    width: int
    constraint: Constraint


def settings_of(plate: Plate) -> tuple[int, ...]:
    """The numbers of states of its discrete parents."""
    return tuple(np.delete(plate.shape[:-1], plate.numeric).astype(int).tolist())


def outputs_of(plate: Plate) -> int:
    """How many linear predictors it has: one for each component, or for each state but the first."""
    return isqrt(plate.shape[-1]) if plate.family else plate.shape[-1] - 1


def parts_of(plate: Plate) -> list[Part]:
    """Each predictor has its intercept and then its slopes. A vector's covariance is L L', for a triangular L."""
    if not plate.numeric:
        return [Part(name, 1, constraint) for name, constraint in FAMILIES[plate.family].arguments.items()]
    d = outputs_of(plate)
    parts = [Part("coefficients", d * (1 + len(plate.numeric)), REAL)]
    if plate.family in ("normal", "lognormal"):
        parts += [Part("sd", d, POSITIVE), Part("covariance", d * (d - 1) // 2, REAL)]
    return [part for part in parts if part.width]


def split(plate: Plate, rows: Floats) -> list[Floats]:
    """From each setting's numbers along the last axis, to (settings, width) for each part."""
    ends = np.cumsum([part.width for part in parts_of(plate)], dtype=int)
    return np.split(rows.reshape(prod(plate.shape[:-1]), -1), ends[:-1], axis=1)


def with_numbers(plate: Plate, rows: Floats) -> Plate:
    return plate._replace(values=formula_of(plate, partial(ex.lookup, np.concatenate(split(plate, rows), axis=None))))


def formula_of(plate: Plate, read: Callable[[ex.Expr], ex.Expr]) -> Formula:
    """`read(places)` gives the table's numbers, which are laid out one part after another."""
    parts, settings, d, p = parts_of(plate), prod(plate.shape[:-1]), outputs_of(plate), len(plate.numeric)
    discrete = [at for at in range(len(plate.shape) - 1) if at not in plate.numeric]

    def numbers(part: int, places: Ints) -> ex.Expr:
        index: ex.Expr = ex.Const(settings * sum(earlier.width for earlier in parts[:part]) + places.ravel() * 1.0)
        for at in discrete:
            stride = ex.constant(parts[part].width * prod(plate.shape[at + 1 : -1]), places.size)
            index = ex.apply("+", index, ex.apply("*", ex.Var(np.full(places.size, at)), stride))
        return read(index)

    if not plate.numeric:
        return Formula(ex.merge([numbers(part, np.zeros(1, int)) for part in range(len(parts))]), len(parts))
    if not d:
        return Formula(ex.constant(1, 1), 1)
    places = np.arange(d * (p + 1)).reshape(d, -1)
    terms = ex.apply("*", numbers(0, places[:, 1:]), ex.Var(np.tile(plate.numeric, d)))
    scores = ex.apply("+", numbers(0, places[:, 0]), ex.reduce("+", terms, p))
    if plate.family == "normal":
        lower = [numbers(2, np.arange(parts[2].width))] if d > 1 else []
        cells = [scores, _covariance(ex.merge([numbers(1, np.arange(d)), *lower, ex.constant(0, 1)]), d)]
    elif plate.family:
        cells = [ex.apply("exp", scores)] if plate.family == "poisson" else [scores, numbers(1, np.arange(1))]
    elif d == 1:
        cells = [ex.apply("sigmoid", ex.apply("negate", scores)), ex.apply("sigmoid", scores)]
    else:
        cells = [_softmax(ex.merge([ex.constant(0, 1), scores]), d + 1)]
    return Formula(ex.merge(cells), plate.shape[-1])


def _covariance(entries: ex.Expr, d: int) -> ex.Expr:
    """L L', from L's diagonal, the entries below that, and a 0."""
    if d == 1:
        return ex.apply("^", ex.take(entries, np.arange(1)), ex.constant(2, 1))
    places = np.full((d, d), ex.lane_count(entries) - 1)
    places[np.diag_indices(d)], places[np.tril_indices(d, -1)] = np.arange(d), d + np.arange(d * (d - 1) // 2)
    left, right = (ex.take(entries, at.ravel()) for at in np.broadcast_arrays(places[:, None], places[None]))
    return ex.reduce("+", ex.apply("*", left, right), d)


def _softmax(scores: ex.Expr, states: int) -> ex.Expr:
    def over_all(op: str, expr: ex.Expr) -> ex.Expr:
        return ex.reduce(op, ex.take(expr, np.tile(np.arange(states), states)), states)

    weights = ex.apply("exp", ex.apply("-", scores, over_all("max", scores)))
    return ex.apply("/", weights, over_all("+", weights))
