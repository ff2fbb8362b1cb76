"""Runs a plan's forward and backward passes for many rows side by side.

Every leaf is at most 1 and so is every adjoint, so underflow can only matter to a row whose total is itself
tiny. A block with such a row is run again on logarithms, and no other needs any scaling.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pgmlang.execution.jit import helper, vector_kernel
from pgmlang.ir.arrays import Floats, Ints

LANES = 64

# A leaf's kind, and its columns. Its cells are SIZE rows of the workspace from AT.
#   TABLE: cell c is cells[SOURCE + sum of code * stride over its keys + offsets[LIST + c]]. The keys are
#          KEYS pairs (column, stride) from offsets[LIST + SIZE]. If HOLES is not 0, the last key is a child
#          with that many states, which is summed out where it is missing.
#   INDICATOR: 1 where column SOURCE is missing or has that state.
#   SOFT: rows from SOURCE of the soft logs.
TABLE, INDICATOR, SOFT, ONES = range(4)
KIND, AT, SIZE, SOURCE, LIST, KEYS, HOLES, IS_WANTED = range(8)
# A step is (a, at, size, b, list, terms):
# work[at + j] = sum over k of work[a + ja[j] + ka[k]] * work[b + jb[j] + kb[k]],
# where ja, jb, ka and kb lie end to end from offsets[list].


class LaneProgram(NamedTuple):
    """A plan of variable elimination that runs on many rows at once, one in each SIMD lane.

    `root` lists the workspace rows of the result, and `asked` is a leaf whose adjoint is wanted, or -1.
    """

    leaves: Ints
    steps: Ints
    offsets: Ints
    root: Ints
    cells: int
    asked: int


class Inputs(NamedTuple):
    """The potentials and the rows that a lane program reads."""

    cells: Floats
    logs: Floats
    codes: NDArray[np.int32]  # (columns, n)
    soft: Floats  # (soft cells, n): logs
    weights: Floats  # (n,)
    messages: Floats  # (n, root cells): what multiplies the result; with no rows, nothing does
    floor: float  # a total below this is not trusted
    in_logs: bool  # whether `messages` and `roots` are logarithms


class Outputs(NamedTuple):
    """The arrays that a lane program fills. Each is skipped if it is empty."""

    scales: Floats  # (n,): the log of a row's total or, with `roots`, of what those leave out
    roots: Floats  # (n, root cells)
    counts: Floats  # like `cells`: expected counts are added
    responsibilities: Floats  # like `soft`: weighted beliefs
    adjoints: Floats  # (cells of the asked leaf, n), up to scale


@vector_kernel
def run(program: LaneProgram, inputs: Inputs, outputs: Outputs) -> None:
    work, adjoint = np.empty((program.cells, LANES)), np.empty((program.cells, LANES))
    places, shift, total = np.zeros((len(program.leaves), LANES), np.int64), np.empty(LANES), np.empty(LANES)
    root, messages = program.root, inputs.messages
    is_backward = len(outputs.counts) > 0 or len(outputs.responsibilities) > 0 or len(outputs.adjoints) > 0
    for first in range(0, len(inputs.weights), LANES):
        n, in_logs = min(LANES, len(inputs.weights) - first), inputs.in_logs
        while True:
            _load(program, inputs, first, n, in_logs, work, places, shift)
            _forward(program, in_logs, work)
            for cell in range(len(root)):
                for lane in range(n):
                    message = messages[first + lane, cell] if len(messages) else 0.0 if inputs.in_logs else 1.0
                    adjoint[root[cell], lane] = _log(message) if in_logs and not inputs.in_logs else message
            total[:] = -np.inf if in_logs else 0.0
            for cell in root:
                if in_logs:
                    for lane in range(n):
                        total[lane] = _log_add(total[lane], work[cell, lane] + adjoint[cell, lane])
                else:
                    for lane in range(n):
                        total[lane] += work[cell, lane] * adjoint[cell, lane]
            is_doubtful = False
            for lane in range(n):
                is_doubtful |= not total[lane] > inputs.floor
            if in_logs or not is_doubtful:
                break
            in_logs = True

        if len(outputs.roots):
            for lane in range(n):
                taken = total[lane] if in_logs and total[lane] > -np.inf else 0.0
                outputs.scales[first + lane] = shift[lane] + taken
                for cell in range(len(root)):
                    entry = work[root[cell], lane] - taken
                    outputs.roots[first + lane, cell] = math.exp(entry) if in_logs and not inputs.in_logs else entry
        elif len(outputs.scales):
            for lane in range(n):
                outputs.scales[first + lane] = shift[lane] + (total[lane] if in_logs else math.log(total[lane]))
        if not is_backward:
            continue
        for lane in range(n):
            weight = inputs.weights[first + lane]
            if in_logs:
                total[lane] = _log(weight) - total[lane] if total[lane] > -np.inf else -np.inf
            else:
                total[lane] = weight / total[lane]
        for cell in root:
            for lane in range(n):
                adjoint[cell, lane] = (
                    adjoint[cell, lane] + total[lane] if in_logs else adjoint[cell, lane] * total[lane]
                )
            adjoint[cell, n:] = -np.inf if in_logs else 0.0
        _backward(program, in_logs, work, adjoint)
        _unload(program, inputs, outputs, first, n, in_logs, work, adjoint, places)


@helper
def _log(value: float) -> float:
    return math.log(value) if value > 0 else -np.inf


@helper
def _log_add(a: float, b: float) -> float:
    high, low = max(a, b), min(a, b)
    return high + math.log1p(math.exp(low - high)) if low > -np.inf and low - high > -40 else high


@helper
def _load(
    program: LaneProgram, inputs: Inputs, first: int, n: int, in_logs: bool, work: Floats, places: Ints, shift: Floats
) -> None:
    """Fill the leaves. A table's place in each lane is kept, and is negative where its child is missing."""
    leaves, offsets, codes, soft = program.leaves, program.offsets, inputs.codes, inputs.soft
    source, one, zero = (inputs.logs, 0.0, -np.inf) if in_logs else (inputs.cells, 1.0, 0.0)
    shift[:] = 0.0
    for leaf in range(len(leaves)):
        kind, at, size, origin, listed, keys, summed_states, _ = leaves[leaf]
        if kind == ONES or n < LANES:
            work[at : at + size] = one
        if kind == INDICATOR:
            column = codes[origin, first : first + n]
            for cell in range(size):
                for lane in range(n):
                    work[at + cell, lane] = one if column[lane] < 0 or column[lane] == cell else zero
        elif kind == SOFT:
            for lane in range(n):
                top = -1e300
                for cell in range(size):
                    top = max(top, soft[origin + cell, first + lane])
                shift[lane] += top
                for cell in range(size):
                    below = soft[origin + cell, first + lane] - top
                    work[at + cell, lane] = below if in_logs else math.exp(below) if below > -700 else 0.0
        elif kind == TABLE and keys == 0:
            for cell in range(size):
                work[at + cell] = source[origin + offsets[listed + cell]]
        elif kind == TABLE:
            place = places[leaf]
            place[:] = origin
            for key in range(listed + size, listed + size + 2 * keys, 2):
                column, stride = codes[offsets[key], first : first + n], offsets[key + 1]
                for lane in range(n):
                    place[lane] += max(column[lane], 0) * stride
            low, high = _extremes(place, n)
            for cell in range(size):
                loaded, offset = work[at + cell], offsets[listed + cell]
                if high - low <= 1:  # one bit decides, so a select does in place of a gather
                    if_low, if_high = source[low + offset], source[high + offset]
                    for lane in range(LANES):
                        loaded[lane] = if_high if place[lane] == high else if_low
                else:
                    for lane in range(LANES):
                        loaded[lane] = source[np.uint64(place[lane] + offset)]
            for lane in range(n if summed_states else 0):
                if codes[offsets[listed + size + 2 * keys - 2], first + lane] < 0:
                    for cell in range(size):
                        row_sum = 0.0
                        for state in range(summed_states):
                            row_sum += inputs.cells[place[lane] + offsets[listed + cell] + state]
                        work[at + cell, lane] = _log(row_sum) if in_logs else row_sum
                    place[lane] = -1 - place[lane]


