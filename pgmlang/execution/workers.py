"""Runs independent pieces of compiled work on several threads."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextvars import copy_context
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
    """The thread pool, keyed by process because a forked child has the pool without its threads."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(threads, thread_name_prefix="pgmlang")


def share(work: Callable[[Piece], Outcome], pieces: Sequence[Piece], threads: int, each: int = 1) -> Iterator[Outcome]:
    """`work` on every piece, in order. A thread takes `each` at a time, so that Ctrl-C is soon heard."""

    def stripe(some: Sequence[Piece]) -> list[Outcome]:
        return [work(piece) for piece in some]

    for first in range(0, len(pieces), threads * each):
        batch = pieces[first : first + threads * each]
        stripes = [batch[at::threads] for at in range(min(threads, len(batch)))]
        others = [_pool(threads - 1, os.getpid()).submit(copy_context().run, stripe, some) for some in stripes[1:]]
        outcomes = [stripe(stripes[0]), *(other.result() for other in others)]
        yield from (outcomes[at % threads][at // threads] for at in range(len(batch)))
