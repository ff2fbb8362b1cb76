"""EM iterations and predictions beside pyAgrum, scikit-learn, hmmlearn and StepMix; and growth with the rows.

Ours is a whole `Session.run` of ITERATIONS, divided by their number, so it includes coding the data and the start.
A peer's start is left out, by timing two numbers of iterations and taking the difference.
"""

import os
import sys
import tracemalloc
import warnings
from collections.abc import Callable

for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # these would hold the peers' BLAS back
    os.environ.pop(_name, None)

import numpy as np
import polars as pl
from measure import SCRATCH, finish, network, seconds, table, target

import pgmlang

ITERATIONS = 20
EM = f"em(restarts = 1, iterations = {ITERATIONS}, tolerance = 0)"
RANDOM = np.random.default_rng(0)


def session(model: str, frame: pl.DataFrame) -> pgmlang.Session:
    own = pgmlang.Session(on_note=lambda _: None)
    own.run(model)
    own.bind("d", frame)
    return own


def ours(model: str, frame: pl.DataFrame, call: str = f"fit(d) using {EM}", per: int = ITERATIONS) -> float:
    own = session(model, frame)
    assert own.run(call).value.get("iterations", per) == per
    return seconds(lambda _: own.run(call), most=5) / per


def theirs(fit: Callable[[int], object], few: int = 1, many: int = 6) -> float:
    return (seconds(lambda _: fit(many), most=3) - seconds(lambda _: fit(few), most=3)) / (many - few)


def alarm_rows(count: int, missing: float) -> pl.DataFrame:
    frame = pgmlang.load(network("alarm")).run(f"sample({count})").to_polars()
    return frame.select(column.set(pl.Series(RANDOM.random(count) < missing), None) for column in frame)


def alarm_em() -> tuple[float, float]:
    import pyagrum

    frame, model = alarm_rows(10_000, 0.2), f'import "{network("alarm")}"'
    frame.head(1000).write_csv(path := SCRATCH / "holes.csv", null_value="?")

    def fit(iterations: int) -> None:
        net = pyagrum.loadBN(str(network("alarm")))
        learner = pyagrum.BNLearner(str(path), net, ["?"])
        learner.useSmoothingPrior(1e-3)
        learner.useEMWithDiffCriterion(1e-300)
        learner.EMsetMaxIter(iterations)
        learner.learnParameters(net)
        assert learner.EMnbrIterations() == iterations

    return ours(model, frame, f"fit(d, free = all) using {EM}") / 10_000, theirs(fit, 1, 3) / 1000


def predictions() -> tuple[float, float]:
    import pyagrum

    net, rows = pyagrum.loadBN(str(network("alarm"))), alarm_rows(1_000_000, 0)
    shown = ["HISTORY", "CVP", "PCWP", "HRBP", "HREKG", "EXPCO2", "MINVOL", "PAP", "PRESS", "BP"]
    frame = rows.select(shown).unique(maintain_order=True).head(10_000)
    assert frame.height == 10_000
    answers: list[float] = []

    def predict(_: None) -> None:
        engine = pyagrum.LazyPropagation(net)
        engine.addTarget("HYPOVOLEMIA")
        answers.clear()
        for row in frame.iter_rows(named=True):
            engine.setEvidence(row)
            answers.append(engine.posterior("HYPOVOLEMIA")[0])

    model, call = f'import "{network("alarm")}"', "predict(d, HYPOVOLEMIA)"
    times = ours(model, frame, call, per=1), seconds(predict, most=3)
    np.testing.assert_allclose(session(model, frame).run(call).data.column("P(HYPOVOLEMIA=TRUE)"), answers, atol=1e-5)
    return times


def mixture_rows(count: int) -> np.ndarray:
    return RANDOM.normal(size=(8, 10))[RANDOM.integers(8, size=count)] * 2 + RANDOM.normal(size=(count, 10))


MIXTURE = "var x : vector(10) columns column_0..column_9; use gaussian_mixture(x, 8)"
CHAIN = "time t; var x[t] : 0..19; use hmm(x, 8)"
CLASSES = "var x[20] : bit columns column_0..column_19; use latent_class(x, 5)"


def mixture() -> tuple[float, float]:
    from sklearn.mixture import GaussianMixture

    rows = mixture_rows(200_000)
    fit = lambda n: GaussianMixture(8, max_iter=n, tol=0, init_params="random_from_data").fit(rows)  # noqa: E731
    return ours(MIXTURE, pl.DataFrame(rows)), theirs(fit)


