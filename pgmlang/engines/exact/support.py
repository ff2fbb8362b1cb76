"""Rules out the states that zeros and evidence forbid, before anything is planned."""

from typing import NamedTuple

import numpy as np

from pgmlang.engines.exact.graph import NO_VALUES, FactorGraph
from pgmlang.execution.jit import helper, kernel
from pgmlang.ir.arrays import Bools, Ints, ranks_within, starts_of


class Support(NamedTuple):
    """The live states: variable v can only be in `states[starts[v]:starts[v] + cards[v]]`."""

    cards: Ints
    starts: Ints
    states: Ints

    def of(self, variable: int) -> Ints:
        return self.states[self.starts[variable] :][: self.cards[variable]]

    def live(self) -> Bools:
        """A flag for each state of each variable."""
        firsts, flags = np.repeat(self.starts[:-1], self.cards), np.zeros(len(self.states), bool)
        flags[firsts + self.states[firsts + ranks_within(self.cards)]] = True
        return flags


class Scopes(NamedTuple):
    """Lists of variables, end to end: scope i is `axes[starts[i]:starts[i + 1]]`."""

    starts: Ints
    axes: Ints


def propagate(graph: FactorGraph, factors: Ints, allowed: Bools) -> tuple[Support, Scopes] | None:
    """Arc consistency: drop each state for which some factor is zero whatever the other states are.

    `allowed` has a flag for each state of each variable. Gives the live states, and each factor's scope
    less the variables that have only one; or None if a variable is left with none.
    """
    assert (graph.offsets[factors] != NO_VALUES).all()
    starts = starts_of(graph.cards)
    support = Support(np.zeros(len(graph.cards), np.int64), starts, np.empty(starts[-1], np.int64))
    scopes = Scopes(np.zeros(len(factors) + 1, np.int64), np.empty(len(graph.members), np.int64))
    run = _propagate.costing(5 * len(graph.members) + len(allowed) + len(graph.values))
    if not run(graph, factors, allowed, support, scopes):
        return None
    return support, Scopes(scopes.starts, scopes.axes[: scopes.starts[-1]])


@kernel
def _propagate(graph: FactorGraph, factors: Ints, allowed: Bools, support: Support, scopes: Scopes) -> bool:
    cards, starts, states = support
    scope_starts, members = graph.starts, graph.members
    for variable in range(len(cards)):
        for state in range(graph.cards[variable]):
            if allowed[starts[variable] + state]:
                states[starts[variable] + cards[variable]] = state
                cards[variable] += 1
        if cards[variable] == 0:
            return False

    # For each variable, a linked list of the factors with zeros that hold it.
    first_use = np.full(len(cards), -1)
    next_use, user = np.empty(len(members), np.int64), np.empty(len(members), np.int64)
    queue, is_queued = np.empty(len(factors) + 1, np.int64), np.zeros(len(graph.child), np.bool_)
    head = tail = 0
    for factor in factors:
        if graph.has_zero[factor]:
            queue[tail], is_queued[factor] = factor, True
            tail += 1
            for use in range(scope_starts[factor], scope_starts[factor + 1]):
                next_use[use], user[use] = first_use[members[use]], factor
                first_use[members[use]] = use

    supported, digits = np.zeros(len(states), np.bool_), np.zeros(64, np.int64)
    while head != tail:
        factor = queue[head]
        head = (head + 1) % len(queue)
        if not _mark_supported(graph, factor, support, supported, digits):
            return False
        for member in range(scope_starts[factor], scope_starts[factor + 1]):
            variable, kept = members[member], 0
            for at in range(starts[variable], starts[variable] + cards[variable]):
                if supported[at]:
                    states[starts[variable] + kept], supported[at] = states[at], False
                    kept += 1
            use = first_use[variable] if kept < cards[variable] else -1
            cards[variable] = kept
            while use >= 0:
                if not is_queued[user[use]]:
                    queue[tail], is_queued[user[use]] = user[use], True
                    tail = (tail + 1) % len(queue)
                use = next_use[use]
        is_queued[factor] = False

    end = 0
    for at, factor in enumerate(factors):
        for member in range(scope_starts[factor], scope_starts[factor + 1]):
            if cards[members[member]] > 1:
                scopes.axes[end] = members[member]
                end += 1
        scopes.starts[at + 1] = end
    return True


@helper
def _mark_supported(graph: FactorGraph, factor: int, support: Support, supported: Bools, digits: Ints) -> bool:
    """Mark the live states that occur in a live cell of positive weight, and say whether there is one."""
    cards, starts, states = support
    values, full_cards = graph.values, graph.cards
    scope = graph.members[graph.starts[factor] : graph.starts[factor + 1]]
    zero = np.inf if graph.is_energy[factor] else 0.0
    if len(scope) == 0:
        return bool(values[graph.offsets[factor]] != zero)
    last, unmarked, any_cell = scope[-1], 0, False
    for axis in range(len(scope)):
        digits[axis] = starts[scope[axis]]
        unmarked += cards[scope[axis]]
    while unmarked:
        row = 0
        for axis in range(len(scope) - 1):
            row = (row + states[digits[axis]]) * full_cards[scope[axis + 1]]
        row += graph.offsets[factor]
        any_in_row = False
        for at in range(starts[last], starts[last] + cards[last]):
            if values[row + states[at]] != zero:
                any_in_row = any_cell = True
                unmarked -= not supported[at]
                supported[at] = True
        if any_in_row:
            for axis in range(len(scope) - 1):
                unmarked -= not supported[digits[axis]]
                supported[digits[axis]] = True
        axis = len(scope) - 2
        while axis >= 0 and digits[axis] + 1 == starts[scope[axis]] + cards[scope[axis]]:
            digits[axis] = starts[scope[axis]]
            axis -= 1
        if axis < 0:
            break
        digits[axis] += 1
    return any_cell
