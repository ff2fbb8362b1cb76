"""Turns an elimination order into a program of binary contractions, from shapes alone.

Step t makes tensor t. The forward steps form a tree whose root is Z, or the table of the kept variables.
The backward steps give each tensor its adjoint, the contraction of everything else, and a belief is a
tensor times its adjoint.
"""

from typing import NamedTuple

import numpy as np

from pgmlang.engines.exact.order import Order
from pgmlang.engines.exact.support import Scopes
from pgmlang.execution.jit import helper, kernel
from pgmlang.ir.arrays import Bools, Ints

SUMMED, MAXIMISED, KEPT = range(3)  # the stages, in the order that they are eliminated

# A step's columns. LEFT is the larger operand or, for LOAD, the number of a factor.
OP, LEFT, RIGHT, START, RANK, SIZE, WORK, OFFSET, REMOVED = range(9)
LOAD, SUM, MATMUL, MAX = range(4)  # MATMUL is a SUM whose shape suits a matrix product
ONE = 0  # the scalar 1
MATMUL_ROWS = 4096
_FEW = 12


class Plan(NamedTuple):
    """A program of steps. Tensor t has the axes `axes[START:START + RANK]`, and lies at OFFSET among `cells`."""

    steps: Ints
    axes: Ints
    root: int
    beliefs: Ints
    cells: int
    operations: float


def build(
    cards: Ints, stages: Ints, scopes: Scopes, order: Order, variables: Ints, factors: Ints, traced: bool
) -> Plan:
    """The plan for the factors' scopes, with a belief for each of `variables` and then of `factors`.

    A traced plan removes one variable a step and keeps its tensors, so that states can be read back.
    """
    leaves = len(scopes.starts) - 1
    capacity = 2 + 2 * leaves + len(order.variables)
    if wanted := len(variables) + len(factors):
        capacity = 2 * capacity + wanted
    widest = max(order.widest, int((stages[order.variables] == KEPT).sum()))
    steps, axes = np.empty((capacity, 9), np.int64), np.empty(capacity * widest, np.int64)
    flags, marks = np.zeros(len(cards), bool), np.zeros(len(cards), np.int64)
    builder = _PlanBuilder(steps, axes, np.zeros(2, np.int64), cards, flags, marks)
    return _build.costing(25 * capacity)(builder, stages, scopes, order.variables, variables, factors, traced)


class _PlanBuilder(NamedTuple):
    steps: Ints
    axes: Ints
    used: Ints  # steps, axes
    cards: Ints
    wanted: Bools  # for each variable: whether the next step keeps it
    marks: Ints  # scratch, for each variable


@kernel
def _build(
    builder: _PlanBuilder, stages: Ints, scopes: Scopes, order: Ints, variables: Ints, factors: Ints, traced: bool
) -> Plan:
    _finish(builder, LOAD, -1, ONE, 0, 1)
    tensor_of = np.empty(len(scopes.starts) - 1, np.int64)
    root = _forward(builder, stages, scopes, order, traced, tensor_of)
    beliefs = _backward(builder, root, variables, factors, tensor_of)
    steps, axes = builder.steps[: builder.used[0]], builder.axes[: builder.used[1]]
    operations = 0.0
    for step in range(len(steps)):
        operations += steps[step, WORK]
    return Plan(steps, axes, root, beliefs, _place(steps, traced), operations)


@helper
def _finish(builder: _PlanBuilder, op: int, left: int, right: int, rank: int, work: int) -> int:
    """Add the step whose axes were just written."""
    steps, axes, used, cards, _, _ = builder
    step, size = int(used[0]), 1
    for at in range(used[1], used[1] + rank):
        size *= cards[axes[at]]
    steps[step, OP], steps[step, LEFT], steps[step, RIGHT], steps[step, REMOVED] = op, left, right, -1
    steps[step, START], steps[step, RANK] = used[1], rank
    steps[step, SIZE], steps[step, WORK] = size, max(size, work)
    used[0] += 1
    used[1] += rank
    return step


