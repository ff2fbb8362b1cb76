"""Reads a sheet of a workbook as a grid of strings."""

import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import polars as pl

from pgmlang import limits
from pgmlang.errors import Error, did_you_mean, listing

EXTENSIONS = (".xlsx", ".xlsm", ".xls", ".ods")


def grid(path: Path, sheet: str | None, decimal: str | None, remark: Callable[[str], None]) -> pl.DataFrame:
    """A text cell as it is, and a number spelt so that it reads back as itself under the `decimal` mark."""
    import fastexcel

    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:  # an .xls is no archive
        size = sum(member.file_size for member in archive.infolist())
        limits.require(size, limits.WORKBOOK_BYTES, "bytes when unpacked", None, "save the sheet as CSV")

    def columns(dtype: Literal["string", "float", "boolean"]) -> list[pl.Series]:
        return book.load_sheet(name, header_row=None, skip_rows=0, dtypes=dtype).to_polars().get_columns()

    try:
        book = fastexcel.read_excel(path)
        name = _sheet_name(path, book.sheet_names, sheet, remark)
        cells = list(map(_unrounded, columns("string"), columns("float")))
        if decimal == "," or (not decimal and any(column.str.contains(r"\d,\d").any() for column in cells)):
            is_number = (column.is_not_null() for column in columns("boolean"))  # text has no truth value
            cells = [_unambiguous(c, decimal).zip_with(mask, c) for c, mask in zip(cells, is_number, strict=True)]
    except fastexcel.FastExcelError as fault:
        reason = str(fault).splitlines()[0]
        raise Error(f"cannot read {path}: {reason}", None, "check that it is a whole workbook") from None
    return pl.DataFrame(cells)


def _sheet_name(path: Path, names: list[str], sheet: str | None, remark: Callable[[str], None]) -> str:
    if sheet is None and len(names) > 1:
        remark(f"{path}: reading the sheet {names[0]}; `sheet` chooses among {listing(names)}")
    choices = {str(number): name for number, name in enumerate(names, 1)} | {name: name for name in names}
    if (name := next(iter(names), None) if sheet is None else choices.get(sheet)) is None:
        hint = did_you_mean(sheet or "", names, f"it has {listing(names)}")
        raise Error(f"{path} has no sheet {sheet or 1}", None, hint)
    return name


def _unrounded(texts: pl.Series, numbers: pl.Series) -> pl.Series:
    """The texts, with all the digits of each number: as text, one comes rounded to nine places."""
    is_rounded = (texts.cast(pl.Float64, strict=False) != numbers).fill_null(False)
    return numbers.cast(pl.String).zip_with(is_rounded, texts)


def _unambiguous(numbers: pl.Series, decimal: str | None) -> pl.Series:
    """The numbers, spelt so that beside text with commas 1.234 cannot pass for a thousand and more."""
    if decimal == ",":
        return numbers.str.replace(".", ",", literal=True)
    return numbers.str.replace(r"^-?[1-9]\d{0,2}\.\d{3}$", "${0}0")
