"""Counts in every part of the language, against SciPy and enumeration."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import session_with
from scipy import stats
from scipy.special import logsumexp, softmax

MIXTURE = "var z : bit; var k : count; P(z) = [0.3, 0.7]; P(k | z) = poisson([0.5, 6][z + 1])\n"
WEIGHTS, PARTS = np.array([0.3, 0.7]), stats.poisson([0.5, 6])


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("P(k = 3)", WEIGHTS @ PARTS.pmf(3)),
        ("P(k > 2)", WEIGHTS @ PARTS.sf(2)),
        ("P(k >= 2.5)", WEIGHTS @ PARTS.sf(2)),
        ("P(z = 1 | k = 2)", 0.7 * PARTS.pmf(2)[1] / (WEIGHTS @ PARTS.pmf(2))),
        ("P(z = 1 | k < 2)", 0.7 * PARTS.cdf(1)[1] / (WEIGHTS @ PARTS.cdf(1))),
        ("expect(k * k)", WEIGHTS @ [0.75, 42]),
        ("logP(k = 400)", np.log(0.7) + PARTS.logpmf(400)[1]),
    ],
)
def test_queries(value, query, expected):
    assert_allclose(value(MIXTURE + query), expected)


def test_moments_and_draws(value):
    mean = WEIGHTS @ [0.5, 6]
    sd = np.sqrt(WEIGHTS @ [0.75, 42] - mean**2)
    assert value(MIXTURE + "marginals(k)")["k"] == pytest.approx({"mean": mean, "sd": sd})
    draws = session_with(MIXTURE).run("sample(20000)").to_polars()["k"].to_numpy()
    assert (draws == draws.round()).all()
    assert abs(draws.mean() - mean) < 4 * sd / np.sqrt(len(draws))


def test_a_free_table_is_each_groups_mean_and_is_saved(folder):
    session = session_with(
        "var z : bit; var k : count; z -> k; fit(d)", d={"z": [0, 0, 1, 1, 1], "k": [0, 3, 4, None, 9]}
    )
    session.run('save("m.pgm")')
    for model in (session, session_with('import "m.pgm"')):
        assert_allclose([model.run(f"expect(k | z = {z})").value for z in (0, 1)], [1.5, 6.5])
    predicted = session.run("predict(d, k)").to_polars()
    assert_allclose(predicted["k_predicted"], [1.5, 1.5, 6.5, 6.5, 6.5])
    assert_allclose(predicted["k_sd"] ** 2, predicted["k_predicted"])


def test_a_hidden_chain_against_enumeration(every_row_engine):
    counts, moves = [0, 7, None, 1, 5], np.array([[0.8, 0.2], [0.4, 0.6]])
    model = """time t; latent z[t] : bit; var k[t] : count; P(z[1]) = [0.3, 0.7]
    P(z[t] | z[t-1]) = [[0.8, 0.2], [0.4, 0.6]]; P(k[t] | z[t]) = poisson([0.5, 6][z[t] + 1])"""
    total = sum(
        WEIGHTS[path[0]]
        * moves[path[:-1], path[1:]].prod()
        * np.prod([PARTS.pmf(k)[z] for k, z in zip(counts, path, strict=True) if k is not None])
        for path in product((0, 1), repeat=5)
    )
    assert_allclose(session_with(model, d={"k": counts}).run("loglik(d)").value["total"], np.log(total))


def test_a_mean_of_zero_is_a_certain_zero(value):
    assert value("var k : count; P(k) = poisson(0); P(k = 0)") == 1


def test_a_picture_gives_the_mean(folder):
    session_with(MIXTURE).run('draw(marginals(all), "m.dot")')
    assert "4.35" in (folder / "m.dot").read_text()


@pytest.mark.parametrize(
    ("mean", "query", "expected"),
    [
        (8, "logP(k + 1 > 1001)", logsumexp(stats.poisson(8).logpmf(range(1001, 1100)))),
        (2000, "expect(k | k < 2)", 2000 / 2001),
        (8, "expect(k | k > 9000)", softmax(stats.poisson(8).logpmf(range(9001, 9100))) @ np.arange(9001, 9100)),
        (1e15, "logZ(k = 1e15 + 3e7)", stats.norm(0, 1e15**0.5).logpdf(3e7)),
        (3, "P(k in {1, 2} or k > 4)", stats.poisson(3).pmf([1, 2]).sum() + stats.poisson(3).sf(4)),
    ],
)
def test_far_tails_and_sets(value, mean, query, expected):
    assert_allclose(value(f"var k : count; P(k) = poisson({mean}); {query}"), expected)


def test_what_overflows_is_refused(refusal):
    assert "too large" in refusal("var k : count; P(k) = poisson(500); expect(2 ^ k)")
    assert "too large" in refusal("var k : count; P(k) = poisson(1e20); sample(2)")
