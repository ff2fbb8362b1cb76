"""What a session knows, and what its statements run with."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pgmlang.compiler.budget import Budget
from pgmlang.compiler.values import Value
from pgmlang.errors import Span
from pgmlang.infer.exact import Planner
from pgmlang.interpreter.declared import Declared
from pgmlang.ir.evidence import Evidence


class State(NamedTuple):
    """Never edited: a statement that ends well gives the next one."""

    declared: Declared
    lets: Mapping[str, Value]
    files: dict[str, int]
    evidence: Evidence = ()
    is_evidence_partial: bool = False  # a check could not read some of it
    turn: int = 0
    random_calls: int = 0


class Engine(NamedTuple):
    planner: Planner
    budget: Budget
    seed: int


@dataclass
class Runtime:
    """One statement's run or, if `is_check`, its rehearsal without the numbers."""

    state: State
    engine: Engine
    remark: Callable[[str, Span], None]
    is_check: bool
    axes: tuple[str, ...] = ()  # what the nested keys of the latest answer are states of
    used_evidence: Evidence = ()  # the standing findings that answers rested on
