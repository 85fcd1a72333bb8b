"""The fit of `ddre elbo` to a target with `given` rows, and its output."""

import numpy as np
import polars as pl
from jaxtyping import Float

from ddre_cli.commands.elbo_fitting import (
    FitOutput,
    fit_implicit_q,
    get_default_sample_count,
    get_explicit_settings,
    warn_about_standard_error,
)
from ddre_cli.commands.elbo_metrics import ConditionalMetrics
from ddre_cli.commands.elbo_plot_data import build_conditional_plot, build_log_z_range_plot
from ddre_cli.commands.elbo_tables import (
    build_conditional_table,
    build_samples_table,
)
from ddre_cli.commands.evidence_validation import validate_row_evidence
from ddre_cli.commands.spec import CommandOutput
from ddre_cli.config.elbo import ElboOptions
from ddre_cli.errors import RunFailed
from ddre_cli.evidence.amortized import (
    RowEvidence,
    estimate_row_evidence,
    fit_amortized_flow,
)
from ddre_cli.numerics.log_density import DeadlineExceeded, LogDensity
from ddre_cli.progress import report_progress
from ddre_cli.report.plot_utils import Plot
from ddre_cli.runtime.threads import map_in_threads
from ddre_cli.status import Status
from ddre_cli.storage import format_v1
from ddre_cli.tables.writers import append_columns
from ddre_cli.targets.factory import Problem
from ddre_cli.targets.model_data import ConditioningValues
from ddre_cli.targets.prior_predictive import find_integer_columns

INTERPOLATED_VALUE_COUNT = 16  # conditioning values at which log Z is also estimated, for its plot


def fit_conditional_target(
    rng: np.random.Generator,
    problem: Problem,
    timed_density: LogDensity,
    conditioning: ConditioningValues,
    options: ElboOptions,
) -> FitOutput:
    """Fit one q to all the given rows, and estimate the log Z of each.

    Args:
        rng: The random source.
        problem: The target.
        timed_density: Its density, with the deadline.
        conditioning: The given rows.
        options: The keys of the config.
    """
    names = problem.variables.names
    is_integer = find_integer_columns(problem, conditioning)
    implicit = None
    try:
        fit = fit_amortized_flow(rng, timed_density, conditioning.rows, is_integer, get_explicit_settings(options))
        if options.family == "implicit":
            implicit = fit_implicit_q(rng, problem, timed_density, conditioning, fit.q, options)
    except DeadlineExceeded:
        raise RunFailed("'time_limit' passed before q was fitted to the given rows. Increase it.") from None
    q = implicit.q if implicit else fit.q

    def estimate_row(y: Float[np.ndarray, " c"]) -> RowEvidence:
        sample_count = options.sample_count or get_default_sample_count(problem, conditioning)
        return estimate_row_evidence(timed_density, fit, y, sample_count, options.seed, options.target_se)

    rows: list[RowEvidence] = []
    sample_tables: dict[str, list[pl.DataFrame]] = {}
    warnings: list[str | None] = []
    report_progress("Estimating log Z for each row", 0.6)
    for row, y in zip(map_in_threads(estimate_row, conditioning.rows), conditioning.rows):
        valid_row, message = validate_row_evidence(problem, y, row)
        rows.append(valid_row)
        warnings.append(message)
        samples = problem.variables.constrain_points(rng, row.samples, y)
        table_name = format_v1.SAMPLES_TABLE if valid_row.log_z else format_v1.UNRELIABLE_SAMPLES_TABLE
        sample_tables.setdefault(table_name, []).append(build_samples_table(names, samples, conditioning, y))
        report_progress("Estimating log Z for each row", 0.6 + 0.35 * len(rows) / len(conditioning.rows))
    warnings.append(warn_about_standard_error([row.log_z for row in rows], options))

    estimates = build_conditional_table(rows)
    failed_count = sum(row.log_z is None for row in rows)
    metrics = ConditionalMetrics(rows=len(rows), rows_ok=len(rows) - failed_count, family=q.family.name, dim=q.dim)
    if failed_count and timed_density.is_past_deadline:
        warnings.append(f"'time_limit' passed, and {failed_count} of the given rows have no log Z. Increase it.")
    elif failed_count:
        warnings.append(
            f"{failed_count} of the given rows have no log Z, because its diagnostics failed or the density is "
            "improper there. Run such a row by itself to see the cause."
        )
    if implicit:
        estimates.insert_column(2, pl.Series("elbo_estimate", [implicit.estimate_elbo(y) for y in conditioning.rows]))
        metrics["restarts"] = implicit.restart_count
        warnings.append(implicit.warning)

    def build_plots() -> list[Plot]:
        can_interpolate = len(conditioning.columns) == 1 and fit.is_trusted and not failed_count
        interpolated = np.linspace(fit.bounds[0], fit.bounds[1], INTERPOLATED_VALUE_COUNT if can_interpolate else 0)
        interpolated = np.where(is_integer, interpolated.round(), interpolated)
        values = np.concatenate([conditioning.rows, interpolated])
        further_rows = map_in_threads(
            lambda y: estimate_row_evidence(problem.density, fit, y, 0, options.seed), interpolated
        )
        range_plot = build_log_z_range_plot(conditioning, values, [*rows, *further_rows])
        return [build_conditional_plot(problem, q, conditioning, rows), range_plot]

    conditioning_table = pl.DataFrame(dict(zip(conditioning.columns, conditioning.rows.T)))
    output = CommandOutput(
        status=Status.UNRELIABLE if failed_count else Status.OK,
        metrics=metrics,
        warnings=[warning for warning in dict.fromkeys(warnings) if warning],
        tables={
            format_v1.CONDITIONAL_TABLE: append_columns(conditioning_table, estimates),
            **{name: pl.concat(tables) for name, tables in sample_tables.items()},
        },
        model=None,
        build_plots=build_plots,
    )
    return FitOutput(output, q, fit)
