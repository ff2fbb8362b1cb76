"""Samplers on models with a mode that they seldom reach: each is within its error of a closed form, or refuses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import session_with
from transitions import lattice_gas, machine, needle, potts, three_spin

import pgmlang
from pgmlang.engines.approximate import driver

SHORT = {"ais": "temperatures = 200", "importance": "max_cells = 16, samples = 20000", "gibbs": "sweeps = 300"}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(driver, "WORK", 2e8)


def answers(case):
    """Each sampler's result or error, with the true value."""
    session = session_with(case.model)
    for query, exact in (("logZ()", case.log_z), (f"P({case.event})", case.chance)):
        for method in list(SHORT)[: 2 if query == "logZ()" else 3]:
            try:
                yield session.run(f"{query} using {method}({SHORT[method]})"), exact
            except pgmlang.Error as error:
                yield error, exact


@pytest.mark.parametrize(
    "case", [potts(6, 3, 0.5, 0.2), three_spin(8, -2), needle(6, 1), lattice_gas(8, 0.5, 1), machine(12, 0.4, 0)]
)
def test_where_chains_cross_between_the_modes_every_sampler_answers(case):
    session = session_with(case.model)
    assert_allclose(session.run(f"[logZ(), P({case.event})]").value, [case.log_z, case.chance])
    for found, exact in answers(case):
        assert abs(found.value - exact) < 4 * found.std_error + 1e-9


@pytest.mark.parametrize(
    "case", [potts(30, 20, 0.21), lattice_gas(30, 1, -2), machine(100, 0.8, 0), machine(100, 0.8, -3)]
)
def test_where_they_do_not_a_sampler_is_right_or_refuses(case):
    for found, exact in answers(case):
        if isinstance(found, pgmlang.Error):
            assert "gives no answer" in found.message
        else:
            assert abs(found.value - exact) < 4 * found.std_error + 1e-9


def test_a_likelihoods_error_spans_a_missed_mode():
    case = machine(80, 0.6, 2)
    session = session_with(case.model, d={f"x[{at}]": [0] for at in range(1, 81)})
    found = session.run("loglik(d) using ais(temperatures = 300)")
    assert found.diagnostics["unseen"] > 1 and abs(found.value["total"] + case.log_z) < 2 * found.std_error["total"]


def test_gibbs_notices_a_mode_with_the_same_mean(refusal):
    """Only the middle state attracts, so R-hat sees little."""
    model = "var s[30] : 1..3; energy -0.8 * (s[i] == 2 and s[j] == 2) for i in 1..30, j in 1..30 where i < j\n"
    assert "keep apart" in refusal(model + "energy 11 * (s[i] == 2) for i in 1..30; P(s[1] = 2) using gibbs")


def test_annealing_weighs_a_table_of_one_variable_with_four_states():
    model = "var A : 1..4; var B, C : 1..3; factor(A) = [1, 2, 3, 40]; factor(B, C) = [[1, 2, 3], [4, 5, 6], [7, 8, 9]]"
    found = session_with(model, d={"A": [1], "B": [1], "C": [1]}).run("loglik(d) using ais")
    assert abs(found.value["total"] + np.log(46 * 45)) < 4 * found.std_error["total"]
