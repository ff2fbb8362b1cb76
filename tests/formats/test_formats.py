"""BIF and UAI files, each dialect of one asymmetric network, and imports of programs."""

import gzip
import re

import pytest
from numpy.testing import assert_allclose

import pgmlang

# P(C = c1) = 0.7 * (0.5 * 0.1 + 0.3 * 0.2 + 0.2 * 0.3) + 0.3 * (0.5 * 0.7 + 0.3 * 0.9 + 0.2 * 0.4)
EXPECTED = 0.329
PLAIN = """network demo {
}
variable A {
  type discrete [ 2 ] { a0, a1 };
}
variable B {
  type discrete [ 3 ] { <5, 5-12, 12+ };
}
variable C {
  type discrete [ 2 ] { c0, c1 };
}
probability ( A ) {
  table 0.7, 0.3;
}
probability ( B ) {
  table 0.5, 0.3, 0.2;
}
probability ( C | A, B ) {
  (a0, <5) 0.9, 0.1;
  (a1, <5) 0.3, 0.7;
  (a0, 5-12) 0.8, 0.2;
  (a1, 5-12) 0.1, 0.9;
  (a1, 12+) 0.6, 0.4;
  (a0, 12+) 7e-1, 0.3;
}
"""
HEAD = PLAIN[: PLAIN.index("probability ( C")]
BIFS = {
    "plain": PLAIN,
    "table": HEAD + "probability (C | A, B) { table .9 .8 .7 .3 .1 .6 .1 .2 .3 .7 .9 .4; }",
    "overrides": HEAD
    + "probability (C|A,B) { (a0,<5) .9 .1; table .5 .8 .7 .3 .1 .6 .5 .2 .3 .7 .9 .4; default 1 0; }",
    "default": PLAIN.replace("(a0, <5)", "default").replace("table", "default"),
    "javabayes": re.sub(r"\b([ABC]|[ac][01])\b", r'"\1"', PLAIN)
    .replace("<5", '"a\\"; // )"')
    .replace(",", "")
    .replace("|", ""),
    "comments": "// 1, 2;\n" + PLAIN.replace("0.1;", "0.1; // (a1) 3\n /* } \n */"),
    "properties": PLAIN.replace(
        "{\n", '{\n property at = (1, 2) http://x;\n property "a; }" ;\n property open = "b"\n'
    ),
    "spaces in states": PLAIN.replace("5-12", "five to twelve"),
    "rounded": PLAIN.replace("0.7, 0.3;", "0.707, 0.303;", 1),
    "tables first": PLAIN[len(HEAD) :] + HEAD,
    "windows": "\ufeff" + PLAIN.replace("\n", "\r\n").replace("probability", "PROBABILITY"),
    "one line": PLAIN.replace("\n", ""),
}
UAI = "BAYES\n3\n3 2 2\n3\n1 1\n1 0 # B\n3 1 0 2\n\n2 0.7 0.3\n3\n.5 .3 .2\n12 .9 .1 .8 .2 .7 .3 .3 .7 .1 .9 .6 4e-1\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    with (gzip.open if name.endswith(".gz") else open)(name, "wb") as file:
        file.write(text.encode())
    return name


@pytest.mark.parametrize("dialect", BIFS)
@pytest.mark.parametrize("name", ["m.bif", "M.BIF.gz"])
def test_bif(dialect, name):
    assert_allclose(pgmlang.load(write(name, BIFS[dialect])).query("C").value["c1"], EXPECTED)


def test_a_finding_in_a_bif_is_pointed_out_and_not_applied():
    notes = []
    session = pgmlang.Session(on_note=notes.append)
    session.load(write("m.bif", PLAIN.replace("a1 };", 'a1 }; property "observed a1";')))
    assert "observe(`A` = a1)" in notes[0] and session.query("A").value["a1"] == 0.3


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("0.8, 0.2", "0.8, 0.3", 21, "sum to 1.1"),
        ("0.8, 0.2", "0.8, 0.1, 0.1", 21, "expected 2 numbers"),
        ("0.8, 0.2", "1.2, -0.2", 21, "-0.2 is not a probability"),
        ("0.8, 0.2", "0.8, nan", 21, "nan is not a probability"),
        ("0.8, 0.2;", "0.8, 0.2", 21, "ends with `;`"),
        ("(a0, 5-12)", "(a0, 5-13)", 21, "did you mean"),
        ("(a0, 5-12)", "(a0, <5)", 21, "twice"),
        ("(a0, 5-12)", "(a0)", 21, "names 1 state"),
        ("(a0, 5-12) 0.8, 0.2;", "", 18, "no row for A = a0 and B = 5-12"),
        ("(a0, 5-12) 0.8, 0.2;", "property function max;", 18, "noisy-MAX"),
        ("C | A, B", "C | A, D", 18, "no variable D"),
        ("[ 3 ]", "[ 4 ]", 7, "lists 3"),
        ("c0, c1", "c0, c0", 10, "twice"),
        ("variable C", "variable A", 9, "already"),
        ("probability ( B )", "probability ( A )", 15, "already"),
        ("discrete [ 2 ] { c0, c1 }", "continuous", 10, "type discrete"),
        ("( A ) {\n  table 0.7, 0.3", "( A | C ) {\n  default 0.7, 0.3", 18, "cycle"),
    ],
)
def test_a_wrong_bif(old, new, line, words):
    with pytest.raises(pgmlang.Error) as caught:
        pgmlang.load(write("m.bif", PLAIN.replace(old, new, 1)))
    assert f"m.bif:{line}:" in str(caught.value) and words in str(caught.value)


