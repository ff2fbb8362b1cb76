"""The library's regressions and its chain CRF, against least squares, Newton's method and enumeration."""

from itertools import product

import numpy as np
import polars as pl
import pytest
from scipy.special import expit, logsumexp

import pgmlang

# The declaration of the inputs, the template's argument, and the number of features.
FEATURES = [
    ("input u{t} : real", "u", 1),
    ("input u{t}, v{t} : real", "[u, v]", 2),
    ("input x{array} : real columns u, v", "x", 2),
]


def _fitted(program, columns, **options):
    session = pgmlang.Session()
    session.bind("d", pl.DataFrame(columns), **options)
    return session, session.run(f"{program}\nfit(d)").value


def _design(width, rows):
    random = np.random.default_rng(width)
    x = random.normal(size=(rows, 2))
    return random, {"u": x[:, 0], "v": x[:, 1]}, np.column_stack([np.ones(rows), x[:, :width]])


def _coefficients(session):
    rows = [row for name, row in session.run("summary()").value.items() if name != "sigma"]
    return np.array([[row["estimate"], row["std_error"]] for row in rows]).T


@pytest.mark.parametrize(("inputs", "argument", "width"), FEATURES)
def test_linear_regression_is_least_squares(inputs, argument, width):
    random, columns, design = _design(width, 80)
    y = design.sum(axis=1) + random.normal(size=80)
    program = f"{inputs.format(t='', array='[2]')}\nvar y : real\nuse linear_regression(y, {argument})"
    session, _ = _fitted(program, columns | {"y": y})
    estimates, (squares,), *_ = np.linalg.lstsq(design, y, rcond=None)
    errors = np.sqrt(squares / 80 * np.diag(np.linalg.inv(design.T @ design)))
    np.testing.assert_allclose(_coefficients(session), [estimates, errors], rtol=1e-4)
    assert session.run("sigma").value == pytest.approx(np.sqrt(squares / 80), rel=1e-5)


@pytest.mark.parametrize(("inputs", "argument", "width"), FEATURES)
@pytest.mark.parametrize(
    ("domain", "use"),
    [
        ("count", "poisson_regression(y, {})"),
        ("bit", "logistic_regression(y, {})"),
        ("bool", "logistic_regression(y, {})"),
        ("{ill, well}", 'logistic_regression(y, {}, success = "ill")'),
    ],
)
def test_generalised_linear_models_match_newtons_method(domain, use, inputs, argument, width):
    random, columns, design = _design(width, 200)
    is_count, score = domain == "count", design.sum(axis=1) / 2
    y = random.poisson(np.exp(score)) if is_count else random.binomial(1, expit(score))
    program = f"{inputs.format(t='', array='[2]')}\nvar y : {domain}\nuse {use.format(argument)}"
    session, _ = _fitted(program, columns | {"y": np.where(y, "ill", "well") if "ill" in domain else y})
    estimates = np.zeros(width + 1)
    for _ in range(30):
        mean = (np.exp if is_count else expit)(design @ estimates)
        covariance = np.linalg.inv(design.T * (mean if is_count else mean * (1 - mean)) @ design)
        estimates += covariance @ design.T @ (y - mean)
    np.testing.assert_allclose(_coefficients(session), [estimates, np.sqrt(np.diag(covariance))], rtol=1e-4)


@pytest.mark.parametrize(("inputs", "argument", "width"), FEATURES)
def test_chain_crf_matches_enumeration(inputs, argument, width):
    lines, steps = 60, 3
    random, columns, design = _design(width, lines * steps)
    tags = (design[:, 1:2] * [-1, 0, 1] + random.gumbel(size=(lines * steps, 3))).argmax(axis=1)
    declared = inputs.format(t="[t]", array="[t, 2]")
    program = f"time t\n{declared}\nvar tag[t] : {{a, b, c}}\nuse chain_crf(tag, {argument})"
    columns |= {"tag": np.array(list("abc"))[tags], "line": np.repeat(np.arange(lines), steps)}
    session, report = _fitted(program, columns, by="line")
    transition, bias, emission = (_array(session.run(name).value) for name in ("transition", "bias", "emission"))
    paths = np.array(list(product(range(3), repeat=steps)))
    seen = np.ravel_multi_index(tags.reshape(lines, steps).T, [3] * steps)

    def loglik(transition, bias, emission):
        local = (bias + design[:, 1:] @ emission.T).reshape(lines, steps, 3)
        scores = local[:, range(steps), paths].sum(axis=2) + transition[paths[:, :-1], paths[:, 1:]].sum(axis=1)
        return (scores[range(lines), seen] - logsumexp(scores, axis=1)).sum()

    assert report["loglik"] == pytest.approx(best := loglik(transition, bias, emission))
    for _ in range(20):
        assert loglik(*(part + random.normal(0, 0.01, part.shape) for part in (transition, bias, emission))) < best


def _array(value):
    return np.array([_array(one) for one in value.values()] if isinstance(value, dict) else value)
