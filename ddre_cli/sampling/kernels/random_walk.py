"""Random-walk Metropolis, preconditioned by the population of chains. It replaces HMC where there is no gradient."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from ddre_cli.sampling import defaults
from ddre_cli.sampling.kernels.base import Kernel, KernelContext, StepInfo, sample_acceptance
from ddre_cli.sampling.kernels.hmc import estimate_position_axes
from ddre_cli.sampling.proposals import DifferentiableDensity


class RandomWalkState(NamedTuple):
    """The chains of `RandomWalkKernel`."""

    position: Float[np.ndarray, "n d"]
    log_prob: Float[np.ndarray, " n"]
    preconditioner: Float[np.ndarray, "d d"]


@dataclass(frozen=True)
class RandomWalkKernel(Kernel[RandomWalkState]):
    """Each step makes `update_count` Gaussian proposals, with a scale that is jittered for each chain."""

    step_size: float = defaults.RANDOM_WALK_STEP_SIZE  # the expected length of a proposal, in standard deviations
    preconditioner: Float[np.ndarray, "d d"] | None = None  # None makes `init` estimate it from the chains
    update_count: int = defaults.RANDOM_WALK_UPDATE_COUNT

    def init(self, density: DifferentiableDensity, position: Float[np.ndarray, "n d"]) -> RandomWalkState:
        """Evaluate `density` at `position`, and estimate the preconditioner unless it is fixed."""
        axes = estimate_position_axes(position) if self.preconditioner is None else self.preconditioner
        return RandomWalkState(position, density.log_prob(position), axes)

    def step(
        self, rng: np.random.Generator, density: DifferentiableDensity, state: RandomWalkState
    ) -> tuple[RandomWalkState, StepInfo]:
        """Update the chains. See `Kernel.step`."""
        position, log_prob, axes = state
        chain_count, dim = position.shape
        accepted_count = 0
        for _ in range(self.update_count):
            jitter = defaults.MAX_LOG_STEP_JITTER - defaults.LOG_STEP_JITTER_SCALE * rng.exponential(size=chain_count)
            scales = self.step_size / np.sqrt(dim) * np.exp(jitter)
            proposed = position + scales[:, None] * rng.standard_normal(position.shape) @ axes.T
            proposed_log_prob = density.log_prob(proposed)
            is_accepted = sample_acceptance(rng, proposed_log_prob - log_prob)
            position = np.where(is_accepted[:, None], proposed, position)
            log_prob = np.where(is_accepted, proposed_log_prob, log_prob)
            accepted_count += int(is_accepted.sum())
        return RandomWalkState(position, log_prob, axes), StepInfo(accepted_count / (self.update_count * chain_count))

    def adapt(self, info: StepInfo) -> Self:
        """Return the kernel with a step size that brings the acceptance rate in `info` closer to its target."""
        error = info.acceptance_rate - defaults.RANDOM_WALK_ACCEPTANCE_RATE
        return replace(self, step_size=self.step_size * np.exp(defaults.STEP_SIZE_ADAPTATION_GAIN * error))

    def freeze(self, density: DifferentiableDensity, particles: Float[np.ndarray, "n d"]) -> Self:
        """Return the kernel with its preconditioner fixed, as estimated from `particles`."""
        return replace(self, preconditioner=estimate_position_axes(particles))


def build_kernel(context: KernelContext, previous: Kernel | None) -> Kernel | None:
    """Return the `previous` kernel or a new one, unless the target of `context` has a gradient."""
    return None if context.has_gradient else previous or RandomWalkKernel()
