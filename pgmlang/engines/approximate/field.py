"""The form that every approximate method takes: log weights over just the variables and states still in doubt."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pgmlang.engines.approximate.driver import NoWeight
from pgmlang.engines.approximate.loops import LANES, fill_places, unsigned
from pgmlang.engines.exact.graph import FactorGraph
from pgmlang.engines.exact.support import Scopes, Support, propagate
from pgmlang.execution.jit import helper, kernel
from pgmlang.ir.arrays import Bools, Floats, Ints, States, ranks_within, starts_of


class LogFactorGraph(NamedTuple):
    """A Markov random field, as flat arrays of log potentials.

    Factor f is over `members[starts[f]:starts[f + 1]]`, and has `logs[offsets[f]:offsets[f + 1]]`.
    Variable v is the members at `uses[use_starts[v]:use_starts[v + 1]]`. Each member has its factor in `owners`.
    From `compact`, factor v is over variable v alone, no other scope lies within another, and no log is above 0.
    """

    cards: Ints
    starts: Ints
    members: Ints
    offsets: Ints
    logs: Floats
    use_starts: Ints
    uses: Ints
    owners: Ints

    @staticmethod
    def over(cards: Ints, starts: Ints, members: Ints, logs: Floats | None = None) -> LogFactorGraph:
        sizes = np.multiply.reduceat(np.append(cards[members], 1), starts)[:-1]
        offsets = starts_of(np.where(np.diff(starts) > 0, sizes, 1))
        use_starts = starts_of(np.bincount(members, minlength=len(cards)))
        owners = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
        logs = np.zeros(offsets[-1]) if logs is None else logs
        uses = np.argsort(members, kind="stable")
        return LogFactorGraph(cards, starts, members, offsets, logs, use_starts, uses, owners)

    @property
    def scopes(self) -> Scopes:
        return Scopes(self.starts, self.members)

    @property
    def state_count(self) -> int:
        return int(self.cards.sum())

    @property
    def has_zeros(self) -> bool:
        return bool((self.logs == -np.inf).any())

    def graph(self) -> FactorGraph:
        count = len(self.starts) - 1
        has_zero = np.diff(starts_of(self.logs == -np.inf)[self.offsets]) > 0
        is_energy, child = np.ones(count, bool), np.full(count, -1)
        return FactorGraph(
            self.cards, self.starts, self.members, self.offsets[:-1], -self.logs, is_energy, has_zero, child
        )

    def summed_into(self, starts: Ints, members: Ints, hosts: Ints) -> LogFactorGraph:
        """A field with those scopes, in which each of these factors is added to its host."""
        field = LogFactorGraph.over(self.cards, starts, members)
        _add_to_hosts.costing(10 * len(hosts) + len(field.logs))(self, field, hosts)
        return field

    def log_weights(self, states: States) -> Floats:
        """(samples,)."""
        weigh = _log_weights.costing(len(self.members) * states.shape[1])
        return weigh(self, np.ascontiguousarray(states, np.int32))

    def tally(self, states: States, weights: Floats, sums: Floats) -> None:
        """Add each sample's weight to its cell of each factor, in its own lane of the (cells, LANES) sums."""
        _count_cells.compiled(self, states, weights, sums)

    def probs(self, q: Floats) -> Floats:
        """Each cell's probability under a product distribution. One that is positive never rounds to 0."""
        return _probs.costing(3 * len(self.logs))(self, starts_of(self.cards), q)

    def clamped(self, variables: Ints, states: Ints) -> LogFactorGraph:
        logs, kept = self.logs.copy(), self.offsets[variables] + states
        logs[cells_of(self.offsets, variables)], logs[kept] = -np.inf, self.logs[kept]
        return self._replace(logs=logs)

    def point_mass(self, states: Ints) -> Floats:
        probs = np.zeros(self.state_count)
        probs[starts_of(self.cards)[:-1] + states] = 1
        return probs


def cells_of(starts: Ints, items: Ints) -> Ints:
    """The places `starts[i]:starts[i + 1]` of each item, end to end."""
    lengths = starts[items + 1] - starts[items]
    return np.repeat(starts[items], lengths) + ranks_within(lengths)


