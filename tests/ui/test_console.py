"""The progress line, and the width of text."""

import io
import subprocess
import sys

import pytest

from pgmlang.errors import width
from pgmlang.ui import console


def reported(monkeypatch, is_terminal, times):
    """What is written when step i is reported at `times[i]`, and the line is then cleared."""
    stream, progress = io.StringIO(), console.Progress()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(console, "monotonic", iter(times).__next__)
    for step in range(len(times)):
        progress(f"step {step}")
    progress.clear()
    return stream.getvalue()


def test_a_terminal_gets_one_line_that_is_rewritten_and_then_wiped(monkeypatch):
    written = reported(monkeypatch, True, [5, 5.5, 6.1, 6.2, 6.4])
    assert [part for part in written.split("\r") if part] == ["step 2", "step 4", " " * len("step 4")]


def test_a_pipe_gets_a_line_now_and_then(monkeypatch):
    assert reported(monkeypatch, False, [5, 7, 16, 17, 27]) == "step 2\nstep 4\n"


@pytest.mark.parametrize(
    ("text", "cells"), [("rain", 4), ("\u65e5\u672c", 4), ("e\u0301", 1), ("\U0001f469\u200d\U0001f52c", 2)]
)
def test_width(text, cells):
    assert width(text) == cells


def test_a_short_run_loads_neither_library(tmp_path):
    (tmp_path / "m.pgm").write_text("var A : bit\nP(A) = [0.5, 0.5]\nP(A)")
    script = "import sys; from pgmlang.ui.cli import main; main(['run', 'm.pgm'], standalone_mode=False); print({'tqdm', 'wcwidth'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.endswith("set()\n")
