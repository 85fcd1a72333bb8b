"""The table `segments.csv`: one comparison for each segment of q."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from ddre_cli.commands.ratio_columns import build_columns_table, list_findings
from ddre_cli.commands.ratio_comparison import SourceNames, build_comparison_metrics, compare_samples
from ddre_cli.commands.ratio_metrics import SegmentSummary
from ddre_cli.commands.spec import RunContext
from ddre_cli.config.commands import RatioOptions
from ddre_cli.density_ratio.thresholds import SIGNIFICANCE_LEVEL
from ddre_cli.errors import DdreError
from ddre_cli.numerics.multiple_testing import adjust_by_holm
from ddre_cli.preprocessing.display_names import describe_labels
from ddre_cli.preprocessing.prepared_samples import PreparedSamples
from ddre_cli.preprocessing.segments import Segment, prepare_segment
from ddre_cli.preprocessing.sources import SampleSource
from ddre_cli.progress import report_progress
from ddre_cli.results.metrics import flatten_metrics
from ddre_cli.runtime.threads import map_in_threads
from ddre_cli.status import Status
lazy from ddre_cli.commands.ratio_outcomes import FittedOutcome, build_outcome_metrics

MAX_SEGMENT_WARNINGS = 10  # the others are only in the table

_SCHEMA = frozendict[str, Any](
    segment=pl.String,
    rows=pl.Int64,
    status=pl.String,
    **dict.fromkeys(("kl", "kl_se", "kl_lower", "p_value"), pl.Float64),
    top_column=pl.String,
    **dict.fromkeys(("js", "auc", "ess", "ess_share", "q_outside_p", "q_copied_from_p", "loss"), pl.Float64),
    finding=pl.String,
    warning=pl.String,
)


class SegmentedInputs(NamedTuple):
    """The arguments of `prepare_segment`, for every segment."""

    segments: Sequence[Segment]
    sources: Sequence[SampleSource]
    prepared: PreparedSamples


def build_segments_table(
    inputs: SegmentedInputs,
    outcomes: Sequence[FittedOutcome],
    options: RatioOptions,
    context: RunContext,
    names: SourceNames,
) -> pl.DataFrame:
    """Compare each segment.

    Args:
        inputs: The segments and their rows.
        outcomes: Fitted to all the rows. Each segment reuses the regressions, with its own weights.
        options: They configure the estimator.
        context: Supplies the generator, and the checks whose metrics need a column.
        names: The names of q and p, for the warnings.

    Returns:
        The content of `segments.csv`. A segment that can't be compared is unreliable, and its warning says why.
    """
    segments, sources, prepared = inputs

    def compare_segment(job: tuple[Segment, np.random.Generator]) -> dict[str, Any]:
        segment, rng = job
        identity = {"segment": segment.label, "rows": len(segment.q_rows)}
        try:
            selected, tables = prepare_segment(segment, sources, prepared, names)
            comparison = compare_samples(rng, selected, options, names, is_quick=True)
        except DdreError as error:
            return identity | {"status": Status.UNRELIABLE.value, "kl_lower": 0.0, "warning": str(error)}
        metrics = build_comparison_metrics(comparison)
        row = flatten_metrics(metrics)
        warnings = comparison.warnings
        if comparison.prepared.is_lower_bound_only:
            warnings = [*warnings, "The rare labels of a column differ, so only a lower bound holds."]
        if outcomes:
            rows = segment.get_pooled_rows(len(sources[0].table))
            entries, withheld = build_outcome_metrics([each.take(rows) for each in outcomes], comparison, names)
            row |= flatten_metrics(entries, "outcomes.")
            warnings = [*warnings, *withheld]
        if metrics["p_value"] < SIGNIFICANCE_LEVEL:
            labels = [describe_labels(feature, tables) for feature in selected.features]
            findings = list_findings(comparison, build_columns_table(comparison, labels), labels, names)
            row["finding"] = next(iter(findings), None)
            row["top_column"] = max(metrics["importance"], key=metrics["importance"].__getitem__)
        return row | identity | {"status": comparison.estimate.status.value, "warning": " ".join(warnings) or None}

    rows = []
    for row in map_in_threads(compare_segment, zip(segments, context.rng.spawn(len(segments)))):
        rows.append(row)
        report_progress("Comparing segments", len(rows) / len(segments))
    appended = [name for row in rows for name in row if name.startswith("outcomes.")]
    appended += [check.metric for check in context.checks if check.metric.startswith(("importance.", "outcomes."))]
    table = pl.DataFrame(rows, schema={**_SCHEMA, **dict.fromkeys(appended, pl.Float64)}).fill_nan(None)
    table = table.with_columns(pl.Series("p_value", adjust_by_holm(table["p_value"].to_numpy()), nan_to_null=True))
    return table.with_columns(pl.when(pl.col("p_value") < SIGNIFICANCE_LEVEL).then(pl.col("top_column", "finding")))


def summarize_segments(table: pl.DataFrame, period: str | None) -> SegmentSummary:
    """Return the metric `segments` of `table`, whose segments are each one `period` if that is set."""
    differing = table.filter(pl.col("p_value") < SIGNIFICANCE_LEVEL).sort("kl", descending=True, maintain_order=True)
    return SegmentSummary(
        noun=period or "segment",
        count=table.height,
        differing=differing["segment"].to_list(),
        without_kl=table.filter(pl.col("kl").is_null())["segment"].to_list(),
    )


def list_segment_warnings(table: pl.DataFrame) -> list[str]:
    """Return the first warnings of the segments in `table`, and a count of the others."""
    warnings = [f"Segment '{label}': {text}" for label, text in table["segment", "warning"].drop_nulls().rows()]
    if (hidden_count := len(warnings) - MAX_SEGMENT_WARNINGS) > 0:
        return [*warnings[:MAX_SEGMENT_WARNINGS], f"{hidden_count} more segments have a warning in segments.csv."]
    return warnings