@pytest.mark.parametrize(
    ("name", "text"), [("m.bif", PLAIN), ("m.uai", UAI.replace("4e-1", "1").replace("BAYES", "MARKOV"))]
)
def test_no_truncated_file_gives_a_model(name, text):
    for length in range(len(text.rstrip())):
        with pytest.raises(pgmlang.Error, match=rf"{name}:\d+:\d+: error"):
            pgmlang.load(write(name, text[:length]))


def test_uai():
    model = pgmlang.load(write("m.uai.gz", UAI))
    assert_allclose([model.query("x2").value["1"], model.run("P(x1 = 1 | do(x2 = 1))").value], [EXPECTED, 0.3])


@pytest.mark.parametrize("kind", ["MARKOV", "BAYES"])
def test_uai_factors_are_not_normalised(kind):
    assert_allclose(pgmlang.load(write("m.uai", f"{kind} 2 2 3 2 1 0 0 2 1 4 1 7")).run("exp(logZ())").value, 5 * 3 * 7)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [("BAYES", "BAYS", "MARKOV or BAYES"), ("3 1 0 2", "3 1 0 3", "index"), ("3 1 0 2", "3 1 1 2", "twice"),
     ("12 .9", "11 .9", "should be 12"), (".9 .1", "-.9 .1", "not a weight"), (".9 .1", "1e-999 .1", "not a weight"),
     ("4e-1", "4e-1 5", "goes on")],
)  # fmt: skip
def test_a_wrong_uai(old, new, words):
    with pytest.raises(pgmlang.Error, match=words):
        pgmlang.load(write("m.uai", UAI.replace(old, new, 1)))


@pytest.mark.parametrize(
    ("text", "option", "expected"),
    [("2 1 1 0 2", "", 0.4), ("1\n2 1 1 0 2\n", "", 0.4), ("1\n1 0", "", 0.17), ("0", "", EXPECTED), ("1\n0", "", EXPECTED),
     ("2\n1 1 0\n2 1 1 0 2", ", sample = 2", 0.4)],
)  # fmt: skip
def test_uai_evidence(text, option, expected):
    model = pgmlang.load(write("m.uai", UAI))
    assert_allclose(model.run(f'observe("{write("m.evid", text)}"{option}); P(x2 = 1)').value, expected)


@pytest.mark.parametrize(
    ("text", "words"),
    [("2\n1 1 0\n2 1 1 0 2", "2 samples"), ("2 1 0 1 0", "both"), ("2 1 1 0", "neither"), ("", "neither"), ("1 1 2", "x1 = 2"), ("1 7 0", "x7")],
)  # fmt: skip
def test_wrong_uai_evidence(text, words):
    with pytest.raises(pgmlang.Error, match=words):
        pgmlang.load(write("m.uai", UAI)).run(f'observe("{write("m.evid", text)}")')


def test_imports_are_relative_quiet_and_read_once(tmp_path):
    (tmp_path / "parts").mkdir()
    write("parts/m.bif", PLAIN)
    write("parts/weigh.pgm", 'import "m.bif"\nfactor(A) = [1, 2]\nP(A)\nlet z = logZ()')
    write(
        "main.pgm",
        'var First : bit\nimport "parts/weigh.pgm"\nimport "./parts/weigh.pgm"\nimport "parts/m.bif"\nexp(z)',
    )
    assert_allclose([result.value for result in pgmlang.Session().stream(tmp_path / "main.pgm")], [1.3])


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [("m.pgm", "1".encode("utf-16"), "UTF-8"), ("m.bif.gz", b"plain", "cannot read"), ("m.txt", b"", "what kind"),
     ("m.bif.gz", gzip.compress(PLAIN.encode())[:-20], "cannot read"), ("m.bif", b"", "no variables")],
)  # fmt: skip
def test_an_unreadable_file(name, content, words, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(pgmlang.Error, match=words):
        pgmlang.load(name)
