"""The names of sources and the labels of categories, as the user wrote them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import NamedTuple

import polars as pl

from ddre_cli.preprocessing.feature_schema import Feature
from ddre_cli.storage import format_v1
from ddre_cli.tables.table import Table

EMPTY_LABEL = "(empty)"
POOLED_LABEL = "(others)"


class CategoryLabels(NamedTuple):
    """The labels of one feature. Both lists are empty unless it is categorical."""

    levels: list[str]  # one for each level, including the pooled one
    new_in_q: list[str]  # those that p lacks, most frequent first


def get_source_names(q: Table, p: Table) -> tuple[str, str]:
    """Return the shortest ends of the paths of `q` and `p` that differ, or "q" and "p" if none does."""
    q_parts, p_parts = (PurePath(table.source).parts for table in (q, p))
    if q_parts == p_parts or any(parts[:2] in (("/", "dev"), ("/", "proc")) for parts in (q_parts, p_parts)):
        return "q", "p"
    length = next(length for length in range(1, len(q_parts) + 2) if q_parts[-length:] != p_parts[-length:])
    return str(PurePath(*q_parts[-length:])), str(PurePath(*p_parts[-length:]))


def find_spellings(feature: Feature, table: Table) -> dict[str, str]:
    """Map each normalized label of `feature` in `table` to its most frequent spelling, most frequent first."""
    counts = (
        table.get_series(feature.name).alias("cell").value_counts().sort(["count", "cell"], descending=[True, False])
    )
    labels = feature.parse_labels(replace(table, frame=counts["cell"].alias(feature.name).to_frame()))
    normalized = feature.normalize_labels(labels)
    is_first = normalized.is_first_distinct()
    return dict(zip(normalized.filter(is_first), labels.filter(is_first).fill_null(pl.lit(EMPTY_LABEL))))


def describe_labels(feature: Feature, tables: Sequence[Table]) -> CategoryLabels:
    """Return the labels of `feature` as they are spelled in `tables`, which are q and p."""
    if feature.kind != "text":
        return CategoryLabels([], [])
    q_spellings, p_spellings = (find_spellings(feature, table) for table in tables)
    spellings = q_spellings | p_spellings
    return CategoryLabels(
        levels=[spellings.get(level, level) for level in feature.levels] + [POOLED_LABEL] * feature.has_pooled_level,
        new_in_q=[
            spelling
            for label, spelling in q_spellings.items()
            if label not in p_spellings and label != format_v1.MISSING_LEVEL
        ],
    )
