"""Data in pieces gives the answers of data in memory; long runs resume; and files are written whole."""

import gzip
import os
import signal
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import pgmlang
from pgmlang.data.stream import Stream
from pgmlang.execution import checkpoint

SMALL = "3MB"  # under which the files here are read in pieces
NETWORK = "var all from d; c1, c2 -> c3 -> c4 -> c5; c3 -> c6"
CLASSES = "var c[12] : {lo, mid, hi} columns c1..c12; use latent_class(c, 3)"
MIXTURE = "var x : vector(2) columns u, v; use gaussian_mixture(x, 2)"
REGRESSION = "input u, v : real; var b1 : bit; u, v -> b1"
RBM = "var y[12] : bit columns b1..b12; use rbm(y, 4)"


@pytest.fixture(scope="session")
def frame():
    random, size = np.random.default_rng(0), 20_000
    kind = np.sort(random.integers(3, size=size))
    tables = random.dirichlet(np.ones(3), (12, 3)).cumsum(axis=2)
    states = (random.random((12, size, 1)) > tables[:, kind]).sum(axis=2)
    holed = np.where(random.random(states.shape) < 0.1, "", np.array(["lo", "mid", "hi"])[states])
    reals = random.normal(size=(2, size)) + 4 * (kind == 0) + 1000
    columns = {f"c{at}": own for at, own in enumerate(holed, 1)} | {
        f"b{at}": own for at, own in enumerate(np.minimum(states, 1), 1)
    }
    return pl.DataFrame(columns | {"u": reals[0].round(4), "v": reals[1].round(4), "n": random.integers(3, size=size)})


@pytest.fixture
def file(folder, frame):
    frame.write_csv("d.csv", quote_style="never")


def opened(memory="4GB", source='"d.csv"', **options):
    (session := pgmlang.Session(memory=memory, on_note=lambda _: None, **options)).run(f"let d = read({source})")
    assert isinstance(session.run("d").data, Stream) == (memory == SMALL or "cluster" in options)
    return session


def numbers(value):
    if isinstance(value, dict | list):
        items = (
            [own for key, own in value.items() if key not in ("trace", "iterations")]
            if isinstance(value, dict)
            else value
        )
        return [leaf for item in items for leaf in numbers(item)]
    return [zlib.crc32(repr(value).encode()) if isinstance(value, str | bool | None) else value]


@pytest.mark.parametrize(
    "program",
    [
        f"{NETWORK}; [fit(d), loglik(d), score(d), marginals(all), d.rows, d[15000]]",
        f"{CLASSES}; [fit(d), P(class), loglik(d)]",
        f"{MIXTURE}; [fit(d), P(component)]",
        f"{MIXTURE}; [fit(d) using vb(restarts = 1), P(component)]",
        "var b1, b2, b3 : bit; b1 -> b2 -> b3; [fit(d), score(d), table(b3)]",
        f"{REGRESSION}; [fit(d).loglik, summary(), loglik(d), predict(d, b1)[15000]]",
        "var b1, b2, b3 : bit; b1 -- b2 -- b3; [fit(d).loglik, loglik(d)]",
    ],
)
def test_a_stream_gives_the_answers_of_data_in_memory(file, program):
    whole, streamed = (numbers(opened(memory, '"d.csv", weight = "n"').run(program).value) for memory in ("4GB", SMALL))
    assert streamed == pytest.approx(whole, rel=1e-7)


@pytest.mark.parametrize("extension", ["csv", "parquet", "xlsx"])
def test_predictions_are_written_a_piece_at_a_time(file, extension):
    found = []
    for memory in ("4GB", SMALL):
        opened(memory).run(f'{NETWORK}; let r = fit(d); write(predict(impute(d), c3), "{memory}.{extension}")')
        found.append(pgmlang.Session().run(f'read("{memory}.{extension}")').to_polars())
    assert found[0].drop("^P.*$").equals(found[1].drop("^P.*$"))
    np.testing.assert_allclose(found[0]["P(c3=hi)"], found[1]["P(c3=hi)"], atol=1e-7)


def test_an_rbm_learns_as_well_from_a_stream_of_sorted_rows(file, monkeypatch):
    monkeypatch.setattr("pgmlang.density.choice._BYTES_A_UNIT", 1000)
    monkeypatch.setattr("pgmlang.density.streamed._WINDOW_CELLS", 1)
    whole, streamed = opened(), opened(SMALL)
    ours, theirs = (
        own.run(f"{RBM}; let r = fit(d) using pcd(epochs = 20); loglik(d).per_row").value for own in (streamed, whole)
    )
    assert ours == pytest.approx(theirs, abs=0.02)
    streamed.run('save("rbm.pgm")')
    assert pgmlang.load("rbm.pgm").run('loglik(read("d.csv")).per_row').value == pytest.approx(ours, rel=1e-9)


