"""`read`: CSV, TSV, Parquet and xlsx files, one or many, as data."""

from __future__ import annotations

import csv
import glob
import io
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from pgmlang import limits
from pgmlang.data import frames, header, text
from pgmlang.data.columns import require_column, require_same_columns, weights_of
from pgmlang.data.header import Sheet
from pgmlang.data.survey import Survey
from pgmlang.data.writing import unguarded
from pgmlang.errors import Error, did_you_mean, listing
from pgmlang.ir.data import Data, Origin

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")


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
    return joined([_sheet(path, options, remark) for path in paths], list(map(str, paths)), options)


def joined(sheets: Sequence[Sheet], files: Sequence[str], options: Options, survey: Survey | None = None) -> Data:
    names = sheets[0].frame.columns
    for file, sheet in zip(files, sheets, strict=True):
        require_same_columns(file, sheet.frame.columns, files[0], names)
    frame = pl.concat([sheet.frame.select(names) for sheet in sheets], how="vertical_relaxed")
    file_of = np.repeat(np.arange(len(files), dtype=np.min_scalar_type(len(files))), [len(s.numbers) for s in sheets])
    origin = Origin(tuple(files), file_of, np.concatenate([sheet.numbers for sheet in sheets]).astype(np.uint32))
    try:
        return replace(from_frame(frame, options, origin, survey), gaps=origin.gaps())
    except Error as error:
        error.message = error.message if error.message.startswith(tuple(files)) else f"{files[0]}: {error.message}"
        raise


def from_frame(
    frame: pl.DataFrame, options: Options, origin: Origin | None = None, survey: Survey | None = None
) -> Data:
    data = Data(frames.read_columns(frame, options.missing, options.decimal, survey), frame.height, origin)
    if len(data.names) < len(data.columns):
        raise Error("two columns have the same name", None, "give each its own")
    weight, by = (name and require_column(data, name).name for name in (options.weight, options.by))
    data = replace(data, weight=weight, by=by)
    weights_of(data)
    return data


@contextmanager
def readable(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, pl.exceptions.PolarsError, pl.exceptions.PanicException) as fault:
        reason = getattr(fault, "strerror", None) or str(fault).partition("\n")[0]
        hint = "check that it is a whole file of the kind that its name says"
        raise Error(f"cannot read {path}: {reason}", None, hint) from None


def _sheet(path: Path, options: Options, remark: Callable[[str], None]) -> Sheet:
    with readable(path):
        if path.suffix.lower() == ".parquet":
            frame = pl.read_parquet(path.read_bytes())
            return Sheet(frame, np.arange(frame.height) + 1)
        if path.suffix.lower() in WORKBOOKS:
            cells = text.trimmed(_worksheet(path, options.sheet, remark))
            return header.table_in(cells, None, options.header, str(path), remark)
        with text.opened(path, options.encoding) as file:
            content = text.checked(file.read(limits.WHOLE_CHARACTERS + 2), path, options.encoding)
        limits.require(len(content), limits.WHOLE_CHARACTERS, "or more characters in a pipe", None, "save it as a file")
        return delimited(content, str(path), options, remark)


def _separator_of(content: str, options: Options) -> str:
    """One column of numbers with decimal commas has a header without one."""
    lone = r"\s*[^,\n]*[^,\d\s][^,\n]*(\n\s*(-?\d+(,\d+)?|[A-Z/?]*) *)+\s*"
    return options.separator or (";" if re.fullmatch(lone, content[:2000].rpartition("\n")[0]) else text.sniff(content))


def layout_of(start: str, path: Path, options: Options, remark: Callable[[str], None]) -> tuple[str, str]:
    """From the start of a file: a line that serves its later pieces as their header, and its separator."""
    separator, line = _separator_of(start, options), io.StringIO()
    cells = delimited(start, str(path), options._replace(separator=separator), remark).header
    csv.writer(line, delimiter=separator, lineterminator="\n").writerows([cells] * options.header)
    return line.getvalue(), separator


def delimited(
    content: str, name: str, options: Options, remark: Callable[[str], None], shift: int | None = None
) -> Sheet:
    cells = text.grid(content, _separator_of(content, options), name, shift or 0)
    sheet = header.table_in(*cells, options.header, name, remark, shift)
    if "'" not in content:
        return sheet
    frame = sheet.frame.select(unguarded(pl.all()))
    frame.columns = pl.select(unguarded(pl.lit(pl.Series(frame.columns)))).to_series().to_list()
    return sheet._replace(frame=frame)


def _worksheet(path: Path, sheet: str | None, remark: Callable[[str], None]) -> pl.DataFrame:
    import fastexcel

    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:  # an .xls is no archive
        size = sum(member.file_size for member in archive.infolist())
        limits.require(size, limits.WORKBOOK_BYTES, "bytes when unpacked", None, "save the sheet as CSV")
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
