"""Columns whose cells are numeric vectors of one length, such as embeddings."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from ddre_cli import limits
from ddre_cli.errors import BadInput
from ddre_cli.limits import enforce_limit
from ddre_cli.tables.table import Table
from ddre_cli.tables.thresholds import VECTOR_PROBE_COUNT
from ddre_cli.tables.value_parsing import normalize_cells

logger = logging.getLogger(__name__)

_VECTOR_PATTERN = r"(?i)^\s*\[([-+\d.e,\s]|nan|null)+\]\s*$"


def _parse_vectors(series: pl.Series) -> pl.Series | None:
    """Return `series` as lists of Float64, or None unless its cells are numeric vectors of one length."""
    if series.dtype == pl.String:
        if not series.drop_nulls().head(VECTOR_PROBE_COUNT).str.contains(_VECTOR_PATTERN).any():
            return None
        text = normalize_cells(series)
        if not text.str.contains(_VECTOR_PATTERN).all():
            return None
        series = text.str.replace_all("null", "nan").str.extract_all(r"[^\s,\[\]]+")
    elif not isinstance(series.dtype, pl.List | pl.Array) or not series.dtype.inner.is_numeric():
        return None
    try:
        vectors = series.cast(pl.List(pl.Float64))
    except pl.exceptions.InvalidOperationError:
        return None
    lengths = vectors.list.len().drop_nulls().unique()
    return vectors if len(lengths) == 1 and lengths[0] else None


def _append_elements(table: Table, name: str, vectors: pl.Series | None, element_names: Sequence[str]) -> Table:
    """Return `table` with a column per element of `vectors`, which is its column `name`, or None if that is empty."""
    if conflicts := set(element_names) & set(table.names):
        raise BadInput(f"{table.source}: '{min(conflicts)}' is both a column and an element of '{name}'. Rename one.")
    if vectors is None:
        vectors = pl.repeat(None, len(table), dtype=pl.List(pl.Float64), eager=True)
    elements = [vectors.list.get(index).alias(element_name) for index, element_name in enumerate(element_names)]
    return replace(table, frame=table.frame.hstack(elements))


def expand_vectors(tables: Sequence[Table], names: Sequence[str]) -> tuple[list[Table], list[str]]:
    """Add a numeric column `name[index]` for each element of the vector columns among `names`.

    Args:
        tables: Tables that all have the columns `names`.
        names: The columns to consider.

    Returns:
        The tables with the added columns, and `names` with each vector column replaced by its elements.

    Raises:
        BadInput: A column's vector length differs between the tables, or there are too many elements.
    """
    expanded_names: list[str] = []
    for name in names:
        columns = [_parse_vectors(table.get_series(name)) for table in tables]
        lengths = [vectors.list.len().drop_nulls()[0] for vectors in columns if vectors is not None]
        is_vector_column = bool(lengths) and all(
            vectors is not None or table.parse_column(name).require_valid().is_empty
            for table, vectors in zip(tables, columns)
        )
        if not is_vector_column:
            expanded_names.append(name)
            continue
        if len(set(lengths)) > 1:
            raise BadInput(f"Column '{name}' holds vectors of length {lengths[0]} in q but {lengths[1]} in p.")
        enforce_limit(
            len(expanded_names) + lengths[0],
            limits.MAX_COLUMNS,
            f"columns, with the elements of '{name}'",
            "Use fewer columns or shorter vectors.",
        )
        logger.info("Column %r holds vectors, and is expanded to %d columns.", name, lengths[0])
        element_names = [f"{name}[{index}]" for index in range(lengths[0])]
        tables = [_append_elements(table, name, vectors, element_names) for table, vectors in zip(tables, columns)]
        expanded_names += element_names
    return list(tables), expanded_names


def expand_required_vectors(table: Table, feature_names: Sequence[str]) -> Table:
    """Return `table` with the element columns that `feature_names` refer to and that it holds as vectors."""
    elements_by_column: dict[str, list[str]] = {}
    for name in feature_names:
        if (match := re.fullmatch(r"(.+)\[\d+\]", name)) and name not in table.frame and table.find_name(match[1]):
            elements_by_column.setdefault(match[1], []).append(name)
    for name, element_names in elements_by_column.items():
        if table.get_series(name).count():
            (table,), _ = expand_vectors([table], [name])
        else:
            table = _append_elements(table, name, None, element_names)
    return table