@helper
def _contract(builder: _PlanBuilder, op: int, a: int, b: int) -> int:
    """Add the step that multiplies two tensors and keeps their wanted variables.

    The result follows the larger operand's order, so that both are walked in step. For a matrix product
    its axes go (rows, shared, columns), where rows are only in the smaller and columns only in the larger.
    """
    steps, axes, used, cards, wanted, marks = builder
    if steps[a, SIZE] < steps[b, SIZE]:
        a, b = b, a
    a_axes, b_axes = _span(steps, a), _span(steps, b)
    for at in a_axes:
        marks[axes[at]] = 1
    end, rows, work = used[1], 1, steps[a, SIZE]
    for at in b_axes:
        variable = axes[at]
        marks[variable] += 2
        if marks[variable] == 2:
            work *= cards[variable]
            if wanted[variable]:
                axes[end] = variable
                end += 1
                rows *= cards[variable]
    shared = columns = 1
    for at in a_axes:
        if wanted[axes[at]] and marks[axes[at]] == 3:
            shared *= cards[axes[at]]
        elif wanted[axes[at]]:
            columns *= cards[axes[at]]
    if op == SUM and 2 <= rows <= MATMUL_ROWS and columns >= 16 and work >= max(2048, 256 * shared):
        op = MATMUL
        for at in a_axes:
            if wanted[axes[at]] and marks[axes[at]] == 3:
                axes[end] = axes[at]
                end += 1
    for at in a_axes:
        if wanted[axes[at]] and (op != MATMUL or marks[axes[at]] == 1):
            axes[end] = axes[at]
            end += 1
        marks[axes[at]] = 0
    for at in b_axes:
        marks[axes[at]] = 0
    return _finish(builder, op, a, b, end - used[1], work)


@helper
def _span(steps: Ints, tensor: int) -> range:
    return range(steps[tensor, START], steps[tensor, START] + steps[tensor, RANK])


@helper
def _forward(builder: _PlanBuilder, stages: Ints, scopes: Scopes, order: Ints, traced: bool, tensor_of: Ints) -> int:
    """Bucket elimination, two tensors at a time. Gives the root, and fills in each factor's tensor."""
    steps, axes, used, cards, wanted, _ = builder
    leaves, last = len(tensor_of), len(order)
    turn = np.full(len(cards), last)
    for at, variable in enumerate(order):
        if stages[variable] != KEPT:
            turn[variable] = at
    # Each bucket is a linked list of items: a factor's number, or `leaves` plus a tensor's.
    heads, following = np.full(last + 1, -1), np.empty(leaves + len(steps), np.int64)
    holders = np.zeros(len(cards), np.int64)
    for leaf in range(leaves):
        bucket = last
        for at in range(scopes.starts[leaf], scopes.starts[leaf + 1]):
            bucket = min(bucket, turn[scopes.axes[at]])
            holders[scopes.axes[at]] += 1
        following[leaf], heads[bucket] = heads[bucket], leaf

    pool, result = np.empty(leaves + 1, np.int64), ONE
    for bucket in range(last + 1):
        count, item = 0, heads[bucket]
        while item >= 0:
            pool[count] = item - leaves
            if item < leaves:
                rank = scopes.starts[item + 1] - scopes.starts[item]
                for axis in range(rank):
                    axes[used[1] + axis] = scopes.axes[scopes.starts[item] + axis]
                pool[count] = tensor_of[item] = _finish(builder, LOAD, item, ONE, rank, 1)
            count += 1
            item = following[item]
        if count == 0:
            result = ONE
            continue
        if count > _FEW:
            _sort_largest_first(steps, pool, count)
        elif count == 1 and bucket < last:
            pool[1], count = ONE, 2
        eliminated = order[bucket] if bucket < last else -1
        stage = stages[eliminated] if bucket < last else SUMMED
        while count > 1:
            if 2 < count <= _FEW:
                _move_cheapest_pair_last(builder, pool, count)
            a, b = pool[count - 1], pool[count - 2]
            for tensor in (a, b):
                for at in _span(steps, tensor):
                    holders[axes[at]] -= 1
            for tensor in (a, b):
                for at in _span(steps, tensor):
                    variable = axes[at]
                    may_go = variable == eliminated or (not traced and stages[variable] == stage)
                    wanted[variable] = holders[variable] > 0 or not may_go
            count -= 1
            pool[count - 1] = _contract(builder, MAX if stage == MAXIMISED else SUM, a, b)
            for at in _span(steps, pool[count - 1]):
                holders[axes[at]] += 1
        result, later = pool[0], last
        if bucket < last:
            steps[result, REMOVED] = eliminated
            for at in _span(steps, result):
                later = min(later, turn[axes[at]])
            waiting = heads[later] - leaves
            if waiting > 0 and steps[waiting, SIZE] >= 1024 and _has_same_axes(builder, waiting, result):
                # Multiplied at once, so that a thousand such messages do not all wait in memory.
                for at in _span(steps, result):
                    wanted[axes[at]] = True
                    holders[axes[at]] -= 1
                result, heads[later] = _contract(builder, SUM, waiting, result), following[heads[later]]
            following[leaves + result], heads[later] = heads[later], leaves + result
    return result


