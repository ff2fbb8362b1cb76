"""A checkpoint. A run that resumes takes the same steps again, and each finds in its slot what it had reached.

The file is a NumPy archive of arrays, and of JSON that says how they nest. Nothing in it is ever run.
"""

from __future__ import annotations

import json
import zipfile
from collections.abc import Callable, Iterable
from operator import attrgetter
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from pgmlang.errors import Error
from pgmlang.execution.atomic import write_whole

_LEAST_PAUSE, _PAUSE_PER_WRITE = 0.5, 10  # seconds between writes; and so many times what the last one took


class CheckpointEntry(NamedTuple):
    """One step's saved state. `save` takes a function for the new one, called only when the file is written."""

    saved: Any = None
    save: Callable[[Callable[[], Any]], None] = lambda state: None


class Checkpoint:
    """Where a run saves its progress. This one has no file, and keeps nothing."""

    def slot(self, *types: type) -> CheckpointEntry:
        """The next entry. Its state may hold these named tuples, beside arrays and what JSON has."""
        return CheckpointEntry()

    def write(self) -> None:
        pass


NO_CHECKPOINT = Checkpoint()


class CheckpointFile(Checkpoint):
    """A checkpoint on disk. `subjects` are digests of all that the run depends on, by what to call each."""

    def __init__(self, path: Path, subjects: dict[str, str]) -> None:
        self._path, self._subjects, self._count, self._due = path, subjects, 0, 0.0
        self._arrays: dict[str, Any] = {}
        self._stored: dict[str, Any] = {}
        self._states: dict[str, Callable[[], Any]] = {}
        self._read() if path.exists() else self.write()

    def _read(self) -> None:
        try:
            with self._path.open("rb") as file:
                self._arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            index = json.loads(self._arrays.pop("pgmlang").tobytes())
            others = [key for key, digest in self._subjects.items() if index["of"][key] != digest]
            self._stored = index["slots"]
        except (OSError, ValueError, LookupError, TypeError, EOFError, zipfile.BadZipFile):
            raise Error(f"{self._path} exists, and is not a whole checkpoint", None, "name another file") from None
        if others:
            hint = "give each call a file of its own; to start afresh, delete it"
            raise Error(f"the checkpoint {self._path} was made with {others[0]}", None, hint)

    def slot(self, *types: type) -> CheckpointEntry:
        key, self._count = str(self._count), self._count + 1

        def save(state: Callable[[], Any]) -> None:
            self._states[key] = state
            if monotonic() >= self._due:
                self.write()

        by_name = {kind.__name__: kind for kind in types}
        return CheckpointEntry(_decoded(self._stored.get(key), self._arrays, by_name), save)

    def write(self) -> None:
        start, arrays = monotonic(), dict[str, Any]()
        slots = {key: _encoded(state(), arrays, f"{key}.") for key, state in self._states.items()}
        arrays |= {name: array for name, array in self._arrays.items() if name.partition(".")[0] not in slots}
        index = json.dumps({"of": self._subjects, "slots": self._stored | slots}).encode()

        def fill(scratch: Path) -> None:
            with scratch.open("wb") as file:
                np.savez(file, pgmlang=np.frombuffer(index, np.uint8), **arrays)

        write_whole(self._path, fill)
        self._due = monotonic() + max(_LEAST_PAUSE, _PAUSE_PER_WRITE * (monotonic() - start))


def _encoded(value: Any, arrays: dict[str, Any], prefix: str) -> Any:
    if isinstance(value, np.ndarray):
        arrays[name := f"{prefix}{len(arrays)}"] = value
        return {"array": name}
    if isinstance(value, list | tuple | dict):
        items = [_encoded(item, arrays, prefix) for item in (value.items() if isinstance(value, dict) else value)]
        return {type(value).__name__: items}
    return value.item() if isinstance(value, np.generic) else value


def _decoded(value: Any, arrays: dict[str, Any], types: dict[str, type]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "array":
        return arrays[content].copy()
    items = [_decoded(item, arrays, types) for item in content]
    return types[kind](*items) if kind in types else {"list": list, "tuple": tuple, "dict": dict}[kind](items)


def state_of(owner: Any, paths: Iterable[str]) -> dict[str, Any]:
    """The attributes at these dotted paths."""
    return {path: attrgetter(path)(owner) for path in paths}


def restore(owner: Any, state: dict[str, Any]) -> None:
    for path, value in state.items():
        above, _, name = path.rpartition(".")
        holder = attrgetter(above)(owner) if above else owner
        if isinstance(holder, tuple):
            getattr(holder, name)[...] = value
        else:
            setattr(holder, name, value)
