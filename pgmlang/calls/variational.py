"""`elbo`, and the product distribution that it is given."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from pgmlang.elaborate import values
from pgmlang.errors import Error, Span, did_you_mean, listing
from pgmlang.ir import evidence as ev
from pgmlang.ir.answer import Answer
from pgmlang.ir.arrays import Floats
from pgmlang.ir.domain import Domain
from pgmlang.ir.model import HorizonTooShort
from pgmlang.passes.tabulate import ROW_TOLERANCE
from pgmlang.query import questions
from pgmlang.query.numeric import discretised
from pgmlang.runtime.call import Invocation
from pgmlang.runtime.registry import built_in
from pgmlang.runtime.signatures import Takes

_USAGE = "write {A: [0.3, 0.7], B: {yes: 0.6, no: 0.4}}, or pass the value of marginals"


@built_in(
    "elbo(q | evidence)",
    "The variational bound of a product distribution, and its gap",
    {"q": Takes.VALUE},
    Invocation.evidence,
    takes_evidence=True,
    reads="numbers",
)
def elbo(call: Invocation, evidence: ev.Evidence) -> Answer:
    node, given = call.nodes["q"], call["q"]
    if not isinstance(given, dict) or not values.is_plain(given):
        raise Error(
            f"expected a distribution for each variable, but this is {values.describe(given)}", node.span, _USAGE
        )
    q = _product(call, values.to_python(given), node.span)

    from pgmlang.query.elbo import terms

    query = questions.log_partition(*discretised(call.network, evidence)[:2], np.array(list(q), np.int64))
    seen = tuple(finding for finding in evidence if not ev.is_imposed(finding))
    inputs = ev.without(seen, np.flatnonzero(~call.network.variables.is_input))  # Z is conditional on them
    normaliser = questions.log_partition(*discretised(call.network, (*filter(ev.is_imposed, evidence), *inputs))[:2])
    value = terms(call.query_context(query, is_seeded=True), normaliser, q)
    note = "the null terms are past the budget; `logZ(...) using mean_field` gives a bound that needs no Z"
    return call.vetted(Answer(value, notes=(note,) if value["elbo"] is None else ()), query.posterior)


def _product(call: Invocation, given: dict[str, Any], span: Span) -> dict[int, Floats]:
    """A key names one variable, or an array of them with a row for each. A real variable keeps its own distribution."""
    variables, blocks = call.network.variables, call.declared.builder.blocks
    indexed = filter(None, (re.match(r"(.*)\[(\d{1,9})", key) for key in given))
    steps = max((int(key[2]) for key in indexed if key[1] in blocks and blocks[key[1]].is_series), default=1)
    if steps > call.steps:
        raise HorizonTooShort(steps)
    ids = {
        name: [v]
        for name, v in zip(variables.describe(variables.declared.tolist())[0], variables.declared.tolist(), strict=True)
    }
    ids |= {block.name: list(block.ids) for block in variables.blocks}
    q: dict[int, Floats] = {}
    for key, rows in given.items():
        if (members := ids.get(key.replace(", ", ",") if key.endswith("]") else key)) is None:
            raise Error(f"there is no variable {key}", span, did_you_mean(key, ids, _USAGE))
        if not variables.dims[members[0]]:
            q |= zip(members, _rows(key, rows, variables.domain(members[0]), len(members), span), strict=True)
    return q


def _rows(name: str, rows: Any, domain: Domain, count: int, span: Span) -> Floats:
    if isinstance(rows, dict):
        for unknown in rows.keys() - set(domain.keys):
            raise Error(f"{name} has no state {unknown}", span, domain.suggest(unknown))
        rows = [rows.get(state) for state in domain.keys]
    try:
        probs = np.array(rows, float)
        probs = np.broadcast_to(probs.reshape(-1, probs.shape[-1]), (count, len(domain)))
    except (ValueError, TypeError, IndexError):
        probs = np.array([[np.nan]])
    sums = probs.sum(axis=1, keepdims=True)
    if not ((probs >= 0).all() and (np.abs(sums - 1) <= ROW_TOLERANCE).all()):
        hint = f"give a probability for each of {listing(domain.keys)}, summing to 1"
        raise Error(f"this is no distribution for {name}", span, hint)
    return np.array(probs / sums)
