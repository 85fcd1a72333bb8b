"""Fits increasingly flexible proposals to samples from a target, until one is close to it."""

import logging
from dataclasses import replace
from functools import partial

import numpy as np
from jaxtyping import Float

from ddre_cli.evidence import thresholds
from ddre_cli.evidence.adaptation_state import AdaptationState, apply_local_kernel, rejuvenate_particles
from ddre_cli.evidence.initial_particles import sample_initial_particles
from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.numerics.mixture_fitting import fit_mixture, select_mixture
from ddre_cli.numerics.student_t_mixture import create_standard_mixture
from ddre_cli.progress import report_progress
from ddre_cli.runtime.threads import warm_up_in_background
from ddre_cli.sampling.bridge_sampling import estimate_log_z_bridge
from ddre_cli.sampling.budget import SamplingBudget, plan_budget
from ddre_cli.sampling.conditional_laplace import fit_conditional_laplace
from ddre_cli.sampling.kernels.base import run_kernel
from ddre_cli.sampling.kernels.noncentered_metropolis import NoncenteredMetropolisKernel
from ddre_cli.sampling.kernels.registry import create_local_kernel
from ddre_cli.sampling.proposals import Proposal, StudentTMixtureProposal, compute_log_weights
from ddre_cli.variational.autoregressive_flow import initialize_flow
from ddre_cli.variational.objectives import fit_likelihood
from ddre_cli.variational.preconditioner import Preconditioner
from ddre_cli.variational.preconditioner_fitting import fit_preconditioner

logger = logging.getLogger(__name__)


def fit_mixture_proposal(
    rng: np.random.Generator, particles: Float[np.ndarray, "n d"], capacity: int
) -> StudentTMixtureProposal:
    """Fit a Student-t mixture by EM, in standardized coordinates.

    Args:
        rng: The source of randomness.
        particles: Samples from the target.
        capacity: The maximum number of components.

    Returns:
        The mixture, in the particles' coordinates.
    """
    center = np.median(particles, axis=0)
    scale = np.mean(np.abs(particles - center), axis=0) + 1e-14 * np.abs(center) + 1e-150
    standardized = (particles - center) / scale
    weights = np.ones(len(particles))
    if capacity == 1:
        initial = create_standard_mixture(particles.shape[1], 30.0)
        mixture = fit_mixture(initial, standardized, weights, steps=20, floor=1e-14).mixture
    else:
        # The chains were duplicated after SMC, so each particle counts as half an observation.
        mixture = select_mixture(rng, standardized, weights / 2, capacity=capacity, floor=1e-10)
    return StudentTMixtureProposal(
        mixture._replace(means=center + scale * mixture.means, whiteners=mixture.whiteners / scale)
    )


def _has_scale_range_grown(
    before: Float[np.ndarray, "n d"], after: Float[np.ndarray, "n d"], preconditioner: Preconditioner
) -> bool:
    """Return whether some scale variable of `preconditioner` has a clearly wider range `after` than `before`."""
    columns = preconditioner.order[preconditioner.find_scale_variables()]
    range_before, range_after = (
        np.ptp(np.quantile(particles[:, columns], [0.005, 0.995], axis=0), axis=0) for particles in (before, after)
    )
    return bool(np.any(range_after > thresholds.MIN_FUNNEL_RANGE_GROWTH * range_before))


def _evaluate_untrained_flow(preconditioner: Preconditioner) -> None:
    rng = np.random.default_rng(0)
    flow = initialize_flow(rng, preconditioner)
    flow.log_prob(flow.sample(rng, 1))


