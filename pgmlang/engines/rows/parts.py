"""Coded rows that are held in chunks, on disk or by a cluster's workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from pgmlang.execution.executor import Executor
from pgmlang.ir.arrays import Floats, Ints
from pgmlang.ir.rows import Rows

T = TypeVar("T")


class RowChunk(NamedTuple):
    """Some of the rows of partitioned data. `places` are the rows' own in their piece of the data."""

    rows: Rows
    places: Ints


def _on_rows(chunk: RowChunk, work: Callable[..., T], *common: Any) -> T:
    return work(chunk.rows, *common)


def _place(chunk: RowChunk, row: int) -> int:
    return int(chunk.places[row])


def _taken(rows: Rows, at: Ints) -> Rows:
    return rows.take(at)


class Partitions(NamedTuple):
    """Rows in chunks that an executor holds.

    Chunk i has the rows from `starts[i]`, of total weight `weights[i]`; and its piece the data's from `firsts[i]`.

    `holes` is the weight of the rows that lack each variable.
    """

    executor: Executor
    chunks: Sequence[Any]
    starts: Ints
    firsts: Ints
    weights: Floats
    holes: Floats

    @property
    def size(self) -> int:
        return int(self.starts[-1])

    def map(self, work: Callable[..., T], *common: Any) -> Iterator[T]:
        return self.executor.map(_on_rows, self.chunks, work, *common)

    def of_one(self, chunk: int, work: Callable[..., T], *common: Any) -> T:
        return next(self._replace(chunks=[self.chunks[chunk]]).map(work, *common))

    def place(self, row: int) -> int:
        at = int(np.searchsorted(self.starts, row, "right")) - 1
        return int(self.firsts[at]) + next(self.executor.map(_place, [self.chunks[at]], row - int(self.starts[at])))

    def take(self, rows: Ints) -> Rows:
        """The `rows` are in order."""
        owners = np.searchsorted(self.starts, rows, "right") - 1
        return Rows.joined([self.of_one(at, _taken, rows[owners == at] - self.starts[at]) for at in np.unique(owners)])
