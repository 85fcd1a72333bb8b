"""The Laplace approximation at a mode."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float

from ddre_cli.sampling import defaults
from ddre_cli.sampling.proposals import DifferentiableDensity

LINE_SEARCH_STEP_SIZES = 0.5 ** np.arange(-1, 14)  # multiples of the Newton step, evaluated in one batch


@dataclass(frozen=True)
class Mode:
    """A local optimum of a log density, and the Gaussian that matches its curvature."""

    position: Float[np.ndarray, " d"]
    log_prob: float
    axes: Float[np.ndarray, "d d"]  # a square root of the covariance; each column is one standard deviation long
    is_regular: bool  # whether it is a maximum whose curvature describes its neighborhood

    @cached_property
    def log_mass(self) -> float:
        """The Laplace estimate of the mode's log mass, without the constant (d/2) log 2π."""
        return float(self.log_prob + np.linalg.slogdet(self.axes)[1])


def _has_gaussian_width(
    density: DifferentiableDensity, position: Float[np.ndarray, " d"], log_prob: float, axes: Float[np.ndarray, "d d"]
) -> bool:
    """Return whether `density` drops from `log_prob` at `position` by a plausible amount along each of `axes`."""
    neighbor_log_probs, _ = density.log_prob_and_grad(np.vstack([position + axes.T, position - axes.T]))
    drops = log_prob - neighbor_log_probs.reshape(2, -1).max(axis=0)  # a bound or a skew may truncate one side
    return bool(drops.min() > defaults.MIN_LOG_PROB_DROP and drops.max() < defaults.MAX_LOG_PROB_DROP)


def fit_laplace_approximation(
    density: DifferentiableDensity,
    position: Float[np.ndarray, " d"],
    max_iterations: int = defaults.NEWTON_MAX_ITERATIONS,
) -> Mode:
    """Maximize a log density by Newton's method, with the Hessian from central differences of the gradient.

    Args:
        density: The log density.
        position: The starting point.
        max_iterations: The maximum number of Newton steps.

    Returns:
        The mode, which is not regular if the method did not converge.
    """
    dim = len(position)
    delta = defaults.FINITE_DIFFERENCE_STEP
    axes = np.diag(0.01 * (np.abs(position) + 1))
    for _ in range(max_iterations):
        stencil = np.vstack([position, position + delta * axes.T, position - delta * axes.T])
        log_probs, gradients = density.log_prob_and_grad(stencil)
        log_prob = log_probs[0]
        precision = (gradients[1 + dim :] - gradients[1 : 1 + dim]) @ axes / (2 * delta)
        curvatures, rotation = np.linalg.eigh(np.nan_to_num(precision + precision.T).clip(-1e100, 1e100) / 2)
        axes = axes @ rotation / np.sqrt(np.abs(curvatures).clip(1e-6))
        gradient = gradients[0] @ axes
        if (
            gradient @ gradient < defaults.CONVERGENCE_TOLERANCE
            and np.abs(np.log(np.abs(curvatures))).max() < defaults.MAX_LOG_CURVATURE_CHANGE
        ):
            is_regular = bool(curvatures.min() > 0) and _has_gaussian_width(density, position, log_prob, axes)
            return Mode(position, log_prob, axes, is_regular)
        candidates = position + LINE_SEARCH_STEP_SIZES[:, None] * (axes @ gradient)
        candidate_log_probs, _ = density.log_prob_and_grad(candidates)
        if candidate_log_probs.max() > log_prob:
            position = candidates[candidate_log_probs.argmax()]
    return Mode(position, log_prob, axes, False)
