"""Makes the pieces of a file read alike. That a column is text, or its decimal mark, may show in one piece alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Finding(NamedTuple):
    """How a column was read, and the few `cells` that decided it. `mark` is None if it made no difference."""

    cells: tuple[str, ...]
    mark: str | None
    is_text: bool

    def suits(self, whole: Finding) -> bool:
        return (self.is_text or not whole.is_text) and self.mark in (None, whole.mark)


@dataclass
class Survey:
    """A piece is read as if it also held the cells from `elsewhere`, and leaves its `findings` here."""

    elsewhere: Mapping[str, Sequence[str]] = field(default_factory=dict)
    findings: dict[str, Finding] = field(default_factory=dict)
    is_whole: bool = False  # only then is it an error that a column reads both ways


def telling_cells(pieces: Sequence[Mapping[str, Finding]]) -> dict[str, list[str]]:
    cells: dict[str, dict[str, None]] = {}
    for findings in pieces:
        for name, finding in findings.items():
            cells.setdefault(name, {}).update(dict.fromkeys(finding.cells))
    return {name: list(own) for name, own in cells.items()}
