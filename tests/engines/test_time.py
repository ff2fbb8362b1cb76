"""The scan against the unrolled model, and the unrolled model against one written out with arrays."""

import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracle import session_with

import pgmlang
from pgmlang.engines.rows import series

seeds = st.integers(0, 2**32)
few = settings(max_examples=25)


def dynamic_network(random):
    """Up to three series and a variable outside time, as declarations and as (head, cells) for steps 1 and t."""
    cards = dict(zip("gabc", random.integers(2, 4, 4).tolist(), strict=True))
    series = list("abc"[: random.integers(1, 4)])
    sparsity, tables = random.choice([0, 0.3]), []

    def table(child, parents):
        cells = random.random([cards[name[0]] for name in (*parents, child)])
        cells *= random.random(cells.shape) >= sparsity
        cells[..., 0] += cells.sum(axis=-1) == 0
        tables.append((child, parents, cells / cells.sum(axis=-1, keepdims=True)))

    table("g", [])
    for at, name in enumerate(series):
        now = [parent for parent in ["g", *(f"{other}[t]" for other in series[:at])] if random.random() < 0.5]
        before = [f"{other}[t-1]" for other in series if random.random() < 0.5]
        table(f"{name}[t]", before + now)
        if before:
            table(f"{name}[1]", [parent.replace("[t]", "[1]") for parent in now])
    declarations = f"var g : 1..{cards['g']}\n" + "\n".join(f"var {name}[t] : 1..{cards[name]}" for name in series)
    return series, declarations, tables


def head(child, parents):
    return f"P({child}{' | ' if parents else ''}{', '.join(parents)})"


class Case:
    def __init__(self, seed):
        random = self.random = np.random.default_rng(seed)
        self.series, self.declarations, self.tables = dynamic_network(random)
        self.text = f"time t\n{self.declarations}\n" + "\n".join(
            f"{head(c, p)} = {cells.tolist()}" for c, p, cells in self.tables
        )
        drawing = session_with(self.text)
        rates = dict(zip(["g", *self.series], random.choice([0, 0.3, 1], 4), strict=False))
        rates[self.series[-1]] = min(rates[self.series[-1]], 0.3)
        self.shown, self.runs = [name for name, rate in rates.items() if rate < 1], []
        for steps in random.integers(1, 9, random.integers(1, 4)):
            data = drawing.run(f"sample(1, steps = {steps})").data
            run = {
                name: [None if random.random() < rates[name] else cell for cell in data.column(name)]
                for name in self.shown
            }
            self.runs.append(run | ({"g": run["g"][:1] * steps} if "g" in run else {}))
        columns = {name: [cell for run in self.runs for cell in run[name]] for name in self.shown}
        ids = [at for at, run in enumerate(self.runs) for _ in run[self.series[-1]]]
        latent = "".join(f"\nlatent {name}" for name, rate in rates.items() if rate == 1)
        self.session = session_with(self.text + latent, d=columns | {"id": ids})

    def evidence(self, run, without=None, until=None):
        findings = [f"g = {run['g'][0] or '_'}"] if "g" in run and without != ("g", 0) else []
        for name in [name for name in run if name != "g"]:
            cells = [
                "_" if cell is None or (name, at) == without else str(cell) for at, cell in enumerate(run[name][:until])
            ]
            findings.append(f"{name} = [{', '.join(cells)}]")
        return ", ".join(findings)

    def ask(self, query):
        return self.session.run(query).value

    def steps(self):
        return [(run, at) for run in self.runs for at in range(len(run[self.series[-1]]))]


@few
@given(seeds)
def test_unrolling_equals_the_model_written_with_arrays(seed):
    case = Case(seed)
    own_first = {child[0] for child, _, _ in case.tables if "[1]" in child}
    loops = [f" for t in {1 + (child[0] in own_first)}..8" * ("[t]" in child) for child, _, _ in case.tables]
    tables = [f"{head(c, p)} = {cells.tolist()}{loop}" for (c, p, cells), loop in zip(case.tables, loops, strict=True)]
    written = session_with("\n".join([case.declarations.replace("[t]", "[8]"), *tables]))
    query = f"marginals(all | {case.series[0]}[8] ~ [0.2, 0.7, 0.4][1..{len(written.run('P(a[1])').value)}])"
    expected, found = written.run(query).value, case.ask(query)
    assert list(found) == list(expected)
    assert_allclose(
        [p for row in found.values() for p in row.values()],
        [p for row in expected.values() for p in row.values()],
        atol=1e-12,
    )


