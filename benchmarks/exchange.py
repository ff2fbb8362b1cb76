"""Public networks go through every format and back, and the peers read what pgmlang writes."""

import importlib.util
from pathlib import Path

import numpy as np
import pyagrum
from measure import SCRATCH, finish, network, target
from pgmpy.inference import VariableElimination
from pgmpy.readwrite import BIFReader, XMLBIFReader

import pgmlang

EXTENSIONS = [".pgm", ".bif", ".xmlbif", ".net", ".xdsl", ".uai"]


def saved(path: Path, extension: str) -> Path:
    copy = SCRATCH / f"copy of {path.stem}{extension}"
    pgmlang.load(path).run(f'save("{copy}")')
    return copy


def cells(path: Path) -> np.ndarray:
    """Every table with its scope, as the numbers of a UAI file."""
    return np.array(saved(path, ".uai").read_text().split()[1:], float)


def round_trip_error(name: str) -> float:
    """Tables are compared by name, except in UAI, which has none."""
    path, errors = network(name), []
    model = pgmlang.load(path)
    tables = "[" + ", ".join(f"table({variable})" for variable in model.names()) + "]"
    for extension in EXTENSIONS:
        copy = saved(path, extension)
        if extension == ".uai":
            errors.append(np.abs(cells(copy) - cells(path)).max())
        else:
            ours, back = (dict(leaves(own.run(tables).value)) for own in (model, pgmlang.load(copy)))
            assert ours.keys() == back.keys()
            errors.append(max(abs(ours[key] - back[key]) for key in ours))
    return max(errors)


def leaves(value: object, path: tuple = ()):
    if isinstance(value, list | dict):
        for key, own in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(own, (*path, key))
    else:
        yield path, value


def peer_error(name: str) -> float:
    path, errors = network(name), []
    marginals = pgmlang.load(path).query().value
    for extension in (".bif", ".bifxml", ".net", ".xdsl"):
        engine = pyagrum.LazyPropagation(pyagrum.loadBN(str(saved(path, extension))))
        errors += [np.abs(engine.posterior(v).toarray() - list(own.values())).max() for v, own in marginals.items()]
    for extension, reader in ((".bif", BIFReader), (".xmlbif", XMLBIFReader)):
        engine = VariableElimination(reader(str(saved(path, extension))).get_model())
        errors += [np.abs(engine.query([v]).values - list(own.values())).max() for v, own in marginals.items()]
    return max(errors)


if __name__ == "__main__":
    names = sorted(
        p.name.split(".")[0] for p in Path(importlib.util.find_spec("pgmpy").origin).parent.rglob("*.bif.gz")
    )
    target(
        f"{len(names)} networks and back, worst change in 1e-15", 1e15 * max(map(round_trip_error, names)), at_most=1
    )
    target("the peers' marginals, worst error in 1e-6", 1e6 * max(map(peer_error, ["alarm", "insurance"])), at_most=1)
    finish()
