"""`score`, `learn_edges` and `bootstrap`. Holes and latent variables go through structural EM."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from copy import copy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from pgmlang.errors import Error, listing
from pgmlang.execution.checkpoint import NO_CHECKPOINT
from pgmlang.execution.executor import quiet
from pgmlang.fit.problem import prepared
from pgmlang.ir.answer import Answer
from pgmlang.ir.arrays import Ints
from pgmlang.ir.data import Data
from pgmlang.ir.model import FIRST
from pgmlang.lower.context import ModelContext
from pgmlang.lower.encoding import EncodedData
from pgmlang.methods import METHODS
from pgmlang.structure import incomplete, optimum  # noqa: F401  (registers its search)
from pgmlang.structure.available import Available
from pgmlang.structure.counting import ScoreRule
from pgmlang.structure.fits import Fits, TableFits, criteria
from pgmlang.structure.incomplete import Judge
from pgmlang.structure.moves import Graph, Space
from pgmlang.structure.nodes import Edge, Nodes, arcs_of, class_of, edge_names
from pgmlang.structure.scoring import Dag, ScoredData, Scorer
from pgmlang.structure.searches import Effort, SearchProblem, SearchResult

_TIMED_ROUNDS = 10  # of structural EM, among which `seconds` are divided
_EDGE_PRICE = 0.005  # nats, so that an edge of which the rows say nothing loses the tie
_ROUND_SHARE, _BOOTSTRAP_SHARE = 1 / 4, 1 / 8  # of a search's usual work


class Search(NamedTuple):
    """A structure search's method, score and options: all that is needed to run it again on other rows."""

    method: str
    by: str
    most_parents: int | None
    options: Mapping[str, Any]
    seed: int


