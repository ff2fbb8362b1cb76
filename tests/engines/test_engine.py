"""The engine at sizes that enumeration cannot reach, against einsum, closed forms and its own promises."""

import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import pgmlang
from pgmlang.engines.exact import contract, order, plan, slicing
from pgmlang.engines.exact.planner import Job
from pgmlang.engines.exact.support import Scopes
from pgmlang.execution import jit
from pgmlang.query.query import Query


def dense_model(seed, extreme=False):
    """Eleven variables so tangled that the plan has matrix products and steps shared among threads."""
    random = np.random.default_rng(seed)
    cards = random.integers(3, 5, size=11).tolist()
    lines, operands = [f"var v{v} : 1..{card}" for v, card in enumerate(cards)], []
    for scope in [[v] for v in range(11)] + [random.permutation(11)[:3].tolist() for _ in range(14)]:
        cells = random.random([cards[v] for v in scope]).round(3) * (random.random([cards[v] for v in scope]) > 0.1)
        cells.flat[0] = 1
        lines.append(f"factor({', '.join(f'v{v}' for v in scope)}) = {cells.tolist()}")
        operands += [cells, scope]
    if extreme:  # these cancel, but only after the tables between them have gone to logs
        lines += [f"energy {sign}2000 * v{a} * v{b}" for a, b in ((0, 1), (2, 3), (4, 5)) for sign in "+-"]
    return "\n".join(lines), operands


@pytest.fixture
def eager_threads(monkeypatch):
    monkeypatch.setattr(contract, "_SHARED_WORK", 3000)


@pytest.mark.usefixtures("eager_threads")
@settings(max_examples=20)
@given(st.integers(0, 10**6), st.booleans())
def test_large_steps_agree_with_einsum_for_any_thread_count(seed, extreme):
    text, operands = dense_model(seed, extreme)
    answers = []
    for threads in (1, 2, 3):
        session = pgmlang.Session(threads=threads)
        session.run(text)
        answers.append([session.run(query).value for query in ("logZ()", "marginals(all)", "argmax(all)")])
    assert answers[0] == answers[1] == answers[2]

    joint = np.ones([len(row) for row in answers[0][1].values()])
    for cells, scope in zip(operands[::2], operands[1::2], strict=True):
        joint *= np.expand_dims(cells.transpose(np.argsort(scope)), tuple(set(range(11)) - set(scope)))
    log_z, marginals, best = answers[0]
    assert_allclose(log_z, np.log(joint.sum()), atol=1e-9)
    assert_allclose(best["logP"], np.log(joint.max() / joint.sum()), atol=1e-9)
    for v in range(11):
        expected = np.einsum(joint, range(11), [v]) / joint.sum()
        assert_allclose(list(marginals[f"v{v}"].values()), expected, atol=1e-9)


def test_those_models_do_reach_matrix_products_and_threads(monkeypatch, eager_threads):
    plans, run = [], contract.run
    monkeypatch.setattr(contract, "run", lambda program, *rest: plans.append(program) or run(program, *rest))
    pgmlang.Session().run(dense_model(1)[0] + "\nmarginals(all)")
    steps = plans[0].steps
    for op in (plan.MATMUL, plan.SUM):
        assert (steps[steps[:, plan.OP] == op, plan.WORK] > contract._SHARED_WORK).any()


def test_plain_and_compiled_kernels_give_the_same_bits(monkeypatch):
    text = "var s[4, 4] : 1..4; use potts(s, 0.7); energy -sum([s[i, i] / i for i in 1..4]); energy 900 * s[1, 2]"
    answers = []
    for most in (float("inf"), -1):
        monkeypatch.setattr(jit, "allowance", jit.Allowance(most, most))
        answers.append(pgmlang.Session().run(f"{text}\n[logZ(), marginals(all), argmax(all), sample(5)]").value)
    assert answers[0] == answers[1]


@given(st.integers(0, 10**6))
def test_an_order_costs_what_it_says(seed):
    random = np.random.default_rng(seed)
    cards, stages = random.integers(2, 5, size=25), random.integers(2, size=25)
    groups = [random.permutation(25)[: random.integers(1, 4)] for _ in range(35)]
    scopes = Scopes(np.cumsum([0, *map(len, groups)]), np.concatenate(groups))
    found = order.search(cards, stages, scopes, threads=1)
    assert sorted(found.variables) == sorted(set(scopes.axes))
    assert (np.diff(stages[found.variables]) >= 0).all()
    cliques, cells = [set(group) for group in groups], 0
    for variable in found.variables:
        joined = set().union(*(clique for clique in cliques if variable in clique))
        cliques = [clique for clique in cliques if variable not in clique] + [joined - {variable}]
        cells += math.prod(cards[list(joined)].tolist())
    assert found.cells == cells


