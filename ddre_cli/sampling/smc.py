"""Sequential Monte Carlo with adaptive tempering, from a base that can be sampled to the target."""

import logging
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.sampling import defaults
from ddre_cli.sampling.importance_sampling import compute_ess_fraction, estimate_log_z_importance, resample_systematic
from ddre_cli.sampling.kernels.base import Kernel, merge_step_infos, run_kernel
from ddre_cli.sampling.proposals import DifferentiableDensity, Proposal, compute_log_weights
from ddre_cli.sampling.tempering import TemperedDensity

logger = logging.getLogger(__name__)


class SMCResult(NamedTuple):
    """The result of `run_tempered_smc`."""

    particles: Float[np.ndarray, "n d"]  # equally weighted
    log_z: float  # a diagnostic: it has no standard error, and is far less precise than bridge sampling
    betas: tuple[float, ...] = ()  # the adapted schedule, from 0 to 1; empty if tempering stopped early


def find_beta_increment(log_weights: Float[np.ndarray, " n"], max_increment: float) -> float:
    """Return the largest increment, up to `max_increment`, by which `log_weights` can be scaled at the target ESS."""
    log_weights = log_weights[np.isfinite(log_weights)]

    def meets_target(increment: float) -> bool:
        return compute_ess_fraction(increment * log_weights) >= defaults.TARGET_ESS_FRACTION

    if meets_target(max_increment):
        return max_increment
    log_high = np.log(max_increment)
    log_low = log_high - defaults.LOG_INCREMENT_SEARCH_RANGE
    for _ in range(defaults.INCREMENT_BISECTION_COUNT):
        log_middle = (log_low + log_high) / 2
        if meets_target(np.exp(log_middle)):
            log_low = log_middle
        else:
            log_high = log_middle
    return float(np.exp(log_low))


def _sample_base(
    rng: np.random.Generator, density: DifferentiableDensity, base: Proposal, particle_count: int
) -> Float[np.ndarray, "n d"]:
    """Return at least `particle_count` samples from `base`, and more if few are in the support of `density`."""
    samples = base.sample(rng, particle_count)
    for _ in range(defaults.MAX_SUPPORT_SEARCH_COUNT):
        if np.isfinite(density.log_prob(samples)).sum() >= defaults.MIN_SUPPORTED_FRACTION * particle_count:
            break
        samples = np.concatenate([samples, base.sample(rng, 4 * particle_count)])
    if len(samples) > particle_count:
        logger.info("Fallback: the target is zero over most of the base, so SMC starts from %d samples", len(samples))
    return samples


def run_tempered_smc(
    rng: np.random.Generator, kernel: Kernel, density: DifferentiableDensity, base: Proposal, particle_count: int
) -> SMCResult:
    """Reweight, resample and move particles through tempered densities until they follow the target.

    Args:
        rng: The source of randomness.
        kernel: The transition at each temperature. It is adapted after each step.
        density: The unnormalized target.
        base: The normalized density at β = 0.
        particle_count: The number of particles.

    Returns:
        The particles and an estimate of log Z. If no sample is in the target's support, the particles follow the base
        and the estimate is -inf.
    """
    particles = _sample_base(rng, density, base, particle_count)
    beta = 0.0
    betas = [beta]
    log_z = 0.0
    infos = []
    for temperature_count in range(1, defaults.MAX_TEMPERATURE_COUNT + 1):
        log_weights = compute_log_weights(density, base, particles)
        if not np.isfinite(log_weights).any():
            logger.info("Fallback: no SMC particle has a finite weight at beta=%.3g, so tempering stops", beta)
            return SMCResult(particles[:particle_count], -np.inf)
        if temperature_count < defaults.MAX_TEMPERATURE_COUNT:
            increment = find_beta_increment(log_weights, 1 - beta)
        else:
            logger.info("Fallback: SMC has used %d temperatures, so beta goes from %.3g to 1", temperature_count, beta)
            increment = 1 - beta
        beta += increment
        betas.append(beta)
        log_z += estimate_log_z_importance(increment * log_weights).value
        particles = particles[resample_systematic(rng, increment * log_weights, particle_count)]
        is_final = beta > 1 - 1e-9
        tempered = density if is_final else TemperedDensity(base, density, beta)
        particles, kernel, info = run_kernel(rng, kernel, tempered, particles, defaults.SMC_STEP_COUNT)
        infos.append(info)
        if is_final:
            break
    logger.info(
        "SMC: %d particles, %d temperatures, log Z %.3f, %s", particle_count, len(infos), log_z, merge_step_infos(infos)
    )
    return SMCResult(particles, log_z, tuple(betas))
