"""Evidence from the source tables about the order of their rows, for the test of serial dependence."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl
lazy from jaxtyping import Bool

from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.serial_dependence import RowOrder, group_serial_rows, is_sort_key
from ddre_cli.preprocessing.prepared_samples import PreparedSamples
from ddre_cli.preprocessing.thresholds import MAX_SORT_KEY_CANDIDATE_COUNT, SORT_KEY_SAMPLE_SIZE
from ddre_cli.tables.table import Table

logger = logging.getLogger(__name__)


def _has_unused_sort_key(table: Table, prepared: PreparedSamples, offset: int) -> bool:
    """Return whether `table`, whose rows start at the index `offset` of `prepared`, is sorted by a non-feature."""
    stride = len(table) // SORT_KEY_SAMPLE_SIZE + 1
    subsample = replace(table, frame=table.frame.gather_every(stride))
    sequence_keys = [key[offset : offset + len(table) : stride] for key in prepared.sequence_keys]
    feature_names = {table.find_name(feature.name) for feature in prepared.features}
    for name in [name for name in table.names if name not in feature_names][:MAX_SORT_KEY_CANDIDATE_COUNT]:
        column = subsample.parse_column(name)
        is_category = column.kind == "text"
        values = (column.values.rank("dense") if is_category else column.values).cast(pl.Float64).to_numpy()
        is_time = column.kind == "date" or any(np.array_equal(values, key, equal_nan=True) for key in sequence_keys)
        if not is_time and is_sort_key(values, is_category, np.ones(len(values) - 1, bool)):
            logger.info("%s is sorted by column %r, which is neither a feature nor a time.", table.source, name)
            return True
    return False


def group_time_series(
    tables: Sequence[Table], prepared: PreparedSamples, in_x: Bool[np.ndarray, "features"] | None = None
) -> Samples:
    """Return the prepared samples, with consecutive rows grouped where a table is a time series.

    Args:
        tables: The source tables, in the order of their rows in `prepared`.
        prepared: The samples. If they have a group column, it alone defines the dependence.
        in_x: For mutual information, whether each feature is in x.
    """
    if prepared.group is not None:
        return prepared.samples
    offsets = np.cumsum([0, *map(len, tables)])
    order = RowOrder(
        time_keys=prepared.sequence_keys,
        is_date=np.array([feature.kind == "date" for feature in prepared.features]),
        has_sort_key=any(_has_unused_sort_key(table, prepared, offset) for table, offset in zip(tables, offsets)),
    )
    return group_serial_rows(prepared.samples, order, in_x)
