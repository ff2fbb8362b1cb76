"""Writes rows out as one factor graph for the exact engine, which slices each row by its own cells.

That is slower than lanes for a narrow model, but can do a wide one whose rows are mostly observed, and it
can maximise. Where even that is too wide, mean field takes the same graph.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from pgmlang.engines.approximate import mean_field
from pgmlang.engines.approximate.driver import NoWeight, Resources, Unreliable
from pgmlang.engines.exact.graph import FactorGraph
from pgmlang.engines.exact.planner import Cost, Goal, Job, Outcome, Planner
from pgmlang.engines.rows.model import EmissionBatch, Potentials, RowModel, SufficientStats
from pgmlang.engines.rows.stage import Stage, digest
from pgmlang.ir.arrays import NO_INTS, Bools, Floats, Ints, equal_rows, ranks_within, starts_of
from pgmlang.ir.rows import Rows

_CELLS_A_GRAPH = 500_000
_JUDGED_STEPS = 8


class _Factors(NamedTuple):
    """One factor for each of some rows: (rows, k) scopes, and the offsets of their cells."""

    scopes: Ints
    offsets: Ints
    size: int


class _Written(NamedTuple):
    graph: FactorGraph
    allowed: Bools
    parts: list[tuple[Stage, Ints, list[EmissionBatch]]]
    groups: list[_Factors]


class Grounder:
    """Writes rows out as a factor graph.

    `stages` are for first and later rows. If `is_linked`, a row's previous variables are the row before's.
    """

    def __init__(
        self, model: RowModel, stages: Sequence[Stage], is_linked: bool, threads: int, require: Callable[[Cost], None]
    ) -> None:
        self.model, self.stages, self.is_linked, self.threads, self.require = model, stages, is_linked, threads, require
        sizes = (sum(prod(model.cards[list(f.scope)].tolist()) for f in s.time_slice.factors) for s in stages)
        self.cells = min(max(sizes) + max(sum(stage.soft_sizes) for stage in stages), 10**300)

    def _groups(self, rows: Rows) -> Iterator[Ints]:
        """Rows for one graph: whole series, of one weight, as only their total likelihood can be read."""
        most = max(1, _CELLS_A_GRAPH // (self.cells + len(self.model.cards)))
        for same in equal_rows(rows.weights):
            firsts = np.flatnonzero(rows.is_first[same]) if self.is_linked else np.arange(len(same))
            cuts = firsts[np.flatnonzero(np.diff(firsts // most, prepend=-1))]
            yield from (same[start:end] for start, end in pairwise([*cuts.tolist(), len(same)]))

    def _solved(self, rows: Rows, attempt: Callable[[Ints, bool], bool]) -> list[int]:
        """Attempt every group, halving one that fails. Gives the first rows of the series that are impossible."""
        pending, impossible = list(self._groups(rows))[::-1], []
        while pending:
            at = pending.pop()
            firsts = np.flatnonzero(rows.is_first[at]) if self.is_linked else np.arange(len(at))
            if attempt(at, len(firsts) == 1):
                continue
            if len(firsts) == 1:
                impossible.append(int(at[0]))
            else:
                pending += np.split(at, [firsts[len(firsts) // 2]])[::-1]
        return impossible

    def _ids(self, steps: Ints, variables: Sequence[int]) -> Ints:
        width, before = len(self.model.cards), {old: new for new, old in self.model.previous.items()}
        shifts = [before[v] - width if self.is_linked and v in before else v for v in variables]
        return steps[:, None] * width + np.array(shifts, np.int64)

    def _written(self, potentials: Potentials | None, rows: Rows, extra: Floats | None = None) -> _Written:
        """The graph of these rows, flat if there are no potentials. `extra` is (n, kept states): a log factor a row."""
        cards, column_of, *_ = self.model
        self.require(Cost(0, 24.0 * rows.size * self.cells))
        values, groups, parts = [-potentials.logs if potentials else np.zeros(self.model.cells)], [], []

        def add(steps: Ints, scope: Sequence[int], offset: int = 0, logs: Floats | None = None) -> None:
            size, offsets = prod(cards[list(scope)].tolist()), np.full(len(steps), offset)
            if logs is not None:
                offsets = sum(map(len, values)) + np.arange(len(steps)) * size
                values.append(-logs.ravel())
            groups.append(_Factors(self._ids(steps, scope), offsets, size))

        for stage, steps in zip(
            self.stages, (np.flatnonzero(rows.is_first), np.flatnonzero(~rows.is_first)), strict=False
        ):
            batches = stage.emitted(potentials, rows.take(steps)) if potentials and len(steps) else []
            parts.append((stage, steps, batches))
            for scope, offset, _ in stage.time_slice.factors:
                add(steps, scope, offset)
            for at, (emission, size) in enumerate(zip(stage.time_slice.emissions, stage.soft_sizes, strict=True)):
                logs = batches[at].log_weights().T if batches else np.zeros((len(steps), size))
                add(steps, [v for v in emission.parents if stage.is_hidden[v]], logs=logs)
        if extra is not None:
            add(np.arange(rows.size), self.stages[0].keep, logs=extra)

        widths = np.concatenate([NO_INTS, *(np.full(*group.scopes.shape) for group in groups)])
        everywhere = np.ones(len(widths), bool)
        graph = FactorGraph(
            np.tile(cards, rows.size),
            starts_of(widths),
            np.concatenate([NO_INTS, *(group.scopes.ravel() for group in groups)]),
            np.concatenate([NO_INTS, *(group.offsets for group in groups)]),
            np.concatenate(values),
            everywhere,
            everywhere,
            np.full(len(widths), -1),
        )
        seen = np.full((rows.size, len(cards)), -1)
        seen[:, column_of >= 0] = rows.codes[column_of[column_of >= 0]].T
        of_state = np.repeat(seen.ravel(), graph.cards)
        allowed = (of_state < 0) | (of_state == ranks_within(graph.cards))
        return _Written(graph, allowed, parts, groups)

    def _job(self, written: _Written, goal: Goal) -> Job | None:
        return Planner(self.threads).job(written.graph, np.arange(len(written.graph.child)), written.allowed, goal)

    def _exactly(self, written: _Written, goal: Goal, is_last_try: bool) -> Outcome | None:
        job = self._job(written, goal)
        if job is None or ((job.cost.memory_bytes > 2e8 or job.cost.is_floor) and not is_last_try):
            return None
        self.require(job.cost)
        return outcome if (outcome := job.run()).is_possible else None

    def _by_mean_field(self, written: _Written, goal: Goal, guess: Floats | None) -> mean_field.Product | None:
        resources = Resources(np.random.default_rng(0), Planner(self.threads), 1e9)
        try:
            return mean_field.in_place_of_exact(written.graph, written.allowed, goal, resources, guess)
        except (NoWeight, Unreliable):
            return None

    def cost(self, rows: Rows) -> Cost:
        """Of an exact pass, judged by the row with the most missing cells, or by the first steps of its series."""
        worst = int((rows.codes < 0).sum(axis=0).argmax())
        first = int(np.flatnonzero(rows.is_first[: worst + 1])[-1])
        some = rows.take(slice(first, first + (_JUDGED_STEPS if self.model.later else 1)))
        if self.cells > 1e9:
            return Cost(float(self.cells), 24.0 * self.cells)
        written = self._written(None, some)
        job = self._job(written, Goal(beliefs=np.arange(len(written.graph.child))))
        return job.cost._replace(operations=job.cost.operations * rows.size / some.size) if job else Cost(0, 0)

    def run(
        self, potentials: Potentials, rows: Rows, counts: bool, is_variational: bool
    ) -> tuple[SufficientStats, list[Floats]]:
        statistics, requested = SufficientStats(potentials), self.stages[0].requested
        height = (
            self.model.cards[requested.variable]
            if requested.variable >= 0
            else 2 * len(requested.columns) or requested.fills * len(rows.reals)
        )
        answers = np.full((height, rows.size), np.nan)

        def attempt(at: Ints, is_last_try: bool) -> bool:
            some = rows.take(at)
            marginals = self._ids(np.arange(len(at)), [requested.variable] if requested.variable >= 0 else []).ravel()
            wants_beliefs = counts or requested.fills or bool(requested.columns)
            written = self._written(potentials, some)
            outcome: Outcome | mean_field.Product | None
            goal = Goal(marginals=marginals, beliefs=np.arange(len(written.graph.child) * wants_beliefs))
            if not is_variational:
                outcome = self._exactly(written, goal, is_last_try)
            elif outcome := self._by_mean_field(written, goal, potentials.guesses.get(key := (int(at[0]), len(at)))):
                statistics.guesses[key] = outcome.q
            if outcome is None:
                return False
            _, _, parts, groups = written
            weight = float(some.weights[0])
            statistics.loglik += weight * outcome.log_total()
            beliefs = outcome.beliefs()
            if requested.variable >= 0:
                answers[:, at] = beliefs.reshape(len(at), -1).T
            if wants_beliefs:
                cuts = np.cumsum([group.size * len(group.offsets) for group in groups])
                each = (b.reshape(-1, g.size).T * weight for b, g in zip(np.split(beliefs, cuts), groups, strict=False))
                for stage, steps, batches in parts:
                    for factor, belief in zip(stage.time_slice.factors, each, strict=False):
                        statistics.counts[factor.offset :][: len(belief)] += belief.sum(axis=1)
                    responsibilities = [next(each) for _ in stage.time_slice.emissions]
                    if not len(steps):
                        continue
                    pairs = zip(responsibilities, stage.time_slice.emissions, strict=True)
                    wanted = [share for share, e in pairs if e.columns and e.columns == requested.columns]
                    stage_answers = digest(
                        stage, batches, some.take(steps), responsibilities, next(iter(wanted), None), statistics
                    )
                    if stage_answers is not None:
                        answers[:, at[steps]] = stage_answers
            return True

        statistics.impossible = self._solved(rows, attempt)[:10]
        return statistics, [answers] if height else []

    def best(self, potentials: Potentials, rows: Rows, variables: list[int], extra: Floats | None) -> Ints:
        """(variables, n): their most probable joint states in each row; -1 in an impossible one."""
        states = np.full((len(variables), rows.size), -1)

        def attempt(at: Ints, is_last_try: bool) -> bool:
            goal = Goal(maximise=self._ids(np.arange(len(at)), variables).ravel())
            written = self._written(potentials, rows.take(at), None if extra is None else extra[at])
            if outcome := self._exactly(written, goal, is_last_try):
                states[:, at] = outcome.best_states().reshape(len(at), -1).T
            return outcome is not None

        self._solved(rows._replace(weights=np.ones(rows.size)), attempt)
        return states

    def drawn(
        self, potentials: Potentials, rows: Rows, variables: list[int], count: int, random: np.random.Generator
    ) -> Ints:
        """(variables, count, n): joint draws of their states given each row."""
        states = np.zeros((len(variables), count, rows.size), np.int64)

        def attempt(at: Ints, is_last_try: bool) -> bool:
            if outcome := self._exactly(self._written(potentials, rows.take(at)), Goal(draws=True), is_last_try):
                ids = self._ids(np.arange(len(at)), variables)
                states[:, :, at] = np.concatenate(
                    [draw[ids] for draw in outcome.draws(count, NO_INTS, random)], axis=2
                ).transpose(1, 2, 0)
            return outcome is not None

        self._solved(rows._replace(weights=np.ones(rows.size)), attempt)
        return states
