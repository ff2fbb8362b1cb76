"""Summaries, tables and params as they are printed, drawn and written."""

import json

import numpy as np
import polars as pl
import pytest
from pygments.token import Keyword, Name

import pgmlang
from pgmlang.pictures.tables import rounded
from pgmlang.ui.lexer import PgmLexer
from pgmlang.ui.render import render

ODD = "=<b>$x$"
GROUPS = f'input x : real; input g : {{a, "{ODD}"}}; var y : real\n'
EFFECTS = GROUPS + "param e[g], w[g, 2] = 0\nP(y | g) = normal(e[g], sd = 1)"


@pytest.fixture
def frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    x, noise, other = random.normal(size=(3, 200))
    return pl.DataFrame({"x": x, "g": ["a", ODD] * 100, "y": 1 + 2 * x + noise, "z": noise + other})


def fitted(model, frame):
    session = pgmlang.Session(on_note=lambda text: None)
    session.bind("d", frame)
    session.run(f"{model}\nfit(d)")
    return session


def lines(session, query):
    return render(session.run(query), False).splitlines()[1:]


def words(session, query):
    return [line.split() for line in lines(session, query)]


@pytest.mark.parametrize(
    ("number", "error", "text"),
    [
        (1.23456, 0.0846, "1.235"),
        (1.23456, 0.0999, "1.23"),
        (-0.0001, 0.5, "0.00"),
        (123456.7, 2500, "123457"),
        (3.14159e-12, 2.5e-14, "3.142e-12"),
        (1e9 + 0.123, 0.5, "1000000000.12"),
        (3e-12, None, "0"),
        (1 - 3e-12, None, "1"),
        (None, None, "-"),
    ],
)
def test_a_number_has_the_digits_that_its_error_supports(number, error, text):
    assert rounded(number, error) == text


def test_a_summary_is_an_aligned_table():
    rows = pl.DataFrame({"g": ["a"] * 100 + ["b"] * 5, "c": [0] * 20 + [1] * 85})
    session = fitted("input g : {a, b, unseen}; var c : bit; g -> c", rows)
    printed = lines(session, "summary()")
    assert printed[0] == "  name                   estimate  std_error    low   high"
    assert printed[1] == "  P(c = 0 | g = a)          0.200      0.040  0.133  0.290"  # sqrt(0.2 * 0.8 / 100)
    assert printed[3] == "  P(c = 0 | g = b)          0          -      -      -"
    assert printed[5] == "  P(c = 0 | g = unseen)  no data"
    assert words(session, "table(c)") == [
        ["c"], ["g", "0", "1"], ["a", "0.2", "0.8"], ["b", "0", "1"], ["unseen", "no", "data"]
    ]  # fmt: skip
    assert "no data" in session.run("table(c)")._repr_html_()


def test_a_written_table_keeps_its_small_cells_and_a_wide_one_runs_down():
    session = pgmlang.Session()
    session.run("var c : bit; P(c = 1) = 3e-12; var k : 1..20; P(k) = [0.05 for i in 1..20]")
    assert words(session, "table(c)")[-1][-1] == "3e-12"
    assert words(session, "table(k)") == [["k", "table"], *([str(k), "0.05"] for k in range(1, 21))]


def test_params_show_the_states_of_their_axes(frame):
    session = fitted(EFFECTS, frame)
    assert [row[0] for row in words(session, "e")] == ["a", ODD]
    assert words(session, "w") == [["1", "2"], ["a", "0", "0"], [ODD, "0", "0"]]
    assert [row[0] for row in words(session, "summary(exp(-e))")] == ["name", "exp(-e)[a]", f"exp(-e)[{ODD}]"]
    assert [row[0] for row in words(session, "summary(2 * e)")] == ["name", "a", ODD]
    mean = frame.filter(g="a")["y"].mean()
    assert words(session, "summary(e[a])")[1][:3] == ["e[a]", f"{mean:.2f}", "0.10"]
    assert json.loads(session.run("summary(e)").to_json())["value"][0]["estimate"] == pytest.approx(mean)