def members_of(graph: FactorGraph, factors: Ints) -> Ints:
    """The factors' scopes, end to end."""
    return graph.members[cells_of(graph.starts, factors)]


class Compact(NamedTuple):
    """A graph less its settled variables. The field's v is its `variables[v]`, with the live states in `support`."""

    field: LogFactorGraph
    log_scale: float
    variables: Ints
    support: Support

    def restore(self, watched: Ints, states: States, wanted: Ints, full: States) -> None:
        """From the states of the field's `watched` variables, fill in those of the graph's `wanted` ones, sorted."""
        _restore.costing(full.size)(self.support, self.variables[watched], states, wanted, full)

    def expanded(self, field: LogFactorGraph, cards: Ints) -> FactorGraph:
        """Another field on the same variables, over the graph's variables and all their states."""
        full = LogFactorGraph.over(cards, field.starts, self.variables[field.members])
        full.logs[:] = -np.inf
        graph, factors = full.graph(), np.arange(len(field.starts) - 1)
        full.logs[_live_places.costing(3 * len(field.logs))(graph, factors, self.support, field.offsets)] = field.logs
        return full.graph()


def compact(graph: FactorGraph, factors: Ints, allowed: Bools) -> Compact:
    """The product of the factors over the allowed states is exp(log_scale) times the field's."""
    if (reduced := propagate(graph, factors, allowed)) is None:
        raise NoWeight
    support, (starts, axes) = reduced
    variables, members = np.unique(axes, return_inverse=True)
    count, has_axes = len(variables), np.diff(starts) > 0
    loose = LogFactorGraph.over(support.cards[variables], np.append(starts[:-1][has_axes], len(axes)), members)
    sizes = np.ones(len(factors), np.int64)
    sizes[has_axes] = np.diff(loose.offsets)
    values = graph.values[_live_places.costing(3 * sizes.sum())(graph, factors, support, starts_of(sizes))]
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = np.where(np.repeat(graph.is_energy[factors], sizes), -values, np.log(values))
    loose.logs[:] = logs[np.repeat(has_axes, sizes)]

    hosts, widths = _hosts.costing(20 * len(members))(loose), np.diff(loose.starts)
    kept = np.flatnonzero((hosts == np.arange(len(hosts))) & (widths > 1))
    field = loose.summed_into(
        starts_of(np.append(np.ones(count, np.int64), widths[kept])),
        np.append(np.arange(count), members[cells_of(loose.starts, kept)]),
        np.where(widths > 1, count + np.searchsorted(kept, hosts), members[loose.starts[:-1]]),
    )
    peaks = np.maximum.reduceat(field.logs, field.offsets[:-1]) if count else np.zeros(0)
    if (peaks == -np.inf).any():
        raise NoWeight
    field.logs[:] -= np.repeat(peaks, np.diff(field.offsets))
    return Compact(field, float(peaks.sum() + logs[np.repeat(~has_axes, sizes)].sum()), variables, support)


@kernel
def _live_places(graph: FactorGraph, factors: Ints, support: Support, offsets: Ints) -> Ints:
    """Where in `graph.values` each factor's cells at live states are."""
    places = np.empty(offsets[-1], np.int64)
    for at, factor in enumerate(factors):
        first, cells, stride = offsets[at], 1, 1
        places[first] = graph.offsets[factor]
        for member in range(graph.starts[factor + 1] - 1, graph.starts[factor] - 1, -1):
            variable = graph.members[member]
            for state in range(support.cards[variable] - 1, -1, -1):
                shift = stride * support.states[support.starts[variable] + state]
                for cell in range(first, first + cells):
                    places[cell + state * cells] = places[cell] + shift
            cells *= support.cards[variable]
            stride *= graph.cards[variable]
    return places


