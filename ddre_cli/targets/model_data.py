"""A model's data and conditioning values, from a table or from the config, as named arrays."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ddre_cli import limits
from ddre_cli.errors import BadInput, format_suggestion
from ddre_cli.limits import enforce_limit
from ddre_cli.preprocessing.feature_schema import fit_text_feature
from ddre_cli.string_utils import normalize_name
from ddre_cli.tables.readers import read_table
from ddre_cli.tables.table import Table

type DataSource = Path | Mapping[str, Any] | None  # a table's path, or nested lists by name


class DataArray(NamedTuple):
    """One named array of a model's data, as numbers and as text of the same shape."""

    numbers: np.ndarray | None  # None for text without levels; NaN for an empty cell
    labels: np.ndarray  # "" for an empty cell

    def select_rows(self, is_selected: np.ndarray) -> DataArray:
        """Return the rows that the boolean vector `is_selected` marks."""
        return DataArray(None if self.numbers is None else self.numbers[is_selected], self.labels[is_selected])


def _convert_to_strings(series: pl.Series) -> np.ndarray:
    return series.fill_null("").to_numpy().astype(str)


def _read_column(table: Table, name: str) -> DataArray:
    column = table.parse_column(name).require_valid()
    labels = table.parse_labels(name)
    if column.kind == "text":  # equivalent labels take the first one's spelling
        keys = fit_text_feature(name, [labels]).normalize_labels(labels)
        labels = pl.DataFrame({"label": labels, "key": keys}).select(pl.col("label").first().over("key")).to_series()
    return DataArray(column.to_numpy() if column.kind == "number" else None, _convert_to_strings(labels))


def _build_inline_table(name: str, values: object) -> tuple[Table, tuple[int, ...]]:
    """Flatten a config's `values` into a table with the one column `name`, and return it with their shape."""
    cells = np.array(values, dtype=object)
    if any(isinstance(cell, list) for cell in cells.flat):
        raise BadInput(f"'{name}': its lists differ in length. Make the array rectangular.")
    is_text = any(isinstance(cell, str) for cell in cells.flat)
    series = pl.Series(
        [None if cell is None else str(cell) if is_text else float(cell) for cell in cells.flat],
        dtype=pl.String if is_text else pl.Float64,
    )
    return Table("data", series.to_frame(name)), cells.shape


def _normalize_level(label: str) -> str:
    """Return the key by which `label` matches a level. Booleans match 0 and 1, as they do in a numeric column."""
    key = normalize_name(label).casefold()
    return {"false": "0", "true": "1"}.get(key, key)


def _encode_levels(table: Table, name: str, levels: Sequence[str]) -> DataArray:
    """Encode the column `name` by each cell's index in `levels`. A level such as "-" is not a missing value."""
    level_codes = {_normalize_level(level): float(code) for code, level in enumerate(levels)}
    if len(level_codes) < len(levels):
        raise BadInput(f"target.levels.{name}: a level is listed twice.")
    labels = _convert_to_strings(table.parse_labels(name))
    if (is_missing := labels == "").any():
        cells = _convert_to_strings(table.frame[name].cast(pl.String))
        declared_cells = [cell for cell in np.unique(cells[is_missing]) if _normalize_level(cell) in level_codes]
        labels = np.where(np.isin(cells, declared_cells), np.strings.strip(cells), labels)
    unique_labels, label_indices = np.unique(labels, return_inverse=True)
    if unknown_labels := [label for label in unique_labels if label and _normalize_level(label) not in level_codes]:
        raise BadInput(f"target.levels.{name}: the column also has '{unknown_labels[0]}'. Add it to the list.")
    codes = np.array([level_codes.get(_normalize_level(label), np.nan) for label in unique_labels])[label_indices]
    _, first_rows, code_indices = np.unique(codes, return_index=True, return_inverse=True)
    return DataArray(codes, labels[first_rows][code_indices])  # each level takes its first spelling


