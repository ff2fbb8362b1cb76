"""Names for the kinds of array in use, and the groupings that several stages need."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]
States = NDArray[Any]  # (variables, samples), of 32 bits or fewer

NO_INTS: Ints = np.zeros(0, np.int64)


def starts_of(lengths: Ints) -> Ints:
    """Where each of several runs begins when they are laid end to end, and then their total."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts


def ranks_within(lengths: Ints) -> Ints:
    """0, 1, ... within each run."""
    starts = starts_of(lengths)
    return np.arange(starts[-1]) - np.repeat(starts[:-1], lengths)


def equal_rows(keys: NDArray[Any]) -> Iterator[Ints]:
    """The indices of each group of equal rows, in order of first appearance."""
    if len(keys) == 0:
        return
    keys = keys.reshape(len(keys), -1)
    if (keys == keys[0]).all():
        yield np.arange(len(keys))
        return
    order = np.lexsort(keys.T)
    cuts = np.flatnonzero((keys[order[1:]] != keys[order[:-1]]).any(axis=1)) + 1
    yield from sorted(np.split(order, cuts), key=lambda group: group[0])


def normalisers(sums: Floats) -> Floats:
    """What to divide rows with these sums by. One that is 1 but for rounding stays as it was written."""
    return np.where(np.abs(sums - 1) > 1e-13, sums, 1)


def outer(vectors: Floats) -> Floats:
    return vectors[..., :, None] * vectors[..., None, :]


def plain_number(number: float) -> float:
    """An int if it is whole, so that a count prints as one."""
    return int(number) if number % 1 == 0 and number < 2**53 else float(number)


def block_diagonal(blocks: list[Floats]) -> Floats:
    rows, columns = (starts_of(np.array([block.shape[axis] for block in blocks], np.int64)) for axis in (0, 1))
    matrix = np.zeros((rows[-1], columns[-1]))
    for at, block in enumerate(blocks):
        matrix[rows[at] : rows[at + 1], columns[at] : columns[at + 1]] = block
    return matrix
