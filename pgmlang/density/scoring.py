"""Runs a model's present numbers over data: its likelihood, predictions, and the holes filled."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from pgmlang.density.perturbing import differ, mixed, perturbed
from pgmlang.engines.rows.engine import RowEngine, TooWide
from pgmlang.engines.rows.model import Requested
from pgmlang.errors import Error
from pgmlang.execution.checkpoint import NO_JOURNAL, Journal
from pgmlang.execution.executor import LOCAL, Executor, quiet
from pgmlang.ir.arrays import Bools, Floats
from pgmlang.ir.data import Column, Data
from pgmlang.ir.learned import Learned
from pgmlang.ir.model import Circuit, Model, Plate
from pgmlang.ir.rows import Rows
from pgmlang.lower.budget import Budget
from pgmlang.lower.encoding import EncodedData
from pgmlang.lower.labels import Target, targets_in, without
from pgmlang.lower.layout import Layout

P = ParamSpec("P")
T = TypeVar("T")
PRIOR_HINT = "a prior, such as `prior all ~ dirichlet(1)`, keeps a fit from ruling out what it has not seen"


class Bench(NamedTuple):
    """A model as it stands, and what running it may use."""

    model: Model
    learned: Learned
    threads: int
    budget: Budget
    remark: Callable[[str], None]
    patience: float = np.inf  # the operations of a pass, or its memory, past which mean field stands in; 0 for always
    on_variational: Callable[[], None] = quiet
    executor: Executor = LOCAL
    journal: Journal = NO_JOURNAL
    on_placeholders: Callable[[float], None] = quiet  # is told how many rows rest on them, if any do

    def portable(self) -> Bench:
        """For a task, which may run elsewhere, and then beside others."""
        threads = 1 if self.executor.is_remote else self.threads
        return self._replace(
            threads=threads,
            remark=quiet,
            on_variational=quiet,
            on_placeholders=quiet,
            executor=LOCAL,
            journal=NO_JOURNAL,
        )

    def perturbed(self) -> Bench | None:
        """With other numbers in the model's placeholders, if it has any."""
        learned = perturbed(self.model, self.learned)
        return learned and self._replace(learned=learned, remark=quiet)

    def engine(self, layout: Layout, rows: Rows, asked: Requested = Requested()) -> RowEngine:  # noqa: B008
        patient = self.budget._replace(operations=self.patience)
        is_too_dear = (lambda cost: not patient.allows(cost)) if 0 < self.patience < np.inf else self.patience == 0
        parts = layout.coded.parts if rows is layout.coded.rows else None
        engine = RowEngine(layout.row_model, rows, self.threads, self.budget.require, asked, is_too_dear, parts)
        if engine.is_variational:
            if any(isinstance(plate.values, Circuit) for plate in self.model.plates):
                raise _HasHelpers
            self.on_variational()
        return engine


class _HasHelpers(Exception):
    pass


def without_helpers_if_variational(run: Callable[Concatenate[Bench, P], T]) -> Callable[Concatenate[Bench, P], T]:
    """Mean field is run on whole tables, as it cannot move among the helpers of a circuit."""

    def whole(plate: Plate) -> Plate:
        if isinstance(plate.values, Circuit) and plate.values.whole is None:
            hint = "insist on the exact pass, with a larger --memory; or give it fewer variables"
            raise Error("mean field cannot take so wide an expression", None, hint).note("it is here", plate.span)
        return plate._replace(values=plate.values.whole) if isinstance(plate.values, Circuit) else plate

    def attempt(bench: Bench, /, *given: P.args, **options: P.kwargs) -> T:
        try:
            return run(bench, *given, **options)
        except _HasHelpers:
            model = replace(bench.model, plates=tuple(map(whole, bench.model.plates)))
            return run(bench._replace(model=model, patience=min(bench.patience, 1)), *given, **options)

    return attempt


def blank_rows(rows: Rows) -> Rows:
    """As many rows, or series of the same lengths, with nothing shown."""
    firsts = np.flatnonzero(rows.is_first)
    lengths, inverse = np.unique(np.diff(firsts, append=rows.size), return_inverse=True)
    weights, size = np.repeat(np.bincount(inverse, rows.weights[firsts]).astype(float), lengths), int(lengths.sum())
    is_first = np.isin(np.arange(size), np.cumsum(lengths) - lengths)
    return Rows(np.full((len(rows.codes), size), -1), np.full((len(rows.reals), size), np.nan), weights, is_first)


