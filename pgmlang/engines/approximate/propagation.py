"""Loopy belief propagation, on logs. It is exact on a tree, and has no guarantee elsewhere."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from pgmlang.engines.approximate.driver import NoWeight, Resources, settle
from pgmlang.engines.approximate.field import LogFactorGraph
from pgmlang.engines.approximate.loops import log_sum
from pgmlang.engines.approximate.mean_field import entropy
from pgmlang.engines.exact import order
from pgmlang.execution.jit import helper, kernel
from pgmlang.ir.arrays import Floats, Ints, starts_of

_UNDAMPED = 20  # iterations, when no damping is given


class _Messages(NamedTuple):
    """Log messages. Member m's factor sends its variable `sent[places[m]:places[m + 1]]`. For each state, from
    `firsts`, `totals` is the sum of the finite messages and `zeros` counts the others."""

    places: Ints
    sent: Floats
    firsts: Ints
    totals: Floats
    zeros: Ints
    floor: float  # for a finite message: lower than any on a tree, and it stops one on a loop from falling for ever


class Propagation:
    """A run of sum-product or, if `maximises`, of max-product. It leaves each factor's log `beliefs`."""

    def __init__(
        self,
        field: LogFactorGraph,
        resources: Resources,
        damping: float | None = None,
        iterations: int = 1000,
        tolerance: float = 1e-9,
        maximises: bool = False,
    ) -> None:
        self.field, self.resources, self.options = field, resources, (damping, iterations, tolerance)
        places, states = starts_of(field.cards[field.members]), field.state_count
        floor = -1000 + float(field.logs[field.logs > -np.inf].sum())
        totals, zeros = np.zeros(states), np.zeros(states, np.int64)
        messages = _Messages(places, np.zeros(places[-1]), starts_of(field.cards), totals, zeros, floor)
        # Inwards and then outwards, which is all that a tree needs.
        ranks = order.breadth_first(len(field.cards), field.scopes)[field.members]
        self._turns = np.argsort(np.maximum.reduceat(ranks, field.starts[:-1]) if states else ranks, kind="stable")
        weight, done = 1e-300 if maximises else 1.0, 0

        def step() -> float:
            nonlocal done
            done, kept = done + 1, 0.5 * (done >= _UNDAMPED) if damping is None else damping
            turns = np.concatenate([self._turns[::-1], self._turns])
            if (change := _send.costing(20 * len(field.logs))(field, messages, turns, kept, weight)) < 0:
                raise NoWeight
            return change

        self.diagnostics = settle(resources, "bp", step, iterations, tolerance)
        self.beliefs = _beliefs.costing(5 * len(field.logs))(field, messages)
        if np.isnan(self.beliefs).any():
            raise NoWeight

    def log_total(self) -> float:
        """Bethe's: each factor's E[log weight] + H, less each variable's H for each of its factors but one."""
        field, probs = self.field, np.exp(self.beliefs)
        marginals, extra = probs[: field.state_count], np.repeat(np.diff(field.use_starts) - 1, field.cards)
        singles = float((extra * marginals * np.log(np.where(marginals > 0, marginals, 1))).sum())
        return float((probs[probs > 0] * field.logs[probs > 0]).sum()) + entropy(probs) + singles

    def joint(self, variables: list[int]) -> Floats:
        """Log probabilities: from a factor that holds them all, or by the chain rule, with a run for each condition."""
        field = self.field
        if not variables:
            return np.zeros(())
        first, *rest = variables
        for factor in field.owners[field.uses[field.use_starts[first] : field.use_starts[first + 1]]].tolist():
            scope = field.members[field.starts[factor] : field.starts[factor + 1]].tolist()
            if set(rest) <= set(scope):
                cells = self.beliefs[field.offsets[factor] : field.offsets[factor + 1]].reshape(field.cards[scope])
                cells = np.moveaxis(cells, [scope.index(v) for v in variables], range(len(variables)))
                return np.array(np.logaddexp.reduce(cells.reshape(*field.cards[variables], -1), axis=-1))
        logs = np.full(field.cards[variables], -np.inf)
        for state, log_prob in enumerate(self.joint([first]).tolist()):
            try:
                given = Propagation(field.clamped(np.array([first]), np.array([state])), self.resources, *self.options)
            except NoWeight:
                continue
            logs[state] = log_prob + given.joint(rest)
            self.diagnostics["converged"] &= given.diagnostics["converged"]
        if logs.max() == -np.inf:
            raise NoWeight
        return np.array(logs - np.logaddexp.reduce(logs, axis=None))

    def best_states(self) -> Ints:
        """Factor by factor, outwards, the best cell that agrees with those chosen; so ties stay consistent."""
        return _decode.costing(5 * len(self.beliefs))(self.field, self.beliefs, self._turns)


