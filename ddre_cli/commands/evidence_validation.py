"""Checks that an estimate of log Z is of the user's density, and not of its rounding errors or NaNs."""

import logging
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.evidence.amortized import RowEvidence
from ddre_cli.evidence.nan_regions import NanRegion, find_nan_region
from ddre_cli.numerics.statistics import ONE_SIDED_95, Estimate
from ddre_cli.sampling.importance_sampling import estimate_log_z_importance
from ddre_cli.targets.diagnostics import depends_on_rounding, sample_vague_prior
from ddre_cli.targets.factory import Problem

logger = logging.getLogger(__name__)

BOUND_TOLERANCE = 0.01  # nats by which an estimate may exceed an upper bound on log Z, beyond its standard errors
BOUND_Z_SCORE = 4  # standard errors by which an estimate may exceed that bound
MISSED_MASS_Z_SCORE = 5  # standard errors by which the estimate from prior samples may exceed log Z
ROUNDING_MESSAGE = (
    "Part of the target's mass is closer to a bound, or larger, than float64 can resolve, "
    "as happens when a density is improper there. Give that variable a proper prior or tighter bounds."
)
IMPOSSIBLE_MESSAGE = (
    "The estimate of log Z is positive, but the evidence of discrete observations is at most 1, "
    "so the log density has lost its precision. Use tighter priors."
)
MISSED_MASS_MESSAGE = (
    "Samples from the prior show more mass than the samplers found, as when a vague prior on a scale makes a funnel. "
    "Use a non-centered form of the model, or a tighter prior on that scale."
)
PRIOR_CONFLICT_MESSAGE = (
    "Most of the posterior is where prior_samples has almost no rows, so the prior there is unknown. "
    "Give more samples, or state the prior under 'parameters'."
)
NAN_ADVICE = "Bound the variables, or write where(condition, value, -inf) for zero density."
TRUNCATING_NAN_MESSAGE = f"The log density is NaN in a region that cuts into the target's mass. {NAN_ADVICE}"
NEGLIGIBLE_NAN_MESSAGE = (
    "The log density is NaN in a region at whose boundary the density is negligible. "
    f"log Z is the integral outside that region. {NAN_ADVICE}"
)


class ValidatedEvidence(NamedTuple):
    """The estimates that remain valid, and a message if any was withheld or needs qualifying."""

    elbo: Estimate | None
    log_z: Estimate | None
    log_z_lower: float
    message: str | None
    prior_se: float | None = None  # the part of the errors that is due to `prior_samples`


def validate_evidence(
    problem: Problem,
    y: Float[np.ndarray, " c"],
    samples: Float[np.ndarray, "n d"],
    elbo: Estimate | None,
    log_z: Estimate | None,
    log_z_lower: float,
) -> ValidatedEvidence:
    """Withhold the estimates that a numerical failure of the log density invalidates.

    Args:
        problem: The target.
        y: The conditioning values.
        samples: Unconstrained points from the target at `y`.
        elbo: The ELBO, if it is finite.
        log_z: The estimate of log Z, unless it is already withheld.
        log_z_lower: The lower confidence bound on log Z.

    Returns:
        The estimates. A miscomputed density invalidates all three. A NaN region or missed mass invalidates only
        `log_z`, since the integral over the rest is a lower bound.
    """
    max_log_z = problem.sites.max_log_z if problem.sites else np.inf
    lower_limits = [
        log_z_lower,
        *(estimate.value - BOUND_Z_SCORE * estimate.se for estimate in (elbo, log_z) if estimate),
    ]
    if any(limit > max_log_z + BOUND_TOLERANCE for limit in lower_limits):
        return ValidatedEvidence(None, None, -np.inf, IMPOSSIBLE_MESSAGE)
    if depends_on_rounding(problem, samples, y):
        return ValidatedEvidence(None, None, -np.inf, ROUNDING_MESSAGE)
    log_z_lower = min(log_z_lower, max_log_z)
    rng = np.random.default_rng(0)
    prior_se = None
    if sampled := problem.sampled_variables:
        if (variance := sampled.estimate_log_z_variance(problem.variables.constrain_points(rng, samples, y))) is None:
            return ValidatedEvidence(None, None, -np.inf, PRIOR_CONFLICT_MESSAGE)
        prior_se = math.sqrt(variance)
        elbo, log_z = (each and Estimate(each.value, math.hypot(each.se, prior_se)) for each in (elbo, log_z))
        log_z_lower = min(log_z_lower, log_z.lower) if log_z else log_z_lower - ONE_SIDED_95 * prior_se
    if log_z and (log_weights := sample_vague_prior(rng, problem, np.median(samples, axis=0), y)) is not None:
        prior_estimate = estimate_log_z_importance(log_weights)
        logger.info("log Z from samples of the vague prior: %.3f ± %.3f", prior_estimate.value, prior_estimate.se)
        tolerance = MISSED_MASS_Z_SCORE * np.hypot(prior_estimate.se, log_z.se) + BOUND_TOLERANCE
        if prior_estimate.value - log_z.value > tolerance:
            return ValidatedEvidence(elbo, None, log_z_lower, MISSED_MASS_MESSAGE)
    region = find_nan_region(rng, problem.density.condition(y), samples)
    if region is NanRegion.TRUNCATING:
        return ValidatedEvidence(elbo, None, log_z_lower, TRUNCATING_NAN_MESSAGE)
    return ValidatedEvidence(
        elbo, log_z, log_z_lower, NEGLIGIBLE_NAN_MESSAGE if region is NanRegion.NEGLIGIBLE else None, prior_se
    )


def validate_row_evidence(
    problem: Problem, y: Float[np.ndarray, " c"], row: RowEvidence
) -> tuple[RowEvidence, str | None]:
    """Apply `validate_evidence` to one row of a conditional target.

    Args:
        problem: The target.
        y: The row's conditioning values.
        row: Its estimates and samples.

    Returns:
        `row` with only its valid estimates, and the message if there is one.
    """
    valid = validate_evidence(problem, y, row.samples, row.elbo, row.log_z, row.log_z_lower)
    return row._replace(elbo=valid.elbo, log_z=valid.log_z, log_z_lower=valid.log_z_lower), valid.message
