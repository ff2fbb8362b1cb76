"""Damaged programs and model files give pgmlang.Error or an answer, and sizes past a limit are refused."""

import gzip
from pathlib import Path

import pytest
from fuzzing import KINDS, WORD, feed, seeds
from hypothesis import given, settings
from hypothesis import strategies as st

ODD = [
    b"0",
    b"-1",
    b"1e999",
    b"99999999999999999999",
    b"nan",
    b"all",
    b"_",
    b"[]",
    b"{}",
    b'""',
    b"``",
    b"\0",
    b"\xff",
    "²".encode(),
]


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_but_an_error_comes_out(kind, tmp_path):
    originals = [WORD.findall(seed) for seed in seeds(kind, tmp_path)]

    @settings(max_examples=5 * settings().max_examples)
    @given(st.sampled_from(originals), st.randoms(use_true_random=False))
    def check(original, random):
        words = list(original)
        for _ in range(random.randint(1, 3)):
            at = random.randrange(len(words) + 1)
            words[at : at + random.choice([0, 1, 1, 1, 3])] = random.choices(
                random.choice([original, ODD]), k=random.choice([0, 1, 1])
            )
        feed(kind, b"".join(words), tmp_path)

    check()


@pytest.mark.parametrize(
    "program",
    [
        "".join(f"template t{i}(x) {{ use t{i + 1}(x); use t{i + 1}(x) }}\n" for i in range(40))
        + "template t40(x) { energy x }; var A : bit; use t0(A)",
        "let a = {x: 1}\n" + "let a = {x: a, y: a}\n" * 60,
        "[[1] for j in 1..10^5] @ [[1 for i in 1..10^5]]",
        "[1 for i in 1..4000, j in 1..4000, k in 1..4000 where i < 0]",
        "1" + "+1" * 6_000_000,
        'import "large.bif.gz"',
        'read("large.csv.gz")',
    ],
    ids=["templates", "records", "product", "loops", "operators", "model", "row"],
)
def test_a_size_past_its_limit_is_refused(folder, refusal, program):
    for name in ("large.bif.gz", "large.csv.gz"):
        Path(name).write_bytes(gzip.compress(b"a" * 1_000_000) * 300)
    assert "past the limit of" in refusal(program)
