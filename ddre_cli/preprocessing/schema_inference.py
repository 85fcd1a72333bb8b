"""Inference of one feature from a column of several tables, so that equal values are encoded equally in all."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Float

from ddre_cli.errors import BadInput
from ddre_cli.preprocessing import thresholds
from ddre_cli.preprocessing.column_detection import is_integer_valued
from ddre_cli.preprocessing.feature_schema import Feature, find_boolean_labels, fit_text_feature, round_values
from ddre_cli.preprocessing.thresholds import FLOAT64_DIGITS
from ddre_cli.storage.format_v1 import FLOAT32_DIGITS, NA_LEVEL
from ddre_cli.tables.table import CellFormat, Column, Table
from ddre_cli.tables.thresholds import MAX_FINITE_MAGNITUDE

logger = logging.getLogger(__name__)


class EncodedFeature(NamedTuple):
    """A feature, and its values over the concatenated tables."""

    feature: Feature
    values: Float[np.ndarray, "rows"]

    @property
    def is_constant(self) -> bool:
        """Whether all rows have the same value, or all have none."""
        return bool(np.isnan(self.values).all() or (self.values == self.values[0]).all())


def _merge_cell_formats(columns: Sequence[Column]) -> CellFormat:
    """Return the notation that `columns` prove, preferring the last, which is p's."""
    formats = [column.cell_format for column in reversed(columns)]
    number_format = next((each for each in formats if each.decimal_mark), CellFormat())
    return number_format._replace(
        unit=next((each.unit for each in formats if each.unit), None),
        date_format=next((each.date_format for each in formats if each.date_format), None),
    )


def parse_columns(name: str, tables: Sequence[Table]) -> list[Column]:
    """Parse the column `name` in each of `tables`. A notation that one table proves resolves an ambiguous other."""
    columns = [table.parse_column(name) for table in tables]
    known_format = _merge_cell_formats(columns)
    return [
        table.parse_column(name, known_format) if column.error_message else column
        for table, column in zip(tables, columns)
    ]


def _has_ties(values: pl.Series) -> bool:
    """Return whether `values` repeat more often than rounding alone explains."""
    if values.is_empty():
        return False
    frequencies = values.unique_counts()
    is_mostly_distinct = len(frequencies) > thresholds.MIN_UNTIED_FRACTION * len(values)
    return not is_mostly_distinct or (frequencies > thresholds.MAX_COINCIDENTAL_TIE_SIZE).any()


