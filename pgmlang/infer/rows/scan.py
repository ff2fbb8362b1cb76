"""The forward, backward and Viterbi recursions along a chunk of steps.

A step has S states, of which the next step sees only I: state s is passed on as s % I. With
`before[t] = passed[t - 1] @ transition` (or `opening`, at the start of a series) and `emitted[t]` the weight
of the step's own cells, P(state at t | all) is proportional to before[t] * emitted[t] * after[t].
"""

import math
from typing import NamedTuple

import numpy as np

from pgmlang.infer.jit import helper, vector_kernel
from pgmlang.ir.arrays import Bools, Floats, Ints

_SMALL = 1e-25  # rescale below this
_TRUSTED = 1e-140  # a weight above this cannot have lost anything that matters to underflow


class Chain(NamedTuple):
    """All weights are logs if `in_logs`. `zeros_are_true` says that no product can underflow to zero."""

    transition: Floats  # (I, S)
    transposed: Floats  # (S, I)
    opening: Floats  # (S,)
    in_logs: bool
    zeros_are_true: bool


@helper
def _times(matrix: Floats, vector: Floats, out: Floats, at: int) -> None:
    """out[at] = matrix @ vector, four rows at a time."""
    rows, width = np.uint64(matrix.shape[0]), np.uint64(matrix.shape[1])
    one, two, three, four, row = np.uint64(1), np.uint64(2), np.uint64(3), np.uint64(4), np.uint64(0)
    while row + four <= rows:
        a = b = c = d = 0.0
        for i in range(width):
            x = vector[i]
            a, b = a + matrix[row, i] * x, b + matrix[row + one, i] * x
            c, d = c + matrix[row + two, i] * x, d + matrix[row + three, i] * x
        out[at, row], out[at, row + one], out[at, row + two], out[at, row + three] = a, b, c, d
        row += four
    for rest in range(row, rows):
        a = 0.0
        for i in range(width):
            a += matrix[rest, i] * vector[i]
        out[at, rest] = a


@helper
def _log_times(matrix: Floats, vector: Floats, out: Floats, at: int) -> None:
    for row in range(len(matrix)):
        top, total = -np.inf, 0.0
        for i in range(len(vector)):
            top = max(top, matrix[row, i] + vector[i])
        for i in range(len(vector) if top > -np.inf else 0):
            below = matrix[row, i] + vector[i] - top
            total += math.exp(below) if below > -40 else 0.0
        out[at, row] = top + math.log(total) if total > 0 else -np.inf


@helper
def _log_normalise(vector: Floats) -> float:
    top, total = -np.inf, 0.0
    for value in vector:
        top = max(top, value)
    if top == -np.inf:
        return top
    for value in vector:
        total += math.exp(value - top)
    top += math.log(total)
    for i in range(len(vector)):
        vector[i] -= top
    return top


@vector_kernel
def forward(
    chain: Chain, emitted: Floats, is_first: Bools, weights: Floats, passed: Floats
) -> tuple[Floats, float, int]:
    """Gives each step's `passed` before it, the weighted log likelihood, and the first step that fails or -1.

    `passed` comes in and goes out normalised. In logs a step fails if it is impossible, and otherwise if
    underflow may have touched it.
    """
    transposed, opening, in_logs, zeros_are_true = chain.transposed, chain.opening, chain.in_logs, chain.zeros_are_true
    (n, states), width = emitted.shape, len(passed)
    history, before = np.empty((n, width)), np.empty((1, states))
    loglik, failed = 0.0, -1
    for t in range(n):
        for i in range(width):
            history[t, i] = passed[i]
        if is_first[t]:
            for s in range(states):
                before[0, s] = opening[s]
        elif in_logs:
            _log_times(transposed, passed, before, 0)
        else:
            _times(transposed, passed, before, 0)
        if in_logs:
            for s in range(states):
                before[0, s] += emitted[t, s]
            step = _log_normalise(before[0])
            loglik += weights[t] * step if step > -np.inf else 0.0
            failed = t if step == -np.inf and failed < 0 else failed
            for s in range(states):
                passed[s % width] = before[0, s] if s < width else np.logaddexp(passed[s % width], before[0, s])
            continue
        total, least = 0.0, 1.0
        for i in range(width):
            passed[i] = before[0, i] * emitted[t, i]
            total, least = total + passed[i], min(least, before[0, i])
        for s in range(width, states):
            passed[s % width] += before[0, s] * emitted[t, s]
            total, least = total + before[0, s] * emitted[t, s], min(least, before[0, s])
        for s in range(states if least < _TRUSTED and not is_first[t] else 0):
            if before[0, s] < _TRUSTED and (before[0, s] > 0 or not zeros_are_true):
                return history, loglik, t
        if not _SMALL < total < 1 / _SMALL or t == n - 1 or is_first[t + 1]:
            if not total > _TRUSTED:
                return history, loglik, t
            loglik += weights[t] * math.log(total)
            for i in range(width):
                passed[i] /= total
    return history, loglik, failed