def log_normaliser(bench: Bench, layout: Layout, cells: Floats) -> float:
    """The rows' total log Z."""
    if not layout.in_factors:
        return 0.0
    engine = bench._replace(patience=np.inf).engine(layout, blank_rows(layout.coded.rows))
    total = engine.run(layout.problem.numbers(cells), counts=False)[0].loglik
    if total == -np.inf:
        raise Error(
            "the model is impossible: it gives every state a weight of zero", None, "look at its factors' zeros"
        )
    return total


@without_helpers_if_variational
def loglik(bench: Bench, coded: EncodedData) -> float:
    coded = coded.counted()
    layout = Layout(bench.model, bench.learned, coded, bench.budget)
    normaliser = log_normaliser(bench, layout, layout.problem.cells)
    tally, _ = bench.engine(layout, coded.rows).run(layout.problem.numbers(layout.problem.cells), counts=False)
    if tally.impossible:
        bench.remark(f"the model makes {coded.place(tally.impossible)} impossible; {PRIOR_HINT}")
    return tally.loglik - normaliser


@without_helpers_if_variational
def rests_on_placeholders(bench: Bench, coded: EncodedData) -> Bools:
    """For each coded row, whether its likelihood does."""
    if (other := bench.perturbed()) is None or not coded.rows.size:
        return np.zeros(coded.rows.size, bool)
    layout, *_ = layouts = [Layout(own.model, own.learned, coded, own.budget) for own in (bench, other)]
    layout.row_model, numbers = mixed(layout.row_model, *(own.problem.numbers(own.problem.cells) for own in layouts))
    rows, coin = without(bench.model.variables, coded, ()), Requested(len(layout.row_model.cards) - 1)
    return differ(*bench.engine(layout, rows, coin).run(numbers, counts=False)[1])


def _of_whole_series(rows: Rows, cells: NDArray[Any]) -> NDArray[Any]:
    """A variable outside time is answered at its series' first step."""
    return cells[..., np.flatnonzero(rows.is_first)[rows.series_of()]]


@without_helpers_if_variational
def predictions(
    bench: Bench, coded: EncodedData, target: Target, given: str = "all"
) -> tuple[Floats, NDArray[Any] | None]:
    """For each coded row, (states or components, n) answers from the other cells, NaN where impossible; and for a
    discrete target, its best state or -1. `given` is "all", "past", or "path" to take that from the best path."""
    (variable, hidden), variables = target, bench.model.variables
    block, dims, column = variables.block_of(variable), int(variables.dims[variable]), int(coded.column_of[variable])
    assert block is not None
    if not coded.rows.size:
        return (np.zeros((dims, 0)), None) if dims else (np.zeros((len(block.domain), 0)), np.zeros(0, np.int64))
    layout = Layout(bench.model, bench.learned, coded, bench.budget, seeds=[variable])
    numbers, columns = layout.problem.numbers(layout.problem.cells), tuple(range(column, column + dims))
    asked = Requested(-1 if dims else variable, columns, only_past=given == "past")
    is_shown = ~np.isnan(coded.rows.reals[list(columns)]) if dims else coded.rows.codes[column : column + 1] >= 0
    is_filled: Bools = np.array(is_shown.any(axis=0))  # a column of -1 gives no cells

    def run(hidden: frozenset[int], is_wanted: Bools) -> tuple[Floats, NDArray[Any]]:
        """Answers and best states, for the series that hold a wanted row."""
        hidden |= set() if block.is_series else {variable}  # the engine leaves out only a step's own cell
        rows, series = without(variables, coded, hidden), coded.rows.series_of()
        is_run = is_wanted if is_wanted.all() else np.isin(series, series[is_wanted])
        rows = rows if is_run.all() else rows.take(is_run)
        engine = bench.engine(layout, rows, asked)
        answers = engine.run(numbers, counts=False)[1]
        answers = answers if block.is_series or given == "past" else _of_whole_series(rows, answers)
        best = np.where(np.isnan(answers).any(axis=0), -1, answers.argmax(axis=0))
        if given == "path":  # a path goes through every cell that it sees
            is_seen = is_filled[is_run] & (variable not in hidden)
            best = best if is_seen.all() else np.where(is_seen, best, engine.path(numbers, variable))
        return (answers, best) if is_wanted.all() else (answers[:, is_wanted[is_run]], best[is_wanted[is_run]])

    try:
        if not hidden or is_filled.all() or not is_filled.any():
            answers, best = run(hidden if is_filled.all() else frozenset(), np.ones_like(is_filled))
        else:
            answers, best = np.empty((dims or len(block.domain), len(is_filled))), np.empty(len(is_filled), np.int64)
            answers[:, is_filled], best[is_filled] = run(hidden, is_filled)
            answers[:, ~is_filled], best[~is_filled] = run(frozenset(), ~is_filled)
    except TooWide:
        if not bench.patience:
            raise Error(
                "mean field cannot filter, or leave a series' own cells out", None, "leave out `using`"
            ) from None
        hint = "it needs a scan, whose state may have 256 settings; leave the target's column out, or ask with P(...)"
        raise Error("this model's hidden state is too large to predict from in this way", None, hint) from None
    if (is_null := np.isnan(answers).any(axis=0)).any():
        bench.remark(f"the model makes {coded.place(np.array(is_null))} impossible; {PRIOR_HINT}")
    return answers, None if dims else best


