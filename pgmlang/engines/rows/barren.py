"""Leaves a variable out of each row in which neither it nor any descendant is observed.

It sums to 1 there, so the row says nothing of its table. Counting it all the same would slow EM, make an unseen
setting look seen, and in variational Bayes pass for evidence. So each such table gains a parent that flags those rows,
and under the flag the variable is certainly in its first state.
"""

from __future__ import annotations

from collections import Counter
from math import prod

import numpy as np

from pgmlang.engines.rows.model import Factor, Potentials, RowModel, SufficientStats
from pgmlang.ir.arrays import NO_INTS, Bools
from pgmlang.ir.rows import Rows


class Barren:
    """The pruning, row by row, of barren variables: those with no observed descendant.

    `model` has the flags. Unless it `sees_all` the rows, they only show which columns have missing cells.
    """

    def __init__(self, model: RowModel, rows: Rows, sees_all: bool) -> None:
        self._unpruned, self._order = model, self._prunable(model, rows)
        self._kept = self._before_blank_ends(rows)
        flags = self._flags(rows)
        tabled = {factor.scope[-1] for part in model.slices for factor in part.factors if factor.is_table}
        self._flagged = [v for v in self._order if v in tabled and (not sees_all or flags[v].any())]
        # One that is never missing but where it is barren is then as good as observed.
        self._settled = [
            v
            for v in self._flagged
            if model.column_of[v] >= 0
            and (
                np.array_equal(flags[v], rows.codes[model.column_of[v]] < 0)
                if sees_all
                else not self._children.get(v) and not self._columns.get(v)
            )
        ]
        self.model = self._with_flags(len(rows.codes))

    def _prunable(self, model: RowModel, rows: Rows) -> list[int]:
        """The variables that may be barren in some row, children first."""
        self._children: dict[int, set[int]] = {}
        self._columns: dict[int, set[int]] = {}  # of its numeric children
        is_missing = np.append(rows.codes.min(axis=1, initial=0) < 0, True)[model.column_of]
        is_missing[[*model.previous, *model.previous.values()]] = False
        parents: dict[int, set[int]] = {}
        for part in model.slices if is_missing.any() else ():
            links = [(factor.scope, factor.is_table, ()) for factor in part.factors]
            for scope, is_table, columns in (*links, *((e.parents, e.is_table, e.columns) for e in part.emissions)):
                if is_table:
                    parents.setdefault(scope[-1], set()).update(scope[:-1])
                    for parent in scope[:-1]:
                        self._children.setdefault(parent, set()).add(scope[-1])
                elif columns and all(np.isnan(rows.reals[column].sum()) for column in columns):
                    for parent in scope:
                        self._columns.setdefault(parent, set()).update(columns)
                else:
                    is_missing[list(scope)] = False
        waiting = Counter({variable: len(children) for variable, children in self._children.items()})
        order = [v for v in parents if is_missing[v] and not waiting[v]]
        for variable in order:
            waiting.subtract(parents[variable])
            order += [v for v in sorted(parents[variable]) if is_missing[v] and not waiting[v] and v in parents]
        return order

    def _flags(self, rows: Rows) -> dict[int, Bools]:
        flags: dict[int, Bools] = {}
        for variable in self._order:
            column = self._unpruned.column_of[variable]
            flag = rows.codes[column] < 0 if column >= 0 else np.ones(rows.size, bool)
            for child in self._children.get(variable, ()):
                flag &= flags[child]
            for column in self._columns.get(variable, ()):
                flag &= np.isnan(rows.reals[column])
            flags[variable] = flag
        return flags

    def _before_blank_ends(self, rows: Rows) -> np.ndarray | None:
        """The steps up to each series' last observation, if any come after: there a hidden chain is barren too."""
        parts = self._unpruned.slices
        links = [factor.is_table for part in parts for factor in part.factors]
        links += [emission.is_table or bool(emission.columns) for part in parts for emission in part.emissions]
        if self._unpruned.later is None or not all(links):
            return None
        children = [factor.scope[-1] for part in parts for factor in part.factors]
        children += [emission.parents[-1] for part in parts for emission in part.emissions if emission.is_table]
        codes = [column for column in set(self._unpruned.column_of[children].tolist()) if column >= 0]
        reals = list({column for part in parts for emission in part.emissions for column in emission.columns})

        def is_observed(some: Rows) -> Bools:
            return np.array((some.codes[codes] >= 0).any(axis=0) | ~np.isnan(some.reals[reals]).all(axis=0))

        if is_observed(rows.take(np.flatnonzero(np.roll(rows.is_first, -1)))).all():
            return None
        observed, series = np.flatnonzero(is_observed(rows)), rows.series_of()
        last = np.full(series[-1] + 1, -1)
        last[series[observed]] = observed
        return np.flatnonzero(np.arange(rows.size) <= last[series]) if len(observed) else None

    def _with_flags(self, first_column: int) -> RowModel:
        model, count = self._unpruned, len(self._flagged)
        flag_of, offsets = dict(zip(self._flagged, range(len(model.cards), len(model.cards) + count), strict=True)), {}
        sources, end = [NO_INTS], model.cells

        def flagged(factor: Factor) -> Factor:
            nonlocal end
            if not factor.is_table or factor.scope[-1] not in flag_of:
                return factor
            if factor.offset not in offsets:
                cells = np.arange(prod(model.cards[list(factor.scope)].tolist()))
                is_first_state = cells % model.cards[factor.scope[-1]] == 0
                sources.extend([factor.offset + cells, model.cells + is_first_state])  # at a 0, and then a 1
                offsets[factor.offset], end = end, end + 2 * len(cells)
            return Factor((flag_of[factor.scope[-1]], *factor.scope), offsets[factor.offset])

        first, *later = (part._replace(factors=tuple(map(flagged, part.factors))) for part in model.slices)
        self._sources = np.concatenate(sources)
        cards, column_of = (
            np.append(model.cards, [2] * count),
            np.append(model.column_of, first_column + np.arange(count)),
        )
        return RowModel(cards.astype(np.int64), column_of, end, first, next(iter(later), None), model.previous)

    def flagged(self, rows: Rows) -> Rows:
        rows = rows if self._kept is None else rows.take(self._kept)
        if not self._flagged:
            return rows
        flags = self._flags(rows)
        codes = np.concatenate([rows.codes, np.array([flags[v] for v in self._flagged], rows.codes.dtype)])
        settled = self._unpruned.column_of[self._settled]
        codes[settled] = np.maximum(codes[settled], 0)
        return rows._replace(codes=codes)

    def widened(self, potentials: Potentials) -> Potentials:
        if not self._flagged:
            return potentials
        cells = np.append(potentials.cells, np.append(potentials.cells, [0, 1])[self._sources])
        logs = np.append(potentials.logs, np.append(potentials.logs, [-np.inf, 0])[self._sources])
        return potentials._replace(cells=cells, logs=logs)

    def narrowed(self, statistics: SufficientStats) -> SufficientStats:
        cells, counts = self._unpruned.cells, statistics.counts
        statistics.counts = counts[:cells] + np.bincount(self._sources, counts[cells:], cells + 2)[:cells]
        if self._kept is not None:
            statistics.impossible = self._kept[statistics.impossible].tolist()
        return statistics
