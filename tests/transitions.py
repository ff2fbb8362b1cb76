"""Models with two phases that a chain seldom crosses between, solved by summing over occupation counts."""

from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, logsumexp
from scipy.stats import binom


class Transition(NamedTuple):
    """`chance` is the probability of the `event`."""

    model: str
    event: str
    log_z: float
    chance: float


def potts(count: int, states: int, coupling: float, field: float = 0) -> Transition:
    """Mean-field Potts, with a field on the middle state.

    Z = count! * the coefficient of t^count in the product over states of sum_n t^n exp(coupling * C(n, 2)) / n!.
    """
    n = np.arange(count + 1, dtype=np.longdouble)
    plain = np.exp(coupling * n * (n - 1) / 2 - gammaln(np.arange(count + 1) + 1))
    total, pairs = np.where(n == 0, n + 1, n * 0), n * 0
    for term in [plain * np.exp(field * n)] + [plain] * (states - 1):
        pairs = (np.convolve(pairs, term) + np.convolve(total, term * n * (n - 1)))[: count + 1]
        total = np.convolve(total, term)[: count + 1]
    model = f"""var s[{count}] : 1..{states}
        energy -{coupling} * (s[i] == s[j]) for i in 1..{count}, j in 1..{count} where i < j
        energy -({field}) * (s[i] == {(states + 1) // 2}) for i in 1..{count}"""
    log_z, chance = np.log(total[-1]) + gammaln(count + 1), pairs[-1] / total[-1] / count / (count - 1)
    return Transition(model, "s[1] == s[2]", float(log_z), float(chance))


def _by_count(model: str, log_weights: np.ndarray) -> Transition:
    """For bits x, from the log weight of a state with each number of ones."""
    count = len(log_weights) - 1
    logs = log_weights + binom.logpmf(np.arange(count + 1), count, 0.5) + count * np.log(2)
    chance = np.exp(logs - logsumexp(logs)) @ np.arange(count + 1) / count
    return Transition(f"var x[{count}] : bit\n{model}", "x[1] == 1", float(logsumexp(logs)), float(chance))


def three_spin(count: int, odds: float) -> Transition:
    """The ferromagnet on all triples, whose ordered state has about these log `odds`."""
    coupling, m = (count * np.log(2) + odds) * 6 / count / (count - 1) / (count - 2), 2 * np.arange(count + 1) - count
    spins, each = " * ".join(f"(2 * x[{at}] - 1)" for at in "ijk"), ", ".join(f"{at} in 1..{count}" for at in "ijk")
    model = f"energy -{coupling} * {spins} for {each} where i < j and j < k"
    return _by_count(model, coupling * (m**3 - (3 * count - 2) * m) / 6)


def needle(count: int, odds: float) -> Transition:
    """A golf course: flat, but for one state with these log `odds`."""
    depth = count * np.log(2) + odds
    return _by_count(f"energy -{depth} * (sum(x) == {count})", depth * (np.arange(count + 1) == count))


def lattice_gas(count: int, coupling: float, odds: float) -> Transition:
    """An empty mode and a full one, which has about these log `odds`."""
    cost, n = coupling * (count - 1) / 2 - odds / count, np.arange(count + 1)
    model = f"energy {cost} * sum(x); energy -{coupling} * x[i] * x[j] for i in 1..{count}, j in 1..{count} where i < j"
    return _by_count(model, coupling * n * (n - 1) / 2 - cost * n)


def machine(count: int, weight: float, odds: float) -> Transition:
    """A restricted Boltzmann machine, whose 4 hidden units turn on together, with about these log `odds`."""
    cost = (count * (np.logaddexp(0, 4 * weight) - np.log(2)) - odds) / 4
    model = f"latent h[4] : bit; energy {cost} * sum(h); energy -{weight} * h[i] * x[j] for i in 1..4, j in 1..{count}"
    return _by_count(model, 4 * np.logaddexp(0, weight * np.arange(count + 1) - cost))
