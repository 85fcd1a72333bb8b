"""Checks that the target of annealing is defined near its mass, and has a finite integral."""

import numpy as np

from ddre_cli.discrete import thresholds
from ddre_cli.discrete.densities import GibbsDensity, Positions


def has_undefined_neighbor(rng: np.random.Generator, density: GibbsDensity, positions: Positions) -> bool:
    """Whether `density` is undefined after a change, drawn with `rng`, to one variable of one of `positions`."""
    cardinalities = density.cardinalities
    rows = np.arange(len(positions))
    columns = rng.integers(positions.shape[1], size=len(rows))
    values = positions[rows, columns] + positions.std(axis=0)[columns] * rng.standard_normal(len(rows))
    is_discrete = columns < len(cardinalities)
    values[is_discrete] = rng.integers(cardinalities[columns[is_discrete]])
    neighbors = positions.copy()
    neighbors[rows, columns] = values
    return bool(density.is_undefined(neighbors).any())


def is_improper(rng: np.random.Generator, density: GibbsDensity, positions: Positions) -> bool:
    """Test whether the density fails to decay along a ray, at the discrete values of some position.

    Args:
        rng: The source of the rays.
        density: The target.
        positions: The origins of the rays. Half follow a continuous coordinate, and half the direction in which the
            gradient varies least.

    Returns:
        Whether the density decays more slowly than the reciprocal of the distance along one of them.
    """
    if not (dim := density.continuous_size):
        return False
    count = len(density.cardinalities)
    directions = np.zeros(positions.shape)
    directions[np.arange(len(positions)), count + rng.integers(dim, size=len(positions))] = 1
    if dim < len(positions):
        gradient = density.log_prob_and_grad(positions)[1][:, count:]
        normalized = gradient / (np.abs(gradient).max(axis=1, keepdims=True) + 1e-300)
        directions[::2, count:] = np.linalg.svd(normalized, full_matrices=False)[2][-1]
    directions *= rng.choice([-1, 1], (len(positions), 1)) * max(
        np.median(np.abs(positions[:, count:]), axis=0).max(), 1
    )
    near, far = (positions + distance * directions for distance in thresholds.RAY_DISTANCES)
    near_log_prob = density.log_prob(near)
    is_resolved = (
        density.is_feasible(near) & density.is_feasible(far) & (np.abs(near_log_prob) < thresholds.MAX_RAY_LOG_PROB)
    )
    exponents = (density.log_prob(far) - near_log_prob) / np.diff(np.log(thresholds.RAY_DISTANCES))
    return bool(np.any(is_resolved & (exponents > thresholds.MAX_TAIL_EXPONENT)))
