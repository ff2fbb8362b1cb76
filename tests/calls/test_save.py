"""A saved model needs no other file, and loads back to the same numbers exactly."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from oracle import session_with

import pgmlang

pytestmark = pytest.mark.usefixtures("folder")
HERE = Path(__file__).parent
RANDOM = np.random.default_rng(0)
DATA = {
    "a": RANDOM.choice(["low", "x y", "for"], 40),
    "b": RANDOM.integers(2, size=40),
    "u": RANDOM.normal(size=40),
    "v": RANDOM.normal(size=40),
}
QUICK = "using vb(restarts = 2, iterations = 5)"


@pytest.mark.parametrize(
    ("inputs", "queries"),
    [
        (
            ["var all from d; a, b -> u; a -> b; const low = 3; prior all ~ bdeu(1); fit(d)"],
            "posterior(a), posterior(b), posterior(u), loglik(d)",
        ),
        (
            [
                f"const K = 1; var x : vector(2) columns u..v; use gaussian_mixture(x, K) as m; select(d, K = 2..3) {QUICK}"
            ],
            "K, posterior(x), loglik(d)",
        ),
        (
            [f"time s; var u[s] : real; var b[s] : bit; use hmm([u, b], 2); fit(d) {QUICK}"],
            "posterior(state), loglik(d), P(state[3] | u[1] = 1)",
        ),
        (
            [
                "template coin(x) { param p : unit; prior p ~ beta(2, 2); P(x = 1) = p }; var b : bit; use coin(b) as c; fit(d)"
            ],
            "c.p, posterior(c.p)",
        ),
        (
            [
                "var b : bit; var u : real; param m, k[b]; prior m, k ~ normal(0, sd = 3); P(u | b) = normal(m + k[b], sd = 1); fit(d)"
            ],
            "k, posterior(k), interval(m + k[1], 0.9, draws = 20, seed = 1)",
        ),
        (
            ['import "m.bif"', "P(Rain) = [0.5, 0.5]; let wet = P(Lawn = wet); var b : bit; P(b = 1) = wet"],
            "P(Lawn, b)",
        ),
        (['import "m.uai"'], "logZ()"),
        (
            [
                "const p = 0.1; var b, c : bit; P(b = 1) = p; c := b",
                "const p = 0.2; P(c = 1) = p",
                "latent c; fit(d, free = [b])",
            ],
            "p, P(b, c)",
        ),
    ],
)
def test_round_trip(inputs, queries):
    shutil.copy(HERE.parents[1] / "examples" / "sprinkler.bif", "m.bif")
    Path("m.uai").write_text("MARKOV 2 2 3 2 2 0 1 0 6 1 2 3 4 5 0.1 1 7")
    session = session_with("", d=DATA)
    for text in inputs:
        session.run(text)
    expected = session.run(f'save("saved.pgm"); [marginals(all), {queries}]').value
    for name in ("m.bif", "m.uai"):
        Path(name).unlink()
    loaded = session_with('import "saved.pgm"', d=DATA)
    assert loaded.run(f'save("again.pgm"); [marginals(all), {queries}]').value == expected
    assert Path("again.pgm").read_text() == Path("saved.pgm").read_text()


def test_a_loaded_model_is_still_free():
    session_with('var b : bit; fit(d); save("m.pgm")', d=DATA)
    assert session_with('import "m.pgm"; fit(d)', d={"b": [1, 1, 1, 0]}).run("P(b = 1)").value == 0.75


def test_save_refuses_what_it_would_get_wrong():
    session = session_with("var x[3] : bit; P(x[i] = 1) = 0.5 for i in 1..3")
    session.run("P(x[2] = 1) = 0.1")
    with pytest.raises(pgmlang.Error, match="replaced a part"):
        session.run('save("m.pgm")')
    Path("own.pgm").write_text('save("own.pgm")')
    with pytest.raises(pgmlang.Error, match="has been read"):
        pgmlang.load("own.pgm")


def test_format_1_still_opens():
    """This file is as a release wrote it, and must never be edited."""
    model = pgmlang.load(HERE / "saved" / "format_1.pgm")
    assert model.run("[P(b[1] = 1), posterior(b[t])[0][1], p, posterior(p).a]").value == [2 / 3, 2, 0.625, 5]
    assert model.run('[posterior(u[t])[1].count, marginals(u[2] | b[2] = 0)["u[2]"].mean]').value == [4, 0.5]
