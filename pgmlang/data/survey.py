"""Makes the pieces of a file read alike. That a column is text, or its decimal mark, may show in one piece alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class ColumnFormat(NamedTuple):
    """How a column was read, and the few `cells` that decided it. `mark` is None if it made no difference."""

    cells: tuple[str, ...]
    mark: str | None
    is_text: bool

    def suits(self, whole: ColumnFormat) -> bool:
        return (self.is_text or not whole.is_text) and self.mark in (None, whole.mark)


@dataclass
class Survey:
    """The means by which the pieces of a file agree on how to read each column.

    What one piece needs from the others, the cells from `elsewhere`, and what it tells them, its `formats`.
    """

    elsewhere: Mapping[str, Sequence[str]] = field(default_factory=dict)
    formats: dict[str, ColumnFormat] = field(default_factory=dict)
    is_whole: bool = False  # only then is it an error that a column reads both ways


def deciding_cells(pieces: Sequence[Mapping[str, ColumnFormat]]) -> dict[str, list[str]]:
    cells: dict[str, dict[str, None]] = {}
    for formats in pieces:
        for name, column in formats.items():
            cells.setdefault(name, {}).update(dict.fromkeys(column.cells))
    return {name: list(texts) for name, texts in cells.items()}
