"""Holds Ctrl-C back while it would do harm: inside Numba, where it can crash the process, and in an import."""

import _thread
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType
from typing import Any

_MOST_HELD = 3  # presses, after which the user is taken at their word


class _Shield(threading.local):
    is_up = False
    held = 0


_shield = _Shield()


def shielded(work: Callable[..., Any], *arguments: Any) -> Any:
    _shield.is_up = True
    try:
        return work(*arguments)
    finally:
        _shield.is_up = False
        if _shield.held:
            _shield.held = 0
            raise KeyboardInterrupt


@contextmanager
def handled() -> Iterator[None]:
    """Handle Ctrl-C within the block, unless the host program has set a handler."""
    retries: list[threading.Timer] = []

    def handle(_: int, frame: FrameType | None) -> None:
        if _shield.is_up and _shield.held + 1 < _MOST_HELD:
            _shield.held += 1
        elif any(caller.f_code.co_filename.startswith("<frozen importlib") for caller, _ in walk_stack(frame)):
            retries.append(threading.Timer(0.05, _thread.interrupt_main))
            retries[-1].start()
        else:
            raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        for retry in retries:
            retry.cancel()
        signal.signal(signal.SIGINT, signal.default_int_handler)
