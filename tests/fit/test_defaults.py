"""Fits whose default answer could be quietly wrong, against closed forms and direct maximisation."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import session_with
from scipy import optimize
from scipy.special import expit

import pgmlang

AB = "var A, B : bit; A -> B\n"


def test_blank_rows_add_no_certainty():
    rows = {"A": [0, 0, 1, 1, None, 1], "B": [0, 1, 1, 1, None, None], "n": [3, 1, 2, 1, 500, 40]}
    session = session_with(AB + "prior all ~ dirichlet(1); fit(d)", d=rows)
    assert session.run("posterior(A)").value == pytest.approx({"0": 5, "1": 44})
    assert session.run("posterior(B)").value["1"] == pytest.approx({"0": 1, "1": 4})


def test_a_setting_whose_child_is_always_blank_is_unseen():
    session = session_with(AB, d={"A": [0, 0, 0, 1, 1], "B": [0, 1, 1, None, None]})
    assert session.run("fit(d)").value["unseen"] == ["P(B | A = 1)"]
    with pytest.raises(pgmlang.Error, match="A = 1"):
        session.run("P(B | A = 1)")


@pytest.mark.parametrize("declaration", ["var A from d", "var A : states(d.A)"])
def test_states_from_a_column_are_in_no_order(declaration, folder):
    for statement, words in (("prior A ~ beta(9, 1)", "beta cannot tell"), ("P(A) = ordinal(0, [1])", "in no order")):
        with pytest.raises(pgmlang.Error, match=words):
            session_with(f"{declaration}; {statement}", d={"A": ["yes", "no"]})
    session = session_with("var A : bit", d={"A": ["yes", "no", "no", "no"]})
    session.run(f'{declaration}; fit(d); save("m.pgm")')
    assert pgmlang.load("m.pgm").run("P(A = yes)").value == 0.25


def test_each_individual_of_a_weighted_row_gets_its_own_draw():
    session = session_with(
        "input A : bit; var B : bit; P(B = 1 | A) = 0.2 + 0.5 * A", d={"A": [0, 1], "n": [3000, 2000]}
    )
    assert session.run("sample(d)").to_polars().group_by("A").mean().sort("A")["B"].to_list() == pytest.approx(
        [0.2, 0.7], abs=0.04
    )


def test_a_gaussians_prior_counts_beside_a_factor():
    rows = {"A": [0, 0, 1, 1, 1, 0], "B": [0, 1, 1, 1, 0, 0], "x": [0.5, 1.0, 4.0, 5.5, 0.2, 0.9]}
    tail = "var x : real; B -> x; prior x ~ normal_wishart(mean = 0, count = 2)"
    directed, undirected = (session_with(f"var A, B : bit; A {edge} B; {tail}", d=rows) for edge in ("->", "--"))
    directed.run("fit(d, estimate = map)")
    assert undirected.run("fit(d)").value["estimate"] == "map"
    assert undirected.run("marginals(x | B = 1)").value["x"] == pytest.approx(
        directed.run("marginals(x | B = 1)").value["x"], rel=1e-5
    )


def test_separated_classes_have_no_maximum():
    rows = {"A": [0, 0, 1, 1], "B": [0, 1, 0, 0]}
    with pytest.raises(pgmlang.Error, match=r"no maximum.*\bb\b"):
        session_with("var A, B : bit; param a, b; P(B = 1 | A) = sigmoid(a + b * A); fit(d)", d=rows)
    report = session_with("var A, B : bit; param a, b; energy a * B + b * A * B", d=rows).run("fit(d)").value
    assert not report["converged"]


@pytest.mark.parametrize("method", ["", "using lbfgs"])
@pytest.mark.parametrize("unit", [1e-6, 1, 1e6])
def test_a_fit_does_not_depend_on_units(unit, method):
    rows = {"A": [0, 0, 1, 1], "B": [0, 1, 0, 1], "n": [6, 2, 1, 3]}
    session = session_with(f"var A, B : bit; param a, b; P(B = 1 | A) = sigmoid(a + b * {unit} * A)", d=rows)
    assert session.run(f"fit(d) {method}").value["converged"]
    assert_allclose(session.run("b").value * unit, np.log(9), rtol=1e-5)


def logistic(bits, rows, blank=0.0):
    random = np.random.default_rng(bits)
    x = random.integers(2, size=(rows, bits)).astype(float)
    y = (random.random(rows) < expit((x - 0.5) @ random.normal(size=bits) / bits**0.5)).astype(int)
    x[random.random(x.shape) < blank] = np.nan
    model = f"var x[{bits}], y : bit; param w[{bits}]; P(x = 1) = 0.5; P(y = 1 | x) = sigmoid(w @ x); prior w ~ normal(0, sd = 1)"
    columns = {f"x[{i + 1}]": [None if np.isnan(v) else int(v) for v in x[:, i]] for i in range(bits)}
    return session_with(model, d=columns | {"y": y}), x, y


@pytest.mark.parametrize("bits", [16, 25, 1000])
def test_a_formula_over_many_observed_bits_is_at_its_peak(bits):
    session, x, y = logistic(bits, 300)
    assert session.run("fit(d)").value["converged"]
    w = np.array(session.run("w").value)
    assert_allclose(x.T @ (y - expit(x @ w)), w, atol=1e-3)


def test_only_the_missing_bits_of_each_row_are_summed():
    session, x, y = logistic(25, 60, blank=0.04)
    filled, owners = [], []
    for at, row in enumerate(x):
        for states in product((0, 1), repeat=np.isnan(row).sum()):
            filled.append(row.copy())
            filled[-1][np.isnan(row)] = states
            owners.append(at)

    def loglik(w):
        return np.log(np.bincount(owners, expit((2 * y[owners] - 1) * (filled @ w)) * 0.5**25)).sum()

    best = optimize.minimize(lambda w: w @ w / 2 - loglik(w), np.zeros(25)).x
    report, w = session.run("fit(d)").value, np.array(session.run("w").value)
    assert_allclose(w, best, atol=2e-3)
    assert_allclose([report["loglik"], session.run("loglik(d)").value["total"]], loglik(w))


@pytest.mark.parametrize(
    "table",
    [
        "param T[A, 2] : simplex; P(B | A) = T",
        "param e[A]; P(B = 1 | A) = sigmoid(e[A])",
        "param p[A] : unit; P(B = 1 | A) = p[A]",
        "input x : real; param e[A]; P(B = 1 | A, x) = sigmoid(e[A] * x); observe(x = 1)",
    ],
)
def test_an_entry_of_a_param_with_no_data_is_a_placeholder(table, folder):
    rows, new = {"A": [1, 1, 2, 2, 2], "B": [0, 1, 1, 0, 1], "x": [1.0] * 5}, {"A": [2, 3], "B": [1, 1], "x": [1.0] * 2}
    session = session_with(f"var A : 1..3; var B : bit; P(A) = [0.5, 0.499, 0.001]; {table}", d=rows, new=new)
    assert "[3" in session.run("fit(d)").value["unseen"][0]
    session.run('save("m.pgm")')
    for one in (session, session_with('import "m.pgm"' + "; observe(x = 1)" * ("input" in table), d=rows, new=new)):
        assert (one.run("P(B = 1 | A = 2)").quality, one.run("P(B = 1)").quality) == ("exact", "approximate")
        assert (one.run("loglik(d)").quality, one.run("predict(new, B)").quality) == ("exact", "approximate")
        with pytest.raises(pgmlang.Error, match="no data for"):
            one.run("P(B = 1 | A = 3)")


def test_a_param_at_the_edge_of_its_range_has_had_data():
    model = "var A, B : bit; var k : count; param p[A] : unit; param m[A] : positive; P(B = 1 | A) = p[A]; P(k | A) = poisson(m[A])"
    assert session_with(model, d={"A": [0, 1], "B": [0, 1], "k": [0, 3]}).run("fit(d)").value["unseen"] == []