def symbols(count: int) -> np.ndarray:
    states = np.cumsum(RANDOM.random(count) < 0.2) * 5 % 8
    return (2 * states + RANDOM.binomial(8, 0.5, count)) % 20


def baum_welch() -> tuple[float, float]:
    from hmmlearn.hmm import CategoricalHMM

    steps = symbols(1_000_000)
    fit = lambda n: CategoricalHMM(8, n_iter=n, tol=-np.inf, implementation="scaling").fit(steps[:, None])  # noqa: E731
    return ours(CHAIN, pl.DataFrame({"x": steps})), theirs(fit)


def item_rows(count: int) -> np.ndarray:
    return (RANDOM.random((count, 20)) < RANDOM.uniform(0.1, 0.9, (5, 20))[RANDOM.integers(5, size=count)]).astype(int)


def latent_classes() -> tuple[float, float]:
    from stepmix import StepMix

    rows = item_rows(100_000)
    fit = lambda n: StepMix(5, measurement="binary", max_iter=n, abs_tol=0, progress_bar=0).fit(rows)  # noqa: E731
    return ours(CLASSES, pl.DataFrame(rows)), theirs(fit, 1, 21)


WORK = {
    "alarm": ("EM iteration, alarm with 20% missing, for each row", "pyAgrum", alarm_em, 1000),
    "predict": ("`predict`, 10,000 distinct rows of alarm", "pyAgrum", predictions, 100),
    "mixture": ("Mixture iteration, 8 Gaussians, 200,000 x 10", "scikit-learn", mixture, 4),
    "hmm": ("Baum-Welch iteration, 8 states, a million steps", "hmmlearn, scaling", baum_welch, 4),
    "classes": ("Latent class iteration, 5 classes, 100,000 x 20", "StepMix", latent_classes, 3),
}


def growth() -> None:
    """The memory is what one iteration allocates, beyond the coded rows that it starts from."""
    from pgmlang.engines.rows.engine import RowEngine

    def measure(model: str, frame: pl.DataFrame, call: str) -> tuple[float, float]:
        time, run, peaks = ours(model, frame, call), RowEngine.run, []

        def traced(engine: RowEngine, *given: object, **options: object) -> object:
            tracemalloc.start()
            found = run(engine, *given, **options)
            peaks.append(tracemalloc.get_traced_memory()[1] / 1e6)
            tracemalloc.stop()
            return found

        RowEngine.run = traced
        session(model, frame).run(call.replace(str(ITERATIONS), "1"))
        RowEngine.run = run
        return time, max(peaks)

    rows, ratios, plain, freed = [], [], f"fit(d) using {EM}", f"fit(d, free = all) using {EM}"
    for name, model, frame_of, count, call in (
        ("alarm", f'import "{network("alarm")}"', lambda n: alarm_rows(n, 0.2), 30_000, freed),
        ("mixture", MIXTURE, lambda n: pl.DataFrame(mixture_rows(n)), 100_000, plain),
        ("HMM", CHAIN, lambda n: pl.DataFrame({"x": symbols(n)}), 300_000, plain),
    ):  # fmt: skip
        (short, little), (long, much) = (measure(model, frame_of(n), call) for n in (count, 10 * count))
        ratios.append((long / short, much / little))
        rows.append([name, f"{count:,}", f"{1e3 * short:.1f}", f"{1e3 * long:.1f}", f"{little:.1f}", f"{much:.1f}"])
    table(["Model", "Rows", "Iteration, ms", "At 10 times the rows", "Memory, MB", "At 10 times the rows"], rows)
    target("ten times the rows, worst ratio of times", max(time for time, _ in ratios), at_most=12)
    target("ten times the rows, worst ratio of memory", max(memory for _, memory in ratios), at_most=1.5)


def main(names: list[str]) -> None:
    warnings.simplefilter("ignore")
    found = {name: WORK[name][2]() for name in names if name in WORK}
    rows = [
        [*WORK[name][:2], f"{1e3 * own:.3g}", f"{1e3 * peer:,.4g}", f"{peer / own:,.1f}"]
        for name, (own, peer) in found.items()
    ]
    table(["Work", "Peer", "pgmlang, ms", "Peer, ms", "Times faster"], rows)
    for name, (own, peer) in found.items():
        target(f"{name}, times faster", peer / own, at_least=WORK[name][3])
    if "growth" in names:
        growth()


if __name__ == "__main__":
    main(sys.argv[1:] or [*WORK, "growth"])
    finish()
