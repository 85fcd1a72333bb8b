"""Reading one sheet of a spreadsheet workbook without loss of digits."""

import fnmatch
import logging
import re
import zipfile
from datetime import date
from functools import reduce
from pathlib import Path

import polars as pl
lazy import fastexcel

from ddre_cli import limits
from ddre_cli.errors import BadInput, format_suggestion
from ddre_cli.limits import enforce_limit
from ddre_cli.tables.column_names import assign_column_names, make_column_key
from ddre_cli.tables.header_detection import find_header_index, make_missing_header_error
from ddre_cli.tables.options import FileOptions, suggest_key
from ddre_cli.tables.table import Table
from ddre_cli.tables.thresholds import HEAD_LINE_COUNT

logger = logging.getLogger(__name__)
# Without a handler, logging prints fastexcel's notice about each empty column to standard error.
logging.getLogger("fastexcel").addHandler(logging.NullHandler())

_TIME_ONLY_DATE = date(1899, 12, 31)  # the date of a cell that holds only a time of day
_SHEET_PROLOG_BYTES = 4096  # the start of a sheet's XML, which declares its dimension


def _check_sheet_dimensions(path: Path) -> None:
    """Refuse a sheet with a cell far outside the table. Sheets are read as dense arrays, so it could exhaust memory."""
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for member in fnmatch.filter(archive.namelist(), "xl/worksheets/*.xml"):
            with archive.open(member) as sheet:
                last_cell = re.search(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', sheet.read(_SHEET_PROLOG_BYTES))
            if last_cell:
                letters, digits = last_cell.groups()
                column_count = reduce(lambda total, letter: 26 * total + letter - ord("A") + 1, letters, 0)
                advice = f"A sheet extends to {(letters + digits).decode()}. Delete the cells outside the table."
                enforce_limit(column_count * int(digits), limits.MAX_CELLS, f"{path}: cells", advice)


def _select_sheet(workbook: fastexcel.ExcelReader, path: Path, options: FileOptions | None) -> str:
    if options and options.sheet is not None:
        key = make_column_key(options.sheet)
        if matches := [name for name in workbook.sheet_names if make_column_key(name) == key]:
            return matches[0]
        raise BadInput(
            f"{path}: there is no sheet '{options.sheet}'. {format_suggestion(options.sheet, workbook.sheet_names)}"
        )
    sheets = (workbook.load_sheet(name, header_row=None, dtypes="string") for name in workbook.sheet_names)
    names = [sheet.name for sheet in sheets if sheet.height > 1 and sheet.visible == "visible"]
    if not names:
        raise BadInput(f"{path}: no visible sheet holds a table.")
    if len(names) > 1:
        raise BadInput(
            f"{path}: {len(names)} sheets hold a table: {', '.join(names)}. Save one as a separate file."
            + suggest_key(options, "sheet", repr(names[0]))
        )
    return names[0]


def _read_header(workbook: fastexcel.ExcelReader, sheet_name: str, path: Path) -> tuple[int, list[str]]:
    """Return the row index and the cells of a sheet's header."""
    cells = workbook.load_sheet(sheet_name, header_row=None, skip_rows=0, dtypes="string").to_polars()
    first_filled_index = int(cells.select(pl.any_horizontal(pl.all().is_not_null())).to_series().arg_max() or 0)
    rows = cells.slice(first_filled_index, HEAD_LINE_COUNT).fill_null("").rows()
    if (index := find_header_index(rows, cells.width, path)) is None:
        raise make_missing_header_error(path)
    return first_filled_index + index, list(rows[index])


def _restore_digits(text: pl.Series, numbers: pl.Series) -> pl.Series:
    """Undo the rounding to 9 decimals that fastexcel applies to the `numbers` in a column that it reads as `text`."""
    is_rounded = (text.cast(pl.Float64, strict=False) != numbers).fill_null(False)
    return text.zip_with(~is_rounded, numbers.cast(pl.String))


def _read_columns(workbook: fastexcel.ExcelReader, sheet_name: str, header_index: int) -> list[pl.Series]:
    """Return the columns below the row `header_index` of a sheet."""
    sheet = workbook.load_sheet(sheet_name, header_row=header_index, schema_sample_rows=None)
    columns = sheet.to_polars().get_columns()
    mixed_indices = [
        index
        for index, series in enumerate(columns)
        if series.dtype == pl.String and series.cast(pl.Float64, strict=False).count()
    ]
    if mixed_indices:
        numbers = workbook.load_sheet(sheet_name, header_row=header_index, dtypes="float").to_polars()
        for index in mixed_indices:
            columns[index] = _restore_digits(columns[index], numbers.to_series(index))
    return [
        series.dt.time() if series.dtype == pl.Datetime and (series.dt.date() == _TIME_ONLY_DATE).all() else series
        for series in columns
    ]


def read_sheet(path: Path, options: FileOptions | None) -> Table:
    """Read the table of an .xlsx, .xls or .ods workbook.

    Args:
        path: The workbook.
        options: `options.sheet` selects a sheet; without it, exactly one visible sheet must hold a table.

    Returns:
        The rows below the header.

    Raises:
        BadInput: The sheet or its header is missing or ambiguous, or a sheet is too large.
        ValueError: The workbook is corrupt.
    """
    with path.open("rb") as file:
        content = file.read()
    if content.startswith(b"PK"):
        _check_sheet_dimensions(path)
    try:
        workbook = fastexcel.read_excel(content)
        sheet_name = _select_sheet(workbook, path, options)
        header_index, names = _read_header(workbook, sheet_name, path)
        columns = _read_columns(workbook, sheet_name, header_index)
    except fastexcel.FastExcelError as error:
        raise ValueError(str(error).partition("\n")[0]) from None
    logger.info("%s: sheet %r, header in row %d.", path, sheet_name, header_index + 1)
    frame = pl.DataFrame({str(index): series for index, series in enumerate(columns)})
    # Text cells are parsed as in a tab-separated file, where either decimal mark is possible.
    return Table(str(path), assign_column_names(frame, names, path), separator="\t")
