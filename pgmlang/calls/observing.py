"""The commands that change the standing evidence."""

import numpy as np

from pgmlang.elaborate import values
from pgmlang.elaborate.arguments import require_count, split_options
from pgmlang.elaborate.findings import read_conditions
from pgmlang.elaborate.values import Array, Deferred
from pgmlang.errors import Error, count
from pgmlang.formats import uai
from pgmlang.formats.files import read_source
from pgmlang.ir import evidence as ev
from pgmlang.ir import expr as ex
from pgmlang.ir.answer import collected
from pgmlang.ir.arrays import NO_INTS
from pgmlang.ir.model import STEP_SHIFT, HorizonTooShort
from pgmlang.runtime.call import Invocation
from pgmlang.runtime.registry import built_in
from pgmlang.runtime.signatures import Takes
from pgmlang.syntax import tree


@built_in(
    "observe(A = a, B = b)",
    "Sets evidence for all later queries",
    {"evidence": Takes.CONDITIONS},
    options={"sample": Takes.EXPRESSION},
    gives="nothing",
    changes="evidence",
    is_static=True,
)
def observe(call: Invocation) -> None:
    runtime, arguments = call.runtime, call.node.arguments
    if not arguments:
        raise Error("observe needs evidence", call.node.span, f"it is written {call.signature.usage}")
    if (path := _path(call, arguments[0])) is not None:
        new = _from_file(call, path)
    else:
        new, bare = read_conditions(call.evaluator, arguments)
        call.refuse_bare(call.discrete(call.network.dense(bare)) if len(bare) else bare)
    if (latest := _latest_step(new)) > call.steps:
        raise HorizonTooShort(latest)
    runtime.state = runtime.state._replace(evidence=ev.updated(runtime.state.evidence, new), steps=call.steps)
    runtime.rest_on(collected(None, call.take_readings()), new)


def _latest_step(evidence: ev.Evidence) -> int:
    return max(1, int(ev.mentioned(evidence).max(initial=0)) >> STEP_SHIFT)


def _path(call: Invocation, node: tree.Argument) -> str | None:
    value = call.evaluator.value(node) if isinstance(node, tree.String | tree.Name) else None
    is_text = isinstance(value, Array) and value.is_constant and value.labels is not None and not value.shape
    return str(values.to_python(value)) if is_text else None


def _from_file(call: Invocation, path: str) -> ev.Evidence:
    """A UAI evidence file, whose variables are those that a UAI model declares."""
    plain, options = split_options(call.node, call.signature.options)
    require_count(call.node, plain, 1, 1, call.signature.usage)
    (node,) = plain
    samples = uai.read_evidence(read_source(call.path(node), node.span))
    call.runtime.note_read([call.path(node)])
    number = call.evaluator.integer(options["sample"], "the sample") if options else 1
    if not 1 <= number <= len(samples) or (len(samples) > 1 and not options):
        raise Error(f"{path} holds {count(len(samples), 'sample')}", node.span, "choose one: observe(path, sample = 1)")
    builder, pairs = call.declared.builder, []
    for index, state in samples[number - 1]:
        block = builder.blocks.get(f"x{index}")
        if block is None and builder.is_open:
            raise Deferred
        if block is None or block.shape or state not in block.domain.positions:
            hint = "is it the evidence of another model? Variables and states both count from 0"
            raise Error(f"{path} gives x{index} = {state}, which the model does not have", node.span, hint)
        pairs.append((block.first, block.domain.positions[state]))
    variables, states = np.array(pairs, np.int64).reshape(-1, 2).T
    return (ev.Assignment(variables, states, node.span),)


@built_in(
    "forget(A, B)",
    "Drops standing evidence",
    {"variables": Takes.VARIABLES},
    gives="nothing",
    changes="evidence",
    is_static=True,
)
def forget(call: Invocation) -> None:
    nodes, state = call.arguments, call.runtime.state
    evidence: ev.Evidence = ()
    if not any(isinstance(node, tree.All) for node in nodes):
        ids = [ex.variables_in(array.expr) for array in call.evaluator.variables(nodes)]
        evidence = ev.without(state.evidence, np.concatenate([NO_INTS, *ids]))
    call.runtime.state = state._replace(evidence=evidence, steps=_latest_step(evidence))
