"""The score of each family of nodes, cached. A graph's score is their sum, and higher is better."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pgmlang.execution.checkpoint import NO_CHECKPOINT, Checkpoint
from pgmlang.execution.workers import share
from pgmlang.families import normal_moments
from pgmlang.families.normal_moments import ColumnScale
from pgmlang.families.normal_wishart import NormalWishart
from pgmlang.ir.arrays import Bools, Floats, Ints, outer
from pgmlang.ir.rows import Moments, Normals, Rows
from pgmlang.structure.counting import MOST_CELLS, Counts, ScoreRule, neighbourhood

Parents = tuple[int, ...]  # sorted
Dag = tuple[Parents, ...]
_CACHED_BYTES = 5e8
_SHARED_PRICE = 1.5e5  # of a pass that repays waking a thread


class NumericNode(NamedTuple):
    """A real node's (n, d) values, and its prior's numbers, if it has one."""

    values: Floats
    prior: Floats | None


class ScoredData(NamedTuple):
    """Rows as nodes see them. A real node has one state, and its values in `leaves`.

    In time, a node may be another's value a step before, which is 0 where `is_first`; one that `is_static` counts
    once for a series.
    """

    cards: Ints
    codes: NDArray[Any]
    weights: Floats
    leaves: Mapping[int, NumericNode]
    is_first: Bools
    is_lag: Bools
    is_static: Bools

    def merged(self) -> ScoredData:
        """In an order that does not depend on that of the rows given; and without duplicates, if nothing is real."""
        if not self.leaves:
            rows, _ = Rows(self.codes, np.zeros((0, len(self.weights))), self.weights, self.is_first).merged()
            return self._replace(codes=rows.codes, weights=rows.weights, is_first=rows.is_first)
        reals = [column for leaf in self.leaves.values() for column in leaf.values.T]
        at = np.lexsort([self.weights, *self.codes, *reals])
        leaves = {node: leaf._replace(values=leaf.values[at]) for node, leaf in self.leaves.items()}
        codes, weights, is_first = self.codes[:, at], self.weights[at], self.is_first[at]
        return self._replace(codes=codes, weights=weights, leaves=leaves, is_first=is_first)


class Scorer:
    """Scores families. `work` counts about the nanoseconds that it has taken, the same on every machine."""

    def __init__(
        self, table: ScoredData, rules: Sequence[ScoreRule], threads: int, checkpoint: Checkpoint = NO_CHECKPOINT
    ) -> None:
        self.table, self.rules, self.threads, self.size, self.work = table, rules, threads, len(table.cards), 0.0
        self._rows = {"all": table.weights > 0}
        if table.is_lag.any():
            self._rows |= {"first": self._rows["all"] & table.is_first, "later": self._rows["all"] & ~table.is_first}
        self._counts = {
            name: Counts.of(table.cards, table.codes[:, at], table.weights[at]) for name, at in self._rows.items()
        }
        self._cache: dict[tuple[int, Parents], tuple[Floats, int]] = {}
        # A search that resumes is run again, with the scores at hand but charged for, so that it goes the same way.
        self._slot = checkpoint.slot()
        families, scores, cells = self._slot.saved or ([], [], [])
        self._earlier = {
            (family[0], tuple(family[1:])): pair for family, *pair in zip(families, scores, cells, strict=True)
        }
        self.price = 2e4 + len(table.weights) * (8 + table.cards.sum() / 24)

    def around(self, child: int, parents: Parents) -> Floats:
        """For each node, the family's score with it added or taken away; the family's own at `child`."""
        if (family := (child, parents)) not in self._cache:
            self.prepare([family])
        return self._cache[family][0]

    def cells(self, child: int, parents: Parents) -> int:
        self.around(child, parents)
        return self._cache[child, parents][1]

    def prepare(self, families: Sequence[tuple[int, Parents]]) -> None:
        """Scores them together, on several threads. A node for a step before has no family."""
        if len(self._cache) * (8 * self.size + 300) > _CACHED_BYTES:
            self._cache.clear()
        missing = [family for family in families if family not in self._cache and not self.table.is_lag[family[0]]]
        threads = self.threads if self.price * len(missing) > 2 * _SHARED_PRICE else 1
        for family, result in zip(missing, share(self._around, missing, threads, each=32), strict=True):
            self._cache[family] = result
            self._slot.save(self._kept)
            self.work += self.price_of(family[0]) + 22 * result[1] * self.size

    def price_of(self, child: int) -> float:
        return float(self.price * (20 * self.size if child in self.table.leaves else 1))

    def _kept(self) -> tuple[list[list[int]], Floats, list[int]]:
        known = self._earlier | self._cache
        scores, cells = zip(*known.values(), strict=True) if known else ((), ())
        return [[child, *parents] for child, parents in known], np.array(scores), list(cells)

    def family(self, child: int, parents: Parents, rule: ScoreRule | None = None) -> float:
        """In time, a family with a parent a step before has a second table, without those, for first steps."""
        rule, now = rule or self.rules[child], tuple(p for p in parents if not self.table.is_lag[p])
        if now != parents:
            return self._on("later", child, parents, rule) + self._on("first", child, now, rule)
        return self._on(self._rows_for(child), child, parents, rule)

    def is_small(self, child: int, parents: Parents) -> bool:
        return prod(self.table.cards[[*parents, child]].tolist()) <= MOST_CELLS

    def parameters(self, child: int, parents: Parents) -> int:
        cards, now = self.table.cards, [p for p in parents if not self.table.is_lag[p]]
        d = self.table.leaves[child].values.shape[1] if child in self.table.leaves else 0
        settings = prod(cards[list(parents)].tolist()) + (len(now) < len(parents)) * prod(cards[now].tolist())
        return settings * (d * (d + 3) // 2 if d else int(cards[child]) - 1)

    def _rows_for(self, child: int) -> str:
        return "first" if self.table.is_static[child] else "all"

    def _on(self, rows: str, child: int, parents: Parents, rule: ScoreRule) -> float:
        if child in self.table.leaves:
            return self._gaussian(self._rows[rows], child, parents, rule)
        return float(neighbourhood(self._counts[rows], child, np.array(parents, np.int64), rule, False)[0][child])

    def _around(self, family: tuple[int, Parents]) -> tuple[Floats, int]:
        if earlier := self._earlier.get(family):
            return earlier[0], earlier[1]
        (child, parents), is_lag = family, self.table.is_lag
        if child in self.table.leaves:
            toggled = (tuple(sorted({*parents} ^ {node} - {child})) for node in range(self.size))
            return np.array([self.family(child, subset) for subset in toggled]), 0

        def on(rows: str, subset: Parents) -> tuple[Floats, int]:
            return neighbourhood(self._counts[rows], child, np.array(subset, np.int64), self.rules[child])

        if not is_lag.any() or self.table.is_static[child]:
            return on(self._rows_for(child), parents)
        lags, now = [p for p in parents if is_lag[p]], tuple(p for p in parents if not is_lag[p])
        first = on("first", now)[0]
        scores = on("later", parents)[0] + np.where(is_lag, first[child], first)
        if not lags:
            return np.where(is_lag, scores, on("all", parents)[0]), 0
        scores[lags] = scores[lags] if len(lags) > 1 else self.family(child, now)
        return scores, 0

    def _gaussian(self, rows: Bools, child: int, parents: Parents, rule: ScoreRule) -> float:
        """A real node's score, on the rows in which all its components are observed."""
        (values, prior), table = self.table.leaves[child], self.table
        is_complete = ~np.isnan(values).any(axis=1)
        at, settings = np.flatnonzero(rows & is_complete), prod(table.cards[list(parents)].tolist())
        if settings > 1e6 or not len(at):
            return -np.inf if len(at) else 0.0
        columns = list(parents)
        keys = np.ravel_multi_index(tuple(table.codes[columns][:, at]), table.cards[columns]) if parents else 0 * at
        keys, weights, d = np.unique(keys, return_inverse=True)[1], table.weights[at], values.shape[1]
        centre = np.average(values[is_complete], axis=0, weights=table.weights[is_complete])
        variance = np.average((values[is_complete] - centre) ** 2, axis=0, weights=table.weights[is_complete])
        spread = ColumnScale(centre, np.sqrt(variance))
        totals = np.bincount(keys, weights).astype(float)

        def means(columns: Floats) -> Floats:
            return np.array([np.bincount(keys, weights * column) / totals for column in columns.T]).T

        mean = centre + means(values[at] - centre)
        moments = Moments(totals, mean, means(outer(values[at] - mean[keys]).reshape(-1, d * d)).reshape(-1, d, d))
        if len(rule.counts):
            before = NormalWishart.prior(prior, len(totals), spread)
            return before.log_evidence(before.updated(moments))
        if rule.penalty and parents and normal_moments.has_collapsed(moments, spread):  # it would score without limit
            return -np.inf
        cov = normal_moments.floored(moments.cov, spread)[0]
        loglik = normal_moments.expected_log_density(moments, Normals(mean, cov, np.zeros(len(totals))))
        return float(loglik - rule.penalty * settings * d * (d + 3) / 2)
