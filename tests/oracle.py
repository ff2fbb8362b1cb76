"""Random mixed models with zeros, each as a program and as its joint distribution by enumeration."""

import json
from dataclasses import dataclass, field

import numpy as np
import polars as pl

import pgmlang

DOMAINS = [(0, 1), (-1, 1), ("lo", "mid", "hi"), (3, 1, 2), ("only",), ("b", "a")]


def log(values):
    with np.errstate(divide="ignore"):
        return np.log(np.asarray(values, float))


@dataclass
class RandomModel:
    domains: list
    lines: list = field(default_factory=list)
    tables: dict = field(default_factory=dict)  # each child's log table, over all axes
    potentials: list = field(default_factory=list)
    touched: set = field(default_factory=set)

    @property
    def text(self):
        return "\n".join(self.lines)

    @property
    def shape(self):
        return tuple(map(len, self.domains))

    def spread(self, cells, scope):
        """Cells over a scope, with an axis for every variable."""
        ordered = np.transpose(cells, np.argsort(scope))
        return ordered.reshape([n if v in scope else 1 for v, n in enumerate(self.shape)])

    def log_weights(self, cut=()):
        parts = [table for child, table in self.tables.items() if child not in cut] + self.potentials
        return sum(parts, np.zeros(self.shape))

    def state(self, variable, at):
        return json.dumps(self.domains[variable][at])


def names(variables):
    return ", ".join(f"v{v}" for v in variables)


def random_model(random, most=6):
    count = int(random.integers(1, most + 1))
    model = RandomModel([DOMAINS[i] for i in random.integers(len(DOMAINS), size=count)])
    model.lines += [f"var v{v} : {{{', '.join(map(str, domain))}}}" for v, domain in enumerate(model.domains)]
    sparsity, energy_scale = random.choice([0, 0.15, 0.4]), random.choice([1, 1, 300, 3000])

    def cells(scope):
        values = random.random([model.shape[v] for v in scope]) ** random.choice([1, 1, 40]) + 1e-250
        return values * (random.random(values.shape) >= sparsity)

    def add_potential(scope):
        model.touched.update(scope)
        if random.random() < 0.5:
            values = cells(scope) * 10.0 ** random.choice([0, 0, 200, -40])
            model.lines.append(f"factor({names(scope)}) = {values.tolist()}")
            model.potentials.append(model.spread(log(values), scope))
            return
        energies = random.normal(size=[model.shape[v] for v in scope]) * energy_scale
        terms = [
            f"{float(energy)!r} * ({' and '.join(f'v{v} == {model.state(v, at)}' for v, at in zip(scope, cell, strict=True))})"
            for cell, energy in np.ndenumerate(energies)
        ]
        model.lines.append(f"energy {' + '.join(terms)}")
        model.potentials.append(model.spread(-energies, scope))

    order, undirected = random.permutation(count).tolist(), random.choice([0, 0, 0.3, 1])
    for at, child in enumerate(order):
        if random.random() < undirected:
            add_potential([child])
            continue
        parents = random.permutation(order[:at])[: random.integers(4)].astype(int).tolist()
        values = cells([*parents, child])
        values[..., 0] += values.sum(axis=-1) == 0
        values /= values.sum(axis=-1, keepdims=True)
        model.lines.append(f"P(v{child}{' | ' if parents else ''}{names(parents)}) = {values.tolist()}")
        model.tables[child] = model.spread(log(values), [*parents, child])
    for _ in range(random.integers(5) if undirected else 0):
        add_potential(random.permutation(count)[: random.integers(1, 4)].tolist())
    return model


@dataclass
class Finding:
    text: str
    logs: np.ndarray
    fixes: int | None = None
    cuts: int | None = None


def random_finding(random, model, variable, kinds=("=", "=", "!=", "~", "do", "or")):
    at, kind = int(random.integers(model.shape[variable])), random.choice(kinds)
    is_at = model.spread(np.arange(model.shape[variable]) == at, [variable])
    equation = f"v{variable} = {model.state(variable, at)}"
    if kind == "do" and variable not in model.touched:
        return Finding(f"do({equation})", log(is_at), variable, variable)
    if kind == "!=":
        return Finding(equation.replace("=", "!="), log(~is_at))
    if kind == "~":
        weights = random.random(model.shape[variable]).round(1)
        return Finding(f"v{variable} ~ {weights.tolist()}", model.spread(log(weights), [variable]))
    if kind == "or":
        other = random_finding(random, model, int(random.integers(len(model.shape))), ["!="])
        return Finding(f"{equation.replace('=', '==')} or {other.text}", log(is_at | (other.logs == 0)))
    return Finding(equation, log(is_at), variable)


def random_evidence(random, model):
    chosen = random.permutation(len(model.shape))[: random.integers(4)]
    return [random_finding(random, model, int(variable)) for variable in chosen]


def weighed(model, findings):
    """The log weight of every joint state under the findings."""
    return sum((f.logs for f in findings), model.log_weights(cut=[f.cuts for f in findings]))


def marginal(logs, variables):
    """Log weights summed onto some variables, in their order."""
    moved = np.moveaxis(logs, variables, range(len(variables)))
    return np.logaddexp.reduce(moved.reshape(*moved.shape[: len(variables)], -1), axis=-1)


def session_with(text, **frames):
    """A quiet session with the model, and with each frame bound to its name. A column `n` is its weight, and `id` its series."""
    session = pgmlang.Session(on_note=lambda _: None)
    for name, columns in frames.items():
        options = {option: column for option, column in (("weight", "n"), ("by", "id")) if column in columns}
        session.bind(name, pl.DataFrame(columns, strict=False), **options)
    session.run(text)
    return session


def slopes(function, point, step=1e-6):
    """Central differences, with the point's entries along the last axis."""
    moves = step * np.eye(len(point))
    return np.stack([(function(point + move) - function(point - move)) / (2 * step) for move in moves], axis=-1)
