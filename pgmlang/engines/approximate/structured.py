"""Structured mean field: q is a product over blocks, and each block is solved by the exact engine.

Every factor is cut into a part for each block that it touches. Taking a part's joint states as one variable makes
the update that of plain mean field: a part's log table is E[log factor | the part].
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pgmlang.engines.approximate import blocks, mean_field
from pgmlang.engines.approximate.driver import Diagnostics, Resources, settle
from pgmlang.engines.approximate.field import LogFactorGraph, cells_of
from pgmlang.engines.exact.planner import Goal
from pgmlang.ir.arrays import Floats, Ints, starts_of

_WORK = 3e9


class Structured(NamedTuple):
    """A structured mean field, proportional to the product of the factors `q`, and its bound on log Z."""

    bound: float
    q: LogFactorGraph
    diagnostics: Diagnostics


def product_field(cards: Ints, q: Floats) -> LogFactorGraph:
    with np.errstate(divide="ignore"):
        return LogFactorGraph.over(cards, np.arange(len(cards) + 1), np.arange(len(cards)), np.log(q))


def structured(
    field: LogFactorGraph, resources: Resources, labels: Ints, start: Floats, iterations: int | None = None
) -> Structured:
    """From a product distribution with a finite bound, which no update lowers. The blocks are numbered from 0."""
    scopes, owners = blocks.parts_of(field, labels)
    parts, part_labels = LogFactorGraph.over(field.cards, *scopes), labels[scopes.axes[scopes.starts[:-1]]]
    logs = field.summed_into(field.starts, scopes.axes, np.arange(len(field.starts) - 1)).logs
    coarse = LogFactorGraph.over(np.diff(parts.offsets), starts_of(np.bincount(owners)), np.arange(len(owners)), logs)
    beliefs, groups = parts.probs(start), [np.flatnonzero(part_labels == b) for b in np.unique(labels)]
    entropies, everything = np.zeros(len(groups)), np.ones(field.state_count, bool)
    best, spent = -np.inf, 0.0

    def sweep() -> float:
        nonlocal best, spent
        for block, factors in enumerate(groups):
            cells = cells_of(parts.offsets, factors)
            parts.logs[cells] = mean_field.expected_logs(coarse, beliefs, factors)[cells]
            job = resources.planner.job(parts.graph(), factors, everything, Goal(beliefs=np.arange(len(factors))))
            assert job is not None
            if job.cost.is_floor or job.cost.memory_bytes > resources.memory_bytes:
                raise MemoryError
            outcome, spent = job.run(), spent + job.cost.operations + 100 * len(field.logs)
            beliefs[cells] = outcome.beliefs()
            likely = cells[beliefs[cells] > 0]
            entropies[block] = outcome.log_total() - (beliefs[likely] * parts.logs[likely]).sum()
        before, best = best, mean_field.expected_log_weight(coarse, beliefs) + float(entropies.sum())
        return 0.0 if len(groups) < 2 or (spent > _WORK and not iterations) else best - before

    stop = settle(resources, "structured mean field", sweep, iterations or 200, 1e-7 * len(field.cards))
    stop["converged"] &= bool(iterations or spent <= _WORK or len(groups) < 2)
    return Structured(best, parts, stop)


def over_strong_joins(
    field: LogFactorGraph,
    resources: Resources,
    start: Floats,
    most_cells: float,
    least: float = 0,
    iterations: int | None = None,
) -> Structured:
    """With blocks grown across the couplings above `least`."""
    strengths = blocks.couplings(field)
    labels = blocks.merged(field, np.where(strengths >= least, strengths + 1e-9, 0), most_cells)
    result = structured(field, resources, blocks.coloured(field, labels), start, iterations)
    return result._replace(diagnostics=result.diagnostics | {"blocks": len(np.unique(labels))})