class Learner:
    """`context.model` holds the declared edges, and those learned before only if they are to be scored."""

    def __init__(self, context: ModelContext, encoded: EncodedData) -> None:
        self.context, self.model, self.progress, self.nodes = (
            context,
            context.model,
            context.progress,
            Nodes(context.model),
        )
        self.encoded = prepared(context, encoded, merges=False)
        self.nodes.require_few_states(self.encoded, context.budget)
        self.total, holes = (
            float(self.encoded.rows.weights.sum()),
            self.encoded.holes()[self.nodes.steps.now[self.nodes.ids]],
        )
        self.has_holes, self.is_exact = (
            bool(holes[~self.nodes.is_real].any()),
            not np.isnan(self.encoded.rows.reals).any(),
        )
        self.is_exact &= not self.has_holes

    @cached_property
    def table(self) -> ScoredData:
        return self.nodes.table(self.encoded, self.encoded.rows)

    def scorer(self, table: ScoredData, by: str) -> Scorer:
        return Scorer(table, self.nodes.rules(by, self.total), self.context.threads, self.context.checkpoint)

    def fits(self, seed: int) -> Fits:
        kind = TableFits if self.has_holes and TableFits.suits(self.encoded, self.nodes) else Fits
        return kind(self.context._replace(checkpoint=NO_CHECKPOINT), self.encoded, self.nodes, seed)

    def score(self, arcs: set[Edge], seed: int, scorer: Scorer | None = None) -> dict[str, Any]:
        nodes, parents = self.nodes, self.nodes.parents(arcs)
        has_own_first = any(nodes.steps.copy[child] == FIRST for _, child in arcs)
        if not self.is_exact or nodes.has_row_priors() or nodes.functions or has_own_first or self.encoded.parts:
            return self.fits(seed).report(arcs)
        scorer, rules = scorer or self.scorer(self.table, "bic"), nodes.rules("log_marginal", self.total)
        own = [(child, own) for child, own in enumerate(parents) if not scorer.table.is_lag[child]]
        loglik, count = (
            sum(scorer.family(*family, ScoreRule(np.zeros(0))) for family in own),
            sum(scorer.parameters(*f) for f in own),
        )
        marginal = sum(scorer.family(*family, rules[family[0]]) for family in own)
        return {"log_marginal": marginal} | criteria(loglik, count, self.total)

    def available(self, by: str) -> Scorer:
        return Available(self.table, self.nodes.rules(by, self.total), self.context.threads)

    def find(self, search: Search, space: Space, share: float = 1) -> SearchResult:
        """With the gap of a bound, if the search has one."""
        random, options = np.random.default_rng([search.seed, 0, 2]), dict(search.options)
        seconds = options.pop("seconds", None)

        def run(graph: Graph, times: float = 1, rounds: int = 1) -> SearchResult:
            effort = Effort(random, self.progress, share * times, seconds and seconds / rounds)
            result: SearchResult = METHODS["structure"][search.method].run(SearchProblem(graph, effort, options))
            return result

        if not self.has_holes:
            return run(Graph(self.scorer(self.table, search.by), space, space.fixed_parents()))
        fits, available = self.fits(search.seed), self.available(search.by)

        def judged(dag: Dag) -> tuple[float, float]:
            score, work = fits.score(dag, search.by)
            return score - _EDGE_PRICE * sum(map(len, dag)), work

        # Equivalent graphs share a marginal likelihood, but not its lower bound.
        is_shared = search.by != "log_marginal" and self.nodes.scores_classes(search.by)
        key = incomplete.equivalence_class if is_shared else tuple
        best = incomplete.structural_em(
            Judge(judged, key, self.context.checkpoint),
            available,
            lambda dag: self.scorer(fits.completed(dag, random, share), search.by),
            lambda graph: run(graph, _ROUND_SHARE, _TIMED_ROUNDS)[0],
            space,
            Effort(random, self.progress, share, seconds),
        )
        return Graph(available, space, best), None

    def learn(self, search: Search) -> tuple[Answer, set[Edge]]:
        """And the edges that it adds."""
        declared = arcs_of(self.model)
        graph, gap = self.find(search, self.nodes.space(declared, search.most_parents))
        arcs = self.nodes.arcs(graph.parents) | declared
        report = self.score(arcs, search.seed, graph.scorer if self.is_exact else None)
        is_optimal = gap == 0 and self.is_exact
        report |= {"edges": edge_names(self.model, arcs), "cpdag": edge_names(self.model, *class_of(self.model, arcs))}
        report |= {"optimal": is_optimal} | ({} if gap is None else {"gap": gap * (1 + (search.by != "log_marginal"))})
        quality, notes = "exact" if is_optimal else "approximate", tuple(self._notes(graph, declared))
        return Answer(report, search.method, quality, notes=notes), arcs - declared

    def _notes(self, graph: Graph, declared: set[Edge]) -> Iterator[str]:
        """On what the search could not have found."""
        nodes, variables = self.nodes, self.model.variables
        if len(nodes.ids) > 1 and not graph.space.allowed.any():
            yield "no edge can be added: a written table keeps its parents, so declare only the variables"
        elif nodes.is_real.sum() > 1:
            yield "a real variable can have no children, so no edge is sought between two of them"
        joined = {variable for edge in declared for variable in edge}
        if alone := [block.name for block in variables.blocks if block.latent and joined.isdisjoint(block.ids)]:
            yield f"no edge is likely to be found for the latent {listing(alone)}: declare some to start from"

    def bootstrap(self, search: Search, count: int, random: np.random.Generator) -> Answer:
        """An edge that neither a replicate's class nor the declarations direct counts half each way."""
        rows, executor = self.encoded.rows, self.context.executor
        if (rows.weights % 1).any():
            raise Error(
                "a bootstrap draws individuals, so it cannot take fractional weights", None, "use whole weights"
            )
        if rows.weights[rows.is_first].sum() < 2:
            raise Error(
                "there must be at least two rows, or two series, to draw from",
                None,
                "`by` in `read` tells series apart",
            )
        # Units in an order of their own, so that the rows' order cannot matter.
        order = np.lexsort(
            [*rows.reals[:, rows.is_first], *rows.codes[np.argsort(self._column_names())][:, rows.is_first]]
        )

        # Only the encoded rows go to the replicates.
        learner = copy(self)
        learner.context, learner.progress = self.context.portable()._replace(threads=1), quiet
        learner.encoded = self.encoded._replace(data=Data((), 0))
        seeds, shares = random.integers(2**62, size=count).tolist(), dict[Edge, float]()
        replicates = executor.map(
            _replicate, seeds, executor.shared(learner), search, executor.shared(order), threads=self.context.threads
        )
        for done, (sure, unsure) in enumerate(replicates, 1):
            for edge in [*sure, *sure, *unsure, *((b, a) for a, b in unsure)]:
                shares[edge] = shares.get(edge, 0) + 0.5
            self.progress(f"bootstrap: replicate {done:,} of {count:,}")
        value = self.by_name({edge: own / count for edge, own in shares.items()})
        errors = {name: float(np.sqrt(max(own * (1 - own), 1 / count) / count)) for name, own in value.items()}
        return Answer(value, search.method, "estimate", {"replicates": count}, errors)

    def _column_names(self) -> list[str]:
        encoded = self.encoded
        return [
            self.model.variables.name(v) for v in np.flatnonzero((encoded.column_of >= 0) & ~encoded.is_real).tolist()
        ]

    def by_name(self, numbers: Mapping[Edge, float]) -> dict[str, float]:
        named = {edge_names(self.model, [edge])[0]: float(number) for edge, number in numbers.items()}
        return dict(sorted(named.items(), key=lambda pair: (-round(pair[1], 12), pair[0])))


def _replicate(seed: int, whole: Learner, search: Search, order: Ints) -> tuple[set[Edge], set[Edge]]:
    """The class of the graph learned from individuals drawn again."""
    rows = whole.encoded.rows
    sizes = rows.weights[rows.is_first]
    drawn = np.empty(len(sizes))
    drawn[order] = np.random.default_rng(seed).multinomial(int(sizes.sum()), sizes[order] / sizes.sum())
    learner = Learner(whole.context, whole.encoded._replace(rows=rows._replace(weights=drawn[rows.series_of()])))
    space = learner.nodes.space(arcs_of(whole.model), search.most_parents)
    graph, _ = learner.find(search._replace(seed=seed), space, _BOOTSTRAP_SHARE)
    arcs, number = learner.nodes.arcs(graph.parents), learner.nodes.number
    may_turn = graph.space.allowed.T & ~graph.space.fixed
    return class_of(whole.model, arcs, {(a, b) for a, b in arcs if not may_turn[number[b], number[a]]})