@helper
def _has_same_axes(builder: _PlanBuilder, a: int, b: int) -> bool:
    steps, axes = builder.steps, builder.axes
    shared = 0
    for in_a in _span(steps, a):
        for in_b in _span(steps, b):
            shared += axes[in_a] == axes[in_b]
    return bool(shared == steps[a, RANK] == steps[b, RANK])


@helper
def _sort_largest_first(steps: Ints, pool: Ints, count: int) -> None:
    """A Shell sort, which compiles in a fraction of the time of NumPy's."""
    gap = count
    while gap > 1:
        gap = max(1, gap * 5 // 11)
        for at in range(gap, count):
            moving = pool[at]
            while at >= gap and steps[pool[at - gap], SIZE] < steps[moving, SIZE]:
                pool[at] = pool[at - gap]
                at -= gap
            pool[at] = moving


@helper
def _move_cheapest_pair_last(builder: _PlanBuilder, pool: Ints, count: int) -> None:
    steps, axes, _, cards, _, marks = builder
    least, first, second = np.inf, 0, 1
    for i in range(count - 1):
        for at in _span(steps, pool[i]):
            marks[axes[at]] = 1
        for j in range(i + 1, count):
            work = float(steps[pool[i], SIZE])
            for at in _span(steps, pool[j]):
                if not marks[axes[at]]:
                    work *= cards[axes[at]]
            work += 0.01 * (steps[pool[i], SIZE] + steps[pool[j], SIZE])
            if work < least:
                least, first, second = work, i, j
        for at in _span(steps, pool[i]):
            marks[axes[at]] = 0
    pool[second], pool[count - 1] = pool[count - 1], pool[second]
    pool[first], pool[count - 2] = pool[count - 2], pool[first]


@helper
def _backward(builder: _PlanBuilder, root: int, variables: Ints, factors: Ints, tensor_of: Ints) -> Ints:
    """Add the adjoints that the beliefs need, and the beliefs. Both are right only up to scale."""
    steps, axes, used, cards, wanted, _ = builder
    beliefs = np.full(len(variables) + len(factors), ONE)
    if len(beliefs) == 0:
        return beliefs

    # A variable's belief comes from the tensor that gives it most cheaply. A leaf's adjoint costs extra,
    # as nothing else needs it.
    sources, prices = np.full(len(cards), ONE), np.full(len(cards), np.inf)
    for step in range(1, root + 1):
        if steps[step, OP] != LOAD:
            for tensor in (steps[step, LEFT], steps[step, RIGHT]):
                price = steps[tensor, SIZE] + (steps[step, WORK] if steps[tensor, OP] == LOAD else 0)
                for at in _span(steps, tensor):
                    if price < prices[axes[at]]:
                        sources[axes[at]], prices[axes[at]] = tensor, price
    first_belief, next_belief = np.full(root + 1, -1), np.empty(len(beliefs), np.int64)
    needed = np.zeros(root + 1, np.bool_)
    for belief in range(len(beliefs)):
        source = sources[variables[belief]] if belief < len(variables) else tensor_of[factors[belief - len(variables)]]
        if steps[source, RANK]:
            next_belief[belief], first_belief[source], needed[source] = first_belief[source], belief, True
    for step in range(1, root + 1):
        if steps[step, OP] != LOAD and (needed[steps[step, LEFT]] or needed[steps[step, RIGHT]]):
            needed[step] = True

    wanted[:] = False
    adjoints = np.full(root + 1, ONE)
    for step in range(root, 0, -1):
        if steps[step, OP] == LOAD:
            continue
        for side in (LEFT, RIGHT):
            tensor, sibling = steps[step, side], steps[step, LEFT + RIGHT - side]
            if not needed[tensor]:
                continue
            adjoints[tensor] = adjoints[step]
            if steps[sibling, RANK]:
                for at in _span(steps, tensor):
                    wanted[axes[at]] = True
                adjoints[tensor] = _contract(builder, SUM, adjoints[step], sibling)
                for at in _span(steps, tensor):
                    wanted[axes[at]] = False
            belief = first_belief[tensor]
            while belief >= 0:
                rank = 1 if belief < len(variables) else steps[tensor, RANK]
                for axis in range(rank):
                    is_variable = belief < len(variables)
                    axes[used[1] + axis] = variables[belief] if is_variable else axes[steps[tensor, START] + axis]
                beliefs[belief] = _finish(builder, SUM, tensor, adjoints[tensor], rank, steps[tensor, SIZE])
                belief = next_belief[belief]
    return beliefs


@helper
def _place(steps: Ints, traced: bool) -> int:
    """Give each tensor an offset, reusing the room of those no longer needed. Gives the arena's size."""
    last_use = np.zeros(len(steps), np.int64)
    end = 0
    for step in range(len(steps)):
        if steps[step, OP] != LOAD:
            is_read_back = traced and steps[step, REMOVED] >= 0
            last_use[steps[step, LEFT]] = last_use[steps[step, RIGHT]] = -1 if is_read_back else step
        if steps[step, SIZE] < 32:  # small tensors go first and stay, so that they split no gap
            steps[step, OFFSET] = end
            end += steps[step, SIZE]
    gaps, count, cells = np.empty((256, 2), np.int64), 0, end  # (start, end) of each
    for step in range(len(steps)):
        size = steps[step, SIZE]
        if size >= 32:
            best, least = -1, np.inf
            for gap in range(count):
                if size <= gaps[gap, 1] - gaps[gap, 0] < least:
                    best, least = gap, gaps[gap, 1] - gaps[gap, 0]
            if best < 0:
                steps[step, OFFSET] = end
                end += size
                cells = max(cells, end)
            else:
                steps[step, OFFSET] = gaps[best, 0]
                gaps[best, 0] += size
                if least == size:
                    count -= 1
                    gaps[best, 0], gaps[best, 1] = gaps[count, 0], gaps[count, 1]
        for side in (LEFT, RIGHT):
            tensor = steps[step, side]
            if steps[step, OP] == LOAD or last_use[tensor] != step or steps[tensor, SIZE] < 32:
                continue
            low, high = steps[tensor, OFFSET], steps[tensor, OFFSET] + steps[tensor, SIZE]
            for gap in range(count - 1, -1, -1):
                if gaps[gap, 1] == low or gaps[gap, 0] == high:
                    low, high = min(low, gaps[gap, 0]), max(high, gaps[gap, 1])
                    count -= 1
                    gaps[gap, 0], gaps[gap, 1] = gaps[count, 0], gaps[count, 1]
            if high == end:
                end = low
            elif count < len(gaps):
                gaps[count, 0], gaps[count, 1] = low, high
                count += 1
    return cells
