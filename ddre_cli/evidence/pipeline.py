"""The choice between the structured estimator and the general one, and the result if the deadline passes first."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli import limits
from ddre_cli.evidence import thresholds
from ddre_cli.evidence.diagnostics import Evidence, FailureReason
from ddre_cli.evidence.estimator import estimate_evidence
from ddre_cli.evidence.proposal_adaptation import adapt_proposals, replace_particles
from ddre_cli.evidence.variational_fit import fit_family
from ddre_cli.numerics.log_density import DeadlineExceeded, LogDensity
from ddre_cli.numerics.statistics import Estimate
from ddre_cli.sampling.budget import SamplingBudget
from ddre_cli.sampling.importance_sampling import estimate_elbo
from ddre_cli.sampling.lbfgs import maximize_lbfgs
from ddre_cli.sampling.proposals import compute_log_weights
from ddre_cli.variational.base import Approximation
from ddre_cli.variational.objectives import TrainingSettings
lazy from ddre_cli.evidence.structured_estimator import estimate_structured_evidence
lazy from ddre_cli.evidence.structured_fit import fit_structured
lazy from ddre_cli.variational.gaussian import FULL_RANK, initialize_gaussian
lazy from ddre_cli.variational.structured import build_gaussian_frame, initialize_structured

logger = logging.getLogger(__name__)


class FitSettings(NamedTuple):
    """The user's choices for one target."""

    budget: SamplingBudget
    family: str = "auto"  # with an explicit density
    training: TrainingSettings = TrainingSettings()
    known_points: Float[np.ndarray, "n d"] | None = None  # samples that the user already has
    # Takes the trained q, and returns another approximation from whose samples half of the chains restart.
    refine_q: Callable[[Approximation], Approximation] | None = None


class TargetFit(NamedTuple):
    """The result of `fit_target`."""

    q: Approximation
    elbo: Estimate | None
    elbo_curve: Float[np.ndarray, " chunks"]  # empty if q was not trained
    is_improved: bool  # False if training lowered the ELBO, so that q is its initial value
    evidence: Evidence


def _fit_diagonal_gaussian(rng: np.random.Generator, density: LogDensity) -> Approximation:
    """Return a rough q from a few evaluations: a short optimization, and random probes of the curvature there."""
    density = density.limit_batch_size(thresholds.ROUGH_PROBE_COUNT)
    points = density.sample_initial_points(rng, thresholds.BOUND_SAMPLE_COUNT)
    spreads = np.median(np.abs(points - np.median(points, axis=0)), axis=0) + 1e-150
    start = points[[density.log_prob(points).argmax()]]
    mean = maximize_lbfgs(density, start, spreads, thresholds.ROUGH_ITERATION_COUNT)[0][0]
    steps = thresholds.ROUGH_PROBE_STEP * spreads * rng.choice([-1, 1], (thresholds.ROUGH_PROBE_COUNT - 1, density.dim))
    _, gradients = density.log_prob_and_grad(np.vstack([mean, mean + steps]))
    curvatures = np.abs(np.mean((gradients[0] - gradients[1:]) / steps, axis=0))
    return initialize_structured(build_gaussian_frame(mean, (curvatures + spreads**-2) ** -0.5))


def _bound_log_z(
    rng: np.random.Generator, density: LogDensity, q: Approximation | None, reason: FailureReason
) -> TargetFit:
    """Return only lower bounds, which hold for any `q`. They take a few evaluations, which ignore the deadline."""
    logger.info("Fallback: %s, so only a lower bound on log Z is reported", reason.name)
    density = density.with_time_limit(None)
    q = q or _fit_diagonal_gaussian(rng, density)
    samples = q.sample(rng, thresholds.BOUND_SAMPLE_COUNT)
    log_weights = compute_log_weights(density, q, samples)
    evidence = Evidence.create(None, reason, log_weights, samples)
    return TargetFit(q, estimate_elbo(log_weights), np.zeros(0), True, evidence)


def _fit_structured_target(rng: np.random.Generator, density: LogDensity, settings: FitSettings) -> TargetFit | None:
    """Return the structured estimator's result, or None if the general estimator should be tried instead."""
    has_alternative = density.dim <= limits.MAX_DIMENSIONS
    q = None
    try:
        fit = fit_structured(rng, density, settings.training, settings.known_points)
        if fit is None:
            return None if has_alternative else _bound_log_z(rng, density, None, FailureReason.NO_REGULAR_MODE)
        if has_alternative and (fit.has_other_modes or fit.log_weight_variance > thresholds.MAX_PREFERRED_VARIANCE):
            return None
        q = fit.q
        evidence = estimate_structured_evidence(rng, density, fit, settings.budget)
    except DeadlineExceeded:
        return _bound_log_z(rng, density, q, FailureReason.TIME_LIMIT)
    is_final = evidence.failure_reason in (None, FailureReason.IMPROPER_DENSITY) or density.is_past_deadline
    if has_alternative and not is_final:
        return None
    return TargetFit(fit.q, fit.elbo, fit.elbo_curve, fit.is_improved, evidence)


def _fit_general_target(rng: np.random.Generator, density: LogDensity, settings: FitSettings) -> TargetFit:
    q = None
    try:
        state = adapt_proposals(rng, density, settings.budget, settings.known_points)
        q = initialize_gaussian(FULL_RANK, state.unimodal_fit.mixture)
        fit = fit_family(rng, state, settings.family, settings.training)
        q = fit.q
        state = fit.state
        if settings.refine_q:
            state = replace_particles(rng, state, settings.refine_q(q).sample(rng, state.particle_count // 2))
        return TargetFit(q, fit.elbo, fit.elbo_curve, fit.is_improved, estimate_evidence(rng, state))
    except DeadlineExceeded:
        return _bound_log_z(rng, density, q, FailureReason.TIME_LIMIT)


def fit_target(rng: np.random.Generator, density: LogDensity, settings: FitSettings) -> TargetFit:
    """Fit q and estimate log Z. A large or costly target gets the structured estimator first.

    Args:
        rng: The source of randomness.
        density: The target, with its deadline. Above `limits.MAX_DIMENSIONS` it must have a gradient, and the family
            must be "auto" or "structured".
        settings: The user's choices.

    Returns:
        q with its ELBO, and the estimate of log Z or the reason why it is withheld.
    """
    is_large = density.dim > thresholds.MAX_GENERAL_DIMENSION or density.cost > thresholds.MAX_GENERAL_COST
    if density.has_gradient and (settings.family == "structured" or (settings.family == "auto" and is_large)):
        if fit := _fit_structured_target(rng, density, settings):
            return fit
        logger.info("Fallback: the nested Laplace approximation does not describe the target, so using particles")
    return _fit_general_target(rng, density, settings)
