"""The one list of built-in calls, which feeds evaluation, hints and the manual's test."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

if TYPE_CHECKING:
    from pgmlang.compiler.inquiry import Inquiry
    from pgmlang.compiler.values import Value
    from pgmlang.interpreter.call import Call

Function = TypeVar("Function", bound="Callable[[Call], Inquiry | Value]")


class BuiltIn(NamedTuple):
    """A query gives an inquiry, which may be answered or explained. A command acts at once."""

    usage: str
    run: Callable[[Call], Inquiry | Value]
    is_query: bool
    methods: Mapping[str, Sequence[str]]  # what may follow `using`, each with its options
    takes_evidence: bool


BUILT_INS: dict[str, BuiltIn] = {}


def built_in(
    usage: str, is_query: bool = True, methods: Mapping[str, Sequence[str]] | None = None, takes_evidence: bool = False
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        BUILT_INS[usage.partition("(")[0]] = BuiltIn(
            usage, function, is_query, methods or {}, is_query or takes_evidence
        )
        return function

    return register
