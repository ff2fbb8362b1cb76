"""The E-step, the likelihood, predictions and imputation on random models, against enumeration."""

import re
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import log, marginal, random_model, session_with

from pgmlang.fit.em.run import EMRun

pytestmark = pytest.mark.usefixtures("every_row_engine")
seeds = st.integers(0, 2**32)


class Case:
    """Rows drawn from a model, with holes, latent variables and weights; and each row's enumerated log weights."""

    def __init__(self, seed, is_directed=False, rows=None, is_drawn=True):
        random = self.random = np.random.default_rng(seed)
        self.model = model = next(
            m for m in (random_model(random) for _ in range(99)) if not (is_directed and m.potentials)
        )
        logs = model.log_weights()
        assume(logs.max() > -np.inf)
        logs = logs - marginal(logs, [])
        chances = np.exp(logs).ravel() if is_drawn else np.ones(logs.size)
        count = rows or random.choice([1, 5, 70])
        self.codes = np.array(np.unravel_index(random.choice(logs.size, count, p=chances / chances.sum()), model.shape))
        rates = random.choice([0, 0, 0.3, 1], len(model.shape))
        rates[0] = min(rates[0], 0.3)
        self.codes[random.random(self.codes.shape) < rates[:, None]] = -1
        self.shown, self.weights = np.flatnonzero(rates < 1).tolist(), random.integers(1, 4, count)
        self.joint = logs
        columns = {f"v{v}": [None if c < 0 else str(model.domains[v][c]) for c in self.codes[v]] for v in self.shown}
        latent = "".join(f"\nlatent v{v}" for v in np.flatnonzero(rates == 1))
        self.session = session_with(model.text + latent, d=columns | {"n": self.weights})

    def rows(self, without=None):
        for row in self.codes.T:
            seen = [
                self.model.spread(log(np.arange(n) == row[v]), [v])
                for v, n in enumerate(self.model.shape)
                if row[v] >= 0 and v != without
            ]
            yield sum(seen, self.joint)


@given(seeds, st.booleans())
def test_loglik(seed, is_drawn):
    case = Case(seed, is_drawn=is_drawn)
    expected = sum(weight * marginal(logs, []) for weight, logs in zip(case.weights, case.rows(), strict=True))
    assert_allclose(case.session.run("loglik(d).total").value, expected, atol=1e-7)


@given(seeds, st.booleans())
def test_predict(seed, is_drawn):
    case = Case(seed, is_drawn=is_drawn)
    target = int(case.random.integers(len(case.model.shape)))
    data = case.session.run(f"predict(d, v{target})").data
    found = np.array([data.column(f"P(v{target}={state})") for state in case.model.domains[target]], float).T
    with np.errstate(invalid="ignore"):
        expected = np.array(
            [np.exp(marginal(logs, [target]) - marginal(logs, [])) for logs in case.rows(without=target)]
        )
    assert_allclose(found, expected, atol=1e-9)
    assert [state is None for state in data.column(f"v{target}_predicted")] == np.isnan(expected[:, 0]).tolist()


@given(seeds)
def test_impute(seed):
    case = Case(seed)
    data = case.session.run("impute(d)").data
    for row, logs in enumerate(case.rows()):
        chosen, weights = (
            tuple(case.model.domains[v].index(data.row(row)[f"v{v}"]) for v in case.shown),
            marginal(logs, case.shown),
        )
        assert_allclose(weights[chosen], weights.max(), atol=1e-9)


def families(case):
    for head in re.findall(r"^P\((.*?)\) =", case.model.text, re.M):
        child, *parents = map(int, re.findall(r"\d+", head))
        yield head, [*parents, child]


@given(seeds)
def test_one_iteration_normalises_the_enumerated_counts(seed):
    case = Case(seed, is_directed=True)
    report = case.session.run("fit(d, free = all) using em(iterations = 1, tolerance = 0)").value
    learned = case.session._state.declared.learned.tables
    for _, scope in families(case):
        is_shown = (case.codes[scope[-1]] >= 0).any()  # one that no cell bears on is left uniform, and listed
        counts = sum(
            w * np.exp(marginal(logs, scope) - marginal(logs, []))
            for w, logs in zip(case.weights, case.rows(), strict=True)
        )
        totals = counts.sum(axis=-1, keepdims=True)
        if is_shown or not any(f"P(v{scope[-1]}" in name for name in report["unseen"]):
            is_seen = totals[..., 0] > 1e-200
            assert_allclose(learned[scope[-1]].values[is_seen], counts[is_seen] / totals[is_seen], atol=1e-9)
    assert_allclose(report["loglik"], case.session.run("loglik(d).total").value, atol=1e-9)


@settings(max_examples=15)
@given(seeds, st.sampled_from(["mle", "map", "bayes"]))
def test_no_plain_step_loses_and_no_trace_falls(seed, estimate):
    case, objectives, attempt = Case(seed, is_directed=True, rows=40), [], EMRun._try

    def recorded(climb, statistics, checks):
        found = attempt(climb, statistics, checks)
        objectives.append(found[1].loglik + found[0].penalty)
        return found

    call = f"fit(d, free = all, estimate = {estimate}) using {'vb' if estimate == 'bayes' else 'em'}"
    with mock.patch.object(EMRun, "_try", recorded):
        case.session.run(f"prior all ~ dirichlet(1.5); {call}(iterations = 8, tolerance = 0)")
    assert (np.diff(objectives) > -1e-9).all()
    assert (np.diff(case.session.run(f"{call}(iterations = 12)").value["trace"]) >= 0).all()


def test_rows_whose_probability_underflows():
    features = {f"f[{i}]": [1, 0] for i in range(1, 1201)}
    tables = "P(f[i] = 1 | c) = if i <= 600 then [0.01, 0.2] else [0.2, 0.01] for i in 1..1200"
    session = session_with(f"latent c : bit; var f[1200] : bit; P(c) = [0.3, 0.7]; {tables}", d=features)
    assert_allclose(session.run("loglik(d).total").value, 600 * np.log(0.01 * 0.2 * 0.99 * 0.8))
    assert_allclose(session.run("predict(d, c)").data.column("P(c=1)"), 0.7)
