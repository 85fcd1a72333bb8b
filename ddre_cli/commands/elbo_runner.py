"""The runner of `ddre elbo` for a continuous target: its inputs, its checks and its saved model."""

from pathlib import Path

import numpy as np

from ddre_cli import limits
from ddre_cli.commands.elbo_model import ElboInputs, encode_elbo_model
from ddre_cli.commands.elbo_predictive import check_predictive
from ddre_cli.commands.spec import CommandOutput, RunContext
from ddre_cli.config.elbo import ElboConfig, ElboOptions
from ddre_cli.config.targets import ModelTarget
from ddre_cli.errors import BadInput
from ddre_cli.limits import enforce_limit
from ddre_cli.paths import compute_digest
from ddre_cli.runtime.precision import use_job_settings
from ddre_cli.targets.diagnostics import require_finite_density
from ddre_cli.targets.factory import Problem, build_problem
from ddre_cli.targets.model_data import ConditioningValues, read_conditioning_values
from ddre_cli.targets.prior_predictive import check_contrast
lazy from ddre_cli.commands.elbo_conditional import fit_conditional_target
lazy from ddre_cli.commands.elbo_single import fit_single_target
lazy from ddre_cli.targets.model_builder import fit_model_prior


def load_elbo_inputs(config: ElboConfig) -> ElboInputs:
    """Build the target that `config` describes."""
    data = getattr(config.target, "data", None)
    data_digests = {data: compute_digest(data)} if isinstance(data, Path) else {}
    conditioning = read_conditioning_values(config.given)
    sampled = None
    if isinstance(config.target, ModelTarget) and config.target.prior_samples is not None:
        sampled = fit_model_prior(np.random.default_rng(config.seed), config.target)
    problem = build_problem(config.target, conditioning, sampled)
    return ElboInputs(problem, conditioning, config.target, data_digests, config.has_in_memory_data)


def _check_options(problem: Problem, conditioning: ConditioningValues, options: ElboOptions) -> None:
    """Raise `BadInput` for an option that does not suit the target."""
    check_contrast(problem, conditioning, options.contrast)
    if options.predictive:
        check_predictive(problem)
    cell_count = (options.sample_count or 0) * len(conditioning.rows) * len(problem.variables.names)
    enforce_limit(cell_count, limits.MAX_SAMPLE_CELLS, "sample_count: cells of samples.csv", "Reduce it.")
    density = problem.density
    if not density.has_gradient:
        advice = "Write the function with jax.numpy."
        enforce_limit(density.dim, limits.MAX_DIMENSIONS, "target: dimensions without a gradient", advice)
        if options.family == "implicit" or options.train.get_overrides():
            raise BadInput(f"'train' and family: implicit require a target that JAX can differentiate. {advice}")
    if conditioning.columns or options.family not in ("auto", "structured"):
        cause = "'given'" if conditioning.columns else f"family: {options.family}"
        enforce_limit(density.dim, limits.MAX_DIMENSIONS, f"target: dimensions with {cause}", "Remove that key.")


def run_elbo(inputs: ElboInputs, options: ElboOptions, context: RunContext) -> CommandOutput:
    """Fit q to a target, and estimate log Z.

    Args:
        inputs: The target.
        options: The keys of the config, except the target.
        context: The random generator, and the files that user code read.

    Returns:
        The metrics, tables, model and plots.

    Raises:
        BadInput: If the log density is nowhere finite, or an option does not suit the target.
        RunFailed: If `options.time_limit` passes before a conditional q is fitted.
    """
    problem = inputs.problem
    conditioning = inputs.conditioning
    timed_density = problem.density.with_time_limit(options.time_limit)
    _check_options(problem, conditioning, options)
    for y in np.unique(conditioning.rows, axis=0) if conditioning.columns else conditioning.rows:
        require_finite_density(context.rng, problem, y)
    run_fit = fit_conditional_target if conditioning.columns else fit_single_target
    output, q, amortized_fit = run_fit(context.rng, problem, timed_density, conditioning, options)
    prior_warning = problem.sampled_variables and problem.sampled_variables.warning
    return output._replace(
        warnings=[prior_warning, *output.warnings] if prior_warning else output.warnings,
        model=encode_elbo_model(inputs, q, amortized_fit, options.seed, context.code_inputs),
        build_plots=use_job_settings()(output.build_plots),
    )
