"""Small random models with inputs and numeric parents, as programs and by enumeration."""

from itertools import product
from math import lgamma
from typing import NamedTuple

import numpy as np
from hypothesis import strategies as st

INPUTS, BITS, NUMBERS = ("x", "g"), ("a", "b"), ("y", "k")
DOMAINS = {"x": "real", "g": "bit", "a": "bit", "b": "bit", "y": "real", "k": "count"}
PARENTS = {"a": "xg", "b": "xga", "y": "xgab", "k": "xaby"}
LAGS = {"a": "xgab", "b": "gb", "y": "xay", "k": "b"}
FORMS = {"y": "= normal({}, sd = 0.8)", "k": "= poisson(exp({}))"}


class Term(NamedTuple):
    """A score, linear in (name, lag) parents: of a child's table or, with `is_energy`, times the child."""

    child: str
    intercept: float
    slopes: dict
    is_energy: bool = False

    @property
    def has_lags(self):
        return any(lag for _, lag in self.slopes)

    def text(self, spell, is_first=False):
        slopes = {spell(name, lag): slope for (name, lag), slope in self.slopes.items() if not (lag and is_first)}
        score = " + ".join([str(self.intercept), *(f"{slope} * {name}" for name, slope in slopes.items())])
        child, given = spell(self.child, 0), f" | {', '.join(slopes)}" * bool(slopes)
        if self.is_energy:
            return f"energy ({score}) * {child}"
        if self.child in BITS:
            return f"P({child} = 1{given}) = sigmoid({score})"
        return f"P({child}{given}) {FORMS[self.child].format(score)}"

    def log_weight(self, steps, t):
        value = steps[t][self.child]
        if value is None:
            return 0.0
        score = self.intercept + sum(s * steps[t - lag][name] for (name, lag), s in self.slopes.items() if lag <= t)
        if self.is_energy:
            return -score * value
        if self.child == "y":
            return -0.5 * ((value - score) / 0.8) ** 2 - np.log(0.8 * np.sqrt(2 * np.pi))
        if self.child == "k":
            return value * score - np.exp(score) - lgamma(value + 1)
        return -np.logaddexp(0, -score if value else score)


class Regression(NamedTuple):
    terms: list
    in_time: bool

    def spell(self, name, lag=0, step="t"):
        return f"{name}[{step}{'-1' * lag}]" if self.in_time else name

    def program(self):
        lines = ["time t"] * self.in_time
        lines += [f"{'input' if v in INPUTS else 'var'} {self.spell(v)} : {domain}" for v, domain in DOMAINS.items()]
        lines += [term.text(self.spell) for term in self.terms]
        firsts = [term for term in self.terms if term.has_lags and not term.is_energy]
        return "\n".join(lines + [term.text(lambda name, _: f"{name}[1]", True) for term in firsts])

    @property
    def needs_y(self):
        return any(name == "y" for term in self.terms for name, _ in term.slopes)

    @property
    def lags_both(self):
        """Whether the state that a step passes on has both bits."""
        return {name for term in self.terms for name, lag in term.slopes if lag} >= set(BITS)

    def completions(self, steps):
        """Each way to fill the bits that are None, with its log weight. A number that is None is left out."""
        holes = [(t, name) for t, step in enumerate(steps) for name in BITS if step[name] is None]
        for states in product((0, 1), repeat=len(holes)):
            full = [dict(step) for step in steps]
            for (t, name), state in zip(holes, states, strict=True):
                full[t][name] = state
            yield full, sum(term.log_weight(full, t) for term in self.terms for t in range(len(full)))

    def log_total(self, steps):
        return np.logaddexp.reduce([weight for _, weight in self.completions(steps)])

    def loglik(self, steps):
        return self.log_total(steps) - self.log_total([step | dict.fromkeys(BITS + NUMBERS) for step in steps])

    def probability(self, steps, t, name):
        """That the bit is 1, given all the other cells."""
        zero, one = (self.log_total([*steps[:t], steps[t] | {name: state}, *steps[t + 1 :]]) for state in (0, 1))
        return 1 / (1 + np.exp(zero - one))

    def series(self, random, length, share_of_holes=0.35):
        def step():
            cells = {v: int(random.integers(2)) for v in "gabk"} | {v: round(random.normal(), 2) for v in "xy"}
            may_lack = "abk" + "y" * (not self.needs_y)
            return cells | {v: None for v in may_lack if random.random() < share_of_holes}

        return [step() for _ in range(length)]


@st.composite
def regressions(draw):
    in_time, random = draw(st.booleans()), np.random.default_rng(draw(st.integers(0, 2**32)))

    def term(child, is_energy=False):
        parents = [(name, 0) for name in PARENTS[child]] + [(name, 1) for name in LAGS[child] * in_time]
        numbers = (random.uniform(0.3, 0.9, 10) * random.choice([-1, 1], 10)).round(3).tolist()
        slopes = {parent: numbers.pop() for parent in parents if draw(st.booleans())}
        return Term(child, numbers.pop(), slopes, is_energy)

    energies = [term(child, True) for child in BITS if draw(st.integers(0, 2)) == 2]
    return Regression([*map(term, PARENTS), *energies], in_time)
