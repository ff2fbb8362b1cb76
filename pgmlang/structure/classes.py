"""Equivalence classes of DAGs."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from itertools import combinations
from typing import TypeVar

N = TypeVar("N", bound=Hashable)


def compelled(edges: Iterable[tuple[N, N]], known: Collection[tuple[N, N]] = ()) -> set[tuple[N, N]]:
    """The edges that point the same way in every equivalent graph: those of V-structures, and what Meek's rules add.

    The directions of the `known` edges are not in doubt.
    """
    edges = list(edges)
    parents: dict[N, set[N]] = {node: set() for edge in edges for node in edge}
    near: dict[N, set[N]] = {node: set() for node in parents}
    for tail, head in edges:
        parents[head].add(tail)
        near[head].add(tail)
        near[tail].add(head)
    directed = {(a, b) for a, b in edges if (a, b) in known or parents[b] - near[a] - {a}}

    def follows(a: N, b: N) -> bool:
        into = [c for c in parents[b] if (c, b) in directed and c in near[a]]
        return (
            any((c, a) in directed and c not in near[b] for c in parents[a])
            or any((a, c) in directed for c in into)
            or any(d not in near[c] and not {(c, a), (d, a)} & directed for c, d in combinations(into, 2))
        )

    while new := {edge for edge in edges if edge not in directed and follows(*edge)}:
        directed |= new
    return directed
