"""A model: variables by integer id, and plates of tables, factors and energies over them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from pgmlang.errors import Span
from pgmlang.ir.arrays import Floats, Ints, ranks_within
from pgmlang.ir.domain import Domain, spell
from pgmlang.ir.expr import Expr


class Block(NamedTuple):
    """One declared variable, or an array of them with ids from `first` in row-major order."""

    name: str
    shape: tuple[int, ...]
    domain: Domain
    first: int
    span: Span
    latent: bool = False

    @property
    def size(self) -> int:
        return prod(self.shape)

    def name_of(self, variable: int) -> str:
        if not self.shape:
            return self.name
        index = np.unravel_index(variable - self.first, self.shape)
        return f"{self.name}[{','.join(str(i + 1) for i in index)}]"

    def names(self) -> list[str]:
        if not self.shape:
            return [self.name]
        axes = ([str(i) for i in range(1, length + 1)] for length in self.shape)
        return [f"{self.name}[{','.join(index)}]" for index in product(*axes)]


class Kind(Enum):
    TABLE = "table"  # P(last of the scope | the others)
    FACTOR = "factor"
    ENERGY = "energy"  # the weight is exp(-value)


@dataclass(frozen=True, eq=False)
class Formula:
    """Cells that are computed when needed.

    Cell c of member i is lane `i * width + c % width`, and a `Var` holds a column of the scope, not an id.
    """

    expr: Expr
    width: int


@dataclass(frozen=True, eq=False)
class Circuit:
    """One wide table or factor, as small ones over helper variables whose sum gives it back."""

    parts: tuple[Plate, ...]


class Plate(NamedTuple):
    """n tables, factors or energies of one shape, from one statement.

    `scopes` is (n, k). Known `values` are (n, *shape), or (1, *shape) when all n share them.
    None stands for values that are free: declared, but not given.
    """

    kind: Kind
    scopes: Ints
    shape: tuple[int, ...]
    values: Floats | Formula | Circuit | None
    span: Span


class Edges(NamedTuple):
    """The (n, 2) pairs of one statement."""

    pairs: Ints
    span: Span


class Variables:
    """Names and states by id. An id that no block holds is a helper, or belongs to a replaced variable."""

    def __init__(self, blocks: Iterable[Block], cards: Ints) -> None:
        self.blocks = tuple(blocks)
        self.cards = cards

    @cached_property
    def _by_first(self) -> tuple[list[int], list[Block]]:
        blocks = sorted(self.blocks, key=lambda block: block.first)
        return [block.first for block in blocks], blocks

    @cached_property
    def declared(self) -> Ints:
        """Every named variable, in the order of declaration."""
        firsts, sizes = np.array([(b.first, b.size) for b in self.blocks], np.int64).reshape(-1, 2).T
        return np.repeat(firsts, sizes) + ranks_within(sizes)

    def block_of(self, variable: int) -> Block | None:
        firsts, blocks = self._by_first
        at = bisect_right(firsts, variable) - 1
        return blocks[at] if at >= 0 and variable < firsts[at] + blocks[at].size else None

    def name(self, variable: int) -> str:
        block = self.block_of(variable)
        return block.name_of(variable) if block else "a part of the expression"

    def domain(self, variable: int) -> Domain:
        block = self.block_of(variable)
        return block.domain if block else Domain(tuple(range(self.cards[variable])))

    def describe(self, variables: Sequence[int]) -> tuple[list[str], list[Domain]]:
        """The names of declared variables, and their domains."""
        if len(variables) * 8 < len(self.cards):
            return list(map(self.name, variables)), list(map(self.domain, variables))
        names, domains = [""] * len(self.cards), [Domain(())] * len(self.cards)
        for block in self.blocks:
            own = slice(block.first, block.first + block.size)
            names[own], domains[own] = block.names(), [block.domain] * block.size
        return [names[v] for v in variables], [domains[v] for v in variables]

    def setting(self, variables: Iterable[int], states: Iterable[int]) -> list[str]:
        """`A = a` for each named variable."""
        pairs = zip(variables, states, strict=True)
        return [f"{self.name(v)} = {spell(self.domain(v).states[s])}" for v, s in pairs if self.block_of(v)]


@dataclass(frozen=True, eq=False)
class Model:
    """P(s) = product of tables * product of factors * exp(-sum of energies) / Z.

    `arcs` and `links` are the directed and undirected edges as declared; plates imply more.
    """

    variables: Variables
    plates: tuple[Plate, ...] = ()
    arcs: tuple[Edges, ...] = ()
    links: tuple[Edges, ...] = ()
