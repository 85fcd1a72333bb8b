"""The particles and the proposals fitted to them, as an immutable state, and the functions that move the particles."""

import logging
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from ddre_cli.evidence import thresholds
from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.sampling.budget import SamplingBudget
from ddre_cli.sampling.kernels.base import Kernel, KernelContext, StepInfo, merge_step_infos, run_kernel
from ddre_cli.sampling.kernels.registry import create_local_kernel, run_sweep
from ddre_cli.sampling.mode_search import ModeSearchResult
from ddre_cli.sampling.proposals import DefensiveMixture, Proposal, StudentTMixtureProposal
from ddre_cli.variational.autoregressive_flow import widen_flow
from ddre_cli.variational.base import Approximation

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AdaptationState:
    """What is known about one target. Each stage returns an updated copy."""

    density: LogDensity
    budget: SamplingBudget
    modes: ModeSearchResult
    particles: Float[np.ndarray, "n d"]  # equally weighted samples from the target, one per chain
    kernels: frozendict[str, Kernel]  # as tuned so far, by registered name; the local kernel is always present
    unimodal_fit: StudentTMixtureProposal  # the best fit with one component
    mixture_fit: StudentTMixtureProposal  # the best fit with any number of components
    flow: Approximation | None = None
    trained_proposals: tuple[tuple[float, Proposal], ...] = ()  # further proposals, each with its mixture weight

    @property
    def particle_count(self) -> int:
        """The number of chains."""
        return len(self.particles)

    @property
    def local_kernel_name(self) -> str:
        """The key in `kernels` of HMC or, for a target without a gradient, of its replacement."""
        return create_local_kernel(has_gradient=self.density.has_gradient)[0]

    def score_fit(self, fit: Proposal) -> float:
        """Return the particles' clipped mean log density under `fit`, which increases as KL(target‖fit) decreases."""
        log_probs = fit.log_prob(self.particles)
        floor = np.median(log_probs) - thresholds.MAX_SCORE_DEFICIT - self.density.dim
        return float(np.mean(np.maximum(log_probs, floor)))

    def build_proposal(self) -> DefensiveMixture:
        """Return a mixture of the fits, every known mode, and a Cauchy distribution whose tails cover them all."""
        dim = self.density.dim
        is_flow_best = self.flow is not None and self.score_fit(self.flow) > self.score_fit(self.mixture_fit)
        mixture_weight = thresholds.SECONDARY_MIXTURE_WEIGHT if is_flow_best else thresholds.BEST_FIT_WEIGHT
        components: list[tuple[float, Proposal]] = [
            (mixture_weight, self.mixture_fit.with_tails(min(float(self.mixture_fit.mixture.dof), 1 + dim))),
            (thresholds.CAUCHY_WEIGHT, self.unimodal_fit.with_tails(1, 1 + 2 / np.sqrt(dim))),
        ]
        if self.flow:
            flow_weight = thresholds.BEST_FIT_WEIGHT if is_flow_best else thresholds.SECONDARY_FLOW_WEIGHT
            components.append((flow_weight, widen_flow(self.flow)))
        if self.modes.laplace and self.modes.laplace is not self.mixture_fit:
            components.append((thresholds.LAPLACE_WEIGHT, self.modes.laplace.with_tails(1 + dim)))
        return DefensiveMixture([*components, *self.trained_proposals])


def apply_local_kernel(rng: np.random.Generator, state: AdaptationState, step_count: int = 1) -> AdaptationState:
    """Move the particles with the state's local kernel.

    Args:
        rng: The source of randomness.
        state: The current state.
        step_count: The number of steps.

    Returns:
        The state with the moved particles and the tuned kernel.
    """
    name = state.local_kernel_name
    run = run_kernel(rng, state.kernels[name], state.density, state.particles, step_count)
    return replace(state, particles=run.position, kernels=state.kernels | {name: run.kernel})


def rejuvenate_particles(
    rng: np.random.Generator, state: AdaptationState, proposal: Proposal, sweep_count: int = 1
) -> tuple[AdaptationState, StepInfo]:
    """Move the particles with every registered kernel.

    Args:
        rng: The source of randomness.
        state: The current state.
        proposal: The proposal for independence Metropolis.
        sweep_count: The number of sweeps over the kernels.

    Returns:
        The state with the moved particles and the tuned kernels, and the kernels' merged diagnostics.
    """
    preconditioner = state.flow.fixed.preconditioner if state.flow else None
    context = KernelContext(proposal, preconditioner, state.density.has_gradient)
    infos = []
    for _ in range(sweep_count):
        particles, runs = run_sweep(rng, state.density, state.particles, context, state.kernels)
        kernels = state.kernels | {name: run.kernel for name, run in runs.items()}
        state = replace(state, particles=particles, kernels=kernels)
        infos += [run.info for run in runs.values()]
        logger.info("Sweep: %s", "; ".join(f"{name} {run.info}" for name, run in runs.items()))
    return state, merge_step_infos(infos)
