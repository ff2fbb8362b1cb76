"""Ordinary input, from every source, arrives unchanged or is refused with its cause."""

import datetime
import os
import shutil
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

import pgmlang
from pgmlang.data import pieces
from pgmlang.data.reading import Options
from pgmlang.data.stream import Stream
from pgmlang.data.survey import Survey

pytestmark = pytest.mark.usefixtures("folder")


def put(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def bound(frame, **options):
    (session := pgmlang.Session()).bind("d", frame, **options)
    return session.run("d").to_polars().to_dict(as_series=False)


def workbook(*cells):
    with xlsxwriter.Workbook("d.xlsx") as book:
        book.add_worksheet().write_column(0, 0, ["x", *cells])


def python(script):
    put("script.py", script)
    return subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("code", ["-99.9", -99.9, np.float32(-99.9), "-3.4028234663852886e38"])
def test_a_missing_code_matches_at_the_columns_precision(value, code):
    cells = np.array([0.1, float(code), 2.7], np.float32)
    frames = [pd.DataFrame({"x": cells}).astype(dtype) for dtype in ("float32", "Float32", "category")]
    for frame in (pl.DataFrame({"x": cells}), *frames):
        assert bound(frame, missing=[code]) == {"x": [0.1, None, 2.7]}
    pl.DataFrame({"x": cells}).write_parquet("d.parquet")
    assert value(f'read("d.parquet", missing = ["{code}"]).x') == [0.1, None, 2.7]


def test_decimals_keep_their_digits():
    frame = pl.DataFrame({"x": [Decimal("-99.9"), Decimal("1.1")], "id": [Decimal(10**18 + 1), Decimal(10**18 + 2)]})
    assert bound(frame, missing=[-99.9]) == {"x": [None, 1.1], "id": [str(10**18 + 1), str(10**18 + 2)]}


def test_a_workbooks_text_stays_text(value):
    workbook("1.10", "1.1", 1.1, "1.200", "007")
    assert value('read("d.xlsx").x') == ["1.10", "1.1", "1.1", "1.200", "007"]


@pytest.mark.parametrize("options", ["", ', decimal = ","', ', decimal = "."'])
def test_a_workbooks_numbers_stay_as_they_are(value, options):
    workbook(*(numbers := [1.234, 0.1234567890123456, -1e-12, 1.5e12, 3]))
    assert value(f'read("d.xlsx"{options}).x') == numbers


def test_a_number_beside_text_with_a_comma_is_no_thousand(value, refusal):
    workbook(1.234, "2,5", "3,5")
    assert value('read("d.xlsx", decimal = ",").x') == [1.234, 2.5, 3.5]
    assert "`decimal` sets the mark" in refusal('var x : real; fit(read("d.xlsx"))')


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("a/**/*.csv", [2, 3, 1]), ("a/**.csv", [2, 3, 1]), ("a/**", [2, 3, 1]), ("a/**/**/*.csv", [2, 3, 1]), ("a/*", [1]),
     ("run [1]/*.csv", [4]), ("*n [1]/d*", [4]), ("run [12]/*.csv", [7]), ("run [0-9]/d.csv", [5, 6]), ("run [2]/d.csv", None)],
)  # fmt: skip
def test_a_pattern_finds_each_of_its_files_once(value, refusal, pattern, expected):
    for number, place in enumerate(["a", "a/b", "a/b/x", "run [1]", "run 1", "run 2", "run [12]"], 1):
        put(f"{place}/d.csv", f"x\n{number}\n")
    Path("a/b/y").symlink_to("x")
    program = f'read("{pattern}").x'
    assert value(program) == expected if expected else "there is no file" in refusal(program)


@pytest.mark.parametrize("extension", ["csv", "parquet", "xlsx"])
def test_no_columns_name_is_a_pattern(extension):
    table = {"^x$": ["a", " b", None], "*": [1.5, 2.5, None], "x": ["=1", "it's", None], "^.*$": [1, 2, 3]}
    (session := pgmlang.Session()).bind("d", pd.DataFrame(table))
    session.run(f'write(d, "d.{extension}")')
    table["^x$"][1] = "b"
    assert session.run(f'read("d.{extension}")').to_polars().to_dict(as_series=False) == table


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_nor_is_it_in_a_stream(extension):
    table = {"^x$": ["a", "b"] * 20_000, "*": [1.5, 2.5] * 20_000, "x": ["it's", "c"] * 20_000}
    (session := pgmlang.Session()).bind("d", pd.DataFrame(table))
    session.run(f'write(d, "d.{extension}")')
    (small := pgmlang.Session(memory="1MB")).run(f'let d = read("d.{extension}"); write(d, "e.{extension}")')
    assert isinstance(small.run("d").data, Stream)
    assert session.run(f'read("e.{extension}")').to_polars().to_dict(as_series=False) == table


