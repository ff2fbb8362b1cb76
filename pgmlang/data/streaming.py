"""`read`: whole if the files are small beside the memory, and otherwise, or on a cluster, as a stream."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from pgmlang import limits
from pgmlang.data import pieces, reading
from pgmlang.data.reading import Options
from pgmlang.data.stream import Held, Stream
from pgmlang.errors import Error
from pgmlang.execution.executor import Executor
from pgmlang.ir.data import Data

_BYTES_A_CHARACTER = 20  # while it is parsed
_SMALLEST_PIECE, _LARGEST_PIECE, _PIECES_A_BUDGET = 1 << 16, 1 << 23, 100
_PIECES_TO_SHARE = 16


def read(
    paths: Sequence[Path], options: Options, executor: Executor, memory_bytes: float, remark: Callable[[str], None],
    progress: Callable[[str], None],
) -> Data:  # fmt: skip
    """The pieces depend on the files and the memory alone, so the number of workers cannot change a sum."""
    most = max(int(min(memory_bytes / _BYTES_A_CHARACTER, limits.WHOLE_CHARACTERS)), _SMALLEST_PIECE)
    total = pieces.size_of(paths, most + 1)
    if total <= (_SMALLEST_PIECE if executor.is_remote else most):
        return reading.read(paths, options, remark)
    size = min(memory_bytes // _PIECES_A_BUDGET, total // _PIECES_TO_SHARE if total <= most else _LARGEST_PIECE)
    size = int(min(max(size, _SMALLEST_PIECE), _LARGEST_PIECE))

    listed = [piece for path in paths for piece in pieces.cut(path, size, options, remark)]
    if not listed:
        raise Error(f"{paths[0]} is empty", None, "it needs a header, and a row for each case")
    stream = Stream(executor.hold(_loaded, listed, options, progress=progress), executor, memory_bytes)
    marks: dict[str, str] = {}
    for name, mark in (pair for own in stream.findings for pair in own.items()):
        if marks.setdefault(name, mark) != mark:
            hint = 'say which is the decimal mark: decimal = "," or decimal = "."'
            raise Error(f"the column {name} reads with a decimal point in one part, and a comma in another", None, hint)
    return stream


def _loaded(piece: pieces.Piece, options: Options) -> Held:
    return Held(*pieces.load(piece, options))
