"""The stages of `ddre ratio`, from the loaded tables to the output."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from ddre_cli.commands import discrimination
from ddre_cli.commands.ratio_columns import build_columns_table, list_findings
from ddre_cli.commands.ratio_comparison import SourceNames, build_comparison_metrics, compare_samples
from ddre_cli.commands.ratio_metrics import RatioMetrics, RatioTruth
from ddre_cli.commands.ratio_sources import LoadedSource
from ddre_cli.commands.spec import CommandOutput, RunContext
from ddre_cli.config.commands import RatioOptions
from ddre_cli.preprocessing.display_names import describe_labels, get_source_names
from ddre_cli.preprocessing.feature_schema import encode_feature
from ddre_cli.preprocessing.row_order import group_time_series
from ddre_cli.preprocessing.two_sample import prepare_ratio, resolve_ratio_tables
from ddre_cli.results.metric_checks import validate_importance_checks
from ddre_cli.runtime.threads import map_in_threads
from ddre_cli.storage import format_v1
from ddre_cli.storage.model_files import SavedModel
lazy from ddre_cli.commands import ratio_balance, ratio_outcomes, ratio_segments
lazy from ddre_cli.preprocessing.outcome_columns import parse_outcome
lazy from ddre_cli.preprocessing.segments import split_into_segments
lazy from ddre_cli.report.plot_utils import Plot
lazy from ddre_cli.report.ratio_plots import build_ratio_plots
lazy from ddre_cli.report.segment_plots import build_segment_plots
lazy from ddre_cli.targets.distributions import compute_true_kl


def run_ratio(inputs: list[LoadedSource], options: RatioOptions, context: RunContext) -> CommandOutput:
    """Compare q with p.

    Args:
        inputs: q and p. The list is emptied, so that the text of a large table can be freed before training.
        options: The command's options.
        context: The generator and the checks.

    Raises:
        BadInput: A table or an option is invalid, or `balance` is infeasible.
    """
    (q, q_distribution), (p, p_distribution) = inputs
    inputs.clear()
    input_tables, _ = resolve_ratio_tables(q, p)
    names = SourceNames(*get_source_names(*input_tables))
    outcomes = {name: parse_outcome(name, *input_tables) for name in options.outcome or ()}
    segments, warnings = split_into_segments(options.by, options.period, *input_tables) if options.by else ([], [])
    ungrouped = prepare_ratio(q, p, options)
    prepared = replace(ungrouped, samples=group_time_series(input_tables, ungrouped))
    samples = prepared.samples
    warnings = [*prepared.warnings, *warnings, *discrimination.list_serial_warnings(samples)]
    labels = [describe_labels(feature, input_tables) for feature in prepared.features]
    uses_all_columns = len(prepared.features) == len(p.table.names)
    segment_sources = [source._replace(table=table) for source, table in zip((q, p), input_tables) if segments]
    del q, p, input_tables  # the text of a large table uses more memory than everything that follows

    validate_importance_checks(context.checks, [*(each.name for each in prepared.features), *prepared.constant_columns])
    if outcomes or context.checks:
        ratio_outcomes.validate_outcomes(outcomes, samples, context.checks, names)
    if options.balance:
        ratio_balance.find_balanced_columns(prepared, options.balance)

    comparison = compare_samples(context.rng, prepared, options, names)
    estimate = comparison.estimate
    warnings += comparison.warnings
    adjusted = comparison
    if options.balance or options.max_weight:
        weights, balance_warnings = ratio_balance.adjust_weights(comparison, options, segments, labels, names)
        adjusted = comparison._replace(weights=weights)
        warnings += balance_warnings
    is_p = ~samples.is_q
    independent_steps: tuple[Callable[[], Any], ...] = (
        estimate.build_final_model,
        lambda: estimate.model.compute_fold_errors(samples.table[is_p], estimate.fold[is_p]),
        lambda: build_columns_table(adjusted, labels),
    )
    final_model, errors, columns_table = map_in_threads(lambda step: step(), independent_steps)
    weights_table = pl.DataFrame(
        {"log_ratio": adjusted.p_log_ratio, "weight": adjusted.weights, "log_ratio_se": errors}
    )
    tables = {format_v1.WEIGHTS_TABLE: prepared.align_output(weights_table), format_v1.COLUMNS_TABLE: columns_table}
    metrics: RatioMetrics = {
        **build_comparison_metrics(adjusted),
        "columns_left_out": prepared.excluded_columns,
        "sources": names._asdict(),
        "findings": list_findings(comparison, columns_table, labels, names),
    }

    fitted_outcomes: list[ratio_outcomes.FittedOutcome] = []
    if outcomes:
        fitted_outcomes, missing_warnings = ratio_outcomes.fit_outcomes(context.rng, outcomes, comparison, names)
        metrics["outcomes"], withheld = ratio_outcomes.build_outcome_metrics(fitted_outcomes, comparison, names)
        warnings += missing_warnings + withheld
    if segments:
        segmented = ratio_segments.SegmentedInputs(segments, segment_sources, ungrouped)
        segments_table = ratio_segments.build_segments_table(segmented, fitted_outcomes, options, context, names)
        tables[format_v1.SEGMENTS_TABLE] = segments_table
        metrics["segments"] = ratio_segments.summarize_segments(segments_table, options.period)
        warnings += ratio_segments.list_segment_warnings(segments_table)

    true_log_ratio = None
    if q_distribution and p_distribution and uses_all_columns:  # the estimator has finished, and never saw them
        true_log_ratio = q_distribution.log_density(samples.table) - p_distribution.log_density(samples.table)
        metrics["truth"] = RatioTruth(
            kl=compute_true_kl(context.rng, q_distribution, p_distribution, samples.table.shape[1]),
            log_ratio_mae=float(np.abs(estimate.log_ratio - true_log_ratio).mean()),
        )
    description = {
        format_v1.MODEL_KIND_KEY: format_v1.RATIO_MODEL_KIND,
        format_v1.RATIO_FEATURES_KEY: [encode_feature(feature) for feature in prepared.features],
    }

    def build_plots() -> list[Plot]:
        features = [
            feature._replace(levels=each.levels[: len(feature.levels)])
            for feature, each in zip(prepared.features, labels)
        ]
        plots = build_ratio_plots(features, estimate, adjusted.weights, columns_table, names, true_log_ratio)
        kl_limits = [float(check.operand) for check in context.checks if check.metric == "kl"]
        return build_segment_plots(segments_table, list(outcomes), kl_limits) + plots if segments else plots

    return CommandOutput(
        status=estimate.status,
        metrics=metrics,
        warnings=warnings,
        tables=tables,
        model=SavedModel(description, final_model.to_arrays()),
        build_plots=build_plots,
    )
