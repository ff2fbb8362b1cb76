"""Structure searches beside pyAgrum's and, if R has it, bnlearn's, on sampled rows with shuffled columns.

Every graph is scored by pgmlang, as BDeu(1) less the generating network's. Reading the data is left out for both.
"""

import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
import pyagrum
from measure import SCRATCH, finish, network, peak_megabytes, seconds, table, target

import pgmlang

ROWS = {
    "child": 10_000,
    "insurance": 20_000,
    "alarm": 20_000,
    "hailfinder": 20_000,
    "hepar2": 20_000,
    "win95pts": 10_000,
    "andes": 5000,
}


def sampled(name: str, rows: int) -> tuple[Path, list[str]]:
    source = pgmlang.load(network(name))
    frame = source.run(f"sample({rows})").to_polars().cast(pl.String)
    columns = [name for name in np.random.default_rng(0).permutation(frame.columns) if frame[name].n_unique() > 1]
    frame.select(("s" + pl.col(column)).alias(column) for column in columns).write_csv(path := SCRATCH / f"{name}.csv")
    return path, [edge for edge in source.run("edges()").value if set(edge.split(" -> ")) <= set(columns)]


def session_on(path: Path) -> pgmlang.Session:
    session = pgmlang.Session(on_note=lambda _: None)
    session.run(f'let d = read("{path}"); var all from d')
    return session


def score_of(path: Path, edges: list[str]) -> float:
    declared = "\n".join("`" + edge.replace(" -> ", "` -> `") + "`" for edge in edges)
    return session_on(path).run(f"{declared}\nscore(d)").value["log_marginal"]


def peer(path: Path, search: str) -> tuple[float, float]:
    edges: list[str] = []

    def prepare() -> pyagrum.BNLearner:
        learner = pyagrum.BNLearner(str(path))
        learner.useScoreBDeu()
        learner.useNoPrior()
        learner.useGreedyHillClimbing() if search == "hill_climb" else learner.useLocalSearchWithTabuList()
        return learner

    def learn(learner: pyagrum.BNLearner) -> None:
        edges[:] = [" -> ".join(map(learner.nameFromId, arc)) for arc in learner.learnDAG().arcs()]

    return seconds(learn, prepare, most=3), score_of(path, edges)


def bnlearn(path: Path, search: str) -> tuple[float, float]:
    program = f"""d <- read.csv("{path}", stringsAsFactors = TRUE)
        t <- system.time(g <- bnlearn::{search}(d, score = "bde", iss = 1))[["elapsed"]]
        cat(t, paste(g$arcs[, 1], "->", g$arcs[, 2]), sep = "\\n")"""
    taken, *edges = subprocess.run(
        ["Rscript", "-e", program], capture_output=True, text=True, check=True
    ).stdout.splitlines()
    return float(taken), score_of(path, edges)


def has_bnlearn() -> bool:
    return (
        bool(shutil.which("Rscript"))
        and not subprocess.run(["Rscript", "-e", "library(bnlearn)"], capture_output=True).returncode
    )


def compare(name: str) -> dict[str, tuple[float, float]]:
    path, edges = sampled(name, ROWS[name])
    session, truth, found = session_on(path), score_of(path, edges), {}
    session.run("learn_edges(d) using hill_climb")
    for search in ("hill_climb", "tabu", "iterated", "beam", "genetic"):
        result = session.run(call := f"learn_edges(d) using {search}")
        taken = seconds(lambda _, call=call: session.run(call), most=5) if search == "hill_climb" else result.seconds
        found[search] = taken, result.value["log_marginal"] - truth
    for search in ("hill_climb", "tabu"):
        taken, score = peer(path, search)
        found[f"pyAgrum {search}"] = taken, score - truth
    for search in ("hc", "tabu") if has_bnlearn() else ():
        taken, score = bnlearn(path, search)
        found[f"bnlearn {search}"] = taken, score - truth
    return found


def large_cases() -> None:
    proof = session_on(sampled("child", 10_000)[0]).run("learn_edges(d, max_parents = 3) using branch_and_bound")
    target("child, seconds to prove the optimum", proof.seconds if proof.value["optimal"] else np.inf, at_most=60)
    program = f'let d = read("{sampled("link", 5000)[0]}"); var all from d; learn_edges(d) using hill_climb'
    start = time.perf_counter()
    target("link, peak MB", peak_megabytes(f"import pgmlang; pgmlang.Session().run({program!r})"), at_most=2000)
    target("link, seconds for the whole process", time.perf_counter() - start, at_most=60)


def main(names: list[str]) -> None:
    found = {name: compare(name) for name in names}
    rows = [[name, *(f"{taken:.2f}, {score:+.0f}" for taken, score in own.values())] for name, own in found.items()]
    table(["Seconds, score", *found[names[0]]], rows)
    ratios = [own["pyAgrum hill_climb"][0] / own["hill_climb"][0] for own in found.values()]
    target("hill_climb, times faster in geometric mean", float(np.exp(np.log(ratios).mean())), at_least=5)
    leads = [
        own["iterated"][1] - max(score for name, (_, score) in own.items() if " " in name) for own in found.values()
    ]
    target("the default, least lead over the best peer", min(leads) + 1e-6, at_least=0)
    shares = [own["iterated"][0] / max(1, 3 * own["pyAgrum tabu"][0]) for own in found.values()]
    target("the default, greatest share of its allowed time", max(shares), at_most=1)
    for search in ("beam", "genetic"):
        gains = np.array([own[search][1] - own["hill_climb"][1] for own in found.values()])
        target(f"{search}, share of the networks above hill_climb", float((gains > 1e-6).mean()), at_least=0.51)
        target(f"{search}, networks below hill_climb", float((gains < -1e-6).sum()), at_most=0)


if __name__ == "__main__":
    main(sys.argv[1:] or list(ROWS))
    if len(sys.argv) == 1:
        large_cases()
    finish()
