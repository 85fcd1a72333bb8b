"""The interface of a Markov kernel, and the loop that runs one."""

from abc import ABC, abstractmethod
from typing import NamedTuple, Protocol, Self

import numpy as np
from jaxtyping import Bool, Float

from ddre_cli.sampling.proposals import DifferentiableDensity, Proposal
from ddre_cli.variational.preconditioner import Preconditioner


class ChainState(Protocol):
    """The chains' positions, with whatever a kernel caches about them."""

    @property
    def position(self) -> Float[np.ndarray, "n d"]:
        """One row per chain."""


class StepInfo(NamedTuple):
    """Diagnostics of one or more steps."""

    acceptance_rate: float
    divergence_count: int = 0
    proposal_log_weights: Float[np.ndarray, " m"] | None = None  # of proposals that are also importance samples

    def __str__(self) -> str:
        return f"acceptance rate {self.acceptance_rate:.2f}, {self.divergence_count} divergences"


class Kernel[State: ChainState](ABC):
    """A Markov transition that leaves a density invariant. Subclasses are frozen dataclasses of its parameters.

    No method modifies the kernel, a state or an array. The only side effect of `step` is to advance `rng`.
    """

    @abstractmethod
    def init(self, density: DifferentiableDensity, position: Float[np.ndarray, "n d"]) -> State:
        """Return the state of chains at `position` that target `density`."""

    @abstractmethod
    def step(self, rng: np.random.Generator, density: DifferentiableDensity, state: State) -> tuple[State, StepInfo]:
        """Advance every chain by one transition.

        Args:
            rng: The source of randomness.
            density: The invariant density, as passed to `init`.
            state: The result of `init` or of the previous step.

        Returns:
            The next state, and the step's diagnostics.
        """

    def adapt(self, info: StepInfo) -> Self:
        """Return the kernel with its parameters tuned to the last step's `info`."""
        return self

    def freeze(self, density: DifferentiableDensity, particles: Float[np.ndarray, "n d"]) -> Self:
        """Return the kernel with any parameter that `init` estimates fixed, from `particles` of `density`."""
        return self


class KernelContext(NamedTuple):
    """The fitted approximations of the target from which a kernel may be built."""

    proposal: Proposal
    flow_preconditioner: Preconditioner | None  # None unless a flow has been fitted
    has_gradient: bool = True  # whether the target's gradient is exact and cheap


class KernelRun(NamedTuple):
    """The result of `run_kernel`."""

    position: Float[np.ndarray, "n d"]
    kernel: Kernel  # after adaptation
    info: StepInfo  # over all steps


def merge_step_infos(infos: list[StepInfo]) -> StepInfo:
    """Return the mean acceptance rate, total divergence count and concatenated log weights of `infos`."""
    log_weights = [info.proposal_log_weights for info in infos if info.proposal_log_weights is not None]
    return StepInfo(
        float(np.mean([info.acceptance_rate for info in infos])),
        sum(info.divergence_count for info in infos),
        np.concatenate(log_weights) if log_weights else None,
    )


def sample_acceptance(rng: np.random.Generator, log_ratio: Float[np.ndarray, " n"]) -> Bool[np.ndarray, " n"]:
    """Accept each proposal with probability min(1, exp(`log_ratio`)), using `rng`. A NaN is rejected."""
    return rng.exponential(size=len(log_ratio)) > -log_ratio


def run_kernel(
    rng: np.random.Generator,
    kernel: Kernel,
    density: DifferentiableDensity,
    position: Float[np.ndarray, "n d"],
    step_count: int = 1,
    *,
    adapt: bool = True,
) -> KernelRun:
    """Run one chain from each row of `position`.

    Args:
        rng: The source of randomness.
        kernel: The transition.
        density: The invariant density.
        position: The initial positions.
        step_count: The number of steps, at least 1.
        adapt: Whether to tune the kernel after each step.

    Returns:
        The final positions, the tuned kernel and the diagnostics.
    """
    state = kernel.init(density, position)
    infos = []
    for _ in range(step_count):
        state, info = kernel.step(rng, density, state)
        infos.append(info)
        if adapt:
            kernel = kernel.adapt(info)
    return KernelRun(state.position, kernel, merge_step_infos(infos))
