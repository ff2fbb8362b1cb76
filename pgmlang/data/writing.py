"""`write`: data, or a result as a table, to CSV, TSV, Parquet or xlsx."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import polars as pl

from pgmlang.errors import Error
from pgmlang.ir.data import MISSING_WORDS

_SHEET_ROWS, _SHEET_COLUMNS, _CELL_CHARACTERS = 1_048_576, 16_384, 32_767
# A spreadsheet runs text that begins so as a formula. An apostrophe before it prevents that, and `read` takes it off.
_FORMULA = r"^('*\s*[-+=@])"


def guarded(texts: pl.Expr) -> pl.Expr:
    is_number = texts.str.contains(r"^-?\d+(\.\d+)?$")
    return pl.when(is_number).then(texts).otherwise(texts.str.replace(_FORMULA, "'$1"))


def unguarded(texts: pl.Expr) -> pl.Expr:
    return texts.str.replace(f"^'{_FORMULA[1:]}", "$1")


def _leaves(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value, 1):
            yield from _leaves(item, (*keys, str(key)))
    else:
        yield keys, value


def _series(name: str, cells: Sequence[Any]) -> pl.Series:
    if any(isinstance(cell, str | bool) for cell in cells):
        return pl.Series(
            name, [c if c is None else str(c).lower() if isinstance(c, bool) else str(c) for c in cells], pl.String
        )
    return pl.Series(name, cells, pl.Float64 if any(isinstance(cell, float) for cell in cells) else None, strict=False)


def table_of(value: Any, names: Sequence[str] = ()) -> pl.DataFrame:
    """A list of flat records as it is; anything else with a row for each number, after the keys that lead to it."""
    if (
        value
        and isinstance(value, list)
        and all(isinstance(row, dict) and row.keys() == value[0].keys() for row in value)
    ):
        rows = [dict(_leaves(row, ())) for row in value]
        if all(row.keys() == rows[0].keys() for row in rows):
            return pl.DataFrame([_series(".".join(keys), [row[keys] for row in rows]) for keys in rows[0]])
    leaves = list(_leaves(value, ()))
    depth = max((len(keys) for keys, _ in leaves), default=0)
    if len(names) != depth + 1 or len(set(names)) < len(names):
        names = [*(["key"] if depth == 1 else [f"key{at + 1}" for at in range(depth)]), "value"]
    keys = [pl.Series(names[at], [k[at] if at < len(k) else None for k, _ in leaves], pl.String) for at in range(depth)]
    return pl.DataFrame([*keys, _series(names[-1], [leaf for _, leaf in leaves])])


def write(frame: pl.DataFrame, path: Path, extension: str) -> None:
    if extension == ".parquet":
        with path.open("wb") as file:
            frame.write_parquet(file)
        return
    # A row of empty cells would not be read as a row, so there the first hole is spelt out.
    is_blank = frame.select(pl.all_horizontal(pl.all().is_null())).to_series()
    if is_blank.any():
        first = frame.to_series().cast(pl.String)
        unused = sorted(
            MISSING_WORDS - set(first.str.to_lowercase().drop_nulls().unique()), key=lambda word: word != "na"
        )
        frame = frame.with_columns(first.set(is_blank, unused[0].upper() if unused else ""))
    if extension == ".xlsx":
        _write_workbook(frame, path)
        return
    frame = frame.with_columns(guarded(pl.col(pl.String)).name.keep())
    frame.columns = pl.select(guarded(pl.lit(pl.Series(frame.columns)))).to_series().to_list()
    with path.open("wb") as file:
        # Quoting all text keeps a spreadsheet that splits at other marks from finding a formula inside a cell.
        frame.write_csv(file, separator="\t" if extension == ".tsv" else ",", quote_style="non_numeric")


def _write_workbook(frame: pl.DataFrame, path: Path) -> None:
    import xlsxwriter

    longest = frame.select(pl.col(pl.String).str.len_chars().max()).to_numpy()
    if (
        frame.height >= _SHEET_ROWS
        or frame.width > _SHEET_COLUMNS
        or any(n and n > _CELL_CHARACTERS for n in longest.flat)
    ):
        raise Error("this is past the limits of a worksheet", None, "write it as .csv or .parquet")
    with path.open("wb") as file, xlsxwriter.Workbook(file, {"constant_memory": True}) as book:
        sheet = book.add_worksheet()
        for row, cells in enumerate([frame.columns, *frame.iter_rows()]):
            for column, cell in enumerate(cells):
                if isinstance(cell, str | bool) or (cell is not None and abs(cell) == float("inf")):
                    sheet.write_string(row, column, str(cell))
                elif cell is not None:
                    sheet.write_number(row, column, cell)
