"""The samples that `ratio` and `mi` build from their encoded columns."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl
from jaxtyping import Float, Int

from ddre_cli.config.commands import DiscriminatorOptions
from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.folds import group_duplicate_rows
from ddre_cli.preprocessing.feature_schema import Feature
from ddre_cli.preprocessing.schema_inference import (
    EncodedFeature,
)
from ddre_cli.preprocessing.weights_and_groups import parse_groups, require_independent_rows
from ddre_cli.tables.table import RecordKind, Table, insert_null_rows

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class PreparedSamples:
    """The input of the estimator, with the decisions that produced it.

    Attributes:
        samples: The encoded rows, in file order.
        features: The schema, with one feature per column of `samples.table`.
        constant_columns: The columns that are not features because they have one value throughout.
        excluded_columns: The columns that are not features because they identify rows.
        group: The group column, if there is one.
        warnings: The messages for the user about these decisions.
        is_lower_bound_only: Whether pooling rare labels lost information, so that only a lower bound holds.
        sequence_keys: One array per date column or running counter, feature or not, with NaN for an empty cell.
        record_kinds: `Table.record_kinds` of p, or of the one table of `mi`.
    """

    samples: Samples
    features: list[Feature]
    constant_columns: list[str]
    excluded_columns: list[str]
    group: str | None
    warnings: list[str]
    is_lower_bound_only: bool
    sequence_keys: list[Float[np.ndarray, "rows"]]
    record_kinds: Int[np.ndarray, "records"] | None

    def align_output(self, frame: pl.DataFrame) -> pl.DataFrame:
        """Return `frame`, which has a row per used row of p (or of `mi`'s table), with a row per input record.

        A record that was not used, such as a spacer, gets a null row, so the result joins to the input by position.
        """
        return frame if self.record_kinds is None else insert_null_rows(frame, self.record_kinds == RecordKind.DATA)


def build_samples(
    encoded_features: Sequence[EncodedFeature],
    tables: Sequence[Table],
    weights: Float[np.ndarray, "rows"],
    group: str | None,
) -> Samples:
    """Return the samples of `tables`, of which the first is q. Without a `group`, duplicate rows are grouped."""
    matrix = np.column_stack([encoded.values for encoded in encoded_features])
    level_counts = np.array([encoded.feature.level_count for encoded in encoded_features])
    is_q = np.arange(len(matrix)) < len(tables[0])
    groups = group_duplicate_rows(matrix, level_counts) if group is None else parse_groups(tables, group)
    for table, in_table in zip(tables, (is_q, ~is_q)):
        require_independent_rows(table, groups[in_table & (weights != 0)], group)
    logger.info(
        "Prepared %d rows of %d features, in %d groups of %s.",
        *matrix.shape,
        groups.max() + 1,
        "identical rows" if group is None else f"column {group!r}",
    )
    return Samples(matrix, level_counts, is_q, weights, groups)


def get_categorical_names(table: Table, options: DiscriminatorOptions) -> set[str]:
    """Return the columns that `options.categorical` names, as `table` spells them."""
    return {table.require_name(name) for name in options.categorical or ()}


def format_group_warning(name: str) -> str:
    return (
        f"Column '{name}' is used as the group: it is named as an identifier and its values repeat. "
        "Set group: none to treat the rows as independent."
    )
