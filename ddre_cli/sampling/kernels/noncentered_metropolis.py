"""Random-walk Metropolis on one scale variable at a time, in non-centered coordinates.

A step rescales the variables that depend on the scale variable. It can therefore enter a funnel's neck, where HMC in
the model's own coordinates is rejected.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.numerics.batching import EVALUATION_BATCH_SIZE, map_in_batches
from ddre_cli.sampling import defaults
from ddre_cli.sampling.kernels.base import Kernel, KernelContext, StepInfo, sample_acceptance
from ddre_cli.sampling.proposals import DifferentiableDensity
from ddre_cli.variational.preconditioner import Preconditioner


class NoncenteredState(NamedTuple):
    """The chains of `NoncenteredMetropolisKernel`."""

    position: Float[np.ndarray, "n d"]
    whitened: Float[np.ndarray, "n d"]  # the position in non-centered coordinates
    log_prob: Float[np.ndarray, " n"]  # the log density in those coordinates


@dataclass(frozen=True)
class NoncenteredMetropolisKernel(Kernel[NoncenteredState]):
    """`preconditioner` defines the non-centered coordinates. It must be unconditional, and have a scale variable."""

    preconditioner: Preconditioner

    def init(self, density: DifferentiableDensity, position: Float[np.ndarray, "n d"]) -> NoncenteredState:
        """Transform `position` and the value of `density` there to non-centered coordinates."""
        whitened, log_det = self.preconditioner.forward_and_log_det(position, np.zeros((len(position), 0)))
        return NoncenteredState(position, whitened, density.log_prob(position) - log_det)

    def step(
        self, rng: np.random.Generator, density: DifferentiableDensity, state: NoncenteredState
    ) -> tuple[NoncenteredState, StepInfo]:
        """Perturb one randomly chosen scale variable of each chain. See `Kernel.step`."""
        chain_count = len(state.position)
        indices = rng.choice(self.preconditioner.find_scale_variables(), chain_count)
        whitened = state.whitened.copy()
        whitened[np.arange(chain_count), indices] += defaults.NONCENTERED_STEP_SIZE * rng.standard_normal(chain_count)
        position = map_in_batches(
            self.preconditioner.inverse, EVALUATION_BATCH_SIZE, whitened, np.zeros((chain_count, 0))
        )
        log_prob = self.init(density, position).log_prob
        is_accepted = sample_acceptance(rng, log_prob - state.log_prob)
        next_state = NoncenteredState(
            np.where(is_accepted[:, None], position, state.position),
            np.where(is_accepted[:, None], whitened, state.whitened),
            np.where(is_accepted, log_prob, state.log_prob),
        )
        return next_state, StepInfo(float(is_accepted.mean()))


def build_kernel(context: KernelContext, previous: Kernel | None) -> Kernel | None:
    """Return a kernel if the flow of `context` has a scale variable. Nothing is kept from `previous`."""
    preconditioner = context.flow_preconditioner
    if preconditioner is None or not len(preconditioner.find_scale_variables()):
        return None
    return NoncenteredMetropolisKernel(preconditioner)
