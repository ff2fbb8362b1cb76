"""The one E-step: a model's pass over rows, by lanes, by a scan or, if it is too wide for those, written out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import copy
from functools import cached_property
from itertools import compress
from typing import Any, TypeVar

import numpy as np

from pgmlang.engines.exact.planner import Cost
from pgmlang.engines.rows.bundles import Bundles
from pgmlang.engines.rows.grounded import Grounder
from pgmlang.engines.rows.lanes import LANES
from pgmlang.engines.rows.model import Factor, Potentials, Requested, RowModel, SufficientStats, TimeSlice
from pgmlang.engines.rows.parts import Partitions
from pgmlang.engines.rows.series import Scanner
from pgmlang.engines.rows.stage import Stage
from pgmlang.errors import Error
from pgmlang.execution.workers import share
from pgmlang.ir.arrays import Bools, Floats, Ints
from pgmlang.ir.rows import Rows

T = TypeVar("T")
_MOST_LANE_CELLS = 150_000
_MOST_TRANSITIONS = 1 << 16
_OPERATIONS_A_CHUNK = 4e6
_OPERATIONS_A_STEP = 400  # what a step of a scan costs beyond its arithmetic, as it cannot use lanes
_COUNTED_AT_ONCE = 1 << 18


class TooWide(Exception):
    """What was asked needs a scan, and the model's state is too large for one."""


