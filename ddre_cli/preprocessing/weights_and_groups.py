"""Each row's weight and group, and the check that a sample has enough independent rows."""

from collections.abc import Sequence

import numpy as np
import polars as pl
lazy from jaxtyping import Float, Int

from ddre_cli.errors import BadInput
from ddre_cli.numerics.statistics import compute_effective_size
from ddre_cli.preprocessing.thresholds import MIN_INDEPENDENT_ROW_COUNT, MIN_NET_WEIGHT_FRACTION
from ddre_cli.tables.table import Table


def parse_weights(table: Table, name: str | None) -> Float[np.ndarray, "rows"]:
    """Return the weights in the column `name` of `table`, or ones if `name` is None.

    Raises:
        BadInput: A weight is not a finite number, their sum is not positive, or the effective size is too small.
    """
    if name is None:
        return np.ones(len(table))
    subject = f"{table.source}: the weight column '{name}'"
    column = table.parse_column(name)
    if column.kind != "number" or not np.isfinite(weights := column.to_numpy()).all():
        raise BadInput(f"{subject} must have a finite number in every row.")
    if weights.sum() <= MIN_NET_WEIGHT_FRACTION * np.abs(weights).sum():
        raise BadInput(f"{subject} sums to zero or less, so it defines no distribution.")
    effective_size = compute_effective_size(weights)
    if effective_size < MIN_INDEPENDENT_ROW_COUNT <= len(weights):
        raise BadInput(
            f"{subject} leaves only {effective_size:.1f} effective rows, and at least {MIN_INDEPENDENT_ROW_COUNT} are "
            "required. Check its largest and its negative values."
        )
    return weights


def parse_groups(tables: Sequence[Table], name: str) -> Int[np.ndarray, "rows"]:
    """Return the group indices, from 0, that the column `name` gives the rows of the concatenated `tables`.

    A row with an empty label is a group of its own.
    """
    labels = pl.concat([table.parse_labels(name) for table in tables])
    ranks = labels.rank("dense").cast(pl.Int64).fill_null(0).to_numpy()
    return np.unique(np.where(ranks > 0, ranks, -1 - np.arange(len(ranks))), return_inverse=True)[1]


def require_independent_rows(table: Table, groups: Int[np.ndarray, "rows"], group_name: str | None) -> None:
    """Refuse a sample that has too few groups for cross-validation.

    Args:
        table: The sample's table.
        groups: The group index of each row that has a nonzero weight.
        group_name: The group column, or None if the groups are sets of duplicate rows.

    Raises:
        BadInput: There are fewer than `MIN_INDEPENDENT_ROW_COUNT` groups.
    """
    group_count = np.count_nonzero(np.bincount(groups))
    if group_count < MIN_INDEPENDENT_ROW_COUNT:
        noun = f"groups in '{group_name}'" if group_name else "distinct rows" if group_count < len(table) else "rows"
        raise BadInput(
            f"{table.source}: there are {group_count} {noun}, and at least {MIN_INDEPENDENT_ROW_COUNT} are required."
        )
