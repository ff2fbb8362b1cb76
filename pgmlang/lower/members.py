"""The tables and factors of a model, one by one, each marked as fixed or as free for this run."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pgmlang.errors import Error
from pgmlang.ir.learned import Learned
from pgmlang.ir.model import Model, Plate
from pgmlang.lower.context import FitOptions
from pgmlang.passes import tabulate
from pgmlang.passes.complete import all_plates, learned_table, present_theta, with_factors, with_learned, with_tables
from pgmlang.passes.unroll import Steps


class Member(NamedTuple):
    """A table or a factor, and the steps that it holds at. A free one's values are its start, if it has one.

    `written` is the plate that a free table stands in for.
    """

    plate: Plate
    is_first: bool
    is_later: bool
    is_free: bool = False
    written: Plate | None = None
    is_needed: bool = True  # whether anything observed or wanted depends on it

    @property
    def child(self) -> int:
        return int(self.plate.scopes[0, -1])


def members_of(
    model: Model, learned: Learned, options: FitOptions | None, keeps_params: bool = False, splits: bool = True
) -> list[Member]:
    """With no `options` nothing is free; and unless it `keeps_params`, those too are at their present values.

    Unless it `splits`, the members of a plate that is not free stay together.
    """
    if options is not None:
        plates = all_plates(model, learned)
    else:
        plates = with_tables(model, learned) if keeps_params else with_learned(model, learned, tabulate.FEW_CELLS)
    timed = Steps(model.variables).timed(plates) if model.variables.has_time else ((p, True, False) for p in plates)
    members = [
        Member(one, is_first, is_later)
        for plate, is_first, is_later in timed
        for one in (plate.each() if splits or plate.values is None else [plate])
    ]
    if options is None:
        return members
    factors = [at for at, (plate, *_) in enumerate(members) if plate.values is None and not plate.kind.has_child]
    starts = with_factors([members[at].plate for at in factors], learned if options.resume else Learned())
    for at, start in zip(factors, starts, strict=True):
        members[at] = members[at]._replace(plate=start, is_free=True)
    return [_table(model, learned, options, member) if member.plate.kind.has_child else member for member in members]


def _table(model: Model, learned: Learned, options: FitOptions, member: Member) -> Member:
    plate = member.plate
    table = learned_table(plate, 0, learned)
    present = plate._replace(values=table.values[None]) if table else plate
    if plate.values is None:
        return member._replace(plate=present if options.resume else plate, is_free=True)
    if member.child not in options.freed:
        return member._replace(plate=present)
    if plate.numeric:
        hint = "give its numbers names with `param`; or leave it out, and it is linear"
        raise Error("`free` cannot relearn a table with numeric parents", None, hint).note("it is this", plate.span)
    cells = tabulate.with_params(present, present_theta(model, learned)).values
    start = plate._replace(values=cells if isinstance(cells, np.ndarray) else None)
    return member._replace(plate=start, is_free=True, written=plate)
