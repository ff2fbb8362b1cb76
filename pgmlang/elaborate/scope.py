"""The local names of a statement, in every lane at once."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from pgmlang.elaborate.values import Split, Value, is_plain, take_lanes, to_python
from pgmlang.ir.arrays import Ints, equal_rows

T = TypeVar("T")


class Scope(NamedTuple):
    """Local names. `trail` is (lanes, loops): the round that each lane is at in each loop, which gives their order."""

    trail: Ints
    names: dict[str, Value]
    indexes: tuple[str, ...] = ()
    prefix: str = ""  # of what a template used `as` something declares
    templates: tuple[str, ...] = ()  # being expanded, outermost first

    @property
    def lanes(self) -> int:
        return len(self.trail)

    def take(self, lanes: Ints) -> Scope:
        names = {name: take_lanes(value, lanes) for name, value in self.names.items()}
        return self._replace(trail=self.trail[lanes], names=names)

    def bind(self, index: str, value: Value, rounds: Ints) -> Scope:
        trail = np.column_stack([self.trail, rounds])
        return self._replace(trail=trail, names={**self.names, index: value}, indexes=(*self.indexes, index))

    def when(self, lane: int) -> str:
        """` when i = 3, j = 4`, or nothing outside a loop."""
        bindings = [f"{i} = {to_python(self.names[i], lane)}" for i in self.indexes if is_plain(self.names[i])]
        return f" when {', '.join(bindings)}" if bindings else ""


TOP = Scope(np.zeros((1, 0), np.int64), {})


def each_group(scope: Scope, action: Callable[[Scope], T]) -> Iterator[tuple[Scope, T]]:
    """Run the action on groups of lanes, as large as it can take. It must change nothing before a `Split`."""
    pending = [scope]
    while pending:
        group = pending.pop()
        try:
            outcome = action(group)
        except Split as split:
            pending += reversed([group.take(lanes) for lanes in equal_rows(split.keys)])
        else:
            yield group, outcome
