"""Placeholders under data. A result rests on them if it changes when they are given other numbers."""

from __future__ import annotations

import numpy as np

from pgmlang.engines.rows.model import Factor, Normals, Potentials, RowModel, TimeSlice
from pgmlang.ir.arrays import Bools, Floats
from pgmlang.ir.learned import Learned, LearnedTable
from pgmlang.ir.model import Model
from pgmlang.passes.complete import placeholders_of


def perturbed(model: Model, learned: Learned) -> Learned | None:
    """With random numbers in each placeholder, so that no two changes cancel; None if there are none."""
    random, tables = np.random.default_rng(0), dict[int, LearnedTable]()
    for child, table in placeholders_of(model, learned).items():
        values, d = table.values.copy(), int(model.variables.dims[child])
        rows = values[table.placeholders]
        if d:
            rows[:, :d] += np.sqrt(rows[:, d :: d + 1]) * random.uniform(0.5, 1, (len(rows), d))
        else:
            rows *= random.uniform(0.2, 1, rows.shape)
            rows /= rows.sum(axis=1, keepdims=True)
        values[table.placeholders] = rows
        tables[child] = table._replace(values=values)
    return learned._replace(tables={**learned.tables, **tables}) if tables else None


def differ(one: Floats | float, other: Floats | float) -> Bools:
    """By more than rounding."""
    return np.array(~np.isclose(one, other, rtol=1e-11, atol=1e-13, equal_nan=True))


def mixed(model: RowModel, one: Potentials, other: Potentials) -> tuple[RowModel, Potentials]:
    """A model whose last variable is a fair coin, tossed in each row, that chooses between two sets of numbers.

    Given the row, the coin's odds are the ratio of its two likelihoods.
    """
    coin, cells = len(model.cards), [one.cells, np.full(2, 0.5)]
    logs, size = [one.logs, np.log(cells[1])], len(one.cells) + 2

    def switched(template: TimeSlice) -> TimeSlice:
        nonlocal size
        families = [Factor((coin,), len(one.cells))]
        for family in template.families:
            at = slice(family.offset, family.offset + model.cards[list(family.scope)].prod())
            if not np.array_equal(one.cells[at], other.cells[at]):
                family, size = Factor((coin, *family.scope), size), size + 2 * (at.stop - at.start)
                cells.extend([one.cells[at], other.cells[at]])
                logs.extend([one.logs[at], other.logs[at]])
            families.append(family)
        return TimeSlice(tuple(families), tuple(b._replace(parents=(coin, *b.parents)) for b in template.bells))

    first, later = switched(model.first), model.later and switched(model.later)
    normals = tuple(
        Normals(*map(np.concatenate, zip(*pair, strict=True))) for pair in zip(one.normals, other.normals, strict=True)
    )
    model = RowModel(np.append(model.cards, 2), np.append(model.column_of, -1), size, first, later, model.previous)
    return model, Potentials(np.concatenate(cells), np.concatenate(logs), normals)