@pytest.mark.parametrize("kind", ["parquet", "gzip", "utf-16", "title", "quotes", "two files", "no header"])
def test_files_as_people_save_them_read_the_same_in_pieces(folder, frame, kind):
    frame = frame.select("c1", "c2", "b1", "u", "v")
    text, source = frame.write_csv(quote_style="never"), '"d.csv"'
    if kind == "parquet":
        frame.write_parquet("d.parquet")
        source = '"d.parquet"'
    elif kind == "gzip":
        Path("d.csv.gz").write_bytes(gzip.compress(text.encode()))
        source = '"d.csv.gz"'
    elif kind == "utf-16":
        Path("d.csv").write_text(text.replace(",", "\t"), encoding="utf-16", newline="\r\n")
        source += ', encoding = "utf-16"'
    elif kind == "title":
        Path("d.csv").write_text(
            "\ufeffA survey\n\n" + text.replace(",", ";").replace(".", ",").replace("\nlo", "\n\nlo")
        )
    elif kind == "quotes":
        frame.with_columns(pl.col("c1") + '\n"x"').write_csv("d.csv")
    elif kind == "two files":
        frame[:9000].write_csv("d1.csv")
        frame[9000:].reverse().select(reversed(frame.columns)).write_csv("d2.csv")
        source = '"d*.csv"'
    else:
        frame.write_csv("d.csv", include_header=False)
        source += ", header = false"
    whole, streamed = (opened(memory, source).run("d") for memory in ("4GB", SMALL))
    assert streamed.to_polars().equals(whole.to_polars()) and streamed.value == whole.value
    assert [streamed.data.place(row) for row in range(0, 20_000, 999)] == [
        whole.data.place(row) for row in range(0, 20_000, 999)
    ]


@pytest.mark.parametrize(
    "files",
    [
        ["A,B\n" + "a,x\nb,y\n" * 30_000, "B,A\nx,a\ny,b\n"],
        ["A,B\n" + "a,x\nb,y\n" * 30_000 + ",\n" * 90_000, "A,B\n"],
        ["A,B\n" + "a,1.10\nb,2.0\n" * 30_000 + "a,1.2.3\n"],
        ["A,B\n" + "a,1.1\nb,2\n" * 30_000 + "a,1.10\nb,2\n" * 30_000],
        ["A,B\n" + "".join(f"a,{at}.50\n" for at in range(30_000)) + "b,007\n"],
        ["A;B\na;0,5\n" + "b;1,234\n" * 30_000],
        ["A;B\n" + "a;1.234\nb;2.345\n" * 30_000 + "a;1.234,5\n"],
        ["A;B;C\n" + "a;1.234;1\nb;2.345;2\n" * 30_000 + "a;1;0,5\n"],
        ["A;B\n" + "a;1,5\nb;2,5\n" * 30_000 + "a;1.5\nb;2.5\n" * 30_000],
        ["A;B\n" + "a;1,234\n" * 30_000],
        ["A,B\n" + "a,x\n" * 60_000, "A,C\na,x\n"],
    ],
    ids=range(11),
)
def test_what_shows_in_one_piece_holds_for_all(folder, files):
    def outcome(memory):
        try:
            session = opened(memory, '"d?.csv"')
            found = session.run('var A from d; let r = fit(d); write(predict(d, A), "out.csv"); [d[2], d[d.rows]]')
        except pgmlang.Error as error:
            return error.message
        return repr(found.value), zlib.crc32(Path("out.csv").read_bytes())

    for number, text in enumerate(files):
        Path(f"d{number}.csv").write_text(text)
    assert outcome(SMALL) == outcome("4GB")


@pytest.mark.parametrize(
    ("line", "model", "cause"),
    [
        ("lo,huge", "var A, B : {lo, hi}", "d.csv, row 40002, column B: huge is not a state"),
        ("lo", "", "d.csv, row 40002: it has 1 cell"),
        ("hi,hi", "var A, B : {lo, hi}; P(A) = [1, 0]", "the model makes d.csv, row 40002 impossible"),
    ],
)
def test_a_fault_deep_in_a_stream_has_its_row(folder, line, model, cause):
    Path("d.csv").write_text("A,B\n" + "lo,hi\n" * 40_000 + line + "\nlo,lo\n")
    with pytest.raises(pgmlang.Error, match=cause):
        opened(SMALL).run(f"{model}; fit(d)")


def test_a_call_that_needs_all_the_rows_says_so(file):
    with pytest.raises(pgmlang.Error, match="needs all 20,000 rows in memory"):
        opened(SMALL).run("split(d, 0.5)")