@kernel
def _hosts(field: LogFactorGraph) -> Ints:
    """For each factor of several variables, the first of the widest that hold them all."""
    _, starts, members, _, _, use_starts, uses, owners = field
    hosts, marks = np.arange(len(starts) - 1), np.full(len(field.cards), -1)
    for factor in range(len(hosts)):
        width, rarest = starts[factor + 1] - starts[factor], members[starts[factor]]
        for member in range(starts[factor], starts[factor + 1]):
            variable = members[member]
            marks[variable] = factor
            if use_starts[variable + 1] - use_starts[variable] < use_starts[rarest + 1] - use_starts[rarest]:
                rarest = variable
        widest = width - 1
        for use in range(use_starts[rarest], use_starts[rarest + 1] if width > 1 else 0):
            other, shared = owners[uses[use]], 0
            if starts[other + 1] - starts[other] > widest:
                for member in range(starts[other], starts[other + 1]):
                    shared += marks[members[member]] == factor
                if shared == width:
                    hosts[factor], widest = other, starts[other + 1] - starts[other]
    return hosts


@kernel
def _add_to_hosts(old: LogFactorGraph, new: LogFactorGraph, hosts: Ints) -> None:
    largest = 1
    for host in hosts:
        largest = max(largest, new.offsets[host + 1] - new.offsets[host])
    places = np.empty(largest, np.int64)
    for factor, host in enumerate(hosts):
        first, end, start, stop = new.starts[host], new.starts[host + 1], old.starts[factor], old.starts[factor + 1]
        for cell in range(fill_places(new.cards, new.members, first, end, old.members, start, stop, places)):
            new.logs[new.offsets[host] + cell] += old.logs[old.offsets[factor] + places[cell]]


@helper
def _locate(field: LogFactorGraph, factor: int, states: States, places: Ints) -> None:
    places[:] = 0
    for member in range(field.starts[factor], field.starts[factor + 1]):
        variable, card = field.members[member], field.cards[field.members[member]]
        for sample in range(len(places) if card > 1 else 0):
            places[sample] = places[sample] * card + states[variable, sample]


@kernel
def _log_weights(field: LogFactorGraph, states: States) -> Floats:
    totals, places, logs = np.zeros(states.shape[1]), np.empty(states.shape[1], np.int64), field.logs
    for factor in range(len(field.starts) - 1):
        _locate(field, factor, states, places)
        first = field.offsets[factor]
        for sample in range(len(places)):
            totals[sample] += logs[unsigned(first + places[sample])]
    return totals


@kernel
def _count_cells(field: LogFactorGraph, states: States, weights: Floats, sums: Floats) -> None:
    places = np.empty(states.shape[1], np.int64)
    for factor in range(len(field.starts) - 1):
        _locate(field, factor, states, places)
        first = field.offsets[factor]
        for sample in range(len(places)):
            sums[unsigned(first + places[sample]), unsigned(sample) % unsigned(LANES)] += weights[sample]


@kernel
def _restore(support: Support, variables: Ints, states: States, wanted: Ints, full: States) -> None:
    """A variable that is not in the field has one live state, or is still to be drawn."""
    row, live = 0, support.states
    for at, variable in enumerate(wanted):
        while row < len(variables) and variables[row] < variable:
            row += 1
        if row < len(variables) and variables[row] == variable:
            first = support.starts[variable]
            for sample in range(full.shape[1]):
                full[at, sample] = live[unsigned(first + states[row, sample])]
        elif variable < len(support.cards):
            full[at, :] = live[support.starts[variable]]


@helper
def fill_probs(field: LogFactorGraph, firsts: Ints, q: Floats, factor: int, skipped: int, probs: Floats) -> int:
    """The product of the members' probabilities at each cell, leaving out one. Gives that one's stride."""
    probs[0], cells, stride = 1.0, 1, 0
    for member in range(field.starts[factor + 1] - 1, field.starts[factor] - 1, -1):
        variable = field.members[member]
        stride = cells if member == skipped else stride
        for state in range(field.cards[variable] - 1, -1, -1):
            prob = 1.0 if member == skipped else q[firsts[variable] + state]
            for cell in range(cells):
                probs[state * cells + cell] = max(probs[cell] * prob, 1e-300) if min(probs[cell], prob) > 0 else 0.0
        cells *= field.cards[variable]
    return stride


@kernel
def _probs(field: LogFactorGraph, firsts: Ints, q: Floats) -> Floats:
    probs = np.empty(len(field.logs))
    for factor in range(len(field.starts) - 1):
        fill_probs(field, firsts, q, factor, -1, probs[field.offsets[factor] :])
    return probs
