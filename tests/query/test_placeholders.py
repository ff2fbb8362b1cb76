"""Parent settings with no data: the chance of passing through one, against enumeration."""

import re
from itertools import product

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pgmlang

# A and B are independent, and C was never seen with both 1.
FORK = "var A, B, C, D : bit; A, B -> C; C -> D\n"


class Fitted:
    def __init__(self, model, columns, fit="fit(d)", **options):
        self.notes = []
        self.session = pgmlang.Session(on_note=self.notes.append, **options)
        self.bind("d", columns)
        self.session.run(f"{model}\nlet report = {fit}")

    def bind(self, name, columns):
        options = {option: column for option, column in (("weight", "n"), ("by", "id")) if column in columns}
        self.session.bind(name, pl.DataFrame(columns, strict=False), **options)

    def run(self, query):
        self.notes.clear()
        return self.session.run(query)

    def verdict(self, query):
        """The quality or "refused", and the chance that is stated."""
        try:
            quality, text = self.run(query).quality, " ".join(self.notes)
        except pgmlang.Error as error:
            quality, text = "refused", error.message
            assert "no data" in text
        return quality, float(found[1]) / 100 if (found := re.search(r"is ([\d.e-]+)%", text)) else None


def fork(rare, model=FORK, fit="fit(d)"):
    """P(A = 1) = P(B = 1) = rare."""
    rows = [(a, b, c, d) for a, b, c, d in product((0, 1), repeat=4) if not (a and b)]
    weights = [1000 * (rare if a or b else 1 - 2 * rare) * (1, 3)[c] * (1, 4)[c == d] for a, b, c, d in rows]
    return Fitted(model, dict(zip("ABCD", zip(*rows, strict=True), strict=True)) | {"n": weights}, fit)


def near(chance):
    return pytest.approx(chance, rel=0.006)


@settings(max_examples=40)
@given(st.integers(0, 2**32))
def test_random_queries_against_enumeration(seed):
    random, states = np.random.default_rng(seed), np.array(list(product((0, 1), repeat=5)))
    parents = [[p for p in range(v) if random.random() < 0.6] for v in range(5)]
    rows, weights = states[random.choice(32, 9)], random.random(9) ** 4 + 1e-4
    edges = "; ".join(f"v{p} -> v{v}" for v in range(5) for p in parents[v])
    columns = {f"v{v}": rows[:, v] for v in range(5)} | {"n": weights}
    fitted = Fitted(f"var v0, v1, v2, v3, v4 : bit; {edges}", columns)
    matches = [(states[:, None, own] == rows[:, own]).all(axis=2) * weights for own in parents]
    is_unseen = [own.sum(axis=1) == 0 for own in matches]

    def joint(filler, cut):
        ones = [
            np.where(is_unseen[v], filler[v, states[:, parents[v]] @ 2 ** np.arange(len(parents[v]), dtype=int)], 0)
            + matches[v] @ rows[:, v] / (matches[v].sum(axis=1) + is_unseen[v])
            for v in range(5)
        ]
        return np.prod([np.where(states[:, v], ones[v], 1 - ones[v]).round(14) for v in range(5) if v != cut], axis=0)

    for _ in range(6):
        (target, seen, cut), values = random.permutation(5)[:3].tolist(), random.integers(2, size=5)
        is_event, is_given = states[:, target] == values[target], (states == values)[:, [seen, cut]].all(axis=1)
        uniform = joint(np.full((5, 16), 0.5), cut) * is_given
        if not uniform.any():
            continue
        needed = {target, seen}
        for v in range(4, -1, -1):
            needed |= set(parents[v]) if v in needed and v != cut else set()
        passes = np.any([is_unseen[v] for v in needed - {cut}], axis=0)
        chance, answer = uniform @ passes / uniform.sum(), uniform @ is_event / uniform.sum()
        other = joint(random.uniform(0.1, 0.9, (5, 16)), cut) * is_given
        moved = abs(other @ is_event / other.sum() - answer)

        query = f"P(v{target} = {values[target]} | v{seen} = {values[seen]}, do(v{cut} = {values[cut]}))"
        quality, stated = fitted.verdict(query)
        assert quality == "exact" or 0 < stated <= chance * 1.006
        assert quality != "exact" or moved < 1e-9
        assert quality != "approximate" or (moved <= 3 * stated and stated <= min(0.01, answer / 10) * 1.006)
        assert quality != "refused" or stated * 1.006 > min(0.01, answer / 10)


