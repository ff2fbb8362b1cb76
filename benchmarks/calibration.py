"""How often an estimate is within 1.96 standard errors of the exact value, over random models and seeds.

The runs are short, and the proposal's tables small, so that the errors are real. A refusal counts as neither.
A second table is of first-order transitions, where a sampler must be within its error of a closed form, or refuse.
"""

import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
from measure import finish, table, target

import pgmlang

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import transitions

MODELS = int(sys.argv[1]) if len(sys.argv) > 1 else 300
RUNS = [
    ("P", "gibbs(sweeps = 400)"),
    ("expect", "gibbs(sweeps = 400)"),
    ("P", "importance(max_cells = 8, samples = 10000)"),
    ("logZ", "importance(max_cells = 8, samples = 10000)"),
    ("P", "ais(temperatures = 300)"),
    ("logZ", "ais(temperatures = 300)"),
]


def random_model(random: np.random.Generator) -> str:
    """A spin glass, a dense Markov network, or a Bayesian network with zeros and observed leaves; over x[1..30]."""
    kind = random.integers(3)
    if kind == 0:
        pairs = [(i, j) for i in range(1, 31) for j in (i + 1, i + 5) if j <= 30 and (j - i == 5 or i % 5)]
        terms = [f"{random.normal() * 0.6} * x[{i}] * x[{j}]" for i, j in pairs]
        return f"var x[30] : spin; energy {' + '.join(terms)} + {(0.3 * random.normal(size=30)).tolist()} @ x"
    lines = ["var x[30] : 1..3" if kind == 1 else "var x[30], y[15] : 1..2"]
    if kind == 1:
        pairs = [(i, j) for i in range(1, 31) for j in random.choice(30, 2, replace=False) + 1 if i != j]
        return "\n".join(
            lines + [f"factor(x[{i}], x[{j}]) = {np.exp(0.5 * random.normal(size=(3, 3))).tolist()}" for i, j in pairs]
        )
    for at in range(45):
        parents = random.permutation(min(at, 30))[:3] + 1
        cells = random.dirichlet([1.5, 1.5], [2] * len(parents))
        cells = np.where((random.random((*cells.shape[:-1], 1)) < 0.08) & (at > 0), [1, 0], cells)
        head = ", ".join(f"x[{parent}]" for parent in parents)
        lines.append(
            f"P({f'x[{at + 1}]' if at < 30 else f'y[{at - 29}]'}{' | ' * bool(head)}{head}) = {cells.tolist()}"
        )
    return "\n".join([*lines, "observe(y = 1)"])


def random_transition(random: np.random.Generator) -> transitions.Transition:
    """Near the point where its two phases have the same weight."""
    count, states, odds = int(random.integers(12, 61)), int(random.choice([3, 5, 10, 20])), random.uniform(-4, 4)
    critical = 2 * (states - 1) / (states - 2) * np.log(states - 1) / count
    return [
        lambda: transitions.potts(count, states, critical * random.uniform(0.93, 1.07), random.choice([0, 0.02])),
        lambda: transitions.three_spin(count // 2 + 4, odds),
        lambda: transitions.needle(count // 2, odds),
        lambda: transitions.lattice_gas(count, random.uniform(4, 20) / count, odds),
        lambda: transitions.machine(2 * count, random.uniform(0.4, 1.2), odds),
    ][random.integers(5)]()


def first_order() -> None:
    misses: dict[tuple[str, str], list[float]] = {run: [] for run in RUNS if run[0] != "expect"}
    for seed in range(count := MODELS // 3):
        case, session = (
            random_transition(np.random.default_rng(seed)),
            pgmlang.Session(seed=seed, on_note=lambda _: None),
        )
        session.run(case.model)
        for (name, method), errors in misses.items():
            query, exact = ("logZ()", case.log_z) if name == "logZ" else (f"P({case.event})", case.chance)
            with suppress(pgmlang.Error):
                found = session.run(f"{query} using {method}")
                errors.append(abs(found.value - exact) / (found.std_error + 1e-9))
    rows = [
        [
            f"`{name}`",
            f"`{method}`",
            str(len(errors)),
            str(sum(e <= 1.96 for e in errors)),
            f"{max(errors, default=0):.1f}",
        ]
        for (name, method), errors in misses.items()
    ]
    table(["Query", "Method", f"Answered, of {count}", "Covered", "Most standard errors off"], rows)
    errors = np.concatenate(list(misses.values()))
    target("first-order transitions, per cent covered", 100 * np.mean(errors <= 1.96), at_least=85)
    target("first-order transitions, most standard errors off", errors.max(), at_most=5)


def ordinary() -> None:
    covered: dict[tuple[str, str], list[bool]] = {run: [] for run in RUNS}
    for seed in range(MODELS):
        random, session = np.random.default_rng(seed), pgmlang.Session(seed=seed, on_note=lambda _: None)
        session.run(random_model(random))
        queries = {"P": f"P(x[{random.integers(1, 31)}] = 1)", "expect": "expect(sum(x))", "logZ": "logZ()"}
        exact = {name: session.run(query).value for name, query in queries.items()}
        for (name, method), hits in covered.items():
            try:
                found = session.run(f"{queries[name]} using {method}")
            except pgmlang.Error:
                continue
            hits.append(abs(found.value - exact[name]) <= 1.96 * found.std_error + 1e-12)
    rows = [
        [f"`{name}`", f"`{method}`", str(len(hits)), f"{100 * np.mean(hits):.1f}%"]
        for (name, method), hits in covered.items()
    ]
    table(["Query", "Method", f"Answered, of {MODELS}", "Covered"], rows)
    target("answers, at fewest", min(map(len, covered.values())), at_least=2 * MODELS // 3)
    target("per cent covered, at worst", min(100 * np.mean(hits) for hits in covered.values()), at_least=90)


if __name__ == "__main__":
    ordinary()
    first_order()
    finish()
