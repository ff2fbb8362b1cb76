"""Every query, on random mixed models with zeros and extreme energies, against the enumerated joint."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import marginal, names, random_evidence, random_finding, random_model, weighed

import pgmlang

pytestmark = pytest.mark.usefixtures("either_way")
seeds = st.integers(0, 2**32)


class Case:
    """A model with evidence, part of it standing and part given in each query."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.model = random_model(self.random)
        self.findings = random_evidence(self.random, self.model)
        self.logs = weighed(self.model, self.findings)
        self.log_total = marginal(self.logs, [])
        self.session = pgmlang.Session(on_note=lambda _: None)
        self.session.run(self.model.text)
        standing = self.random.integers(len(self.findings) + 1)
        for finding in self.findings[:standing]:
            self.session.run(f"observe({finding.text})")
        self.given = [finding.text for finding in self.findings[standing:]]

    def possible(self):
        assume(self.log_total > -np.inf)
        return self

    def ask(self, head, bare=()):
        conditions = ", ".join(self.given + [f"v{v}" for v in bare])
        return self.session.run(f"{head}{' | ' if conditions else ''}{conditions})")

    def some(self, *counts):
        """Disjoint groups of variables of at most these sizes, the first not empty."""
        sizes = [self.random.integers(at == 0, most + 1) for at, most in enumerate(counts)]
        groups = np.split(self.random.permutation(len(self.model.shape)), np.cumsum(sizes))
        return [group.tolist() for group in groups[:-1]]

    def posterior(self, variables):
        return marginal(self.logs, variables) - self.log_total

    def entropy(self, variables):
        logs = self.posterior(sorted(set(variables)))
        return -np.sum(np.exp(logs) * np.where(logs > -np.inf, logs, 0))

    def as_array(self, nested, variables):
        if nested is None or not variables:
            return np.full([self.model.shape[v] for v in variables], np.nan if nested is None else nested)
        assert list(nested) == [str(state) for state in self.model.domains[variables[0]]]
        return np.array([self.as_array(inner, variables[1:]) for inner in nested.values()])


@given(seeds)
def test_log_partition(seed):
    case = Case(seed).possible()
    assert_allclose(case.session.run(f"logZ({', '.join(case.given)})").value, case.log_total, atol=1e-9)


@given(seeds)
def test_tables_events_and_unassigned_conditions(seed):
    case = Case(seed).possible()
    targets, bare = case.some(3, 2)
    chosen = case.random.integers(len(case.model.shape), size=case.random.integers(3))
    events = [random_finding(case.random, case.model, int(v), ["=", "!=", "or"]) for v in chosen]
    targets = targets[case.random.integers(len(targets) + 1) :] if events else targets
    total = marginal(case.logs, bare)
    with np.errstate(invalid="ignore"):
        joint = marginal(sum((event.logs for event in events), case.logs), bare + targets)
        expected = joint - total.reshape(total.shape + (1,) * len(targets))
    asked = ", ".join([f"v{v}" for v in targets] + [event.text for event in events])
    assert_allclose(case.as_array(case.ask(f"logP({asked}", bare).value, bare + targets), expected, atol=1e-9)
    chances = case.as_array(case.ask(f"P({asked}", bare).value, bare + targets)
    assert_allclose(chances, np.exp(expected), rtol=1e-8, atol=1e-300)


@given(seeds)
def test_marginals(seed):
    case = Case(seed).possible()
    (some,) = case.some(3)
    free = [v for v in range(len(case.model.shape)) if v not in [f.fixes for f in case.findings]]
    for asked, variables in (("all", free), (names(some), some)):
        found = case.ask(f"marginals({asked}").value
        assert list(found) == [f"v{v}" for v in variables]
        for v in variables:
            assert_allclose(case.as_array(found[f"v{v}"], [v]), np.exp(case.posterior([v])), rtol=1e-8, atol=1e-300)


@given(seeds)
def test_full_and_marginal_argmax(seed):
    case = Case(seed).possible()
    (some,) = case.some(4)
    free = [v for v in range(len(case.model.shape)) if v not in [f.fixes for f in case.findings]]
    for asked, variables in (("all", free), (names(some), some)):
        found, expected = case.ask(f"argmax({asked}").value, case.posterior(variables)
        cell = tuple(case.model.domains[v].index(found["assignment"][f"v{v}"]) for v in variables)
        assert_allclose([found["logP"], expected[cell]], expected.max(), atol=1e-9)


@given(seeds)
def test_expectation(seed):
    case = Case(seed).possible()
    chosen = case.random.integers(len(case.model.shape), size=4)
    a, b, c, d = (random_finding(case.random, case.model, int(v), ["!=", "or"]) for v in chosen)
    text = f"2 + 3 * ({a.text}) * (({b.text}) - 2 * ({c.text})) / 4 - exp(({d.text}) + ({a.text}))"
    a, b, c, d = (np.exp(finding.logs) for finding in (a, b, c, d))
    expected = np.sum(np.exp(case.logs - case.log_total) * (2 + 3 * a * (b - 2 * c) / 4 - np.exp(d + a)))
    assert_allclose(case.ask(f"expect({text}").value, expected, atol=1e-9)


@given(seeds)
def test_entropy_and_information(seed):
    case = Case(seed).possible()
    a, b, c = case.some(2, 2, 2)
    b, entropy = b or a, case.entropy
    assert_allclose(case.ask(f"entropy({names(a)}", c).value, entropy(a + c) - entropy(c), atol=1e-9)
    expected = entropy(a + c) + entropy(b + c) - entropy(a + b + c) - entropy(c)
    assert_allclose(case.ask(f"information([{names(a)}], [{names(b)}]", c).value, expected, atol=1e-9)


@given(seeds)
def test_sample_frequencies(seed):
    case, rows = Case(seed).possible(), 600
    codes = np.array([column.codes for column in case.ask(f"sample({rows}").data.columns])
    chances = np.exp(case.logs - case.log_total)
    assert (case.logs[tuple(codes)] > -np.inf).all()
    counts = np.zeros(case.model.shape)
    np.add.at(counts, tuple(codes), 1)
    for pair in combinations(range(len(codes)), min(2, len(codes))):
        others = tuple(set(range(len(codes))) - set(pair))
        expected = rows * chances.sum(axis=others)
        assert (np.abs(counts.sum(axis=others) - expected) <= 5 * np.sqrt(expected) + 4).all()


@given(seeds)
def test_impossible_evidence_names_a_minimal_conflict(seed):
    case = next(c for c in map(Case, range(seed, seed + 500)) if c.log_total == -np.inf)
    for head in ("P(v0", "marginals(v0", "argmax(v0", "sample(1", "expect(1", "entropy(v0"):
        with pytest.raises(pgmlang.Error, match="impossible") as caught:
            case.ask(head)
    places = [span.text for _, span in caught.value.notes]
    named = [f for f in case.findings if f.text.removeprefix("do(").removesuffix(")") in places]
    assert marginal(weighed(case.model, named), []) == -np.inf
    imposed = [f for f in case.findings if f.cuts is not None]
    for left_out in [f for f in named if f.cuts is None]:
        rest = imposed + [f for f in named if f is not left_out and f.cuts is None]
        assert marginal(weighed(case.model, rest), []) > -np.inf
