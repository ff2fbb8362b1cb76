"""The one list of built-in calls, which feeds evaluation, hints and the manual's test."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

if TYPE_CHECKING:
    from pgmlang.ir.answer import Answer
    from pgmlang.query.query import Query
    from pgmlang.runtime.call import Invocation, LabelledQuery

Function = TypeVar("Function", bound="Callable[[Invocation], Query | Query | Answer | None]")
Reads = Literal["nothing", "declarations", "numbers"]


class BuiltIn(NamedTuple):
    """A query gives an inquiry, which may be answered or explained. A command acts at once, and gives any answer."""

    usage: str
    run: Callable[[Invocation], Query | LabelledQuery | Answer | None]
    is_query: bool
    methods: Mapping[str, Sequence[str]]  # what may follow `using`, each with its options
    takes_evidence: bool
    reads: Reads  # what of the model its answer rests on: the written numbers, or the fitted ones too


BUILT_INS: dict[str, BuiltIn] = {}


def built_in(
    usage: str,
    is_query: bool = True,
    methods: Mapping[str, Sequence[str]] | None = None,
    takes_evidence: bool = False,
    reads: Reads = "nothing",
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        BUILT_INS[usage.partition("(")[0]] = BuiltIn(
            usage, function, is_query, methods or {}, is_query or takes_evidence, "numbers" if is_query else reads
        )
        return function

    return register
