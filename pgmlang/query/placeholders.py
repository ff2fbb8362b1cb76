"""Placeholders in a query: the rows of fitted tables whose parent settings had no data and no prior.

A query passes through one if the parents are in that setting and the table bears on the answer.
"""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from pgmlang.engines.approximate.driver import Resources
from pgmlang.engines.exact.graph import joined_to
from pgmlang.engines.exact.planner import Goal
from pgmlang.errors import Error, listing
from pgmlang.ir import evidence as ev
from pgmlang.ir.arrays import NO_INTS, Bools, Floats, Ints, starts_of
from pgmlang.ir.learned import PLACEHOLDER_HINT, LearnedTable
from pgmlang.ir.model import Kind, Plate, Variables
from pgmlang.lower.budget import Budget, TooCostly
from pgmlang.lower.conditioning import Posterior, Slice
from pgmlang.lower.network import ones
from pgmlang.query.choosing import approximate
from pgmlang.query.context import QueryContext
from pgmlang.query.numeric import Measured
from pgmlang.query.query import Query, Run
from pgmlang.query.questions import ratio_of

_MOST_CHANCE = 0.01
_MOST_SHARE = 0.1  # of the probability of an event that is asked for
_ROUNDING = 1e-12
_QUICK_OPERATIONS = 1e9  # worth an exact check of an answer by another method


def listed(variables: Variables, tables: Iterable[LearnedTable]) -> str:
    """The tables' placeholders in words; empty if they have none."""
    rows = [(t.scope, row) for t in tables if t.placeholders is not None for row in np.flatnonzero(t.placeholders)]
    names = [variables.row_name(scope, int(row)) for scope, row in rows[:3]]
    return listing(names + [f"{len(rows) - 3:,} more"] * (len(rows) > 3))


def vet(
    posterior: Posterior, evidence: ev.Evidence, method: str | None, resources: Resources, budget: Budget
) -> str | None:
    """Refuses a query that leans on placeholders. If it rests on them a little, gives a note; and else None.

    `evidence` is the query's own, with its measurements. `method` stands in where the exact engine is too costly.
    """
    plates = _bearing(posterior, evidence)
    return _Passage(posterior, plates, method, resources, budget).verdict() if plates else None


class _Masks(NamedTuple):
    """(n, k + 1) tables that share a mask over k parents. Each `is_in_divisor` if the conditions alone need it."""

    plate: Plate
    scopes: Ints
    is_in_divisor: Bools


def _bearing(posterior: Posterior, evidence: ev.Evidence) -> list[_Masks]:
    """The tables with placeholders that a path through unobserved variables joins to what is asked."""
    whole, network, measured = posterior.base, posterior.network, Measured(posterior.network, evidence)
    graph, walls = whole.graph, whole.seen >= 0
    walls[posterior.given] = True

    def marks(*groups: Ints) -> Bools:
        return np.isin(np.arange(len(graph.cards)), np.concatenate(groups))

    def members(factors: Ints) -> Ints:
        return graph.members[np.repeat(np.isin(np.arange(len(graph.child)), factors), np.diff(graph.starts))]

    factors = whole.needed(posterior.targets)
    if not posterior.is_absolute:
        factors = factors[joined_to(graph, factors, walls, posterior.targets, np.zeros(len(graph.child), bool))]
    is_child, is_open = marks(graph.child[factors]), marks(members(factors), posterior.targets) & ~walls
    is_unknown, is_needed = np.isnan(measured.known), marks(members(whole.needed(posterior.given)))
    is_measured = marks(network.variables.heads(np.flatnonzero(~is_unknown & ~measured.is_imposed)))
    is_asked = marks(members(factors), network.variables.heads(posterior.numeric[is_unknown[posterior.numeric]]))

    found = []
    for plate in network.placeholders:
        parents, children = plate.scopes[:, :-1], plate.scopes[:, -1]
        bears = is_child[children]
        if plate.kind is Kind.DENSITY:
            bears = is_asked[children] | is_measured[children] & (posterior.is_absolute | is_open[parents].any(axis=1))
        if bears.any():
            found.append(_Masks(plate, plate.scopes[bears], (is_needed | is_measured)[children[bears]]))
    return found


