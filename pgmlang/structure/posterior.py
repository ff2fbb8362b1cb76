"""The exact posterior over DAGs under a uniform prior, by inclusion and exclusion over their sinks.

With A_v(U) the total weight of v's parent sets within U, the total weight of the DAGs on S is
H(S) = sum over non-empty T in S of (-1)^(|T| + 1) H(S - T) * product over v in T of A_v(S - T).
Its backward pass gives the derivative of log H by each log A_v(U), and so every edge's probability.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from pgmlang.execution.jit import helper, kernel
from pgmlang.ir.arrays import Floats, Ints
from pgmlang.structure.families import extensions, mask_of, parents_of
from pgmlang.structure.moves import SearchSpace
from pgmlang.structure.scoring import Scorer

EASY_NODES, MOST_NODES = 14, 18
_PREPARED_AT_ONCE = 512


def exact(scorer: Scorer, space: SearchSpace, progress: Callable[[str], None]) -> tuple[float, Floats]:
    """The log of the total weight, and [child, parent] probabilities."""
    size, everyone = scorer.size, np.arange(1 << scorer.size)
    sums = np.full((size, 1 << size), -np.inf)
    for child in range(size):
        # Each set is one more than a set without the last candidate.
        others = mask_of(np.flatnonzero(space.allowed[child]).tolist()[:-1])
        masks = [m for m in everyone[everyone & ~others == 0].tolist() if m.bit_count() < max(space.most_parents, 1)]
        for first in range(0, len(masks), _PREPARED_AT_ONCE):
            some = [m for m in masks[first : first + _PREPARED_AT_ONCE] if scorer.is_small(child, parents_of(m))]
            scorer.prepare([(child, parents_of(mask)) for mask in some])
            for mask in some:
                scores = extensions(scorer, space, child, mask)
                sums[child, list(scores)] = list(scores.values())
            progress(f"scoring parent sets: node {child + 1} of {size}")
    peaks = sums.max(axis=1)
    sums -= peaks[:, None]
    for node in range(size):
        halves = sums.reshape(size, -1, 2, 1 << node)
        np.logaddexp(halves[:, :, 0], halves[:, :, 1], out=halves[:, :, 1])
    log_total, derivatives = _passes.compiled(sums)
    probs = [(derivatives * -np.expm1(sums[:, everyone & ~(1 << node)] - sums)).sum(axis=1) for node in range(size)]
    return log_total + float(peaks.sum()), np.clip(np.array(probs).T, 0, 1)


@helper
def _terms(sums: Floats, below: int, subsets: Ints, logs: Floats, signs: Floats) -> int:
    """For every T outside the set: T, the log of the product of its nodes' A, and its sign. The first is empty."""
    subsets[0], logs[0], signs[0], count = 0, 0.0, -1.0, 1
    for node in range(len(sums)):
        if not below >> node & 1:
            for at in range(count):
                subsets[count + at], logs[count + at] = subsets[at] | 1 << node, logs[at] + sums[node, below]
                signs[count + at] = -signs[at]
            count *= 2
    return count


@kernel
def _passes(sums: Floats) -> tuple[float, Floats]:
    """No term is larger than its H, so each H is summed relative to its largest so far."""
    count = sums.shape[1]
    subsets, logs, signs = np.empty(count, np.int64), np.empty(count), np.empty(count)
    totals, scaled = np.full(count, -np.inf), np.zeros(count)
    totals[0], scaled[0] = 0.0, 1.0
    for below in range(count):
        totals[below] += math.log(scaled[below])
        for at in range(1, _terms(sums, below, subsets, logs, signs)):
            above, term = below | subsets[at], totals[below] + logs[at]
            if term > totals[above]:
                scaled[above], totals[above] = scaled[above] * math.exp(totals[above] - term), term
            scaled[above] += signs[at] * math.exp(term - totals[above])
    flows, derivatives = np.zeros(count), np.zeros(sums.shape)
    flows[-1] = 1
    for below in range(count - 2, -1, -1):
        for at in range(1, _terms(sums, below, subsets, logs, signs)):
            above = below | subsets[at]
            flow = signs[at] * flows[above] * math.exp(totals[below] + logs[at] - totals[above])
            flows[below] += flow
            for node in range(len(sums) if flow != 0 else 0):
                derivatives[node, below] += flow * (subsets[at] >> node & 1)
    return totals[-1], derivatives