def test_a_grid_is_swept_and_matches_the_transfer_matrix(value):
    spins = 1 - 2 * (np.arange(1024)[:, None] >> np.arange(10) & 1)
    within = np.exp(0.4 * (spins[:, 1:] * spins[:, :-1]).sum(axis=1) + 0.1 * spins.sum(axis=1))
    between, vector, expected = np.exp(0.4 * spins @ spins.T), within, 0
    for _ in range(29):
        expected += np.log(vector.sum())
        vector = within * (between @ (vector / vector.sum()))
    assert_allclose(value("var s[30, 10] : spin; use ising(s, 0.4, 0.1); logZ()"), expected + np.log(vector.sum()))
    assert value("var s[20, 20] : spin; use ising(s, 0.4); explain(logZ())")["memory_bytes"] < 50e6


def test_a_long_chain_has_its_closed_form(value):
    chain = "var x[100000] : bit; P(x[1]) = [1, 0]; P(x[i] = 1 | x[i - 1]) = [0.1, 0.8] for i in 2..100000\n"
    assert_allclose(value(chain + "P(x[100000] = 1)"), 1 / 3)
    assert_allclose(value(chain + "logP(x = 0)"), 99999 * math.log(0.9))
    assert_allclose(value(chain + "marginals(all)")["x[5]"]["1"], (1 - 0.7**4) / 3)


def test_evidence_of_probability_ten_to_the_minus_ten_thousand(value):
    model = "var c, f[1000] : bit; P(c) = [0.5, 0.5]; P(f = 1 | c) = [1e-10, 1.001e-10]; observe(f = 1)\n"
    assert_allclose(value(model + "P(c = 1)"), 1 / (1 + 1.001**-1000))
    assert_allclose(value(model + "logZ()"), -10000 * math.log(10) + math.log((1 + 1.001**1000) / 2))


def test_a_state_that_seems_lost_comes_back(value):
    """Halfway along, state 1 is 1e-6000 times less likely than state 0; the second half restores it."""
    model = """
        var x[4000] : bit
        factor(x[i], x[i + 1]) = x[i] == x[i + 1] for i in 1..3999
        factor(x[i]) = if i <= 2000 then [1, 0.001] else [0.001, 1] for i in 1..4000
    """
    assert_allclose(value(model + '[marginals(all)["x[2000]"][1], P(x[1] = 1)]'), 0.5)


def test_many_wide_messages_do_not_wait_together(value):
    model = "var v[300], h[14] : bit; energy -0.2 * sin(i * j) * h[i] * v[j] for i in 1..14, j in 1..300\n"
    hidden = np.arange(2**14)[:, None] >> np.arange(14) & 1
    fields = hidden @ (0.2 * np.sin(np.outer(np.arange(1, 15), np.arange(1, 301))))
    assert_allclose(value(model + "logZ()"), np.logaddexp.reduce(np.logaddexp(0, fields).sum(axis=1)))
    assert value(model + "explain(logZ())")["memory_bytes"] < 5e6


def test_explain_bounds_the_memory_used_and_runs_nothing(monkeypatch):
    session = pgmlang.Session()
    session.run("var s[16, 16] : spin; use ising(s, 0.3); marginals(all)")
    tracemalloc.start()
    session.run("marginals(all | s[1, 1] = 1)")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    monkeypatch.delattr(Job, "run")
    assert 0.9 * peak < session.run("explain(marginals(all | s[1, 1] = 1))").value["memory_bytes"] < 1.1 * peak


@pytest.mark.parametrize("query", ["logZ()", "marginals(all)", "argmax(all)", "sample(1)", "P(s)", "sample(10^9)"])
def test_a_query_over_the_budget_is_refused_before_it_runs(query, refusal, monkeypatch):
    monkeypatch.delattr(Job, "run")
    report = refusal(f"var s[50, 50] : spin; use ising(s, 0.3); {query} using exact", memory="1MB")
    assert "would need" in report and "the budget is 1 MB" in report


def test_marginals_too_wide_together_are_found_apart(value):
    pairs = [(i, j) for i in range(1, 41) for j in range(1, i)]
    tables = "\n".join(f"P(c[{k}] = 1 | r[{i}], r[{j}]) = r[{i}] * r[{j}] / 2" for k, (i, j) in enumerate(pairs, 1))
    found = value(f"var r[40], c[{len(pairs)}] : bit; P(r = 1) = 0.4\n{tables}\nmarginals(all)")
    assert list(found)[38:42] == ["r[39]", "r[40]", "c[1]", "c[2]"]
    assert_allclose([row["1"] for row in found.values()], [0.4] * 40 + [0.08] * len(pairs))


