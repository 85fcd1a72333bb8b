"""The feature schema: which columns a model uses, how their cells are encoded as numbers, and its stored form."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl
lazy from jaxtyping import Float

from ddre_cli.errors import BadInput
from ddre_cli.preprocessing import thresholds
from ddre_cli.storage import format_v1
from ddre_cli.tables.table import MAX_EXCERPT_LENGTH, CellFormat, Column, ColumnKind, Table
from ddre_cli.tables.vectors import expand_required_vectors


class Feature(NamedTuple):
    """One column of the schema that q, p and `apply` have in common.

    A model that was saved without the last three fields gets their defaults, which leave its scores unchanged.

    Attributes:
        name: The column's name.
        kind: The column's type. A "text" feature is categorical.
        levels: The normalized labels of a categorical feature, sorted.
        is_case_sensitive: Whether labels that differ only in case are distinct.
        has_pooled_level: Whether one more level, after `levels`, stands for all other labels.
        cell_format: The notation of the training data, which resolves ambiguous cells.
        boolean_labels: The labels (false, true) to which every boolean spelling is translated.
        significant_digits: The digits to which numbers are rounded, so that ties match across storage types.
    """

    name: str
    kind: ColumnKind
    levels: Sequence[str] = ()
    is_case_sensitive: bool = False
    has_pooled_level: bool = False
    cell_format: CellFormat | None = None
    boolean_labels: Sequence[str] | None = None
    significant_digits: int | None = None

    @property
    def level_count(self) -> int:
        """The number of levels, including the pooled one. It is 0 unless the feature is categorical."""
        return len(self.levels) + self.has_pooled_level

    def normalize_labels(self, labels: pl.Series) -> pl.Series:
        """Return `labels` as they are spelled in `levels`. Null becomes the level of a missing value."""
        if not self.is_case_sensitive:
            labels = labels.str.to_lowercase()
        if self.boolean_labels:
            pairs = format_v1.BOOLEAN_SPELLINGS
            labels = labels.replace({old: new for pair in pairs for old, new in zip(pair, self.boolean_labels)})
        return labels.fill_null(format_v1.MISSING_LEVEL)

    def encode_column(self, table: Table) -> Float[np.ndarray, "rows"]:
        """Return this feature's values in `table`: numbers, seconds since 1970, or level indices.

        A missing number is NaN, and so is an unknown label unless there is a pooled level.

        Raises:
            BadInput: The column is missing or ambiguous, or has another type or unit than the feature.
        """
        if self.kind == "text":
            return self._encode_labels(table)
        cell_format = self.cell_format or CellFormat()
        column = table.parse_column(self.name, cell_format)
        if self.boolean_labels and column.kind == "text" and find_boolean_labels(table, self.name, column):
            return self.normalize_labels(table.parse_labels(self.name)).cast(pl.Float64, strict=False).to_numpy()
        if column.kind != self.kind and not column.is_empty:
            excerpt = table.parse_labels(self.name).drop_nulls()[0][:MAX_EXCERPT_LENGTH]
            raise BadInput(f"{table.source}: column '{self.name}' should hold {self.kind}s, but has '{excerpt}'.")
        if cell_format.unit and column.cell_format.unit not in (None, cell_format.unit):
            raise BadInput(
                f"{table.source}: column '{self.name}' has the unit {column.cell_format.unit}, "
                f"but the model was fitted to {cell_format.unit}. Convert it to {cell_format.unit}."
            )
        if self.cell_format is None and table.get_series(self.name).dtype == pl.Time:
            return column.to_numpy() * format_v1.UNFORMATTED_TIME_SCALE
        return round_values(column.require_valid().values, self.significant_digits).to_numpy()

    def parse_labels(self, table: Table) -> pl.Series:
        """Return the labels of this categorical feature in `table` as they are spelled there, with null if empty."""
        na_level = format_v1.NA_LEVEL if self.is_case_sensitive else format_v1.NA_LEVEL.lower()
        return table.parse_labels(self.name, has_na_code=self.cell_format is not None and na_level in self.levels)

    def _encode_labels(self, table: Table) -> Float[np.ndarray, "rows"]:
        labels = self.normalize_labels(self.parse_labels(table))
        pooled_index = len(self.levels) if self.has_pooled_level else None
        return labels.replace_strict(
            list(self.levels), list(range(len(self.levels))), default=pooled_index, return_dtype=pl.Float64
        ).to_numpy()


_STORED_KINDS = frozendict[ColumnKind, str](zip(("number", "date", "text"), format_v1.FEATURE_KINDS, strict=True))


def encode_feature(feature: Feature) -> dict[str, object]:
    """Return the entry of model.json that describes `feature`."""
    notation = feature.cell_format
    values = (
        feature.name,
        _STORED_KINDS[feature.kind],
        feature.levels,
        feature.is_case_sensitive,
        feature.has_pooled_level,
        notation and [notation.unit, notation.decimal_mark, notation.separator, notation.date_format],
        feature.boolean_labels,
        feature.significant_digits,
    )
    return dict(zip(format_v1.FEATURE_KEYS, values, strict=True))


def decode_feature(entry: Mapping[str, Any]) -> Feature:
    """Return the feature that an `entry` of model.json describes. This inverts `encode_feature`.

    Raises:
        KeyError: `entry` has an unknown key or kind, or no name.
    """
    if unknown_keys := entry.keys() - format_v1.FEATURE_KEYS:
        raise KeyError(min(unknown_keys))
    _, kind, levels, is_case_sensitive, has_pooled_level, notation, boolean_labels, significant_digits = map(
        entry.get, format_v1.FEATURE_KEYS
    )
    cell_format = None
    if notation is not None:
        unit, decimal_mark, separator, date_format = notation
        cell_format = CellFormat(unit=unit, decimal_mark=decimal_mark, separator=separator, date_format=date_format)
    return Feature(
        name=entry[format_v1.FEATURE_KEYS[0]],
        kind={stored: each for each, stored in _STORED_KINDS.items()}[str(kind)],
        levels=levels or (),
        is_case_sensitive=bool(is_case_sensitive),
        has_pooled_level=bool(has_pooled_level),
        cell_format=cell_format,
        boolean_labels=boolean_labels,
        significant_digits=significant_digits,
    )


def round_values(values: pl.Series, significant_digits: int | None) -> pl.Series:
    """Return Float64 `values` rounded to `significant_digits`, or unchanged if that is None.

    With `FLOAT32_DIGITS`, values that are equal as float32 give one result.
    """
    if significant_digits is None:
        return values
    stored = values.cast(pl.Float32).cast(pl.Float64) if significant_digits == format_v1.FLOAT32_DIGITS else values
    is_in_range = values.abs().is_between(*format_v1.ROUNDED_MAGNITUDE_RANGE).fill_null(False)
    return stored.round_sig_figs(significant_digits).zip_with(is_in_range, values)


def find_boolean_labels(table: Table, name: str, column: Column) -> tuple[str, str] | None:
    """Return the (false, true) spelling that covers every cell of a column, or None if it is not boolean.

    Args:
        table: The column's table.
        name: The column's name.
        column: The parsed column.
    """
    if column.kind == "number":
        return format_v1.BOOLEAN_SPELLINGS[0] if column.values.is_in([0.0, 1.0]).all() else None
    if column.kind != "text":
        return None
    if column.values.head(thresholds.ROW_PROBE_COUNT).n_unique() > thresholds.MAX_BOOLEAN_SPELLING_COUNT:
        return None
    labels = table.parse_labels(name).drop_nulls().unique()
    spellings = set(labels.str.to_lowercase())
    if len(labels) > len(spellings) and all(len(label) == 1 for label in spellings):
        return None  # single letters that differ in case are distinct labels
    return next((pair for pair in format_v1.BOOLEAN_SPELLINGS if spellings <= set(pair)), None)


def _has_case_variants(labels: pl.Series) -> bool:
    """Return whether two short `labels` differ only in case."""
    distinct = labels.unique()
    short_labels = distinct.filter(distinct.str.len_chars() <= thresholds.MAX_CASE_SENSITIVE_LENGTH)
    return short_labels.str.to_lowercase().n_unique() < len(short_labels)


def fit_text_feature(name: str, labels: Sequence[pl.Series], boolean_labels: Sequence[str] | None = None) -> Feature:
    """Return a categorical feature whose levels are the most frequent labels.

    Args:
        name: The column's name.
        labels: The column's labels in each table. Case matters only if one table has short labels that differ by it.
        boolean_labels: For a boolean column, its labels (false, true).
    """
    is_case_sensitive = not boolean_labels and any(map(_has_case_variants, labels))
    feature = Feature(name, "text", is_case_sensitive=is_case_sensitive, boolean_labels=boolean_labels)
    frequencies = (
        feature.normalize_labels(pl.concat(labels))
        .alias("label")
        .value_counts(name="row_count")
        .sort(["row_count", "label"], descending=[True, False])
    )
    return feature._replace(
        levels=sorted(frequencies["label"][: thresholds.MAX_LEVEL_COUNT]),
        has_pooled_level=len(frequencies) > thresholds.MAX_LEVEL_COUNT,
    )


def build_feature_matrix(features: Sequence[Feature], table: Table) -> Float[np.ndarray, "rows features"]:
    """Return the rows of `table`, encoded under the schema `features`.

    Raises:
        BadInput: A column is missing or ambiguous, or has another type or unit than its feature.
    """
    table = expand_required_vectors(table, [feature.name for feature in features])
    return np.column_stack([feature.encode_column(table) for feature in features])
