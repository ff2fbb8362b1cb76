"""Lowers a model to the flat arrays of the engine."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

import numpy as np

from pgmlang.infer.graph import NO_VALUES, FactorGraph
from pgmlang.ir.arrays import NO_INTS, Bools, Ints, starts_of
from pgmlang.ir.model import Circuit, Kind, Model, Plate


def opened(plates: Iterable[Plate]) -> list[Plate]:
    """The plates, with each circuit's parts in its place."""
    return [p for plate in plates for p in (plate.values.parts if isinstance(plate.values, Circuit) else [plate])]


def flatten(plates: Sequence[Plate], cards: Ints) -> FactorGraph:
    """One factor for each member of each plate, in order."""
    known = [p.values if isinstance(p.values, np.ndarray) else np.zeros((1, 0)) for p in plates]
    facts = np.array(
        [
            (*p.scopes.shape, len(v), v.size, p.kind is Kind.TABLE, p.kind is Kind.ENERGY)
            for p, v in zip(plates, known, strict=True)
        ],
        np.int64,
    ).reshape(-1, 6)
    counts, widths, copies, sizes, is_table, is_energy = facts.T
    values = np.concatenate([np.zeros(0), *known], axis=None)
    members = np.concatenate([NO_INTS, *(plate.scopes for plate in plates)], axis=None)

    # A plate's members share one table, or have one each.
    plate_of = np.repeat(np.arange(len(plates)), counts)
    rank = np.arange(len(plate_of)) - starts_of(counts)[plate_of]
    table_starts = starts_of(np.repeat(sizes // copies, copies))
    table_of = starts_of(copies)[plate_of] + np.where(copies[plate_of] > 1, rank, 0)
    zeros = starts_of(values == np.repeat(np.where(is_energy, np.inf, 0), sizes) if is_energy.any() else values == 0)
    starts = starts_of(widths[plate_of])
    child = np.full(len(plate_of), -1)
    child[is_table[plate_of] > 0] = members[starts[1:][is_table[plate_of] > 0] - 1]
    return FactorGraph(
        cards,
        starts,
        members,
        np.where(sizes[plate_of] > 0, table_starts[table_of], NO_VALUES),
        values,
        is_energy[plate_of] > 0,
        np.diff(zeros[table_starts])[table_of] > 0,
        child,
    )


class Network:
    """A model's factor graph, with a valueless factor for each table or factor that is free or waiting."""

    def __init__(self, model: Model) -> None:
        self.model, self.variables = model, model.variables
        self.is_touched: Bools = np.zeros(len(model.variables.cards), bool)
        for plate in model.plates:
            if plate.kind is not Kind.TABLE:
                self.is_touched[plate.scopes] = True
        for edges in model.links:
            self.is_touched[edges.pairs] = True
        self.plates = opened([*model.plates, *self._free_tables(), *self._free_links()])
        self.graph = flatten(self.plates, model.variables.cards)

    def _free_tables(self) -> Iterator[Plate]:
        """A variable without a table has a free one, unless it has no parents and a factor touches it."""
        model = self.model
        lacks = np.zeros(len(self.is_touched), bool)
        lacks[model.variables.declared] = True
        lacks[np.concatenate([NO_INTS, *(p.scopes[:, -1] for p in model.plates if p.kind is Kind.TABLE)])] = False
        parents: dict[int, dict[int, None]] = {}
        for pairs, _ in model.arcs:
            for parent, child in pairs[lacks[pairs[:, 1]]].tolist():
                parents.setdefault(child, {})[parent] = None
        for child, above in parents.items():
            block, scope = model.variables.block_of(child), [*above, child]
            assert block is not None
            yield Plate(Kind.TABLE, np.array([scope]), tuple(model.variables.cards[scope].tolist()), None, block.span)
        lacks[list(parents)] = False
        lacks &= ~self.is_touched
        for block in model.variables.blocks if lacks.any() else ():
            if (roots := np.flatnonzero(lacks[block.first : block.first + block.size])).size:
                yield Plate(Kind.TABLE, block.first + roots[:, None], (len(block.domain),), None, block.span)

    def _free_links(self) -> Iterator[Plate]:
        """An undirected edge that no factor or energy covers has a free factor."""
        model, count = self.model, len(self.is_touched)
        covered: set[int] = set()
        for plate in model.plates if model.links else ():
            if plate.kind is not Kind.TABLE:
                for low, high in combinations(np.sort(plate.scopes, axis=1).T, 2):
                    covered.update((low * count + high).tolist())
        for pairs, span in model.links:
            for a, b in pairs.tolist():
                if (key := min(a, b) * count + max(a, b)) not in covered:
                    covered.add(key)
                    yield Plate(
                        Kind.FACTOR,
                        np.array([[a, b]]),
                        tuple(model.variables.cards[[a, b]].tolist()),
                        None,
                        span,
                    )
