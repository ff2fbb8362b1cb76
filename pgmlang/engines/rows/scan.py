"""The forward, backward and Viterbi recursions along a chunk of steps.

A step has S states, of which the next step sees only I: state s is passed on as s % I. With
`before[t] = passed[t - 1] @ transition` (or `opening`, at the start of a series) and `emitted[t]` the weight
of the step's own cells, P(state at t | all) is proportional to before[t] * emitted[t] * after[t].
"""

import math
from typing import NamedTuple

import numpy as np

from pgmlang.execution.jit import helper, vector_kernel
from pgmlang.ir.arrays import Bools, Floats, Ints

_BLOCK = 256
_SMALL = 1e-25  # rescale below this
_TRUSTED = 1e-140  # a weight above this cannot have lost anything that matters to underflow
_unsigned = np.uint64  # which spares each access the test for a negative index


class MarkovChain(NamedTuple):
    """The initial and transition weights of a series' hidden state.

    All weights are logs if `in_logs`. `zeros_are_true` says that no product can underflow to zero.
    """

    transition: Floats  # (I, S)
    transposed: Floats  # (S, I)
    opening: Floats  # (S,)
    in_logs: bool
    zeros_are_true: bool


class Chunk(NamedTuple):
    """A run of consecutive steps. Step t's own cells have the weights `emitted[which[t]]`."""

    emitted: Floats
    which: Ints
    is_first: Bools
    weights: Floats


@helper
def _times(vector: Floats, matrix: Floats, out: Floats, at: np.uint64) -> None:
    """out[at] = vector @ matrix, with eight and then two sums in registers at a time."""
    depth, width, one, done = _unsigned(matrix.shape[0]), _unsigned(matrix.shape[1]), _unsigned(1), _unsigned(0)
    while done + _unsigned(8) <= width:
        s0, s1, s2, s3 = done, done + one, done + _unsigned(2), done + _unsigned(3)
        s4, s5, s6, s7 = s3 + one, s3 + _unsigned(2), s3 + _unsigned(3), s3 + _unsigned(4)
        a = b = c = d = e = f = g = h = 0.0
        for i in range(depth):
            x = vector[i]
            if x != 0:
                a, b, c, d = a + x * matrix[i, s0], b + x * matrix[i, s1], c + x * matrix[i, s2], d + x * matrix[i, s3]
                e, f, g, h = e + x * matrix[i, s4], f + x * matrix[i, s5], g + x * matrix[i, s6], h + x * matrix[i, s7]
        out[at, s0], out[at, s1], out[at, s2], out[at, s3] = a, b, c, d
        out[at, s4], out[at, s5], out[at, s6], out[at, s7] = e, f, g, h
        done = s7 + one
    while done < width:
        s0, s1 = done, min(done + one, width - one)
        a = b = 0.0
        for i in range(depth):
            x = vector[i]
            if x != 0:
                a, b = a + x * matrix[i, s0], b + x * matrix[i, s1]
        out[at, s0], out[at, s1], done = a, b, s1 + one


@helper
def _log_times(matrix: Floats, vector: Floats, out: Floats, at: np.uint64) -> None:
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
def forward(chain: MarkovChain, chunk: Chunk, passed: Floats, keeps: bool) -> tuple[Floats, Floats, float, int]:
    """Gives what is passed to each step and its `before`, if it `keeps` them; the weighted log likelihood; and the
    first step that fails, or -1.

    `passed` comes in and goes out normalised. In logs a step fails if it is impossible, and otherwise if
    underflow may have touched it.
    """
    (transition, transposed, opening, in_logs, zeros_are_true), (emitted, which, is_first, weights) = chain, chunk
    n, states, width = len(which), _unsigned(len(opening)), _unsigned(len(passed))
    history, before = np.empty((n if keeps else 1, len(passed))), np.empty((n if keeps else 1, len(opening)))
    joint, loglik, failed = np.empty(len(opening)), 0.0, -1
    for t in range(n):
        at, pattern = _unsigned(t if keeps else 0), _unsigned(which[t])
        for i in range(width if keeps else _unsigned(0)):
            history[at, i] = passed[i]
        if is_first[t]:
            for s in range(states):
                before[at, s] = opening[s]
        elif in_logs:
            _log_times(transposed, passed, before, at)
        else:
            _times(passed, transition, before, at)
        if in_logs:
            for s in range(states):
                joint[s] = before[at, s] + emitted[pattern, s]
            step = _log_normalise(joint)
            loglik += weights[t] * step if step > -np.inf else 0.0
            failed = t if step == -np.inf and failed < 0 else failed
            for s in range(states):
                passed[s % width] = joint[s] if s < width else np.logaddexp(passed[s % width], joint[s])
            continue
        total = 0.0
        for s in range(states):
            weight = before[at, s]
            if weight < _TRUSTED and (weight > 0 or not zeros_are_true) and not is_first[t]:
                return history, before, loglik, t
            weight *= emitted[pattern, s]
            total += weight
            if s < width:
                passed[s] = weight
            else:
                passed[s % width] += weight
        if not _SMALL < total < 1 / _SMALL or t == n - 1 or is_first[t + 1]:
            if not total > _TRUSTED:
                return history, before, loglik, t
            loglik += weights[t] * math.log(total)
            for i in range(width):
                passed[i] /= total
    return history, before, loglik, failed