QUERIES = [
    *(
        "P(D = 1)",
        "P(D)",
        "logP(C = 0)",
        "P(A | D = 1)",
        "marginals(all)",
        "expect(C + D)",
        "argmax(C, D)",
        "sample(5)",
    ),
    *("entropy(D)", "information(A, C)", "logZ(D = 1)", "next_test(C)", "influence(C = 1 | D = 1)"),
    *("sensitivity(D = 1)", "elbo({A: [1, 0], B: [1, 0], C: [1, 0]} | D = 1)", "argmax(all) using bounds"),
    *(f"P(D = 1) using {method}" for method in ("exact", "bp", "mean_field", "gibbs", "importance")),
]


@pytest.mark.parametrize(("rare", "quality"), [(0.2, "refused"), (0.05, "approximate")])
def test_every_query_and_method(rare, quality):
    fitted = fork(rare)
    assert [query for query in QUERIES if fitted.verdict(query)[0] != quality] == []
    assert fitted.verdict("P(D = 1)") == (quality, near(rare**2))


def test_what_cannot_pass_through_one_stays_exact():
    fitted = fork(0.3)
    for query in (
        *("P(A, B)", "P(C | A = 0)", "P(D | C)", "P(D | C = 1)", "P(A = 0, C = 1)", "P(D | do(C = 1))"),
        *("P(D = 1 | A = 1, B = 1, C = 0)", "sample(3 | do(B = 0))", "logZ(A = 1, B = 1)"),
    ):
        assert (fitted.run(query).quality, fitted.notes) == ("exact", []), query
    assert fitted.verdict("logZ(A = 1, B = 1, C = 0)") == ("refused", 1)


def test_each_row_of_a_conditional_table_and_a_rare_event():
    fitted = fork(0.05)
    assert fitted.verdict("P(C | A)") == ("refused", near(0.05))
    assert fitted.verdict("P(A = 1, C = 1, D = 0)") == ("refused", near(0.05**2))
    with pytest.raises(pgmlang.Error, match=r"P\(C \| A = 1, B = 1\)"):
        fitted.run("P(C | A, B)")


def test_a_prior_or_a_written_table_leaves_no_placeholder():
    for prior, fit in (("", "bayes"), ("prior C ~ dirichlet(1)", "map")):
        assert fork(0.3, FORK + prior, f"fit(d, estimate = {fit})").verdict("P(C | A, B)")[0] == "exact"
    fitted = fork(0.3, FORK + "prior D ~ dirichlet(2)", "fit(d, estimate = map)")
    assert fitted.verdict("P(C)")[0] == "refused"
    assert fitted.verdict("P(C = 1 | A, B) = 0.2; P(C)")[0] == "exact"


def test_past_the_exact_budget_the_chance_is_estimated(monkeypatch):
    monkeypatch.setattr("pgmlang.query.placeholders._QUICK_OPERATIONS", 0)
    for method in ("bp", "gibbs"):
        assert fork(0.3).verdict(f"P(D = 1) using {method}") == ("refused", pytest.approx(0.09, abs=0.01))
        assert fork(0.05).verdict(f"P(D = 1 | A = 0) using {method}")[0] == "approximate"


def test_in_time_passing_twice_counts_once():
    """The last state is seen only at the end of a series."""
    fitted = Fitted("time t; var x[t] : 0..2; x[t-1] -> x[t]", {"x": [0] * 150 + [1] * 50 + [2]})
    step = np.array([[149 / 150, 1 / 150, 0], [0, 49 / 50, 1 / 50], [1 / 3] * 3])
    paths = np.array([(0, *rest) for rest in product(range(3), repeat=6)])
    chance = step[paths[:, :-1], paths[:, 1:]].prod(axis=1) @ (paths[:, :-1] == 2).any(axis=1)
    assert fitted.verdict("P(x[3])")[0] == "exact"
    assert fitted.verdict("P(x[7] | x[2])")[0] == "refused"
    assert fitted.verdict("P(x[7] | x[1])") == ("approximate", near(chance))
    assert fitted.verdict("P(x[30])")[0] == "refused"


