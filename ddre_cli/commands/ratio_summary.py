"""The heading and the displayed tables of a `ratio` result. An older run lacks some of the metrics and tables."""

from __future__ import annotations  # so that the annotations do not trigger the lazy imports

import math
import re
from collections.abc import Mapping
from typing import Any
lazy from datetime import date, timedelta

lazy import polars as pl

from ddre_cli.commands import discrimination
from ddre_cli.density_ratio.thresholds import SIGNIFICANCE_LEVEL
from ddre_cli.report.formatting import format_metric, format_number, format_p_value
from ddre_cli.results.metrics import Metrics
from ddre_cli.storage import format_v1
from ddre_cli.string_utils import format_names
lazy from ddre_cli.report.summary_tables import Section

MAX_HEADING_NAMES = 3
MAX_SEGMENT_FINDINGS = 5
MAX_MEAN_DIGITS = 10


def format_percentage(fraction: float) -> str:
    """Format `fraction` as a percentage, with enough digits to tell it from 0% and 100%."""
    return f"{fraction:.0%}" if 0.095 <= fraction < 0.995 else f"{100 * fraction:.{2 if fraction < 0.5 else 4}g}%"


def format_mean(row: Mapping[str, Any], key: str) -> str:
    """Format the mean `key` of a `row` of `columns.csv`, with enough digits to tell q's mean from p's."""
    if (value := row[key]) is None:
        return format_number(None)
    if row["type"] == "category":
        return format_percentage(value)
    if row["type"] == "date":
        return (date(1970, 1, 1) + timedelta(seconds=value)).isoformat()
    # The last digit is about a hundredth of the standard deviation, or a tenth of the difference.
    smd = abs(row["smd_before"] or 0)
    scale = abs(row["q_mean"] - row["p_mean"]) / smd * min(max(10 * smd, 0.1), 1) if smd else abs(value)
    decimals = max(2 - math.floor(math.log10(scale or 1) + 0.5), 0)
    return f"{value:z,.{decimals}f}" if decimals <= MAX_MEAN_DIGITS and abs(value) < 1e15 else f"{value:.4g}"


def _get_source_names(metrics: Metrics) -> tuple[str, str]:
    return metrics["sources"]["q"], metrics["sources"]["p"]


def _format_difference(metrics: Metrics) -> str:
    if "sources" not in metrics:
        is_significant = metrics["p_value"] < SIGNIFICANCE_LEVEL
        verdict = "The samples differ." if is_significant else "No difference between the samples is shown."
        return f"{verdict} {discrimination.format_divergence(metrics, 'kl', 'The KL of q from p')}"
    q, p = _get_source_names(metrics)
    divergence = discrimination.format_divergence(metrics, "kl", "The KL")
    if metrics["p_value"] >= SIGNIFICANCE_LEVEL:
        return f"No difference between {q} and {p} is shown. {divergence}"
    importance = metrics["importance"]
    threshold = discrimination.MIN_RELATIVE_IMPORTANCE * max(importance.values())
    columns = sorted(
        (name for name in importance if importance[name] >= threshold > 0), key=lambda name: -importance[name]
    )
    cause = f", mainly in {format_names(columns, MAX_HEADING_NAMES)}" if columns and len(importance) > 1 else ""
    return f"{q} differs from {p}{cause}. {divergence}"


def _format_segments(metrics: Metrics) -> str:
    q, p = _get_source_names(metrics)
    summary = metrics["segments"]
    differing = summary["differing"]
    total = f"{summary['count']} {summary['noun']}{'s' * (summary['count'] != 1)}"
    if differing:
        sentence = f"{q} differs from {p} in {len(differing)} of {total}: {format_names(differing, MAX_HEADING_NAMES)}."
    else:
        sentence = f"In {total} of {q}, none is shown to differ from {p}."
        if metrics["p_value"] < SIGNIFICANCE_LEVEL:
            sentence += " The whole tables differ."
    if unjudged := [label for label in summary["without_kl"] if label not in differing]:
        sentence += f" The KL can't be given for {format_names(unjudged, MAX_HEADING_NAMES)}."
    return sentence


def _format_outcome(metrics: Metrics) -> str:
    q, p = _get_source_names(metrics)
    name, outcome = next(iter(metrics["outcomes"].items()))
    if outcome["estimate"] is None:
        return f"The mean of '{name}' under {q} can't be given. {_format_difference(metrics)}"
    if outcome.get("difference") is None:
        estimate = format_number(outcome["estimate"], outcome["se"])
        unweighted = _format_like(outcome["unweighted"], outcome["se"])
        return f"The mean of '{name}' for rows like those of {q} is {estimate}. In {p} it is {unweighted}."
    size = format_number(abs(outcome["difference"]), outcome["difference_se"])
    direction = "lower" if outcome["difference"] < 0 else "higher"
    is_significant = abs(outcome["difference"]) > 2 * outcome["difference_se"]
    caveat = "" if is_significant else " That is within two standard errors of no difference."
    return f"The mean of '{name}' is {size} {direction} in {q} than in comparable rows of {p}.{caveat}"


def format_answer(metrics: Metrics) -> str:
    """Return the main result in `metrics`: of the segments, else of the first outcome, else of the comparison."""
    if "segments" in metrics:
        return _format_segments(metrics)
    return _format_outcome(metrics) if metrics.get("outcomes") else _format_difference(metrics)


def _format_like(value: float | None, standard_error: float | None) -> str:
    """Format `value` with the decimals of an estimate that has `standard_error`."""
    return format_number(value, standard_error).partition(" ± ")[0]


