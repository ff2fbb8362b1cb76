"""States, and the ordered sets of them that variables range over."""

import json
import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pgmlang.errors import closest, listing
from pgmlang.ir.arrays import Floats

State = int | str

RESERVED = frozenset({
    "var", "latent", "const", "param", "prior", "time", "factor", "energy", "forbid", "import", "template",
    "use", "let", "assert", "for", "in", "where", "if", "then", "else", "and", "or", "not", "all", "using",
    "as", "from", "columns", "_",
})  # fmt: skip
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")
_TRUTH: dict[State, float] = {"false": 0.0, "true": 1.0}


def state_named(text: str) -> State:
    """`"12"` and `12` are one state."""
    return int(text) if _INTEGER.fullmatch(text) else text


def is_plain_name(text: str) -> bool:
    return text.isidentifier() and text not in RESERVED


def spell(state: State) -> str:
    """The state as a program would write it."""
    if isinstance(state, int) or is_plain_name(state):
        return str(state)
    return json.dumps(state, ensure_ascii=False)


@dataclass(frozen=True)
class Domain:
    """The states of a discrete variable; or, with a `support` such as "count", the values of a numeric one.

    A numeric variable has one state and `dims` components, each with an id. The first stands for it in a scope.
    """

    states: tuple[State, ...]
    dims: int = 0
    is_vector: bool = False
    support: str = ""

    def __len__(self) -> int:
        return len(self.states)

    @cached_property
    def positions(self) -> dict[State, int]:
        return {state: position for position, state in enumerate(self.states)}

    @cached_property
    def keys(self) -> tuple[str, ...]:
        return tuple(map(str, self.states))

    @cached_property
    def numbers(self) -> Floats:
        """What each state stands for in arithmetic: NaN where it is only a name."""
        if self.dims:
            return np.zeros(1)
        return np.array([s if isinstance(s, int) else _TRUTH.get(s, np.nan) for s in self.states], float)

    def suggest(self, wrong: State) -> str:
        """A hint for someone who wrote a state that is not here."""
        near = closest(str(wrong), self.keys) if isinstance(wrong, str) else None
        if near is not None:
            return f"did you mean {spell(state_named(near))}?"
        return f"its states are {listing(map(spell, self.states))}"


def numeric(support: str) -> Domain:
    return Domain((support,), dims=1, support=support)


REAL = numeric("real")
NAMED_DOMAINS = {"bit": Domain((0, 1)), "spin": Domain((-1, 1)), "bool": Domain(("false", "true"))}