@helper
def _extremes(place: Ints, n: int) -> tuple[int, int]:
    low = high = place[0]
    for lane in range(n):
        low, high = min(low, place[lane]), max(high, place[lane])
    return low, high


@helper
def _forward(program: LaneProgram, in_logs: bool, work: Floats) -> None:
    steps, offsets = program.steps, program.offsets
    for step in range(len(steps)):
        a, at, size, b, listed, terms = steps[step]
        for j in range(size):
            out = np.uint64(at + j)
            for k in range(listed + 2 * size, listed + 2 * size + terms):
                x = np.uint64(a + offsets[listed + j] + offsets[k])
                y = np.uint64(b + offsets[listed + size + j] + offsets[k + terms])
                if k == listed + 2 * size and in_logs:
                    for lane in range(LANES):
                        work[out, lane] = work[x, lane] + work[y, lane]
                elif in_logs:
                    for lane in range(LANES):
                        work[out, lane] = _log_add(work[out, lane], work[x, lane] + work[y, lane])
                elif k == listed + 2 * size:
                    for lane in range(LANES):
                        work[out, lane] = work[x, lane] * work[y, lane]
                else:
                    for lane in range(LANES):
                        work[out, lane] += work[x, lane] * work[y, lane]


@helper
def _backward(program: LaneProgram, in_logs: bool, work: Floats, adjoint: Floats) -> None:
    """Each tensor feeds one step. So a cell's first term sets its adjoint, and nothing needs clearing."""
    steps, offsets = program.steps, program.offsets
    is_begun = np.zeros(len(work), np.bool_)
    for step in range(len(steps) - 1, -1, -1):
        a, at, size, b, listed, terms = steps[step]
        for j in range(size):
            out = np.uint64(at + j)
            for k in range(listed + 2 * size, listed + 2 * size + terms):
                x = np.uint64(a + offsets[listed + j] + offsets[k])
                y = np.uint64(b + offsets[listed + size + j] + offsets[k + terms])
                for _ in range(2):
                    if in_logs:
                        for lane in range(LANES):
                            term = adjoint[out, lane] + work[y, lane]
                            adjoint[x, lane] = _log_add(adjoint[x, lane], term) if is_begun[x] else term
                    elif is_begun[x]:
                        for lane in range(LANES):
                            adjoint[x, lane] += adjoint[out, lane] * work[y, lane]
                    else:
                        for lane in range(LANES):
                            adjoint[x, lane] = adjoint[out, lane] * work[y, lane]
                    is_begun[x], x, y = True, y, x


