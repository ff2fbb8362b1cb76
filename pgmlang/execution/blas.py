"""Keeps BLAS to one thread while our own threads share the rows, as the two pools would spin against each other."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from threading import Lock
from typing import Any

_lock, _limits, _holders = Lock(), ExitStack(), list[None]()


@lru_cache(1)
def _controller(modules: int) -> Any:
    """An import may load another BLAS, so it is keyed by their number."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def serial_blas() -> Iterator[None]:
    """Keep BLAS to one thread within the block.

    The limit is the whole process's, so the last of the fits that overlap lifts it.
    """
    with _lock:
        _holders.append(None)
        _limits.enter_context(_controller(len(sys.modules)).limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _lock:
            _holders.pop()
            if not _holders:
                _limits.close()
