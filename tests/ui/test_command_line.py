"""The installed command, in pipes and in a real pseudo-terminal."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pexpect
import pytest
from click.testing import CliRunner

from pgmlang.execution import jit
from pgmlang.ui.cli import main

ASIA = Path(__file__).parents[2] / "examples" / "asia.pgm"
MODEL = "const p = 0.25\nvar A : {yes, no}\nP(A) = [p, 1 - p]\nP(A)\n"


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jit, "allowance", jit.Allowance())
    Path("m.pgm").write_text(MODEL)
    return lambda *arguments, **options: CliRunner().invoke(main, arguments, catch_exceptions=False, **options)


def test_plain_text_in_a_pipe(command):
    done = command("run", "m.pgm", "-e", "logP(A = yes)", "-e", "P(A = no | A)")
    assert done.stdout == (
        "P(A)  [exact]\n  A    P\n  yes  0.25\n  no   0.75\n\nlogP(A = yes) = -1.38629  [exact]\n\n"
        "P(A = no | A)  [exact]\n  A    P\n  yes  0\n  no   1\n"
    )


def test_json_and_options(command):
    options = ["--json", "--set", "p=1/2", "--seed", "3", "--threads", "1", "--memory", "10 MiB"]
    first, second = map(json.loads, command("run", "m.pgm", "-e", "log(0)", *options).stdout.splitlines())
    assert list(first) == ["line", "source", "value", "method", "quality", "seconds"]
    assert list(first.values())[:5] == [4, "P(A)", {"yes": 0.5, "no": 0.5}, "exact", "exact"]
    assert second["value"] == "-inf"


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["-e", "P(B)"], 1, "-e:1:3: error"),
        (["--set", "p=abc"], 1, "m.pgm:3:"),
        (["--memory", "100"], 1, "memory"),
        (["--set", "q=1"], 2, "no const q"),
        (["--set", "p"], 2, "NAME=VALUE"),
        (["--set", "p=[1,"], 2, "never closed"),
        (["--memory", "lots"], 2, "4GB"),
        (["--threads", "0"], 2, "--threads"),
    ],
)
def test_statuses(command, arguments, status, words):
    done = command("run", "m.pgm", *arguments)
    assert (done.exit_code, done.stdout) == (status, "") and words in done.stderr


def test_results_before_a_failure_are_printed(command):
    done = command("run", "m.pgm", "-e", "assert P(A = yes) > 0.5")
    assert done.exit_code == 1 and "0.75" in done.stdout and "is 0.25" in done.stderr


def test_check_reports_every_file_and_runs_nothing(command):
    Path("m.pgm").write_text(MODEL + "assert 1 > 2\n")
    Path("bad.pgm").write_text(MODEL + "P(B)\nP(A = maybe)\nvar C : bit\nP(C)\n")
    done = command("check", "bad.pgm", "m.pgm")
    assert (done.exit_code, done.stdout) == (1, "m.pgm: ok\n")
    assert re.findall(r"bad.pgm:(\d+):\d+: error", done.stderr) == ["5", "6", "8"]


def test_users_text_cannot_drive_the_terminal(command):
    Path("m.pgm").write_text('var A : {"\\u001b[2J", "[bold]"}\nP(A) = [0.5, 0.5]\nP(A)\n')
    done = command("run", "m.pgm", "-e", "P(A) # \x1b[2J", color=True)
    assert "\\x1b[2J" in done.stdout and "[bold]" in done.stdout and "\x1b" not in done.stdout
    assert "\x1b[2J" not in command("run", "m.pgm", "-e", "P(`\x1b[2J`)", color=True).stderr


def test_piped_repl_goes_on_after_an_error(command):
    done = command(
        "repl", "m.pgm", input="P(B)\nP(A) = {\n yes: 0.5\n no: 0.5\n}\nif P(A = no) > 0.6\nthen 1 else 2\nP(C)"
    )
    assert done.exit_code == 1 and done.stdout.endswith("else 2 = 2  [exact]\n")
    assert "<stdin>:1:3" in done.stderr and "<stdin>:8:3" in done.stderr


def python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=os.environ | environment)


def test_a_small_model_never_loads_the_compiler():
    run = f"from pgmlang.ui.cli import main; main(['run', {str(ASIA)!r}], standalone_mode=False)"
    done = python(
        f"{run}; import sys; assert not {{'numba', 'prompt_toolkit', 'polars', 'scipy', 'networkx', 'matplotlib', 'distributed'}} & set(sys.modules)"
    )
    assert done.returncode == 0 and "0.621253" in done.stdout


def test_compiling_is_announced_only_when_it_happens(tmp_path):
    code = "import pgmlang; pgmlang.Session().run('var x[9999] : bit; logZ(x = 1)')"
    assert "compiling" in python(code, XDG_CACHE_HOME=str(tmp_path)).stderr
    assert "compiling" not in python(code, XDG_CACHE_HOME=str(tmp_path)).stderr


def test_the_repl_in_a_terminal(tmp_path):
    environment = os.environ | {"XDG_STATE_HOME": str(tmp_path), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}

    def start():
        child = pexpect.spawn(sys.executable, ["-m", "pgmlang"], env=environment, encoding="utf-8", timeout=120)
        child.expect("pgm>")
        return child

    def enter(keys, *expected):
        child.send(keys)
        for text in (*expected, "\x1b[?2004h"):  # the prompt turns bracketed paste on when it is ready
            child.expect_exact(text)

    child = start()
    enter("var A : {yes, no}\r")
    enter("P(A) = {\ryes: 0.25\rno: 0.75\r}\r")
    enter("P(B)\r", "B is not defined")
    enter("half a line\x03")
    enter("P(A)\r", "0.25", "██████")
    enter("const p = 0.125\x1b\r2 * p\r", "0.25")
    child.send("[P(A = yes) for i in 1..10^6]\r")
    child.expect_exact("\x1b[?2004l")
    child.expect(pexpect.TIMEOUT, timeout=1)
    enter("\x03", "changed nothing")
    enter("1000 * P(A = no)\r", "750")
    child.sendeof()
    child.expect(pexpect.EOF)
    assert child.wait() == 0

    child = start()
    child.send("\x1b[A")
    child.expect_exact("1000")
    child.close(force=True)


def test_the_repl_completes_colours_and_shows_its_evidence(tmp_path):
    environment = os.environ | {"XDG_STATE_HOME": str(tmp_path), "TERM": "xterm-256color"}
    child = pexpect.spawn(sys.executable, ["-m", "pgmlang", "repl", str(ASIA)], env=environment, encoding="utf-8")

    def prompt_shows(status):
        child.expect_exact("\x1b[6n")  # it asks where the cursor is, to place the status line
        child.send("\x1b[1;1R")
        child.expect_exact(status)

    prompt_shows("Xray = abnormal")
    for keys, echo in (("obs\t", "erve"), ("Smo\t", "ker"), (" = y\t", "es"), (")", ")")):
        child.send(keys)
        child.expect_exact(echo)
    child.send("\r")
    prompt_shows("Smoker = yes")
    child.send("let")
    child.expect(r"\x1b\[0;38;5;\d+;1mlet")
    child.close(force=True)