def _build_outcomes_section(metrics: Metrics) -> Section:
    q, p = _get_source_names(metrics)
    rows = [
        [
            name,
            _format_like(outcome["unweighted"], outcome["se"]),
            format_number(outcome["estimate"], outcome["se"]),
            _format_like(outcome.get("q_mean"), outcome["se"]),
            format_number(outcome.get("difference"), outcome.get("difference_se")),
        ]
        for name, outcome in metrics["outcomes"].items()
    ]
    width = 5 if any("q_mean" in outcome for outcome in metrics["outcomes"].values()) else 3
    header = ["outcome", f"mean in {p}", f"adjusted to {q}", f"mean in {q}", "difference"]
    return Section("Outcomes", header[:width], [row[:width] for row in rows])


def _build_segments_section(metrics: Metrics, table: pl.DataFrame, max_rows: int) -> Section:
    """Return the `max_rows` worst segments, in their own order."""
    table = table.cast({"kl": pl.Float64, "p_value": pl.Float64})  # an empty column is loaded as text
    by_severity = table.with_row_index().sort(pl.col("kl").is_not_null(), "p_value", -pl.col("kl"), nulls_last=True)
    outcomes = list(metrics.get("outcomes", ()))
    rows = []
    for row in by_severity.head(max_rows).sort("index").rows(named=True):
        divergence = format_metric(row, "kl")
        if row["kl"] is None and row["kl_lower"]:
            divergence = f"at least {format_number(row['kl_lower'])}"
        p_value = format_number(None) if row["p_value"] is None else format_p_value(row["p_value"])
        estimates = [
            format_number(*(row.get(f"outcomes.{name}.{key}") for key in ("estimate", "se"))) for name in outcomes
        ]
        rows.append([row["segment"], f"{row['rows']:,}", divergence, p_value, str(row["top_column"] or ""), *estimates])
    header = [
        metrics["segments"]["noun"],
        "rows",
        "KL",
        "p-value",
        "top column",
        *(f"expected {name}" for name in outcomes),
    ]
    return Section("Segments", header, rows, max(table.height - max_rows, 0))


def _build_columns_section(metrics: Metrics, table: pl.DataFrame, max_rows: int) -> Section:
    q, p = _get_source_names(metrics)
    order = (pl.col("p_value") >= SIGNIFICANCE_LEVEL, -pl.col("importance"), "p_value", -pl.col("smd_before").abs())
    ordered = table.cast({"smd_before": pl.Float64}).sort(order, nulls_last=True, maintain_order=True)
    rows = []
    for row in ordered.head(max_rows).rows(named=True):
        means = [
            format_mean(row, f"{side}_mean")
            + f" ({format_percentage(missing)} empty)" * bool(missing and row["level"] is None)
            for side in "qp"
            if (missing := row[f"{side}_missing"]) is not None
        ]
        balance = [
            format_number(None) if row[key] is None else f"{row[key]:z.2f}" for key in ("smd_before", "smd_after")
        ]
        name = row["column"] if row["level"] is None else f"{row['column']} = {row['level']}"
        rows.append([name, *means, *balance, format_p_value(float(row["p_value"])), f"{row['importance']:.0%}"])
    header = ["column", q.removesuffix(".csv"), p.removesuffix(".csv"), "SMD", "weighted SMD", "p-value", "importance"]
    return Section("Columns", header, rows, max(table.height - max_rows, 0))


def _list_segment_findings(metrics: Metrics, table: pl.DataFrame) -> list[str]:
    findings = dict(table["segment", "finding"].drop_nulls().rows())
    labels = [label for label in metrics["segments"]["differing"] if label in findings]
    return [f"{label}: {findings[label]}" for label in labels[:MAX_SEGMENT_FINDINGS]]


def arrange_sections(
    sections: list[Section], metrics: Metrics, tables: Mapping[str, pl.DataFrame], max_rows: int
) -> list[Section]:
    """Put the findings, outcomes, segments and columns before the default tables.

    Args:
        sections: The default tables, of which the first has the scalar metrics.
        metrics: The result's metrics.
        tables: Its tables, by name.
        max_rows: The number of rows after which a table is truncated.
    """
    if format_v1.COLUMNS_TABLE not in tables:
        return sections
    findings = metrics["findings"]
    segments = tables.get(format_v1.SEGMENTS_TABLE)
    if segments is not None:
        findings = [
            *_list_segment_findings(metrics, segments),
            " ".join(["Overall:", _format_difference(metrics), *findings[:1]]),
        ]
    elif "outcomes" in metrics:  # the heading is then about the outcome
        findings = [_format_difference(metrics), *findings]
    leading = [Section("Findings", ["finding"], [[finding] for finding in findings])] if findings else []
    if "outcomes" in metrics:
        leading.insert(0 if segments is None else 1, _build_outcomes_section(metrics))
    if segments is not None:
        leading.append(_build_segments_section(metrics, segments, max_rows))
    leading.append(_build_columns_section(metrics, tables[format_v1.COLUMNS_TABLE], max_rows))
    scalars, *others = sections
    sources = metrics["sources"]
    rows = [
        [name, value, re.sub(r"\b[qp]\b", lambda match: sources[match[0]], text)] for name, value, text in scalars.rows
    ]
    remaining = [section for section in others if section.title not in ("Outcomes", "Column importance")]
    return [*leading, scalars._replace(rows=rows), *remaining]
