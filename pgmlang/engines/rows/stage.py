"""A template compiled for lanes: variables that data always holds are sliced away, and the rest planned once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from math import prod

import numpy as np

from pgmlang.engines.exact import order, plan
from pgmlang.engines.exact.support import Scopes
from pgmlang.engines.rows import lanes
from pgmlang.engines.rows.model import Emission, Potentials, Requested, RowModel, SufficientStats, TimeSlice
from pgmlang.engines.rows.normals import NormalBatch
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
    """The product of a template, summed onto `keep`. `is_hidden` marks the variables that some row lacks."""

    def __init__(
        self,
        model: RowModel,
        template: TimeSlice,
        is_hidden: Bools,
        keep: Sequence[int],
        asked: Requested,
        own: Sequence[int],
    ) -> None:
        """`own` are the variables whose cells in data count as this stage's evidence."""
        self.model, self.template, self.is_hidden, self.keep, self.asked = model, template, is_hidden, keep, asked
        scopes = template.scopes()
        uses = Counter(variable for scope in [*scopes, keep, [asked.variable]] for variable in scope)
        self.evidence = [v for v in own if v in uses and is_hidden[v] and model.column_of[v] >= 0]
        # A child that nothing depends on needs no axis: where it is missing, its row is summed.
        children = {family.scope[-1] for family in template.families if family.is_table}
        self.loose = {v for v in self.evidence if uses[v] == 1 and v in children}
        self.indicated = [v for v in self.evidence if v not in self.loose]
        self.axes = [[v for v in scope if is_hidden[v] and v not in self.loose] for scope in scopes]
        self.axes += [[v] for v in self.indicated]
        self.axes += [[v] for v in set(keep).difference(*self.axes)]
        self.axes += [[asked.variable]] if asked.variable >= 0 and asked.variable not in self.indicated else []

    @cached_property
    def _plan(self) -> plan.Plan | None:
        cards, stages = self.model.cards, np.full(len(self.model.cards), plan.SUMMED)
        stages[list(self.keep)] = plan.KEPT
        axes = [[v for v in scope if cards[v] > 1] for scope in self.axes]
        scopes = Scopes(
            starts_of(np.array([len(scope) for scope in axes], np.int64)),
            np.array([v for s in axes for v in s], np.int64),
        )
        found = order.search(cards, stages, scopes, 1)
        return plan.build(cards, stages, scopes, found, NO_INTS, NO_INTS, False) if found.cells < 1e9 else None

    @property
    def cells(self) -> float:
        return np.inf if self._plan is None else float(self._plan.steps[:, plan.SIZE].sum())

    @property
    def operations(self) -> float:
        bells = sum(len(bell.columns) ** 2 * len(self.hidden_settings(bell)) for bell in self.template.bells)
        return np.inf if self._plan is None else self._plan.operations + bells

    @cached_property
    def floor(self) -> float:
        """The least total that underflow cannot have touched. A variable with no table lets adjoints pass 1."""
        tabled = {family.scope[-1] for family in self.template.families if family.is_table}
        untabled = list({v for axes in self.axes for v in axes} - tabled - set(self.keep))
        return (1e-100 if self.keep else 1e-270) * min(prod(self.model.cards[untabled].tolist()), 10**300)

    def hidden_settings(self, bell: Emission) -> Ints:
        hidden = [v for v in bell.parents if self.is_hidden[v]]
        return offsets_over(hidden, strides_of(bell.parents, self.model.cards), self.model.cards)

    @cached_property
    def _settings(self) -> list[Ints]:
        return [self.hidden_settings(bell) for bell in self.template.bells]

    @cached_property
    def soft_starts(self) -> list[int]:
        return [0, *np.cumsum([len(settings) for settings in self._settings], dtype=int).tolist()]

    def _leaf(self, number: int, listed: int) -> tuple[tuple[int, ...], Ints]:
        """A leaf's columns from KIND on, less AT and SIZE; and its list."""
        (cards, column_of, *_), (families, bells) = self.model, self.template
        if number < len(families):
            scope, offset, _ = families[number]
            strides = strides_of(scope, cards)
            keys = [(column_of[v], strides[v]) for v in scope if v not in self.axes[number]]
            holes = int(cards[scope[-1]]) if scope and scope[-1] in self.loose else 0
            cells = offsets_over(self.axes[number], strides, cards)
            return (lanes.TABLE, offset, listed, len(keys), holes, 1), np.append(cells, np.array(keys, np.int64))
        if (number := number - len(families)) < len(bells):
            return (lanes.SOFT, self.soft_starts[number], 0, 0, 0, 1), NO_INTS
        if (number := number - len(bells)) < len(self.indicated):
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
        for row, own in zip(rows, axes, strict=True):
            a, b, size = row[plan.LEFT], row[plan.RIGHT], row[plan.SIZE]
            if row[plan.OP] == plan.LOAD:
                (kind, *rest), offsets = self._leaf(a % len(leaves), listed)
                leaves[a] = (kind, at, size, *rest)
            else:
                summed = [v for v in dict.fromkeys(axes[a] + axes[b]) if v not in own]
                parts = [
                    offsets_over(over, strides_of(axes[t], cards), cards) for over in (own, summed) for t in (a, b)
                ]
                steps.append((places[a], at, size, places[b], listed, len(parts[2])))
                offsets = np.concatenate(parts)
            lists.append(offsets)
            places.append(at)
            listed, at = listed + len(offsets), at + size
        root = places[self._plan.root] + offsets_over(self.keep, strides_of(axes[self._plan.root], cards), cards)
        table = np.array(leaves, np.int64)
        return lanes.LaneProgram(
            table, np.array(steps, np.int64).reshape(-1, 6), np.concatenate(lists), root, at, self._asked
        )

    @property
    def _asked(self) -> int:
        families, bells = self.template
        if self.asked.variable in self.indicated:
            return len(families) + len(bells) + self.indicated.index(self.asked.variable)
        asked_bells = [at for at, bell in enumerate(bells) if bell.columns == self.asked.columns]
        return len(families) + asked_bells[0] if asked_bells else len(self.axes) - (self.asked.variable >= 0)

    def bell_chunks(self, numbers: Potentials, rows: Rows) -> list[NormalBatch]:
        chunks, (cards, column_of, *_) = [], self.model
        for bell, settings in zip(self.template.bells, self._settings, strict=True):
            bases = np.zeros(rows.size, np.int64)
            for variable, stride in strides_of(bell.parents, cards).items():
                if not self.is_hidden[variable]:
                    bases += rows.codes[column_of[variable]].astype(np.int64) * stride
            chunks.append(NormalBatch(numbers.normals[bell.table], rows.reals[list(bell.columns)], bases, settings))
        return chunks

    def over(self, numbers: Potentials, rows: Rows, in_logs: bool = False) -> Batch:
        return Batch(self, numbers, rows, in_logs)


