"""Puts an expression of the IR on a graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pgmlang.autodiff.graph import Graph, Node
from pgmlang.ir import expr as ex
from pgmlang.ir.arrays import Ints, equal_rows, starts_of


class _View(NamedTuple):
    """An expression as lanes of a node: its lane i is lane `lanes[i]` of the node."""

    node: Node
    lanes: Ints

    def at(self, places: Ints | slice) -> Node:
        return self.node.take(self.lanes[places])


def trace(graph: Graph, expr: ex.Expr, column_of: Callable[[Ints], tuple[Ints, Ints]] | None = None) -> Node:
    """`column_of(ids)` says where data holds each variable: in which array, and in which row of it.

    Over data, lanes that repeat one another are computed once, as the IR spells a softmax out for every state.
    """
    return _Tracer(graph, column_of).view(expr).at(slice(None))


class _Tracer(NamedTuple):
    graph: Graph
    column_of: Callable[[Ints], tuple[Ints, Ints]] | None

    def _distinct(self, keys: np.ndarray) -> tuple[Ints, Ints]:
        """Of (lanes, k) keys: a lane that stands for each distinct one, and which of those each lane is."""
        if self.column_of is None or len(keys) == 1:
            return np.arange(len(keys)), np.arange(len(keys))
        order = np.lexsort(keys.T[::-1])
        is_new = np.append(True, (keys[order[1:]] != keys[order[:-1]]).any(axis=1))
        return order[is_new], (np.cumsum(is_new) - 1)[np.argsort(order)]

    def view(self, expr: ex.Expr) -> _View:
        graph = self.graph
        match expr:
            case ex.Const(values):
                kept, lanes = self._distinct(values[:, None])
                return _View(graph.node(values[kept]), lanes)
            case ex.Var(ids):
                assert self.column_of is not None
                sources, rows = self.column_of(ids)
                places = list(equal_rows(sources))
                return self._side_by_side([self._data(int(sources[at[0]]), rows[at]) for at in places], places)
            case ex.Theta(ex.Const(index)) if not np.isnan(index).any():
                kept, lanes = self._distinct(index[:, None])
                return _View(graph.add("param", (), len(kept), index[kept].astype(np.int64)), lanes)
            case ex.Theta(index):
                node, lanes = self.view(index)
                return _View(graph.add("param_at", [node], node.lanes), lanes)
            case ex.Lookup(table, index, keys):
                node, lanes = self.view(index)
                return _View(graph.add("lookup", [node], node.lanes, (table, keys)), lanes)
            case ex.Apply(op, args):
                return self._apply(op, list(map(self.view, args)))
            case ex.Reduce("+", ex.Apply("*", args), width):
                factors = list(map(self.view, args))
                return self._linear(factors, width) or self._reduce("+", self._apply("*", factors), width)
            case ex.Reduce(op, operand, width):
                return self._reduce(op, self.view(operand), width)
            case ex.Merge(parts):
                return self._side_by_side(list(map(self.view, parts)), expr.places())

    def _data(self, source: int, rows: Ints) -> _View:
        distinct, lanes = np.unique(rows, return_inverse=True)
        return _View(self.graph.add("data", (), len(distinct), (source, distinct)), lanes)

    def _side_by_side(self, views: list[_View], places: list[Ints]) -> _View:
        nodes = {view.node.number: view.node for view in views}
        firsts = dict(zip(nodes, starts_of(np.array([node.lanes for node in nodes.values()])), strict=False))
        lanes = np.empty(sum(map(len, places)), np.int64)
        for view, at in zip(views, places, strict=True):
            lanes[at] = firsts[view.node.number] + view.lanes
        return _View(self.graph.concat(list(nodes.values())), lanes)

    def _apply(self, op: str, views: list[_View]) -> _View:
        kept, lanes = self._distinct(np.column_stack([view.lanes for view in views]))
        args = [view.node if view.node.lanes == 1 < len(kept) and self.column_of else view.at(kept) for view in views]
        node = args[0].log() if op == "log" else self.graph.apply(op, *args)
        return _View(node, lanes)

    def _reduce(self, op: str, view: _View, width: int) -> _View:
        groups = view.lanes.reshape(-1, width)
        kept, lanes = self._distinct(groups)
        return _View(view.node.take(groups[kept].ravel()).reduce(op, width), lanes)

    def _linear(self, factors: list[_View], width: int) -> _View | None:
        """Sums of coefficients times the same columns of data are one matrix product."""
        coefficients, data = factors[::-1] if factors[0].node.has_rows else factors
        columns, groups = data.lanes.reshape(-1, width), coefficients.lanes.reshape(-1, width)
        if coefficients.node.has_rows or data.node.has_params or not data.node.has_rows or np.ptp(columns, 0).any():
            return None
        kept, lanes = self._distinct(groups)
        args = [coefficients.node.take(groups[kept].ravel()), data.node.take(columns[0])]
        return _View(self.graph.add("linear", args, len(kept)), lanes)
