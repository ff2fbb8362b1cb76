"""Independence against numbers, and scores, searches and the graph posterior against all DAGs."""

from itertools import combinations, permutations, product

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import marginal, names, session_with
from scipy.special import gammaln, logsumexp, xlogy

import pgmlang
from pgmlang.structure import optimum, searches
from pgmlang.structure.classes import compelled

seeds = st.integers(0, 2**32)
PAIRS = list(permutations(range(4), 2))
ALL = (
    [
        edge
        for (a, b), way in zip(combinations(range(4), 2), ways, strict=True)
        for edge in [(), [(a, b)], [(b, a)]][way]
    ]
    for ways in product(range(3), repeat=6)
)
DAGS = [edges for edges in ALL if nx.is_directed_acyclic_graph(nx.DiGraph(edges))]


@pytest.fixture(autouse=True)
def brief_searches(monkeypatch):
    monkeypatch.setattr(searches, "_LEAST_WORK", 2e7)


def declared(edges):
    return "".join(f"v{a} -> v{b}\n" for a, b in edges)


def mixed_model(seed):
    """Five bits with generic numbers, so that the graph's independences are the only ones."""
    random, lines, logs = np.random.default_rng(seed), ["var v0, v1, v2, v3, v4 : bit"], np.zeros([2] * 5)
    scopes = [[*np.flatnonzero(random.random(v) < 0.4).tolist(), v] for v in range(5)]
    for at, scope in enumerate(
        scopes + [np.sort(random.permutation(5)[:2]).tolist() for _ in range(random.choice([0, 0, 1, 4]))]
    ):
        cells = random.dirichlet([1, 1], [2] * (len(scope) - 1)) * (1 if at < 5 else random.random((2, 2)) + 0.1)
        head = f"P(v{at}{' | ' * (len(scope) > 1)}{names(scope[:-1])})" if at < 5 else f"factor({names(scope)})"
        lines.append(f"{head} = {cells.tolist()}")
        logs = logs + np.log(cells).reshape([2 if v in scope else 1 for v in range(5)])
    triples = [
        (a, b, given)
        for a, b in combinations(range(5), 2)
        for n in range(4)
        for given in combinations(sorted({*range(5)} - {a, b}), n)
    ]
    odds = (np.diff(np.diff(marginal(logs, [a, b, *given]), axis=0), axis=1) for a, b, given in triples)
    return session_with("\n".join(lines)), {
        triple: bool(np.abs(own).max() < 1e-12) for triple, own in zip(triples, odds, strict=True)
    }


def separated(session, a, b, given):
    return session.run(f"independent(v{a}, v{b}{' | ' * bool(given)}{names(given)})").value


@settings(max_examples=25)
@given(seeds)
def test_separation_is_numerical_independence_and_a_map_is_minimal(seed):
    session, truth = mixed_model(seed)
    assert {triple: separated(session, *triple) for triple in truth} == truth
    for kind in ("directed", "undirected"):
        found = session.run(f"imap({kind})").value

        def claims(edges):
            other = session_with("var v0, v1, v2, v3, v4 : bit\n" + "\n".join(edges))
            return (triple for triple in truth if separated(other, *triple))

        shown = set(claims(found["edges"]))
        assert all(truth[triple] for triple in shown) and found["perfect"] == (len(shown) == sum(truth.values()))
        assert all(session.run(text).value for text in found["lost"])
        for edge in found["edges"][:2]:
            assert not all(truth[triple] for triple in claims(set(found["edges"]) - {edge}))


def test_independence_in_time_and_under_evidence(value):
    model = "time t; var x[t] : bit; use hmm(x, 2)\n"
    assert value(model + "[independent(x[1], x[3] | state[2]), independent(x[1], x[3] | x[2])]") == [True, False]
    assert value(model + "blanket(state[2])") == ["state[1]", "state[3]", "x[2]"]
    assert value(model + "edges()") == ["state[t-1] -> state[t]", "state[t] -> x[t]"]
    collider = "var A, B, C : bit; A, B -> C\n"
    assert value(
        collider + "[independent(A, B | do(C = 1)), independent(A, B | C = 1), independent(A, all | [B, C])]"
    ) == [True, False, True]
    assert value(collider + "observe(C ~ [1, 2]); independent(A, B)") is False


def test_the_compelled_edges_are_those_that_a_class_shares():
    def signature(edges):
        skeleton = frozenset(map(frozenset, edges))
        return skeleton, frozenset(
            (a, b, c) for (a, c), (b, d) in product(edges, repeat=2) if c == d and a < b and {a, b} not in skeleton
        )

    classes = {}
    for edges in DAGS:
        classes.setdefault(signature(edges), []).append(set(edges))
    assert all(compelled(edges) == set.intersection(*members) for members in classes.values() for edges in members)