@vector_kernel
def backward(chain: Chain, emitted: Floats, is_first: Bools, after: Floats) -> Floats:
    """Gives `after` for each step, (n, I). The argument is the last step's, and becomes the one before the first."""
    transition, in_logs = chain.transition, chain.in_logs
    (n, states), width = emitted.shape, len(after)
    future, onward = np.empty((n + 1, width)), np.empty(states)
    future[n] = after
    for t in range(n - 1, -1, -1):
        if is_first[t]:
            future[t] = 0.0 if in_logs else 1.0
        elif in_logs:
            for s in range(states):
                onward[s] = emitted[t, s] + future[t + 1, s % width]
            _log_normalise(onward)
            _log_times(transition, onward, future, t)
        else:
            total = 0.0
            for first in range(0, states, width):
                for i in range(width):
                    onward[first + i] = emitted[t, first + i] * future[t + 1, i]
                    total += onward[first + i]
            for s in range(states if total > 0 and not _SMALL < total < 1 / _SMALL else 0):
                onward[s] /= total
            _times(transition, onward, future, t)
    after[:] = future[0]
    return future[1:]


@vector_kernel
def combine(
    chain: Chain, emitted: Floats, is_first: Bools, weights: Floats, history: Floats, future: Floats, pairs: Floats
) -> bool:
    """Overwrites `emitted` with before * after, adds expected transitions to `pairs` (I, S), and says if all is safe.

    Outside logs, `pairs` still lacks its factor of `transition`.
    """
    transition, transposed, opening, in_logs, _ = chain
    (n, states), width = emitted.shape, history.shape[1]
    before, onward, passed = np.empty((1, states)), np.empty((n, states)), np.empty(width)
    for t in range(n):
        for i in range(width):
            passed[i] = history[t, i]
        if is_first[t]:
            for s in range(states):
                before[0, s] = opening[s]
        elif in_logs:
            _log_times(transposed, passed, before, 0)
        else:
            _times(transposed, passed, before, 0)
        if in_logs:
            for s in range(states):
                onward[t, s] = emitted[t, s] + future[t, s % width]
                emitted[t, s] = before[0, s] + future[t, s % width]
                before[0, s] += onward[t, s]
            total = _log_normalise(before[0])
            for i in range(width if total > -np.inf and not is_first[t] else 0):
                for s in range(states):
                    pairs[i, s] += weights[t] * math.exp(passed[i] + transition[i, s] + onward[t, s] - total)
            continue
        total = 0.0
        for first in range(0, states, width):
            for i in range(width):
                onward[t, first + i] = emitted[t, first + i] * future[t, i]
                emitted[t, first + i] = before[0, first + i] * future[t, i]
                total += before[0, first + i] * onward[t, first + i]
        if not total > _TRUSTED**2:
            return False
        share = 0.0 if is_first[t] else weights[t] / total
        for i in range(width):
            history[t, i] = passed[i] * share
    for t in range(0, 0 if in_logs else n - 3, 4):
        for i in range(width):
            a, b, c, d = history[t, i], history[t + 1, i], history[t + 2, i], history[t + 3, i]
            for s in range(states):
                pairs[i, s] += a * onward[t, s] + b * onward[t + 1, s] + c * onward[t + 2, s] + d * onward[t + 3, s]
    for t in range(n - n % 4, 0 if in_logs else n):
        for i in range(width):
            for s in range(states):
                pairs[i, s] += history[t, i] * onward[t, s]
    return True


@vector_kernel
def best_steps(chain: Chain, emitted: Floats, is_first: Bools, passed: Floats, choices: Ints) -> None:
    """Viterbi's forward pass, in logs. For each step and each i, `choices` (n, I + 1, 2) gets the best state that
    passes on i and the i that it came from; and at index I, the best i of all, or -1 if none is possible."""
    (n, states), width = emitted.shape, len(passed)
    best = np.empty(width)
    for t in range(n):
        best[:], choices[t] = -np.inf, 0
        for s in range(states):
            top, origin = chain.opening[s] if is_first[t] else -np.inf, 0
            for i in range(0 if is_first[t] else width):
                if passed[i] + chain.transposed[s, i] > top:
                    top, origin = passed[i] + chain.transposed[s, i], i
            if top + emitted[t, s] > best[s % width]:
                best[s % width] = top + emitted[t, s]
                choices[t, s % width, 0], choices[t, s % width, 1] = s, origin
        leader = best.argmax()
        choices[t, width, 0] = leader if best[leader] > -np.inf else -1
        for i in range(width):
            passed[i] = best[i] - best[leader] if best[leader] > -np.inf else -np.inf


@vector_kernel
def best_path(choices: Ints, is_first: Bools) -> Ints:
    """Each step's state on the best path of its series: -1 throughout one that is impossible."""
    n, path, passed = len(choices), np.empty(len(choices), np.int64), 0
    for t in range(n - 1, -1, -1):
        if t == n - 1 or is_first[t + 1]:
            passed = choices[t, -1, 0]
        path[t] = choices[t, passed, 0] if passed >= 0 else -1
        passed = choices[t, passed, 1] if passed >= 0 else -1
    return path
