"""Conversion of arrays, data frames and mappings of columns to tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl

from ddre_cli import limits
from ddre_cli.errors import BadInput
from ddre_cli.limits import enforce_limit
from ddre_cli.tables.column_names import assign_column_names
from ddre_cli.tables.table import Table

# Values of `numpy.dtype.kind`.
_NUMERIC_KINDS = "biuf"
_TEMPORAL_KINDS = "Mm"
_SUPPORTED_KINDS = _NUMERIC_KINDS + _TEMPORAL_KINDS + "OUT"


def _convert_to_series(values: Any) -> pl.Series:
    """Convert one column: a polars or pandas series, an array or a sequence. Arbitrary objects become text."""
    if isinstance(values, pl.Series):
        return values
    if np.ma.isMaskedArray(values):
        if values.dtype.kind in _NUMERIC_KINDS:
            return pl.Series(values.astype(float).filled(np.nan))
        return _convert_to_series(values.data).set(pl.Series(np.ma.getmaskarray(values)), None)
    array = np.asarray(values)
    if array.dtype.kind in _NUMERIC_KINDS:
        return pl.Series(array)
    if array.dtype.kind in _TEMPORAL_KINDS:
        return pl.Series(array.astype(f"{array.dtype.kind}8[us]"))
    missing_mask = values.isna().tolist() if hasattr(values, "isna") else [False] * len(array)
    # NumPy abbreviates and rounds an array's text, so a vector is converted through a list.
    cells = (cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in array.tolist())
    text = [None if is_missing or cell is None else str(cell) for cell, is_missing in zip(cells, missing_mask)]
    return pl.Series(text, dtype=pl.String)


def _convert_array(data: Any, source: object) -> Table:
    """Return the rows of a vector or matrix as a table with columns x[0], x[1], ... Masked elements are empty cells."""
    array = data if np.ma.isMaskedArray(data) else np.asarray(data)
    if array.dtype.names:
        return convert_to_table({name: array[name] for name in array.dtype.names}, source)
    if array.ndim not in (1, 2) or array.dtype.kind not in _SUPPORTED_KINDS or not array.size:
        raise BadInput(
            f"{source}: expected numbers or labels of shape (rows, columns), "
            f"but got {array.dtype} of shape {array.shape}."
        )
    matrix = array.reshape(len(array), -1)
    enforce_limit(matrix.shape[1], limits.MAX_COLUMNS, f"{source}: columns", "The first axis must index the rows.")
    columns = matrix.T.astype(float, order="C") if array.dtype.kind in _NUMERIC_KINDS else matrix.T
    frame = pl.DataFrame({f"x[{index}]": _convert_to_series(column) for index, column in enumerate(columns)})
    return Table(str(source), frame)


def convert_to_table(data: Any, source: object) -> Table:
    """Convert in-memory data to a table.

    Args:
        data: A polars or pandas frame or series, a polars LazyFrame, a mapping of names to columns, a structured
            array, or an array of shape [rows] or [rows, columns], whose columns are named x[0], x[1], ...
        source: The table's name in messages.

    Raises:
        BadInput: `data` has an unsupported shape or dtype, duplicate names, or too many columns.
    """
    if isinstance(data, pl.Series | pl.DataFrame | pl.LazyFrame):
        frame = data.collect() if isinstance(data, pl.LazyFrame) else pl.DataFrame(data)
        return Table(str(source), assign_column_names(frame, frame.columns, source))
    if not isinstance(data, Mapping) and not hasattr(data, "columns"):
        return _convert_array(data, source)
    named_columns = [(str(name), _convert_to_series(values)) for name, values in data.items()]
    if len({len(column) for _, column in named_columns}) != 1:
        raise BadInput(f"{source}: expected at least one column, and the same length for all columns.")
    frame = pl.DataFrame({str(index): column for index, (_, column) in enumerate(named_columns)})
    return Table(str(source), assign_column_names(frame, [name for name, _ in named_columns], source))