class Sample:
    def __init__(self, seed, prior="bdeu(1)"):
        random = np.random.default_rng(seed)
        self.cards, size, self.prior = random.integers(2, 4, 4), random.choice([15, 120, 700]), prior
        self.rows = random.integers(self.cards, size=(size, 4))
        for child in range(1, 4):
            follows = self.rows[:, random.permutation(child)[:2]].sum(axis=1) % self.cards[child]
            self.rows[:, child] = np.where(random.random(size) < random.random(), follows, self.rows[:, child])
        self.weights = random.choice([1, 1, 1, 2, 5], size)
        self.text = (
            "".join(f"var v{v} : 0..{card - 1}\n" for v, card in enumerate(self.cards)) + f"prior all ~ {prior}\n"
        )
        self._families = {}

    def session(self, more=""):
        return session_with(self.text + more, d={f"v{v}": self.rows[:, v] for v in range(4)} | {"n": self.weights})

    def family(self, child, parents):
        counts = np.zeros(self.cards[[*parents, child]])
        np.add.at(counts, tuple(self.rows[:, [*parents, child]].T), self.weights)
        counts, alpha = counts.reshape(-1, self.cards[child]), 1 / counts.size if self.prior == "bdeu(1)" else 1.0
        totals, card = counts.sum(axis=1), self.cards[child]
        evidence = (gammaln(counts + alpha) - gammaln(alpha)).sum() - (
            gammaln(totals + card * alpha) - gammaln(card * alpha)
        ).sum()
        loglik, size = xlogy(counts, counts).sum() - xlogy(totals, totals).sum(), len(counts) * (card - 1)
        return np.array([evidence, 2 * loglik - size * np.log(self.weights.sum()), 2 * loglik - 2 * size])

    def scores(self, edges):
        """log_marginal, -bic and -aic."""
        keys = [(child, tuple(sorted(a for a, b in edges if b == child))) for child in range(4)]
        return sum(
            self._families[key] if key in self._families else self._families.setdefault(key, self.family(*key))
            for key in keys
        )


@given(seeds, st.sampled_from(["bdeu(1)", "dirichlet(1)"]), st.sampled_from(DAGS))
def test_a_score_is_the_closed_form_and_equivalent_graphs_share_it(seed, prior, edges):
    sample = Sample(seed, prior)
    found = sample.session(declared(edges)).run("score(d)").value
    assert_allclose([found["log_marginal"], -found["bic"], -found["aic"]], sample.scores(edges), rtol=1e-11)
    for a, b in edges if prior == "bdeu(1)" else ():
        if {x for x, y in edges if y == b} == {a} | {x for x, y in edges if y == a}:
            twin = sample.session(declared([(b, a) if edge == (a, b) else edge for edge in edges]))
            assert_allclose(list(twin.run("score(d)").value.values()), list(found.values()))


@settings(max_examples=30)
@given(seeds, st.sampled_from(["log_marginal", "bic", "aic"]), st.integers(1, 3), st.booleans())
def test_branch_and_bound_finds_the_best_of_all_dags(seed, by, most, is_constrained):
    sample, column = Sample(seed), ("log_marginal", "bic", "aic").index(by)
    dags = [e for e in DAGS if max(np.bincount([b for _, b in e], minlength=1)) <= most]
    dags = [e for e in dags if (3, 1) in e and all(b != 2 for _, b in e)] if is_constrained else dags
    session = sample.session("v3 -> v1; forbid all -> v2" * is_constrained)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(optimum, "iterated", lambda graph, _: graph)  # so that the bound has to find it
        found = session.run(f"learn_edges(d, by = {by}, max_parents = {most}) using branch_and_bound").value
    best = max(sample.scores(edges)[column] for edges in dags)
    assert found["optimal"] and abs(found[by]) == pytest.approx(abs(best))
    for search in ("hill_climb", "tabu", "beam", "genetic", "iterated"):
        edges = session.run(f"learn_edges(d, by = {by}, max_parents = {most}) using {search}").value["edges"]
        assert sorted((int(edge[1]), int(edge[-1])) for edge in edges) in map(sorted, dags)


@pytest.mark.parametrize("limit", ["_LISTING_WORK", "_MOST_SUBSETS"])
def test_a_bound_that_runs_out_gives_its_gap(limit, monkeypatch):
    monkeypatch.setattr(optimum, limit, 1)
    monkeypatch.setattr(optimum, "iterated", lambda graph, _: graph)
    sample = Sample(5)
    found = sample.session().run("learn_edges(d) using branch_and_bound").value
    assert (
        not found["optimal"]
        and found["log_marginal"] + found["gap"] >= max(sample.scores(edges)[0] for edges in DAGS) - 1e-9
    )


