"""Machine code is never stale, and is never a condition for running."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pgmlang

KERNEL = """
from pgmlang.execution.jit import kernel
from pgmlang.execution.middle import scaled

@kernel
def answer(x):
    return scaled(x)
"""
HELPER = """
from pgmlang.execution import far
from pgmlang.execution.jit import helper

@helper
def scaled(x):
    return far.SCALE * x
"""


@pytest.fixture
def package(tmp_path):
    """A copy of the package, with a kernel whose constant is two imports away."""
    folder = tmp_path / "pgmlang"
    shutil.copytree(Path(pgmlang.__file__).parent, folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name, text in {"near": KERNEL, "middle": HELPER, "far": "SCALE = 2"}.items():
        (folder / "execution" / f"{name}.py").write_text(text)
    return folder


def answer_and_compilations(package, cache):
    code = "from pgmlang.execution.near import answer as k; print(k.compiled(10), len(k.dispatcher.stats.cache_misses))"
    environment = os.environ | {"XDG_CACHE_HOME": str(cache), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run([sys.executable, "-c", code], cwd=package.parent, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr
    return tuple(map(int, done.stdout.split()))


def test_a_change_to_any_imported_file_compiles_again(package, tmp_path):
    assert answer_and_compilations(package, tmp_path / "cache") == (20, 1)
    assert answer_and_compilations(package, tmp_path / "cache") == (20, 0)
    (package / "execution" / "far.py").write_text("SCALE = 3")
    assert answer_and_compilations(package, tmp_path / "cache") == (30, 1)
    assert not list(package.rglob("*.nbi"))


def test_it_runs_where_nothing_can_be_written(package, tmp_path):
    (tmp_path / "file").write_text("")
    assert answer_and_compilations(package, tmp_path / "file" / "cache") == (20, 1)
