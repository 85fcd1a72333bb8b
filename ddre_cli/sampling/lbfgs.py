"""L-BFGS maximization of a log density from many starts at once."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.sampling import defaults
from ddre_cli.sampling.proposals import DifferentiableDensity

STEP_GROWTH_FACTOR = 4  # after an accepted step
BACKTRACKING_DIVISOR = 5  # after a rejected step


class _CurvaturePair(NamedTuple):
    """One entry of the history. A row is zero if its step was rejected or showed no positive curvature."""

    step: Float[np.ndarray, "n d"]
    gradient_change: Float[np.ndarray, "n d"]
    inverse_curvature: Float[np.ndarray, " n"]


def _compute_direction(
    gradient: Float[np.ndarray, "n d"], history: list[_CurvaturePair], initial_scale: Float[np.ndarray, " n"]
) -> Float[np.ndarray, "n d"]:
    """Multiply each row of `gradient` by its inverse Hessian estimate, with the two-loop recursion."""
    direction = gradient.copy()
    coefficients = []
    for step, gradient_change, inverse_curvature in reversed(history):
        coefficients.append(inverse_curvature * np.vecdot(step, direction))
        direction -= coefficients[-1][:, None] * gradient_change
    direction *= initial_scale[:, None]
    for (step, gradient_change, inverse_curvature), coefficient in zip(history, reversed(coefficients)):
        direction += (coefficient - inverse_curvature * np.vecdot(gradient_change, direction))[:, None] * step
    return direction


def maximize_lbfgs(
    density: DifferentiableDensity,
    starts: Float[np.ndarray, "n d"],
    axes: Float[np.ndarray, "*d d"],
    max_iterations: int = defaults.LBFGS_MAX_ITERATIONS,
) -> tuple[Float[np.ndarray, "n d"], Float[np.ndarray, " n"]]:
    """Run L-BFGS from each start.

    Each row backtracks independently, so an iteration costs one evaluation per row. Converged rows are removed.

    Args:
        density: The log density.
        starts: The starting points. One outside the support is returned unchanged.
        axes: The preconditioner, whose columns are the axes of the optimizer's coordinates, or its diagonal.
            A coordinate whose row is zero stays fixed.
        max_iterations: The maximum number of iterations, including rejected steps.

    Returns:
        The final positions and their log densities.
    """
    multiply = np.matmul if axes.ndim == 2 else np.multiply
    position = starts.copy()
    log_prob, gradient = density.log_prob_and_grad(position)
    active = np.flatnonzero(np.isfinite(log_prob))
    gradient = multiply(gradient[active], axes)
    initial_scale = 1 / np.maximum(np.linalg.norm(gradient, axis=1), 1)
    step_size = np.ones(len(active))
    history: list[_CurvaturePair] = []
    for _ in range(max_iterations):
        if not len(active):
            break
        step = step_size[:, None] * _compute_direction(gradient, history, initial_scale)
        predicted_gain = np.vecdot(step, gradient)
        trial = position[active] + multiply(step, axes.T)
        trial_log_prob, trial_gradient = density.log_prob_and_grad(trial)
        trial_gradient = multiply(trial_gradient, axes)
        is_accepted = trial_log_prob >= log_prob[active] + defaults.SUFFICIENT_INCREASE * predicted_gain

        gradient_change = np.where(is_accepted[:, None], gradient - trial_gradient, 0)
        curvature = np.vecdot(step, gradient_change)
        is_concave = curvature > 1e-8 * np.abs(predicted_gain)
        pair = _CurvaturePair(
            np.where(is_concave[:, None], step, 0),
            np.where(is_concave[:, None], gradient_change, 0),
            np.where(is_concave, 1 / curvature, 0),
        )
        history = [*history, pair][-defaults.LBFGS_HISTORY_SIZE :]
        initial_scale = np.where(is_concave, curvature / np.vecdot(gradient_change, gradient_change), initial_scale)
        step_size = np.where(is_accepted, STEP_GROWTH_FACTOR * step_size, step_size / BACKTRACKING_DIVISOR)
        step_size = np.where(is_concave, np.minimum(step_size, 1), step_size)

        position[active[is_accepted]] = trial[is_accepted]
        log_prob[active[is_accepted]] = trial_log_prob[is_accepted]
        gradient[is_accepted] = trial_gradient[is_accepted]
        is_accelerating = is_accepted & ~is_concave & (predicted_gain > 0)
        is_active = (predicted_gain > defaults.CONVERGENCE_TOLERANCE) | is_accelerating
        if is_active.mean() < defaults.MIN_ACTIVE_FRACTION:
            active = active[is_active]
            gradient = gradient[is_active]
            initial_scale = initial_scale[is_active]
            step_size = step_size[is_active]
            history = [_CurvaturePair(*(array[is_active] for array in pair)) for pair in history]
    return position, log_prob
