"""Puts a call's query, and what follows its `using`, to the query methods."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

from pgmlang.elaborate.values import UNKNOWN
from pgmlang.ir.answer import Answer
from pgmlang.query import choosing
from pgmlang.query.context import QueryContext
from pgmlang.query.query import Query

if TYPE_CHECKING:
    from pgmlang.runtime.call import Invocation


def query_context(call: Invocation, query: Query, is_own: bool = False) -> QueryContext:
    """One that `is_own` leaves the session's random stream alone."""
    planner, progress, resources = (
        call.runtime.engine.planner,
        call.runtime.progress,
        cache(lambda: call.resources(is_own)),
    )
    return QueryContext(
        query, call.budget, planner, progress, resources, call.method[0], call.settings(query.task.topic)
    )


def answered(call: Invocation, query: Query) -> Answer:
    context = query_context(call, query)
    return Answer(UNKNOWN) if call.runtime.is_check else choosing.answer(context)
