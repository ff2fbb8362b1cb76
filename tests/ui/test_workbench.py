"""Diagnosis, pictures, the report, the notebook, the REPL's commands and the formatter."""

import base64
import re
import signal
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from prompt_toolkit.document import Document
from pygments.lexers import get_lexer_by_name
from pygments.token import Keyword, Name

import pgmlang
from pgmlang.errors import Source
from pgmlang.execution import interrupts
from pgmlang.syntax.formatting import formatted
from pgmlang.syntax.parser import tokens_of
from pgmlang.ui.cli import main
from pgmlang.ui.completing import Words

ROOT = Path(__file__).parents[2]
HOSTILE = """var `<script>x</script>` : {"<5", "[bold]", "$a$ & \\\\N"}; latent 天气 : {晴, 雨}
P(天气) = [0.25, 0.75]; P(`<script>x</script>` | 天气) = [[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]]
"""
SCOPES = {"A": "A", "B": "B | A", "C": "C | A", "D": "D | B, C"}


def diamond(tables):
    session = pgmlang.Session()
    session.run("var A, C : bit; var B, D : 0..2")
    session.run("\n".join(f"P({SCOPES[name]}) = {cells.tolist()}" for name, cells in tables.items()))
    return session


def random_tables(seed):
    random = np.random.default_rng(seed)
    shapes = {"A": (2,), "B": (2, 3), "C": (2, 2), "D": (3, 2, 3)}
    tables = {name: random.dirichlet(np.full(shape[-1], 3), shape[:-1]) for name, shape in shapes.items()}
    tables["B"][0] = [0, 0.4, 0.6]
    return tables


@pytest.mark.parametrize("seed", range(3))
def test_sensitivity_equals_finite_differences(seed):
    tables, step, question = random_tables(seed), 1e-7, "(B = 1 | D = 2, C ~ [0.2, 0.7])"
    base, slopes = (diamond(tables).run(call + question).value for call in ("P", "sensitivity"))
    assert len(slopes) == 30 and np.all(np.diff(np.abs(list(slopes.values()))) < 1e-11)
    for key, slope in slopes.items():
        (name, state), *given = re.findall(r"(\w) = (\d)", key)
        cells, state = tables[name].copy(), int(state)
        row = cells[tuple(int(own) for _, own in given)]
        moved = row[state] + step
        row *= (1 - moved) / (1 - row[state])
        row[state] = moved
        assert slope == pytest.approx(
            (diamond(tables | {name: cells}).run("P" + question).value - base) / step, abs=1e-5
        )


def test_next_test_and_influence_equal_their_definitions():
    session = diamond(random_tables(0))
    ask = lambda text: session.run(text).value  # noqa: E731
    expected = {name: ask(f"information(A, {name} | C = 1)") / cost for name, cost in (("B", 50), ("D", 1))}
    found = ask("next_test(A, cost = {B: 50} | C = 1)")
    assert found == pytest.approx(expected) and list(found) == sorted(expected, key=expected.get, reverse=True)
    both = ask("P(A = 1 | C = 1, D > 0)")
    assert ask("observe(C = 1); influence(A = 1 | D > 0)") == pytest.approx(
        {"C = 1": both - ask("forget(all); P(A = 1 | D > 0)"), "D > 0": both - ask("P(A = 1 | C = 1)")}
    )


def words_in(svg):
    return {own.strip() for own in ElementTree.fromstring(svg).itertext()}


def test_names_stay_text_in_pictures(folder):
    pgmlang.Session().run(HOSTILE + 'draw(marginals(all), "a.svg"); draw(P(`<script>x</script>`), "b.svg")')
    assert words_in(Path("a.svg").read_bytes()) >= {"<script>x</script>", "<5", "[bold]", "$a$ & \\N", "天气", "75.0%"}
    assert words_in(Path("b.svg").read_bytes()) >= {
        f"<script>x</script> = {own}" for own in ("<5", "[bold]", "$a$ & \\N")
    }


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.pdf", b"%PDF"), ("a.dot", b"digraph")])
def test_each_kind_of_file(folder, name, start):
    pgmlang.Session().run(f'{HOSTILE}draw("{name}")')
    assert Path(name).read_bytes().startswith(start)


def test_an_rbm_is_two_plates_and_a_square(folder):
    pgmlang.Session().run('var v[784] : bit; use rbm(v, 500); draw("a.dot")')
    dot = Path("a.dot").read_text()
    assert [dot.count(part) for part in ("subgraph", "square", "dashed", "->")] == [2, 1, 1, 2]


def test_the_report_is_one_page_of_text_and_images(folder):
    Path("m.pgm").write_text(HOSTILE + "marginals(all)\nP(天气)\nsample(2)\n", encoding="utf-8")
    assert CliRunner().invoke(main, ["run", "m.pgm", "--report", "m.html"]).exit_code == 0
    page = Path("m.html").read_text(encoding="utf-8")
    assert "<script" not in page and "&lt;script&gt;x" in page and page.count("<section>") == 3
    sources = re.findall(r'(?:src|href)="([^"]*)"', page)
    assert len(sources) == 3 and all("晴" in base64.b64decode(own.split(",")[1]).decode() for own in sources[1:])


