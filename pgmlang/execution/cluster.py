"""Runs tasks on Dask. All that a worker holds is the result of a task, so what a dead one held is made again."""

from __future__ import annotations

import atexit
import logging
import signal
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from time import monotonic
from typing import Any, TypeVar

from pgmlang.errors import Error
from pgmlang.execution.executor import Executor, itself, quiet

T = TypeVar("T")
_IN_FLIGHT = 8  # tasks for each thread of the cluster
_PATIENCE = 60  # seconds without a worker


@dataclass
class _Opaque:
    """Dask looks inside tuples and lists for tasks of its own."""

    value: Any


def _run(work: _Opaque, *arguments: _Opaque) -> _Opaque | Error:
    """A fault in the user's data is a result, lest the worker log it as a crash."""
    for argument in arguments:
        if isinstance(argument, Error):
            return argument
    try:
        return _Opaque(work.value(*(argument.value for argument in arguments)))
    except Error as error:
        return error.with_traceback(None)


def _ignore_interrupts() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _gone() -> Error:
    return Error("the cluster's scheduler has gone", None, "start it again, and then a new session")


class Cluster(Executor):
    is_remote = True

    def __init__(self, address: str, threads: int) -> None:
        try:
            import distributed
        except ImportError:
            raise Error("a cluster needs Dask", None, 'in a clone of pgmlang: pip install ".[cluster]"') from None
        with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
            logs = [logging.getLogger(name) for name in ("distributed", "distributed.client")]
            for log in logs:
                stack.callback(log.setLevel, log.level)
            try:
                place = stack.enter_context(_on_loopback(threads)) if address == "local" else address
                self._client = distributed.Client(place, timeout=10, set_as_default=False)
            except (OSError, ValueError, RuntimeError) as fault:
                hint = "give the address that `dask scheduler` prints, or local"
                raise Error(f"cannot reach the cluster {address}: {fault}", None, hint) from None
            stack.callback(self._client.close)
            for log in logs:  # their tracebacks tell of faults that we report, or recover from
                log.setLevel(logging.CRITICAL)
            if address == "local":  # a terminal sends Ctrl-C to the workers too
                self._client.run(_ignore_interrupts)
            self._open = stack.pop_all()
        atexit.register(self.close)

    def _submit(self, work: Callable[..., Any], *arguments: Any) -> Any:
        from distributed import Future

        if self._client.status != "running":
            raise _gone()
        wrapped = (own if isinstance(own, Future) else _Opaque(own) for own in (work, *arguments))
        with warnings.catch_warnings(action="ignore"):  # that a task is large
            return self._client.submit(_run, *wrapped, pure=False)

    def _result(self, future: Any) -> Any:
        last_seen = monotonic()
        while True:
            try:
                found = future.result(timeout=2)
                break
            except TimeoutError:
                last_seen = monotonic() if self._threads() else last_seen
                if monotonic() > last_seen + _PATIENCE:
                    hint = "start some with `dask worker ADDRESS`"
                    raise Error(f"the cluster has had no worker for {_PATIENCE} seconds", None, hint) from None
            except Exception as fault:
                self._threads()  # in case it is the scheduler that has failed
                hint = "each worker needs this version of pgmlang, the same files, and enough memory"
                raise Error(f"a task failed on the cluster: {type(fault).__name__}: {fault}", None, hint) from fault
        if isinstance(found, Error):
            raise found
        return found.value

    def _threads(self) -> int:
        try:
            return int(sum(self._client.nthreads().values()))
        except Exception:
            raise _gone() from None

    def map(self, work: Callable[..., T], items: Sequence[Any], *common: Any, threads: int = 1) -> Iterator[T]:
        most = _IN_FLIGHT * max(2, self._threads()) if len(items) > 2 * _IN_FLIGHT else len(items)
        pending: deque[Any] = deque()
        for item in items:
            pending.append(self._submit(work, item, *common))
            if len(pending) > most:
                yield self._result(pending.popleft())
        while pending:
            yield self._result(pending.popleft())

    def hold(
        self, work: Callable[..., Any], items: Sequence[Any], *common: Any, progress: Callable[[str], None] = quiet
    ) -> Sequence[Any]:
        return [self._submit(work, item, *common) for item in items]

    def shared(self, value: Any) -> Any:
        return self._submit(itself, value)

    def close(self) -> None:
        self._open.close()


def _on_loopback(workers: int) -> Any:
    """With a throwaway certificate, as otherwise any user of the machine could run code on it."""
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        security=True,
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=logging.CRITICAL,
    )