@pytest.mark.usefixtures("every_row_engine")
class TestAgainstUnrolling:
    @few
    @given(seeds)
    def test_loglik(self, seed):
        case = Case(seed)
        assert_allclose(
            case.ask("loglik(d).total"), sum(case.ask(f"logZ({case.evidence(run)})") for run in case.runs), atol=1e-9
        )

    @few
    @given(seed=seeds, is_filter=st.booleans())
    def test_smoothing_and_filtering(self, every_row_engine, seed, is_filter):
        case = Case(seed)
        name = case.random.choice(case.series if is_filter else ["g", *case.series])
        call = f"predict(d, {name}, own = true{', filter = true' * is_filter})"
        if (
            every_row_engine == "grounded"
            and name != "g"
            and (is_filter or any(cell for run in case.runs for cell in run.get(name, ())))
        ):
            with pytest.raises(pgmlang.Error, match="too large"):
                case.ask(call)
            return
        expected = [
            case.ask(
                f"P({name}{f'[{at + 1}]' * (name != 'g')} = 2 | {case.evidence(run, (name, at * (name != 'g')), at + 1 if is_filter else None)})"
            )
            for run, at in case.steps()
        ]
        assert_allclose(case.session.run(call).data.column(f"P({name}=2)"), expected, atol=1e-9)

    @few
    @given(seeds)
    def test_one_iteration(self, seed):
        case, expected = Case(seed), {}
        own_first = {child[0] for child, _, _ in case.tables if "[1]" in child}
        for child, parents, cells in case.tables:
            counts = np.zeros(cells.shape)
            for run, at in case.steps():
                if (at == 0) if "[t]" not in child else (at > 0 or child[0] not in own_first):
                    family = re.sub(r"\[t(-1)?\]", lambda step: f"[{at + (not step[1])}]", ", ".join([*parents, child]))  # noqa: B023
                    counts += np.array(
                        case.session.run(f"P({family} | {case.evidence(run)})").to_polars()["P"]
                    ).reshape(cells.shape)
            expected[child] = counts
        unseen = case.ask("fit(d, free = all) using em(iterations = 1, tolerance = 0)")["unseen"]
        declared = case.session._state.declared
        for variable, table in declared.learned.tables.items():
            counts = expected[name := declared.model.variables.name(variable)]
            totals = counts.sum(axis=-1, keepdims=True)
            if (name[0] == case.series[-1] and any(cell for run in case.runs for cell in run[name[0]])) or not any(
                f"P({name}" in row for row in unseen
            ):
                assert_allclose((table.values * totals)[totals[..., 0] > 0], counts[totals[..., 0] > 0], atol=1e-9)

    @few
    @given(seeds)
    def test_imputed_series_are_possible_and_keep_their_cells(self, seed):
        case = Case(seed)
        data = case.session.run("impute(d)").data
        for name in case.shown:
            given_cells = [run[name][at] for run, at in case.steps()]
            assert all(
                new is not None and old in (None, new) for old, new in zip(given_cells, data.column(name), strict=True)
            )


HMM = """
time t
var z[t] : 1..3
var x[t] : bit
P(z[1]) = [0.5, 0.3, 0.2]
P(z[t] | z[t-1]) = [[0.6, 0.4, 0], [0, 0.7, 0.3], [0.25, 0, 0.75]]
P(x[t] = 1 | z[t]) = [0.11, 0.53, 0.9]
"""


@pytest.mark.usefixtures("every_row_engine")
def test_viterbi_by_path_and_by_impute():
    seen = np.random.default_rng(1).integers(2, size=40).tolist()
    labels = [None] * 20 + [2] + [None] * 19
    session = session_with(HMM, d={"x": seen}, labelled={"x": seen, "z": labels})
    assert session.run("predict(d, z, path = true)").data.column("z_predicted") == list(
        session.run("argmax(z | x = d.x)").value["assignment"].values()
    )
    best = session.run("argmax(z | x = d.x, z = labelled.z)").value["assignment"]
    assert session.run("impute(labelled)").data.column("z") == list(best.values())


def test_a_state_that_underflows_from_both_ends_is_not_lost():
    model = "time t; latent z[t] : bit; var x[t] : bit; P(z[1]) = [0.5, 0.5]; z[t] := z[t-1]; P(x[t] = 1 | z[t]) = [0.01, 0.99]"
    session = session_with(model, d={"x": [0] * 200 + [1] * 401 + [0] * 200})
    assert_allclose(session.run("predict(d, z)").data.column("P(z=1)"), 0.99)
    assert_allclose(session.run("loglik(d).total").value, 400 * math.log(0.01 * 0.99) + math.log(0.5))


