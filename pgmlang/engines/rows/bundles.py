"""Multiplies factors over the same hidden variables into one, so that a row looks up eight items at once."""

from math import prod

import numpy as np

from pgmlang.engines.rows.model import Factor, Potentials, TimeSlice
from pgmlang.engines.rows.stage import offsets_over, strides_of
from pgmlang.ir.arrays import NO_INTS, Bools, Floats, Ints

_MOST_CELLS = 2048
_ROWS_A_CELL = 8  # fewer would not repay making the product


class Bundles:
    """Small factors multiplied together before a pass. The products' cells follow the model's own `cells`."""

    def __init__(self, time_slice: TimeSlice, cards: Ints, is_hidden: Bools, rows: int, cells: int) -> None:
        self.model_cells, most = cells, min(_MOST_CELLS, rows // _ROWS_A_CELL)
        groups: list[tuple[list[int], list[Factor]]] = []
        latest: dict[tuple[int, ...], int] = {}
        for factor in time_slice.factors:
            hidden = tuple(sorted(v for v in factor.scope if is_hidden[v]))
            scope = list(dict.fromkeys([*groups[latest[hidden]][0], *factor.scope])) if hidden in latest else []
            if scope and prod(cards[scope].tolist()) <= most:
                groups[latest[hidden]] = scope, [*groups[latest[hidden]][1], factor]
            else:
                latest[hidden] = len(groups)
                groups.append((list(factor.scope), [factor]))

        factors, sources, targets = [], [NO_INTS], [NO_INTS]
        for scope, members in groups:
            if len(members) == 1:
                factors += members
                continue
            scope.sort(key=lambda variable: bool(is_hidden[variable]))
            factors.append(Factor(tuple(scope), cells, is_table=False))
            for member in members:
                sources.append(member.offset + offsets_over(scope, strides_of(member.scope, cards), cards))
                targets.append(cells - self.model_cells + np.arange(len(sources[-1])))
            cells += len(sources[-1])
        self.time_slice = TimeSlice(tuple(factors), time_slice.emissions)
        self.sources, self.targets, self.cells = np.concatenate(sources), np.concatenate(targets), cells

    def widened(self, potentials: Potentials) -> Potentials:
        logs = np.bincount(self.targets, potentials.logs[self.sources], self.cells - self.model_cells)
        return potentials._replace(
            cells=np.concatenate([potentials.cells, np.exp(logs)]), logs=np.concatenate([potentials.logs, logs])
        )

    def narrowed(self, counts: Floats) -> Floats:
        from_products = np.bincount(self.sources, counts[self.model_cells + self.targets], self.model_cells)
        return np.array(counts[: self.model_cells] + from_products)
