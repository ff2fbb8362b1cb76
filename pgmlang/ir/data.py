"""Rows of states."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from pgmlang.ir.domain import Domain, State


@dataclass(frozen=True, eq=False)
class Data:
    """`codes[column, row]` is a position in the column's domain."""

    columns: tuple[str, ...]
    domains: tuple[Domain, ...]
    codes: NDArray[Any]

    @property
    def rows(self) -> int:
        return int(self.codes.shape[1])

    def row(self, index: int) -> dict[str, State]:
        cells = zip(self.columns, self.domains, self.codes[:, index].tolist(), strict=True)
        return {name: domain.states[code] for name, domain, code in cells}

    def column(self, name: str) -> list[State]:
        at = self.columns.index(name)
        states = self.domains[at].states
        return [states[code] for code in self.codes[at].tolist()]

    def summary(self) -> dict[str, Any]:
        head = [self.row(index) for index in range(min(self.rows, 5))]
        return {"rows": self.rows, "columns": list(self.columns), "head": head}