@pytest.mark.parametrize("name", ["d.csv", "d.parquet"])
def test_a_piece_is_read_from_a_copy_but_not_after_an_edit_of_the_same_size(name):
    frame, path = pl.DataFrame({"x": ["aaaa", "mmmm", "zzzz"]}), Path(name)
    frame.write_csv(path) if name == "d.csv" else frame.write_parquet(path, compression="uncompressed")
    (piece,), before = pieces.cut(path, 1000, Options(), print), path.stat()
    os.replace(shutil.copy(path, "copy"), path)
    assert pieces.load(piece, Options(), Survey()).column("x") == ["aaaa", "mmmm", "zzzz"]
    os.replace(shutil.copy(path, "copy"), path)
    path.write_bytes(path.read_bytes().replace(b"mmmm", b"nnnn"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(pgmlang.Error, match="has changed"):
        pieces.load(piece, Options(), Survey())


def test_a_checkpoint_tells_apart_two_readings_of_the_same_cells(value, refusal):
    put("d.csv", "x;y\n1.234;a\n2.345;b\n4.567;c\n")
    program = 'var x : real; fit(read("d.csv", decimal = "{}"), checkpoint = "c.npz")'
    value(program.format("."))
    assert "other data" in refusal(program.format(","))


def test_a_no_break_space_is_a_space(value):
    put("d.csv", "x\nNew York\nNew\u00a0York\nNew York\nRome\n")
    assert value('let d = read("d.csv"); var x from d; fit(d); P(x)') == {"New York": 0.75, "Rome": 0.25}


def test_accents_stored_apart_are_found_by_a_program(value):
    put("d.csv", "Cafe\u0301\nsi\u0301\nno\nno\nno\n")
    put("m.net", "node Cafe\u0301 { states = (si\u0301 no); } potential (Cafe\u0301) { data = (.25 .75); }")
    for model in ('let d = read("d.csv"); var all from d; fit(d)', 'import "m.net"'):
        assert value(f"{model}; P(Caf\u00e9 = s\u00ed)") == 0.25


def test_frames_of_every_ordinary_shape():
    class Cases(pd.DataFrame):
        pass

    frame = pd.DataFrame({"id": [7, 8], "x": ["a", "b"]})
    expected = frame.to_dict("list")
    for same in (Cases(frame), frame.set_index("id", drop=False), frame.set_index("id"), frame.set_index(["id", "x"])):
        assert bound(same) == expected
    odd = pd.DataFrame({1: [[1, 2], None], "b": [b"yes", b"\xff"], "c": [np.arange(2), {"k": 1}]})
    assert bound(odd) == {"1": ["[1, 2]", None], "b": ["yes", "\\xff"], "c": ["[0, 1]", "{'k': 1}"]}
    assert bound(pd.DataFrame({0: [2], 1: ["None"]}), weight=0, missing=None) == {"0": [2], "1": ["None"]}
    for names in ([1, "1"], ["1", "1"], ["1", "1 "]):
        with pytest.raises(pgmlang.Error, match="two columns named 1"):
            bound(pd.DataFrame([[0, 1]], columns=names))


NOON = datetime.datetime(2024, 1, 2, 12)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (pl.Series([1]), pl.Series([1.0, 2.5]), [1, 1, 2.5]),
        (pl.Series([0.1], dtype=pl.Float32), pl.Series([0.1]), [0.1, 0.1]),
        (pl.Series([None]), pl.Series([1.234]), [None, 1.234]),
        (pl.Series(["a"]), pl.Series([1.0]), ["a", "1"]),
        (pl.Series([b"yes"]), pl.Series(["no"], dtype=pl.Categorical), ["yes", "no"]),
        (pl.Series([[1, 2]]), pl.Series([True]), ["[1, 2]", "true"]),
        (pl.Series([NOON.date()]), pl.Series([3]), ["2024-01-02", "3"]),
        (pl.Series([NOON], dtype=pl.Datetime("ms")), pl.Series([NOON], dtype=pl.Datetime("ns")), [str(NOON)] * 2),
    ],
)
def test_parquet_parts_of_different_types(value, first, second, expected):
    for number, part in enumerate([first, second]):
        pl.DataFrame({"x": part}).write_parquet(f"{number}.parquet")
    assert value('read("*.parquet").x') == expected


