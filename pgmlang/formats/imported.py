"""What the readers of model files have in common."""

import re
from typing import NamedTuple

import numpy as np

from pgmlang.errors import Error, Span
from pgmlang.ir.arrays import Floats, Ints
from pgmlang.ir.model import Model

ROW_TOLERANCE = 0.02  # other tools write rounded numbers


class Imported(NamedTuple):
    """`remarks` tell the user what the file holds beyond the model."""

    model: Model
    remarks: tuple[tuple[str, Span], ...] = ()


def require_decoded(names: str, span: Span) -> None:
    """A byte that is not UTF-8 may stand in a comment or a label, but a name with one could not be typed."""
    if not names.isascii() and re.search("[\udc80-\udcff]", names):
        raise Error("a name or a state here is not UTF-8 text", span, "save the file as UTF-8")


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
