"""Splits a sum, or a conjunction, into parts that each touch few variables."""

import numpy as np

from pgmlang.ir import expr as ex
from pgmlang.ir.arrays import Ints

Terms = list[tuple[ex.Expr, Ints]]


def summands(expr: ex.Expr) -> Terms:
    """Terms, each with the lane of `expr` that each of its lanes adds to. `h @ W @ v` gives one, of all pairs."""
    match expr:
        case ex.Apply("+", (left, right)):
            return summands(left) + summands(right)
        case ex.Apply("-", (left, right)):
            return summands(left) + _negated(summands(right))
        case ex.Apply("negate", (operand,)):
            return _negated(summands(operand))
        case ex.Apply("/", (left, ex.Const() as right)):
            return _each("/", summands(left), right)
        case ex.Apply("*", (left, right)):
            of_left, of_right = summands(left), summands(right)
            if _is_whole(of_right, right):
                return _each("*", of_left, right)
            if _is_whole(of_left, left):
                return _each("*", of_right, left)
        case ex.Reduce("+", operand, width):
            return [(term, owners // width) for term, owners in summands(operand)]
        case ex.Merge(parts):
            places = zip(parts, expr.places(), strict=True)
            return [(term, at[owners]) for part, at in places for term, owners in summands(part)]
    return [(expr, np.arange(ex.lane_count(expr)))]


def _is_whole(terms: Terms, expr: ex.Expr) -> bool:
    return len(terms) == 1 and len(terms[0][1]) == ex.lane_count(expr)


def _negated(terms: Terms) -> Terms:
    return [(ex.apply("negate", term), owners) for term, owners in terms]


def _each(op: str, terms: Terms, operand: ex.Expr) -> Terms:
    return [(ex.apply(op, term, ex.take(operand, owners)), owners) for term, owners in terms]


def conjuncts(expr: ex.Expr) -> list[ex.Expr]:
    """Conditions whose lanes all hold just when all of this one's do."""
    match expr:
        case ex.Reduce("and", operand):
            return conjuncts(operand)
        case ex.Merge(parts):
            return [conjunct for part in parts for conjunct in conjuncts(part)]
    return [expr]
