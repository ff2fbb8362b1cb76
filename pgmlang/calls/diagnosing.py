"""`next_test`, `influence` and `sensitivity`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from pgmlang.elaborate import values
from pgmlang.elaborate.values import Deferred
from pgmlang.errors import Error, did_you_mean
from pgmlang.ir import evidence as ev
from pgmlang.ir.answer import Answer
from pgmlang.ir.arrays import NO_INTS
from pgmlang.lower.conditioning import Posterior
from pgmlang.query import diagnosis, questions
from pgmlang.query.conflict import spelt
from pgmlang.query.numeric import discretised
from pgmlang.runtime.call import Invocation
from pgmlang.runtime.registry import built_in
from pgmlang.syntax import tree


def _begin(call: Invocation) -> None:
    if call.runtime.is_check:
        raise Deferred


def _event(call: Invocation) -> ev.Evidence:
    event, bare = call.read(call.node.arguments)
    call.refuse_bare(call.discrete(bare))
    if not event or any(isinstance(finding, ev.Likelihood) or ev.is_imposed(finding) for finding in event):
        raise Error(f"{call.node.name.text} needs an event", call.node.span, f"it is written {call.built_in.usage}")
    return event


def _chance(call: Invocation, evidence: ev.Evidence, event: ev.Evidence) -> float:
    inquiry = questions.probability(
        *discretised(call.network, evidence, event)[:3], NO_INTS, NO_INTS, lambda w: w.probabilities()
    )
    chance = float(inquiry.answer(call.runtime.engine.planner, call.budget))
    call.vet(inquiry.posterior, evidence)
    return chance


@built_in("next_test(D | evidence)", is_query=False, takes_evidence=True, reads="numbers")
def next_test(call: Invocation) -> Answer:
    """By default among all that could be seen: neither latent, nor already known."""
    (node,), options = call.arguments(1, 1, ("among", "cost"))
    evidence = call.evidence()
    target, variables = call.variables([node], evidence), call.network.variables
    if len(target) != 1:
        raise Error("next_test is about one variable", node.span, "name it alone")
    tests = call.distinct(call.variables([options.get("among", tree.All(node.span))], evidence, target))
    if "among" not in options:
        tests = np.array([v for v in tests.tolist() if (block := variables.block_of(v)) and not block.latent], np.int64)
    costs = call.evaluator.value(options["cost"]) if "cost" in options else {}
    _begin(call)
    names = variables.describe(tests.tolist())[0]
    prices = values.to_python(costs) if values.is_plain(costs) else None
    if not isinstance(prices, dict) or not all(
        type(own) in (int, float) and 0 < own < np.inf for own in prices.values()
    ):
        raise Error(
            "expected a cost above 0 for each test", options["cost"].span, "write cost = {Xray: 20, Biopsy: 300}"
        )
    for stranger in sorted(prices.keys() - set(variables.describe(variables.declared.tolist())[0]))[:1]:
        raise Error(
            f"there is no variable {stranger}", options["cost"].span, did_you_mean(stranger, names, "name the tests")
        )
    gains = diagnosis.informations(
        *discretised(call.network, evidence)[:2], int(target[0]), tests, call.runtime.engine.planner, call.budget
    )
    call.vet(Posterior(*discretised(call.network, evidence)[:2], np.append(tests, target)))
    found = {name: gain / prices.get(name, 1) for name, gain in zip(names, gains.tolist(), strict=True)}
    return Answer(dict(sorted(found.items(), key=lambda pair: -round(pair[1], 14))))


@built_in("influence(D = d | evidence)", is_query=False, takes_evidence=True, reads="numbers")
def influence(call: Invocation) -> Answer:
    evidence, event = call.evidence(), _event(call)
    _begin(call)
    whole, found = _chance(call, evidence, event), {}
    for finding in evidence:
        others = tuple(other for other in evidence if other is not finding)
        for at, name in enumerate(spelt(finding, call.network.variables)):
            rest: ev.Evidence = ()
            if isinstance(finding, ev.Assignment):
                rest = (
                    replace(finding, variables=np.delete(finding.variables, at), states=np.delete(finding.states, at)),
                )
            found[name] = whole - _chance(call, others + rest, event)
    return Answer(dict(sorted(found.items(), key=lambda pair: -round(abs(pair[1]), 14))))


@built_in("sensitivity(D = d | evidence)", is_query=False, takes_evidence=True, reads="numbers")
def sensitivity(call: Invocation) -> Answer:
    evidence, event = call.evidence(), _event(call)
    _begin(call)
    _chance(call, evidence, event)  # for the error, if the evidence is impossible
    inquiry = diagnosis.sensitivities(*discretised(call.network, evidence, event)[:3])
    slopes = inquiry.answer(call.runtime.engine.planner, call.budget)
    call.vet(inquiry.posterior)  # raising a cell from 0 may lead to a placeholder
    return Answer(slopes)
