"""Training data for a conditional flow: particles at a few anchors, transported to other conditioning values."""

import numpy as np
from jaxtyping import Bool, Float

from ddre_cli.evidence import thresholds
from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.sampling.kernels.base import Kernel, run_kernel
from ddre_cli.sampling.kernels.hmc import HMCKernel
from ddre_cli.variational.context import encode_context


def select_anchors(
    candidates: Float[np.ndarray, "n c"], knots: Float[np.ndarray, "c knots"]
) -> Float[np.ndarray, "anchors c"]:
    """Select a few conditioning values by farthest-point sampling.

    Args:
        candidates: The conditioning values to select from.
        knots: The knots of the context encoding, in which distances are measured.

    Returns:
        Distinct rows of `candidates`.
    """
    candidates = np.unique(candidates, axis=0)
    contexts = encode_context(knots, candidates)
    anchor_count = min(len(candidates), 7 + 2 * candidates.shape[1], thresholds.MAX_ANCHOR_COUNT)
    indices = [0]
    while len(indices) < anchor_count:
        indices.append(int(np.linalg.norm(contexts[:, None] - contexts[indices], axis=2).min(axis=1).argmax()))
    return candidates[indices]


def transport_particles(
    rng: np.random.Generator,
    density: LogDensity,
    anchors: Float[np.ndarray, "anchors c"],
    anchor_particles: Float[np.ndarray, "anchors particles d"],
    y: Float[np.ndarray, "n c"],
    knots: Float[np.ndarray, "c knots"],
    is_integer: Bool[np.ndarray, " c"],
) -> Float[np.ndarray, "n d"]:
    """Take a particle from the nearest anchor, and apply HMC while its conditioning values move to each row of `y`.

    Args:
        rng: The source of randomness.
        density: The conditional target.
        anchors: The conditioning values at which the target has been sampled.
        anchor_particles: Samples from the target at each anchor.
        y: The conditioning values at which samples are needed.
        knots: The knots of the context encoding, in which distances are measured.
        is_integer: The conditioning columns that take only integers.

    Returns:
        One approximate sample from the target at each row of `y`.
    """
    nearest = np.linalg.norm(encode_context(knots, y)[:, None] - encode_context(knots, anchors), axis=2).argmin(axis=1)
    particles = anchor_particles[nearest, rng.integers(anchor_particles.shape[1], size=len(y))]
    mean_offsets = anchor_particles.mean(axis=1) - anchor_particles.mean(axis=(0, 1))
    drift = np.linalg.lstsq(anchors - anchors.mean(axis=0), mean_offsets)[0]
    kernel: Kernel = HMCKernel()
    previous_y = anchors[nearest]
    fractions = np.linspace(0, thresholds.TRANSPORT_END_FRACTION, thresholds.TRANSPORT_STEP_COUNT + 1)[1:].clip(max=1)
    for fraction in fractions:
        current_y = anchors[nearest] + fraction * (y - anchors[nearest])
        current_y = np.where(is_integer, np.round(current_y), current_y)
        conditioned = density.condition(current_y)
        drifted = particles + (current_y - previous_y) @ drift
        is_improved = conditioned.log_prob(drifted) > conditioned.log_prob(particles) + thresholds.MIN_DRIFT_GAIN
        particles, kernel, _ = run_kernel(rng, kernel, conditioned, np.where(is_improved[:, None], drifted, particles))
        previous_y = current_y
    return particles
