"""Detection of a last row that is not an observation: a total, an average or a note."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl
lazy from jaxtyping import Float

from ddre_cli.errors import BadInput
from ddre_cli.tables import thresholds
from ddre_cli.tables.table import MAX_EXCERPT_LENGTH, Table

_SUMMARY_LABEL_PATTERN = re.compile(
    r"(?i)\s*((grand |sub-?)?totals?|sum|average|avg|mean|median|overall|all)\s*(\([^()]*\d[^()]*\))?\s*:?\s*"
)
_FORMATTED_NUMBER_PATTERN = re.compile(r"\W*\d[\d\W]*\w{0,3}")  # with any currency sign or short unit


def _get_last_cell(series: pl.Series) -> object:
    """Return the last cell if it is null, text or a number, and True for other types, which need no conversion."""
    is_text_or_number = series.dtype in (pl.String, pl.Categorical, pl.Enum) or series.dtype.is_numeric()
    return series[-1] if is_text_or_number or series.tail(1).has_nulls() else True


def _find_summary_label(frame: pl.DataFrame, last_row: Sequence[object], *, may_have_notes: bool) -> str | None:
    """Return the last row's first non-empty cell if it labels a summary, or is a sentence alone in its row."""
    filled_indices = [index for index, cell in enumerate(last_row) if cell not in (None, "")]
    if not filled_indices or not isinstance(label := last_row[filled_indices[0]], str):
        return None
    is_note = may_have_notes and filled_indices == [0] and len(last_row) > 2 and " " in label.strip()
    if not (is_note or _SUMMARY_LABEL_PATTERN.fullmatch(label)):
        return None
    is_unique = (frame.to_series(filled_indices[0]) == label).sum() == 1
    return label if is_unique else None


def _is_sum_of_previous(values: Float[np.ndarray, "rows"]) -> bool:
    """Return whether the last of `values` matches the sum of the others too closely for a coincidence."""
    total = values[-1]
    terms = values[:-1][np.isfinite(values[:-1]) & (values[:-1] != 0)]
    if not np.isfinite(total) or not total or len(terms) < thresholds.MIN_SUMMED_TERM_COUNT:
        return False
    max_magnitude = np.abs(terms).max()
    if max_magnitude > thresholds.MAX_FINITE_MAGNITUDE:
        return False
    relative_error = abs(terms.sum() - total) / abs(total)
    if abs(total) > thresholds.MIN_TOTAL_TO_TERM_RATIO * max_magnitude:
        return bool(relative_error < thresholds.ROUNDED_SUM_TOLERANCE)
    digit_count = len(f"{abs(total):.12g}".replace(".", "").strip("0"))
    return bool(relative_error < thresholds.EXACT_SUM_TOLERANCE and digit_count >= thresholds.MIN_EXACT_SUM_DIGIT_COUNT)


def _find_summed_column(table: Table, last_row: Sequence[object]) -> str | None:
    """Return the name of a column whose last value is the sum of its other values, if there is one."""
    names = [name for name, cell in zip(table.names, last_row) if _FORMATTED_NUMBER_PATTERN.fullmatch(str(cell))]
    tail = replace(table, frame=table.frame.tail(thresholds.TAIL_ROW_COUNT))
    is_incomplete = None in last_row and len(table) < thresholds.MAX_INCOMPLETE_SUMMARY_ROW_COUNT
    for name in names[: thresholds.MAX_SUMMED_COLUMN_COUNT]:
        column = tail.parse_column(name)
        if column.kind != "number":
            continue
        if len(table) > len(tail):
            is_largest = column.values.abs().arg_max() == len(tail) - 1
            if not (is_largest or is_incomplete):
                continue
            column = table.parse_column(name)
        if column.kind == "number" and _is_sum_of_previous(column.values.to_numpy()):
            return name
    return None


def check_summary_row(table: Table, *, may_have_notes: bool) -> None:
    """Refuse a table whose last row summarizes the others.

    Args:
        table: A table with at least one row.
        may_have_notes: Whether the file's format allows free text below the rows.

    Raises:
        BadInput: The last row is labeled as a total or average, is a note, or holds a column's sum.
    """
    last_row = [_get_last_cell(table.get_series(name)) for name in table.names]
    if (label := _find_summary_label(table.frame, last_row, may_have_notes=may_have_notes)) is not None:
        raise BadInput(
            f"{table.source}: the last row, '{label[:MAX_EXCERPT_LENGTH]}', looks like a total, an average or a note. "
            "Remove it."
        )
    if (name := _find_summed_column(table, last_row)) is not None:
        raise BadInput(f"{table.source}: the last row looks like a total: its '{name}' is the column's sum. Remove it.")
