"""`read`: CSV, TSV, Parquet and xlsx files, one or many, as data."""

from __future__ import annotations

import glob
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from pgmlang.data import frames, header, text
from pgmlang.data.columns import require_column, weights_of
from pgmlang.data.header import Sheet
from pgmlang.data.writing import unguarded
from pgmlang.errors import Error, did_you_mean, listing
from pgmlang.ir.data import Data, Origin


class Options(NamedTuple):
    weight: str | None = None
    by: str | None = None
    missing: Sequence[str] = ()
    header: bool = True
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None


def files_matching(folder: Path, pattern: str) -> list[Path]:
    """In natural order, so that part2 comes before part10."""
    path = folder / pattern
    if path.exists():
        return [path]
    found = sorted(glob.glob(pattern, root_dir=folder), key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(30), name))
    if not found:
        hint = did_you_mean(
            path.name, (p.name for p in path.parent.glob("*")), "a path is relative to the file that holds it"
        )
        raise Error(f"there is no file {path}", None, hint)
    return [folder / name for name in found]


def read(paths: Sequence[Path], options: Options, remark: Callable[[str], None]) -> Data:
    sheets = [_sheet(path, options, remark) for path in paths]
    names = sheets[0].frame.columns
    for path, (frame, _) in zip(paths, sheets, strict=True):
        if odd := sorted(set(names) ^ set(frame.columns)):
            raise Error(f"{path} and {paths[0]} differ in their columns: {listing(odd)}", None, "read them separately")
    frame = pl.concat([sheet.frame.select(names) for sheet in sheets], how="vertical_relaxed")
    numbers = np.concatenate([sheet.numbers for sheet in sheets])
    file_of = np.repeat(np.arange(len(paths), dtype=np.min_scalar_type(len(paths))), [len(s.numbers) for s in sheets])
    gaps = 1 + np.flatnonzero((np.diff(numbers) > 1) & (file_of[1:] == file_of[:-1]))
    try:
        data = from_frame(frame, options, Origin(tuple(map(str, paths)), file_of, numbers.astype(np.uint32)))
    except Error as error:
        error.message = error.message if str(paths[0].parent) in error.message else f"{paths[0]}: {error.message}"
        raise
    return replace(data, gaps=gaps)


def from_frame(frame: pl.DataFrame, options: Options, origin: Origin | None = None) -> Data:
    data = Data(frames.read_columns(frame, options.missing, options.decimal), frame.height, origin)
    if len(data.names) < len(data.columns):
        raise Error("two columns have the same name", None, "give each its own")
    weight, by = (name and require_column(data, name).name for name in (options.weight, options.by))
    data = replace(data, weight=weight, by=by)
    weights_of(data)
    return data


def _sheet(path: Path, options: Options, remark: Callable[[str], None]) -> Sheet:
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            frame = pl.read_parquet(path.read_bytes())
            return Sheet(frame, np.arange(frame.height) + 1)
        if suffix in (".xlsx", ".xlsm", ".xls", ".ods"):
            return header.table_in(_worksheet(path, options.sheet, remark), None, options.header, str(path), remark)
        return _delimited(path, options, remark)
    except (OSError, pl.exceptions.PolarsError, pl.exceptions.PanicException) as fault:
        reason = getattr(fault, "strerror", None) or str(fault).partition("\n")[0]
        raise Error(
            f"cannot read {path}: {reason}", None, "check that it is a whole file of the kind that its name says"
        ) from None


def _delimited(path: Path, options: Options, remark: Callable[[str], None]) -> Sheet:
    content = text.read_text(path, options.encoding)
    separator = options.separator or text.sniff(content)
    # One column of numbers with decimal commas has a header without one.
    if not options.separator and re.fullmatch(
        r"\s*[^,\n]*[^,\d\s][^,\n]*(\n\s*(-?\d+(,\d+)?|[A-Z/?]*) *)+\s*", content[:2000].rpartition("\n")[0]
    ):
        separator = ";"
    frame, numbers = header.table_in(*text.grid(content, separator, str(path)), options.header, str(path), remark)
    if "'" in content:
        frame = frame.select(unguarded(pl.all()))
        frame.columns = pl.select(unguarded(pl.lit(pl.Series(frame.columns)))).to_series().to_list()
    return Sheet(frame, numbers)


def _worksheet(path: Path, sheet: str | None, remark: Callable[[str], None]) -> pl.DataFrame:
    import fastexcel

    try:
        book = fastexcel.read_excel(path)
        names = book.sheet_names
        if sheet is None and len(names) > 1:
            remark(f"{path}: reading the sheet {names[0]}; `sheet` chooses among {listing(names)}")
        wanted = ({str(number): name for number, name in enumerate(names, 1)} | {name: name for name in names}).get(
            sheet or ""
        )
        if sheet is not None and wanted is None:
            raise Error(
                f"{path} has no sheet {sheet}", None, did_you_mean(str(sheet), names, f"it has {listing(names)}")
            )
        texts, numbers = (
            book.load_sheet(wanted or 0, header_row=None, skip_rows=0, dtypes=kind).to_polars()
            for kind in ("string", "float")
        )
    except fastexcel.FastExcelError as fault:
        raise Error(
            f"cannot read {path}: {str(fault).splitlines()[0]}", None, "check that it is a whole workbook"
        ) from None
    # As text a number comes rounded, so a fraction is taken from the sheet as numbers.
    return texts.select(
        pl.when((number % 1 != 0) & own.str.contains(r"^-?[\d.]+$"))
        .then(number.cast(pl.String))
        .otherwise(own)
        .alias(own.name)
        for own, number in zip(texts.iter_columns(), numbers.iter_columns(), strict=True)
    )
