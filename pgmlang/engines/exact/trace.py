"""Reads states back from a plan that has run: the best ones, or random ones."""

import math

import numpy as np

from pgmlang.engines.exact.contract import IN_LOGS, Tensors
from pgmlang.engines.exact.graph import FactorGraph
from pgmlang.engines.exact.plan import LEFT, MAX, OFFSET, ONE, OP, RANK, REMOVED, RIGHT, START, Plan
from pgmlang.engines.exact.support import Support
from pgmlang.execution.jit import helper, kernel
from pgmlang.ir.arrays import Floats, Ints, States


def best_states(plan: Plan, support: Support, tensors: Tensors) -> Ints:
    """(variables,): the maximising state of each variable that the plan maximised over."""
    trace = _trace.costing(15 * len(plan.steps))
    states = trace(plan.steps, plan.axes, support, tensors, np.zeros((len(support.cards), 1)), True)
    return states[:, 0].astype(np.int64)


def draw_states(
    plan: Plan, support: Support, tensors: Tensors, graph: FactorGraph, tables: Ints, uniforms: Floats, rows: int
) -> States:
    """A state for each of `uniforms`, (variables, some of `rows`): from the plan, then down `tables`."""
    cost = 4.0 * len(uniforms) * rows
    states = _trace.costing(cost)(plan.steps, plan.axes, support, tensors, uniforms, False)
    descend(graph, tables, uniforms, states)
    return states


def descend(graph: FactorGraph, tables: Ints, uniforms: Floats, states: States) -> None:
    _descend.costing(4.0 * len(tables) * states.shape[1])(graph, tables, uniforms, states)


@kernel
def _trace(steps: Ints, axes: Ints, support: Support, tensors: Tensors, uniforms: Floats, best: bool) -> States:
    """Undo the steps from the root: given all later variables, v has the weights a[.., v] * b[.., v]."""
    cards, starts, live = support
    cells, scaling = tensors
    rows = uniforms.shape[1]
    states, places = np.zeros(uniforms.shape, np.int32), np.empty((2, rows), np.int64)
    strides = np.zeros(2, np.int64)
    for step in range(len(steps) - 1, 0, -1):
        variable = steps[step, REMOVED]
        if variable < 0 or (best and steps[step, OP] != MAX):
            continue
        a, b = steps[step, LEFT], steps[step, RIGHT]
        for side, tensor in enumerate((a, b)):
            places[side, :], strides[side], stride = steps[tensor, OFFSET], 0, 1
            for at in range(steps[tensor, START] + steps[tensor, RANK] - 1, steps[tensor, START] - 1, -1):
                if axes[at] == variable:
                    strides[side] = stride
                else:
                    for row in range(rows):
                        places[side, row] += stride * states[axes[at], row]
                stride *= cards[axes[at]]
        weights, in_logs = np.empty(cards[variable]), scaling[a, IN_LOGS] > 0
        for row in range(rows):
            top = 0
            for state in range(len(weights)):
                x, y = cells[places[0, row] + state * strides[0]], cells[places[1, row] + state * strides[1]]
                weights[state] = x if b == ONE else x + y if in_logs else x * y
                if weights[state] > weights[top]:
                    top = state
            if not best:
                if in_logs:
                    peak = weights[top]
                    for state in range(len(weights)):
                        weights[state] = math.exp(weights[state] - peak)
                top = _pick(weights, 0, len(weights), uniforms[variable, row])
            states[variable, row] = top
    for variable in range(len(cards)):
        for row in range(rows):
            states[variable, row] = live[starts[variable] + states[variable, row]]
    return states


@helper
def _pick(weights: Floats, first: int, count: int, uniform: float) -> int:
    """The index at which the running sum passes `uniform` times the total. Its weight is never 0."""
    total = 0.0
    for at in range(first, first + count):
        total += weights[at]
    threshold, running, passed = uniform * total, 0.0, 0
    for at in range(first, first + count - 1):
        running += weights[at]
        passed += int(running <= threshold and running < total)
    return passed


@kernel
def _descend(graph: FactorGraph, tables: Ints, uniforms: Floats, states: States) -> None:
    """Ancestral sampling: each table draws its child from the row of its parents' states."""
    places = np.empty(states.shape[1], np.int64)
    for table in tables:
        child = graph.child[table]
        places[:] = 0
        for at in range(graph.starts[table], graph.starts[table + 1] - 1):
            parent, card = graph.members[at], graph.cards[graph.members[at + 1]]
            for row in range(len(places)):
                places[row] = (places[row] + states[parent, row]) * card
        values, origin, card = graph.values, graph.offsets[table], graph.cards[child]
        for row in range(len(places)):
            states[child, row] = _pick(values, origin + places[row], card, uniforms[child, row])
