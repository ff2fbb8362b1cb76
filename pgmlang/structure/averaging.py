"""`graph_posterior`: chooses how to sum over graphs, and names the edges."""

from __future__ import annotations

from typing import Any

import numpy as np

from pgmlang.engines.approximate.driver import Unreliable
from pgmlang.errors import Error
from pgmlang.ir.answer import Answer
from pgmlang.ir.arrays import Floats
from pgmlang.structure import families, incomplete, mcmc, posterior
from pgmlang.structure.incomplete import Judge
from pgmlang.structure.learning import Learner, Search
from pgmlang.structure.moves import Graph
from pgmlang.structure.nodes import arcs_of
from pgmlang.structure.scoring import Dag, ScoredData, Scorer
from pgmlang.structure.searches import Effort

_SUMMED_NODES, _MOST_SUMMED_NODES, _SUMMING_WORK = 4, 8, 3e10
_FEW_ROWS = 60  # too few for Laplace's method, and few enough for any holes to mix
_SLOW = 5.0  # rows for each that shows the three emptiest columns, past which drawn holes mix slowly
_START_SHARE = 1 / 4  # of a search's usual work


class Averager:
    def __init__(self, learner: Learner, search: Search) -> None:
        self.learner, self.search, self.nodes = learner, search, learner.nodes
        self.space, self.fits = self.nodes.space(None, search.most_parents), learner.fits(search.seed)
        self.effort = Effort(np.random.default_rng([search.seed, 0, 3]), learner.progress, 1, None)
        self.present = tuple(self.nodes.parents(arcs_of(learner.model)))

    def answer(self, method: str | None, steps: int | None) -> Answer:
        learner, nodes, size = self.learner, self.nodes, len(self.nodes.ids)
        if size > (most := posterior.MOST_NODES if method == "exact" else families.MOST_NODES):
            hint = "use mcmc" if method == "exact" else "use bootstrap"
            raise Error(f"{method or 'mcmc'} takes at most {most} variables, and there are {size}", None, hint)
        if nodes.has_row_priors():
            raise Error(
                "a prior for each setting of some parents suits only one graph", None, "give one row of counts, or bdeu"
            )
        table = learner.table
        try:
            if set(np.flatnonzero((table.codes < 0).any(axis=1)).tolist()) - nodes.functions:
                return self._with_holes(method, steps)
            if learner.has_holes:  # only what `:=` works out from the other cells
                table = self.fits.imputed(self.present, self.effort.random, None)
            scorer = learner.scorer(table, "log_marginal")
            if method == "exact" or (method is None and size <= posterior.EASY_NODES):
                return self._exact(scorer)
            start = Graph(scorer, self.space, self.space.fixed_parents())
            return self._sampled(mcmc.sample(start, self.effort, self.present, steps))
        except Unreliable as fault:
            raise Error(f"mcmc gives no answer here: {fault.reason}", None, fault.hint) from None

    def _named(self, current: float, edges: Floats) -> dict[str, Any]:
        ids, pairs = self.nodes.ids.tolist(), np.argwhere(self.space.allowed).tolist()
        by_edge = {(ids[parent], ids[child]): edges[child, parent] for child, parent in pairs}
        return {"current": float(current), "edges": self.learner.by_name(by_edge)}

    def _is_present_allowed(self) -> bool:
        return all(
            len(own) <= self.space.most_parents and self.space.allowed[child, list(own)].all()
            for child, own in enumerate(self.present)
        )

    def _exact(self, scorer: Scorer) -> Answer:
        log_total, chances = posterior.exact(scorer, self.space, self.learner.progress)
        score = Graph(scorer, self.space, self.present).score if self._is_present_allowed() else -np.inf
        value = self._named(min(1.0, np.exp(score - log_total)), chances)
        return Answer(value, "exact", "exact" if self.learner.is_exact else "approximate", {})

    def _sampled(self, chains: mcmc.Sampled) -> Answer:
        floor = len(self.present) / chains.diagnostics["steps"]
        shares = chains.current, chains.edges
        errors = self._named(*(np.hypot(own.std(axis=0, ddof=1), floor) / np.sqrt(len(own)) for own in shares))
        quality = "estimate" if self.learner.is_exact else "approximate"
        return Answer(self._named(*(own.mean(axis=0) for own in shares)), "mcmc", quality, chains.diagnostics, errors)

    def _with_holes(self, method: str | None, steps: int | None) -> Answer:
        """Drawing the holes is right in the long run, which is very long if they are most of the data. Scoring the
        graphs one by one does not mind that, but can reach only a few thousand."""
        learner, table, size = self.learner, self.learner.table, len(self.present)
        if self.nodes.functions:
            hint = "leave out the variables that `:=` defines, or use bootstrap"
            raise Error("with holes in the data, every table must be free to take other parents", None, hint)
        is_shown = table.codes >= 0
        emptiest = np.argsort(is_shown @ table.weights, kind="stable")[:3]
        slowness = (learner.total + 1) / (is_shown[emptiest].all(axis=0) @ table.weights + 1)
        best = tuple(learner.find(self.search, self.space, _START_SHARE)[0].parents)
        is_hard = slowness > _SLOW or not self.fits.can_impute()
        is_summed = size <= (_MOST_SUMMED_NODES if is_hard else _SUMMED_NODES) and learner.total > _FEW_ROWS
        if (method == "exact" or (method is None and is_summed)) and (answer := self._summed(best)):
            return answer
        if method == "exact":
            raise Error("with these holes, too many graphs are likely to score them all", None, "use mcmc or bootstrap")
        if not self.fits.can_impute():
            raise Error("mcmc draws each individual's holes, and these weights are too large", None, "use bootstrap")

        def impute(dag: Dag, given: ScoredData | None) -> tuple[Scorer, float]:
            imputed, work = self.fits.imputed(dag, self.effort.random, given), self.fits.imputing_work()
            return Scorer(imputed, self.nodes.rules("log_marginal", learner.total), learner.context.threads), work

        judge = Judge(lambda dag: self.fits.score(dag, "log_marginal"))
        holes = mcmc.Holes(impute, judge, float(slowness))
        return self._sampled(mcmc.sample_with_holes(holes, best, self.space, self.effort, self.present, steps))

    def _summed(self, best: Dag) -> Answer | None:
        def evidence(dag: Dag) -> tuple[float, float]:
            self.learner.progress(f"scoring graphs: {len(judge.scores):,} so far")
            return self.fits.evidence(dag)

        judge = Judge(evidence, incomplete.equivalence_class if self.nodes.scores_classes("log_marginal") else tuple)
        starts = [best, tuple(self.space.fixed_parents()), *[self.present] * self._is_present_allowed()]
        chances = incomplete.summed(starts, judge, self.learner.available("log_marginal"), self.space, _SUMMING_WORK)
        if chances is None:
            return None
        edges = np.zeros(self.space.allowed.shape)
        for dag, chance in chances.items():
            for child, own in enumerate(dag):
                edges[child, list(own)] += chance
        value = self._named(chances.get(self.present, 0.0), edges.clip(0, 1))
        return Answer(value, "exact", "approximate", {"graphs": len(chances)})
