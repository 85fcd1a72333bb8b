"""Hamiltonian Monte Carlo, preconditioned by the population of chains."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from ddre_cli.sampling import defaults
from ddre_cli.sampling.kernels.base import Kernel, KernelContext, StepInfo, sample_acceptance
from ddre_cli.sampling.proposals import DifferentiableDensity


def _compute_winsorized_covariance(rows: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "d d"]:
    """Return the second moment of `rows`, with their norms clipped to bound the influence of outliers."""
    norms = np.linalg.norm(rows / (np.median(np.abs(rows), axis=0) + 1e-300), axis=1)
    shrinkage = np.minimum(1, np.quantile(norms, defaults.WINSORIZING_QUANTILE) / (norms + 1e-300))
    rows = np.nan_to_num(rows * shrinkage[:, None])
    return rows.T @ rows / len(rows)


def estimate_position_axes(position: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "d d"]:
    """Return a square root of the robust covariance of the rows of `position`."""
    covariance = _compute_winsorized_covariance(position - np.median(position, axis=0))
    scale = np.sqrt(np.diag(covariance)) + 1e-12 * np.abs(position).mean(axis=0) + 1e-150
    variances, rotation = np.linalg.eigh(covariance / np.outer(scale, scale))
    return scale[:, None] * rotation * np.sqrt(variances.clip(1e-14))


def estimate_preconditioner(
    position: Float[np.ndarray, "n d"], gradient: Float[np.ndarray, "n d"]
) -> Float[np.ndarray, "d d"]:
    """Estimate a square root of the inverse mass matrix.

    The gradients' covariance measures the curvature within a mode. The positions' covariance bounds the scale where
    the gradient vanishes.

    Args:
        position: Samples from the density.
        gradient: The gradient of the log density at each sample.

    Returns:
        A matrix whose columns are the axes of the preconditioned coordinates.
    """
    axes = estimate_position_axes(position)
    curvatures, rotation = np.linalg.eigh(_compute_winsorized_covariance(gradient @ axes).clip(-1e100, 1e100))
    weight = defaults.POSITION_COVARIANCE_WEIGHT
    return axes @ rotation / np.sqrt((1 - weight) * curvatures.clip(0) + weight)


class HMCState(NamedTuple):
    """The chains of `HMCKernel`."""

    position: Float[np.ndarray, "n d"]
    log_prob: Float[np.ndarray, " n"]
    gradient: Float[np.ndarray, "n d"]  # in preconditioned coordinates
    preconditioner: Float[np.ndarray, "d d"]


@dataclass(frozen=True)
class HMCKernel(Kernel[HMCState]):
    """HMC with a fixed number of leapfrog steps, and a step size that is jittered for each chain."""

    step_size: float = defaults.INITIAL_STEP_SIZE
    preconditioner: Float[np.ndarray, "d d"] | None = None  # None makes `init` estimate it from the chains

    def init(self, density: DifferentiableDensity, position: Float[np.ndarray, "n d"]) -> HMCState:
        """Evaluate `density` at `position`, and estimate the preconditioner unless it is fixed."""
        log_prob, gradient = density.log_prob_and_grad(position)
        axes = estimate_preconditioner(position, gradient) if self.preconditioner is None else self.preconditioner
        return HMCState(position, log_prob, gradient @ axes, axes)

    def step(
        self, rng: np.random.Generator, density: DifferentiableDensity, state: HMCState
    ) -> tuple[HMCState, StepInfo]:
        """Integrate one trajectory per chain, and accept or reject its end. See `Kernel.step`."""
        position, log_prob, gradient, axes = state
        jitter = defaults.LOG_STEP_JITTER_SCALE * rng.exponential(size=(len(position), 1))
        step_sizes = self.step_size * np.exp(defaults.MAX_LOG_STEP_JITTER - jitter)
        momentum = rng.standard_normal(position.shape)
        initial_energy = np.vecdot(momentum, momentum) / 2 - log_prob
        for _ in range(defaults.LEAPFROG_STEP_COUNT):
            momentum += step_sizes / 2 * gradient
            position = position + (step_sizes * momentum) @ axes.T
            log_prob, gradient = density.log_prob_and_grad(position)
            gradient = gradient @ axes
            momentum += step_sizes / 2 * gradient
        energy_error = np.vecdot(momentum, momentum) / 2 - log_prob - initial_energy
        is_accepted = sample_acceptance(rng, -energy_error)
        is_divergent = np.isnan(energy_error) | (energy_error > defaults.DIVERGENCE_THRESHOLD)
        next_state = HMCState(
            np.where(is_accepted[:, None], position, state.position),
            np.where(is_accepted, log_prob, state.log_prob),
            np.where(is_accepted[:, None], gradient, state.gradient),
            axes,
        )
        return next_state, StepInfo(float(is_accepted.mean()), int(is_divergent.sum()))

    def adapt(self, info: StepInfo) -> Self:
        """Return the kernel with a step size that brings the acceptance rate in `info` closer to its target."""
        error = info.acceptance_rate - defaults.TARGET_ACCEPTANCE_RATE
        step_size = self.step_size * np.exp(defaults.STEP_SIZE_ADAPTATION_GAIN * error)
        return replace(self, step_size=min(step_size, defaults.MAX_STEP_SIZE))

    def freeze(self, density: DifferentiableDensity, particles: Float[np.ndarray, "n d"]) -> Self:
        """Return the kernel with its preconditioner fixed, as estimated from `particles` of `density`."""
        return replace(self, preconditioner=self.init(density, particles).preconditioner)


def build_kernel(context: KernelContext, previous: Kernel | None) -> Kernel | None:
    """Return the `previous` kernel, which keeps its step size, or a new one, if `context` has a gradient."""
    return (previous or HMCKernel()) if context.has_gradient else None
