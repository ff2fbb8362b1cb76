"""How often 95% intervals hold the truth, over data simulated from a regression, latent classes and an HMM."""

import numpy as np
import polars as pl
from measure import finish, table, target
from scipy.special import expit

import pgmlang

RANDOM = np.random.default_rng(0)
Simulated = tuple[str, dict[str, np.ndarray], dict[str, float]]  # a model, its data, and the truth by name


def regression() -> Simulated:
    age, dose = RANDOM.normal(50, 10, 400), RANDOM.exponential(size=400)
    y = (RANDOM.random(400) < expit(-2 + 0.03 * age + 0.5 * dose)).astype(int)
    model = "input age, dose : real; var y : bit; param a, b, c; P(y = 1 | age, dose) = sigmoid(a + b * age + c * dose)"
    return model, {"age": age, "dose": dose, "y": y}, {"a": -2, "b": 0.03, "c": 0.5}


def latent_classes() -> Simulated:
    """A tenth of the cells are missing."""
    probs, z = np.array([[0.2, 0.3, 0.25, 0.15, 0.4], [0.8, 0.7, 0.85, 0.6, 0.9]]), RANDOM.random(1000) < 0.3
    x = np.where(RANDOM.random((1000, 5)) < 0.1, np.nan, RANDOM.random((1000, 5)) < probs[z * 1])
    truth = {f"P(x[{i + 1}] = 1 | z = {k})": probs[k, i] for k in (0, 1) for i in range(5)} | {"P(z = 1)": 0.3}
    return "latent z : bit; var x[5] : bit; z -> x", {f"x[{i + 1}]": x[:, i] for i in range(5)}, truth


def hidden_markov() -> Simulated:
    z = [0]
    for uniform in RANDOM.random(599):
        z.append(int(uniform < (0.08, 0.75)[z[-1]]))
    truth = {"P(z[t] = 1 | z[t-1] = 0)": 0.08, "P(z[t] = 1 | z[t-1] = 1)": 0.75}
    truth |= {"mean of k[t] | z[t] = 0": 2, "mean of k[t] | z[t] = 1": 7}
    model = "time t; latent z[t] : bit; var k[t] : count; z[t-1] -> z[t] -> k[t]"
    return model, {"k": RANDOM.poisson(np.array([2, 7])[z])}, truth


def covered(model: str, columns: dict[str, np.ndarray], truth: dict[str, float]) -> list[bool]:
    """A null interval counts as a miss."""
    session = pgmlang.Session(on_note=lambda _: None)
    session.bind("d", pl.DataFrame(columns))
    restarts = "using em(restarts = 2)" if "latent" in model else ""
    summary = session.run(f"{model}; fit(d) {restarts}; summary()").value
    rows = ((summary[name], number) for name, number in truth.items())
    return [row["low"] is not None and row["low"] <= number <= row["high"] for row, number in rows]


if __name__ == "__main__":
    models = [("Logistic regression", regression, 600), ("Latent classes", latent_classes, 200)]
    models += [("Poisson HMM", hidden_markov, 400)]
    hits = {name: np.array([covered(*simulate()) for _ in range(count)]) for name, simulate, count in models}
    rows = ([name, str(len(held)), f"{held.size:,}", f"{held.mean():.1%}"] for name, held in hits.items())
    table(["Model", "Data sets", "Intervals", "Covered"], rows)
    for name, held in hits.items():
        target(f"{name}, % covered", 100 * held.mean(), at_least=93, at_most=97)
    finish()
