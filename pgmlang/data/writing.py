"""`write`: data, or a result as a table, to CSV, TSV, Parquet or xlsx."""

from __future__ import annotations

import io
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from traceback import clear_frames
from typing import Any

import polars as pl
import xlsxwriter
from xlsxwriter.exceptions import XlsxFileError

from pgmlang.errors import Error
from pgmlang.ir.data import MISSING_WORDS

_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS = 1_048_576, 16_384, 32_767
# A spreadsheet runs text that begins so as a formula. An apostrophe before it prevents that, and `read` takes it off.
_FORMULA = r"^('*\s*[-+=@])"


def guarded(texts: pl.Expr) -> pl.Expr:
    is_number = texts.str.contains(r"^-?\d+(\.\d+)?$")
    return pl.when(is_number).then(texts).otherwise(texts.str.replace(_FORMULA, "'$1"))


def unguarded(texts: pl.Series) -> pl.Series:
    return texts.str.replace(f"^'{_FORMULA[1:]}", "$1")


def _leaves(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value, 1):
            yield from _leaves(item, (*keys, str(key)))
    else:
        yield keys, value


def _series(name: str, cells: Sequence[Any]) -> pl.Series:
    if any(isinstance(cell, str | bool) for cell in cells):
        texts = [c if c is None else str(c).lower() if isinstance(c, bool) else str(c) for c in cells]
        return pl.Series(name, texts, pl.String)
    return pl.Series(name, cells, pl.Float64 if any(isinstance(cell, float) for cell in cells) else None, strict=False)


def table_of(value: Any, names: Sequence[str] = ()) -> pl.DataFrame:
    """A list of flat records as it is; anything else with a row for each number, after the keys that lead to it."""
    if value and isinstance(value, list) and all(isinstance(r, dict) and r.keys() == value[0].keys() for r in value):
        rows = [dict(_leaves(row, ())) for row in value]
        if all(row.keys() == rows[0].keys() for row in rows):
            return pl.DataFrame([_series(".".join(keys), [row[keys] for row in rows]) for keys in rows[0]])
    leaves = list(_leaves(value, ()))
    depth = max((len(keys) for keys, _ in leaves), default=0)
    if len(names) != depth + 1 or len(set(names)) < len(names):
        names = [*(["key"] if depth == 1 else [f"key{at + 1}" for at in range(depth)]), "value"]
    keys = [pl.Series(names[at], [k[at] if at < len(k) else None for k, _ in leaves], pl.String) for at in range(depth)]
    return pl.DataFrame([*keys, _series(names[-1], [leaf for _, leaf in leaves])])


def write(frames: Iterator[pl.DataFrame], path: Path, extension: str) -> None:
    """Write the frames one after another, holding only one at a time."""
    names = (first := next(frames)).columns
    parts = map(_numbered, chain([first], frames))
    try:
        if extension == ".xlsx":
            _write_workbook(names, map(_with_no_blank_row, parts), path)
        elif extension == ".parquet":
            _write_parquet(names, parts, path)
        else:
            _write_text(names, map(_with_no_blank_row, parts), path, "\t" if extension == ".tsv" else ",")
    except (pl.exceptions.PolarsError, XlsxFileError) as fault:  # how they report a full disk
        if fault.__context__:
            clear_frames(fault.__context__.__traceback__)  # closes XlsxWriter's archive while its buffer is still open
        raise OSError(str(fault).partition("\n")[0]) from None


def _numbered(frame: pl.DataFrame) -> pl.DataFrame:
    """With numbers for names, as Polars takes a name such as `*` or `^x$` for a pattern."""
    return pl.DataFrame({str(at): column for at, column in enumerate(frame.get_columns())})


def _with_no_blank_row(frame: pl.DataFrame) -> pl.DataFrame:
    """The frame with NA in the first cell of each empty row, which would otherwise not be read as a row."""
    is_blank = frame.select(pl.all_horizontal(pl.all().is_null())).to_series()
    if not is_blank.any():
        return frame
    first = frame.to_series().cast(pl.String)
    unused = sorted(MISSING_WORDS - set(first.str.to_lowercase().drop_nulls().unique()), key=lambda word: word != "na")
    return frame.with_columns(first.set(is_blank, unused[0].upper() if unused else ""))


def _write_text(names: list[str], frames: Iterator[pl.DataFrame], path: Path, separator: str) -> None:
    header = pl.DataFrame([names], schema=[str(at) for at in range(len(names))], orient="row")
    with path.open("wb") as file:
        for frame in chain([header], frames):
            frame = frame.with_columns(guarded(pl.col(pl.String)).name.keep())
            # Quoting all text keeps a spreadsheet that splits at other marks from finding a formula inside a cell.
            frame.write_csv(file, include_header=False, separator=separator, quote_style="non_numeric")


def _write_parquet(names: list[str], frames: Iterator[pl.DataFrame], path: Path) -> None:
    """Write through temporary files, as a column's one type shows only when all its parts have been seen."""
    with TemporaryDirectory() as folder:
        parts, kinds = list[Path](), dict[str, set[pl.DataType]]()
        for frame in frames:
            parts.append(Path(folder, str(len(parts))))
            frame.write_parquet(parts[-1])
            for column in frame.iter_columns():
                kinds.setdefault(column.name, set()).update([column.dtype] * (column.null_count() < len(column)))
        widest = {
            name: next((k for k in (pl.String, pl.Float64, pl.Int64) if k() in seen), pl.String)
            for name, seen in kinds.items()
        }
        for part in parts:
            frame = pl.read_parquet(part.read_bytes())
            columns = (column.cast(widest[column.name]) for column in frame.iter_columns())
            pl.DataFrame(dict(zip(names, columns, strict=True))).write_parquet(part)
        pl.scan_parquet(parts, glob=False).sink_parquet(path.absolute(), row_group_size=50_000)


def _write_workbook(names: list[str], frames: Iterator[pl.DataFrame], path: Path) -> None:
    content = io.BytesIO()
    with (
        TemporaryDirectory() as folder,
        xlsxwriter.Workbook(content, {"constant_memory": True, "tmpdir": folder}) as book,
    ):
        sheet, row = book.add_worksheet(), 0
        for frame in frames:
            longest = frame.select(pl.col(pl.String).str.len_chars().max()).to_numpy()
            is_long = any(length and length > _CELL_CHARACTERS for length in longest.flat)
            if max(row, 1) + frame.height > _SHEET_ROWS or frame.width > _SHEET_COLUMNS or is_long:
                raise Error("this is past the limits of a worksheet", None, "write it as .csv or .parquet")
            for cells in [*[names] * (not row), *frame.iter_rows()]:
                for column, cell in enumerate(cells):
                    if isinstance(cell, str | bool) or (cell is not None and abs(cell) == float("inf")):
                        sheet.write_string(row, column, str(cell))
                    elif cell is not None:
                        sheet.write_number(row, column, cell)
                row += 1
    path.write_bytes(content.getbuffer())
