"""Adds the numbers that follow from a row's cells: those that `:=` defines, and those of the step before."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from pgmlang.errors import Error
from pgmlang.families.constraints import SUPPORTS
from pgmlang.ir.arrays import NO_INTS
from pgmlang.ir.model import BEFORE, Model, Plate
from pgmlang.passes.tabulate import at_rows
from pgmlang.passes.unroll import STATIC, Steps, in_order

if TYPE_CHECKING:
    from pgmlang.lower.encoding import EncodedData


def with_derived(model: Model, encoded: EncodedData) -> EncodedData:
    """Each is NaN in a row that lacks what it follows from."""
    if definitions := [plate for plate in model.plates if plate.family == "point"]:
        encoded = _with_defined(Steps(model.variables), definitions, encoded)
    return _with_lags(model, encoded) if model.variables.has_time and encoded.is_real.any() else encoded


def _with_defined(steps: Steps, definitions: list[Plate], encoded: EncodedData) -> EncodedData:
    variables, rows = steps.variables, encoded.rows._replace(reals=encoded.rows.reals.copy())
    encoded = encoded._replace(rows=rows, is_given=encoded.is_given.copy())
    members = [
        (one, is_first, is_later) for plate, is_first, is_later in steps.timed(definitions) for one in plate.each()
    ]
    for at in in_order([plate for plate, _, _ in members], steps):
        plate, is_first, is_later = members[at]
        parents, child = plate.scopes[0, :-1], int(steps.now[plate.scopes[0, -1]])
        cells, is_static = encoded.cells(steps, parents), steps.copy[child] == STATIC
        holds = (np.where(rows.is_first, is_first, is_later) | is_static) & ~np.isnan(cells).any(axis=0)
        numbers, support = at_rows(plate, cells[:, holds])[:, 0], SUPPORTS[variables.domain(child).support]
        if (is_wrong := ~support.holds(numbers)).any():
            where, name = encoded.place(np.flatnonzero(holds)[is_wrong].tolist()), variables.name(child)
            value = "undefined" if np.isnan(wrong := numbers[is_wrong][0]) else f"{wrong:g}"
            error = Error(f"{where}: {name} would be {value}", None, f"it must be {support.words}")
            raise error.note("it is defined here", plate.span)
        rows.reals[encoded.column_of[child], holds] = numbers
        encoded.is_given[steps.now == child] = encoded.is_given[parents].all()
    return encoded


def _with_lags(model: Model, encoded: EncodedData) -> EncodedData:
    """Only those that a table or a factor uses."""
    steps, rows, column_of = Steps(model.variables), encoded.rows, encoded.column_of.copy()
    used = np.concatenate([NO_INTS, *(p.scopes for p in model.plates), *(e.pairs for e in model.arcs)], axis=None)
    used = used[encoded.is_real[used] & (steps.copy[used] == BEFORE)]
    if not (lagged := np.unique(model.variables.with_components(used.tolist()))).size:
        return encoded
    column_of[lagged] = len(rows.reals) + np.arange(len(lagged))
    reals = np.vstack([rows.reals, encoded.cells(steps, lagged)])
    return encoded._replace(rows=rows._replace(reals=reals), column_of=column_of)