class Batch:
    """A stage under one chunk of rows."""

    def __init__(self, stage: Stage, numbers: Potentials, rows: Rows, in_logs: bool) -> None:
        self.stage, self.rows, self.chunks = stage, rows, stage.bell_chunks(numbers, rows)
        densities = [chunk.log_densities() for chunk in self.chunks]
        soft = densities[0] if len(densities) == 1 else np.concatenate([np.zeros((0, rows.size)), *densities])
        codes, weights = np.ascontiguousarray(rows.codes, np.int32), np.ascontiguousarray(rows.weights)
        self.inputs = lanes.Inputs(numbers.cells, numbers.logs, codes, soft, weights, _NO_ROWS, stage.floor, in_logs)

    def roots(self) -> tuple[Floats, Floats]:
        """(n, kept states) weights, and (n,) logs of the scales that they leave out."""
        program, n = self.stage.program, self.rows.size
        outputs = lanes.Outputs(np.empty(n), np.empty((n, len(program.root))), _NONE, _NO_ROWS, _NO_ROWS)
        lanes.run.compiled(program, self.inputs, outputs)
        return outputs.roots, outputs.scales

    def finish(self, tally: SufficientStats | None, messages: Floats | None = None) -> tuple[Floats, Floats | None]:
        """Add the statistics to the tally. Gives each row's log weight if there are no messages, and what was asked."""
        program, asked, n = self.stage.program, self.stage.asked, self.rows.size
        is_asked = asked.variable >= 0 or bool(asked.columns)
        outputs = lanes.Outputs(
            np.empty(n) if messages is None else _NONE,
            _NO_ROWS,
            tally.counts if tally else _NONE,
            np.empty(self.inputs.soft.shape) if tally or asked.fills else _NO_ROWS,
            np.empty((program.leaves[program.asked, lanes.SIZE], n)) if is_asked else _NO_ROWS,
        )
        lanes.run.compiled(
            program, self.inputs if messages is None else self.inputs._replace(messages=messages), outputs
        )
        shares = np.split(outputs.shares, self.stage.soft_starts[1:-1]) if len(outputs.shares) else []
        return outputs.scales, digest(self.stage, self.chunks, self.rows, shares, outputs.adjoints, tally)


def digest(
    stage: Stage,
    chunks: list[NormalBatch],
    rows: Rows,
    shares: list[Floats],
    adjoints: Floats,
    tally: SufficientStats | None,
) -> Floats | None:
    """Add the Gaussians' statistics, and give the (m, n) answers to what was asked: NaN in an impossible row."""
    asked, bells = stage.asked, stage.template.bells
    if tally:
        for bell, chunk, share in zip(bells, chunks, shares, strict=True):
            chunk.accumulate(share, tally.sums[bell.table])
    with np.errstate(invalid="ignore"):
        if asked.fills:
            filled = rows.reals.copy()
            for bell, chunk, share in zip(bells, chunks, shares, strict=True):
                filled[list(bell.columns)] = chunk.means(share / share.sum(axis=0))
            return filled
        chances = adjoints / adjoints.sum(axis=0)
    for bell, chunk in zip(bells, chunks, strict=True):
        if bell.columns == asked.columns:
            return NormalBatch(chunk.normals, np.full(chunk.values.shape, np.nan), chunk.bases, chunk.hidden).means(
                chances
            )
    return chances if asked.variable >= 0 else None
