"""Encodes a stream of data, a piece at a time. A model in time takes the rows whole."""

from __future__ import annotations

from typing import Any

import numpy as np

from pgmlang.data.stream import Stream
from pgmlang.engines.rows.parts import Partitions, RowChunk
from pgmlang.ir.arrays import NO_INTS, starts_of
from pgmlang.ir.data import Data
from pgmlang.ir.model import Model
from pgmlang.ir.rows import Rows
from pgmlang.lower.encoding import EncodedData, encode
from pgmlang.lower.labels import only_given


def encode_in_parts(model: Model, data: Data, is_blank: bool = False) -> EncodedData:
    """As a likelihood sees it. Of a stream, the `rows` are only some that stand for the `parts`; and if it `is_blank`,
    they show only their inputs."""
    if not isinstance(data, Stream) or model.variables.has_time:
        return encode(model, data)
    columns, executor = encode(model, data.head), data.executor
    chunks = data.hold(_chunk, executor.shared(model), is_blank)
    sizes, weights, missing, typical = [], [], np.zeros(len(columns.source)), columns.rows.take(NO_INTS)
    for size, weight, piece_missing, some in executor.map(_surveyed, chunks, executor.shared(columns)):
        sizes.append(size)
        weights.append(weight)
        missing, typical = missing + piece_missing, _typical(Rows.joined([typical, some]))
    typical = typical._replace(weights=np.append(sum(weights), np.zeros(typical.size))[: typical.size])
    parts = Partitions(executor, chunks, starts_of(np.array(sizes)), data.starts, np.array(weights), missing)
    return columns._replace(data=data, rows=typical, places=NO_INTS, parts=parts)


def _chunk(data: Data, model: Model, is_blank: bool) -> RowChunk:
    encoded = encode(model, data)
    encoded = (encoded._replace(rows=only_given(encoded)) if is_blank else encoded).counted()
    return RowChunk(encoded.rows, encoded.places.astype(np.int32))


def _surveyed(chunk: RowChunk, columns: EncodedData) -> tuple[int, float, Any, Rows]:
    rows = chunk.rows
    return rows.size, float(rows.weights.sum()), columns._replace(rows=rows).holes(), _typical(rows)


def _typical(rows: Rows) -> Rows:
    """The row with the most holes; and for each column, one that shows it and one that does not."""
    if not rows.size:
        return rows
    is_hole = np.concatenate([rows.codes < 0, np.isnan(rows.reals)])
    return rows.take(np.unique(np.r_[is_hole.sum(axis=0).argmax(), is_hole.argmax(axis=1), is_hole.argmin(axis=1)]))


def gathered(encoded: EncodedData, bytes_a_cell: float, memory_bytes: float) -> EncodedData:
    """With all its rows at hand, if they fit."""
    parts, cells = encoded.parts, len(encoded.source) + 4
    if parts is None or parts.size * cells * bytes_a_cell > memory_bytes:
        return encoded
    chunks = list(parts.executor.map(RowChunk._make, parts.chunks))
    places = np.concatenate([first + chunk.places for first, chunk in zip(parts.firsts, chunks, strict=False)])
    return encoded._replace(rows=Rows.joined([chunk.rows for chunk in chunks]), places=places, parts=None).counted()
