"""Lowers a model to what the row engine runs and the learner updates: flat cells, families and formulas."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from math import prod
from typing import NamedTuple

import numpy as np

from pgmlang.elaborate.builder import members_of
from pgmlang.elaborate.params import ALL_DISCRETE, ALL_REAL, normal_wishart_for
from pgmlang.engines.exact.planner import Cost
from pgmlang.engines.rows.model import Emission, Factor, RowModel, TimeSlice
from pgmlang.errors import Error
from pgmlang.ir import expr as ex
from pgmlang.ir.arrays import NO_INTS, Floats, Ints
from pgmlang.ir.learned import Learned
from pgmlang.ir.model import BEFORE, Formula, Kind, Model, Plate, Prior
from pgmlang.lower.budget import Budget
from pgmlang.lower.conditioning import no_values
from pgmlang.lower.encoding import EncodedData
from pgmlang.lower.problem import Problem, Role, Table
from pgmlang.passes import tabulate
from pgmlang.passes.complete import all_plates, learned_params, learned_table, present_theta, with_learned
from pgmlang.passes.unroll import Steps, parts_of

BYTES_PER_CELL = 160  # over the copies that a fit keeps


class Wish(NamedTuple):
    """What a fit is to learn beyond what is free, and whether it starts from what was learned before."""

    freed: Collection[int]
    resume: bool


class Member(NamedTuple):
    """One table or factor, and the steps that it holds at. A free one's values are its start, if it has one."""

    plate: Plate
    is_first: bool
    is_later: bool
    is_free: bool = False
    written: Plate | None = None


def has_params(plate: Plate) -> bool:
    return any(isinstance(part.values, Formula) and ex.has_params(part.values.expr) for part in parts_of(plate))