@helper
def _product(field: LogFactorGraph, messages: _Messages, factor: int, skipped: int, cells: Floats) -> int:
    """The factor times what each member but one hears from its other factors. Gives that one's stride."""
    cells[0], count, stride = 0.0, 1, 0
    for member in range(field.starts[factor + 1] - 1, field.starts[factor] - 1, -1):
        variable = field.members[member]
        stride = count if member == skipped else stride
        for state in range(field.cards[variable] - 1, -1, -1):
            at, sent = messages.firsts[variable] + state, messages.sent[messages.places[member] + state]
            heard = (
                -np.inf
                if messages.zeros[at] > (sent == -np.inf)
                else messages.totals[at] - (sent if sent > -np.inf else 0.0)
            )
            for cell in range(count):
                cells[state * count + cell] = cells[cell] + (0.0 if member == skipped else heard)
        count *= field.cards[variable]
    for cell in range(count):
        cells[cell] += field.logs[field.offsets[factor] + cell]
    return stride


@kernel
def _send(field: LogFactorGraph, messages: _Messages, turns: Ints, kept: float, weight: float) -> float:
    """Gives the largest relative change in a message, or -1 if one is all zeros."""
    cells, gathered, new, change = (
        np.empty(len(field.logs)),
        np.empty(len(field.logs)),
        np.empty(len(messages.totals)),
        0.0,
    )
    for factor in turns:
        size = field.offsets[factor + 1] - field.offsets[factor]
        for member in range(field.starts[factor], field.starts[factor + 1]):
            stride = _product(field, messages, factor, member, cells)
            card, peak = field.cards[field.members[member]], -np.inf
            for state in range(card):
                count = 0
                for outer in range(state * stride, size, stride * card):
                    for cell in range(outer, outer + stride):
                        gathered[count], count = cells[cell], count + 1
                new[state] = log_sum(gathered, 0, count, weight)
                peak = max(peak, new[state])
            if peak == -np.inf:
                return -1.0
            for state in range(card):
                at, place = messages.firsts[field.members[member]] + state, messages.places[member] + state
                old = messages.sent[place]
                if old == -np.inf:
                    continue
                if new[state] == -np.inf:
                    messages.sent[place], change = -np.inf, 1.0
                    messages.totals[at] -= old
                    messages.zeros[at] += 1
                    continue
                move = max(new[state] - peak, messages.floor) - old
                messages.sent[place] += (1 - kept) * move
                messages.totals[at] += (1 - kept) * move
                change = max(change, abs(move) / (1 - old))
    return change


@kernel
def _beliefs(field: LogFactorGraph, messages: _Messages) -> Floats:
    """The log probability of each cell of each factor."""
    beliefs = np.empty(len(field.logs))
    for factor in range(len(field.starts) - 1):
        first, end = field.offsets[factor], field.offsets[factor + 1]
        _product(field, messages, factor, -1, beliefs[first:])
        total = log_sum(beliefs, first, end - first, 1.0)
        for cell in range(first, end):
            beliefs[cell] = beliefs[cell] - total if total > -np.inf else math.nan
    return beliefs


@kernel
def _decode(field: LogFactorGraph, beliefs: Floats, turns: Ints) -> Ints:
    states = np.full(len(field.cards), -1)
    for factor in turns:
        best, chosen = -np.inf, -1
        for cell in range(field.offsets[factor + 1] - field.offsets[factor]):
            left, agrees = cell, True
            for member in range(field.starts[factor + 1] - 1, field.starts[factor] - 1, -1):
                left, state = divmod(left, field.cards[field.members[member]])
                agrees &= states[field.members[member]] < 0 or states[field.members[member]] == state
            if agrees and (chosen < 0 or beliefs[field.offsets[factor] + cell] > best):
                best, chosen = beliefs[field.offsets[factor] + cell], cell
        for member in range(field.starts[factor + 1] - 1, field.starts[factor] - 1, -1):
            chosen, states[field.members[member]] = divmod(chosen, field.cards[field.members[member]])
    return states
