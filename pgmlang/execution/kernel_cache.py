"""Keeps kernels' machine code in the user's cache folder, under a hash of all the source that it was made from.

Numba's own cache watches only the file that holds a kernel, and so misses a change to a helper or a constant elsewhere.
"""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import CompileResultCacheImpl, FunctionCache
from platformdirs import user_cache_path

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(rb"^ *from pgmlang([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


@cache
def _source_and_imports(file: Path) -> tuple[bytes, list[Path]]:
    source, imported = file.read_bytes(), []
    for module, names in _IMPORT.findall(source):
        place = _PACKAGE.joinpath(*module.decode().split("."))
        imported += [place.with_suffix(".py"), *(place / f"{name}.py" for name in re.findall(r"\w+", names.decode()))]
    return source, [path for path in imported if path.is_file()]


@cache
def source_hash(file: Path) -> str:
    """A hash of the file, of every file of the package that it imports at any depth, and of the compiler's settings."""
    seen, pending = set[Path](), [file, Path(__file__).with_name("jit.py")]
    while pending:
        if (path := pending.pop()) not in seen:
            seen.add(path)
            pending += _source_and_imports(path)[1]
    sources = sorted(_source_and_imports(path)[0] for path in seen)
    return hashlib.sha256(b"\0".join([numba.__version__.encode(), *sources])).hexdigest()[:20]


class _Locator:
    """Tells Numba where one kernel's machine code is kept."""

    def __init__(self, function: Callable[..., Any], file: str) -> None:
        self._py_file, self._line = file, function.__code__.co_firstlineno

    @classmethod
    def from_function(cls, function: Callable[..., Any], file: str) -> "_Locator":
        return cls(function, file)

    def get_cache_path(self) -> str:
        return str(user_cache_path("pgmlang") / "kernels" / self.get_source_stamp())

    def ensure_cache_path(self) -> None:
        Path(self.get_cache_path()).mkdir(parents=True, exist_ok=True)

    def get_source_stamp(self) -> str:
        return source_hash(Path(self._py_file))

    def get_disambiguator(self) -> str:
        return str(self._line)


class _Storage(CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = (_Locator,)


class KernelCache(FunctionCache):  # type: ignore[misc]
    """One kernel's cache. Where its folder cannot be read or written, the kernel is compiled for this process alone."""

    _impl_class = _Storage

    def _guard_against_spurious_io_errors(self) -> suppress:
        return suppress(OSError)