class _Passage:
    """Beliefs give each placeholder's own chance, and their sum bounds the chance of any. If that does not settle it,
    the chance of any is 1 - Z(with the placeholders ruled out) / Z."""

    def __init__(
        self, posterior: Posterior, masks: list[_Masks], method: str | None, resources: Resources, budget: Budget
    ) -> None:
        self.posterior, self.masks, self.resources, self.budget = posterior, masks, resources, budget
        self.method, self.is_exact = None if method in ("exact", "bounds") else method, True
        # An entry for each placeholder of each table: the table's number, the row, and the place among the beliefs.
        self.scopes = [(own.plate, scope) for own in masks for scope in own.scopes]
        is_marked = [np.tile(np.ravel(np.array(own.plate.values)), (len(own.scopes), 1)) for own in masks]
        self.places = np.flatnonzero(np.concatenate(is_marked, axis=None))
        self.starts = starts_of(np.repeat([own.shape[1] for own in is_marked], [len(own) for own in is_marked]))
        self.table = np.searchsorted(self.starts, self.places, side="right") - 1
        self.row = self.places - self.starts[self.table]

    def verdict(self) -> str | None:
        posterior, event = self.posterior, self.posterior.event
        chances = np.array(self._solve(self._chances(posterior.base)))
        if event and self.is_exact and chances.any():  # a placeholder that the event rules out cannot change it
            with suppress(TooCostly):
                within = self._chances(posterior.base.given(event, posterior.network), of_event=True)
                is_in_divisor = np.concatenate([own.is_in_divisor for own in self.masks])[self.table]
                chances *= is_in_divisor | (np.array(self._exactly(within)) > 0)
        if not chances.any():
            return (
                None if self.is_exact else f"this may rest a little on {self._name(0)}, or another setting with no data"
            )

        asked = self._probabilities(event) if event else np.ones(1)
        limits, found = np.minimum(_MOST_CHANCE, _MOST_SHARE * asked), np.array([chances.sum()])
        if not len(posterior.given) and chances.max() > limits[0]:  # one is enough
            chances *= np.arange(len(chances)) == chances.argmax()
            found[0] = chances.max()
        elif len(posterior.given) or found[0] > max(limits[0], 1e3 * _ROUNDING):
            found = np.nan_to_num(1 - self._probabilities(self._avoiding(chances > 0)) - _ROUNDING).clip(0)
        is_over = found > limits * (1 + 1e-9)
        worst = int(np.argmax(found + is_over))
        if len(posterior.given) and self.is_exact and found[worst]:
            states = np.array(np.unravel_index(worst, posterior.base.graph.cards[posterior.given].tolist()))
            there = posterior.base.given((ev.Assignment(posterior.given, states, None),), posterior.network)
            chances = (chances > 0) * np.array(self._solve(self._chances(there)))
        name, chance = self._name(int(chances.argmax())), _percent(float(found[worst]))
        others = " or another such setting" if np.count_nonzero(chances) > 1 else ""
        if not is_over.any():
            return f"the fit had no data for {name}; the chance of passing through it{others} is {chance}"
        beside = f", and the event's own is only {_percent(asked[worst])}" if found[worst] <= _MOST_CHANCE else ""
        message = f"this needs {name}, for which the fit had no data: the chance of passing through it{others}"
        raise Error(f"{message} is {chance}{beside}", None, PLACEHOLDER_HINT)

    def _name(self, entry: int) -> str:
        return self.posterior.network.variables.row_name(self.scopes[self.table[entry]][1].tolist(), self.row[entry])

    def _chances(self, whole: Slice, of_event: bool = False) -> Query:
        """Of each placeholder's setting."""
        probed = whole.plus([ones(own.scopes[:, :-1], whole.graph.cards) for own in self.masks])
        goal = Goal(beliefs=np.arange(len(whole.usable), len(probed.usable)))
        run = Run(probed, goal, NO_INTS, lambda outcome: outcome.beliefs()[self.places].tolist(), of_event)
        return Query(self.posterior, lambda _: [run], lambda found: found[0] or [0.0] * len(self.places))

    def _avoiding(self, is_counted: Bools) -> ev.Evidence:
        """The event that no parents are in the setting of a counted placeholder."""
        allowed = np.ones(self.starts[-1])
        allowed[self.places[is_counted]] = 0
        findings = []
        for at in np.unique(self.table[is_counted]).tolist():
            (plate, scope), weights = self.scopes[at], allowed[self.starts[at] : self.starts[at + 1]]
            findings.append(ev.Likelihood(scope[:-1], weights.reshape(plate.shape[:-1]), plate.span))
        return tuple(findings)

    def _probabilities(self, event: ev.Evidence) -> Floats:
        """For each setting of what is given: NaN if that is impossible."""
        query = ratio_of(self.posterior, event, NO_INTS, lambda ratio: ratio.probabilities().ravel().tolist())
        return np.array(self._solve(query))

    def _exactly(self, query: Query) -> Any:
        budget = self.budget._replace(operations=_QUICK_OPERATIONS) if self.method else self.budget
        return query.answer(self.resources.planner, budget)

    def _solve(self, query: Query) -> Any:
        if self.is_exact:
            with suppress(TooCostly):
                return self._exactly(query)
        self.is_exact, why = False, "the chance of passing through a setting with no data is past the exact budget"
        resources = self.resources
        context = QueryContext(
            query, self.budget, resources.planner, resources.progress, lambda: resources, self.method
        )
        return approximate(context, why).value


def _percent(chance: float) -> str:
    return f"{100 * chance:.3g}%" if chance > 1e-50 else "all but 0"
