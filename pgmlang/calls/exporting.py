"""Writes a model out as plain discrete tables, for other tools' formats. What those cannot hold is refused by name."""

from __future__ import annotations

from math import prod

import numpy as np

from pgmlang import limits
from pgmlang.engines.exact.graph import ancestry
from pgmlang.engines.exact.planner import Goal, Planner
from pgmlang.errors import Error
from pgmlang.formats.writers import Flat, WrittenTable
from pgmlang.ir.arrays import Floats
from pgmlang.ir.learned import Learned
from pgmlang.ir.model import Circuit, Formula, Kind, Model, Plate, Variables
from pgmlang.lower.conditioning import no_values
from pgmlang.lower.network import flatten, ones
from pgmlang.passes import tabulate
from pgmlang.passes.complete import placeholders_of, with_learned
from pgmlang.query.placeholders import listed


def flat(model: Model, learned: Learned, extension: str) -> Flat:
    variables, plates = model.variables, with_learned(model, learned)
    if not variables.blocks:
        raise Error("there are no variables to save", None, "declare some")
    for block in variables.blocks:
        if block.is_series or block.domain.dims or block.is_input:
            kind = "series" if block.is_series else "numeric variable" if block.domain.dims else "input"
            what = f"the {kind} {block.name}"
            raise Error(f"a {extension} file cannot hold {what}", None, "save as .pgm").note(
                "it is declared here", block.span
            )
    for plate in plates:
        if plate.values is None:
            raise no_values(variables, plate)
        if not plate.kind.has_child and extension != ".uai":
            raise Error(f"a {extension} file cannot hold this {plate.kind.value}", None, "save as .uai or .pgm").note(
                "it is here", plate.span
            )
    limits.require(
        sum(len(p.scopes) * min(prod(p.shape), 10**30) for p in plates),
        limits.ELEMENTS,
        "table cells",
        None,
        "save as .pgm",
    )
    number = np.zeros(len(variables.cards), np.int64)
    number[variables.declared] = np.arange(len(variables.declared))
    members = [member for plate in plates for member in plate.each()]
    if is_directed := all(plate.kind.has_child for plate in plates):
        graph = flatten([member._replace(values=None) for member in members], variables.cards)
        members = [members[at] for at in ancestry(graph, np.ones(len(members), bool), variables.declared).tolist()]
    names, domains = variables.describe(variables.declared.tolist())
    tables = [WrittenTable(tuple(number[member.scopes[0]].tolist()), _cells(member, variables)) for member in members]
    return Flat(names, [domain.keys for domain in domains], tables, is_directed)


def unmarked(model: Model, learned: Learned, extension: str) -> str | None:
    """A note on the placeholders that such a file passes off as numbers. No format lets a row be left out."""
    names = listed(model.variables, placeholders_of(model, learned).values()) if extension != ".pgm" else ""
    return f"the fit had no data for {names}; a {extension} file shows that only as uniform rows" if names else None


def _cells(plate: Plate, variables: Variables) -> Floats:
    cells = plate.values
    if isinstance(cells, Circuit):
        graph = flatten(
            [*cells.parts, *(ones(plate.scopes[:, at : at + 1], variables.cards) for at in range(len(plate.shape)))],
            variables.cards,
        )
        job = Planner(1).job(
            graph, np.arange(len(graph.child)), np.ones(graph.cards.sum(), bool), Goal(keep=plate.scopes[0])
        )
        weights = job.run().weights() if job else None
        logs = weights.logs() + weights.log_scale if weights else np.full(plate.shape, -np.inf)
    else:
        if isinstance(cells, Formula):
            try:
                cells = tabulate.checked(
                    plate.kind, tabulate.compute(cells, 1, plate.shape).reshape(1, *plate.shape), plate.scopes
                )
            except tabulate.BadCell as bad:
                raise bad.error(variables, plate.span) from None
        assert cells is not None
        if plate.kind is not Kind.ENERGY:
            return np.array(cells[0])
        logs = -cells[0]
    if not plate.kind.has_child and (np.abs(logs[logs > -np.inf]) > 700).any():
        raise Error("this energy is too large to write as a weight", None, "save as .pgm").note(
            "it is here", plate.span
        )
    return np.array(np.exp(logs))