@vector_kernel
def backward(chain: MarkovChain, chunk: Chunk, after: Floats, keeps: bool) -> Floats:
    """Gives `after` for each step, (n, I), if it `keeps` them. The argument is the last step's, and becomes that of
    the step before the first."""
    transition, transposed, opening, in_logs, _ = chain
    emitted, which, is_first = chunk.emitted, chunk.which, chunk.is_first
    n, states, width = len(which), _unsigned(len(opening)), _unsigned(len(after))
    future, onward = np.empty((n + 1 if keeps else 1, len(after))), np.empty(len(opening))
    for i in range(width):
        future[-1, i] = after[i]
    for t in range(n - 1, -1, -1):
        at, following, pattern = _unsigned(t if keeps else 0), _unsigned(t + 1 if keeps else 0), _unsigned(which[t])
        if is_first[t]:
            for i in range(width):
                future[at, i] = 0.0 if in_logs else 1.0
        elif in_logs:
            for s in range(states):
                onward[s] = emitted[pattern, s] + future[following, s % width]
            _log_normalise(onward)
            _log_times(transition, onward, future, at)
        else:
            total = 0.0
            for s in range(states):
                onward[s] = weight = emitted[pattern, s] * future[following, s if s < width else s % width]
                total += weight
            if total > 0 and not _SMALL < total < 1 / _SMALL:
                for s in range(states):
                    onward[s] /= total
            _times(onward, transposed, future, at)
    for i in range(width):
        after[i] = future[0, i]
    return future[1:]


@vector_kernel
def combine(
    chain: MarkovChain, chunk: Chunk, history: Floats, before: Floats, future: Floats, pairs: Floats, messages: Floats
) -> bool:
    """Adds each step's before * after to `messages`, which is like `emitted`, and the expected transitions to `pairs`
    (I, S); and says if all is safe. Outside logs, `pairs` still lacks its factor of `transition`."""
    transition, in_logs, (emitted, which, is_first, weights) = chain.transition, chain.in_logs, chunk
    states, width = _unsigned(before.shape[1]), _unsigned(history.shape[1])
    # Steps are gathered side by side, so that the sum over them is a long loop.
    passed, onward, joint = (
        np.zeros((len(pairs), _BLOCK)),
        np.zeros((before.shape[1], _BLOCK)),
        np.empty(before.shape[1]),
    )
    for t in range(_unsigned(len(which))):
        pattern, lane = _unsigned(which[t]), t % _unsigned(_BLOCK)
        if in_logs:
            for s in range(states):
                messages[pattern, s] = before[t, s] + future[t, s % width]
                joint[s] = messages[pattern, s] + emitted[pattern, s]
            total = _log_normalise(joint)
            for i in range(width if total > -np.inf and not is_first[t] else _unsigned(0)):
                for s in range(states):
                    ahead = emitted[pattern, s] + future[t, s % width]
                    pairs[i, s] += weights[t] * math.exp(history[t, i] + transition[i, s] + ahead - total)
            continue
        total = 0.0
        for s in range(states):
            after = future[t, s if s < width else s % width]
            onward[s, lane], joint[s] = emitted[pattern, s] * after, before[t, s] * after
            total += joint[s] * emitted[pattern, s]
        if not total > _TRUSTED**2:
            return False
        share = weights[t] / total
        for s in range(states):
            messages[pattern, s] += joint[s] * share
        for i in range(width):
            passed[i, lane] = 0.0 if is_first[t] else history[t, i] * share
        if lane == _BLOCK - 1 or t == len(which) - 1:
            for i in range(width):
                for s in range(states):
                    total = 0.0
                    for step in range(lane + _unsigned(1)):
                        total += passed[i, step] * onward[s, step]
                    pairs[i, s] += total
    return True


@vector_kernel
def best_steps(chain: MarkovChain, emitted: Floats, is_first: Bools, passed: Floats, choices: Ints) -> None:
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