class ModelData:
    """The arrays of a target's `data` key, each parsed on first use.

    Args:
        source: The `data` key.
        levels: The ordered labels of each text column that is encoded as integers.
        drop_missing: The columns in which an empty cell drops the row.

    Raises:
        BadInput: If the table cannot be read, or `levels` or `drop_missing` does not match it.
    """

    def __init__(
        self, source: DataSource, levels: Mapping[str, Sequence[str]] = frozendict(), drop_missing: Sequence[str] = ()
    ) -> None:
        self._table = read_table(source) if isinstance(source, Path) else None
        self._inline_values = {} if source is None or isinstance(source, Path) else source
        self._levels = {self._resolve_name(name, "levels"): list(labels) for name, labels in levels.items()}
        self._is_complete_row = self._find_complete_rows(drop_missing) if drop_missing else None
        self._cache: dict[str, DataArray] = {}

    @property
    def names(self) -> list[str]:
        """The name of each array."""
        return self._table.names if self._table else list(self._inline_values)

    def find_name(self, name: str) -> str | None:
        """Return the data's spelling of `name`, or None if it has no such array. A table matches in any letter case."""
        if self._table:
            return self._table.find_name(name)
        return name if name in self._inline_values else None

    def _resolve_name(self, name: str, config_key: str) -> str:
        if (resolved_name := self.find_name(name)) is None:
            raise BadInput(f"target.{config_key}: the data has no '{name}'. {format_suggestion(name, self.names)}")
        return resolved_name

    def _find_complete_rows(self, names: Sequence[str]) -> np.ndarray:
        masks = [self._read_array(self._resolve_name(name, "drop_missing")).labels != "" for name in names]
        if len({mask.shape for mask in masks}) > 1 or masks[0].ndim != 1 or not np.all(masks, axis=0).any():
            raise BadInput("target.drop_missing: name columns of one length, with at least one complete row.")
        return np.all(masks, axis=0)

    def _read_array(self, name: str) -> DataArray:
        table, shape = (self._table, (-1,)) if self._table else _build_inline_table(name, self._inline_values[name])
        numbers, labels = (
            _encode_levels(table, name, self._levels[name]) if name in self._levels else _read_column(table, name)
        )
        if numbers is not None and np.isinf(numbers).any():
            raise BadInput(f"target.data: '{name}' has an infinite value. Empty that cell, or drop its row.")
        return DataArray(None if numbers is None else numbers.reshape(shape), labels.reshape(shape))

    def get_array(self, name: str, config_key: str) -> DataArray:
        """Return the array `name`, which may have empty cells.

        Raises:
            BadInput: If it is absent or invalid. The message names `config_key`, the key that refers to it.
        """
        name = self._resolve_name(name, config_key)
        if name not in self._cache:
            array = self._read_array(name)
            if self._is_complete_row is not None and array.labels.shape[:1] == self._is_complete_row.shape:
                array = array.select_rows(self._is_complete_row)
            self._cache[name] = array
        return self._cache[name]

    def get_complete_array(self, name: str, config_key: str = "data") -> DataArray:
        """Return `get_array(name, config_key)`, and raise `BadInput` if it has an empty cell."""
        array = self.get_array(name, config_key)
        if (is_empty := array.labels == "").any():
            raise BadInput(
                f"'{name}' has an empty cell in data row {is_empty.argmax() + 1}. Fill it, "
                f"or add drop_missing: [{name}] to drop such rows."
            )
        return array


class ConditioningValues(NamedTuple):
    """The rows of the `given` key. A vector `y` takes the columns y[0], y[1], ..."""

    columns: list[str]
    rows: np.ndarray  # [row count, column count]; one empty row for an unconditional target

    def get_column_indices(self) -> dict[str, int | list[int]]:
        """Return the column index of each scalar and the column indices of each vector, by name."""
        indices: dict[str, Any] = {}
        for index, column in enumerate(self.columns):
            if element := re.fullmatch(r"(.+)\[\d+\]", column):
                indices.setdefault(element[1], []).append(index)
            else:
                indices[column] = index
        return indices


def read_conditioning_values(source: DataSource) -> ConditioningValues:
    """Return the rows of `source`, the `given` key.

    Raises:
        BadInput: If a value is not a number, the lists differ in length, or there are too many rows.
    """
    if source is None:
        return ConditioningValues([], np.zeros((1, 0)))
    data = ModelData(source)
    columns: dict[str, np.ndarray] = {}
    for name in data.names:
        values = data.get_array(name, "given").numbers
        if values is None or values.ndim > 2 or not values.size or np.isnan(values).any():
            raise BadInput(f"given: '{name}' must be a list of numbers, with no empty cell.")
        if values.ndim < 2:
            columns[name] = np.atleast_1d(values)
        else:
            columns |= {f"{name}[{index}]": column for index, column in enumerate(values.T)}
    if len({len(values) for values in columns.values()}) != 1:
        raise BadInput("given: the lists are zipped into rows, so they must have the same length.")
    rows = np.column_stack(list(columns.values()))
    enforce_limit(
        len(rows),
        limits.MAX_GIVEN_ROWS,
        "given: rows",
        "Fit on fewer that span the range, and use `ddre apply` for the rest.",
    )
    return ConditioningValues(list(columns), rows)