def _select_significant_digits(columns: Sequence[Column]) -> int | None:
    """Return the precision at which ties match between tables, or None if there are no ties to match.

    That is float32's, unless it would merge values that one table distinguishes, as under a large offset.
    """
    samples = [
        column.values.gather_every(len(column.values) // thresholds.PRECISION_SAMPLE_SIZE + 1).drop_nulls()
        for column in columns
    ]
    rounded_samples = [round_values(sample, FLOAT32_DIGITS) for sample in samples]
    if not _has_ties(pl.concat(rounded_samples)):
        return None
    distinct_counts = [round_values(sample, FLOAT64_DIGITS).n_unique() for sample in samples]
    is_float32 = [(sample.cast(pl.Float32).cast(pl.Float64) == sample).all() for sample in samples]
    is_integer = all(map(is_integer_valued, samples))
    if is_integer and all(is_float32):
        return FLOAT64_DIGITS
    if any(
        is_exact and count > thresholds.MAX_DISCRETE_VALUE_COUNT for is_exact, count in zip(is_float32, distinct_counts)
    ):
        return FLOAT32_DIGITS  # one table was stored as float32, so further digits can't be compared
    is_lossless = all(
        rounded.n_unique() >= thresholds.MIN_PRESERVED_FRACTION * count
        for rounded, count in zip(rounded_samples, distinct_counts)
    )
    return FLOAT32_DIGITS if is_lossless and not is_integer else FLOAT64_DIGITS


def infer_categorical_feature(
    name: str, tables: Sequence[Table], boolean_labels: Sequence[str] | None = None
) -> EncodedFeature:
    """Encode a column as a categorical feature, whatever its cells hold.

    Args:
        name: The column's name.
        tables: q and p, or the one table of `mi`.
        boolean_labels: For a boolean column, its labels (false, true).

    Returns:
        The feature, with its level indices over the concatenated tables.
    """
    labels = [table.parse_labels(name) for table in tables]
    if any((table_labels == NA_LEVEL).any() for table_labels in labels):
        labels = [table.parse_labels(name, has_na_code=True) for table in tables]
    feature = fit_text_feature(name, labels, boolean_labels)._replace(cell_format=CellFormat())
    if feature.has_pooled_level:
        logger.info("Column %r: all but the %d most frequent labels are pooled.", name, len(feature.levels))
    return EncodedFeature(feature, np.concatenate([feature.encode_column(table) for table in tables]))


def _is_numeric_code(column: Column) -> bool:
    """Return whether `column` holds integers or, if it is text, mostly integers, as among codes such as 85123A."""
    if column.kind == "text":
        return 2 * column.values.str.contains(r"^\d+$").sum() > column.values.count()
    return column.kind == "number" and is_integer_valued(column.values)


def _are_comparable_as_labels(columns: Sequence[Column]) -> bool:
    """Return whether `columns`, which differ in type, are all discrete or all codes."""
    return all(
        column.kind == "text" or column.values.n_unique() <= thresholds.MAX_DISCRETE_VALUE_COUNT for column in columns
    ) or all(map(_is_numeric_code, columns))


def _require_finite(name: str, table: Table, column: Column) -> None:
    if (is_infinite := column.values.abs() > MAX_FINITE_MAGNITUDE).any():
        raise BadInput(
            f"{table.source}: column '{name}' has an infinite value in data row {is_infinite.arg_true()[0] + 1}. "
            "Empty that cell, or drop the row."
        )


def find_common_boolean_labels(name: str, tables: Sequence[Table], columns: Sequence[Column]) -> tuple[str, str] | None:
    """Return the last table's (false, true) labels if the parsed `columns` of `name` are boolean in all `tables`."""
    spellings = [
        find_boolean_labels(table, name, column) for table, column in zip(tables, columns) if not column.is_empty
    ]
    return spellings[-1] if spellings and all(spellings) else None


def infer_feature(name: str, tables: Sequence[Table], columns: Sequence[Column]) -> EncodedFeature:
    """Infer a column's type and notation, and encode it.

    Args:
        name: The column's name.
        tables: q and p, or the one table of `mi`.
        columns: The result of `parse_columns`.

    Returns:
        The feature, with its values over the concatenated tables.

    Raises:
        BadInput: The column is ambiguous or infinite, or its type or unit differs between the tables.
    """
    advice = f" If it holds codes, pass --categorical '{name}'."
    for column in columns:
        if column.error_message:
            raise BadInput(column.error_message + ("" if column.kind == "date" or column.is_empty else advice))
    non_empty = [(table, column) for table, column in zip(tables, columns) if not column.is_empty]
    kinds = {column.kind for _, column in non_empty} or {"number"}
    boolean_labels = find_common_boolean_labels(name, tables, columns)
    if boolean_labels and "text" in kinds:
        return infer_categorical_feature(name, tables, boolean_labels)
    if len(kinds) > 1 and not _are_comparable_as_labels(columns):
        types = " but ".join(
            f"{'text' if column.kind == 'text' else f'{column.kind}s'} in {table.source}" for table, column in non_empty
        )
        message = f"Column '{name}' holds {types}. Convert both to one type, or pass it to --ignore."
        raise BadInput(message if "date" in kinds else message + advice)
    if len(kinds) > 1 or kinds == {"text"}:
        return infer_categorical_feature(name, tables)

    if len({column.cell_format.unit for column in columns} - {None}) > 1:
        units = " but ".join(f"{column.cell_format.unit} in {table.source}" for table, column in non_empty)
        raise BadInput(f"Column '{name}' has the unit {units}. Convert both to one unit.{advice}")
    for table, column in non_empty:
        _require_finite(name, table, column)
    (kind,) = kinds
    feature = Feature(
        name,
        kind,
        cell_format=_merge_cell_formats(columns),
        boolean_labels=boolean_labels,
        significant_digits=_select_significant_digits(columns) if kind == "number" else None,
    )
    values = [round_values(column.values, feature.significant_digits).to_numpy() for column in columns]
    return EncodedFeature(feature, np.concatenate(values))