class Layout:
    """With no `wish`, everything is fixed at its present values. `seeds` are variables wanted beyond the data's."""

    def __init__(
        self,
        model: Model,
        learned: Learned,
        coded: EncodedData,
        budget: Budget,
        wish: Wish | None = None,
        seeds: Iterable[int] = (),
    ) -> None:
        self.model, self.learned, self.coded, self.budget, self.wish = model, learned, coded, budget, wish
        self.steps, self._resumed = Steps(model.variables), dict(learned.factors if wish and wish.resume else {})
        plates = with_learned(model, learned) if wish is None else all_plates(model, learned)
        members = [
            self._member(members_of(plate, np.array([at])) if len(plate.scopes) > 1 else plate, is_first, is_later)
            for plate, is_first, is_later in self.steps.timed(plates)
            for at in range(len(plate.scopes))
        ]
        self.holes = coded.holes()
        shown = np.flatnonzero(self.holes < coded.rows.weights.sum())
        self.in_factors = {v for member in members if not member.plate.kind.has_child for v in self._now(member.plate)}
        self.needed = self.ancestors(
            members, [*model.variables.heads(np.array([*shown, *seeds], np.int64)).tolist(), *self.in_factors]
        )
        self.members = [member._replace(plate=part) for member in members for part in self._parts(member)]
        self._is_needed = [self._is_used(member) for member in members for _ in self._parts(member)]
        self._lay_out()

    def _now(self, plate: Plate) -> list[int]:
        return list(self.steps.now[plate.scopes[0]].tolist())

    def _is_used(self, member: Member) -> bool:
        return not member.plate.kind.has_child or self._now(member.plate)[-1] in self.needed

    def ancestors(self, members: list[Member], variables: Iterable[int]) -> set[int]:
        parents: dict[int, list[int]] = {}
        for member in members:
            if member.plate.kind.has_child:
                *above, child = self._now(member.plate)
                parents.setdefault(child, []).extend(above)
        found, pending = set(), list(variables)
        while pending:
            if (variable := pending.pop()) not in found:
                found.add(variable)
                pending += parents.get(variable, ())
        return found

    def _member(self, plate: Plate, is_first: bool, is_later: bool) -> Member:
        if self.wish is None or (not plate.kind.has_child and plate.values is not None):
            return Member(plate, is_first, is_later)
        if not plate.kind.has_child:
            start = self._resumed.get(scope := tuple(plate.scopes[0].tolist()))
            if start is not None and start.shape == plate.shape:
                plate, self._resumed[scope] = plate._replace(values=start[None]), np.ones(plate.shape)
            return Member(plate, is_first, is_later, is_free=True)
        own = learned_table(plate, 0, self.learned)
        if plate.values is None:
            start = own.values[None] if own and self.wish.resume else None
            return Member(plate._replace(values=start), is_first, is_later, is_free=True)
        present = plate._replace(values=own.values[None]) if own else plate
        if int(plate.scopes[0, -1]) not in self.wish.freed:
            return Member(present, is_first, is_later)
        cells = tabulate.with_params(present, present_theta(self.model, self.learned)).values
        return Member(
            plate._replace(values=cells if isinstance(cells, np.ndarray) else None), is_first, is_later, True, plate
        )

    def _parts(self, member: Member) -> list[Plate]:
        if not member.is_free and not self._is_used(member) and not has_params(member.plate):
            return []
        return [members_of(part, np.array([at])) for part in parts_of(member.plate) for at in range(len(part.scopes))]

    def _lay_out(self) -> None:
        sizes = [prod(member.plate.shape) for member in self.members]
        if sizes:
            largest = self.members[sizes.index(max(sizes))].plate
            try:
                self.budget.require(Cost(0, BYTES_PER_CELL * float(min(sum(sizes), 10**300))), "these tables")
            except Error as error:
                name = self.model.variables.name(int(largest.scopes[0, -1]))
                error.hint = f"the largest is over {name}; give it fewer parents"
                raise error.note("it comes from here", largest.span) from None
        cells = np.zeros(sum(sizes))
        tables: list[Table] = []
        formulas: list[tuple[Table, ex.Expr]] = []
        exact_logs: list[tuple[Table, Floats]] = []
        for member in self.members:
            plate, child = member.plate, int(member.plate.scopes[0, -1]) if member.plate.shape else -1
            role = Role.FREE if member.is_free else Role.FORMULA if has_params(plate) else Role.FIXED
            width, d = (
                plate.shape[-1] if plate.shape else 1,
                int(self.model.variables.dims[child]) * (plate.kind is Kind.NORMAL),
            )
            first = int(self.coded.column_of[self.steps.now[child]])
            offset = tables[-1].cells.stop if tables else 0
            table = Table(
                offset,
                prod(plate.shape) // width,
                width,
                role,
                tuple(range(first, first + d)),
                None,
                plate.values is not None,
            )
            tables.append(
                table._replace(prior=self._prior(plate, table)) if member.is_free else table._replace(has_start=False)
            )
            if role is Role.FORMULA and isinstance(plate.values, Formula):
                formulas.append((table, tabulate.ground(plate.values, 1, plate.shape)))
            elif plate.values is not None:
                cells[table.cells] = self._cells(plate)
            elif not member.is_free:
                raise no_values(self.model.variables, plate)
            if not plate.kind.has_child:  # scaled to at most 1, which Z takes out again
                with np.errstate(divide="ignore"):
                    logs = -cells[table.cells] if plate.kind is Kind.ENERGY else np.log(cells[table.cells])
                exact_logs.append((table, logs - max(logs.max(), -1e300)))
                cells[table.cells] = np.exp(exact_logs[-1][1])
        self.row_model, carried = self._row_model(tables, len(cells))
        known = learned_params(self.model, self.learned) if self.wish and self.wish.resume else {}
        self.problem = Problem(
            tuple(tables),
            np.concatenate([cells, carried]),
            (
                _places([table for table, _ in exact_logs]),
                np.concatenate([np.zeros(0), *(logs for _, logs in exact_logs)]),
            ),
            ex.merge([expr for _, expr in formulas]) if formulas else None,
            _places([table for table, _ in formulas]),
            tuple(p._replace(start=known[p.name].values) if p.name in known else p for p in self.model.params),
            {key: prior for key, prior in self.model.priors.items() if isinstance(key, str)},
        )

    def _cells(self, plate: Plate) -> Floats:
        if isinstance(plate.values, np.ndarray):
            return plate.values.ravel()
        assert isinstance(plate.values, Formula)
        try:
            return tabulate.checked(
                plate.kind, tabulate.compute(plate.values, 1, plate.shape).reshape(1, *plate.shape), plate.scopes
            ).ravel()
        except tabulate.BadCell as bad:
            raise bad.error(self.model.variables, plate.span) from None

    def prior_of(self, plate: Plate) -> Prior | None:
        priors = self.model.priors
        return priors.get(int(plate.scopes[0, -1])) or priors.get(
            ALL_REAL if plate.kind is Kind.NORMAL else ALL_DISCRETE
        )

    def _prior(self, plate: Plate, table: Table) -> Floats | None:
        prior, d = self.prior_of(plate), len(table.columns)
        if prior is None or not plate.kind.has_child:
            return None
        if prior.parents not in (None, tuple(plate.scopes[0, :-1].tolist())):
            name = self.model.variables.name(int(plate.scopes[0, -1]))
            raise Error(
                f"this prior does not fit the parents of {name}",
                prior.span,
                "state it after the edges, for x[t] and x[1] apart",
            )
        numbers = prior.numbers / prod(plate.shape) if prior.name == "bdeu" else prior.numbers
        numbers = normal_wishart_for(numbers, d) if d else numbers
        return np.broadcast_to(numbers, (*plate.shape[:-1], table.width + 2 * bool(d))).reshape(table.rows, -1)

    def _row_model(self, tables: list[Table], cells: int) -> tuple[RowModel, Floats]:
        """And the cells of the tables that carry a variable outside time from step to step."""
        steps, cards = self.steps, self.model.variables.cards.tolist()
        previous = {int(steps.now[old]): old for old in np.flatnonzero(steps.copy == BEFORE).tolist()}
        own_id = np.where(steps.copy == BEFORE, np.arange(len(cards)), steps.now)
        families: list[list[Factor]] = [[], []]
        bells: list[list[Emission]] = [[], []]
        gaussians = np.cumsum([bool(table.columns) for table in tables]) - 1
        for member, table, is_needed, number in zip(
            self.members, tables, self._is_needed, gaussians.tolist(), strict=True
        ):
            scope = tuple(own_id[member.plate.scopes[0]].tolist())
            for when in [when for when, holds in enumerate((member.is_first, member.is_later)) if holds and is_needed]:
                if table.columns:
                    bells[when].append(Emission(scope[:-1], table.columns, number))
                else:
                    families[when].append(Factor(scope, table.offset, member.plate.kind is Kind.TABLE))

        carried = [np.zeros(0)]
        later = TimeSlice(tuple(families[1]), tuple(bells[1]))
        statics = {
            v for scope in later.scopes() for v in scope if steps.copy[v] < 0 and self.model.variables.block_of(v)
        }
        for variable in sorted(statics):
            previous[variable] = len(cards)
            cards.append(cards[variable])
            families[1].append(Factor((previous[variable], variable), cells + sum(map(len, carried))))
            carried.append(np.eye(cards[variable]).ravel())
        for variable in (
            sorted(self.in_factors) if self.model.variables.has_time else ()
        ):  # a lone step has its states too
            for when in (0, 1) if steps.copy[variable] >= 0 else (0,):
                families[when].append(Factor((variable,), cells + sum(map(len, carried)), is_table=False))
            carried.append(np.ones(cards[variable]))

        column_of = np.full(len(cards), -1)
        column_of[: len(own_id)] = np.where(self.coded.is_real, -1, self.coded.column_of)
        first, later = (TimeSlice(tuple(families[when]), tuple(bells[when])) for when in (0, 1))
        used = {v for scope in later.scopes() for v in scope}
        previous = {new: old for new, old in previous.items() if old in used}
        return RowModel(
            np.array(cards),
            column_of,
            cells + sum(map(len, carried)),
            first,
            later if self.model.variables.has_time else None,
            previous,
        ), np.concatenate(carried)


def _places(tables: list[Table]) -> Ints:
    return np.concatenate([NO_INTS, *(np.arange(table.cells.start, table.cells.stop) for table in tables)])
