"""A method that is only registered takes part in the default choice and in `explain`."""

import subprocess
import sys

import pytest

import pgmlang
from pgmlang.engines.approximate.driver import Unreliable
from pgmlang.ir.answer import Answer
from pgmlang.methods import METHODS, Method, MethodPlan

TOO_WIDE = "var s[50], t[50] : bit; energy 0.001 * s[i] * t[j] for i in 1..50, j in 1..50"


@pytest.fixture
def session(monkeypatch):
    session = pgmlang.Session()
    session.run(TOO_WIDE)
    monkeypatch.setitem(METHODS, "logZ", dict(METHODS["logZ"]))
    return session


def test_a_preferred_method_is_explained_and_run(session):
    plan = MethodPlan("it knows", is_preferred=True)
    Method("logZ", "oracle", "", {}, lambda _: plan, lambda _: Answer(7.0, "oracle", "approximate"), rank=9)
    explained = session.run("explain(logZ())").value
    assert explained["method"] == "oracle" and explained["why"].count("it knows") == 1
    assert session.run("logZ()").value == 7


def test_an_unreliable_method_gives_way_to_the_next(session):
    def fail(_):
        raise Unreliable("it lost its way", "")

    Method("logZ", "lost", "", {}, lambda _: MethodPlan("first"), fail, rank=-2)
    Method(
        "logZ", "spare", "", {}, lambda _: MethodPlan("next"), lambda _: Answer(7.0, "spare", "approximate"), rank=-1
    )
    assert session.run("logZ()").method == "spare"


def test_an_exact_query_loads_no_query_methods_engine():
    late = [f"pgmlang.engines.approximate.{name}" for name in ("gibbs", "importance", "propagation", "bounds")]
    code = "import sys, pgmlang; pgmlang.Session().run('var a : bit; P(a = 1) = 0.2; P(a)')\n"
    code += f"assert not {{*{late}, 'pgmlang.structure.mcmc', 'numba'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
