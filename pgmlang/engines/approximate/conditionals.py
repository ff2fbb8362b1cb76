"""Each variable's probability given all the others, in complete rows."""

import math

import numpy as np

from pgmlang.engines.approximate.field import LogFactorGraph
from pgmlang.engines.approximate.loops import log_sum
from pgmlang.execution.jit import kernel
from pgmlang.ir.arrays import Floats, States


@kernel
def conditionals(field: LogFactorGraph, states: States, weights: Floats) -> tuple[float, Floats]:
    """The weighted sum of log P(variable | the others) over rows and variables, and its gradient by the logs."""
    cards, starts, members, offsets, logs, use_starts, uses, owners = field
    total, gradient, odds = 0.0, np.zeros(len(logs)), np.empty(cards.max())
    places, strides = np.empty(len(starts) - 1, np.int64), np.empty(len(members), np.int64)
    for row in range(states.shape[1]):
        for factor in range(len(places)):
            places[factor], stride = offsets[factor], 1
            for member in range(starts[factor + 1] - 1, starts[factor] - 1, -1):
                places[factor] += stride * states[members[member], row]
                strides[member], stride = stride, stride * cards[members[member]]
        for variable in range(len(cards)):
            current, card = states[variable, row], cards[variable]
            odds[:card] = 0
            for member in uses[use_starts[variable] : use_starts[variable + 1]]:
                for state in range(card):
                    odds[state] += logs[places[owners[member]] + (state - current) * strides[member]]
            normaliser = log_sum(odds, 0, card, 1.0)
            total += weights[row] * (odds[current] - normaliser)
            for state in range(card):
                miss = weights[row] * ((state == current) - math.exp(odds[state] - normaliser))
                for member in uses[use_starts[variable] : use_starts[variable + 1]]:
                    gradient[places[owners[member]] + (state - current) * strides[member]] += miss
    return total, gradient
