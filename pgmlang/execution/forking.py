"""Knows whether Polars can run in this process: a forked child has its parent's thread pool, but not the threads."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

from pgmlang.errors import Error

_had_pool_at_fork = _has_dead_pool = False


def _has_pool() -> bool:
    """Whether Polars has started its threads. Only Linux tells; elsewhere, importing it counts."""
    if "polars" not in sys.modules:
        return False
    names = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(OSError):  # the thread has ended
            names.append(path.read_bytes())
    return not names or any(re.match(rb"polars-\d", name) for name in names)


def _before_fork() -> None:
    global _had_pool_at_fork
    _had_pool_at_fork = _has_pool()


def _in_child() -> None:
    global _has_dead_pool
    _has_dead_pool |= _had_pool_at_fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def require_polars() -> None:
    if _has_dead_pool:
        message = "a process that was forked after its parent read data or used Polars cannot read, bind or write data"
        hint = 'Polars would hang; start it with multiprocessing.get_context("spawn"), or read the data before the fork'
        raise Error(message, None, hint)