class RowEngine:
    """`require` raises if a cost is past the budget. Mean field stands in for an exact pass that `is_too_dear`.

    With `parts`, it runs over those, and `rows` need only show where holes occur and the total weight.
    """

    def __init__(
        self,
        model: RowModel,
        rows: Rows,
        threads: int,
        require: Callable[[Cost], None],
        asked: Requested = Requested(),  # noqa: B008
        is_too_dear: Callable[[Cost], bool] | bool = False,
        parts: Partitions | None = None,
    ) -> None:
        self.parts, self.size = parts, parts.size if parts else rows.size
        self.threads, self.require, self.asked = threads, require, asked
        has_holes = np.append(rows.codes.min(axis=1, initial=0) < 0, True)  # a variable with no column reads -1
        self.is_hidden: Bools = has_holes[model.column_of]
        self.is_hidden[[asked.variable] if asked.variable >= 0 else []] = True
        for new, old in model.previous.items():
            self.is_hidden[old] = self.is_hidden[new]
        self.own_rows, self.whole_model = rows, model
        model, self.rows = _with_lags(model, rows, self.is_hidden)

        # A family that every row shows whole is counted once, and takes no part in any pass.
        self._whole: list[tuple[Factor, bool]] = []
        first = self._without_whole(model.first, is_first=True)
        later = model.later and self._without_whole(model.later, is_first=False)
        templates = [first] if later is None else [first, later]
        self._whole_counts: Floats | None = None
        self.model = model = model._replace(first=first, later=later)
        bells = [bell for template in templates for bell in template.bells]
        has_families = any(template.families for template in templates)
        self.is_complete = not has_families and not any(
            self.is_hidden[list(bell.parents)].any()
            or np.isnan(rows.reals[bell.columns[0] : bell.columns[-1] + 1].sum())
            for bell in bells
        )
        self._is_idle = not has_families and not bells and asked == Requested()

        everyone = range(len(model.cards))
        self._plain = [Stage(model, template, self.is_hidden, (), asked, everyone) for template in templates]
        self.scanner = Scanner(model, self.is_hidden, self.rows, asked, threads) if later is not None else None
        self._bundles = Bundles(first, model.cards, self.is_hidden, self.size, model.cells)
        self._bundled = Stage(model, self._bundles.template, self.is_hidden, (), asked, everyone)
        stages = self.scanner.stages if self.scanner else [self._bundled]
        transitions = self.scanner.width * self.scanner.size if self.scanner else 0
        self.has_lanes = self._is_idle or (
            transitions <= _MOST_TRANSITIONS and max(s.cells for s in stages) <= _MOST_LANE_CELLS
        )
        if is_too_dear is True:
            self.has_lanes = self._is_idle or self.is_complete
        self.is_variational = not self.has_lanes and (
            is_too_dear(self._written_cost()) if callable(is_too_dear) else is_too_dear
        )
        if self._is_idle:
            self.operations_a_row = 1.0
        elif self.has_lanes:
            require(Cost(0, 16 * LANES * max(stage.cells for stage in stages)))
            self.operations_a_row = stages[-1].operations + (
                4 * transitions + _OPERATIONS_A_STEP if self.scanner else 0
            )
        else:
            self.operations_a_row = 3e3 * len(model.first.families)

    @property
    def cost(self) -> float:
        """About the nanoseconds of an exact pass; infinite if that is past the budget."""
        if self.has_lanes:
            return 3e5 + self.operations_a_row * max(self.size, LANES)
        cost = self._written_cost()
        try:
            self.require(cost._replace(operations=cost.operations / self.size))
        except Error:
            return np.inf
        return cost.operations + self.operations_a_row * self.size

    def _written_cost(self) -> Cost:
        cost = self._grounder(self._plain, True).cost(self.rows)
        return cost._replace(operations=cost.operations * self.size / self.rows.size)

    def each(self, work: Callable[..., T], *common: Any) -> Iterator[T]:
        """`work(rows, *common)` for each chunk."""
        return self.parts.map(work, *common) if self.parts else iter([work(self.own_rows, *common)])

    def on(self, rows: Rows) -> RowEngine:
        """Outside time: the same program, for rows with holes in no other columns."""
        twin = copy(self)
        twin.rows, twin.own_rows, twin.size, twin.parts, twin._whole_counts = rows, rows, rows.size, None, None
        vars(twin).pop("_shared", None)
        return twin

    @cached_property
    def _shared(self) -> Any:
        assert self.parts is not None
        twin = self.on(self.rows)
        twin.threads = 1 if self.parts.executor.is_remote else self.threads
        return self.parts.executor.shared(twin)

    def _run_parts(self, parts: Partitions, numbers: Potentials, counts: bool) -> SufficientStats:
        total, tallies = SufficientStats(numbers), parts.map(_tally, self._shared, numbers, counts)
        for first, tally in zip(parts.starts.tolist(), tallies, strict=False):
            tally.impossible = [first + row for row in tally.impossible]
            total.add(tally)
        return total

    def _without_whole(self, template: TimeSlice, is_first: bool) -> TimeSlice:
        is_open = [bool(self.is_hidden[list(family.scope)].any()) for family in template.families]
        self._whole += [(family, is_first) for family, own in zip(template.families, is_open, strict=True) if not own]
        return template._replace(families=tuple(compress(template.families, is_open)))

    def replace_codes(self, columns: Ints, codes: Ints) -> None:
        """Put other states in columns that have no holes, keeping the compiled program."""
        self.rows.codes[columns], self._whole_counts = codes, None

    def _places(self, family: Factor, rows: Rows) -> Ints:
        places = np.zeros(rows.size, np.int64)
        for variable in family.scope:
            places *= self.model.cards[variable]
            places += rows.codes[self.model.column_of[variable]]
        return places

    def _count_whole(self, cells: int) -> Floats:
        counts = np.zeros(cells)
        for start in range(0, self.rows.size if self._whole else 0, _COUNTED_AT_ONCE):
            chunk = self.rows.take(slice(start, start + _COUNTED_AT_ONCE))
            own = (
                {True: chunk.take(chunk.is_first), False: chunk.take(~chunk.is_first)}
                if self.scanner
                else {True: chunk}
            )
            for family, is_first in self._whole:
                found = np.bincount(self._places(family, own[is_first]), own[is_first].weights)
                counts[family.offset :][: len(found)] += found
        return counts

    def _ruled_out(self, numbers: Potentials) -> Bools:
        """The rows of each series that a wholly observed family makes impossible."""
        found = np.zeros(self.rows.size, bool)
        for family, is_first in self._whole:
            places = family.offset + np.maximum(self._places(family, self.rows), 0)
            found |= (numbers.logs[places] == -np.inf) & (self.rows.is_first == is_first)
        return found

    def run(self, numbers: Potentials, counts: bool = True) -> tuple[SufficientStats, Floats]:
        """The tally, with statistics if `counts`; and (m, n) answers to what was asked, NaN where impossible."""
        if self.parts:
            return self._run_parts(self.parts, numbers, counts), np.zeros((0, 0))
        answers: list[Floats] = []
        if self._is_idle:
            tally = SufficientStats(numbers)
        elif not self.has_lanes:
            if self.scanner and (self.asked.only_past or self._is_asked_of_itself()):
                raise TooWide
            tally, answers = self._grounder(self._plain, True).run(numbers, self.rows, counts, self.is_variational)
        elif self.scanner:
            tally, answers = self.scanner.run(numbers, counts)
        else:
            tally, answers = self._run_lanes(numbers, counts)
        found = np.concatenate(answers, axis=1) if answers else np.zeros((0, self.rows.size))

        if self._whole:
            if self._whole_counts is None:
                self._whole_counts = self._count_whole(len(numbers.cells))
            used = np.flatnonzero(self._whole_counts)
            tally.counts += self._whole_counts
            if (numbers.logs[used] == -np.inf).any():
                ruled_out, series = self._ruled_out(numbers), self.rows.series_of()
                tally.impossible += np.flatnonzero(ruled_out)[:10].tolist()
                found[:, np.isin(series, series[ruled_out])] = np.nan
            else:
                tally.loglik += float((self._whole_counts[used] * numbers.logs[used]).sum())
        if tally.impossible:
            tally.loglik = -np.inf
        return tally, found

    def _is_asked_of_itself(self) -> bool:
        """Whether the data has cells of what is asked, each of which must be left out of its own answer."""
        column = self.model.column_of[self.asked.variable] if self.asked.variable >= 0 else -1
        return (
            bool(column >= 0 and (self.rows.codes[column] >= 0).any())
            or not np.isnan(self.rows.reals[list(self.asked.columns)]).all()
        )

    def _run_lanes(self, numbers: Potentials, counts: bool) -> tuple[SufficientStats, list[Floats]]:
        length = LANES * int(np.clip(_OPERATIONS_A_CHUNK / self.operations_a_row / LANES, 8, 256))
        numbers = self._bundles.widened(numbers)

        def finish(start: int) -> tuple[SufficientStats, Floats | None]:
            rows, tally = self.rows.take(slice(start, start + length)), SufficientStats(numbers)
            logs, found = self._bundled.over(numbers, rows).finish(tally if counts else None)
            tally.loglik = float((logs * rows.weights).sum())
            if not tally.loglik > -np.inf:
                tally.impossible = (start + np.flatnonzero(~(logs > -np.inf))[:10]).tolist()
            return tally, found

        total, answers = SufficientStats(numbers), []
        for tally, found in share(finish, range(0, self.rows.size, length), self.threads, each=16):
            total.add(tally)
            answers += [] if found is None else [found]
        total.counts = self._bundles.narrowed(total.counts)
        return total, answers

    def _grounder(self, stages: list[Stage], is_linked: bool) -> Grounder:
        return Grounder(self.model, stages, is_linked, self.threads, self.require)

    def path(self, numbers: Potentials, variable: int) -> Ints:
        """The variable's states along the most probable path of the hidden state; -1 in an impossible series."""
        if self.scanner and self.has_lanes and variable in self.scanner.state:
            return np.array(self.scanner.path(numbers)[self.scanner.state.index(variable)])
        return np.array(self._grounder(self._plain, True).best(numbers, self.rows, [variable], None)[0])

    def drawn(self, numbers: Potentials, variables: list[int], count: int, random: np.random.Generator) -> Ints:
        """(variables, count, n): each row's own states, with its holes drawn from their posterior."""
        return self._grounder(self._plain, True).drawn(numbers, self.rows, variables, count, random)

    def completed(self, numbers: Potentials) -> Rows:
        """The rows with their discrete holes at the most probable joint states; still holes if impossible.

        In a series, a hidden state that data has columns for follows its most probable path. Each step's other
        holes are then filled given the whole series.
        """
        model, scanner, rows = self.model, self.scanner, self.rows._replace(codes=self.rows.codes.copy())
        behind = set(model.previous.values())
        holed = [v for v in np.flatnonzero(self.is_hidden & (model.column_of >= 0)).tolist() if v not in behind]
        stages, messages, at = self._plain, None, np.arange(rows.size)
        is_impossible = self._ruled_out(numbers)
        if scanner and self.has_lanes and holed:
            stages, path = scanner.stages, scanner.path(numbers)
            is_impossible |= (path < 0).any(axis=0)
            if set(scanner.state) <= set(holed):
                rows.codes[model.column_of[scanner.state]] = path
            messages = Scanner(model, self.is_hidden, rows, self.asked, self.threads).messages(numbers)
        if stages is not self._plain or not scanner:
            at = np.flatnonzero((rows.codes[model.column_of[holed]] < 0).any(axis=0))
        if holed and len(at):
            grounder = self._grounder(stages, is_linked=messages is None)
            states = grounder.best(numbers, rows.take(at), holed, None if messages is None else messages[at])
            places = np.ix_(model.column_of[holed], at)
            rows.codes[places] = np.where(rows.codes[places] < 0, states, rows.codes[places])
        own, series = self.own_rows.codes, rows.series_of()
        is_filled = (own < 0) & ~np.isin(series, series[is_impossible])
        return rows._replace(codes=np.where(is_filled, rows.codes[: len(own)], own))


def _tally(rows: Rows, engine: RowEngine, numbers: Potentials, counts: bool) -> SufficientStats:
    tally = engine.on(rows).run(numbers, counts)[0] if rows.size else SufficientStats(numbers)
    tally.guesses = {}  # they are as large as the rows
    return tally


def _with_lags(model: RowModel, rows: Rows, is_hidden: Bools) -> tuple[RowModel, Rows]:
    """With a column for the previous value of each variable that is never missing."""
    shown = {new: old for new, old in model.previous.items() if not is_hidden[new]}
    if not shown:
        return model, rows
    column_of = model.column_of.copy()
    column_of[list(shown.values())] = len(rows.codes) + np.arange(len(shown))
    lagged = np.roll(rows.codes[column_of[list(shown)]], 1, axis=1)
    return model._replace(column_of=column_of), rows._replace(codes=np.concatenate([rows.codes, lagged]))