@pytest.mark.parametrize("query", ["summary()", "summary(e)"])
def test_a_summary_is_written_and_drawn_with_its_names_as_text(frame, tmp_path, query):
    session = fitted(EFFECTS, frame)
    result, means = session.run(query), frame.group_by("g", maintain_order=True).mean()["y"].to_list()
    tables = [result.to_polars(), pl.DataFrame(result.to_pandas().to_dict("list"))]
    for extension in ("csv", "xlsx", "parquet"):
        tables.append(session.run(f'write({query}, "s.{extension}"); read("s.{extension}")').to_polars())
    for table in tables:
        assert table.columns == ["name", "estimate", "std_error", "low", "high"]
        assert table["name"].to_list()[:2] == ["e[a]", f"e[{ODD}]"]
        assert table["estimate"].to_list()[:2] == pytest.approx(means)
    session.run(f'draw({query}, "s.svg")')
    for markup in ((tmp_path / "s.svg").read_text(), result._repr_html_()):
        assert ">e[=&lt;b&gt;$x$]<" in markup and "<b>" not in markup


def test_a_linear_table_lists_its_coefficients(frame):
    table = fitted(GROUPS + "x, g -> y", frame).run("table(y)").value
    x, y = frame.filter(g="a").select("x", "y").to_numpy().T
    slope, intercept = np.polyfit(x, y, 1)
    sd = np.std(y - intercept - slope * x)
    assert table["a"] == pytest.approx({"intercept of y": intercept, "slope of y on x": slope, "sd of y": sd}, rel=1e-5)
    table = fitted("input x : real; var v : vector(2) columns y, z; x -> v", frame).run("table(v)").value
    x, v = frame["x"].to_numpy(), frame.select("y", "z").to_numpy()
    slopes, intercepts = np.polyfit(x, v, 1)
    assert table["cov"] == pytest.approx(np.cov((v - intercepts - x[:, None] * slopes).T, ddof=0), rel=1e-4)


def test_a_model_with_inputs_is_drawn(frame, tmp_path):
    session = fitted(GROUPS + "x, g -> y", frame)
    session.run('draw("m.dot"); draw(d, "d.svg")')
    assert (tmp_path / "m.dot").read_text().count("shape=box") == 2 and ">y<" in (tmp_path / "d.svg").read_text()
    pgmlang.Session().run('var y : real; P(y) = cauchy(0, scale = 1); draw(marginals(y), "c.dot")')
    assert "no mean" in (tmp_path / "c.dot").read_text()


def test_inputs_stay_given(value, refusal, frame):
    fork = "input x, u : real; var a, b : bit; P(a = 1 | x) = sigmoid(x); P(b = 1 | x, a) = sigmoid(x + a)\n"
    expit = lambda score: 1 / (1 + np.exp(-score))  # noqa: E731
    change = expit(2) - (expit(1) * expit(2) + expit(-1) * expit(1))
    assert value(fork + "influence(b = 1 | x = 1, a = 1)") == pytest.approx({"a = 1": change})
    assert value(fork + "sensitivity(b = 1 | x = 1)") == {}
    assert value("input x : real; var a, b : bit; x -> a; x -> b; independent(a, b)")
    assert not value(fork + "independent(x, b | a)")
    assert "how its inputs depend" in refusal(fork + "independent(x, u)")
    assert "numeric parents" in refusal(fork + "table(a)")
    assert "cannot hold the input g" in refusal('input g : bit; var c : bit; P(c = 1 | g) = [0.2, 0.7]; save("m.bif")')
    bound = value("input x : real; var c : bit; energy x * c; elbo({c: [0.5, 0.5]} | x = 1)")["elbo"]
    assert bound == pytest.approx(np.log(2) + np.log(expit(1) * expit(-1)) / 2)


def test_input_is_a_keyword_only_where_it_declares():
    kinds = [kind for kind, text in PgmLexer().get_tokens("input x : real\nP(input | input = 1)") if text == "input"]
    assert kinds == [Keyword, Name, Name]


def test_a_huge_cost_is_printed_in_brief():
    result = pgmlang.Result({"operations": 10**300}, "explain(P(x))", 1, 0.0)
    assert render(result, False).endswith("1e+300") and "1e+300" in result._repr_html_()


def test_a_series_has_a_table_for_its_first_step_and_one_for_the_rest():
    session = pgmlang.Session()
    session.run("time t; var z[t] : bit; P(z[1] = 1) = 0.25; P(z[t] = 1 | z[t-1]) = [0.5, 0.75]")
    assert sorted(render(session.run("table(z)"), False, with_source=False).split("\n\n")) == [
        "          z[t]\n  z[t-1]     0     1\n  0       0.5   0.5\n  1       0.25  0.75",
        "  z[1]\n     0     1\n  0.75  0.25",
    ]
