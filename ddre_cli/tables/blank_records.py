"""Blank records of a text file or sheet, which are either spacers or observations with every value missing.

A record of bare separators is ambiguous: pandas writes a row of missing values that way, and a spreadsheet a spacer.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl
lazy from jaxtyping import Bool

from ddre_cli.tables.table import RecordKind, Table, insert_null_rows
from ddre_cli.tables.thresholds import MIN_BLANK_COUNT, MIN_BLANK_FRACTION

logger = logging.getLogger(__name__)


def _find_blank_rows(table: Table) -> Bool[np.ndarray, "rows"]:
    """Return a mask of the rows of `table` whose cells are all null, NaN or whitespace."""
    is_blank = pl.repeat(True, len(table), eager=True)
    for series in map(table.get_series, table.names):
        if not is_blank.any():
            break
        if series.dtype == pl.String:
            is_blank &= (series.str.strip_chars() == "").fill_null(True)
        else:
            is_blank &= (series.fill_nan(None) if series.dtype.is_float() else series).is_null()
    return is_blank.to_numpy()


def extract_blank_records(table: Table) -> Table:
    """Return `table` with its blank records removed from `frame`, and their positions kept in `record_kinds`."""
    frame = table.frame
    # In a one-column file, `""` is an explicit missing value, and only an empty line is ambiguous.
    is_blank = frame.to_series().is_null().to_numpy() if frame.width == 1 else _find_blank_rows(table)
    if not is_blank.any():
        return table
    is_trailing = np.logical_and.accumulate(is_blank[::-1])[::-1]
    logger.info(
        "%s: found %d blank records, and skipped the %d after the last row.",
        table.source,
        is_blank.sum(),
        is_trailing.sum(),
    )
    record_kinds = table.get_record_kinds().copy()
    record_kinds[record_kinds == RecordKind.DATA] = np.select(
        [is_trailing, is_blank], [RecordKind.LAYOUT, RecordKind.BLANK], RecordKind.DATA
    )
    return replace(table, frame=frame.filter(pl.Series(~is_blank)), record_kinds=record_kinds)


def _restore_blank_records(table: Table) -> Table:
    kinds = table.get_record_kinds()
    frame = insert_null_rows(table.frame, kinds[kinds != RecordKind.LAYOUT] == RecordKind.DATA)
    return replace(table, frame=frame, record_kinds=np.where(kinds == RecordKind.BLANK, RecordKind.DATA, kinds))


def resolve_blank_records(tables: Sequence[Table]) -> tuple[list[Table], list[str]]:
    """Decide once for several tables whether their blank records are observations or spacers.

    They are observations if they are frequent enough in any table to affect the result, or if a table has a row of
    missing values that is not ambiguous, as in Parquet.

    Args:
        tables: q and p, or the one table of `mi`.

    Returns:
        The tables, with a null row for each blank record that is an observation, and a warning for each table that
        has blank records.
    """
    blank_counts = [np.count_nonzero(table.get_record_kinds() == RecordKind.BLANK) for table in tables]
    if not any(blank_counts):
        return list(tables), []
    are_observations = any(
        count >= max(MIN_BLANK_COUNT, MIN_BLANK_FRACTION * len(table)) or _find_blank_rows(table).any()
        for count, table in zip(blank_counts, tables)
    )
    logger.info(
        "Treating %d blank records as %s.", sum(blank_counts), "observations" if are_observations else "spacers"
    )
    decision = (
        "count as rows with every value missing. Remove them if they are spacers"
        if are_observations
        else "are skipped as spacers. Each keeps its line in the per-row output"
    )
    warnings = [
        f"{table.source}: blank records ({count:,}) {decision}." for count, table in zip(blank_counts, tables) if count
    ]
    return [_restore_blank_records(table) if are_observations else table for table in tables], warnings