def predict(bench: Bench, coded: EncodedData, targets: list[int], given: str, sees_other_steps: bool) -> Data:
    columns, is_resting = [], np.zeros(coded.rows.size, bool)
    for target in targets_in(bench.model, coded, targets, sees_other_steps):
        answers, best = predictions(bench, coded, target, given)
        columns += predicted(bench, coded, target.variable, answers, best)
        is_resting |= answers_rest_on_placeholders(bench, coded, target, answers, given)
    if is_resting.any():
        bench.on_placeholders(int(is_resting.sum()))
    return coded.data.with_columns(columns)


def answers_rest_on_placeholders(
    bench: Bench, coded: EncodedData, target: Target, answers: Floats, given: str = "all"
) -> Bools:
    """For each coded row, whether its prediction does."""
    if (other := bench.perturbed()) is None:
        return np.zeros(coded.rows.size, bool)
    return np.array(
        differ(answers, predictions(other, coded, target, "past" if given == "past" else "all")[0]).any(axis=0)
    )


def predicted(
    bench: Bench, coded: EncodedData, target: int, answers: Floats, best: NDArray[Any] | None
) -> list[Column]:
    block = bench.model.variables.block_of(target)
    assert block is not None
    answers, names = coded.in_file_order(answers), block.names()[target - block.first :]
    if best is None:
        return [Column.of_numbers(f"{name}_predicted", own) for name, own in zip(names, answers, strict=False)]
    chances = (
        Column.of_numbers(f"P({names[0]}={key})", own) for key, own in zip(block.domain.keys, answers, strict=True)
    )
    return [Column.of_states(f"{names[0]}_predicted", coded.in_file_order(best), block.domain), *chances]


def impute(bench: Bench, coded: EncodedData) -> Data:
    """Discrete holes get their most probable joint states, and real ones then get their means."""
    variables, present = bench.model.variables, np.flatnonzero(coded.source >= 0).tolist()
    layout = Layout(bench.model, bench.learned, coded, bench.budget, seeds=present)
    numbers, rows = layout.problem.numbers(layout.problem.cells), coded.rows._replace(weights=np.ones(coded.rows.size))
    rows = bench.engine(layout, rows).completed(numbers)
    is_static = layout.steps.copy < 0
    for variable in [v for v in present if is_static[v] and not coded.is_real[v]]:
        rows.codes[coded.column_of[variable]] = _of_whole_series(rows, rows.codes[coded.column_of[variable]])
    if np.isnan(rows.reals).any():
        filled = bench.engine(layout, rows, Requested(fills=True)).run(numbers, counts=False)[1]
        rows = rows._replace(reals=np.where(np.isnan(rows.reals), filled, rows.reals))

    columns, is_left = [], np.zeros(rows.size, bool)
    for variable in present:
        name, at = coded.column_name(variable), coded.column_of[variable]
        if coded.is_real[variable]:
            cells = _of_whole_series(rows, rows.reals[at]) if is_static[variable] else rows.reals[at]
            columns.append(Column.of_numbers(name, coded.in_file_order(cells)))
            is_left |= np.isnan(cells)
        else:
            columns.append(Column.of_states(name, coded.in_file_order(rows.codes[at]), variables.domain(variable)))
            is_left |= rows.codes[at] < 0
    if is_left.any():
        place = coded.place(is_left)
        bench.remark(f"the model makes {place} impossible, so its holes stay; {PRIOR_HINT}")
    if bench.perturbed():  # the states that were chosen may pass through one, or those that they beat
        is_resting = rests_on_placeholders(bench, coded) | rests_on_placeholders(bench, coded._replace(rows=rows))
        is_filled = (rows.codes != coded.rows.codes).any(axis=0) | np.isnan(coded.rows.reals).any(axis=0)
        if count := int((is_resting & is_filled).sum()):
            bench.on_placeholders(count)
    return coded.data.with_columns(columns)
