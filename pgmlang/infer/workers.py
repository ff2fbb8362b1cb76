"""Runs independent pieces of compiled work on several threads."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

Piece = TypeVar("Piece")
Outcome = TypeVar("Outcome")


def available_threads() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _pool(threads: int, process: int) -> "ThreadPoolExecutor":
    """Keyed by process, because a forked child has the pool without its threads."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(threads, thread_name_prefix="pgmlang")


def share(work: Callable[[Piece], Outcome], pieces: Sequence[Piece], threads: int) -> list[Outcome]:
    """`work` on each piece, in rounds of `threads`. The caller takes a piece, so Ctrl-C is soon heard."""
    outcomes = []
    for first in range(0, len(pieces), threads):
        others = [_pool(threads - 1, os.getpid()).submit(work, p) for p in pieces[first + 1 : first + threads]]
        outcomes += [work(pieces[first]), *(other.result() for other in others)]
    return outcomes
