"""A time slice compiled for lanes: variables that data always holds are sliced away, and the rest planned once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from math import prod

import numpy as np

from pgmlang.engines.exact import order, plan
from pgmlang.engines.exact.support import Scopes
from pgmlang.engines.rows import lanes
from pgmlang.engines.rows.model import EmissionBatch, Potentials, Requested, RowModel, SufficientStats, TimeSlice
from pgmlang.ir.arrays import NO_INTS, Bools, Floats, Ints, starts_of
from pgmlang.ir.rows import Rows

_NONE, _NO_ROWS = np.zeros(0), np.zeros((0, 0))


def strides_of(scope: Sequence[int], cards: Ints) -> dict[int, int]:
    strides, stride = {}, 1
    for variable in reversed(scope):
        strides[variable], stride = stride, stride * int(cards[variable])
    return strides


def offsets_over(axes: Sequence[int], strides: dict[int, int], cards: Ints) -> Ints:
    """For each joint state of the axes, in row-major order, its offset in a table with these strides."""
    offsets = np.zeros(1, np.int64)
    for variable in axes:
        offsets = (offsets[:, None] + np.arange(cards[variable]) * strides.get(variable, 0)).ravel()
    return offsets


class Stage:
    """The product of a time slice, summed onto `keep`. `is_hidden` marks the variables that some row lacks."""

    def __init__(
        self,
        model: RowModel,
        time_slice: TimeSlice,
        is_hidden: Bools,
        keep: Sequence[int],
        requested: Requested,
        observable: Sequence[int],
    ) -> None:
        """`observable` are the variables whose cells in data count as this stage's evidence."""
        self.model, self.time_slice, self.is_hidden, self.keep, self.requested = (
            model,
            time_slice,
            is_hidden,
            keep,
            requested,
        )
        scopes = time_slice.scopes()
        uses = Counter(variable for scope in [*scopes, keep, [requested.variable]] for variable in scope)
        self.evidence = [v for v in observable if v in uses and is_hidden[v] and model.column_of[v] >= 0]
        # A child that nothing depends on needs no axis: where it is missing, its row is summed.
        children = {factor.scope[-1] for factor in time_slice.factors if factor.is_table}
        self.loose = {v for v in self.evidence if uses[v] == 1 and v in children}
        self.indicated = [v for v in self.evidence if v not in self.loose]
        self.axes = [[v for v in scope if is_hidden[v] and v not in self.loose] for scope in scopes]
        self.axes += [[v] for v in self.indicated]
        self.axes += [[v] for v in set(keep).difference(*self.axes)]
        self.axes += (
            [[requested.variable]] if requested.variable >= 0 and requested.variable not in self.indicated else []
        )

    @cached_property
    def _plan(self) -> plan.Plan | None:
        cards, stages = self.model.cards, np.full(len(self.model.cards), plan.SUMMED)
        stages[list(self.keep)] = plan.KEPT
        axes = [[v for v in scope if cards[v] > 1] for scope in self.axes]
        scopes = Scopes(
            starts_of(np.array([len(scope) for scope in axes], np.int64)),
            np.array([v for s in axes for v in s], np.int64),
        )
        ordering = order.search(cards, stages, scopes, 1)
        return plan.build(cards, stages, scopes, ordering, NO_INTS, NO_INTS, False) if ordering.cells < 1e9 else None

    @property
    def cells(self) -> float:
        return np.inf if self._plan is None else float(self._plan.steps[:, plan.SIZE].sum())

    @property
    def operations(self) -> float:
        pairs = zip(self.time_slice.emissions, self.soft_sizes, strict=True)
        emissions = sum(emission.operations * min(size, 10**300) for emission, size in pairs)
        return np.inf if self._plan is None else self._plan.operations + emissions

    @cached_property
    def floor(self) -> float:
        """The least total that underflow cannot have touched. A variable with no table lets adjoints pass 1."""
        tabled = {factor.scope[-1] for factor in self.time_slice.factors if factor.is_table}
        untabled = list({v for axes in self.axes for v in axes} - tabled - set(self.keep))
        return (1e-100 if self.keep else 1e-270) * min(prod(self.model.cards[untabled].tolist()), 10**300)

    @cached_property
    def soft_sizes(self) -> list[int]:
        """The number of settings of each emission's hidden parents."""
        hidden = ([v for v in emission.parents if self.is_hidden[v]] for emission in self.time_slice.emissions)
        return [prod(self.model.cards[variables].tolist()) for variables in hidden]

    @cached_property
    def soft_starts(self) -> list[int]:
        return [0, *np.cumsum(self.soft_sizes, dtype=int).tolist()]

    @cached_property
    def _emitters(self) -> list[Callable[[Potentials, Rows], EmissionBatch]]:
        return [emission.prepared(self.model, self.is_hidden) for emission in self.time_slice.emissions]

    @cached_property
    def sums_nothing(self) -> bool:
        return not (self.time_slice.factors or self.keep or any(self.axes))

    def _leaf(self, number: int, listed: int) -> tuple[tuple[int, ...], Ints]:
        """A leaf's columns from KIND on, less AT and SIZE; and its list."""
        (cards, column_of, *_), (factors, emissions) = self.model, self.time_slice
        if number < len(factors):
            scope, offset, _ = factors[number]
            strides = strides_of(scope, cards)
            keys = [(column_of[v], strides[v]) for v in scope if v not in self.axes[number]]
            summed_states = int(cards[scope[-1]]) if scope and scope[-1] in self.loose else 0
            cells = offsets_over(self.axes[number], strides, cards)
            return (lanes.TABLE, offset, listed, len(keys), summed_states, 1), np.append(
                cells, np.array(keys, np.int64)
            )
        if (number := number - len(factors)) < len(emissions):
            return (lanes.SOFT, self.soft_starts[number], 0, 0, 0, 1), NO_INTS
        if (number := number - len(emissions)) < len(self.indicated):
            return (lanes.INDICATOR, column_of[self.indicated[number]], 0, 0, 0, 0), NO_INTS
        return (lanes.ONES, 0, 0, 0, 0, 0), NO_INTS

    @cached_property
    def program(self) -> lanes.LaneProgram:
        assert self._plan is not None
        cards, rows, all_axes = self.model.cards, self._plan.steps.tolist(), self._plan.axes.tolist()
        axes = [all_axes[row[plan.START] : row[plan.START] + row[plan.RANK]] for row in rows]
        leaves: list[tuple[int, ...]] = [()] * (len(self.axes) + 1)  # the plan's scalar 1 is number -1
        places: list[int] = []
        steps, lists, listed, at = [], [], 0, 0
        for row, kept_axes in zip(rows, axes, strict=True):
            a, b, size = row[plan.LEFT], row[plan.RIGHT], row[plan.SIZE]
            if row[plan.OP] == plan.LOAD:
                (kind, *rest), offsets = self._leaf(a % len(leaves), listed)
                leaves[a] = (kind, at, size, *rest)
            else:
                summed = [v for v in dict.fromkeys(axes[a] + axes[b]) if v not in kept_axes]
                parts = [
                    offsets_over(over, strides_of(axes[t], cards), cards)
                    for over in (kept_axes, summed)
                    for t in (a, b)
                ]
                steps.append((places[a], at, size, places[b], listed, len(parts[2])))
                offsets = np.concatenate(parts)
            lists.append(offsets)
            places.append(at)
            listed, at = listed + len(offsets), at + size
        root = places[self._plan.root] + offsets_over(self.keep, strides_of(axes[self._plan.root], cards), cards)
        table = np.array(leaves, np.int64)
        return lanes.LaneProgram(
            table, np.array(steps, np.int64).reshape(-1, 6), np.concatenate(lists), root, at, self._requested
        )

    @property
    def _requested(self) -> int:
        factors, emissions = self.time_slice
        if self.requested.variable in self.indicated:
            return len(factors) + len(emissions) + self.indicated.index(self.requested.variable)
        of_columns = [at for at, emission in enumerate(emissions) if _is_requested(emission.columns, self.requested)]
        return len(factors) + of_columns[0] if of_columns else len(self.axes) - (self.requested.variable >= 0)

    def emitted(self, potentials: Potentials, rows: Rows) -> list[EmissionBatch]:
        return [emit(potentials, rows) for emit in self._emitters]

    def over(self, potentials: Potentials, rows: Rows, in_logs: bool = False) -> Batch:
        return Batch(self, potentials, rows, in_logs)


