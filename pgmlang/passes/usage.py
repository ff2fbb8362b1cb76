"""Finds the entries of theta that a formula changes smoothly with. It reads the form alone, so no unit can hide one."""

from math import prod

import numpy as np

from pgmlang.ir import expr as ex
from pgmlang.ir.arrays import NO_INTS, Bools, Ints
from pgmlang.ir.operations import STEP_FUNCTIONS
from pgmlang.passes.tabulate import by_scope, compute, formula_over

_MOST_SETTINGS = 20_000_000  # of the variables in an index


def entries_in(expr: ex.Expr, cards: list[int], smoothly: bool = True) -> Ints:
    """`cards` are those of the expression's variables. Unless `smoothly`, every entry that it names."""

    def walk(expr: ex.Expr, is_live: Bools) -> list[Ints]:
        match expr:
            case ex.Theta(index):
                return [_values_of(ex.take(index, np.flatnonzero(is_live)), cards)]
            case ex.Apply(op) | ex.Reduce(op) if smoothly and op in STEP_FUNCTIONS:
                return []
            case ex.Apply("*", (ex.Const(factor), other)) | ex.Apply("*", (other, ex.Const(factor))) if smoothly:
                return walk(other, is_live & (factor != 0))
            case ex.Apply("if", (condition, then, otherwise)) if smoothly:
                known = condition.values if isinstance(condition, ex.Const) else np.nan
                return walk(then, is_live & (known != 0)) + walk(otherwise, is_live & (known != 1))
            case ex.Reduce(_, operand, width):
                return walk(operand, np.repeat(is_live, width))
            case ex.Merge(parts):
                return [used for part, at in zip(parts, expr.places(), strict=True) for used in walk(part, is_live[at])]
            case ex.Lookup() if smoothly:
                return []
        return [used for operand in ex.operands(expr) for used in walk(operand, is_live)]

    return np.concatenate([NO_INTS, *walk(expr, np.ones(ex.lane_count(expr), bool))])


def _values_of(index: ex.Expr, cards: list[int]) -> Ints:
    """All that an index can be."""
    if isinstance(index, ex.Const):
        return index.values[~np.isnan(index.values)].astype(np.int64)
    values = [np.zeros(0)]
    for expr, scopes, shape, _ in by_scope(index, cards):
        if isinstance(expr, ex.Lookup) and (len(scopes) * prod(shape) > _MOST_SETTINGS or 1 in shape):
            values.append(expr.table)
        else:
            values.append(compute(formula_over(scopes, expr), len(scopes), shape))
    return _values_of(ex.Const(np.concatenate(values)), cards)
