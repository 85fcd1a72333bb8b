"""The table `columns.csv`, and the sentences that say what changed."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from ddre_cli.commands.discrimination import MAX_NAMED_COLUMNS
from ddre_cli.commands.ratio_comparison import Comparison, SourceNames
from ddre_cli.commands.ratio_summary import format_mean, format_percentage
from ddre_cli.density_ratio.clustered_means import ClusteredWeights
from ddre_cli.density_ratio.column_differences import find_joint_difference, summarize_column
from ddre_cli.density_ratio.thresholds import SIGNIFICANCE_LEVEL
from ddre_cli.preprocessing.display_names import CategoryLabels
from ddre_cli.storage import format_v1
from ddre_cli.string_utils import format_names

MAX_LISTED_LABELS = 5
MIN_DESCRIBED_Z = 3.0  # a significant column is described by its mean or its empty cells only if they differ this much


def build_columns_table(comparison: Comparison, labels: Sequence[CategoryLabels]) -> pl.DataFrame:
    """Return the content of `columns.csv`, in the order of the features of `comparison`, which have `labels`."""
    estimate = comparison.estimate
    samples = estimate.samples
    row_weights = ClusteredWeights.from_samples(samples)
    reweighted = np.append(np.zeros(samples.is_q.sum()), comparison.weights / comparison.weights.sum())
    rows = []
    for index, (feature, (levels, new_labels)) in enumerate(zip(comparison.prepared.features, labels)):
        has_missing_level = format_v1.MISSING_LEVEL in feature.levels
        summary = summarize_column(
            np.ascontiguousarray(samples.table[:, index]),
            feature.level_count,
            feature.levels.index(format_v1.MISSING_LEVEL) if has_missing_level else None,
            (row_weights.q, row_weights.p, reweighted),
        )
        rows.append(
            {
                "column": feature.name,
                "type": "category" if feature.kind == "text" else feature.kind,
                "q_mean": summary.q_mean,
                "p_mean": summary.p_mean,
                "q_missing": summary.q_missing,
                "p_missing": summary.p_missing,
                "new_levels": len(new_labels),
                "smd_before": summary.smd_before,
                "smd_after": summary.smd_after,
                "p_value": estimate.column_p_values[index],
                "importance": estimate.importance[index],
                "level": None if summary.level is None else levels[summary.level],
                "new_labels": ", ".join(new_labels[:MAX_LISTED_LABELS]) or None,
            }
        )
    return pl.DataFrame(rows, schema_overrides={"level": pl.String, "new_labels": pl.String}).fill_nan(None)


def _describe_column(row: Mapping[str, Any], new_labels: Sequence[str], names: SourceNames, smd_se: float) -> str:
    """Return a sentence about a `row` of `columns.csv` whose difference is significant."""
    clauses = []
    if new_labels:
        noun = "a label" if len(new_labels) == 1 else "labels"
        clauses.append(f"has {noun} that {names.p} lacks: {format_names(new_labels, MAX_LISTED_LABELS)}")
    is_empty_level = row["level"] and (row["q_mean"], row["p_mean"]) == (row["q_missing"], row["p_missing"])
    has_means = row["q_mean"] is not None and row["p_mean"] is not None and row["q_mean"] != row["p_mean"]
    if has_means and not is_empty_level and abs(row["smd_before"] or np.inf) > MIN_DESCRIBED_Z * smd_se:
        q_mean, p_mean = (format_mean(row, key) for key in ("q_mean", "p_mean"))
        subject = f"is '{row['level']}' in {q_mean} of" if row["level"] else f"has a mean of {q_mean} in"
        clauses.append(f"{subject} {names.q}, against {p_mean} {'of' if row['level'] else 'in'} {names.p}")
    missing = (row["q_missing"] + row["p_missing"]) / 2
    if abs(row["q_missing"] - row["p_missing"]) > MIN_DESCRIBED_Z * smd_se * np.sqrt(abs(missing * (1 - missing))):
        q_missing, p_missing = (format_percentage(row[key]) for key in ("q_missing", "p_missing"))
        clauses.append(f"is empty in {q_missing} of {names.q}, against {p_missing} of {names.p}")
    if not clauses:
        is_category = row["type"] == "category"
        clauses.append(
            "differs in the frequencies of its labels" if is_category else "differs in spread, shape or rounding"
        )
    return f"'{row['column']}' {'. It '.join(clauses)}."


def list_findings(
    comparison: Comparison, columns: pl.DataFrame, labels: Sequence[CategoryLabels], names: SourceNames
) -> list[str]:
    """Say what differs between q and p.

    Args:
        comparison: The fitted ratio.
        columns: The result of `build_columns_table`.
        labels: Those of each feature.
        names: The names of q and p.

    Returns:
        Sentences about rows that are shared exactly, the columns that differ most, and a pair or subgroup that differs.
    """
    estimate = comparison.estimate
    findings = []
    if (shared := comparison.shared_rows).excess_fraction:
        findings.append(
            f"{shared.row_count:,} rows of {names.q} ({format_percentage(shared.fraction)}) equal a row of {names.p} "
            f"in every compared column. Chance explains {format_percentage(shared.chance_fraction)}."
        )
    if estimate.p_value >= SIGNIFICANCE_LEVEL:
        return findings
    smd_se = np.sqrt(
        sum(1 / size for size in ClusteredWeights.from_samples(estimate.samples).compute_effective_sizes())
    )
    significant = columns.with_row_index().filter(pl.col("p_value") < SIGNIFICANCE_LEVEL)
    for row in significant.sort(-pl.col("importance"), "p_value").head(MAX_NAMED_COLUMNS).rows(named=True):
        findings.append(_describe_column(row, labels[row["index"]].new_in_q, names, smd_se))
    if (hidden_count := significant.height - MAX_NAMED_COLUMNS) > 0:
        findings.append(f"{hidden_count} more {'column differs' if hidden_count == 1 else 'columns differ'} too.")
    if joint := find_joint_difference(estimate.samples, estimate.importance, estimate.column_p_values):
        name, other_name = columns["column"].gather([joint.column, joint.other_column])
        if joint.other_level is None:
            findings.append(f"The relation between '{name}' and '{other_name}' differs.")
        else:
            level = labels[joint.other_column].levels[joint.other_level]
            findings.append(f"'{name}' differs in the subgroup {other_name} = {level}.")
    return findings
