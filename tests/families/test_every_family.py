"""One set of checks for every family in the registry, against SciPy's own densities and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import session_with, slopes
from scipy import optimize, stats

import pgmlang
from pgmlang.autodiff.graph import Graph
from pgmlang.autodiff.tape import Tape
from pgmlang.families.constraints import COUNT, REAL, UNIT
from pgmlang.families.registry import FAMILIES

# How each is written, some arguments, and SciPy's distribution for any.
CASES = {
    "normal": ("normal({}, sd = {})", (1, 2), stats.norm),
    "student_t": ("student_t({}, {}, scale = {})", (6, 1, 2), stats.t),
    "cauchy": ("cauchy({}, scale = {})", (1, 2), stats.cauchy),
    "uniform": ("uniform({}, {})", (-1, 3), lambda low, high: stats.uniform(low, high - low)),
    "lognormal": ("lognormal({}, sd = {})", (1, 0.5), lambda mean, sd: stats.lognorm(sd, 0, np.exp(mean))),
    "exponential": ("exponential(rate = {})", (3,), lambda rate: stats.expon(0, 1 / rate)),
    "gamma": ("gamma({}, rate = {})", (2.5, 3), lambda shape, rate: stats.gamma(shape, 0, 1 / rate)),
    "weibull": ("weibull({}, scale = {})", (1.5, 2), lambda shape, scale: stats.weibull_min(shape, 0, scale)),
    "beta": ("beta({}, {})", (2, 5), stats.beta),
    "poisson": ("poisson({})", (3.5,), stats.poisson),
    "negative_binomial": ("negative_binomial({}, size = {})", (4, 2), lambda m, k: stats.nbinom(k, k / (k + m))),
    "binomial": ("binomial({}, {})", (10, 0.3), stats.binom),
}
every_family = pytest.mark.parametrize("name", CASES)


def log_density(name, arguments, x):
    frozen = CASES[name][2](*arguments)
    return frozen.logpmf(x) if FAMILIES[name].support == "count" else frozen.logpdf(x)


def declared(name, arguments=None):
    return f"var x : {FAMILIES[name].support}; P(x) = {CASES[name][0].format(*arguments or CASES[name][1])}\n"


def draws(name, count):
    return CASES[name][2](*CASES[name][1]).rvs(count, random_state=1).astype(float)


def with_params(name):
    """A model whose every argument that can be learned is a param; and their names."""
    kinds = {REAL: "real", UNIT: "unit", COUNT: None}
    kinds = {f"p{at}": kinds.get(kind, "positive") for at, kind in enumerate(FAMILIES[name].arguments.values())}
    arguments = [param if kind else number for (param, kind), number in zip(kinds.items(), CASES[name][1], strict=True)]
    params = [param for param, kind in kinds.items() if kind]
    return "".join(f"param {param} : {kinds[param]}\n" for param in params) + declared(name, arguments), params


def test_every_family_has_a_case():
    assert FAMILIES.keys() - CASES.keys() == {"dirichlet", "point"}


@every_family
def test_density_and_tails(name):
    x, (_, arguments, frozen) = draws(name, 20), CASES[name]
    session = session_with(declared(name), d={"x": x})
    assert_allclose(session.run("loglik(d).total").value, log_density(name, arguments, x).sum())
    assert_allclose(
        session.run(f"[logZ(x = {x[0]}), P(x > {x[1]})]").value,
        [log_density(name, arguments, x[0]), frozen(*arguments).sf(x[1])],
    )


@every_family
def test_gradient(name):
    family, graph, x = FAMILIES[name], Graph(), draws(name, 300)
    theta, data = np.array(CASES[name][1], float), graph.add("data", (), 1, (0, np.arange(1)))
    theta[0] += 0.5 * (name == "binomial")  # so that no x lies at the step where the density ends
    tape = Tape(
        {"logs": family.log_prob(data, *(graph.add("param", (), 1, np.array([at])) for at in range(len(theta))))}
    )
    expected = slopes(lambda theta: family.log_prob(x, *theta).sum(), theta)
    assert_allclose(tape.run(theta, x[None]).gradient("logs", np.ones((1, len(x)))), expected, rtol=1e-5, atol=1e-5)


@every_family
def test_draws(name):
    frozen, session = CASES[name][2](*CASES[name][1]), session_with(declared(name))
    x = session.run("sample(20000)").to_polars()["x"].to_numpy()
    for cut in frozen.ppf([0.1, 0.5, 0.9]):
        assert abs((x <= cut).mean() - frozen.cdf(cut)) < 0.015
    moments = session.run("marginals(x)").value["x"]
    if name == "cauchy":
        assert moments == {"mean": None, "sd": None}
    else:
        assert_allclose([moments["mean"], moments["sd"]], [frozen.mean(), frozen.std()])
        assert abs(x.mean() - frozen.mean()) < 4 * frozen.std() / np.sqrt(len(x))


@every_family
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_extreme_arguments_give_a_number_or_an_error(name, scale):
    for at in range(len(CASES[name][1])):
        arguments = [number * scale ** (at == i) for i, number in enumerate(CASES[name][1])]
        try:
            session = session_with(declared(name, arguments), d={"x": draws(name, 5)})
        except pgmlang.Error as error:
            assert f"no {name} distribution" in str(error)
        else:
            assert session.run("loglik(d).total").value < np.inf
            assert 0 <= session.run("P(x > 0.5)").value <= 1


def test_a_huge_size_gives_the_poisson_and_a_huge_dof_the_normal(value):
    assert_allclose(
        value(declared("negative_binomial", (4, 1e13)) + "logZ(x = 7)"), stats.poisson(4).logpmf(7), rtol=1e-10
    )
    assert_allclose(value(declared("negative_binomial", (4, 1e17)) + "P(x > 7)"), stats.poisson(4).sf(7), rtol=1e-6)
    assert_allclose(value(declared("student_t", (1e13, 0, 1)) + "logZ(x = 2)"), stats.norm.logpdf(2), rtol=1e-10)


@pytest.mark.parametrize("name", [name for name in CASES if name != "uniform"])
def test_a_fit_its_errors_and_its_saved_copy(name, folder):
    (model, params), x = with_params(name), draws(name, 400)
    fixed, start = CASES[name][1][: -len(params)], np.array(CASES[name][1][-len(params) :], float)

    def loss(theta):
        return np.nan_to_num(-log_density(name, (*fixed, *theta), x).sum(), nan=np.inf)

    best = optimize.minimize(loss, start, method="Nelder-Mead", options={"xatol": 1e-8, "fatol": 1e-11}).x
    errors = np.sqrt(np.diag(np.linalg.inv(slopes(lambda point: slopes(loss, point, 1e-4), best, 1e-3))))
    session = session_with(model + 'fit(d); save("m.pgm")', d={"x": x})
    for one in (session, session_with('import "m.pgm"')):
        summary = one.run("summary()").value
        assert_allclose([summary[param]["estimate"] for param in params], best, rtol=1e-4)
        assert_allclose([summary[param]["std_error"] for param in params], errors, rtol=2e-3)


def test_a_uniforms_end_is_the_largest_value():
    session = session_with("var x : real; param b : positive; P(x) = uniform(0, b); fit(d)", d={"x": [0.3, 7.5, 2.0]})
    assert_allclose(session.run("b").value, 7.5, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name in CASES if FAMILIES[name].support != "count"])
def test_as_a_prior_it_is_cut_to_fit(name):
    arguments = (0.6, 3) if name == "uniform" else CASES[name][1]
    model = f"var A : bit; param p : unit; P(A = 1) = p; prior p ~ {CASES[name][0].format(*arguments)}; fit(d, estimate = map)"
    grid = np.linspace(1e-6, 1 - 1e-6, 200_001)
    best = grid[np.argmax(2 * np.log(grid) + 3 * np.log1p(-grid) + log_density(name, arguments, grid))]
    assert_allclose(session_with(model, d={"A": [1, 1, 0, 0, 0]}).run("p").value, best, atol=1e-4)


def test_ordinal_binomial_and_probit_over_states(value):
    cuts = stats.logistic.cdf(np.array([-1, 0.5, 2]) - 0.3)
    assert_allclose(
        list(value("var A : 1..4; P(A) = ordinal(0.3, [-1, 0.5, 2]); P(A)").values()),
        np.diff(cuts, prepend=0, append=1),
    )
    assert_allclose(
        list(value("var A : 0..5; P(A) = binomial(5, 0.3); P(A)").values()), stats.binom(5, 0.3).pmf(range(6))
    )
    assert value("var A : 0..2; P(A) = binomial(2, 0); P(A = 0)") == 1
    assert_allclose(
        value("input x : real; var A : bit; P(A = 1 | x) = normal_cdf(x); P(A = 0 | x = 9)"), stats.norm.sf(9)
    )


def test_states_takes_a_code_as_labels():
    session = session_with("var county : states(d.county); fit(d)", d={"county": [*range(100, 0, -1), None]})
    assert list(session.run("P(county)").value) == [str(code) for code in range(1, 101)]
