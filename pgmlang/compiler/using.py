"""Runs a model's present numbers over data: its likelihood, predictions, and the holes filled."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from pgmlang.compiler.budget import Budget
from pgmlang.compiler.coding import Coded
from pgmlang.compiler.layout import Layout
from pgmlang.errors import Error
from pgmlang.execution.executor import LOCAL, Executor, quiet
from pgmlang.execution.journal import NO_JOURNAL, Journal
from pgmlang.infer.rows.engine import Engine, TooWide
from pgmlang.infer.rows.model import Asked
from pgmlang.ir.arrays import Floats
from pgmlang.ir.data import Column, Data
from pgmlang.ir.learned import Learned
from pgmlang.ir.model import Circuit, Model, Plate
from pgmlang.ir.rows import Rows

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

    def portable(self) -> Bench:
        """For a task, which may run elsewhere, and then beside others."""
        threads = 1 if self.executor.is_remote else self.threads
        return self._replace(threads=threads, remark=quiet, on_variational=quiet, executor=LOCAL, journal=NO_JOURNAL)

    def engine(self, layout: Layout, rows: Rows, asked: Asked = Asked()) -> Engine:  # noqa: B008
        patient = self.budget._replace(operations=self.patience)
        is_too_dear = (lambda cost: not patient.allows(cost)) if 0 < self.patience < np.inf else self.patience == 0
        parts = layout.coded.parts if rows is layout.coded.rows else None
        engine = Engine(layout.row_model, rows, self.threads, self.budget.require, asked, is_too_dear, parts)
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
def loglik(bench: Bench, coded: Coded) -> float:
    coded = coded.counted()
    layout = Layout(bench.model, bench.learned, coded, bench.budget)
    normaliser = log_normaliser(bench, layout, layout.problem.cells)
    tally, _ = bench.engine(layout, coded.rows).run(layout.problem.numbers(layout.problem.cells), counts=False)
    if tally.impossible:
        bench.remark(f"the model makes {coded.place(tally.impossible)} impossible; {PRIOR_HINT}")
    return tally.loglik - normaliser


def _of_whole_series(coded: Coded, cells: NDArray[Any]) -> NDArray[Any]:
    """A variable outside time is answered at its series' first step."""
    return cells[..., np.flatnonzero(coded.rows.is_first)[coded.rows.series_of()]]


@without_helpers_if_variational
def predictions(bench: Bench, coded: Coded, target: int, given: str = "all") -> tuple[Floats, NDArray[Any] | None]:
    """For each coded row, (states or components, n) answers from the other cells, NaN where impossible; and for a
    discrete target, its best state or -1. `given` is "all", "past", or "path" to take that from the best path."""
    block, dims = bench.model.variables.block_of(target), int(bench.model.variables.dims[target])
    assert block is not None
    if not coded.rows.size:
        return (np.zeros((dims, 0)), None) if dims else (np.zeros((len(block.domain), 0)), np.zeros(0, np.int64))
    layout = Layout(bench.model, bench.learned, coded, bench.budget, seeds=[target])
    numbers, column = layout.problem.numbers(layout.problem.cells), int(coded.column_of[target])
    rows = whole = coded.rows._replace(weights=np.ones(coded.rows.size))
    if not block.is_series and column >= 0:
        rows = rows._replace(reals=rows.reals.copy()) if dims else rows._replace(codes=rows.codes.copy())
        (rows.reals if dims else rows.codes)[column : column + max(dims, 1)] = np.nan if dims else -1
    asked = Asked(-1 if dims else target, tuple(range(column, column + dims)), only_past=given == "past")
    try:
        answers = bench.engine(layout, rows, asked).run(numbers, counts=False)[1]
    except TooWide:
        if not bench.patience:
            raise Error(
                "mean field cannot filter, or leave a series' own cells out", None, "leave out `using`"
            ) from None
        hint = "it needs a scan, whose state may have 256 settings; leave the target's column out, or ask with P(...)"
        raise Error("this model's hidden state is too large to predict from in this way", None, hint) from None
    answers = answers if block.is_series or given == "past" else _of_whole_series(coded, answers)
    is_null = np.isnan(answers).any(axis=0)
    if is_null.any():
        bench.remark(f"the model makes {coded.place(np.array(is_null))} impossible; {PRIOR_HINT}")
    if dims:
        return answers, None
    if given == "path":
        return answers, bench.engine(layout, whole, asked).path(numbers, target)
    return answers, np.where(is_null, -1, answers.argmax(axis=0))


def predict(bench: Bench, coded: Coded, targets: list[int], given: str) -> Data:
    found = (predicted(bench, coded, target, *predictions(bench, coded, target, given)) for target in targets)
    return coded.data.with_columns([column for columns in found for column in columns])


def predicted(bench: Bench, coded: Coded, target: int, answers: Floats, best: NDArray[Any] | None) -> list[Column]:
    block = bench.model.variables.block_of(target)
    assert block is not None
    answers, names = coded.in_file_order(answers), block.names()[target - block.first :]
    if best is None:
        return [Column.of_numbers(f"{name}_predicted", own) for name, own in zip(names, answers, strict=False)]
    chances = (
        Column.of_numbers(f"P({names[0]}={key})", own) for key, own in zip(block.domain.keys, answers, strict=True)
    )
    return [Column.of_states(f"{names[0]}_predicted", coded.in_file_order(best), block.domain), *chances]


def impute(bench: Bench, coded: Coded) -> Data:
    """Discrete holes get their most probable joint states, and real ones then get their means."""
    variables, present = bench.model.variables, np.flatnonzero(coded.source >= 0).tolist()
    layout = Layout(bench.model, bench.learned, coded, bench.budget, seeds=present)
    numbers, rows = layout.problem.numbers(layout.problem.cells), coded.rows._replace(weights=np.ones(coded.rows.size))
    rows = bench.engine(layout, rows).completed(numbers)
    is_static = layout.steps.copy < 0
    for variable in [v for v in present if is_static[v] and not coded.is_real[v]]:
        rows.codes[coded.column_of[variable]] = _of_whole_series(coded, rows.codes[coded.column_of[variable]])
    if np.isnan(rows.reals).any():
        filled = bench.engine(layout, rows, Asked(fills=True)).run(numbers, counts=False)[1]
        rows = rows._replace(reals=np.where(np.isnan(rows.reals), filled, rows.reals))

    columns, is_left = [], np.zeros(rows.size, bool)
    for variable in present:
        name, at = coded.column_name(variable), coded.column_of[variable]
        if coded.is_real[variable]:
            cells = _of_whole_series(coded, rows.reals[at]) if is_static[variable] else rows.reals[at]
            columns.append(Column.of_numbers(name, coded.in_file_order(cells)))
            is_left |= np.isnan(cells)
        else:
            columns.append(Column.of_states(name, coded.in_file_order(rows.codes[at]), variables.domain(variable)))
            is_left |= rows.codes[at] < 0
    if is_left.any():
        place = coded.place(is_left)
        bench.remark(f"the model makes {place} impossible, so its holes stay; {PRIOR_HINT}")
    return coded.data.with_columns(columns)
