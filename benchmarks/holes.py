"""Structure from rows with holes, by simulation from 10% to 90% blank.

Graphs and tables are drawn from the very prior that `graph_posterior` assumes, so of the edges to which it gives a
probability p, a share p must be real. Searches are held to the true graph's own `score`.
"""

from itertools import permutations

import networkx as nx
import numpy as np
import polars as pl
from measure import finish, network, table, target

import pgmlang

BLANKS = (0.1, 0.3, 0.5, 0.7, 0.9)
SEARCHES = ("hill_climb", "tabu", "iterated", "beam", "genetic", "branch_and_bound")
TRIALS = 24
Columns = dict[str, np.ndarray]


def simulated(
    random: np.random.Generator, size: int, rows: int, blank: float, is_mar: bool
) -> tuple[Columns, list[str]]:
    """With `is_mar`, v0 is never blank, and decides how often the others are."""
    pairs = [(a, b) for a in range(size) for b in range(a)]
    while True:
        ways = random.integers(3, size=len(pairs))
        graph = nx.DiGraph([pair[:: 3 - 2 * way] for pair, way in zip(pairs, ways.tolist(), strict=True) if way])
        if nx.is_directed_acyclic_graph(graph):
            break
    graph.add_nodes_from(range(size))
    bits = np.zeros((size, rows), int)
    for child in nx.topological_sort(graph):
        parents = list(graph.predecessors(child))
        chances = random.beta(*[0.5 ** (1 + len(parents))] * 2, [2] * len(parents))
        bits[child] = random.random(rows) < chances[tuple(bits[parents])]
    is_blank = random.random(bits.shape) < (blank ** np.where(bits[0], 0.5, 2) if is_mar else blank)
    is_blank[0] &= not is_mar
    columns = {f"v{v}": np.where(is_blank[v], np.nan, bits[v]) for v in range(size)}
    return columns, [f"v{a} -> v{b}" for a, b in graph.edges]


def session_on(columns: Columns, edges: list[str] | None = None, text: str = "") -> pgmlang.Session:
    session = pgmlang.Session(on_note=lambda _: None)
    session.bind("d", pl.DataFrame(columns))
    session.run("\n".join([text or f"var {', '.join(columns)} : bit", *(edges or ())]))
    return session


def searches(blank: float, trials: int) -> list[float]:
    """Each search's lead over the true graph, in nats."""
    leads = []
    for trial in range(trials):
        random, by = np.random.default_rng([int(10 * blank), trial]), ("log_marginal", "bic")[trial // 6 % 2]
        columns, edges = simulated(random, 6, 3000, blank, is_mar=random.random() < 0.5)
        found = session_on(columns).run(f"learn_edges(d, by = {by}) using {SEARCHES[trial % 6]}").value
        truth = session_on(columns, edges).run("score(d)").value
        leads.append((found[by] - truth[by]) * (1 if by == "log_marginal" else -0.5))
    return leads


def forecasts(blank: float, trials: int) -> np.ndarray:
    """(edges, 2): the posterior probability, and whether the edge is real."""
    pairs = []
    for trial in range(trials):
        columns, edges = simulated(np.random.default_rng([int(10 * blank), trial, 1]), 4, 2000, blank, trial % 2 == 1)
        chances = session_on(columns).run("graph_posterior(d)").value["edges"]
        pairs += [(chances[name], name in edges) for name in map(" -> ".join, permutations(columns, 2))]
    return np.array(pairs)


def alarm(blank: float) -> tuple[float, float]:
    """The default search's seconds, and its lead over the true graph."""
    source, random = pgmlang.load(network("alarm")), np.random.default_rng(0)
    frame = source.run("sample(5000)").to_polars()
    states = {name: np.unique(frame[name].cast(str).to_numpy(), return_inverse=True)[1] for name in frame.columns}
    columns = {name: np.where(random.random(len(own)) < blank, np.nan, own) for name, own in states.items()}
    text = "\n".join(f"var {name} : 0..{own.max()}" for name, own in states.items())
    found = session_on(columns, None, text).run("learn_edges(d)")
    truth = session_on(columns, source.run("edges()").value, text).run("score(d)").value
    return found.seconds, found.value["log_marginal"] - truth["log_marginal"]


def main() -> None:
    leads = {blank: searches(blank, TRIALS) for blank in BLANKS}
    table(
        ["Blank", "Least lead", "Mean"],
        ([f"{b:.0%}", f"{min(own):+.2f}", f"{np.mean(own):+.2f}"] for b, own in leads.items()),
    )
    target("searches, least lead over the true graph", min(map(min, leads.values())), at_least=-0.1)
    pairs = np.concatenate([forecasts(blank, TRIALS) for blank in BLANKS])
    bins = [pairs[np.minimum(5 * pairs[:, 0], 4).astype(int) == fifth] for fifth in range(5)]
    table(
        ["Edges", "Mean probability", "Share real"],
        ([f"{len(own)}", *(f"{x:.2f}" for x in own.mean(axis=0))] for own in bins),
    )
    misses = [abs(np.diff(own.mean(axis=0))[0]) / np.sqrt(0.25 / len(own)) for own in bins]
    target("graph_posterior, greatest miss in standard errors", max(misses), at_most=3)
    runs = {blank: alarm(blank) for blank in (0.2, 0.5)}
    table(
        ["Alarm, blank", "Seconds", "Lead"],
        ([f"{b:.0%}", f"{taken:.0f}", f"{lead:+.0f}"] for b, (taken, lead) in runs.items()),
    )
    target("alarm, least lead over the true graph", min(lead for _, lead in runs.values()), at_least=0)


if __name__ == "__main__":
    main()
    finish()