def test_observed_neighbours_cut_a_site_off_from_a_grid_too_wide_to_solve(value):
    asked = "P(s[9, 9] = 1 | s[8, 9] = 1, s[10, 9] = 1, s[9, 8] = 1, s[9, 10] = -1)"
    assert_allclose(value(f"var s[80, 80] : spin; use ising(s, 0.3); {asked}"), 1 / (1 + math.exp(-1.2)))


def test_the_entropy_of_a_whole_model_needs_no_joint_table(value):
    chain = "var x[200] : bit; P(x[1]) = [0.5, 0.5]; P(x[i] | x[i - 1]) = [[0.9, 0.1], [0.1, 0.9]] for i in 2..200\n"
    step = -0.9 * math.log(0.9) - 0.1 * math.log(0.1)
    assert_allclose(value(chain + "entropy(all)"), math.log(2) + 199 * step)
    assert_allclose(value(chain + "entropy(all | x[1] = 1)"), 199 * step)


def test_a_plan_is_reused_for_other_values_of_the_same_evidence(monkeypatch):
    session = pgmlang.Session()
    session.run("var s[4, 4] : spin; use ising(s, 0.3)")
    up = session.run("P(s[1, 1] | s[4, 4] = 1)").value
    monkeypatch.delattr(order, "search")
    assert_allclose(session.run("P(s[1, 1] | s[4, 4] = -1)").value["-1"], up["1"])


def test_each_kernel_is_compiled_for_one_signature():
    """A second would keep users waiting again. This looks at all that the tests before it have run."""
    from pgmlang.engines.exact import graph, support, trace

    modules = (contract, graph, order, plan, support, trace)
    kernels = [k for module in modules for k in vars(module).values() if isinstance(k, jit.kernel)]
    assert [k.plain.__name__ for k in kernels if len(k.dispatcher.signatures) > 1] == []


GRID = "var s[9, 9] : spin; use ising(s, 0.3, 0.1); factor(s[1, 1], s[9, 9]) = [[0, 2], [3, 1]]; observe(s[5, 1] = 1)"


@pytest.mark.parametrize(
    "query",
    [
        "logZ()",
        "logP(s[5, 5], s[4, 7])",
        "[expect(s[5, 5] * s[5, 6]), entropy(all)]",
        "argmax(all).logP",
        "expect(s[4, _])",
    ],
)
def test_slices_add_up_to_the_whole(monkeypatch, query):
    def leaves(value):
        items = value.values() if isinstance(value, dict) else value
        return [leaf for item in items for leaf in leaves(item)] if isinstance(value, dict | list) else [value]

    whole = pgmlang.Session().run(f"{GRID}; {query}").value
    cuts = _cutting(monkeypatch)
    assert leaves(pgmlang.Session().run(f"{GRID}; {query}").value) == pytest.approx(leaves(whole), abs=1e-9)
    assert cuts and min(cuts) > 0


def test_draws_from_slices_have_the_right_means(monkeypatch):
    (session := pgmlang.Session()).run(GRID)
    means, cuts = np.array(session.run("expect(s)").value), _cutting(monkeypatch)
    drawn = session.run("sample(4000)").to_polars().to_numpy()
    assert cuts[0] and np.abs(drawn[:2000].mean(axis=0) - means.ravel()).max() < 0.1


def _cutting(monkeypatch):
    """Has every job sliced on two variables or more, and gives the number of cuts in each."""
    cuts = []

    def jobs(inquiry, run, planner, budget):
        job = inquiry.posterior.job(run.conditioned, run.goal, run.wanted, planner, budget)
        found = slicing.Sliced(job, [], [], job.cost)
        while len(found.cut) < 2:
            found = slicing.within(job, 0.98 * found.cost.memory_bytes, 1e12)
        cuts.append(len(found.cut))
        return [(run, found)]

    monkeypatch.setattr(Query, "_jobs", jobs)
    return cuts


def test_a_query_stays_within_the_memory_that_explain_gives():
    (session := pgmlang.Session(memory="6MB")).run("var s[19, 19] : spin; use ising(s, 0.3)")
    plan, whole = (
        session.run("explain(logZ())").value,
        pgmlang.Session().run("var s[19, 19] : spin; use ising(s, 0.3); logZ()"),
    )
    tracemalloc.start()
    found = session.run("logZ()")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "slices" in plan["why"] and peak <= plan["memory_bytes"] <= 6e6
    assert found.quality == "exact" and found.value == pytest.approx(whole.value, rel=1e-12)
