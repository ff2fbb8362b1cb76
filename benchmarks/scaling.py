"""Start-up time, and how the cost of a chain grows with its length."""

import os
import subprocess
import sys
from pathlib import Path

from measure import SCRATCH, finish, seconds, table, target

import pgmlang

COMMAND = Path(sys.executable).with_name("pgmlang")
ASIA = Path(__file__).parents[1] / "examples" / "asia.pgm"
CHAIN = "const N = 2\nvar x[N] : bit\nP(x[1]) = [0.5, 0.5]\nP(x[i] = 1 | x[i - 1]) = [0.1, 0.8] for i in 2..N\n"


def process(*command: object) -> float:
    def run(_: None) -> None:
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
        subprocess.run(list(map(str, command)), check=True, capture_output=True, env=environment)

    run(None)
    return seconds(run, most=11)


def main() -> None:
    imports, asia = process(sys.executable, "-c", "import numpy, lark"), process(COMMAND, "run", ASIA)
    print(f"import numpy, lark: {imports:.3f} s; pgmlang run asia.pgm: {asia:.3f} s")
    target("start-up, times the imports", asia / imports, at_most=4)

    rows, ratios = [], {"whole process": [], "in process": []}
    for query in ("P(x[N] = 1)", "marginals(all)", "argmax(all)"):
        (path := SCRATCH / "chain.pgm").write_text(CHAIN + query)
        pgmlang.load(path, N=10_000)
        for way, measure in (
            ("whole process", lambda n: process(COMMAND, "run", SCRATCH / "chain.pgm", "--json", "--set", f"N={n}")),
            ("in process", lambda n: seconds(lambda _: pgmlang.load(SCRATCH / "chain.pgm", N=n))),
        ):
            short, long = measure(10_000), measure(100_000)
            ratios[way].append(long / short)
            rows.append([f"`{query}`", way, f"{short:.3f}", f"{long:.3f}", f"{long / short:.1f}"])
    table(["Query", "Timed", "10,000, s", "100,000, s", "Ratio"], rows)
    for way, found in ratios.items():
        target(f"ten times the chain, {way}, worst ratio", max(found), at_most=12)


if __name__ == "__main__":
    main()
    finish()
