"""Refuses a model whose directed edges, declared or implied by tables, form a cycle."""

from graphlib import CycleError, TopologicalSorter

from pgmlang.errors import Error, Span, listing
from pgmlang.ir.model import Model


def require_acyclic(model: Model) -> None:
    families = [(p.scopes, p.span) for p in model.plates if p.kind.has_child and p.scopes.shape[1] > 1]
    families += model.arcs
    if len(families) < 10 and all((scopes[:, :-1] < scopes[:, -1:]).all() for scopes, _ in families):
        return  # every edge runs from an earlier variable to a later one, as in a long chain
    parents: dict[int, dict[int, Span]] = {}
    for scopes, span in families:
        for *above, child in scopes.tolist():
            for parent in above:
                parents.setdefault(child, {}).setdefault(parent, span)
    try:
        TopologicalSorter(parents).prepare()
    except CycleError as fault:
        raise _cycle(model, fault.args[1][:-1], parents) from None


def _cycle(model: Model, cycle: list[int], parents: dict[int, dict[int, Span]]) -> Error:
    """Blame the edge that was written last, and print the cycle so that it ends there."""
    spans = [parents[child][cycle[at - 1]] for at, child in enumerate(cycle)]
    last = max(range(len(spans)), key=lambda at: (spans[at].source.number, spans[at].start))
    names = [model.variables.name(variable) for variable in (*cycle[last:], *cycle[: last + 1])]
    listed = names if len(names) <= 20 else [*names[:10], "...", *names[-10:]]
    hint = f"remove an edge among {listing(names[:-1])}; for mutual influence, use -- and a factor"
    return Error(f"the edges form a cycle: {' -> '.join(listed)}", spans[last], hint)
