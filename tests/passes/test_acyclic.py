"""Cycles among a model's edges, against NetworkX."""

from itertools import pairwise

import networkx as nx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import pgmlang


@given(st.lists(st.permutations("ABCDE").map(lambda names: tuple(names[:2])), max_size=8, unique=True))
def test_a_cycle_is_refused_and_named_along_its_edges(edges):
    program = "var A, B, C, D, E : bit\n" + "\n".join(f"{tail} -> {head}" for tail, head in edges)
    if nx.is_directed_acyclic_graph(nx.DiGraph(edges)):
        pgmlang.Session().run(program)
        return
    with pytest.raises(pgmlang.Error) as caught:
        pgmlang.Session().run(program)
    cycle = caught.value.message.removeprefix("the edges form a cycle: ").split(" -> ")
    assert cycle[0] == cycle[-1] and set(pairwise(cycle)) <= set(edges)
