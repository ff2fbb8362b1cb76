"""Divides variables into blocks, each narrow enough to be solved exactly when the others are held."""

from __future__ import annotations

from collections import Counter

import numpy as np

from pgmlang.engines.approximate.buckets import BucketTreeBuilder, listed
from pgmlang.engines.approximate.field import LogFactorGraph, cells_of
from pgmlang.engines.exact import order
from pgmlang.engines.exact.support import Scopes
from pgmlang.execution.jit import kernel
from pgmlang.ir.arrays import Floats, Ints, starts_of

HARD = 100.0  # the coupling of a factor with zeros
TIGHT = 4.0  # a log odds ratio past which one variable can hardly move without the other


def couplings(field: LogFactorGraph) -> Floats:
    """For each factor, the most that its other variables change one variable's log odds."""
    return _couplings.costing(5 * len(field.logs))(field)


@kernel
def _couplings(field: LogFactorGraph) -> Floats:
    cards, starts, members, offsets, logs, _, _, _ = field
    strengths = np.zeros(len(starts) - 1)
    for factor in range(len(cards), len(strengths)):
        first, end, stride = offsets[factor], offsets[factor + 1], 1
        for member in range(starts[factor + 1] - 1, starts[factor] - 1, -1):
            card = cards[members[member]]
            for state in range(1, card):
                low, high = np.inf, -np.inf
                for outer in range(first, end, stride * card):
                    for cell in range(outer, outer + stride):
                        a, b = logs[cell], logs[cell + state * stride]
                        if min(a, b) == -np.inf:
                            low, high = -HARD, HARD
                        else:
                            low, high = min(low, b - a), max(high, b - a)
                strengths[factor] = min(max(strengths[factor], high - low), HARD)
            stride *= card
    return strengths


def parts_of(field: LogFactorGraph, labels: Ints) -> tuple[Scopes, Ints]:
    """Each factor cut into a scope for each block that it touches; and the factor that each is from."""
    sorting = np.lexsort((labels[field.members], field.owners))
    members = field.members[sorting]
    firsts = np.flatnonzero(np.diff(field.owners, prepend=-1) | np.diff(labels[members], prepend=-1))
    return Scopes(np.append(firsts, len(members)), members), field.owners[firsts]


def merged(field: LogFactorGraph, strengths: Floats, most_cells: float) -> Ints:
    """A label for each variable. Blocks pair off across their strongest joins, round after round, while they fit."""
    labels, refused = np.arange(len(field.cards)), set[tuple[int, int, int]]()
    inner = np.flatnonzero((field.owners[1:] == field.owners[:-1]) & (strengths[field.owners[1:]] > 0))
    # Each member is joined to the last, which in a table is the child.
    ends = np.stack([field.members[inner], field.members[field.starts[field.owners[inner] + 1] - 1]])
    while True:
        low, high = np.sort(labels[ends], axis=0)
        pairs, which = np.unique(low * len(labels) + high, return_inverse=True)
        sizes, by_label = np.bincount(labels, minlength=len(labels)), np.argsort(labels, kind="stable")
        bounds, (low, high) = starts_of(sizes), np.divmod(pairs, max(len(labels), 1))
        joins = np.bincount(which, strengths[field.owners[inner]], len(pairs)) / np.sqrt(sizes[low] + sizes[high])
        taken, target = set[int](), np.arange(len(labels))
        for a, b in np.stack([low, high], axis=1)[np.argsort(-joins, kind="stable")].tolist():
            if a == b or a in taken or b in taken or (key := (a, b, int(sizes[a] + sizes[b]))) in refused:
                continue
            if _fits(field, np.sort(by_label[cells_of(bounds, np.array([a, b]))]), most_cells):
                target[b] = a
                taken |= {a, b}
            else:
                refused.add(key)
        if not taken:
            return labels
        labels = target[labels]


def _fits(field: LogFactorGraph, variables: Ints, most_cells: float) -> bool:
    if np.log(field.cards[variables]).sum() <= np.log(most_cells) + 1e-9:
        return True
    members = np.sort(field.uses[cells_of(field.use_starts, variables)])
    starts = np.append(np.flatnonzero(np.diff(field.owners[members], prepend=-1)), len(members))
    scopes = Scopes(starts, np.searchsorted(variables, field.members[members]))
    stages = np.zeros(len(variables), np.int64)
    return order.greedy(field.cards[variables], stages, scopes, most_cells * len(variables) + 1).largest <= most_cells


def coloured(field: LogFactorGraph, labels: Ints) -> Ints:
    """Few labels: blocks that share no factor become one, as they can be solved together."""
    (starts, members), owners = parts_of(field, labels)
    blocks, factors_of = labels[members[starts[:-1]]].tolist(), dict[int, list[int]]()
    for block, factor in zip(blocks, owners.tolist(), strict=True):
        factors_of.setdefault(block, []).append(factor)
    bounds = starts_of(np.bincount(owners)).tolist()
    colours: dict[int, int] = {}
    for block, factors in factors_of.items():
        near = {colours.get(other) for factor in factors for other in blocks[bounds[factor] : bounds[factor + 1]]}
        colours[block] = min(set(range(len(near) + 1)) - near)
    return np.array([colours[block] for block in labels.tolist()], np.int64)


def around_cutsets(field: LogFactorGraph, turns: Ints, doubt: Floats, most_cells: float) -> Ints:
    """Block 0 is all but a cutset, which prefers variables with little `doubt`; block 1 the same within that."""
    labels, scopes, sizer = np.zeros(len(field.cards), np.int64), listed(field.scopes), BucketTreeBuilder(field.cards)
    left, label, doubts = turns.tolist(), 0, (doubt + 0.02).tolist()
    while left:
        turn = {variable: at for at, variable in enumerate(left)}
        buckets: list[set[int]] = [set() for _ in left]
        for scope in scopes:
            buckets[min(map(turn.__getitem__, scope))] |= scope
        degrees, cut = Counter(variable for scope in scopes for variable in scope), set[int]()
        for variable, bucket in zip(left, buckets, strict=True):
            rest = sorted(
                bucket - cut - {variable}, key=lambda v: doubts[v] / degrees[v] / (1 + turn[v] - turn[variable]) ** 0.5
            )
            while rest and sizer.cells(rest) * (1 if variable in cut else sizer.cards[variable]) > most_cells:
                cut.add(rest.pop(0))
            if rest:
                buckets[min(map(turn.__getitem__, rest))].update(rest)
        label, left = label + 1, [variable for variable in left if variable in cut]
        labels[left] = label
        scopes = [inner for scope in scopes if (inner := scope & cut)]
    return labels


def ordered_within(field: LogFactorGraph, labels: Ints) -> tuple[list[tuple[int, frozenset[int]]], list[int]]:
    """The blocks' parts of factors, and an elimination order that takes the blocks one after another."""
    scopes, owners = parts_of(field, labels)
    turns = order.greedy(field.cards, np.zeros(len(labels), np.int64), scopes, np.inf).variables
    turns = turns[np.argsort(labels[turns], kind="stable")]
    return list(zip(owners.tolist(), listed(scopes), strict=True)), turns.tolist()
