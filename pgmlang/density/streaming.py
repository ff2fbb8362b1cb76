"""Runs a model over a stream of data, a piece at a time. A model in time takes the rows whole."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from pgmlang.data.stream import Partition, Stream
from pgmlang.density.scoring import Bench
from pgmlang.engines.rows.parts import Partitions, RowChunk
from pgmlang.ir.arrays import NO_INTS, starts_of
from pgmlang.ir.data import Data
from pgmlang.ir.model import Model
from pgmlang.ir.rows import Rows
from pgmlang.lower.encoding import EncodedData, encode


def code_in_parts(model: Model, data: Data) -> EncodedData:
    """As a likelihood sees it. Of a stream, the `rows` are only some that stand for the `parts`."""
    if not isinstance(data, Stream) or model.variables.has_time:
        return encode(model, data)
    columns, executor = encode(model, data.head), data.executor
    chunks = data.hold(_chunk, executor.shared(model))
    sizes, weights, holes, typical = [], [], np.zeros(len(columns.source)), columns.rows.take(NO_INTS)
    for size, weight, piece_holes, some in executor.map(_surveyed, chunks, executor.shared(columns)):
        sizes.append(size)
        weights.append(weight)
        holes, typical = holes + piece_holes, _typical(Rows.joined([typical, some]))
    typical = typical._replace(weights=np.append(sum(weights), np.zeros(typical.size))[: typical.size])
    parts = Partitions(executor, chunks, starts_of(np.array(sizes)), data.starts, np.array(weights), holes)
    return columns._replace(data=data, rows=typical, places=NO_INTS, parts=parts)


def _chunk(data: Data, model: Model) -> RowChunk:
    coded = encode(model, data).counted()
    return RowChunk(coded.rows, coded.places.astype(np.int32))


def _surveyed(chunk: RowChunk, columns: EncodedData) -> tuple[int, float, Any, Rows]:
    rows = chunk.rows
    return rows.size, float(rows.weights.sum()), columns._replace(rows=rows).holes(), _typical(rows)


def _typical(rows: Rows) -> Rows:
    """The row with the most holes; and for each column, one that shows it and one that does not."""
    if not rows.size:
        return rows
    is_hole = np.concatenate([rows.codes < 0, np.isnan(rows.reals)])
    return rows.take(np.unique(np.r_[is_hole.sum(axis=0).argmax(), is_hole.argmax(axis=1), is_hole.argmin(axis=1)]))


def gathered(coded: EncodedData, bytes_a_cell: float, memory_bytes: float) -> EncodedData:
    """With all its rows at hand, if they fit."""
    parts, cells = coded.parts, len(coded.source) + 4
    if parts is None or parts.size * cells * bytes_a_cell > memory_bytes:
        return coded
    chunks = list(parts.executor.map(RowChunk._make, parts.chunks))
    places = np.concatenate([first + chunk.places for first, chunk in zip(parts.firsts, chunks, strict=False)])
    return coded._replace(rows=Rows.joined([chunk.rows for chunk in chunks]), places=places, parts=None).counted()


def piecewise(
    bench: Bench, data: Data, work: Callable[[Bench, EncodedData], Data], progress: Callable[[str], None]
) -> Data:
    """`work` on each piece. Of its remarks, the first is passed on."""
    if not isinstance(data, Stream) or bench.model.variables.has_time:
        return work(bench, encode(bench.model, data))
    stream = Stream(
        data.hold(_worked, data.executor.shared(bench.portable()), work, progress=progress),
        data.executor,
        data.memory_bytes,
    )
    for text in [text for remarks, *_ in stream.reports for text in remarks][:1]:
        bench.remark(text)
    if any(is_variational for _, is_variational, _ in stream.reports):
        bench.on_variational()
    if resting := sum(rows for *_, rows in stream.reports):
        bench.on_placeholders(resting)
    return stream


def _worked(data: Data, bench: Bench, work: Callable[[Bench, EncodedData], Data]) -> Partition:
    remarks, variational, resting = list[str](), list[bool](), list[float]()
    bench = bench._replace(remark=remarks.append, on_variational=lambda: variational.append(True))
    done = work(bench._replace(on_placeholders=resting.append), encode(bench.model, data))
    return Partition(done, (remarks[:1], bool(variational), sum(resting)))