@helper
def _unload(
    program: LaneProgram, inputs: Inputs, outputs: Outputs, first: int, n: int, in_logs: bool, work: Floats,
    adjoint: Floats, places: Ints,
) -> None:  # fmt: skip
    leaves, offsets, counts = program.leaves, program.offsets, outputs.counts
    if len(outputs.adjoints):
        at, size = leaves[program.asked, AT], leaves[program.asked, SIZE]
        for lane in range(n):
            top = -1e300
            for cell in range(at, at + size if in_logs else at):
                top = max(top, adjoint[cell, lane])
            for cell in range(size):
                derivative = adjoint[at + cell, lane]
                outputs.adjoints[cell, first + lane] = math.exp(derivative - top) if in_logs else derivative

    for leaf in range(len(leaves)):
        kind, at, size, origin, listed, keys, summed_states, is_wanted = leaves[leaf]
        if not is_wanted or not len(counts if kind == TABLE else outputs.responsibilities.ravel()):
            continue
        place = places[leaf]
        low, high = _extremes(place, n)
        for cell in range(size):
            belief, loaded = adjoint[at + cell], work[at + cell]
            if in_logs:
                for lane in range(LANES):
                    belief[lane] = math.exp(belief[lane] + loaded[lane])
            else:
                for lane in range(LANES):
                    belief[lane] *= loaded[lane]
            if kind == SOFT:
                for lane in range(n):
                    outputs.responsibilities[origin + cell, first + lane] = belief[lane]
            elif keys == 0 or (high - low <= 1 and low >= 0):
                at_high = at_low = 0.0
                for lane in range(LANES):
                    at_high += belief[lane] if place[lane] == high else 0.0
                    at_low += 0.0 if place[lane] == high else belief[lane]
                counts[(high if keys else origin) + offsets[listed + cell]] += at_high
                counts[(low if keys else origin) + offsets[listed + cell]] += at_low
        if kind == SOFT or keys == 0 or (high - low <= 1 and low >= 0):
            continue
        for lane in range(n):
            for cell in range(size):
                if place[lane] >= 0:
                    counts[np.uint64(place[lane] + offsets[listed + cell])] += adjoint[at + cell, lane]
                elif adjoint[at + cell, lane] > 0:
                    row = -1 - place[lane] + offsets[listed + cell]
                    share = adjoint[at + cell, lane] / (
                        math.exp(work[at + cell, lane]) if in_logs else work[at + cell, lane]
                    )
                    for state in range(row, row + summed_states):
                        counts[state] += share * inputs.cells[state]
