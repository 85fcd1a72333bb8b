"""Division of q into segments, by the value of a column or by calendar period."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Int

from ddre_cli.errors import BadInput
from ddre_cli.limits import enforce_limit
from ddre_cli.preprocessing.column_detection import has_disjoint_dates
from ddre_cli.preprocessing.display_names import find_spellings
from ddre_cli.preprocessing.pooled_labels import has_pooled_label_shift
from ddre_cli.preprocessing.prepared_samples import PreparedSamples
from ddre_cli.preprocessing.row_order import group_time_series
from ddre_cli.preprocessing.schema_inference import (
    EncodedFeature,
    find_common_boolean_labels,
    infer_categorical_feature,
    parse_columns,
)
from ddre_cli.preprocessing.sources import SampleSource
from ddre_cli.preprocessing.thresholds import MAX_SEGMENT_COUNT
from ddre_cli.preprocessing.weights_and_groups import parse_weights, require_independent_rows
from ddre_cli.tables.table import MAX_EXCERPT_LENGTH, Column, Table

# Each label sorts in calendar order. Weeks are those of ISO 8601.
_PERIOD_FORMATS = frozendict(day="%Y-%m-%d", week="%G-W%V", month="%Y-%m", quarter="%Y-Q%q", year="%Y")


class Segment(NamedTuple):
    """The rows of one comparison, as indices in the tables of q and of p."""

    label: str
    q_rows: Int[np.ndarray, "q_rows"]
    p_rows: Int[np.ndarray, "p_rows"]

    def get_pooled_rows(self, q_row_count: int) -> Int[np.ndarray, "rows"]:
        """Return the indices in the concatenation of q, which has `q_row_count` rows, and p."""
        return np.concatenate([self.q_rows, q_row_count + self.p_rows])


def _index_rows(labels: pl.Series) -> dict[str, np.ndarray]:
    """Return the row indices of each non-null label."""
    groups = labels.alias("label").to_frame().with_row_index().drop_nulls().group_by("label").agg("index")
    return {label: rows.to_numpy().astype(int) for label, rows in zip(groups["label"], groups["index"])}


def _parse_dates(name: str, q: Table, p: Table) -> pl.Series:
    column = parse_columns(name, [q, p] if p.find_name(name) else [q])[0].require_valid()
    if column.kind == "date":
        return (column.values * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us"))
    labels = q.parse_labels(name)
    for pattern, date_format in ((r"^\d{8}$", "%Y%m%d"), (r"^\d{4}-\d\d$", "%Y-%m")):
        if labels.count() and labels.str.contains(pattern).all():
            dates = labels.str.to_date(date_format, strict=False)
            if dates.count() == labels.count():
                return dates
    content = f"has '{labels.drop_nulls()[0][:MAX_EXCERPT_LENGTH]}'" if labels.count() else "is empty"
    raise BadInput(f"{q.source}: 'period' requires dates such as 2026-03-01, but column '{name}' {content}.")


def _split_by_period(name: str, period: str, q: Table, p: Table) -> tuple[list[Segment], list[str]]:
    labels = _parse_dates(name, q, p).dt.strftime(_PERIOD_FORMATS[period])
    enforce_limit(
        labels.drop_nulls().n_unique(), MAX_SEGMENT_COUNT, f"by: {period}s in '{name}'", "Use a longer period."
    )
    p_rows = np.arange(len(p))
    segments = [Segment(label, rows, p_rows) for label, rows in sorted(_index_rows(labels).items())]
    undated_count = labels.null_count()
    warning = f"Rows without a date in '{name}' ({undated_count:,}) count in the overall comparison only."
    return segments, [warning] if undated_count else []


def _split_by_value(name: str, q: Table, p: Table) -> list[Segment]:
    tables = [q, p]
    columns = parse_columns(name, tables)
    feature, _ = infer_categorical_feature(name, tables, find_common_boolean_labels(name, tables, columns))
    advice = "For windows of time, pass --period." if columns[0].kind == "date" else "Choose a column of categories."
    q_labels, p_labels = (feature.normalize_labels(feature.parse_labels(table)) for table in tables)
    enforce_limit(q_labels.n_unique(), MAX_SEGMENT_COUNT, f"by: distinct values in '{name}'", advice)
    q_rows = _index_rows(q_labels)
    p_rows = _index_rows(p_labels)
    if not q_rows.keys() & p_rows.keys():
        raise BadInput(f"by: no value of '{name}' in {q.source} occurs in {p.source}. {advice}")
    spellings = find_spellings(feature, q)
    labels = pl.DataFrame({"label": list(q_rows)}).sort(
        pl.col("label").cast(float, strict=False), "label", nulls_last=True
    )
    return [Segment(spellings[label], q_rows[label], p_rows.get(label, np.empty(0, int))) for label in labels["label"]]


def split_into_segments(name: str, period: str | None, q: Table, p: Table) -> tuple[list[Segment], list[str]]:
    """Divide q into segments.

    Args:
        name: The column that defines them.
        period: If set, each calendar period of `name` is compared with all of p. Otherwise each value is compared
            with the rows of p that have that value.
        q: The numerator's table.
        p: The denominator's table.

    Returns:
        The segments in sorted order, and warnings.

    Raises:
        BadInput: The column is missing or unsuitable, or defines more than `MAX_SEGMENT_COUNT` segments.
    """
    q.require_name(name)
    if period:
        return _split_by_period(name, period, q, p)
    if not p.find_name(name):
        raise BadInput(
            f"{p.source}: there is no column '{name}'. Without --period, each segment is compared with the rows here "
            "that have the same value."
        )
    return _split_by_value(name, q, p), []


def _renumber_groups(groups: Int[np.ndarray, "rows"]) -> Int[np.ndarray, "rows"]:
    return np.unique(groups, return_inverse=True)[1]


def prepare_segment(
    segment: Segment, sources: Sequence[SampleSource], prepared: PreparedSamples, names: Sequence[str]
) -> tuple[PreparedSamples, list[Table]]:
    """Select the rows of one segment, under the schema of the whole tables.

    Args:
        segment: The rows.
        sources: q and p, with one row for each row of `prepared`.
        prepared: All the rows, before any grouping of a time series.
        names: The names of q and p in an error message.

    Returns:
        The samples, without the columns that are constant in the segment or that only record its dates, and
        the segment's tables of q and p.

    Raises:
        BadInput: The segment has too few independent rows.
    """
    rows = segment.get_pooled_rows(len(sources[0].table))
    table, levels, is_q, weight, group, _ = prepared.samples
    is_q = is_q[rows]
    tables = [
        replace(source.table, source=name, frame=source.table.frame[indices], record_kinds=None)
        for source, name, indices in zip(sources, names, (segment.q_rows, segment.p_rows))
    ]
    for source, part, side in zip(sources, tables, (rows[is_q], rows[~is_q])):
        require_independent_rows(part, group[side[weight[side] != 0]], prepared.group)
        parse_weights(part, source.weight)

    def is_informative(index: int) -> bool:
        feature = prepared.features[index]
        values = table[rows, index]
        columns = [Column(feature.kind, pl.Series(values[side], nan_to_null=True)) for side in (is_q, ~is_q)]
        return not (EncodedFeature(feature, values).is_constant or has_disjoint_dates(feature.name, columns))

    kept = [index for index in range(len(levels)) if is_informative(index)] or [0]
    features = [prepared.features[index] for index in kept]
    selected = replace(
        prepared,
        samples=prepared.samples._replace(
            table=table[np.ix_(rows, kept)],
            levels=levels[kept],
            is_q=is_q,
            weight=weight[rows],
            group=_renumber_groups(group[rows]),
        ),
        features=features,
        constant_columns=[
            *prepared.constant_columns,
            *(each.name for each in prepared.features if each not in features),
        ],
        is_lower_bound_only=any(has_pooled_label_shift(feature, tables) for feature in features),
        sequence_keys=[key[rows] for key in prepared.sequence_keys],
        record_kinds=None,
    )
    return replace(selected, samples=group_time_series(tables, selected)), tables
