"""Inference of a delimited text file's separator and header from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ddre_cli import limits
from ddre_cli.errors import BadInput
from ddre_cli.limits import enforce_limit
from ddre_cli.tables.header_detection import (
    find_header_index,
    get_filled_indices,
    is_numeric_column,
    make_missing_header_error,
)
from ddre_cli.tables.options import FileOptions, suggest_key

SEPARATORS = "\t;|,"  # in order of preference; the comma is last because it is also a decimal mark
NO_SEPARATOR = "\x1f"  # the separator of a one-column file: a control character that text does not contain


class Dialect(NamedTuple):
    """The layout of a delimited text file."""

    separator: str
    names: list[str]  # the header's cells, one per column
    header_line_count: int  # lines up to and including the header


class _DialectFit(NamedTuple):
    dialect: Dialect
    unexplained_count: int  # non-blank records that precede the header or have another width than the table


def has_literal_quotes(lines: Sequence[str], separator: str) -> bool:
    """Return whether `separator` is a tab and each of `lines` is one record, so that no quote spans cells or lines."""
    tab_counts = {line.count("\t") for line in lines if line.strip("\n")}
    return separator == "\t" and len(tab_counts) == 1 and tab_counts != {0}


def _unquote_cell(cell: str) -> str:
    return cell.lstrip(" ")[1:-1].replace('""', '"') if re.fullmatch(r' *"([^"]|"")*"', cell) else cell


def split_records(lines: Sequence[str], separator: str, *, is_data: bool = False) -> list[tuple[list[str], int]]:
    """Split lines of text into records.

    Args:
        lines: The lines, with their line feeds.
        separator: The field separator. A space stands for any run of spaces and tabs.
        is_data: Whether `lines` hold only data. Otherwise their first half may hold a title, and invalid quoting
            is tolerated.

    Returns:
        The cells of each record, with the number of lines up to the record's end.

    Raises:
        csv.Error: `is_data` is true and the quoting is invalid, or a cell exceeds the csv module's size limit.
    """
    if has_literal_quotes(lines if is_data else lines[len(lines) // 2 :], separator):
        rows = (line.rstrip("\n").split("\t") if line != "\n" else [] for line in lines)
        return [([_unquote_cell(cell) for cell in row], line_count) for line_count, row in enumerate(rows, 1)]
    if separator == " ":
        lines = [line.strip().replace("\t", " ") + "\n" for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=is_data)
    return [(row, reader.line_num) for row in reader]


def _has_several_cells(line: str) -> bool:
    """Return whether `line` has several comma-separated cells, rather than one number with a decimal comma."""
    return len(next(csv.reader([line]), [])) > 1 and not re.fullmatch(r"\s*[-+]?[\d.]+,\d+\s*", line)


def _fit_dialect(lines: Sequence[str], separator: str, path: Path, *, is_explicit: bool) -> _DialectFit | None:
    """Return the dialect of `lines` under `separator`, or None if they are not a table with a header under it."""
    records = split_records(lines, separator)
    rows = [row for row, _ in records]
    widths = [len(row) for row in rows if get_filled_indices(row)]
    if not widths:
        return None
    data_widths = widths[len(widths) // 2 :]
    width, frequency = Counter(data_widths).most_common(1)[0]
    if 2 * frequency < len(data_widths) or (width == 1 and separator != NO_SEPARATOR and not is_explicit):
        return None
    if separator == " ":
        # Spaces also occur inside the cells of a one-column file, so a numeric column is required as evidence.
        data_rows = [row for row in rows[len(rows) // 2 :] if len(row) == width]
        if not (is_explicit or any(is_numeric_column(data_rows, column) for column in range(width))):
            return None
        if rows[0][:1] == ["#"] and len(rows[0]) == width + 1:  # numpy.savetxt
            rows[0] = rows[0][1:]
        elif lines[0].startswith('"') and len(rows[0]) == width - 1:  # R's write.table, with row names
            rows[0] = ["", *rows[0]]
    enforce_limit(width, limits.MAX_COLUMNS, f"{path}: columns", "Save fewer columns.")

    if (header_index := find_header_index(rows, width, path)) is None:
        return None
    header = rows[header_index]
    if separator == " " and len(header) != width:
        return None
    if separator == NO_SEPARATOR and "," in header[0] and _has_several_cells(lines[-1]):
        return None
    unexplained_count = sum(
        bool(get_filled_indices(row)) and (index < header_index or len(row) != width) for index, row in enumerate(rows)
    )
    _, header_line_count = records[header_index]
    return _DialectFit(Dialect(separator, header + [""] * (width - len(header)), header_line_count), unexplained_count)


def _select_dialect(lines: Sequence[str], separators: str, path: Path, *, is_explicit: bool) -> Dialect | None:
    """Return the dialect that explains the most of `lines`; among equals, the one that is first in `separators`."""
    fits: list[_DialectFit] = []
    first_error: BadInput | None = None
    for separator in separators:
        try:
            fit = _fit_dialect(lines, separator, path, is_explicit=is_explicit)
        except BadInput as error:
            # An error is reported unless a preferred separator fits, or a later one explains every line.
            if not fits and not first_error:
                first_error = error
            continue
        if fit and not fit.unexplained_count:
            return fit.dialect
        if fit:
            fits.append(fit)
    if first_error:
        raise first_error
    return min(fits, key=lambda fit: fit.unexplained_count).dialect if fits else None


def infer_dialect(lines: Sequence[str], path: Path, options: FileOptions | None) -> Dialect:
    """Infer a file's separator and header.

    Args:
        lines: The file's first lines, with their line feeds.
        path: The file, for messages.
        options: If `options.separator` is set, no other separator is tried.

    Raises:
        BadInput: There is no header or more than one, or there are too many columns.
    """
    explicit_separator = options and options.get_separator()
    for separators in [explicit_separator] if explicit_separator else [SEPARATORS, " ", NO_SEPARATOR]:
        if dialect := _select_dialect(lines, separators, path, is_explicit=bool(explicit_separator)):
            return dialect
    raise make_missing_header_error(path, "" if explicit_separator else suggest_key(options, "separator", "';'"))