@pytest.mark.usefixtures("every_row_engine")
@pytest.mark.parametrize(
    "model",
    [
        "P(x[1] = 1) = 0.3; P(y[t] = 1 | x[t]) = [0.2, 0.6]; P(x[t] = 1 | x[t-1], y[t-1]) = noisy_or(0.8 * x[t-1], 0.3 * y[t-1], leak = 0.1)",
        "energy -0.7 * x[t] * x[t-1] + 0.3 * x[t] * y[t-1]",
        "factor(x[t], x[t-1]) = [[3, 1], [2, 5]]; P(y[t] = 1 | x[t]) = [0.2, 0.6]",
    ],
)
def test_circuits_and_undirected_chains(model):
    session = session_with(
        f"time t; var x[t], y[t] : bit; {model}",
        d={"x": [1, None, None, 0, 1], "y": [0, 1, None, 1, 1], "id": [1, 1, 1, 1, 2]},
    )
    expected = session.run("logP(x = [1, _, _, 0], y = [0, 1, _, 1]) + logP(x = [1], y = [1])").value
    assert_allclose(session.run("loglik(d).total").value, expected)


@pytest.mark.usefixtures("every_row_engine")
def test_gaussians_in_time_with_a_parent_a_step_before():
    model = """
        time t; latent z[t] : bit; var y[t] : real; var age : real
        P(z[1]) = [0.4, 0.6]; P(z[t] = 1 | z[t-1]) = [0.2, 0.7]; P(age) = normal(40, sd = 9)
        P(y[1] | z[1]) = normal(z[1], sd = 1); P(y[t] | z[t-1], z[t]) = normal(2 * z[t] - z[t-1], sd = 0.5 + z[t])
    """
    session = session_with(model, d={"y": [0.3, 2.2, None, -0.8, 0.1], "age": [None, 31.5, None, None, None]})
    assert_allclose(session.run("loglik(d).total").value, session.run("logZ(y = d.y, age = 31.5)").value)
    filled = session.run("impute(d)").data
    assert_allclose(filled.column("y")[2], session.run("expect(y[3] | y = d.y)").value)
    assert filled.column("age") == [31.5] * 5


def test_the_length_is_the_latest_step_named(value):
    assert list(value(HMM + "observe(x = [1, _, _]); marginals(z)")) == ["z[1]", "z[2]", "z[3]"]
    assert list(value(HMM + "observe(x[2] = 1); marginals(z | x[4] = 0)")) == ["z[1]", "z[2]", "z[3]", "z[4]"]
    assert list(value(HMM + "observe(x[5] = 1); forget(x); marginals(z)")) == ["z[1]"]
    assert value(HMM + "observe(x = [1, 1]); var other : bit; P(x[2] = 1)") == 1
    assert value(HMM + "sample(3, steps = 4 | z[2] = 2).z")[1::4] == [2, 2, 2]
    assert value(HMM + "P(z[3] = 3 | do(z[2] = 2), z[1] = 3)") == pytest.approx(0.3)


def test_an_hmm_is_recovered_from_its_own_samples_on_any_thread_count():
    truth = (
        HMM.replace("bit", "1..4")
        .replace(
            "[[0.6, 0.4, 0], [0, 0.7, 0.3], [0.25, 0, 0.75]]", "[[0.6, 0.3, 0.1], [0.1, 0.7, 0.2], [0.2, 0.05, 0.75]]"
        )
        .replace("P(x[t] = 1 | z[t]) = [0.11, 0.53, 0.9]", "P(x[t] | z[t]) = 0.1 + 0.6 * (x[t] == z[t])")
    )
    data, reports = session_with(truth).run("sample(2, steps = 30000)").data, []
    for threads in (1, 2):
        session = pgmlang.Session(threads=threads)
        session.bind("d", data)
        reports.append(session.run("time step; var x[step] : 1..4; use hmm(x, 3); fit(d) using em(restarts = 3)").value)
    assert reports[0] == reports[1] and reports[0]["converged"]
    assert_allclose(
        sorted(session.run("[P(state[2] = k | do(state[1] = k)) for k in 1..3]").value), [0.6, 0.7, 0.75], atol=0.02
    )


@pytest.mark.parametrize(("stay", "is_guessed"), [(0.6, True), (0.9999, False)])
def test_edges_of_chunks_are_guessed_only_where_the_chain_forgets(stay, is_guessed, monkeypatch):
    model = f"time t; var z[t], x[t] : bit; P(z[1] = 1) = 0.5; P(z[t] = 1 | z[t-1]) = [1 - {stay}, {stay}]; P(x[t] = 1 | z[t]) = [0.49, 0.51]"
    session, carried, carry = (
        session_with(model, d={"x": np.random.default_rng(0).integers(2, size=50_000)}),
        [],
        series._Pass._carry,
    )
    monkeypatch.setattr(series._Pass, "_carry", lambda *given: carried.append(carry(*given)))
    found = session.run("predict(d, z)").data.column("P(z=1)")
    assert bool(carried) != is_guessed
    assert_allclose(found, [row["1"] for row in session.run("marginals(z | x = d.x)").value.values()], rtol=1e-10)
