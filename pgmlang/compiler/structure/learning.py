"""`score`, `learn_edges`, `bootstrap` and `graph_posterior`. Holes and latent variables go through structural EM."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import copy
from functools import cached_property
from math import log
from typing import Any, NamedTuple

import numpy as np

from pgmlang.compiler import fitting
from pgmlang.compiler.approximate.core import Answer
from pgmlang.compiler.coding import Coded
from pgmlang.compiler.layout import Layout, Wish
from pgmlang.compiler.lower import NOWHERE
from pgmlang.compiler.params import ALL_DISCRETE
from pgmlang.compiler.structure.nodes import Edge, Nodes, arcs_of, class_of, edge_names
from pgmlang.compiler.using import Bench
from pgmlang.errors import Error, listing
from pgmlang.execution.executor import quiet
from pgmlang.infer.approximate.driver import Unreliable
from pgmlang.ir.arrays import Ints
from pgmlang.ir.data import Data
from pgmlang.ir.learned import Learned
from pgmlang.ir.model import FIRST, Edges, Model, Prior
from pgmlang.learn.climb import Settings
from pgmlang.structure import families, mcmc, posterior
from pgmlang.structure.counting import Rule
from pgmlang.structure.moves import Graph
from pgmlang.structure.optimum import branch_and_bound
from pgmlang.structure.scoring import Parents, Scorer, Table
from pgmlang.structure.searches import SEARCHES, Effort

_ROUNDS = 10  # of structural EM
_COMPLETED_ROWS, _FEWEST_DRAWS, _MOST_DRAWS = 100_000, 4, 2000
_ROUND_SHARE, _BOOTSTRAP_SHARE = 1 / 2, 1 / 8  # of a search's usual work


class Search(NamedTuple):
    """All that is needed to run it again on other rows."""

    method: str = "iterated"
    by: str = "log_marginal"
    most_parents: int | None = None
    options: Mapping[str, Any] = {}
    seed: int = 0


class Learner:
    """`bench.model` holds the declared edges, and those learned before only if they are to be scored."""

    def __init__(self, bench: Bench, coded: Coded, progress: Callable[[str], None]) -> None:
        self.bench, self.model, self.progress, self.nodes = bench, bench.model, progress, Nodes(bench.model)
        self.coded = fitting.prepared(bench, coded, merges=False)
        self.nodes.require_few_states(self.coded, bench.budget)
        self.total, holes = (
            float(self.coded.rows.weights.sum()),
            self.coded.holes()[self.nodes.steps.now[self.nodes.ids]],
        )
        self.has_holes, self.is_exact = (
            bool(holes[~self.nodes.is_real].any()),
            not np.isnan(self.coded.rows.reals).any(),
        )
        self.is_exact &= not self.has_holes

    @cached_property
    def _table(self) -> Table:
        return self.nodes.table(self.coded, self.coded.rows)

    def _scorer(self, table: Table, by: str) -> Scorer:
        return Scorer(table, self.nodes.rules(by, self.total), self.bench.threads, self.bench.journal)

    def _all_free(self, arcs: set[Edge]) -> Bench:
        """The model with these edges, and with no table but its functions'."""
        plates = tuple(plate for plate in self.model.plates if plate.is_function)
        pairs = np.array(sorted(arcs), np.int64).reshape(-1, 2)
        priors = {ALL_DISCRETE: Prior("bdeu", np.ones(()), NOWHERE), **self.model.priors}
        model = Model(self.model.variables, plates, (Edges(pairs, NOWHERE),), priors=priors)
        return self.bench._replace(model=model, learned=Learned(), remark=lambda _: None)

    def _fitted(self, bench: Bench, estimate: str, seed: int, **settings: Any) -> fitting.Fitted:
        told = Settings(
            on_iteration=lambda steps, _: self.progress(f"fitting the graph: iteration {steps:,}"), **settings
        )
        request = fitting.Request(estimate, None, Wish((), False), told, lambda: np.random.default_rng([seed, 0, 1]))
        return fitting.fit(bench, self.coded, request, diagnoses=False)

    def score(self, arcs: set[Edge], seed: int, scorer: Scorer | None = None) -> dict[str, Any]:
        nodes, parents = self.nodes, self.nodes.parents(arcs)
        has_own_first = any(nodes.steps.copy[child] == FIRST for _, child in arcs)
        if not self.is_exact or nodes.has_row_priors() or nodes.functions or has_own_first or self.coded.parts:
            bench = self._all_free(arcs)
            report, marginal = (
                self._fitted(bench, estimate, seed, tolerance=1e-7).report for estimate in ("mle", "bayes")
            )
            return {"log_marginal": marginal["log_marginal"]} | {
                name: report[name] for name in ("loglik", "parameters", "bic", "aic")
            }
        scorer, rules = scorer or self._scorer(self._table, "bic"), nodes.rules("log_marginal", self.total)
        own = [(child, own) for child, own in enumerate(parents) if not scorer.table.is_lag[child]]
        loglik, count = (
            sum(scorer.family(*family, Rule(np.zeros(0))) for family in own),
            sum(scorer.parameters(*f) for f in own),
        )
        found = {"log_marginal": sum(scorer.family(*family, rules[family[0]]) for family in own), "loglik": loglik}
        return found | {
            "parameters": count,
            "bic": -2 * loglik + count * log(self.total),
            "aic": -2 * loglik + 2 * count,
        }

    def _completed(self, arcs: set[Edge], seed: int, random: np.random.Generator) -> Table:
        """Each row several times, its holes drawn from their posterior under the fitted graph: expected counts."""
        bench, coded = self._all_free(arcs), self.coded.counted()
        learned, rows = self._fitted(bench, "bayes", seed, iterations=200, tolerance=1e-5).learned, coded.rows
        draws = int(np.clip(_COMPLETED_ROWS / rows.size, _FEWEST_DRAWS, _MOST_DRAWS))
        if rows.is_first.all():  # a heavy row is split, so that its draws are no noisier than its weight's worth
            parts = np.ceil(rows.weights / max(draws / _FEWEST_DRAWS, rows.weights.sum() / _COMPLETED_ROWS)).astype(
                np.int64
            )
            rows = rows._replace(weights=rows.weights / parts).take(np.repeat(np.arange(rows.size), parts))
        discrete = np.unique(self.nodes.steps.now[self.nodes.ids[~self.nodes.is_real]]).tolist()
        layout = Layout(bench.model, learned, coded, bench.budget, seeds=discrete)
        drawn = bench.engine(layout, rows).drawn(layout.problem.numbers(layout.problem.cells), discrete, draws, random)
        codes = np.zeros((len(self.model.variables.cards), draws * rows.size), np.int16)
        codes[discrete] = drawn.reshape(len(discrete), -1)
        repeated = rows._replace(weights=rows.weights / draws).take(np.tile(np.arange(rows.size), draws))
        return self.nodes.table(coded, repeated, codes)  # type: ignore[arg-type]

    def _run(
        self, search: Search, table: Table, start: list[Parents] | None, effort: Effort
    ) -> tuple[Graph, float | None]:
        space, options = self.nodes.space(arcs_of(self.model), search.most_parents), dict(search.options)
        options.pop("seconds", None)
        graph = Graph(self._scorer(table, search.by), space, start or space.fixed_parents())
        if search.method == "branch_and_bound":
            return branch_and_bound(graph, effort)
        return SEARCHES[search.method](graph, effort, **options), None

    def find(self, search: Search, share: float = 1) -> tuple[Graph, float | None]:
        """With the gap of a bound, if the search has one."""
        random = np.random.default_rng([search.seed, 0, 2])

        def effort(times: float, rounds: int = 1) -> Effort:
            return Effort(
                random, self.progress, share * times, (seconds := search.options.get("seconds")) and seconds / rounds
            )

        if not self.has_holes:
            return self._run(search, self._table, None, effort(1))
        arcs, parents, seen = arcs_of(self.model), None, list[object]()
        while len(seen) < _ROUNDS and class_of(self.model, arcs)[0] | {*map(frozenset, arcs)} not in seen:
            seen.append(class_of(self.model, arcs)[0] | {*map(frozenset, arcs)})
            graph, _ = self._run(
                search, self._completed(arcs, search.seed, random), parents, effort(_ROUND_SHARE, _ROUNDS)
            )
            arcs, parents = self.nodes.arcs(graph.parents) | arcs_of(self.model), graph.parents
        return graph, None

    def learn(self, search: Search) -> tuple[Answer, set[Edge]]:
        """And the edges that it adds."""
        (graph, gap), declared = self.find(search), arcs_of(self.model)
        arcs = self.nodes.arcs(graph.parents) | declared
        self._remark_on_idle(graph, declared)
        report = self.score(arcs, search.seed, graph.scorer if self.is_exact else None)
        is_optimal = gap == 0 and self.is_exact
        report |= {"edges": edge_names(self.model, arcs), "cpdag": edge_names(self.model, *class_of(self.model, arcs))}
        report |= {"optimal": is_optimal} | ({} if gap is None else {"gap": gap * (1 + (search.by != "log_marginal"))})
        return Answer(report, search.method, "exact" if is_optimal else "approximate", {}), arcs - declared

    def _remark_on_idle(self, graph: Graph, declared: set[Edge]) -> None:
        """Says what the search could not have found."""
        nodes, variables, remark = self.nodes, self.model.variables, self.bench.remark
        if len(nodes.ids) > 1 and not graph.space.allowed.any():
            remark("no edge can be added: a written table keeps its parents, so declare only the variables")
        elif nodes.is_real.sum() > 1:
            remark("a real variable can have no children, so no edge is sought between two of them")
        joined = {variable for edge in declared for variable in edge}
        if alone := [block.name for block in variables.blocks if block.latent and joined.isdisjoint(block.ids)]:
            remark(f"no edge is likely to be found for the latent {listing(alone)}: declare some to start from")

    def bootstrap(self, search: Search, count: int, random: np.random.Generator) -> Answer:
        """An edge that neither a replicate's class nor the declarations direct counts half each way."""
        rows, executor = self.coded.rows, self.bench.executor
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

        # Only the coded rows go to the replicates.
        learner = copy(self)
        learner.bench, learner.progress = self.bench.portable()._replace(threads=1), quiet
        learner.coded = self.coded._replace(data=Data((), 0))
        seeds, shares = random.integers(2**62, size=count).tolist(), dict[Edge, float]()
        replicates = executor.map(
            _replicate, seeds, executor.shared(learner), search, executor.shared(order), threads=self.bench.threads
        )
        for done, (sure, unsure) in enumerate(replicates, 1):
            for edge in [*sure, *sure, *unsure, *((b, a) for a, b in unsure)]:
                shares[edge] = shares.get(edge, 0) + 0.5
            self.progress(f"bootstrap: replicate {done:,} of {count:,}")
        value = self._by_name({edge: own / count for edge, own in shares.items()})
        errors = {name: float(np.sqrt(max(own * (1 - own), 1 / count) / count)) for name, own in value.items()}
        return Answer(value, search.method, "estimate", {"replicates": count}, errors)

    def _column_names(self) -> list[str]:
        coded = self.coded
        return [self.model.variables.name(v) for v in np.flatnonzero((coded.column_of >= 0) & ~coded.is_real).tolist()]

    def _by_name(self, numbers: Mapping[Edge, float]) -> dict[str, float]:
        named = {edge_names(self.model, [edge])[0]: float(number) for edge, number in numbers.items()}
        return dict(sorted(named.items(), key=lambda pair: (-round(pair[1], 12), pair[0])))

    def posterior(self, search: Search, method: str | None, steps: int | None) -> Answer:
        """With holes, it is that of the expected counts under the best graph, and so is too sure."""
        nodes, size, random = self.nodes, len(self.nodes.ids), np.random.default_rng([search.seed, 0, 3])
        method = method or ("exact" if size <= posterior.EASY_NODES else "mcmc")
        if size > (most := posterior.MOST_NODES if method == "exact" else families.MOST_NODES):
            hint = "use mcmc" if method == "exact" else "use bootstrap"
            raise Error(f"{method} takes at most {most} variables, and there are {size}", None, hint)
        if nodes.has_row_priors():
            raise Error(
                "a prior for each setting of some parents suits only one graph", None, "give one row of counts, or bdeu"
            )
        table = (
            self._table
            if not self.has_holes
            else self._completed(nodes.arcs(self.find(search)[0].parents), search.seed, random)
        )
        scorer, space = self._scorer(table, "log_marginal"), nodes.space(None, search.most_parents)
        present = nodes.parents(arcs_of(self.model))
        pairs = {
            (int(nodes.ids[parent]), int(nodes.ids[child])): (child, parent)
            for child, parent in np.argwhere(space.allowed).tolist()
        }
        if method == "exact":
            log_total, chances = posterior.exact(scorer, space, self.progress)
            is_allowed = all(
                len(own) <= space.most_parents and space.allowed[child, list(own)].all()
                for child, own in enumerate(present)
            )
            current = min(1.0, float(np.exp(Graph(scorer, space, present).score - log_total))) if is_allowed else 0.0
            value = {"current": current, "edges": self._by_name({edge: chances[at] for edge, at in pairs.items()})}
            return Answer(value, method, "exact" if self.is_exact else "approximate", {})
        start, effort = Graph(scorer, space, space.fixed_parents()), Effort(random, self.progress, 1, None)
        try:
            found = mcmc.sample(start, effort, np.array(list(map(families.mask_of, present))), steps)
        except Unreliable as fault:
            raise Error(f"mcmc gives no answer here: {fault.reason}", None, fault.hint) from None
        floor = size / found.diagnostics["steps"]
        edges, spreads = (
            found.edges.mean(axis=0),
            np.hypot(found.edges.std(axis=0, ddof=1), floor) / np.sqrt(len(found.edges)),
        )
        value = {
            "current": float(found.current.mean()),
            "edges": self._by_name({edge: edges[at] for edge, at in pairs.items()}),
        }
        errors = {"current": float(np.hypot(found.current.std(ddof=1), floor) / np.sqrt(len(found.edges)))}
        by_edge = {"edges": self._by_name({edge: spreads[at] for edge, at in pairs.items()})}
        return Answer(
            value, method, "estimate" if self.is_exact else "approximate", found.diagnostics, errors | by_edge
        )


def _replicate(seed: int, whole: Learner, search: Search, order: Ints) -> tuple[set[Edge], set[Edge]]:
    """The class of the graph learned from individuals drawn again."""
    rows = whole.coded.rows
    sizes = rows.weights[rows.is_first]
    drawn = np.empty(len(sizes))
    drawn[order] = np.random.default_rng(seed).multinomial(int(sizes.sum()), sizes[order] / sizes.sum())
    learner = Learner(whole.bench, whole.coded._replace(rows=rows._replace(weights=drawn[rows.series_of()])), quiet)
    graph, _ = learner.find(search._replace(seed=seed), _BOOTSTRAP_SHARE)
    arcs, number = learner.nodes.arcs(graph.parents), learner.nodes.number
    may_turn = graph.space.allowed.T & ~graph.space.fixed
    return class_of(whole.model, arcs, {(a, b) for a, b in arcs if not may_turn[number[b], number[a]]})
