"""Metropolis–Hastings with proposals that are independent of the chain. It corrects the relative weights of modes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.sampling import defaults
from ddre_cli.sampling.kernels.base import Kernel, KernelContext, StepInfo, sample_acceptance
from ddre_cli.sampling.proposals import DifferentiableDensity, Proposal, compute_log_weights


class IndependenceState(NamedTuple):
    """The chains of `IndependenceMetropolisKernel`."""

    position: Float[np.ndarray, "n d"]
    log_weight: Float[np.ndarray, " n"]  # log density minus the proposal's log density


@dataclass(frozen=True)
class IndependenceMetropolisKernel(Kernel[IndependenceState]):
    """Each step makes `update_count` successive updates with samples from `proposal`."""

    proposal: Proposal
    update_count: int = defaults.INDEPENDENCE_UPDATE_COUNT

    def init(self, density: DifferentiableDensity, position: Float[np.ndarray, "n d"]) -> IndependenceState:
        """Compute the importance weight of each row of `position` under `density`."""
        return IndependenceState(position, compute_log_weights(density, self.proposal, position))

    def step(
        self, rng: np.random.Generator, density: DifferentiableDensity, state: IndependenceState
    ) -> tuple[IndependenceState, StepInfo]:
        """Update the chains, and report the log weights of all proposals. See `Kernel.step`."""
        position, log_weight = state
        samples = self.proposal.sample(rng, self.update_count * len(position))
        log_weights = compute_log_weights(density, self.proposal, samples)
        accepted_count = 0
        for proposed, proposed_log_weight in zip(
            np.split(samples, self.update_count), np.split(log_weights, self.update_count)
        ):
            is_accepted = sample_acceptance(rng, proposed_log_weight - log_weight)
            position = np.where(is_accepted[:, None], proposed, position)
            log_weight = np.where(is_accepted, proposed_log_weight, log_weight)
            accepted_count += int(is_accepted.sum())
        info = StepInfo(accepted_count / len(samples), proposal_log_weights=log_weights)
        return IndependenceState(position, log_weight), info


def build_kernel(context: KernelContext, previous: Kernel | None) -> Kernel:
    """Return a kernel for the proposal of `context`. Nothing is kept from `previous`."""
    return IndependenceMetropolisKernel(context.proposal)
