"""Lowers a model to a target and a surface: as a machine if its IR is one, however that was spelt; or as tables."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import NamedTuple

import numpy as np

from pgmlang.density.boltzmann import LayeredTarget, unit_codes
from pgmlang.density.parameters import Free, Surface
from pgmlang.density.scoring import Bench, blank_rows
from pgmlang.density.streamed import StreamedTarget
from pgmlang.density.tables import TabularTarget
from pgmlang.engines.boltzmann.machine import MOST_UNITS, Coloring
from pgmlang.ir import expr as ex
from pgmlang.ir.arrays import NO_INTS, Bools, Floats, Ints, starts_of
from pgmlang.ir.learned import Learned
from pgmlang.ir.model import Circuit, Formula, Kind, Model, Param, Plate
from pgmlang.lower.conditioning import no_values
from pgmlang.lower.encoding import EncodedData
from pgmlang.lower.layout import Layout, Member, Wish, has_params
from pgmlang.passes import tabulate
from pgmlang.passes.complete import all_plates, learned_params, with_factors, with_learned
from pgmlang.passes.unroll import Steps

MOST_TABULAR_MEMBERS = 5000  # of a machine that is also tried as tables, which cost a little for each
BYTES_A_UNIT = 24  # for each row, over the copies that learning on a machine makes
_SPARSE_UNITS, _LEAST_DENSITY = 300, 0.02


class Lowered(NamedTuple):
    """`free` has a member for each of the surface's free parts. `params` carry their start values."""

    target: LayeredTarget | TabularTarget
    surface: Surface
    free: list[Member]
    params: Sequence[Param]
    layout: Layout | None = None


def changes_z(model: Model, learned: Learned, wish: Wish) -> bool:
    """Whether a factor is to be learned, or a table that leads into one."""
    plates, now = all_plates(model, learned), Steps(model.variables).now
    undirected = [plate for plate in plates if not plate.kind.has_child]
    if any(plate.values is None or has_params(plate) for plate in undirected):
        return True
    is_upstream, count = np.zeros(len(now), bool), 0
    is_upstream[now[np.concatenate([NO_INTS, *(plate.scopes.ravel() for plate in undirected)])]] = True
    tables = [plate for plate in plates if plate.kind.has_child]
    while count < (count := int(is_upstream.sum())):
        for plate in reversed(tables):
            is_upstream[now[plate.scopes[is_upstream[now[plate.scopes[:, -1]]]]]] = True
    return any(
        plate.values is None or has_params(plate) or child in wish.freed
        for plate in tables
        for child in plate.scopes[is_upstream[now[plate.scopes[:, -1]]], -1].tolist()
    )


def member_count(model: Model) -> int:
    return sum(len(plate.scopes) for plate in model.plates) + sum(len(edges.pairs) for edges in model.links)


def _formula(parts: list[tuple[Plate, int]]) -> tuple[ex.Expr, Ints, Bools] | None:
    """Of the plates that have params, each with the offset of its cells."""
    exprs = [tabulate.ground(p.values, len(p.scopes), p.shape) for p, _ in parts if isinstance(p.values, Formula)]
    sizes = [len(plate.scopes) * prod(plate.shape) for plate, _ in parts]
    places = [offset + np.arange(size) for (_, offset), size in zip(parts, sizes, strict=True)]
    is_energy = np.repeat([plate.kind is Kind.ENERGY for plate, _ in parts], sizes)
    return (ex.merge(exprs), np.concatenate(places), is_energy) if parts else None


def _logs(plate: Plate) -> Floats:
    if not isinstance(plate.values, np.ndarray):
        return np.zeros(len(plate.scopes) * prod(plate.shape))
    with np.errstate(divide="ignore"):
        logs = -plate.values if plate.kind is Kind.ENERGY else np.log(plate.values)
    return np.broadcast_to(logs, (len(plate.scopes), *plate.shape)).ravel()


def _starts(model: Model, learned: Learned, wish: Wish | None) -> tuple[Param, ...]:
    known = learned_params(model, learned) if wish is None or wish.resume else {}
    return tuple(p._replace(start=known[p.name].values) if p.name in known else p for p in model.params)


