"""The steps that the fits of a single target and of a conditional one share."""

from typing import NamedTuple

import numpy as np

from ddre_cli.commands.spec import CommandOutput
from ddre_cli.config.elbo import ElboOptions
from ddre_cli.evidence.amortized import (
    AmortizedFit,
    make_conditioning_sampler,
)
from ddre_cli.evidence.implicit_audit import ImplicitFit, fit_implicit
from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.numerics.statistics import Estimate
from ddre_cli.sampling.budget import plan_posterior_sample_count
from ddre_cli.targets.factory import Problem
from ddre_cli.targets.model_data import ConditioningValues
from ddre_cli.targets.prior_predictive import build_reference, find_integer_columns
from ddre_cli.variational.base import Approximation
from ddre_cli.variational.objectives import TrainingSettings


class FitOutput(NamedTuple):
    """The result of either fit."""

    output: CommandOutput  # without the model
    q: Approximation
    amortized_fit: AmortizedFit | None = None


def fit_implicit_q(
    rng: np.random.Generator,
    problem: Problem,
    timed_density: LogDensity,
    conditioning: ConditioningValues,
    explicit_q: Approximation,
    options: ElboOptions,
) -> ImplicitFit:
    """Train the implicit q, which the flow `explicit_q` preconditions and audits.

    Args:
        rng: The random source.
        problem: The target.
        timed_density: Its density, with the deadline.
        conditioning: The given rows.
        explicit_q: A flow that is fitted to the same target.
        options: The keys of the config.
    """
    sampler = make_conditioning_sampler(rng, conditioning.rows, find_integer_columns(problem, conditioning))
    reference = build_reference(rng, problem, conditioning, sampler, options.contrast)
    settings = TrainingSettings(**options.train.get_overrides())

    def sample_before_deadline(count: int) -> np.ndarray:
        timed_density.check_deadline()
        return sampler(count)

    return fit_implicit(rng, problem.density, explicit_q, sample_before_deadline, reference, settings)


def get_explicit_settings(options: ElboOptions) -> TrainingSettings:
    """Return `options.train`, unless q is implicit: it then configures the adversarial training, and not the flow."""
    return TrainingSettings() if options.family == "implicit" else TrainingSettings(**options.train.get_overrides())


def get_default_sample_count(problem: Problem, conditioning: ConditioningValues) -> int:
    """Return the number of posterior samples of `problem` for each row of `conditioning`."""
    cells_per_sample = len(conditioning.rows) * (len(problem.variables.names) + len(conditioning.columns))
    return plan_posterior_sample_count(cells_per_sample)


def warn_about_standard_error(estimates: list[Estimate | None], options: ElboOptions) -> str | None:
    """Return a warning if one of `estimates` has a standard error above `options.target_se`."""
    standard_error = max((estimate.se for estimate in estimates if estimate), default=0)
    if not (options.target_se and standard_error > options.target_se):
        return None
    limit = "'time_limit' or the sample limit" if options.time_limit else "the sample limit"
    return f"log_z_se is {standard_error:.2g}, above target_se={options.target_se:g}: sampling stopped at {limit}."
