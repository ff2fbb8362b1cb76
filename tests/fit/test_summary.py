"""Standard errors against closed forms and the Hessians of likelihoods written out by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import session_with, slopes
from scipy import stats
from scipy.special import expit, logit, logsumexp

import pgmlang

RANDOM = np.random.default_rng(0)
X, U = RANDOM.normal(size=(2, 300))
Y = 1 + 2 * X + U
BIT = (RANDOM.random(300) < expit(X)).astype(int)
LINE = "input x : real; var y : real; param a, b; param s : positive; P(y | x) = normal(a + b * x, sd = s); fit(d)"


def column(summary, field="std_error"):
    return [row[field] for row in summary.values()]


def covariance(loglik, point):
    return np.linalg.inv(-slopes(lambda at: slopes(loglik, at, 1e-4), np.array(point), 1e-4))


@pytest.mark.parametrize(("offset", "unit", "level"), [(0, 1, 0), (1e9, 1, 0), (0, 1e-8, 0), (2000, 1e6, 1e9)])
def test_a_line_in_any_unit(offset, unit, level):
    fit, rows = stats.linregress(X, Y), {"x": (X + offset) * unit, "y": Y + level}
    for model, name in ((LINE, "b"), ("input x : real; var y : real; x -> y; fit(d)", "slope of y on x")):
        row = session_with(model, d=rows).run("summary()").value[name]
        assert_allclose(
            [row["estimate"] * unit, row["std_error"] * unit], [fit.slope, fit.stderr * np.sqrt(298 / 300)], rtol=1e-4
        )


@pytest.mark.parametrize("link", ["sigmoid", "normal_cdf"])
@pytest.mark.parametrize("offset", [0, 1e9])
def test_a_binary_regression_and_expressions_of_it(link, offset):
    session = session_with(
        f"input x : real; var y : bit; param a, b; P(y = 1 | x) = {link}(a + b * x); fit(d)",
        d={"x": X + offset, "y": BIT},
    )
    cdf, (a, b) = expit if link == "sigmoid" else stats.norm.cdf, session.run("[a, b]").value
    point = [a + b * offset, b]
    cov = covariance(lambda p: np.log(cdf((2 * BIT - 1) * (p[0] + p[1] * X))).sum(), point)
    sd, row = np.sqrt(cov[1, 1]), session.run("summary(exp(b), level = 0.9)").value
    assert_allclose(session.run("std_error(b)").value, sd, rtol=1e-3)
    assert_allclose(
        [row["std_error"], row["low"], row["high"]],
        [np.exp(b) * sd, *np.exp(stats.norm(b, sd).interval(0.9))],
        rtol=1e-3,
    )
    gradient = slopes(lambda p: cdf(p[0] + 2 * p[1]), np.array(point))
    row = session.run(f"summary(P(y | x = {offset + 2}))").value["1"]
    assert_allclose(row["std_error"], np.sqrt(gradient @ cov @ gradient), rtol=2e-3)
    assert session.run(f"interval(P(y = 1 | x = {offset + 9}))").value[1] <= 1


@pytest.mark.parametrize("mean", [0.3, 1e6])
def test_a_poisson_regression_needs_no_start(mean):
    counts = np.random.default_rng(1).poisson(mean * np.exp(0.5 * X))
    summary = (
        session_with("input x : real; var k : count; x -> k; fit(d)", d={"x": X, "k": counts}).run("summary()").value
    )
    design = np.column_stack([np.ones(300), X])
    means = np.exp(design @ column(summary, "estimate"))
    assert_allclose(design.T @ (counts - means) / counts.sum(), 0, atol=1e-7)
    assert_allclose(column(summary), np.sqrt(np.diag(np.linalg.inv(design.T * means @ design))), rtol=1e-4)


def test_cells_have_logit_intervals_and_an_edge_has_none(folder):
    rows = {"A": [0, 0, 0, 1], "B": [1, 2, 3, 1], "n": [10, 20, 10, 5]}
    session = session_with('var A : bit; var B : 1..3; A -> B; fit(d); save("m.pgm")', d=rows)
    for one in (session, session_with('import "m.pgm"')):
        summary, sd = one.run("summary()").value, np.sqrt(0.25 * 0.75 / 40)
        ends = expit(stats.norm(logit(0.25), sd / (0.25 * 0.75)).interval(0.95))
        for row in (summary["P(B = 1 | A = 0)"], one.run("summary(P(B = 1 | A = 0))").value):
            assert_allclose(list(row.values()), [0.25, sd, *ends], rtol=5e-3)
        assert summary["P(B = 2 | A = 1)"] == {"estimate": 0, "std_error": None, "low": None, "high": None}
        assert one.run("std_error(P(B = 1 | A = 1))").value is None


def classes(items, rows=1500, seed=0):
    random = np.random.default_rng(seed)
    z = random.random(rows) < 0.35
    return (random.random((rows, items)) < np.where(z[:, None], 0.8, 0.25)).astype(int)


def class_model(x):
    return session_with(
        f"latent z : bit; var x[{x.shape[1]}] : bit; z -> x", d={f"x[{i + 1}]": list(c) for i, c in enumerate(x.T)}
    )


def test_latent_classes_are_summed_out_and_ordered_whatever_the_seed(folder):
    session = class_model(x := classes(4))
    summaries = [session.run(f"fit(d, seed = {seed}); summary()").value for seed in range(4)]
    names = ["P(z = 1)", *(f"P(x[{i}] = 1 | z = {z})" for z in (0, 1) for i in range(1, 5))]
    point = [summaries[0][name]["estimate"] for name in names]

    def loglik(p):
        return logsumexp(
            np.log([1 - p[0], p[0]]) + x @ np.log(p[1:].reshape(2, 4).T) + (1 - x) @ np.log(1 - p[1:].reshape(2, 4).T),
            axis=1,
        ).sum()

    assert point[0] < 0.5
    session.run('save("m.pgm")')
    for summary in (*summaries, session_with('import "m.pgm"').run("summary()").value):
        assert_allclose([summary[name]["estimate"] for name in names], point, atol=1e-4)
        assert_allclose(
            [summary[name]["std_error"] for name in names], np.sqrt(np.diag(covariance(loglik, point))), rtol=2e-3
        )


@pytest.mark.parametrize(
    "model",
    [
        "latent z : 1..2; x, z -> y",
        "latent z : 1..2; param a[z], b[z]; param s : positive; P(y | x, z) = normal(a[z] + b[z] * x, sd = s)",
        "latent z : bit; param a, b; P(z = 1 | x) = sigmoid(a + b * x); z -> y",
        "latent z : 1..2; x -> z -> y",
    ],
)
def test_labels_follow_from_the_fit(model):
    session = session_with(f"input x : real; var y : real; {model}", d={"x": X, "y": U + 6 * BIT * (U > -0.5)})
    first, *others = (session.run(f"fit(d, seed = {seed}); summary()").value for seed in range(5))
    for other in others:
        assert_allclose(column(other, "estimate"), column(first, "estimate"), atol=2e-3)


def test_what_the_data_does_not_determine_has_no_error():
    session = class_model(x := classes(2))
    assert set(column(session.run("fit(d); summary()").value)) == {None}
    p = x[:, 0].mean()
    assert_allclose(session.run("std_error(P(x[1] = 1))").value, np.sqrt(p * (1 - p) / len(x)), rtol=2e-3)


@pytest.mark.parametrize("offset", [0, 2000, 1e9])
def test_collinear_params_have_none_but_their_sum_has(offset):
    model = "input x, w : real; var y : real; param a, b, c; param s : positive; P(y | x, w) = normal(a + b * x + c * w, sd = s); fit(d)"
    session = session_with(model, d={"x": X + offset, "w": 2 * (X + offset), "y": Y})
    summary = session.run("summary()").value
    assert [summary[name]["std_error"] is None for name in "abcs"] == [False, True, True, False]
    assert_allclose(
        session.run("std_error(b + 2 * c)").value, stats.linregress(X, Y).stderr * np.sqrt(298 / 300), rtol=1e-3
    )


def test_a_boundary_among_hidden_values_leaves_the_others_their_errors():
    x = classes(5)
    x[:, 0] &= x[:, 1:].sum(axis=1) > 2
    summary = class_model(x).run("fit(d); summary()").value
    assert [name for name, row in summary.items() if row["std_error"] is None] == [
        "P(x[1] = 0 | z = 0)",
        "P(x[1] = 1 | z = 0)",
    ]


def test_a_gaussian_and_one_at_its_floor():
    summary = (
        session_with("var g : bit; var y : real; g -> y; fit(d)", d={"g": [0] * 300 + [1, 1], "y": [*Y, 4, 4]})
        .run("summary()")
        .value
    )
    assert_allclose(
        [summary[f"{name} of y | g = 0"]["std_error"] for name in ("mean", "sd")],
        Y.std() / np.sqrt([300, 600]),
        rtol=1e-3,
    )
    assert summary["sd of y | g = 1"]["std_error"] is None


def test_an_energy_and_a_free_factor():
    rows = {"A": [0, 0, 1, 1], "B": [0, 1, 0, 1], "n": [30, 10, 20, 40]}
    sd = np.sqrt(sum(1 / n for n in rows["n"]))
    session = session_with("var A, B : bit; param a, b, w; energy a * A + b * B + w * A * B; fit(d)", d=rows)
    assert_allclose(session.run("summary()").value["w"]["std_error"], sd, rtol=1e-3)
    assert_allclose(
        session_with("var A, B : bit; A -- B; fit(d)", d=rows).run("std_error(P(A = 1))").value,
        np.sqrt(0.24 / 100),
        rtol=1e-3,
    )
    session = session_with(
        "var A, B : bit; param a, b, w; energy a * A + b * B + w * A * B; fit(d)", d=rows | {"n": [30, 10, 20, 0]}
    )
    assert [row["std_error"] is None for row in session.run("summary()").value.values()] == [False, False, True]


def test_after_bayes_they_are_the_posteriors():
    session = session_with("var A : bit; prior A ~ beta(2, 2); fit(d)", d={"A": [1, 0], "n": [7, 3]})
    posterior = stats.beta(9, 5)
    expected = [posterior.mean(), posterior.std(), *posterior.interval(0.95)]
    assert_allclose(list(session.run("summary()").value["P(A = 1)"].values()), expected)
    assert_allclose(list(session.run("summary(P(A = 1), draws = 1000)").value.values()), expected, atol=0.03)


def test_after_vb_they_are_as_wide_as_the_true_posterior():
    model = "latent Z : bit; var A : bit; P(A = 1 | Z) = {0: 0.3, 1: 0.7}; prior Z ~ beta(1, 1); fit(d)"
    grid = np.linspace(0, 1, 10_001)
    weights = stats.binom(400, 0.3 + 0.4 * grid).pmf(219)
    ends = grid[np.searchsorted(weights.cumsum() / weights.sum(), [0.025, 0.975])]
    assert_allclose(
        session_with(model, d={"A": [1, 0], "n": [219, 181]}).run("interval(P(Z = 1))").value, ends, atol=0.02
    )


def test_a_fit_that_stopped_early_has_none():
    with pytest.raises(pgmlang.Error, match="not at a peak"):
        class_model(classes(4)).run("fit(d) using em(iterations = 2); summary()")


@pytest.mark.parametrize(("intercept", "offset"), [("", 0), ("a + ", 0), ("", 2000), ("", 1e9)])
def test_thousands_of_group_effects(intercept, offset):
    random = np.random.default_rng(2)
    group, x, noise = np.arange(12_000) % 3000, *random.normal(size=(2, 12_000))
    model = f"""input g : 0..3000; input x : real; var y : real; param a, b, e[g]; param s : positive
    P(y | g, x) = normal({intercept}e[g] + b * x, sd = s); fit(d)"""
    session = session_with(model, d={"g": group, "x": x + offset, "y": np.sin(group) + 2 * x + noise})
    summary, means = session.run("summary()").value, np.bincount(group, x) / 4
    s = summary["s"]["estimate"]
    of_b = s / np.linalg.norm(x - means[group])
    assert_allclose(summary["b"]["std_error"], of_b, rtol=1e-3)
    assert summary["e[7]"]["std_error"] == (
        None if intercept else pytest.approx(np.hypot(s / 2, (means[7] + offset) * of_b), rel=1e-3)
    )
    assert summary["e[3000]"]["std_error"] is session.run("summary(e[3000] + b)").value["std_error"] is None
    assert_allclose(
        session.run("std_error(e[7] - e[9])").value, np.hypot(s / 2**0.5, (means[7] - means[9]) * of_b), rtol=1e-3
    )


def test_a_group_that_is_all_one_way_has_no_maximum():
    group, y = np.arange(2000) % 500, np.arange(2000) // 1000
    with pytest.raises(pgmlang.Error, match="as e runs off"):
        session_with(
            "input g : 0..499; var y : bit; param e[g]; P(y = 1 | g) = sigmoid(e[g]); fit(d)",
            d={"g": group, "y": y * (group > 0)},
        )


def test_a_linear_table_on_hundreds_of_inputs(folder):
    x = np.random.default_rng(3).normal(size=(900, 320))
    y = x[:, 0] + np.tile(U, 3)
    rows = {f"x[{i + 1}]": x[:, i] + 1e6 * (i == 0) for i in range(320)} | {"y": y}
    session = session_with('input x[320] : real; var y : real; x -> y; fit(d); save("m.pgm")', d=rows)
    best = np.linalg.lstsq(np.column_stack([x, np.ones(900)]), y)[0]
    assert_allclose(session.run('summary()["slope of y on x[1]"].estimate').value, best[0], rtol=1e-5)
    assert session_with('import "m.pgm"', d=rows).run("loglik(d)").value == pytest.approx(
        session.run("loglik(d)").value
    )


def test_a_size_that_diverges_is_named():
    model = "var k : count; param m, shape : positive; P(k) = negative_binomial(m, size = shape); fit(d)"
    with pytest.raises(pgmlang.Error, match="as shape runs off"):
        session_with(model, d={"k": [3, 4, 4, 5]})
