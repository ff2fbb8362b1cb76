"""What the readers of model files have in common."""

from typing import NamedTuple

import numpy as np

from pgmlang.errors import Span
from pgmlang.ir.arrays import Floats, Ints
from pgmlang.ir.model import Model

ROW_TOLERANCE = 0.02  # other tools write rounded numbers


class Imported(NamedTuple):
    """`remarks` tell the user what the file holds beyond the model."""

    model: Model
    remarks: tuple[tuple[str, Span], ...] = ()


def to_floats(words: list[str]) -> Floats:
    """NaN for each word that is not a finite number of 0 or more."""
    try:
        values = np.fromiter(map(float, words), float, len(words))
    except ValueError:
        values = np.array([_float_or_nan(word) for word in words])
    return np.where((values >= 0) & (values < np.inf), values, np.nan)


def _float_or_nan(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        return np.nan


def is_off(sums: Floats) -> Ints:
    """The rows that are too far from summing to 1."""
    return np.flatnonzero(~(np.abs(sums - 1) <= ROW_TOLERANCE + 1e-12))
