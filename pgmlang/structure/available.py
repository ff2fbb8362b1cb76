"""Available-case scores: each change to a family is judged on the rows that observe all of the larger family."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pgmlang.ir.arrays import Floats
from pgmlang.structure.counting import Counts, ScoreRule, neighbourhood
from pgmlang.structure.scoring import Parents, ScoredData, Scorer


class AvailableCaseScorer(Scorer):
    """A scorer whose `around` gives gains, and 0 for the family itself. They are of different rows, so have no sum."""

    def __init__(self, table: ScoredData, rules: Sequence[ScoreRule], threads: int) -> None:
        super().__init__(table, rules, threads)
        # As a parent, a column of one state, missing where another is, changes nothing but which rows count.
        cards = np.append(table.cards, np.ones(self.size, np.int64))
        self._doubled = Counts.of(cards, np.concatenate([table.codes, np.minimum(table.codes, 0)]), table.weights)
        self.price *= 3

    def _around(self, family: tuple[int, Parents]) -> tuple[Floats, int]:
        (child, parents), table, rule = family, self.table, self.rules[family[0]]
        rows = self._rows["first" if table.is_static[child] else "later" if "later" in self._rows else "all"]
        at, gains = rows & (table.codes[[child, *parents]] >= 0).all(axis=0), np.zeros(self.size)
        if child in table.leaves:
            for node in set(range(self.size)) - {child}:
                observed, toggled = at & (table.codes[node] >= 0), tuple(sorted({*parents} ^ {node}))
                before = self._gaussian(observed, child, parents, rule)
                gains[node] = self._gaussian(observed, child, toggled, rule) - before if before > -np.inf else 0.0
            return gains, 0
        doubled = self._doubled
        counts = doubled._replace(
            codes=doubled.codes.compress(at, axis=1), hot=doubled.hot[at], weights=doubled.weights[at]
        )
        scores, cells = neighbourhood(counts, child, np.array(parents, np.int64), rule)
        gains = scores[: self.size] - scores[self.size :]
        gains[child] = 0
        return gains, cells