def fit_flow_proposal(rng: np.random.Generator, state: AdaptationState) -> AdaptationState:
    """Fit a flow to the particles by maximum likelihood.

    The flow's preconditioner and the particles improve each other first: non-centered steps move the particles
    further into a funnel, and the preconditioner is refitted to them.

    Args:
        rng: The source of randomness.
        state: The current state.

    Returns:
        The state with the flow and the moved particles.
    """
    no_context = np.zeros((state.particle_count, 0))
    preconditioner = fit_preconditioner(state.particles, no_context)
    warm_up_in_background(partial(_evaluate_untrained_flow, preconditioner))
    for _ in range(thresholds.MAX_FUNNEL_ROUNDS):
        previous_particles = state.particles
        has_scale_variables = len(preconditioner.find_scale_variables()) > 0
        for _ in range(2):
            if has_scale_variables:
                kernel = NoncenteredMetropolisKernel(preconditioner)
                run = run_kernel(rng, kernel, state.density, state.particles, thresholds.FUNNEL_STEP_COUNT)
                state = replace(state, particles=run.position)
            state = apply_local_kernel(rng, state)
        if has_scale_variables:
            preconditioner = fit_preconditioner(state.particles, no_context, preconditioner.order)
        if not _has_scale_range_grown(previous_particles, state.particles, preconditioner):
            break
    samples = np.concatenate([previous_particles, state.particles])
    initial_flow = initialize_flow(rng, preconditioner)
    flow = fit_likelihood(rng, initial_flow, samples, np.zeros((len(samples), 0)), thresholds.FLOW_SCHEDULE)
    logger.info("Flow proposal: %d scale variables", len(preconditioner.find_scale_variables()))
    return replace(state, flow=flow)


def estimate_forward_kl(
    rng: np.random.Generator, state: AdaptationState, fit: Proposal
) -> tuple[AdaptationState, float]:
    """Estimate KL(target‖fit), after a sweep that makes the particles differ from those that it was fitted to.

    Args:
        rng: The source of randomness.
        state: The current state.
        fit: The proposal to evaluate.

    Returns:
        The state after the sweep, and the estimate in nats.
    """
    proposal = state.build_proposal()
    state, info = rejuvenate_particles(rng, state, proposal)
    assert info.proposal_log_weights is not None  # every sweep includes independence Metropolis
    target_log_weights = compute_log_weights(state.density, proposal, state.particles)
    log_z = estimate_log_z_bridge(info.proposal_log_weights, target_log_weights)
    return state, float(np.mean(state.density.log_prob(state.particles))) - state.score_fit(fit) - log_z


def refit_proposals(rng: np.random.Generator, state: AdaptationState, kl_allowance: float = 0.0) -> AdaptationState:
    """Fit a Student-t and, unless it or the Laplace mixture is close to the target, a mixture and a flow.

    Args:
        rng: The source of randomness.
        state: The current state.
        kl_allowance: Nats added to the tolerance at which the simple fits are accepted.

    Returns:
        The state with the new fits and the moved particles.
    """
    student_t = fit_mixture_proposal(rng, state.particles, 1)
    state = replace(state, unimodal_fit=student_t, mixture_fit=student_t)
    state, _ = rejuvenate_particles(rng, state, state.build_proposal())
    laplace_fits = [state.modes.laplace] if state.modes.laplace else []
    unimodal_fit = max([student_t, *(fit for fit in laplace_fits if len(fit.mixture.means) == 1)], key=state.score_fit)
    mixture_fit = max([unimodal_fit, *laplace_fits], key=state.score_fit)
    state = replace(state, unimodal_fit=unimodal_fit, mixture_fit=mixture_fit)
    state, kl = estimate_forward_kl(rng, state, mixture_fit)
    logger.info("Student-t or Laplace proposal: forward KL %.3f", kl)
    if kl < thresholds.FORWARD_KL_TOLERANCE + kl_allowance:
        return state

    if state.density.dim <= thresholds.MAX_MIXTURE_DIMENSION:
        candidate = fit_mixture_proposal(rng, state.particles, thresholds.MIXTURE_CAPACITY)
        state, kl = estimate_forward_kl(rng, state, candidate)
        logger.info("Mixture proposal: forward KL %.3f", kl)
        if (
            kl < thresholds.FORWARD_KL_TOLERANCE
            or state.score_fit(candidate) > state.score_fit(mixture_fit) + thresholds.MIN_MIXTURE_GAIN
        ):
            state = replace(state, mixture_fit=max([mixture_fit, candidate], key=state.score_fit))
    if state.density.dim <= thresholds.MAX_FLOW_DIMENSION:
        state = fit_flow_proposal(rng, state)
        state, _ = rejuvenate_particles(rng, state, state.build_proposal())
    return state