def test_the_notebook_cell(folder, monkeypatch):
    from IPython.core.interactiveshell import InteractiveShell
    from IPython.utils.capture import capture_output

    monkeypatch.setenv("IPYTHONDIR", str(folder))
    monkeypatch.setattr(InteractiveShell, "init_history", lambda shell: None)
    shell = InteractiveShell.instance()
    shell.run_line_magic("load_ext", "pgmlang")
    with capture_output() as captured:
        shell.run_cell_magic("pgm", "", HOSTILE + "P(天气)")
    page = captured.outputs[0].data["text/html"]
    assert "<td>0.75</td>" in page and "<img" in page and "<img" in shell.user_ns["pgm"]._repr_html_()
    for _ in range(2):
        shell.run_cell_magic("pgm", "", "var F : bit; factor(F) = [1, 3]")
    assert shell.user_ns["pgm"].run("P(F = 1)").value == 0.75


def test_pygments_knows_the_language():
    tokens = list(get_lexer_by_name("pgm").get_tokens("var P : bit; P(P)"))
    assert (Keyword, "var") in tokens and (Name, "P") in tokens and (Name.Builtin, "P") in tokens


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("margi", ["marginals("]),
        ("P(天", ["天气"]),
        ("P(A | 天气 = ", ["晴", "雨"]),
        ('P(`<script>x</script>` = "<', ['"<5"']),
        (":un", [":undo"]),
    ],
)
def test_completion(typed, offered):
    (session := pgmlang.Session()).run(HOSTILE)
    assert [own.text for own in Words(lambda: session, [":undo"]).get_completions(Document(typed), None)] == offered


def test_the_repls_commands(folder):
    Path("m.pgm").write_text("var A, B : bit; P(A) = [0.5, 0.5]; P(B = 1 | A) = [0.2, 0.6]")
    lines = [
        ":load m.pgm",
        "P(A) = [0.9, 0.1]",
        "let p = P(B = 1)",
        "observe(A = 1)",
        ":save s.pgm",
        "P(B = 1)",
        ":undo",
        "P(B = 1)",
    ]
    lines += [":reload", "P(B = 1)", ":reset", ":undo", "P(B = 1)", ":help fit"]
    done = CliRunner().invoke(main, ["repl"], input="\n".join(lines))
    assert done.exit_code == 0 and re.findall(r"\) = (\S+)", done.stdout) == ["0.6", "0.24", "0.4", "0.4"]
    assert "using em: " in done.stdout
    assert pgmlang.load("s.pgm").run("[p, P(B = 1)]").value == pytest.approx([0.24, 0.6])


def test_the_layout():
    messy = "var  A,B:{yes,no}#two\n\n\n\nP(C|A,B)={\nyes,no:[0.25,0.75]\n      no,_ :[1,0]  #rest\n}\nenergy - x[t - 1]*2 ^ -k\n"
    tidy = "var A, B : {yes, no}  #two\n\nP(C | A, B) = {\n  yes, no: [0.25, 0.75]\n  no,  _:  [1,    0]  #rest\n}\nenergy -x[t-1] * 2^-k\n"
    assert formatted(Source("m", messy)) == tidy


@given(st.sampled_from(sorted([*ROOT.glob("examples/*.pgm"), *ROOT.glob("stdlib/*.pgm")])), st.randoms())
def test_formatting_keeps_the_words_and_ignores_the_spaces(path, random):
    text = path.read_text(encoding="utf-8")
    tidy, spaced = formatted(Source("m", text)), text
    for token in reversed(tokens_of(text)):
        spaced = spaced[: token.start_pos] + " " * random.randrange(3) + spaced[token.start_pos :]
    assert formatted(Source("m", spaced)) == tidy == formatted(Source("m", tidy))
    assert "".join(tidy.split()) == "".join(text.split())


def test_a_picture_shows_the_evidence_that_its_numbers_rest_on(folder):
    pgmlang.Session().run(HOSTILE + 'observe(天气 = 晴); draw(marginals(all | 天气 = 雨), "a.svg")')
    assert "= 雨" in (words := words_in(Path("a.svg").read_bytes())) and "= 晴" not in words


def test_an_imap_is_drawn_as_itself(folder):
    pgmlang.Session().run('var A, B, C : bit; A, B -> C; draw(imap(undirected), "a.dot")')
    assert Path("a.dot").read_text().count("dir=none") == 3


def test_a_saved_session_has_the_same_data_in_any_folder(folder):
    Path("d.csv").write_text("A,n\n0,30\n1,20\n")
    Path("sub").mkdir()
    (session := pgmlang.Session()).run('var A : bit; P(A = 1) = 0.1; let d = read("d.csv", weight = "n")')
    session.run("let drawn = sample(200); let parts = split(d, 0.5); let parts = split(d, 0.5)")
    session.run("P(A = 1) = 0.9")
    session.save_program(Path("sub/s.pgm"))
    question = "[loglik(d), loglik(drawn), loglik(parts[2])]"
    assert pgmlang.load("sub/s.pgm").run(question).value == session.run(question).value


def test_ctrl_c_waits_until_compiled_code_has_returned():
    steps = []

    def work():
        signal.raise_signal(signal.SIGINT)
        steps.append("finished")

    with pytest.raises(KeyboardInterrupt), interrupts.handled():
        interrupts.shielded(work)
    assert steps == ["finished"] and signal.getsignal(signal.SIGINT) is signal.default_int_handler
