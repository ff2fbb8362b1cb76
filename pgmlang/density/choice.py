"""Lowers a model under some rows, and is the one place that chooses the engine for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from pgmlang.density.boltzmann import BoltzmannMarginalizer, Units, unit_codes
from pgmlang.density.marginalizer import Marginalizer
from pgmlang.density.streamed import StreamedMarginalizer
from pgmlang.density.tables import TableMarginalizer
from pgmlang.engines.boltzmann.machine import MOST_UNITS, Coloring
from pgmlang.errors import Error
from pgmlang.ir.arrays import Floats
from pgmlang.ir.model import Circuit, Plate
from pgmlang.lower.context import FitOptions, ModelContext
from pgmlang.lower.encoding import EncodedData
from pgmlang.lower.layout import Layout
from pgmlang.lower.members import members_of
from pgmlang.lower.streaming import gathered
from pgmlang.passes.complete import all_plates

MOST_EXACT_COST = 1e11  # about nanoseconds, for one answer
INSISTED_COST = 1e14  # under `using exact`
MOST_TABULAR_MEMBERS = 5000  # of a machine that is also tried as tables, which cost a little for each
_CHEAP = 2e8
_BYTES_A_UNIT = 24  # for each row, over the copies that a machine makes
_SPARSE_UNITS, _LEAST_DENSITY = 300, 0.02


class Lowered(NamedTuple):
    """A model's layout, and the marginalizer chosen for its rows."""

    layout: Layout
    marginalizer: Marginalizer

    def present_logs(self) -> Floats:
        """What the marginalizer runs on, at the numbers that the model has."""
        parameters, transform = self.layout.parameters, self.marginalizer.transform
        logs = parameters.logs(parameters.cells, parameters.theta)
        return logs if transform is None else transform @ logs[: len(parameters.cells)]


def lowered(
    context: ModelContext,
    data: EncodedData,
    most_cost: float,
    options: FitOptions | None = None,
    *,
    keeps_params: bool = False,
    seeds: Sequence[int] = (),
    cost_of: Callable[[Marginalizer], float] = attrgetter("cost"),
) -> Lowered:
    """As tables; or as a Boltzmann machine, if its IR is one, however that was spelt.

    A machine is kept unless tables are cheaper and cost under `most_cost`, as a sparse one's may: past that, the caller
    will sample, which a machine does best.
    """
    machine = as_machine(context, data, options, keeps_params)
    members = sum(len(p.scopes) for p in context.model.plates) + sum(len(edges.pairs) for edges in context.model.links)
    if machine and (members > MOST_TABULAR_MEMBERS or not most_cost or cost_of(machine.marginalizer) <= _CHEAP):
        return machine
    tables = as_tables(context, machine.layout.data if machine else data, options, keeps_params, seeds)
    return (
        machine if machine and cost_of(tables.marginalizer) > min(most_cost, cost_of(machine.marginalizer)) else tables
    )


def as_tables(
    context: ModelContext,
    data: EncodedData,
    options: FitOptions | None = None,
    keeps_params: bool = False,
    seeds: Sequence[int] = (),
) -> Lowered:
    """Mean field gets whole tables, as it cannot move among the auxiliary variables of a circuit."""
    model = context.model
    layout = Layout(context, data, members_of(model, context.learned, options, keeps_params), options, seeds)
    marginalizer = TableMarginalizer(layout, data, prunes=options is not None and not options.is_textbook)
    has_circuits = any(isinstance(plate.values, Circuit) for plate in model.plates)
    if has_circuits and context.max_exact_cost < np.inf and marginalizer.engine.is_variational:
        model = replace(model, plates=tuple(map(_whole, model.plates)))
        context = context._replace(model=model, max_exact_cost=min(context.max_exact_cost, 1))
        return as_tables(context, data, options, keeps_params, seeds)
    return Lowered(layout, marginalizer)


def _whole(plate: Plate) -> Plate:
    if isinstance(plate.values, Circuit) and plate.values.whole is None:
        hint = "insist on the exact pass, with a larger --memory; or give it fewer variables"
        raise Error("mean field cannot take so wide an expression", None, hint).note("it is here", plate.span)
    return plate._replace(values=plate.values.whole) if isinstance(plate.values, Circuit) else plate


def as_machine(
    context: ModelContext, data: EncodedData, options: FitOptions | None, keeps_params: bool
) -> Lowered | None:
    model, variables = context.model, context.model.variables
    ids = variables.declared
    if (
        variables.has_time
        or variables.is_input.any()
        or not 0 < len(ids) <= MOST_UNITS
        or (variables.cards[ids] != 2).any()
    ):
        return None
    plates = all_plates(model, context.learned)
    if any(p.kind.has_child or len(p.shape) > 2 or isinstance(p.values, Circuit) for p in plates):
        return None
    number = np.full(len(variables.cards), -1)
    number[ids] = np.arange(len(ids))
    pairs = number[np.concatenate([np.zeros((0, 2), np.int64), *(p.scopes for p in plates if len(p.shape) == 2)])]
    if len(ids) > _SPARSE_UNITS and len(pairs) < _LEAST_DENSITY * len(ids) ** 2 / 8:
        return None
    data = gathered(data, _BYTES_A_UNIT, context.budget.memory_bytes)
    layout = Layout(context, data, members_of(model, context.learned, options, keeps_params, splits=False), options)
    if not np.isfinite(layout.parameters.cells).all():
        return None

    columns, parts = data.column_of[ids], data.parts
    hidden = parts.holes[ids] / parts.weights.sum() if parts else (unit_codes(data.rows, columns) < 0).mean(axis=0)
    coloring = Coloring.of(len(ids), pairs, hidden + 1e-6)
    units = Units(coloring, ids[coloring.order], columns[coloring.order])
    marginalizer = (
        StreamedMarginalizer(units, parts)
        if parts
        else BoltzmannMarginalizer(units, unit_codes(data.rows, units.columns), data.rows.weights)
    )
    marginalizer.transform = coloring.transform([number[member.plate.scopes] for member in layout.tabled])
    marginalizer.is_exact = context.max_exact_cost > 0
    return Lowered(layout, marginalizer)