def test_a_tilde_is_the_home_folder_in_every_path(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder / "home [1]"))
    put("home [1]/m.pgm", "var A : bit; P(A) = [0.25, 0.75]")
    put("home [1]/d.csv", "A\n0\n0\n1\n0\n")
    put("home [1]/e.evid", "1 0 1")
    assert pgmlang.Session().run('import "~/m.pgm"; P(A = 1)').value == 0.75
    session = pgmlang.load("~/m.pgm")
    session.run('let d = read("~/d*.csv"); fit(d, free = all, checkpoint = "~/c.npz")')
    session.run('save("~/n.uai"); write(d, "~/w.csv"); draw("~/g.svg")')
    session.save_program(Path("kept.pgm"))
    assert pgmlang.load("kept.pgm").run("[d.rows, P(A = 1)]").value == [4, 0.25]
    assert pgmlang.load("~/n.uai").run('observe("~/e.evid"); P(x0 = 1)').value == 1
    subprocess.run([sys.executable, "-m", "pgmlang", "convert", "~/m.pgm", "~/o.bif"], check=True)
    assert {"c.npz", "w.csv", "g.svg", "o.bif"} <= set(os.listdir("home [1]"))
    with pytest.raises(pgmlang.Error, match="there is no file ~nobody-at-all"):
        session.run('read("~nobody-at-all/d.csv")')


def test_a_piped_program_may_have_a_byte_order_mark():
    program = "var é : bit\r\nP(é) = [0.25, 0.75]\r\nP(é = 1)\r\n".encode("utf-8-sig")
    done = subprocess.run([sys.executable, "-m", "pgmlang"], input=program, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"") and b"= 0.75" in done.stdout


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.bif", '// é\nvariable A { type discrete [2] {no, yes}; property "é"; } probability (A) { table .7 .3; }'),
        ("m.net", '% é\nnode A { label = "é"; states = ("no" "yes"); } potential (A) { data = (.7 .3); }'),
    ],
)
def test_latin_1_may_stand_in_a_comment_but_not_in_a_name(name, text):
    put(name, text.encode("latin-1"))
    assert pgmlang.load(name).run("P(A = yes)").value == pytest.approx(0.3)
    for content in (text.replace("yes", "sí").encode("latin-1"), text.encode("utf-16")):
        put(name, content)
        with pytest.raises(pgmlang.Error, match="not UTF-8"):
            pgmlang.load(name)


@pytest.mark.parametrize(
    ("written", "states"),
    [("no yes ", ["no", "yes"]), ('no "a b"', ["no", "a b"]), ("[0;1[ [1;2] ", ["[0;1[", "[1;2]"]), ("<=5 6", ["<=5", "6"])],
)  # fmt: skip
def test_net_states_need_no_quotes(written, states):
    put("m.net", f"net {{ }} node A {{ states = ({written}); }} potential (A) {{ data = (30 10); }}")
    notes = []
    result = pgmlang.Session(on_note=notes.append).run('import "m.net"; P(A)')
    assert result.value == dict(zip(states, [0.75, 0.25], strict=True))
    assert len(notes) == 1 and "are scaled" in notes[0]


@pytest.mark.skipif(sys.platform != "linux", reason="only there is a fork the default")
def test_a_forked_child_works_or_says_why():
    put("d.csv", "x,y\n" + "a,1.5\nb,2\n" * 20_000)
    done = python("""
import os, signal, polars, pgmlang

def in_child(work):
    if not os.fork():
        signal.alarm(20)
        try:
            print(work(), flush=True)
        except pgmlang.Error as error:
            print("spawn" in error.hint, flush=True)
        os._exit(0)
    os.wait()

session, small = pgmlang.Session(), pgmlang.Session(memory="1MB")
in_child(lambda: session.run('read("d.csv").rows').value)
session.run('let d = read("d.csv")'), small.run('let d = read("d.csv")')
in_child(lambda: session.run('read("d.csv")'))
in_child(lambda: session.run('write(d, "e.csv")'))
in_child(lambda: session.bind("e", polars.DataFrame({"x": ["a"]})))
in_child(lambda: session.run("d").to_polars().height)
in_child(lambda: small.run("d[40000].x").value)
""")
    assert done.stdout.split() == ["40000", "True", "True", "True", "40000", "b"], done.stderr


def test_a_local_cluster_asks_for_a_main_guard():
    done = python('import pgmlang\npgmlang.Session(cluster="local", threads=1)')
    assert done.returncode and '__name__ == "__main__"' in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("dtype", [pl.Int8, pl.UInt8, pl.UInt64, pl.Int128])
def test_whole_numbers_of_any_width_read_as_their_text_does(dtype):
    cells, columns = pl.Series("A", [7, 0, 99, 7, 3]), []
    for kind in (dtype, pl.String):
        (session := pgmlang.Session()).bind("d", cells.cast(kind).to_frame(), missing=["99"])
        columns.append(session.run("var A from d; fit(d); [d.A, P(A)]").value)
    assert columns[0] == columns[1] == [[7, 0, None, 7, 3], {"0": 0.25, "3": 0.25, "7": 0.5}]
