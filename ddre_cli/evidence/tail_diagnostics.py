"""Tests for mass far from the known modes and particles, which importance weights cannot reveal."""

import numpy as np
from jaxtyping import Float

from ddre_cli.evidence import thresholds
from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.numerics.student_t_mixture import GAUSSIAN_DOF
from ddre_cli.sampling.importance_sampling import estimate_log_z_importance
from ddre_cli.sampling.proposals import StudentTMixtureProposal


def has_mass_outside_modes(rng: np.random.Generator, density: LogDensity, laplace: StudentTMixtureProposal) -> bool:
    """Test for mass at many times the modes' width, as in a spike-and-slab density, along random rays from the modes.

    Args:
        rng: The source of randomness.
        density: The target.
        laplace: The Laplace approximations at its modes.

    Returns:
        Whether the mass along the rays is significant relative to the modes' mass.
    """
    ray_count = thresholds.TAIL_PROBE_COUNT
    mixture = laplace.mixture
    indices = rng.integers(len(mixture.means), size=ray_count)
    rays = np.linalg.solve(mixture.whiteners[indices], rng.standard_normal((ray_count, density.dim, 1)))[..., 0]
    scales = np.append(1, thresholds.RAY_SCALES)[:, None]
    points = (mixture.means[indices] + scales[:, :, None] * rays).reshape(-1, density.dim)
    log_masses = density.log_prob(points).reshape(len(scales), ray_count) + density.dim * np.log(scales)
    # A ray may enter another mode. There a widened Gaussian is not much smaller than a heavy-tailed Student-t.
    is_near_mode = laplace.with_tails(GAUSSIAN_DOF, 3).log_prob(points) > laplace.with_tails(3).log_prob(points) - 3
    outside_log_masses = np.where(is_near_mode.reshape(log_masses.shape), -np.inf, log_masses)[1:]
    outside_log_mass = estimate_log_z_importance(outside_log_masses).value + np.log(len(scales))
    inside_log_mass = estimate_log_z_importance(log_masses[0]).value
    return bool(outside_log_mass > inside_log_mass - thresholds.MAX_OUTSIDE_LOG_MASS_DEFICIT)


def is_improper(
    rng: np.random.Generator,
    density: LogDensity,
    particles: Float[np.ndarray, "n d"],
    flat_directions: Float[np.ndarray, "k d"],
    probe_count: int,
    max_axis_count: int = thresholds.MAX_STRETCHED_AXIS_COUNT,
) -> bool:
    """Test whether the density is +inf near the particles, or has comparable mass when they are stretched.

    They are stretched along each coordinate axis, flat direction and leading principal axis, and in all directions.

    Args:
        rng: The source of randomness.
        density: The target.
        particles: Samples from the target.
        flat_directions: Unit vectors along which the log density has little curvature.
        probe_count: The number of points that are tested for +inf.
        max_axis_count: The number of coordinate axes that are stretched, widest first.

    Returns:
        Whether the density appears to have an infinite integral.
    """
    center = np.median(particles, axis=0)
    scale = particles.std(axis=0) + 1e-300
    origins = particles[rng.choice(len(particles), probe_count)]
    probes = origins + scale / 2 * rng.standard_normal((probe_count, density.dim))
    if density.is_infinite(probes).mean() > thresholds.MAX_INFINITE_FRACTION:
        return True

    coordinate_axes = np.argsort(-scale)[:max_axis_count, None] == np.arange(density.dim)
    principal_axes = np.linalg.svd(np.nan_to_num((particles - center) / scale), full_matrices=False)[2][:2] * scale
    principal_axes /= np.linalg.norm(principal_axes, axis=1)[:, None]
    directions = np.vstack([coordinate_axes, flat_directions, principal_axes])
    points = particles[rng.choice(len(particles), thresholds.TAIL_PROBE_COUNT)]
    projections = ((points - center) @ directions.T).T[:, :, None] * directions[:, None]
    offsets = np.concatenate([projections, (points - center)[None]])
    stretched_dims = np.append(np.ones(len(directions)), density.dim)
    log_probs = density.log_prob(points)
    for factor, threshold in thresholds.IMPROPER_LOG_MASS_RATIOS.items():
        stretched_points = (points + (factor - 1) * offsets).reshape(-1, density.dim)
        stretched_log_probs = density.log_prob(stretched_points).reshape(len(offsets), len(points))
        log_mass_ratios = stretched_log_probs - log_probs + stretched_dims[:, None] * np.log(factor)
        if np.any(np.mean(log_mass_ratios > threshold, axis=1) >= thresholds.MIN_IMPROPER_FRACTION):
            return True
    return False
