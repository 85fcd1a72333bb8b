"""The fit of `ddre elbo` to a single target, and its output."""

from dataclasses import replace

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
from ddre_cli.commands.elbo_metrics import ElboMetrics, ElboTruth
from ddre_cli.commands.elbo_plot_data import build_elbo_plots
from ddre_cli.commands.elbo_predictive import build_predictive_tables
from ddre_cli.commands.elbo_tables import (
    build_evidence_metrics,
    build_samples_table,
    build_variables_table,
)
from ddre_cli.commands.evidence_validation import validate_evidence
from ddre_cli.commands.spec import CommandOutput
from ddre_cli.config.elbo import ElboOptions
from ddre_cli.evidence.implicit_audit import ImplicitFit
from ddre_cli.evidence.pipeline import FitSettings, fit_target
from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.progress import report_progress
from ddre_cli.sampling.budget import plan_budget
from ddre_cli.status import Status
from ddre_cli.storage import format_v1
from ddre_cli.targets.factory import Problem
from ddre_cli.targets.model_data import ConditioningValues
from ddre_cli.variational.base import Approximation
lazy from ddre_cli.commands.elbo_initial_samples import compare_initial_samples, read_initial_samples


def _build_posterior_tables(
    rng: np.random.Generator, problem: Problem, samples: Float[np.ndarray, "n v"], options: ElboOptions
) -> dict[str, pl.DataFrame]:
    names = problem.variables.names
    rows = samples[: options.sample_count]
    return {
        format_v1.SAMPLES_TABLE: pl.DataFrame(dict(zip(names, rows.T))),
        format_v1.VARIABLES_TABLE: build_variables_table(names, samples),
        **(build_predictive_tables(rng, problem, rows) if options.predictive else {}),
    }


def fit_single_target(
    rng: np.random.Generator,
    problem: Problem,
    timed_density: LogDensity,
    conditioning: ConditioningValues,
    options: ElboOptions,
) -> FitOutput:
    """Fit q to one target, and estimate its log Z.

    Args:
        rng: The random source.
        problem: The target.
        timed_density: Its density, with the deadline.
        conditioning: One row, which has no columns.
        options: The keys of the config.
    """
    y = conditioning.rows[0]
    initial = None if options.initial_samples is None else read_initial_samples(rng, options.initial_samples, problem)
    implicit: ImplicitFit | None = None

    def refine_q(explicit_q: Approximation) -> Approximation:
        nonlocal implicit
        implicit = fit_implicit_q(rng, problem, timed_density, conditioning, explicit_q, options)
        return implicit.q

    # The validation and the summaries need the default count, even if fewer samples are written.
    sample_count = max(options.sample_count or 0, get_default_sample_count(problem, conditioning))
    budget = plan_budget(timed_density).require_standard_error(options.target_se)
    is_implicit = options.family == "implicit"
    settings = FitSettings(
        budget._replace(posterior_sample_count=sample_count),
        "flow" if is_implicit else options.family,
        get_explicit_settings(options),
        initial.points if initial else None,
        refine_q if is_implicit else None,
    )
    fit = fit_target(rng, timed_density, settings)
    q = (implicit or fit).q
    evidence = fit.evidence
    report_progress("Validating the estimate", 0.9)
    valid = validate_evidence(problem, y, evidence.samples, fit.elbo, evidence.log_z, evidence.log_z_lower)
    evidence = replace(evidence, log_z=valid.log_z, log_z_lower=valid.log_z_lower)
    samples = problem.variables.constrain_points(rng, evidence.samples, y)

    warnings = [evidence.failure_message, valid.message, warn_about_standard_error([valid.log_z], options)]
    if not fit.is_improved and options.train.get_overrides():
        warnings.insert(0, "Training made q worse, so its initial parameters are kept. Lower train.learning_rate.")
    if valid.log_z and len(samples) < sample_count:
        warnings.append(f"'time_limit' passed after {len(samples):,} posterior samples.")
    if initial:
        warnings += [initial.warning, compare_initial_samples(initial, problem, samples) if valid.log_z else None]
    metrics: ElboMetrics = {
        **build_evidence_metrics(valid.elbo, evidence.log_z, evidence.log_z_lower, evidence.pareto_k),
        "family": q.family.name,
        "dim": q.dim,
    }
    if valid.prior_se is not None:
        metrics["log_z_model_se"] = valid.prior_se
    if evidence.diagnostics:
        metrics["r_hat"] = evidence.diagnostics.r_hat
        metrics["ess"] = round(evidence.diagnostics.effective_sample_size)
    if implicit:
        metrics["elbo_estimate"] = implicit.estimate_elbo(y)
        metrics["restarts"] = implicit.restart_count
        warnings.append(implicit.warning)
    if problem.comparison_metrics:
        metrics["proper_prior"] = problem.comparison_metrics["proper_prior"]
        metrics["observations"] = problem.comparison_metrics["observations"]
    if problem.true_log_z is not None:
        metrics["truth"] = ElboTruth(log_z=problem.true_log_z)
    if valid.log_z:
        tables = _build_posterior_tables(rng, problem, samples, options)
    else:
        table = build_samples_table(problem.variables.names, samples[: options.sample_count], conditioning, y)
        tables = {format_v1.UNRELIABLE_SAMPLES_TABLE: table}
    output = CommandOutput(
        status=Status.OK if valid.log_z else Status.UNRELIABLE,
        metrics=metrics,
        warnings=[warning for warning in warnings if warning],
        tables=tables,
        model=None,
        build_plots=lambda: build_elbo_plots(problem, q, evidence, (implicit or fit).elbo_curve),
    )
    return FitOutput(output, q)
