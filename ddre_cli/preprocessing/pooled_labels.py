"""Tests of whether pooling a feature's rare labels loses information, so that only a lower bound holds."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from ddre_cli.preprocessing.feature_schema import Feature
from ddre_cli.preprocessing.schema_inference import EncodedFeature
from ddre_cli.preprocessing.thresholds import MAX_POOLED_ROW_FRACTION, POOLED_LABEL_Z_THRESHOLD
from ddre_cli.tables.table import Table


def has_pooled_label_shift(feature: Feature, tables: Sequence[Table]) -> bool:
    """Return whether the labels that `feature` pools have different distributions in `tables`, which are q and p.

    The statistic is a χ² sum over the labels, centered so that a label that occurs once contributes nothing.
    """
    if not feature.has_pooled_level:
        return False
    all_labels = (feature.normalize_labels(table.parse_labels(feature.name)) for table in tables)
    q_labels, p_labels = (labels.filter(~labels.is_in(feature.levels)) for labels in all_labels)
    label_indices = pl.concat([q_labels, p_labels]).rank("dense").to_numpy() - 1
    counts = np.bincount(label_indices)
    q_counts = np.bincount(label_indices[: len(q_labels)], minlength=len(counts))
    q_fraction = len(q_labels) / len(label_indices)
    row_variance = q_fraction * (1 - q_fraction)
    residuals = q_counts - q_fraction * counts
    statistic = np.sum(residuals**2 - (1 - 2 * q_fraction) * residuals - row_variance * counts)
    null_standard_deviation = row_variance * np.sqrt(2 * counts @ (counts - 1.0))
    return bool(statistic > POOLED_LABEL_Z_THRESHOLD * null_standard_deviation > 0)


def has_large_pooled_level(encoded: EncodedFeature) -> bool:
    """Return whether more than `MAX_POOLED_ROW_FRACTION` of the values of `encoded` are in its pooled level."""
    feature, values = encoded
    return feature.has_pooled_level and bool(np.mean(values == len(feature.levels)) > MAX_POOLED_ROW_FRACTION)
