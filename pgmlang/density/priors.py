"""The log density of the params' priors: a sum over their sites, on one tape."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from pgmlang.autodiff.graph import Graph
from pgmlang.autodiff.tape import Tape
from pgmlang.autodiff.tracing import trace
from pgmlang.density.information import over, weighted_root
from pgmlang.families.registry import FAMILIES
from pgmlang.ir.arrays import Floats, Ints
from pgmlang.lower.parameters import Parameter


class LogPrior:
    def __init__(self, params: Sequence[Parameter]) -> None:
        self.params = [param for param in params if param.prior]
        graph, logs, coordinates, weights = Graph(), [], [], []
        for site in (param.prior for param in params if param.prior):
            family, x, cells = FAMILIES[site.family], trace(graph, site.child), trace(graph, site.arguments)
            width = cells.lanes // x.lanes
            arguments = [cells.take(np.arange(at, cells.lanes, width)) for at in range(width)]
            logs.append(family.log_prob(x, *arguments))
            for coordinate, weight in family.information(x, *arguments):
                if coordinate.is_smooth:
                    coordinates.append(coordinate)
                    weights.append(weight + graph.node(np.zeros(coordinate.lanes)))
        parts = {"logs": logs, "coordinates": coordinates, "weights": weights}
        self._tape = Tape({name: graph.concat(nodes or [graph.node(0)]) for name, nodes in parts.items()})

    def value(self, theta: Floats) -> float:
        total = float(self._tape.run(theta)["logs"].sum()) if self.params else 0.0
        return total if total < np.inf else -np.inf

    def gradient(self, theta: Floats) -> Floats:
        if not self.params:
            return np.zeros(len(theta))
        run = self._tape.run(theta)
        return run.gradient("logs", np.ones(run["logs"].shape))

    def root(self, theta: Floats, entries: Ints, empty: Floats) -> Floats:
        """Of its curvature in those entries, in the form of `empty`."""
        if not self.params:
            return empty
        run = self._tape.run(theta)
        return weighted_root(over(run.jacobian("coordinates"), entries), run["weights"][:, 0], empty)