class Batch:
    """A stage under one chunk of rows."""

    def __init__(self, stage: Stage, potentials: Potentials, rows: Rows, in_logs: bool) -> None:
        self.stage, self.rows, self.emitted = stage, rows, stage.emitted(potentials, rows)
        self._potentials, self._in_logs = potentials, in_logs
        logs = [batch.log_weights() for batch in self.emitted]
        self._soft = logs[0] if len(logs) == 1 else np.concatenate([np.zeros((0, rows.size)), *logs])

    @cached_property
    def inputs(self) -> lanes.Inputs:
        (cells, logs, *_), rows, soft = self._potentials, self.rows, np.ascontiguousarray(self._soft)
        codes, weights = np.ascontiguousarray(rows.codes, np.int32), np.ascontiguousarray(rows.weights)
        return lanes.Inputs(cells, logs, codes, soft, weights, _NO_ROWS, self.stage.floor, self._in_logs)

    def roots(self) -> tuple[Floats, Floats]:
        """(n, kept states) weights, and (n,) logs of the scales that they leave out."""
        program, n = self.stage.program, self.rows.size
        outputs = lanes.Outputs(np.empty(n), np.empty((n, len(program.root))), _NONE, _NO_ROWS, _NO_ROWS)
        lanes.run.compiled(program, self.inputs, outputs)
        return outputs.roots, outputs.scales

    def finish(
        self, statistics: SufficientStats | None, messages: Floats | None = None
    ) -> tuple[Floats, Floats | None]:
        """Add to the statistics. Gives each row's log weight if there are no messages, and what was requested."""
        if self.stage.sums_nothing and messages is None:
            logs = self._soft.sum(axis=0)
            is_possible = (logs > -np.inf)[None]
            responsibilities = [self.rows.weights * is_possible] * len(self.emitted)
            return logs, digest(self.stage, self.emitted, self.rows, responsibilities, is_possible * 1.0, statistics)
        program, requested, n = self.stage.program, self.stage.requested, self.rows.size
        is_asked = requested.variable >= 0 or bool(requested.columns)
        outputs = lanes.Outputs(
            np.empty(n) if messages is None else _NONE,
            _NO_ROWS,
            statistics.counts if statistics else _NONE,
            np.empty(self.inputs.soft.shape) if statistics or requested.fills else _NO_ROWS,
            np.empty((program.leaves[program.asked, lanes.SIZE], n)) if is_asked else _NO_ROWS,
        )
        lanes.run.compiled(
            program, self.inputs if messages is None else self.inputs._replace(messages=messages), outputs
        )
        responsibilities = (
            np.split(outputs.responsibilities, self.stage.soft_starts[1:-1]) if len(outputs.responsibilities) else []
        )
        return outputs.scales, digest(
            self.stage, self.emitted, self.rows, responsibilities, outputs.adjoints, statistics
        )


