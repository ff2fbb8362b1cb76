"""Gibbs beside dwave-samplers, and a variational mixture beside scikit-learn.

With a folder of UAI files as its argument, it also gives log Z and bounds for each within a minute and 1 GB.
"""

import sys
import time
import warnings
from pathlib import Path

from learning import ITERATIONS, MIXTURE, mixture_rows, ours, theirs  # first, as it frees the peers' BLAS

# isort: split
import polars as pl
from measure import finish, seconds, table, target

import pgmlang

SIDE, COUPLING = 100, 0.3


def gibbs() -> tuple[float, float]:
    """Seconds for an update. Ours is a whole query, with its set-up, burn-in and diagnostics."""
    from dwave.samplers import SimulatedAnnealingSampler

    session, sweeps, chains = pgmlang.Session(), 2000, 64
    session.run(f"var s[{SIDE}, {SIDE}] : spin; use ising(s, {COUPLING})")
    session.run("P(s[1, 1] = 1) using gibbs(sweeps = 400)")
    own = seconds(lambda _: session.run(f"P(s[1, 1] = 1) using gibbs(sweeps = {sweeps}, chains = {chains})"), most=3)

    sites = range(SIDE * SIDE)
    pairs = [(at, at + 1) for at in sites if (at + 1) % SIDE] + [(at, at + SIDE) for at in sites[:-SIDE]]

    def anneal(count: int) -> None:
        options = {"beta_range": (1, 1), "num_sweeps": 3000 * count, "proposal_acceptance_criteria": "Gibbs"}
        SimulatedAnnealingSampler().sample_ising({}, dict.fromkeys(pairs, -COUPLING), **options)

    return own / (1.5 * sweeps * chains * len(sites)), theirs(anneal, 1, 4) / (3000 * len(sites))


def mixture() -> tuple[float, float]:
    from sklearn.mixture import BayesianGaussianMixture

    rows = mixture_rows(200_000)

    def fit(iterations: int) -> None:
        options = {"init_params": "random_from_data", "weight_concentration_prior_type": "dirichlet_distribution"}
        BayesianGaussianMixture(n_components=8, max_iter=iterations, tol=0, **options).fit(rows)

    call = f"fit(d) using vb(restarts = 1, iterations = {ITERATIONS}, tolerance = 0)"
    return ours(MIXTURE, pl.DataFrame(rows), call), theirs(fit)


def wide_models(folder: Path) -> None:
    rows, times = [], []
    for name in ("linkage_11", "Grids_15"):
        session = pgmlang.Session(memory="1GB", on_note=lambda _: None)
        session.load(next(folder.glob(f"{name}.uai*z"), folder / f"{name}.uai"))
        session.run(f'observe("{folder / name}.uai.evid")') if (folder / f"{name}.uai.evid").exists() else None
        start = time.perf_counter()
        total, ends = session.run("logZ()"), session.run("logZ() using bounds").value
        times.append(time.perf_counter() - start)
        shown = f"{total.value:.3f}" + (f" +- {total.std_error:.3f}" if total.std_error else "")
        rows.append(
            [
                name,
                shown,
                total.method,
                *(f"{x:.2f}" for x in (*ends.values(), ends["upper"] - ends["lower"], times[-1])),
            ]
        )
    table(["Model", "logZ", "Method", "Lower", "Upper", "Gap", "Seconds for both"], rows)
    target("log Z and bounds, most seconds", max(times), at_most=60)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    (own, peer), (iteration, peers_iteration) = gibbs(), mixture()
    table(
        ["Work", "Peer", "pgmlang", "Peer", "Times faster"],
        [
            [
                "Gibbs, 100 x 100 Ising, million updates a second",
                "dwave-samplers",
                f"{1e-6 / own:.0f}",
                f"{1e-6 / peer:.0f}",
                f"{peer / own:.1f}",
            ],
            [
                "Variational iteration, 8 Gaussians, 200,000 x 10, ms",
                "scikit-learn",
                f"{1e3 * iteration:.0f}",
                f"{1e3 * peers_iteration:.0f}",
                f"{peers_iteration / iteration:.1f}",
            ],
        ],
    )
    target("gibbs, times faster", peer / own, at_least=2)
    target("variational mixture, times faster", peers_iteration / iteration, at_least=4)
    for given in sys.argv[1:]:
        wide_models(Path(given).resolve())
    finish()
