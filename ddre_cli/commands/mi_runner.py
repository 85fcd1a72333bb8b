"""The three jobs of `ddre mi`: x against y, the same given other columns, and a ranking of every column."""

import logging

import numpy as np
import polars as pl

from ddre_cli.commands import discrimination
from ddre_cli.commands.mi_metrics import ConditionalMiMetrics, MiMetrics, RankingMetrics
from ddre_cli.commands.spec import CommandOutput, RunContext
from ddre_cli.config.mi import MiOptions
from ddre_cli.density_ratio.conditional_information import estimate_conditional_information
from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.discriminators.base import NetworkSettings
from ddre_cli.density_ratio.mutual_information import InformationEstimate, estimate_mutual_information
from ddre_cli.density_ratio.pairwise_information import estimate_pairwise_information
from ddre_cli.density_ratio.thresholds import SIGNIFICANCE_LEVEL
from ddre_cli.errors import BadInput
from ddre_cli.numerics.multiple_testing import adjust_by_holm
from ddre_cli.preprocessing.mi_columns import MiInputs, drop_unsorted_x_columns, prepare_mi_inputs
from ddre_cli.preprocessing.row_order import group_time_series
from ddre_cli.progress import progress_listener, report_progress
from ddre_cli.report.mi_plots import build_conditional_plots, build_ranking_plots
from ddre_cli.report.ratio_plots import build_mi_plots
from ddre_cli.results.metric_checks import validate_importance_checks
from ddre_cli.status import Status
from ddre_cli.storage import format_v1
from ddre_cli.string_utils import format_names
from ddre_cli.tables.table import Table

logger = logging.getLogger(__name__)

_RANKING_SCHEMA = frozendict(
    column=pl.String, mi=pl.Float64, mi_se=pl.Float64, mi_lower=pl.Float64, p_value=pl.Float64, status=pl.String
)


def _get_network_settings(options: MiOptions) -> NetworkSettings:
    return NetworkSettings(**options.train.get_overrides())


def _get_autocorrelation_time(samples: Samples) -> float:
    return samples.serial.autocorrelation_time if samples.serial else 1.0


def _withhold_if_labels_pooled(estimate: InformationEstimate, inputs: MiInputs) -> InformationEstimate:
    return estimate._replace(status=Status.UNRELIABLE, mi=None) if inputs.prepared.is_lower_bound_only else estimate


def _run_joint(table: Table, inputs: MiInputs, options: MiOptions, context: RunContext) -> CommandOutput:
    prepared, is_x, _ = inputs
    validate_importance_checks(context.checks, [feature.name for feature in prepared.features])
    joint = group_time_series([table], prepared, is_x)
    estimate = estimate_mutual_information(context.rng, joint, is_x, options.method, _get_network_settings(options))
    columns = discrimination.format_separating_columns(estimate, prepared)
    support_warnings = discrimination.list_support_warnings(
        estimate.status,
        options.method,
        cause=f"x and y are so strongly dependent, in {columns}, that unpaired rows never resemble the paired ones.",
        advice="Check whether one is computed from the other.",
    )
    estimate = discrimination.withhold_if_labels_pooled(estimate, prepared)
    row_count = len(joint.table)
    metrics: MiMetrics = {
        "mi": estimate.kl.value if estimate.kl else None,
        "mi_se": estimate.kl.se if estimate.kl else None,
        "mi_lower": estimate.kl_lower,
        "p_value": estimate.p_value,
        "loss": estimate.loss,
        **discrimination.build_discriminator_metrics(estimate, prepared),
        "rows": row_count,
    }
    pointwise_table = prepared.align_output(pl.DataFrame({"log_ratio": estimate.log_ratio[:row_count]}))
    return CommandOutput(
        status=estimate.status,
        metrics=metrics,
        warnings=[*prepared.warnings, *discrimination.list_serial_warnings(joint), *support_warnings],
        tables={format_v1.POINTWISE_TABLE: pointwise_table},
        model=None,
        build_plots=lambda: build_mi_plots(prepared.features, joint.table, is_x, estimate),
    )


def _run_conditional(table: Table, inputs: MiInputs, options: MiOptions, context: RunContext) -> CommandOutput:
    prepared, is_x, is_given = inputs
    joint = group_time_series([table], prepared, is_x)
    estimate, log_ratio, residuals = estimate_conditional_information(
        context.rng, joint, is_x, is_given, options.method, _get_network_settings(options)
    )
    support_warnings = discrimination.list_support_warnings(
        estimate.status,
        options.method,
        cause="x or y is nearly a function of the other columns.",
        advice="Check whether it is computed from them.",
    )
    status, information, lower_bound, p_value = _withhold_if_labels_pooled(estimate, inputs)
    metrics = ConditionalMiMetrics(
        mi=information.value if information else None,
        mi_se=information.se if information else None,
        mi_lower=lower_bound,
        p_value=p_value,
        x=inputs.list_names(is_x),
        y=inputs.list_names(~is_x & ~is_given),
        given=inputs.list_names(is_given),
        group=prepared.group,
        autocorrelation_time=_get_autocorrelation_time(joint),
        rows=len(joint.table),
    )
    return CommandOutput(
        status=status,
        metrics=metrics,
        warnings=[*prepared.warnings, *discrimination.list_serial_warnings(joint), *support_warnings],
        tables={format_v1.POINTWISE_TABLE: prepared.align_output(pl.DataFrame({"log_ratio": log_ratio}))},
        model=None,
        build_plots=lambda: build_conditional_plots(inputs, residuals.table, log_ratio),
    )