def _is_requested(columns: tuple[int, ...], requested: Requested) -> bool:
    return bool(columns) and columns == requested.columns


def digest(
    stage: Stage,
    batches: list[EmissionBatch],
    rows: Rows,
    responsibilities: list[Floats],
    adjoints: Floats | None,
    statistics: SufficientStats | None,
) -> Floats | None:
    """Add the emissions' statistics, and give the (m, n) answers to what was requested: NaN in an impossible row."""
    requested, emissions = stage.requested, stage.time_slice.emissions
    if statistics:
        for batch, responsibility in zip(batches, responsibilities, strict=True):
            batch.accumulate(responsibility, statistics)
    with np.errstate(invalid="ignore"):
        if requested.fills:
            filled = rows.reals.copy()
            for emission, batch, responsibility in zip(emissions, batches, responsibilities, strict=True):
                if emission.columns:
                    filled[list(emission.columns)] = batch.filled(responsibility / responsibility.sum(axis=0))
            return filled
        if adjoints is None or (requested.variable < 0 and not requested.columns):
            return None
        probs = adjoints / adjoints.sum(axis=0)
        for emission, batch in zip(emissions, batches, strict=True):
            if _is_requested(emission.columns, requested):
                means, variances = batch.moments()
                mean = (probs[:, None] * means).sum(axis=0)
                return np.concatenate([mean, (probs[:, None] * (variances + (means - mean) ** 2)).sum(axis=0)])
    return probs if requested.variable >= 0 else None
