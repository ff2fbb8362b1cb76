"""A model as flat arrays, and the part of it that a question needs."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pgmlang.execution.jit import helper, kernel
from pgmlang.ir.arrays import NO_INTS, Bools, Floats, Ints

NO_VALUES = -1


class FactorGraph(NamedTuple):
    """Factors as flat arrays. Factor f is over `members[starts[f]:starts[f + 1]]`, from `values[offsets[f]]` on."""

    cards: Ints
    starts: Ints
    members: Ints
    offsets: Ints  # or NO_VALUES
    values: Floats  # row-major
    is_energy: Bools  # its weights are exp(-values)
    has_zero: Bools
    child: Ints  # the variable whose conditional table it is, or -1

    def scope(self, factor: int) -> Ints:
        return self.members[self.starts[factor] : self.starts[factor + 1]]

    def cells(self, factor: int) -> Floats:
        return self.values[self.offsets[factor] :][: self.cards[self.scope(factor)].prod()]

    def extended(self, more: FactorGraph) -> FactorGraph:
        """With more factors, over the variables of `more`, which begin with these."""
        offsets = np.where(more.offsets == NO_VALUES, NO_VALUES, more.offsets + len(self.values))
        return FactorGraph(
            more.cards,
            np.concatenate([self.starts, more.starts[1:] + len(self.members)]),
            np.concatenate([self.members, more.members]),
            np.concatenate([self.offsets, offsets]),
            np.concatenate([self.values, more.values]),
            np.concatenate([self.is_energy, more.is_energy]),
            np.concatenate([self.has_zero, more.has_zero]),
            np.concatenate([self.child, more.child]),
        )


def ancestry(graph: FactorGraph, usable: Bools, seeds: Ints) -> Ints:
    """The usable factors that do not sum to one once only `seeds` matter, parents' tables first.

    Those are the undirected factors, and the tables of the seeds, of those factors' variables, and of
    all their ancestors.
    """
    walk = _ancestry.costing(2 * len(graph.members))
    return walk(len(graph.cards), graph.starts, graph.members, graph.child, usable, seeds)


def joined_to(graph: FactorGraph, factors: Ints, blocked: Bools, seeds: Ints, marked: Bools) -> Bools:
    """Which of `factors` a path through unblocked variables joins to a seed, or to a marked factor."""
    find = _roots.costing(4 * len(graph.members))
    roots = find(graph.starts, graph.members, factors, blocked, np.array(seeds), marked)
    return np.array(roots[:-1] == roots[-1])


def components(graph: FactorGraph, factors: Ints, blocked: Bools) -> Ints:
    """A label for each of `factors`, shared by those that paths through unblocked variables join."""
    find, unmarked = _roots.costing(4 * len(graph.members)), np.zeros(len(graph.child), bool)
    return find(graph.starts, graph.members, factors, blocked, NO_INTS, unmarked)[:-1]


@kernel
def _ancestry(variables: int, starts: Ints, members: Ints, child: Ints, usable: Bools, seeds: Ints) -> Ints:
    table_of = np.full(variables, -1)
    roots = np.empty(len(child) + len(seeds), np.int64)
    root_count = 0
    for factor in range(len(child)):
        if usable[factor] and child[factor] >= 0:
            table_of[child[factor]] = factor
        elif usable[factor]:
            roots[root_count] = factor
            root_count += 1
    for seed in seeds:
        if table_of[seed] >= 0:
            roots[root_count] = table_of[seed]
            root_count += 1
    cursor = np.full(len(child), -1)
    stack, ordered = np.empty(len(child), np.int64), np.empty(len(child), np.int64)
    ordered_count = 0
    for root in roots[:root_count]:
        if cursor[root] >= 0:
            continue
        cursor[root], stack[0], depth = starts[root], root, 1
        while depth:
            factor = stack[depth - 1]
            if cursor[factor] == starts[factor + 1]:
                ordered[ordered_count] = factor
                ordered_count += 1
                depth -= 1
                continue
            above = table_of[members[cursor[factor]]]
            cursor[factor] += 1
            if above >= 0 and cursor[above] < 0:
                cursor[above], stack[depth] = starts[above], above
                depth += 1
    return ordered[:ordered_count]


@helper
def _root(roots: Ints, item: int) -> int:
    while roots[item] != item:
        roots[item] = roots[roots[item]]
        item = roots[item]
    return item


@kernel
def _roots(starts: Ints, members: Ints, factors: Ints, blocked: Bools, seeds: Ints, marked: Bools) -> Ints:
    """Union-find over the variables, then the factors, then one item for all that is sought."""
    first = len(blocked)
    sought = first + len(factors)
    roots = np.arange(sought + 1)
    for seed in seeds:
        roots[seed] = sought
    for at, factor in enumerate(factors):
        if marked[factor]:
            roots[first + at] = sought
        for member in range(starts[factor], starts[factor + 1]):
            if not blocked[members[member]]:
                roots[_root(roots, first + at)] = _root(roots, members[member])
    for item in range(first, sought + 1):
        roots[item] = _root(roots, item)
    return roots[first:]