def as_machine(bench: Bench, coded: EncodedData, wish: Wish | None, keeps_params: bool = True) -> Lowered | None:
    """With no `wish`, nothing is free; and unless it `keeps_params`, those too are at their present values."""
    model, learned, variables = bench.model, bench.learned, bench.model.variables
    plates, ids = all_plates(model, learned), variables.declared
    if (
        variables.has_time
        or not 0 < len(ids) <= MOST_UNITS
        or (variables.cards[ids] != 2).any()
        or variables.dims.any()
    ):
        return None
    if any(p.kind.has_child or len(p.shape) > 2 or isinstance(p.values, Circuit) for p in plates):
        return None
    number = np.full(len(variables.cards), -1)
    number[ids] = np.arange(len(ids))
    pairs = number[np.concatenate([np.zeros((0, 2), np.int64), *(p.scopes for p in plates if len(p.shape) == 2)])]
    if len(ids) > _SPARSE_UNITS and len(pairs) < _LEAST_DENSITY * len(ids) ** 2 / 8:
        return None
    if not keeps_params:
        plates = with_learned(model, learned)
    elif wish is None:
        plates = with_factors(plates, learned)
    for plate in plates if wish is None else ():
        if plate.values is None:
            raise no_values(variables, plate)
    logs = [_logs(plate) for plate in plates]
    if not np.isfinite(fixed := np.concatenate(logs)).all():
        return None

    columns, parts = coded.column_of[ids], coded.parts
    hidden = parts.holes[ids] / parts.weights.sum() if parts else (unit_codes(coded.rows, columns) < 0).mean(axis=0)
    layers = Coloring.of(len(ids), pairs, hidden + 1e-6)
    offsets, members, free = starts_of(np.array(list(map(len, logs)))).tolist(), [], []
    for plate, offset in zip(plates, offsets, strict=False):
        for at in range(len(plate.scopes)) if plate.values is None else ():
            members.append(Member(one := plate._replace(scopes=plate.scopes[at : at + 1]), True, False, True))
            start = with_factors([one], learned)[0] if wish and wish.resume else one
            free.append(Free(offset + at * prod(plate.shape), _logs(start)))
    formula = _formula([pair for pair in zip(plates, offsets, strict=False) if has_params(pair[0])])
    params, priors = _starts(model, learned, wish), {k: p for k, p in model.priors.items() if isinstance(k, str)}
    surface = Surface(
        fixed, formula, free, params, priors, layers.transform([number[plate.scopes] for plate in plates])
    )
    if parts:
        return Lowered(StreamedTarget(layers, parts, columns[layers.order]), surface, members, params)
    target = LayeredTarget(layers, unit_codes(coded.rows, columns[layers.order]), coded.rows.weights)
    return Lowered(target, surface, members, params)


def as_tables(bench: Bench, coded: EncodedData, wish: Wish | None) -> Lowered:
    layout = Layout(bench.model, bench.learned, coded, bench.budget, wish or Wish((), resume=True))
    problem, members, free, formulas = layout.problem, [], [], []
    fixed = problem.numbers(problem.cells).logs
    for member, table in zip(layout.members, problem.tables, strict=True):
        plate = member.plate
        if member.is_free and wish is None and plate.values is None:
            raise no_values(bench.model.variables, plate)
        if member.is_free and wish and not table.columns:
            members.append(member)
            fixed[table.cells] = 0
            start, prior = np.maximum(_logs(plate), -30), None if table.prior is None else table.prior.ravel()
            free.append(Free(table.offset, start, table.width * plate.kind.has_child, prior))
        elif has_params(plate) and not table.columns:
            formulas.append((plate, table.offset))
    engine_for = partial(bench._replace(patience=np.inf).engine, layout)
    target = TabularTarget(
        problem, engine_for(coded.rows), blank_rows(coded.rows) if layout.in_factors else None, engine_for
    )
    return Lowered(
        target,
        Surface(fixed, _formula(formulas), free, problem.params, problem.priors),
        members,
        problem.params,
        layout,
    )
