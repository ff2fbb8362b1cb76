"""Public networks go through every format and back, and the peers read what pgmlang writes."""

import importlib.util
from pathlib import Path

import numpy as np
import pyagrum
from measure import SCRATCH, finish, network, target
from pgmpy.inference import VariableElimination
from pgmpy.readwrite import BIFReader, XMLBIFReader

import pgmlang
from pgmlang.calls.exporting import flat
from pgmlang.session.session import declared_in

EXTENSIONS = [".pgm", ".bif", ".xmlbif", ".net", ".xdsl", ".uai"]


def saved(path: Path, extension: str) -> Path:
    copy = SCRATCH / f"copy of {path.stem}{extension}"
    pgmlang.load(path).run(f'save("{copy}")')
    return copy


def tables(path: Path, is_named: bool) -> dict[tuple, np.ndarray]:
    """By their variables' names and states; or for UAI, which has none, by their places."""
    declared = declared_in(path, None)
    names, states, found, _ = flat(declared.model, declared.learned, ".uai")
    return {tuple((names[v], *states[v]) for v in scope) if is_named else scope: cells for scope, cells in found}


def round_trip_error(name: str) -> float:
    errors = []
    for extension in EXTENSIONS:
        ours, back = (tables(own, extension != ".uai") for own in (network(name), saved(network(name), extension)))
        assert ours.keys() == back.keys()
        errors += [np.abs(ours[key] - back[key]).max() for key in ours]
    return max(errors)


def peer_error(name: str) -> float:
    path, errors = network(name), []
    marginals = pgmlang.load(path).query().value
    for extension in (".bif", ".bifxml", ".net"):  # it reads the parents of any XDSL in reverse, GeNIe's own too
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
