"""Checks of a problem's log density: that it is finite somewhere, and that rounding and vague priors do not bias it."""

import logging
import math
from dataclasses import replace
from functools import partial

import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float

from ddre_cli.errors import BadInput
from ddre_cli.numerics.batching import map_in_batches
from ddre_cli.numerics.log_density import evaluate_rows
from ddre_cli.sampling.budget import plan_budget
from ddre_cli.targets import thresholds
from ddre_cli.targets.factory import Problem

logger = logging.getLogger(__name__)


def require_finite_density(rng: np.random.Generator, problem: Problem, y: Float[np.ndarray, "c"]) -> None:
    """Search the initial points for one with a finite log density.

    Args:
        rng: The source of the initial points.
        problem: The target.
        y: The conditioning values.

    Raises:
        BadInput: If there is none. For a model, the message names the site that has zero density.
    """
    density = problem.density.condition(y)
    probe_count = plan_budget(density).probe_count
    for _ in range(min(thresholds.MAX_SEARCH_POINT_COUNT // probe_count, thresholds.MAX_SEARCH_BATCH_COUNT)):
        points = density.sample_initial_points(rng, probe_count)
        if np.isfinite(density.log_prob(points)).any():
            return
    points = points[: thresholds.EXPLAINED_POINT_COUNT]
    cause = problem.sites.explain_zero_density(problem.constants, points, y) if problem.sites else None
    cause = cause or "the log_density is NaN or infinite at every initial point. Check it, and the variables' bounds"
    row_description = f" for the given row {y.tolist()}" if len(y) else ""
    raise BadInput(f"target: {cause}{row_description}.")


def sample_vague_prior(
    rng: np.random.Generator, problem: Problem, u: Float[np.ndarray, "d"], y: Float[np.ndarray, "c"]
) -> Float[np.ndarray, "n"] | None:
    """Evaluate the likelihood at samples from the prior, if a vague prior can put mass in a funnel that samplers miss.

    Args:
        rng: The source of the samples.
        problem: The target.
        u: A typical unconstrained point.
        y: The conditioning values.

    Returns:
        Log importance weights for Z; or None if no prior is vague, or the prior cannot be sampled.
    """
    sites = problem.sites
    if not (sites and sites.has_proper_prior and sites.continuous_size > 1):
        return None
    if not any(latent.is_log_space for latent in sites.latents.values()):
        return None
    if not evaluate_rows(Partial(sites.has_vague_prior, problem.constants), u[None], y[None])[0]:
        return None
    batch_size = problem.density.batch_size
    seeds = rng.integers(2**62, size=thresholds.PRIOR_BATCH_COUNT * plan_budget(problem.density).probe_count)
    logger.info("A prior is vague: checking log Z against %d samples from the prior", len(seeds))
    evaluate_batch = partial(evaluate_rows, Partial(sites.sample_log_likelihood, problem.constants))
    try:
        log_likelihoods = map_in_batches(evaluate_batch, batch_size, seeds, np.broadcast_to(y, (len(seeds), len(y))))
    except NotImplementedError:
        logger.info("Fallback: a prior has no sampler, so the check for missed mass is skipped")
        return None
    return np.where(np.isfinite(log_likelihoods), log_likelihoods, -np.inf)


def depends_on_rounding(problem: Problem, u: Float[np.ndarray, "n d"], y: Float[np.ndarray, "c"]) -> bool:
    """Test whether values that overflow or round onto a bound affect the density.

    Args:
        problem: The target.
        u: Unconstrained samples from it.
        y: The conditioning values.

    Returns:
        Whether they affect more than `thresholds.ROUNDING_TOLERANCE` of the mass.
    """
    is_extreme = np.abs(u) > thresholds.MIN_SATURATING_COORDINATE
    if not (sites := problem.sites) or not is_extreme.any():
        return False
    # A prior in log space is exact there, so only a change in the rest of the model matters.
    if any(latent.is_log_space and is_extreme[:, latent.indices].any() for latent in sites.latents.values()):
        exact = problem.density.condition(y)
        coarse = replace(exact, log_density=Partial(sites.compute_coarse_log_density, problem.constants))
        mean_change = np.fmin(np.abs(exact.log_prob(u) - coarse.log_prob(u)), 1).mean()
        logger.info("Coarser saturation changes the log density by %.2g nats on average", mean_change)
        if mean_change > thresholds.ROUNDING_TOLERANCE:
            return True
    is_checked = [
        name in sites.latents and not sites.latents[name].is_log_space
        for name, shape in sites.shapes.items()
        for _ in range(math.prod(shape))
    ]
    values = problem.variables.constrain_points(np.random.default_rng(0), u, y)
    perturbed = problem.variables.constrain_points(np.random.default_rng(0), thresholds.PERTURBATION_FACTOR * u, y)
    limit = thresholds.MAX_RESOLVED_MAGNITUDE
    is_saturated = (values == perturbed) | (np.abs(values) > limit) | (np.abs(values) < 1 / limit)
    saturated_fraction = is_saturated[:, is_checked & (np.ptp(values, axis=0) > 0)].any(axis=1).mean()
    logger.info("The fraction of samples with a saturated value is %.2g", saturated_fraction)
    return bool(saturated_fraction > thresholds.ROUNDING_TOLERANCE)
