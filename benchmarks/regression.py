"""Regressions as whole calls from a frame in memory, beside scikit-learn, statsmodels, hmmlearn and StepMix.

Ours is a new session that binds the frame, declares the model and fits it. Name some rows to run only those.
"""

import os
import sys
import tracemalloc
import warnings

for _name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # these would hold the peers' BLAS back
    os.environ.pop(_name, None)

import numpy as np
import polars as pl
from measure import finish, seconds, table, target
from scipy.special import expit, softmax

import pgmlang

RANDOM = np.random.default_rng(0)
LINEAR = "input x[20] : real; param a, b[20]"
LOGISTIC = f"{LINEAR}; var y : bit; P(y = 1 | x) = sigmoid(a + b @ x); fit(d)"
Times = tuple[float, float]


def run(program: str, frame: pl.DataFrame) -> pgmlang.Session:
    session = pgmlang.Session(on_note=lambda _: None)
    session.bind("d", frame)
    session.run(program)
    return session


def ours(program: str, frame: pl.DataFrame) -> float:
    run(program, frame)
    return seconds(lambda _: run(program, frame), most=5)


def design(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Correlated predictors, and a linear score."""
    x = RANDOM.normal(size=(rows, 20)) + 0.5 * RANDOM.normal(size=(rows, 1))
    return x, 0.3 + x @ RANDOM.normal(size=20) / 5


def frame_of(name: str, x: np.ndarray, **others: np.ndarray) -> pl.DataFrame:
    return pl.DataFrame({f"{name}[{at + 1}]": column for at, column in enumerate(x.T)} | others)


def logistic() -> Times:
    from sklearn.linear_model import LogisticRegression

    x, score = design(1_000_000)
    frame = frame_of("x", x, y=(y := (RANDOM.random(len(x)) < expit(score)).astype(int)))
    models = [LogisticRegression(C=np.inf, solver=solver) for solver in ("lbfgs", "newton-cholesky", "newton-cg")]
    theirs = min(seconds(lambda _, model=model: model.fit(x, y), most=3) for model in models)
    np.testing.assert_allclose(run(LOGISTIC, frame).run("b").value, models[1].coef_[0], atol=1e-3)
    return ours(LOGISTIC, frame), theirs


def with_errors(program: str, peer: str, x: np.ndarray, y: np.ndarray, **options: object) -> Times:
    import statsmodels.api as sm

    frame, program, fits = frame_of("x", x, y=y), f"{program}; summary()", []
    constant = sm.add_constant(x)
    theirs = seconds(lambda _: fits.append(getattr(sm, peer)(y, constant).fit(disp=0, **options).bse), most=3)
    errors = [row["std_error"] for row in run(program, frame).run("summary()").value.values()]
    np.testing.assert_allclose(errors[:21], fits[0][:21], rtol=1e-3)
    return ours(program, frame), theirs


def logistic_summary() -> Times:
    x, score = design(1_000_000)
    return with_errors(LOGISTIC, "Logit", x, (RANDOM.random(len(x)) < expit(score)).astype(int))


def poisson() -> Times:
    x, score = design(1_000_000)
    program = f"{LINEAR}; var y : count; P(y | x) = poisson(exp(a + b @ x)); fit(d)"
    return with_errors(program, "Poisson", x, RANDOM.poisson(np.exp(score)))


def negative_binomial() -> Times:
    x, score = design(1_000_000)
    program = f"{LINEAR}; param k : positive; var y : count; P(y | x) = negative_binomial(exp(a + b @ x), size = k)"
    y = RANDOM.negative_binomial(2, 2 / (2 + np.exp(score)))
    return with_errors(f"{program}; fit(d)", "NegativeBinomial", x, y, method="newton")


def poisson_hmm() -> Times:
    from hmmlearn.hmm import PoissonHMM

    states = np.cumsum((RANDOM.random(500_000) < 0.1) * RANDOM.integers(1, 4, 500_000)) % 4
    counts = RANDOM.poisson(np.array([1, 4, 9, 20])[states])
    peer = lambda _: PoissonHMM(4, n_iter=10, tol=-np.inf, implementation="scaling").fit(counts[:, None])  # noqa: E731
    program = "time t; var k[t] : count; use hmm(k, 4); fit(d) using em(restarts = 1, iterations = 10, tolerance = 0)"
    return ours(program, pl.DataFrame({"k": counts})), seconds(peer, most=3)


def classes() -> Times:
    """Both run from one start until they have converged."""
    from stepmix import StepMix

    x = RANDOM.normal(size=(100_000, 2))
    z = (softmax(x @ RANDOM.normal(size=(2, 4)), axis=1).cumsum(axis=1) < RANDOM.random((len(x), 1))).sum(axis=1)
    items = (RANDOM.random((len(x), 20)) < RANDOM.uniform(0.1, 0.9, (4, 20))[z]).astype(int)
    frame, logliks = frame_of("y", items).hstack(frame_of("x", x)), []

    def peer(_: None) -> None:
        options = {"method": "newton-raphson", "lr": 1, "max_iter": 1}
        model = StepMix(4, measurement="binary", structural="covariate", structural_params=options, progress_bar=0)
        logliks.append(model.fit(items, x).score(items, x) * len(x))

    program = "input x[2] : real; latent z : 1..4; var y[20] : bit; x -> z -> y; let r = fit(d) using em(restarts = 1)"
    theirs = seconds(peer, most=3)
    assert run(program, frame).run("r.loglik").value > max(logliks) - 1
    return ours(program, frame), theirs


WORK = {
    "logistic": ("Logistic regression, 1,000,000 x 20", "scikit-learn's fastest", logistic, 2),
    "summary": ("The same with `summary()`", "statsmodels", logistic_summary, 5),
    "poisson": ("Poisson regression with `summary()`", "statsmodels", poisson, 5),
    "negative": ("Negative binomial with `summary()`", "statsmodels, Newton", negative_binomial, 5),
    "hmm": ("Poisson HMM, 4 states, 500,000 steps, ten iterations", "hmmlearn, scaling", poisson_hmm, 4),
    "classes": ("4 latent classes with 2 covariates, 100,000 x 20", "StepMix", classes, 4),
}


def wide() -> None:
    for bits in (16, 25, 1000):
        x = RANDOM.integers(2, size=(500, bits))
        y = (RANDOM.random(500) < expit((x - 0.5) @ RANDOM.normal(size=bits) / bits**0.5)).astype(int)
        model = f"var x[{bits}], y : bit; param w[{bits}]; prior w ~ normal(0, sd = 1); P(y = 1 | x) = sigmoid(w @ x)"
        target(f"Milliseconds for {bits} bits", 1e3 * ours(f"{model}; fit(d)", frame_of("x", x, y=y)), at_most=1000)


def memory() -> None:
    """What a fit allocates beyond its coded rows, which hold the 20 inputs, the outcome, a weight and a place."""
    extra = []
    for rows in (300_000, 3_000_000):
        x, score = design(rows)
        session = run("", frame_of("x", x, y=(RANDOM.random(rows) < expit(score)).astype(int)))
        tracemalloc.start()
        session.run(LOGISTIC)
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        extra.append((peak - kept) / 1e6)
    print(f"MB beyond the coded rows: {extra[0]:.0f} at 300,000 rows, and {extra[1]:.0f} at 3,000,000")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    rows = [(*row[:2], *row[2](), row[3]) for name, row in WORK.items() if name in (sys.argv[1:] or WORK)]
    header = ["Work", "Peer", "pgmlang, s", "Peer, s", "Times faster"]
    table(header, ([work, peer, f"{a:.3f}", f"{b:.3f}", f"{b / a:.1f}"] for work, peer, a, b, _ in rows))
    for work, _, a, b, least in rows:
        target(work, b / a, at_least=least)
    if not sys.argv[1:]:
        wide()
        memory()
    finish()
