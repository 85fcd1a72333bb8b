"""Annealed importance sampling (Neal 2001), forward from a proposal and in reverse from the target."""

import logging
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.sampling.kernels.base import Kernel, merge_step_infos, run_kernel
from ddre_cli.sampling.proposals import DifferentiableDensity, Proposal, compute_log_weights
from ddre_cli.sampling.tempering import TemperedDensity

logger = logging.getLogger(__name__)


class AnnealedChains(NamedTuple):
    """The result of `anneal_chains`."""

    log_weights: Float[np.ndarray, " n"]  # the integral of log p̃ - log q over beta from 0 to 1, in either direction
    position: Float[np.ndarray, "n d"]  # after the last transition


def anneal_chains(
    rng: np.random.Generator,
    kernel: Kernel,
    density: DifferentiableDensity,
    proposal: Proposal,
    position: Float[np.ndarray, "n d"],
    betas: Float[np.ndarray, " t"],
) -> AnnealedChains:
    """Anneal one chain from each row of `position`, in one direction.

    Args:
        rng: The source of randomness.
        kernel: The transition at each intermediate temperature. It is not adapted.
        density: The unnormalized target, at beta = 1.
        proposal: The normalized density at beta = 0.
        position: Samples at `betas[0]`.
        betas: The schedule with both endpoints: from 0 to 1, or from 1 to 0.

    Returns:
        The log weights and the final positions.
    """
    increments = np.abs(np.diff(betas))
    log_weights = increments[0] * compute_log_weights(density, proposal, position)
    infos = []
    for beta, increment in zip(betas[1:-1], increments[1:]):
        position, _, info = run_kernel(rng, kernel, TemperedDensity(proposal, density, beta), position, adapt=False)
        log_weights = log_weights + increment * compute_log_weights(density, proposal, position)
        infos.append(info)
    logger.info("AIS from beta=%d: %d temperatures, %s", betas[0], len(infos), merge_step_infos(infos))
    return AnnealedChains(log_weights, position)


def run_bidirectional_ais(
    rng: np.random.Generator,
    kernel: Kernel,
    density: DifferentiableDensity,
    proposal: Proposal,
    particles: Float[np.ndarray, "n d"],
    temperature_count: int,
) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """Anneal one chain per particle in each direction, along evenly spaced temperatures.

    Args:
        rng: The source of randomness.
        kernel: The transition at each temperature. It is frozen and never adapted, so both directions use the same one.
        density: The unnormalized target.
        proposal: The normalized density from which the forward chains start.
        particles: Samples from the target, from which the reverse chains start.
        temperature_count: The number of intermediate temperatures.

    Returns:
        The forward and the reverse log weights. They can replace log p̃ - log q at samples from the proposal and from
        the target in importance sampling and bridge sampling, and have a lower variance.
    """
    kernel = kernel.freeze(density, particles)
    betas = np.linspace(0, 1, temperature_count + 2)
    forward = anneal_chains(rng, kernel, density, proposal, proposal.sample(rng, len(particles)), betas)
    return forward.log_weights, anneal_chains(rng, kernel, density, proposal, particles, betas[::-1]).log_weights