def test_gaussians():
    model = "var A, B : bit; var y, z : real; A, B -> y; A -> z"
    fitted = Fitted(model, {"A": [0, 0, 0, 0, 1, 1], "B": [0, 0, 1, 1, 0, 0], "y": [1, 2, 3, 5, 1, 4], "z": [1, 2] * 3})
    for query in ("marginals(y)", "expect(y)", "P(y > 1)", "P(y > 1e3)", "sample(2)"):
        assert fitted.verdict(query) == ("refused", near(1 / 9)), query
    for query in ("P(A | y = 2)", "P(A | y > 2)", "marginals(z | y = 2)", "logZ(y = 2)", "P(B = 0 | y = 2)"):
        assert fitted.verdict(query)[0] == "refused", query
    for query in (
        "marginals(z)",
        "P(A | z = 1)",
        "expect(y | A = 0)",
        "sample(2 | do(y = 1))",
        "marginals(z | A = 1, y = 2)",
    ):
        assert fitted.verdict(query)[0] == "exact", query
    fitted.bind("e", {"A": [1, 1, 0], "B": [1, 0, 1], "y": [None] * 3, "z": [1.0] * 3})
    for call in ("predict(e, y)", "impute(e)"):
        assert fitted.run(call).quality == "approximate" and "1 row rests" in fitted.notes[0]
    assert fitted.run("predict(e, z)").quality == fitted.run("loglik(e)").quality == "exact"


@pytest.mark.usefixtures("every_row_engine")
def test_rows_that_rest_on_one_are_counted():
    fitted = fork(0.3)
    fitted.bind(
        "e", {"A": [1, 1, 0, None, 1], "B": [1, 1, 1, 1, 0], "C": [0, None, 1, 1, None], "D": [1, None, 0, 0, 1]}
    )
    for call, count in (("predict(e, C)", 3), ("predict(e, A)", 3), ("predict(e, D)", 1), ("impute(e)", 2)):
        assert fitted.run(call).quality == "approximate"
        assert f"note: {count} row" in fitted.notes[0], call
    assert fitted.run("loglik(e)").quality == "approximate"
    assert fitted.run("loglik(d)").quality == fitted.run("predict(d, C)").quality == "exact"


def test_crossval_counts_the_rows_whose_setting_no_other_shows():
    rows = [(0, 0, 0), (0, 0, 1), (0, 1, 0), (0, 1, 1), (1, 0, 0), (1, 0, 1)] * 2 + [(1, 1, 0)]
    fitted = Fitted("var A, B, C : bit; A, B -> C", dict(zip("ABC", zip(*rows, strict=True), strict=True)))
    assert fitted.run("crossval(d, folds = 13)").quality == "approximate" and "1 row rests" in fitted.notes[0]
    assert fitted.run("crossval(d, folds = 13, estimate = bayes)").quality == "estimate"


def test_they_survive_saving_and_are_named_by_tables_and_exports(folder):
    fitted = fork(0.3, "var A, B, C, D, E : bit; latent E; A, B -> C; C -> D")
    assert fitted.run("table(C)").value["1"] == {"0": pytest.approx({"0": 0.25, "1": 0.75}), "1": None}
    fitted.run('save("m.bif")')
    assert "P(C | A = 1, B = 1)" in fitted.notes[0]
    fitted.run('save("m.pgm")')
    fitted.session = pgmlang.Session(on_note=fitted.notes.append)
    assert fitted.verdict('import "m.pgm"; P(C = 1)') == ("refused", near(0.09))
    assert fitted.verdict("P(E)") == ("refused", 1)
    fitted.run('save("again.pgm")')
    assert (folder / "again.pgm").read_text() == (folder / "m.pgm").read_text()
    with pytest.raises(pgmlang.Error, match="does not mark"):
        fitted.run("fitted unseen(C | A, B) = [0, 1]")


def test_crossval_counts_steps_in_time():
    """Only the last series goes on from state 2, and it does so twice."""
    usual = [0, 0, 1, 1, 0, 2]
    columns = {"x": [*usual * 3, 0, 2, 1, 0, 2, 0], "id": np.repeat(range(4), 6)}
    fitted = Fitted("time t; var x[t] : 0..2; x[t-1] -> x[t]", columns)
    assert fitted.run("crossval(d, folds = 4)").quality == "approximate" and "2 rows rest" in fitted.notes[0]
