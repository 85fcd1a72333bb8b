"""HMC for a density that is close to the standard normal, whose part of the dynamics is integrated exactly.

The energy error then comes only from the remainder, so the step count does not grow with the dimension (Shahbaba et
al. 2014).
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from ddre_cli.sampling import defaults
from ddre_cli.sampling.kernels.base import Kernel, StepInfo, sample_acceptance
from ddre_cli.sampling.proposals import DifferentiableDensity


class SplitHMCState(NamedTuple):
    """The chains of `SplitHMCKernel`."""

    position: Float[np.ndarray, "n d"]
    log_prob: Float[np.ndarray, " n"]
    gradient: Float[np.ndarray, "n d"]


@dataclass(frozen=True)
class SplitHMCKernel(Kernel[SplitHMCState]):
    """Each trajectory lasts about a quarter of the normal's period, after which a position is independent."""

    step_count: int = 1

    def init(self, density: DifferentiableDensity, position: Float[np.ndarray, "n d"]) -> SplitHMCState:
        """Evaluate `density` at `position`."""
        return SplitHMCState(position, *density.log_prob_and_grad(position))

    def step(
        self, rng: np.random.Generator, density: DifferentiableDensity, state: SplitHMCState
    ) -> tuple[SplitHMCState, StepInfo]:
        """Integrate one trajectory per chain, and accept or reject its end. See `Kernel.step`."""
        position, log_prob, gradient = state
        angles = np.pi / 2 / self.step_count * rng.uniform(*defaults.SPLIT_ANGLE_RANGE, (len(position), 1))
        momentum = rng.standard_normal(position.shape)
        initial_energy = np.vecdot(momentum, momentum) / 2 - log_prob
        for index in range(self.step_count):
            momentum += (angles if index else angles / 2) * (gradient + position)
            rotated = np.cos(angles) * position + np.sin(angles) * momentum
            momentum = np.cos(angles) * momentum - np.sin(angles) * position
            position = rotated
            log_prob, gradient = density.log_prob_and_grad(position)
        momentum += angles / 2 * (gradient + position)
        energy_error = np.vecdot(momentum, momentum) / 2 - log_prob - initial_energy
        is_accepted = sample_acceptance(rng, -energy_error)
        next_state = SplitHMCState(
            np.where(is_accepted[:, None], position, state.position),
            np.where(is_accepted, log_prob, state.log_prob),
            np.where(is_accepted[:, None], gradient, state.gradient),
        )
        divergence_count = int(np.sum(~(energy_error < defaults.DIVERGENCE_THRESHOLD)))
        return next_state, StepInfo(float(is_accepted.mean()), divergence_count)

    def adapt(self, info: StepInfo) -> Self:
        """Return the kernel with more steps, if the acceptance rate in `info` is too low."""
        if info.acceptance_rate >= defaults.MIN_SPLIT_ACCEPTANCE_RATE:
            return self
        return replace(self, step_count=min(math.ceil(1.5 * self.step_count), defaults.MAX_SPLIT_STEP_COUNT))
