"""Available-case scores: each change to a family is judged on the rows that show the larger of the two whole."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pgmlang.ir.arrays import Floats
from pgmlang.structure.counting import Counts, ScoreRule, neighbourhood
from pgmlang.structure.scoring import Parents, ScoredData, Scorer


class Available(Scorer):
    """Its `around` gives gains, and 0 for the family itself: they are of different rows, and add up to no score."""

    def __init__(self, table: ScoredData, rules: Sequence[ScoreRule], threads: int) -> None:
        super().__init__(table, rules, threads)
        # As a parent, a column of one state with another's holes changes nothing but which rows count.
        cards = np.append(table.cards, np.ones(self.size, np.int64))
        self._doubled = Counts.of(cards, np.concatenate([table.codes, np.minimum(table.codes, 0)]), table.weights)
        self.price *= 3

    def _around(self, family: tuple[int, Parents]) -> tuple[Floats, int]:
        (child, parents), table, rule = family, self.table, self.rules[family[0]]
        rows = self._rows["first" if table.is_static[child] else "later" if "later" in self._rows else "all"]
        at, gains = rows & (table.codes[[child, *parents]] >= 0).all(axis=0), np.zeros(self.size)
        if child in table.leaves:
            for node in set(range(self.size)) - {child}:
                shown, toggled = at & (table.codes[node] >= 0), tuple(sorted({*parents} ^ {node}))
                before = self._gaussian(shown, child, parents, rule)
                gains[node] = self._gaussian(shown, child, toggled, rule) - before if before > -np.inf else 0.0
            return gains, 0
        whole = self._doubled
        counts = whole._replace(codes=whole.codes.compress(at, axis=1), hot=whole.hot[at], weights=whole.weights[at])
        scores, cells = neighbourhood(counts, child, np.array(parents, np.int64), rule)
        gains = scores[: self.size] - scores[self.size :]
        gains[child] = 0
        return gains, cells
