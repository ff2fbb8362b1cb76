"""`score`, `learn_edges` and `bootstrap`. Missing cells and latent variables go through structural EM."""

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
from pgmlang.structure.available import AvailableCaseScorer
from pgmlang.structure.counting import ScoreRule
from pgmlang.structure.fits import Fits, TableFits, criteria
from pgmlang.structure.incomplete import ScoreCache
from pgmlang.structure.moves import SearchGraph, SearchSpace
from pgmlang.structure.nodes import Edge, Nodes, arcs_of, class_of, edge_names
from pgmlang.structure.scoring import Dag, ScoredData, Scorer
from pgmlang.structure.searches import Effort, SearchProblem, SearchResult

_TIMED_ROUNDS = 10  # of structural EM, among which `seconds` are divided
_EDGE_PRICE = 0.005  # nats, so that an edge of which the rows say nothing loses the tie
_ROUND_WORK, _BOOTSTRAP_WORK = 1 / 4, 1 / 8  # of a search's usual work


class Search(NamedTuple):
    """A structure search's method, score and options: all that is needed to run it again on other rows."""

    method: str
    by: str
    most_parents: int | None
    options: Mapping[str, Any]
    seed: int


class Learner:
    """Scores and learns graphs on some rows. The model holds earlier learned edges only if they are to be scored."""

    def __init__(self, context: ModelContext, encoded: EncodedData) -> None:
        self.context, self.model, self.progress = context, context.model, context.progress
        self.nodes = Nodes(context.model)
        self.encoded = prepared(context, encoded, merges=False)
        self.nodes.require_few_states(self.encoded, context.budget)
        self.total = float(self.encoded.rows.weights.sum())
        missing = self.encoded.holes()[self.nodes.steps.now[self.nodes.ids]]
        self.has_missing = bool(missing[~self.nodes.is_real].any())
        self.is_exact = not (self.has_missing or np.isnan(self.encoded.rows.reals).any())

    @cached_property
    def table(self) -> ScoredData:
        return self.nodes.table(self.encoded, self.encoded.rows)

    def scorer(self, table: ScoredData, by: str) -> Scorer:
        return Scorer(table, self.nodes.rules(by, self.total), self.context.threads, self.context.checkpoint)

    def fits(self, seed: int) -> Fits:
        kind = TableFits if self.has_missing and TableFits.suits(self.encoded, self.nodes) else Fits
        return kind(self.context._replace(checkpoint=NO_CHECKPOINT), self.encoded, self.nodes, seed)

    def score(self, arcs: set[Edge], seed: int, scorer: Scorer | None = None) -> dict[str, Any]:
        nodes, parents = self.nodes, self.nodes.parents(arcs)
        has_first_step_arcs = any(nodes.steps.copy[child] == FIRST for _, child in arcs)
        if not self.is_exact or nodes.has_row_priors() or nodes.functions or has_first_step_arcs or self.encoded.parts:
            return self.fits(seed).report(arcs)
        scorer, rules = scorer or self.scorer(self.table, "bic"), nodes.rules("log_marginal", self.total)
        is_given = scorer.table.is_lag | nodes.is_input  # a search counts an input's own term, which no edge changes
        families = [family for family in enumerate(parents) if not is_given[family[0]]]
        loglik = sum(scorer.family(*family, ScoreRule(np.zeros(0))) for family in families)
        marginal = sum(scorer.family(*family, rules[family[0]]) for family in families)
        count = sum(scorer.parameters(*family) for family in families)
        return {"log_marginal": marginal} | criteria(loglik, count, self.total)

    def available(self, by: str) -> Scorer:
        return AvailableCaseScorer(self.table, self.nodes.rules(by, self.total), self.context.threads)

    def find(self, search: Search, space: SearchSpace, work_fraction: float = 1) -> SearchResult:
        """The best graph that the search reaches, with this fraction of its usual work."""
        random, options = np.random.default_rng([search.seed, 0, 2]), dict(search.options)
        seconds = options.pop("seconds", None)

        def run(graph: SearchGraph, times: float = 1, rounds: int = 1) -> SearchResult:
            effort = Effort(random, self.progress, work_fraction * times, seconds and seconds / rounds)
            result: SearchResult = METHODS["structure"][search.method].run(SearchProblem(graph, effort, options))
            return result

        if not self.has_missing:
            return run(SearchGraph(self.scorer(self.table, search.by), space, space.fixed_parents()))
        fits, available = self.fits(search.seed), self.available(search.by)

        def judged(dag: Dag) -> tuple[float, float]:
            score, work = fits.score(dag, search.by)
            return score - _EDGE_PRICE * sum(map(len, dag)), work

        # Equivalent graphs share a marginal likelihood, but not its lower bound.
        is_shared = search.by != "log_marginal" and self.nodes.scores_classes(search.by)
        key = incomplete.equivalence_class if is_shared else tuple
        best = incomplete.structural_em(
            ScoreCache(judged, key, self.context.checkpoint),
            available,
            lambda dag: self.scorer(fits.completed(dag, random, work_fraction), search.by),
            lambda graph: run(graph, _ROUND_WORK, _TIMED_ROUNDS)[0],
            space,
            Effort(random, self.progress, work_fraction, seconds),
        )
        return SearchGraph(available, space, best), None

    def learn(self, search: Search) -> tuple[Answer, set[Edge]]:
        """The report on the best graph, and the edges that it adds."""
        declared = arcs_of(self.model)
        graph, gap = self.find(search, self.nodes.space(declared, search.most_parents))
        arcs = self.nodes.arcs(graph.parents) | declared
        report = self.score(arcs, search.seed, graph.scorer if self.is_exact else None)
        is_optimal = gap == 0 and self.is_exact
        report |= {"edges": edge_names(self.model, arcs), "cpdag": edge_names(self.model, *class_of(self.model, arcs))}
        report |= {"optimal": is_optimal} | ({} if gap is None else {"gap": gap * (1 + (search.by != "log_marginal"))})
        quality, notes = "exact" if is_optimal else "approximate", tuple(self._notes(graph, declared))
        return Answer(report, search.method, quality, notes=notes), arcs - declared

    def _notes(self, graph: SearchGraph, declared: set[Edge]) -> Iterator[str]:
        """On what the search could not have found."""
        nodes, variables = self.nodes, self.model.variables
        if len(nodes.ids) > 1 and not graph.space.allowed.any():
            yield "no edge can be added: a written table keeps its parents, so declare only the variables"
        elif nodes.is_real.sum() > 1:
            yield "no edge is sought from a real variable, and so none between two of them"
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
            hint = "`by` in `read` tells series apart"
            raise Error("there must be at least two rows, or two series, to draw from", None, hint)
        # Individuals are sorted by their cells, so that neither the rows' order nor the columns' can matter.
        discrete = np.flatnonzero((self.encoded.column_of >= 0) & ~self.encoded.is_real).tolist()
        by_name = np.argsort([self.model.variables.name(variable) for variable in discrete])
        order = np.lexsort([*rows.reals[:, rows.is_first], *rows.codes[by_name][:, rows.is_first]])

        # Only the encoded rows go to the replicates.
        learner = copy(self)
        learner.context, learner.progress = self.context.portable()._replace(threads=1), quiet
        learner.encoded = self.encoded._replace(data=Data((), 0))
        seeds, frequencies = random.integers(2**62, size=count).tolist(), dict[Edge, float]()
        replicates = executor.map(
            _replicate, seeds, executor.shared(learner), search, executor.shared(order), threads=self.context.threads
        )
        for done, (sure, unsure) in enumerate(replicates, 1):
            for edge in [*sure, *sure, *unsure, *((b, a) for a, b in unsure)]:
                frequencies[edge] = frequencies.get(edge, 0) + 0.5
            self.progress(f"bootstrap: replicate {done:,} of {count:,}")
        value = self.by_name({edge: frequency / count for edge, frequency in frequencies.items()})
        errors = {
            name: float(np.sqrt(max(frequency * (1 - frequency), 1 / count) / count))
            for name, frequency in value.items()
        }
        return Answer(value, search.method, "estimate", {"replicates": count}, errors)

    def by_name(self, numbers: Mapping[Edge, float]) -> dict[str, float]:
        named = {edge_names(self.model, [edge])[0]: float(number) for edge, number in numbers.items()}
        return dict(sorted(named.items(), key=lambda pair: (-round(pair[1], 12), pair[0])))


def _replicate(seed: int, original: Learner, search: Search, order: Ints) -> tuple[set[Edge], set[Edge]]:
    """The class of the graph learned from individuals drawn again."""
    rows = original.encoded.rows
    sizes = rows.weights[rows.is_first]
    drawn = np.empty(len(sizes))
    drawn[order] = np.random.default_rng(seed).multinomial(int(sizes.sum()), sizes[order] / sizes.sum())
    learner = Learner(original.context, original.encoded._replace(rows=rows._replace(weights=drawn[rows.series_of()])))
    space = learner.nodes.space(arcs_of(original.model), search.most_parents)
    graph, _ = learner.find(search._replace(seed=seed), space, _BOOTSTRAP_WORK)
    arcs, number = learner.nodes.arcs(graph.parents), learner.nodes.number
    may_turn = graph.space.allowed.T & ~graph.space.fixed
    return class_of(original.model, arcs, {(a, b) for a, b in arcs if not may_turn[number[b], number[a]]})
