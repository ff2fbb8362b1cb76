"""The calls that read a model's graph, and need none of its numbers."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from pgmlang.elaborate.values import Array, Deferred
from pgmlang.errors import Error, listing
from pgmlang.ir import evidence as ev
from pgmlang.ir.answer import Answer
from pgmlang.ir.model import STEP_SHIFT, HorizonTooShort, Model, Variables
from pgmlang.passes.complete import all_plates
from pgmlang.passes.unroll import Unrolling
from pgmlang.runtime.call import Invocation
from pgmlang.runtime.registry import built_in
from pgmlang.syntax import tree


def _model(call: Invocation) -> Model:
    """A check stops here."""
    if call.runtime.is_check:
        raise Deferred
    return call.runtime.state.declared.model


def _scopes(call: Invocation, steps: int) -> tuple[Variables, list[list[int]], list[list[int]]]:
    """The variables, the families and the factors, of so many steps."""
    model = _model(call)
    plates, variables = (
        [p._replace(values=None) for p in all_plates(model, call.runtime.state.declared.learned)],
        model.variables,
    )
    if variables.has_time:
        plates, variables = list((unrolling := Unrolling(variables, steps)).plates(plates)), unrolling.variables()
    families, factors = (
        [s for p in plates if p.kind.has_child is own for s in p.scopes.tolist()] for own in (True, False)
    )
    return variables, families, factors


def _structure(variables: Variables, families: Iterable[list[int]], factors: list[list[int]]) -> Any:
    from pgmlang.structure.independence import Structure

    return Structure(variables.declared[variables.dims[variables.declared] >= 0].tolist(), families, factors)


def _is_bare(call: Invocation, node: tree.Argument) -> bool:
    if isinstance(node, tree.List):
        return all(_is_bare(call, item) for item in node.items)
    found = call.evaluator.value(node) if isinstance(node, tree.Name | tree.Index | tree.Field) else None
    return isinstance(found, Array) and found.is_variables


@built_in("independent(A, B | C)", is_query=False, takes_evidence=True)
def independent(call: Invocation) -> Answer:
    """Evidence counts too: a state as given, a `do` as cutting its variable's edges, and anything else as a factor."""
    nodes = call.arguments(2, 2)[0]
    bare = [node for node in call.node.given if _is_bare(call, node)]
    evidence, _ = call.conditions([node for node in call.node.given if node not in bare])
    given = call.variables(bare, evidence, reals=True)
    groups = [call.variables([node], evidence, given, reals=True) for node in nodes]
    variables, families, factors = _scopes(call, call.steps)
    cut = set(ev.mentioned(tuple(filter(ev.is_imposed, evidence))).tolist())
    factors += [variables.heads(f.variables).tolist() for f in evidence if not isinstance(f, ev.Fixing)]
    first, second, shown = (
        set(variables.heads(own).tolist()) for own in (*groups, np.append(given, ev.assigned(evidence)))
    )
    first, second = (
        own - other if isinstance(node, tree.All) else own
        for node, own, other in zip(nodes, (first, second), (second, first), strict=True)
    )
    structure = _structure(variables, (own for own in families if own[-1] not in cut), factors)
    return Answer(bool(structure.separates(first, second, shown)))


@built_in("blanket(A)", is_query=False)
def blanket(call: Invocation) -> Answer:
    """In time, it reaches the step after."""
    nodes = call.arguments(1, None)[0]
    ids = call.evaluator.ids(call.evaluator.replacing(steps=1).variables(nodes))[0]
    if (last := int(ids.max(initial=0)) >> STEP_SHIFT) >= call.steps:
        raise HorizonTooShort(last + 1)
    own = call.network.dense(ids)
    variables, families, factors = _scopes(call, call.steps)
    inside = set(variables.heads(own).tolist())
    near = {v for scope in families + factors if inside.intersection(scope) for v in scope}
    return Answer(sorted(map(variables.name, near - inside)))


@built_in("edges()", is_query=False)
def edges(call: Invocation) -> Answer:
    from pgmlang.structure.nodes import arcs_of, edge_names, links_of

    call.arguments(0, 0)
    return Answer(edge_names(model := _model(call), arcs_of(model), links_of(model)))


@built_in("imap(undirected)", is_query=False)
def imap(call: Invocation) -> Answer:
    from pgmlang.structure.nodes import edge_names

    kind = call.word(call.arguments(1, 1)[0][0], ("directed", "undirected"))
    variables, *scopes = _scopes(call, max(call.steps, 3))
    structure, name = _structure(variables, *scopes), variables.name
    pairs, lost = structure.directed() if kind == "directed" else structure.undirected()
    names = edge_names(Model(variables), *([pairs] if kind == "directed" else [(), pairs]))
    texts = (" | ".join(filter(None, [f"{name(a)}, {name(b)}", ", ".join(map(name, given))])) for a, b, given in lost)
    return Answer({"edges": names, "perfect": not lost, "lost": [f"independent({text})" for text in texts]})


@built_in('compare("truth.bif")', is_query=False)
def compare(call: Invocation) -> Answer:
    """Between equivalence classes. A graph with undirected edges is taken to be its own class."""
    from pgmlang.session.session import declared_in
    from pgmlang.structure.nodes import arcs_of, class_of, edge_names, links_of

    path = call.path(node := call.arguments(1, 1)[0][0])
    models = _model(call), declared_in(path, node.span).model
    call.runtime.note_read([path])
    ours, theirs = ({block.name for block in model.variables.blocks} for model in models)
    if ours != theirs:
        sides = (("this model", ours - theirs), (path.name, theirs - ours))
        message = ", and ".join(f"only {side} has {listing(sorted(names))}" for side, names in sides if names)
        raise Error(message, node.span, "compare models of the same variables")
    marks = []
    for model in models:
        arcs, links = arcs_of(model), links_of(model)
        sure, unsure = (arcs, links - arcs - {(b, a) for a, b in arcs}) if links else class_of(model, arcs)
        named = [(edge, edge_names(model, [edge])) for edge in sure] + [
            (edge, edge_names(model, (), [edge])) for edge in unsure
        ]
        marks.append({frozenset(map(model.variables.name, edge)): text for edge, (text,) in named})
    found, truth = marks
    lists = {
        "missing": sorted(truth[pair] for pair in truth.keys() - found.keys()),
        "extra": sorted(found[pair] for pair in found.keys() - truth.keys()),
        "reversed": sorted(found[pair] for pair in found.keys() & truth.keys() if found[pair] != truth[pair]),
    }
    return Answer({"shd": sum(map(len, lists.values())), **lists})