@settings(max_examples=15)
@given(seeds, st.booleans())
def test_the_graph_posterior_is_that_of_all_dags(seed, forbids):
    sample, dags = Sample(seed), [edges for edges in DAGS if not (forbids and (1, 0) in edges)]
    logs, session = (
        np.array([sample.scores(edges)[0] for edges in dags]),
        sample.session("v0 -> v1\n" + "forbid v1 -> v0" * forbids),
    )
    chances = np.exp(logs - logsumexp(logs))
    wanted = {
        f"v{a} -> v{b}": chances @ [(a, b) in edges for edges in dags]
        for a, b in PAIRS
        if not (forbids and (a, b) == (1, 0))
    }
    found, sampled = (
        session.run("graph_posterior(d)").value,
        session.run("graph_posterior(d) using mcmc(steps = 20000)"),
    )
    assert found["edges"] == pytest.approx(wanted, abs=1e-9) and found["current"] == pytest.approx(
        chances[dags.index([(0, 1)])]
    )
    assert all(
        abs(sampled.value["edges"][edge] - p) < 5 * sampled.std_error["edges"][edge] + 1e-3
        for edge, p in wanted.items()
    )


SOURCE = """var A, B, C, D : bit; var y : real
P(A = 1) = 0.4; P(B = 1) = 0.5; P(C = 1 | A, B) = 0.1 + 0.4 * (A + B); P(D = 1 | C) = 0.2 + 0.6 * C; P(y | D) = normal(2 * D, sd = 1)
"""
TRUE_EDGES = ["A -> C", "B -> C", "C -> D", "D -> y"]


@pytest.fixture(scope="module")
def frame():
    return session_with(SOURCE).run("sample(3000)").to_polars()


def from_frame(frame, text="var all from d"):
    return session_with(text, d=frame.to_dict(as_series=False))


@pytest.mark.parametrize("by", ["log_marginal", "bic"])
def test_a_network_with_a_real_leaf_is_found_saved_and_compared(frame, by, folder):
    session = from_frame(frame)
    found = session.run(f"learn_edges(d, by = {by})").value
    assert found["edges"] == found["cpdag"] == TRUE_EDGES == session.run("edges()").value
    assert_allclose(found["loglik"], session.run("fit(d).loglik").value)
    assert_allclose(found["log_marginal"], session.run("prior all ~ bdeu(1); fit(d).log_marginal").value)
    session.run('save("m.pgm")')
    assert pgmlang.load("m.pgm").run("[edges(), P(A | y = 1)]").value == session.run("[edges(), P(A | y = 1)]").value
    (folder / "other.pgm").write_text("var A, B, C, D : bit; var y : real; C -> A -> B; D -> y")
    assert session.run('compare("other.pgm")').value == {
        "shd": 4,
        "missing": ["A -- B"],
        "extra": ["B -> C", "C -> D"],
        "reversed": ["A -> C"],
    }
    assert session.run("learn_edges(d, max_parents = 0); edges()").value == []


def test_the_order_of_rows_and_columns_does_not_matter():
    frame = (
        session_with(
            "var x[9] : 1..3; P(x[1]) = 1 / 3; P(x[i] | x[i - 1]) = (1 + (x[i] == x[i - 1])) / 4 for i in 2..9"
        )
        .run("sample(400)")
        .to_polars()
    )
    one, other = (from_frame(own) for own in (frame, frame.reverse()[:, ::-1]))
    for call in ("learn_edges(d)", "learn_edges(d) using genetic", "bootstrap(d, 5, seed = 1) using hill_climb"):
        assert one.run(call).value == other.run(call).value


def test_holes_and_a_latent_variable_invent_no_edges(frame):
    random = np.random.default_rng(0)
    holed = {name: np.where(random.random(3000) < 0.25, np.nan, frame[name]) for name in "ABCD"} | {
        "E": random.integers(2, size=3000)
    }
    found = session_with("var all from d", d=holed).run("learn_edges(d)")
    assert found.value["edges"] == TRUE_EDGES[:3] and found.quality == "approximate"
    items = (
        session_with("latent z : bit; var x[4] : bit; P(z) = 0.5; P(x = 1 | z) = 0.15 + 0.7 * z")
        .run("sample(2000)")
        .to_polars()
        .drop("z")
    )
    assert len(from_frame(items, "var x[4] : bit; use latent_class(x, 2)").run("learn_edges(d)").value["edges"]) == 4