class Stop(BaseException):
    pass


def _stopping_at(count):
    def tell(text):
        calls.append(text)
        if len(calls) == count:
            raise Stop

    calls = []
    return tell, calls


@pytest.mark.parametrize(
    "program",
    [
        f"{MIXTURE}; [fit(d, OPTION) using em(restarts = 4), P(component)]",
        f"{RBM}; [fit(d, OPTION) using pcd(epochs = 8), W]",
        f"{RBM}; [fit(d, OPTION) using pseudolikelihood(iterations = 10), W]",
        "var c1, c2, c3 from d; c1 -- c2 -- c3; [fit(d, OPTION) using pcd(epochs = 4), P(c1, c2)]",
        "var b[12] : bit columns b1..b12; learn_edges(d, OPTION) using tabu",
    ],
)
def test_a_stopped_run_resumes_to_the_same_result(file, monkeypatch, program):
    monkeypatch.setattr(checkpoint, "_LEAST_PAUSE", 0)
    monkeypatch.setattr(checkpoint, "_PAUSE_PER_WRITE", 1 if "edges" in program else 0)
    tell, calls = _stopping_at(0)
    expected = opened(on_progress=tell).run(program.replace("OPTION", "seed = 0")).value
    program = program.replace("OPTION", 'checkpoint = "run.npz"')
    with pytest.raises(Stop):
        opened(on_progress=_stopping_at(2 * len(calls) // 3)[0]).run(program)
    assert len(np.load("run.npz", allow_pickle=False).files) > 1
    tell, resumed = _stopping_at(0)
    assert opened(on_progress=tell).run(program).value == expected
    assert len(resumed) < len(calls) or "edges" in program or "pseudo" in program


def test_a_checkpoint_refuses_another_run_and_harms_no_other_file(file, frame):
    call = 'fit(d, checkpoint = "run.npz")'
    opened().run(f"{MIXTURE}; {call}")
    frame[1:].write_csv("e.csv")
    Path("notes.txt").write_text("mine")
    for source, program, cause in [
        ('"d.csv"', f"{MIXTURE.replace('x, 2', 'x, 3')}; {call}", "another model"),
        ('"e.csv"', f"{MIXTURE}; {call}", "other data"),
        ('"d.csv"', f"{MIXTURE}; {call} using em(seed = 1)", "other options"),
        ('"d.csv"', f"{MIXTURE}; {call.replace('run.npz', 'notes.txt')}", "not a whole checkpoint"),
    ]:
        with pytest.raises(pgmlang.Error, match=cause):
            opened(source=source).run(program)
    assert Path("notes.txt").read_text() == "mine"


def test_a_killed_fit_resumes(file):
    Path("m.pgm").write_text(
        f'let d = read("d.csv"); {CLASSES}\nfit(d, checkpoint = "run.npz") using em(restarts = 1, iterations = 1500, tolerance = 0)'
    )
    child = subprocess.Popen([sys.executable, "-m", "pgmlang", "run", "m.pgm"], stdout=subprocess.DEVNULL)
    while child.poll() is None and not (Path("run.npz").exists() and Path("run.npz").stat().st_size > 5000):
        time.sleep(0.01)
    child.kill()
    assert child.wait() == -signal.SIGKILL
    resumed = pgmlang.Session().load("m.pgm").value
    Path("run.npz").unlink()
    assert resumed == pgmlang.Session().load("m.pgm").value


WRITES = [
    'save("old.pgm")',
    'save("old.bif")',
    *(f'write(sample(9000), "old.{kind}")' for kind in ("csv", "parquet", "xlsx")),
]


@pytest.mark.parametrize("statement", WRITES)
@pytest.mark.parametrize("fault", ["full", "kill"])
def test_the_old_file_stays_whole(folder, statement, fault):
    """A limit on the size of files stands in for a full disk."""
    (old := Path(statement.split('"')[1])).write_text("old")
    model = "var x : 1..2000; P(x) = " + str([0.0005] * 2000)
    trap = {
        "full": "resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))",
        "kill": "os.fsync = lambda _: os.kill(os.getpid(), 9)",
    }
    code = f"""import os, resource, pgmlang
(session := pgmlang.Session()).run({model!r} + "; sample(9000)")
{trap[fault]}
try: session.run({statement!r})
except pgmlang.Error as error: print(error.message)"""
    done = subprocess.run([sys.executable, "-Bc", code], capture_output=True, text=True)  # the limit would cut a .pyc
    assert old.read_text() == "old" and "Traceback" not in done.stderr
    assert done.returncode == -9 if fault == "kill" else "cannot write" in done.stdout and os.listdir() == [old.name]
