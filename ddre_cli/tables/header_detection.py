"""Detection of the header among the first rows of a text file or sheet. Rows above the header are a title."""

import itertools
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from ddre_cli.errors import BadInput
from ddre_cli.tables.table import MAX_EXCERPT_LENGTH

_NUMERAL_PATTERN = re.compile(r"\s*[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?\s*")
_MISSING_NUMBER_TOKENS = frozenset({"na", "nan", "n/a", "null"})


def get_filled_indices(row: Sequence[str]) -> list[int]:
    """Return the indices of the cells of `row` that are not blank."""
    return [index for index, cell in enumerate(row) if cell.strip()]


def is_numeric_column(rows: Sequence[Sequence[str]], column: int) -> bool:
    """Return whether most of `rows` have a numeral at the index `column`."""
    return 2 * sum(column < len(row) and bool(_NUMERAL_PATTERN.fullmatch(row[column])) for row in rows) > len(rows)


def _are_positional_names(numerals: Sequence[str]) -> bool:
    """Return whether `numerals` are consecutive integers, as the default column names of pandas are."""
    if not all(numeral.isdecimal() for numeral in numerals):
        return False
    if len(numerals) == 1:
        return numerals[0] == "0"
    return all(int(following) == int(previous) + 1 for previous, following in itertools.pairwise(numerals))


def find_header_index(rows: Sequence[Sequence[str]], column_count: int, path: Path) -> int | None:
    """Find the row that names every column in use.

    Args:
        rows: The cells of the first rows. The second half of the non-blank rows is assumed to be data.
        column_count: The table's width. Cells beyond it do not need a name.
        path: The file, for messages.

    Returns:
        The header's index in `rows`, or None if there is no header.

    Raises:
        BadInput: Two different rows could be the header.
    """
    rows = [[unicodedata.normalize("NFKC", cell) for cell in row] for row in rows]
    filled_rows = [row for row in rows if get_filled_indices(row)]
    data_rows = filled_rows[len(filled_rows) // 2 :]
    used_columns = {column for row in data_rows for column in get_filled_indices(row) if column < column_count}
    numeric_columns = [column for column in used_columns if is_numeric_column(data_rows, column)]
    required_columns = used_columns - {0} or used_columns  # an index column may be unnamed

    candidates: list[int] = []
    for index, row in enumerate(rows):
        filled_columns = set(get_filled_indices(row))
        is_complete = bool(filled_columns) and required_columns <= filled_columns
        numerals = [
            row[column] for column in numeric_columns if column < len(row) and _NUMERAL_PATTERN.fullmatch(row[column])
        ]
        if is_complete and numerals and len(numerals) == len(numeric_columns) and not candidates:
            return index if _are_positional_names(numerals) else None
        if candidates and (numerals or not numeric_columns):
            break  # the data has begun
        if not is_complete:
            continue
        if candidates:
            if {row[column].strip().casefold() for column in numeric_columns} <= _MISSING_NUMBER_TOKENS:
                continue  # a data row whose numbers are all missing
            if not all(map(get_filled_indices, rows[candidates[-1] : index])):
                candidates.clear()  # a blank row ends the title
        candidates.append(index)

    candidates = [index for index in candidates if not rows[index][0].startswith("#")] or candidates
    if len({tuple(rows[index]) for index in candidates}) > 1:
        first, second = (", ".join(rows[index])[:MAX_EXCERPT_LENGTH] for index in candidates[:2])
        raise BadInput(f"{path}: both '{first}' and '{second}' could be the header. Keep one row above the data.")
    return candidates[0] if candidates else None


def make_missing_header_error(path: Path, advice: str = "") -> BadInput:
    """Return the error for a file at `path` that has no header, with `advice` appended."""
    return BadInput(f"{path}: no header found. Put a row that names every column above the data.{advice}")