def test_edges_are_learned_within_and_between_steps():
    source = "time t; var a[t], b[t], c[t] : bit; P(a[1]) = 0.5; P(a[t] = 1 | a[t - 1]) = 0.1 + 0.8 * a[t - 1]; P(b[t] = 1 | a[t]) = 0.2 + 0.6 * a[t]; P(c[t]) = 0.5"
    rows = session_with(source).run("sample(40, steps = 50)").to_polars().rename({"series": "id"})
    session = from_frame(rows, "time t; var all from d")
    for search in ("iterated", "branch_and_bound"):
        found = session.run(f"learn_edges(d) using {search}").value
        assert found["edges"] == ["a[t-1] -> a[t]", "a[t] -> b[t]"]
    assert_allclose(
        [found["log_marginal"], found["parameters"]],
        session.run("prior all ~ bdeu(1); let r = fit(d); [r.log_marginal, r.parameters]").value,
    )
    assert session.run("graph_posterior(d)").value["edges"]["a[t-1] -> a[t]"] > 0.99


def test_written_tables_keep_their_parents(frame):
    session = from_frame(frame.drop("y"), "var all from d; P(C = 1 | A) = 0.5")
    assert [edge for edge in session.run("learn_edges(d)").value["edges"] if edge.endswith("C")] == ["A -> C"]


def test_bootstrap_shares_and_a_search_inside_each_fold(frame):
    shares = from_frame(frame.drop("y")).run("bootstrap(d, 20)").value
    assert all(shares[edge] > 0.8 for edge in TRUE_EDGES[:3]) and shares.get("A -> B", 0) < 0.3
    noise = session_with("var x[12] : bit; P(x) = 0.5").run("sample(60)").to_polars()
    session = from_frame(noise, "var x[12] : bit; prior all ~ dirichlet(1)")
    honest = session.run("crossval(d, folds = 5, seed = 1) using hill_climb").value
    assert session.run("learn_edges(d) using hill_climb; crossval(d, folds = 5, seed = 1)").value == honest
    assert honest["per_row"] < -12 * np.log(2) < session.run("score(d).loglik / 60").value


@pytest.mark.parametrize(("text", "words"), [
    ("var all from d; learn_edges(d)", "name has 300 states"),
    ("var x, y : bit; x -- y; score(d)", "a factor or an energy"),
])  # fmt: skip
def test_what_cannot_be_searched_is_named(text, words):
    with pytest.raises(pgmlang.Error, match=words):
        session_with(text, d={"name": [f"n{i}" for i in range(300)], "x": [0, 1] * 150, "y": [0] * 300})


def _pair(tmp_path, weight=1):
    rows = [
        f"{a},{b},{c},{weight * (9 if a == b else 1) * (5 if b == c else 2)}"
        for a in (0, 1)
        for b in (0, 1)
        for c in (0, 1)
    ]
    (tmp_path / "pair.csv").write_text("\n".join(["A,B,C,W", *rows]))
    session = pgmlang.Session(on_note=(notes := []).append)
    session.run(f'let d = read("{tmp_path / "pair.csv"}", weight = "W"); var A, B, C : bit')
    return session, notes


@pytest.mark.parametrize("weight", [10**6, 10**7, 10**8, 5 * 10**8])
def test_a_climb_ends_though_rounding_passes_for_gain(tmp_path, weight):
    shares = _pair(tmp_path, weight)[0].run("bootstrap(d, 10) using hill_climb").value
    assert shares["A -> B"] + shares["B -> A"] == 1


@pytest.mark.parametrize("knowledge", ["forbid B -> A", "A -> B"])
def test_a_bootstrap_keeps_the_directions_that_are_declared(tmp_path, knowledge):
    shares = _pair(tmp_path, 10)[0].run(f"{knowledge}; bootstrap(d, 5) using hill_climb").value
    assert shares["A -> B"] == 1 and "B -> A" not in shares


def test_compare_takes_undirected_edges_as_a_class(tmp_path):
    (tmp_path / "truth.pgm").write_text("var A, B, C : bit; A -> B")
    session, _ = _pair(tmp_path)
    found = session.run(f'A -- B -- C; compare("{tmp_path / "truth.pgm"}")').value
    assert found == {"shd": 1, "missing": [], "extra": ["B -- C"], "reversed": []}


def test_a_search_says_when_it_has_nothing_to_try(tmp_path):
    session, notes = _pair(tmp_path)
    session.run("P(A) = [0.5, 0.5]; P(B) = [0.5, 0.5]; P(C) = [0.5, 0.5]; learn_edges(d) using hill_climb")
    assert "no edge can be added" in notes[-1]