def replace_particles(
    rng: np.random.Generator, state: AdaptationState, points: Float[np.ndarray, "n d"]
) -> AdaptationState:
    """Restart some chains from other points, which may lie in modes that the particles have missed.

    Args:
        rng: The source of randomness.
        state: The current state.
        points: At most one point per chain. Those outside the target's support are ignored.

    Returns:
        The state after the restarted chains have equilibrated.
    """
    points = points[np.isfinite(state.density.log_prob(points))]
    state = replace(state, particles=np.concatenate([points, state.particles[len(points) :]]))
    return rejuvenate_particles(rng, state, state.build_proposal(), thresholds.RESTART_SWEEP_COUNT)[0]


def _add_funnel_proposal(rng: np.random.Generator, state: AdaptationState) -> AdaptationState:
    """If the target has a funnel, add a proposal that covers its neck, and move the particles with it."""
    density = state.density
    if not (density.has_gradient and 1 < density.dim <= thresholds.MAX_GENERAL_DIMENSION):
        return state
    if (proposal := fit_conditional_laplace(rng, density, state.particles)) is None:
        return state
    gain = state.score_fit(proposal) - state.score_fit(state.unimodal_fit)
    logger.info("The conditional Laplace proposal fits the particles %.2f nats better than a Student-t", gain)
    if not gain > -thresholds.MAX_Q_SCORE_DEFICIT:
        return state
    state = replace(state, trained_proposals=(*state.trained_proposals, (thresholds.FUNNEL_WEIGHT, proposal)))
    return rejuvenate_particles(rng, state, state.build_proposal())[0]


def _add_known_points(
    rng: np.random.Generator, state: AdaptationState, points: Float[np.ndarray, "n d"]
) -> AdaptationState:
    """Add a proposal that is fitted to `points`, and restart half of the chains from them."""
    points = rng.permutation(points)[: state.particle_count // 2]
    if len(np.unique(points, axis=0)) > thresholds.MIN_KNOWN_POINTS_PER_DIMENSION * state.density.dim:
        capacity = thresholds.MIXTURE_CAPACITY if state.density.dim <= thresholds.MAX_MIXTURE_DIMENSION else 1
        component = thresholds.KNOWN_POINTS_WEIGHT, fit_mixture_proposal(rng, points, capacity)
        state = replace(state, trained_proposals=(*state.trained_proposals, component))
    return replace_particles(rng, state, points)


def adapt_proposals(
    rng: np.random.Generator,
    density: LogDensity,
    budget: SamplingBudget | None = None,
    known_points: Float[np.ndarray, "n d"] | None = None,
) -> AdaptationState:
    """Sample a target, and fit proposals to the samples.

    Args:
        rng: The source of randomness.
        density: The target.
        budget: The sample counts of this and later stages. By default they are planned from the target's cost.
        known_points: Points in the target's support that start searches and chains. They need not follow the target.

    Returns:
        The particles and proposals.
    """
    budget = budget or plan_budget(density)
    logger.info("Target: %d dimensions, %d array elements per evaluation, %s", density.dim, density.cost, budget)
    report_progress("Finding the target's mass", 0.1)
    modes, particles = sample_initial_particles(rng, density, budget, known_points)
    report_progress("Fitting proposals", 0.35)
    name, kernel = create_local_kernel(has_gradient=density.has_gradient)
    particles, kernel, _ = run_kernel(rng, kernel, density, np.repeat(particles, 2, axis=0))
    student_t = fit_mixture_proposal(rng, particles, 1)
    state = AdaptationState(density, budget, modes, particles, frozendict({name: kernel}), student_t, student_t)
    state = _add_funnel_proposal(rng, state)
    if known_points is not None:
        state = _add_known_points(rng, state, known_points)
    # The sampling error of a fitted covariance costs about this much KL, which training on the ELBO removes.
    covariance_error = density.dim**2 / len(particles) if modes.is_complete else 0.0
    allowance = 0.0 if density.has_gradient else thresholds.GRADIENT_FREE_KL_ALLOWANCE
    return refit_proposals(rng, state, covariance_error + allowance)
