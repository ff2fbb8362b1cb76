"""What a query method is given: the query, its options, and the reduced model that it has to approximate."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pgmlang.engines.approximate.driver import NoWeight, Resources
from pgmlang.engines.approximate.field import Compact, cells_of, compact
from pgmlang.engines.exact.graph import FactorGraph, components
from pgmlang.engines.exact.planner import Cost, Goal, Planner, Weights
from pgmlang.ir.arrays import NO_INTS, Bools, Floats, Ints, equal_rows
from pgmlang.ir.evidence import mentioned
from pgmlang.ir.model import Kind, Plate
from pgmlang.lower.budget import Budget
from pgmlang.lower.conditioning import Posterior, Slice
from pgmlang.lower.network import NOWHERE, flatten
from pgmlang.query.query import Query, Run, Task

_BYTES_PER_MEMBER = 400  # of the working copies that the methods keep
_MOST_COLLAPSED_CELLS = 1 << 16


class Summary(NamedTuple):
    """What a run reads, from a method other than the exact engine."""

    goal: Goal
    table: Weights
    chances: Floats

    def weights(self) -> Weights:
        return self.table

    def log_total(self) -> float:
        return float(self.table.logs() + self.table.log_scale)

    def beliefs(self) -> Floats:
        return self.chances


class ReducedModel(NamedTuple):
    """`factors` are those of the slice that `compact` stands for."""

    compact: Compact
    factors: Ints
    is_helper: Bools  # for each variable of the field


@dataclass(frozen=True)
class QueryContext:
    """A query, with the `method` and `options` that follow its `using`, and the means to answer it.

    `get_resources` gives the same value every time. It is not called until needed, as it takes a random stream.
    """

    query: Query
    budget: Budget
    planner: Planner
    progress: Callable[[str], None]
    get_resources: Callable[[], Resources]
    method: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    given_model: ReducedModel | None = None

    @property
    def resources(self) -> Resources:
        return self.get_resources()

    @cached_property
    def model(self) -> ReducedModel:
        """What the evidence alone needs, from which a sampler draws."""
        return self.given_model or self.reduce(NO_INTS)

    def for_total(self, model: ReducedModel) -> QueryContext:
        """The context of a query for that model's log Z, with no `using`."""
        return replace(self, query=self.query._replace(task=Task.TOTAL), method=None, options={}, given_model=model)

    @property
    def posterior(self) -> Posterior:
        return self.query.posterior

    def reduce(self, wanted: Ints, whole: Slice | None = None, collapses: bool = False) -> ReducedModel:
        """What the `wanted` variables and the evidence need. If it `collapses`, narrow helpers are summed out."""
        whole = whole or self.posterior.base
        filled = self.posterior.filled(whole, wanted, self.budget)
        graph, factors = filled.graph, filled.needed(wanted)
        self.budget.require(Cost(0, _BYTES_PER_MEMBER * float(np.diff(graph.starts)[factors].sum())), "any method")
        is_helper = np.ones(len(graph.cards), bool)
        declared, dims = self.posterior.network.variables.declared, self.posterior.network.variables.dims
        is_helper[declared[dims[declared] == 0]] = is_helper[self.posterior.targets] = False
        if collapses:
            graph, factors = self._collapsed(filled, factors, is_helper)
        found = compact(graph, factors, filled.allowed)
        return ReducedModel(found, whole.needed(wanted), is_helper[found.variables])

    def _collapsed(self, whole: Slice, factors: Ints, is_helper: Bools) -> tuple[FactorGraph, Ints]:
        graph, kept, plates = whole.graph, [], []
        for group in equal_rows(components(graph, factors, ~is_helper)):
            members = np.unique(graph.members[cells_of(graph.starts, own := factors[group])]) if len(group) > 1 else ()
            scope = np.array([v for v in members if not is_helper[v] and whole.seen[v] < 0], np.int64)
            if len(group) == 1 or prod(graph.cards[scope].tolist()) > _MOST_COLLAPSED_CELLS:
                kept.append(factors[group])
                continue
            job = self.planner.job(graph, own, whole.allowed, Goal(keep=scope))
            if job is None:
                raise NoWeight
            self.budget.require(job.cost)
            table = job.run().weights()
            plates.append(
                Plate(Kind.ENERGY, scope[None], table.cells.shape, -(table.logs() + table.log_scale)[None], NOWHERE)
            )
        added = len(graph.child) + np.arange(len(plates))
        return graph.extended(flatten(plates, graph.cards)), np.concatenate([added, *kept])

    def above_reals(self) -> tuple[Ints, Slice]:
        """The targets with its parents in the place of each real one; and the slice without those ones' own weights,
        which need no approximating unless the evidence confines them."""
        whole, targets = self.posterior.base, self.posterior.targets
        reals = np.setdiff1d(
            targets[self.posterior.network.variables.dims[targets] != 0], mentioned(self.posterior.evidence)
        )
        graph, usable = whole.graph, whole.usable.copy()
        own = np.unique(np.searchsorted(graph.starts, np.flatnonzero(np.isin(graph.members, reals)), side="right") - 1)
        usable[own] = False
        return np.setdiff1d(np.append(targets, graph.members[cells_of(graph.starts, own)]), reals), whole._replace(
            usable=usable
        )

    def beyond(self, reduced: ReducedModel, run: Run) -> tuple[Slice, Ints]:
        """The run's slice, and its factors that the core does not stand for, parents' tables first."""
        usable = run.whole.usable.copy()
        usable[reduced.factors] = False
        whole = self.posterior.filled(run.whole._replace(usable=usable), run.wanted, self.budget)
        return whole, whole.needed(run.wanted)

    def finish(self, runs: list[Run], findings: list[Any]) -> Any:
        return self.query.finish([found and run.read(found) for run, found in zip(runs, findings, strict=True)])
