"""Breaks a wide expression into small tables over helper variables.

`sum(x) > 50` over a hundred bits has 2^100 cells as one table, and under a million as a chain of
running totals.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Set
from math import prod

import numpy as np

from pgmlang import limits
from pgmlang.errors import Span
from pgmlang.ir import expr as ex
from pgmlang.ir.arrays import Ints, equal_rows
from pgmlang.ir.model import Circuit, Kind, Plate
from pgmlang.passes.tabulate import Group, by_scope, compute, formula_over, with_cells

_NARROW = 1 << 14  # cells of a table that is not worth breaking up
_NARROW_PART = 64


class _NoGain(Exception):
    """The partial results take too many values."""


class Decomposer:
    """A builder of plates, which adds to `cards` the auxiliary variables that they need."""

    def __init__(
        self, cards: list[int], span: Span, most_cells: float = limits.STATEMENT_CELLS, reals: Set[int] = frozenset()
    ) -> None:
        self.cards, self.span, self.most_cells = cards, span, int(min(most_cells, limits.STATEMENT_CELLS))
        self.reals = reals
        self._helpers: list[tuple[Ints, Ints]] = []  # each one's scope, and its state for each setting of the rest
        self._cells_left = 0

    def plates(self, kind: Kind, expr: ex.Expr) -> list[Plate]:
        """A factor or an energy for each lane, over the variables that the lane mentions."""
        return [plate for group in by_scope(expr, self.cards) for plate in self.over(kind, group)]

    def over(self, kind: Kind, group: Group, finish: Callable[[ex.Expr, Ints], ex.Expr] | None = None) -> list[Plate]:
        """Plates for the lanes. For a table, `finish(value, children)` gives a cell from the lane's value."""
        if self.reals and not self.reals.isdisjoint(group.scopes.ravel().tolist()):
            return self.whole(kind, group._replace(expr=finish(group.expr, group.scopes[:, -1])) if finish else group)
        plates = []
        for narrow, parts in self.narrowed_lanes(group):
            if not parts:
                plates.append(self._plate(kind, narrow, finish))
                continue
            scopes = group.scopes[np.searchsorted(group.lanes, narrow.lanes)]
            if finish:
                narrow = narrow._replace(
                    scopes=np.column_stack([narrow.scopes, scopes[:, -1]]),
                    shape=(*narrow.shape, group.shape[-1]),
                )
            else:
                used = np.concatenate([narrow.scopes, *(part.scopes for part in parts)], axis=1)
                parts += [self._flat(variable) for variable in np.setdiff1d(scopes, used).tolist()]
            plates.append(
                Plate(kind, scopes, group.shape, Circuit((*parts, self._plate(kind, narrow, finish))), self.span)
            )
        return plates

    def whole(self, kind: Kind, group: Group) -> list[Plate]:
        """Plates that are not broken up, as none that mentions a number can be. A density is of a defined number."""
        (expr, scopes, shape, _), plates = group, []
        is_real = np.isin(scopes, list(self.reals)) & (np.arange(len(shape)) < len(shape) - kind.has_child)
        for at in equal_rows(is_real):
            formula, numeric = formula_over(scopes[at], ex.take(expr, at)), np.flatnonzero(is_real[at[0]]).tolist()
            family = "point" if kind is Kind.DENSITY else ""
            plates.append(with_cells(Plate(kind, scopes[at], shape, formula, self.span, False, family, tuple(numeric))))
        return plates

    def narrowed_lanes(self, group: Group) -> Iterator[tuple[Group, list[Plate]]]:
        """The group as it is, if that is narrow; else each lane over fewer variables, with its helpers' tables."""
        expr, scopes, shape, lanes = group
        if prod(shape) <= _NARROW or ex.has_params(expr):
            yield group, []
            return
        for at in np.arange(len(scopes))[:, None]:
            known, one = len(self.cards), Group(ex.take(expr, at), scopes[at], shape, lanes[at])
            self._helpers, self._cells_left = [], min(prod(shape) // 2, self.most_cells)
            try:
                narrow = next(by_scope(self._narrow(one.expr), self.cards))
            except _NoGain:
                del self.cards[known:]
                yield one, []
            else:
                parts = [self._helper_table(*helper) for helper in self._helpers]
                yield narrow._replace(lanes=one.lanes) if parts else one, parts

    def _plate(self, kind: Kind, group: Group, finish: Callable[[ex.Expr, Ints], ex.Expr] | None) -> Plate:
        expr, scopes, shape, _ = group
        cell = finish(expr, scopes[:, -1]) if finish else expr
        return with_cells(Plate(kind, scopes, shape, formula_over(scopes, cell), self.span))

    def _flat(self, variable: int) -> Plate:
        card = self.cards[variable]
        return Plate(Kind.FACTOR, np.array([[variable]]), (card,), np.ones((1, card)), self.span)

    def _narrow(self, expr: ex.Expr) -> ex.Expr:
        if isinstance(expr, ex.Var) or prod(self.cards[v] for v in ex.variables_in(expr).tolist()) <= _NARROW_PART:
            return expr
        match expr:
            case ex.Lookup(table, index, keys):
                return ex.lookup(table, self._narrow(index), keys)
            case ex.Apply(op, args):
                return ex.apply(op, *[self._named(self._narrow(arg)) for arg in args])
            case ex.Reduce(op, operand, width):
                items = (self._named(self._narrow(ex.take(operand, np.array([i])))) for i in range(width))
                total = next(items)
                for item in items:
                    total = ex.apply(op, self._named(total), item)
                return total
        return expr

    def _named(self, expr: ex.Expr) -> ex.Expr:
        """The same value as a function of one variable: a new helper, with a state for each value."""
        scope = ex.variables_in(expr)
        if len(scope) <= 1:
            return expr
        shape = tuple(self.cards[v] for v in scope.tolist())
        if prod(shape) > self._cells_left:
            raise _NoGain
        values = compute(formula_over(scope[None], expr), 1, shape)
        order = np.argsort(values)
        same = ex.apply("==", ex.Const(values[order[1:]]), ex.Const(values[order[:-1]]))
        assert isinstance(same, ex.Const)
        is_new = np.append(True, (same.values != 1) & ~np.isnan(values[order[:-1]]))
        results, states = values[order[is_new]], (np.cumsum(is_new) - 1)[np.argsort(order)]
        self._cells_left -= len(states) * len(results)
        if self._cells_left < 0:
            raise _NoGain
        self._helpers.append((np.append(scope, len(self.cards)), states))
        self.cards.append(len(results))
        return ex.lookup(results, ex.Var(np.array([len(self.cards) - 1])))

    def _helper_table(self, scope: Ints, states: Ints) -> Plate:
        shape = tuple(self.cards[variable] for variable in scope.tolist())
        table = np.zeros((len(states), shape[-1]))
        table[np.arange(len(states)), states] = 1
        return Plate(Kind.TABLE, scope[None], shape, table.reshape(1, *shape), self.span)

    def noisy_or(self, strengths: ex.Expr, child: int, on: int) -> Circuit:
        """A chain of bits: each is on if the one before is, or else with its cause's strength.

        `on` is the child's state when any cause fires.
        """
        count, first = ex.lane_count(strengths), len(self.cards)
        self.cards += [2] * (count + 1)
        bits = first + np.arange(count + 1)
        fires = ex.apply("if", ex.Var(bits[:-1]), ex.constant(1, count), strengths)
        cell = ex.apply("if", ex.Var(bits[1:]), fires, ex.apply("not", fires))
        start = Plate(Kind.TABLE, bits[None, :1], (2,), np.array([[1.0, 0.0]]), self.span)
        end = Plate(Kind.TABLE, np.array([[bits[-1], child]]), (2, 2), np.eye(2)[None, [1 - on, on]], self.span)
        # Scopes come sorted by id, so each link's child, the newest helper, is last.
        links = [self._plate(Kind.TABLE, group, None) for group in by_scope(cell, self.cards)]
        return Circuit((start, *links, end))