def _score_column(
    rng: np.random.Generator, joint: Samples, inputs: MiInputs, options: MiOptions
) -> InformationEstimate:
    """Estimate the information in the one column of x, on a grid if possible, and otherwise by the full estimator."""
    settings = _get_network_settings(options)
    if inputs.is_given.any():
        conditional = estimate_conditional_information(
            rng, joint, inputs.is_x, inputs.is_given, options.method, settings
        )
        return conditional.information
    if len(inputs.is_x) == 2 and options.method == "auto":
        if pairwise := estimate_pairwise_information(rng, joint):
            return pairwise
        logger.info("Fallback: the full estimator for %r, as the grid is too coarse", inputs.list_names(inputs.is_x))
    estimate = estimate_mutual_information(rng, joint, inputs.is_x, options.method, settings)
    return InformationEstimate(estimate.status, estimate.kl, estimate.kl_lower, estimate.p_value)


def _list_ranking_warnings(ranking: pl.DataFrame, is_separated: pl.Series) -> list[str]:
    names = ranking["column"].filter(is_separated).to_list()
    if not names:
        return []
    return [
        f"y is nearly a function of {format_names(names)}, or the reverse, so the estimate is extrapolated or only a "
        "lower bound is given. Check whether one is computed from the other."
    ]


def _run_ranking(table: Table, inputs: MiInputs, options: MiOptions, context: RunContext) -> CommandOutput:
    prepared, is_x, is_given = inputs
    names = inputs.list_names(is_x)
    table = drop_unsorted_x_columns(table, inputs)
    rows = []
    is_separated = []
    slowest = prepared.samples
    for index, (name, rng) in enumerate(zip(names, context.rng.spawn(len(names)))):
        report_progress("Scoring columns", 0.05 + 0.9 * index / len(names))
        column_inputs = inputs.select_x_feature(index)
        joint = group_time_series([table], column_inputs.prepared, column_inputs.is_x)
        slowest = max(slowest, joint, key=_get_autocorrelation_time)
        try:
            with progress_listener.set(lambda stage, fraction: None):
                estimate = _score_column(rng, joint, column_inputs, options)
        except BadInput as error:
            raise BadInput(f"Column '{name}': {error}") from None
        is_separated.append(estimate.status is not Status.OK)
        status, information, lower_bound, p_value = _withhold_if_labels_pooled(estimate, column_inputs)
        rows.append((name, *(information or (None, None)), lower_bound, p_value, status.value))
    ranking = pl.DataFrame(rows, dict(_RANKING_SCHEMA), orient="row")
    support_warnings = _list_ranking_warnings(ranking, pl.Series(is_separated))
    ranking = ranking.sort(-pl.coalesce("mi", "mi_lower"), "p_value", maintain_order=True)
    ranking = ranking.with_columns(p_value=adjust_by_holm(ranking["p_value"].to_numpy()))
    dependent_names = ranking["column"].filter(ranking["p_value"] < SIGNIFICANCE_LEVEL)
    metrics = RankingMetrics(
        ranked_count=len(names),
        dependent_count=len(dependent_names),
        top_column=next(iter(dependent_names), None),
        y=inputs.list_names(~is_x & ~is_given),
        given=inputs.list_names(is_given),
        columns_left_out=prepared.excluded_columns,
        group=prepared.group,
        autocorrelation_time=_get_autocorrelation_time(slowest),
        rows=len(prepared.samples.table),
    )
    return CommandOutput(
        status=Status.OK if ranking["mi"].count() else Status.UNRELIABLE,
        metrics=metrics,
        warnings=[*prepared.warnings, *discrimination.list_serial_warnings(slowest), *support_warnings],
        tables={format_v1.RANKING_TABLE: ranking},
        model=None,
        build_plots=lambda: build_ranking_plots(ranking, SIGNIFICANCE_LEVEL),
    )


def run_mi(table: Table, options: MiOptions, context: RunContext) -> CommandOutput:
    """Run `ddre mi`.

    Args:
        table: The paired observations.
        options: Without `x`, every column is ranked. With `given`, the information is conditional.
        context: The generator and the checks.

    Returns:
        The output, with the table "ranking" or "pointwise".

    Raises:
        BadInput: If a column is missing or has two roles, or a check names an importance that is not computed.
    """
    if options.x and not options.given:
        return _run_joint(table, prepare_mi_inputs(table, options), options, context)
    for check in context.checks:
        if check.metric.partition(".")[0] in ("importance", "loss"):
            raise BadInput(f"--check {check.text}: this metric requires 'x' and no 'given'. Check mi or p_value.")
    run_job = _run_conditional if options.x else _run_ranking
    return run_job(table, prepare_mi_inputs(table, options), options, context)
