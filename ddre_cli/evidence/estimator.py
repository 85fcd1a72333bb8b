"""Estimates log Z by bridge sampling, checks it against importance sampling, and escalates while they disagree."""

import logging
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.evidence import thresholds
from ddre_cli.evidence.adaptation_state import AdaptationState, apply_local_kernel, rejuvenate_particles
from ddre_cli.evidence.diagnostics import (
    Evidence,
    EvidenceDiagnostics,
    FailureReason,
    compare_bridge_and_importance,
    count_required_samples,
    log_diagnostics,
)
from ddre_cli.evidence.proposal_adaptation import adapt_proposals, refit_proposals
from ddre_cli.evidence.tail_diagnostics import is_improper
from ddre_cli.numerics.log_density import DeadlineExceeded
from ddre_cli.progress import report_progress
from ddre_cli.sampling.ais import run_bidirectional_ais
from ddre_cli.sampling.budget import MAX_SAMPLE_ELEMENTS, POSTERIOR_SAMPLE_COUNT
from ddre_cli.sampling.importance_sampling import compute_ess_fraction, estimate_pareto_k, resample_systematic
from ddre_cli.sampling.proposals import Proposal, compute_log_weights

logger = logging.getLogger(__name__)


class _Attempt(NamedTuple):
    state: AdaptationState
    diagnostics: EvidenceDiagnostics
    log_weights: Float[np.ndarray, " n"]
    samples: Float[np.ndarray, "m d"] | None  # the first importance samples, as many as fit in memory; None for AIS


def _sample_proposal(
    rng: np.random.Generator, state: AdaptationState, proposal: Proposal
) -> tuple[Float[np.ndarray, "m d"], Float[np.ndarray, " n"]]:
    """Return the first samples and all the log weights, for the standard error of the budget or until the deadline."""
    budget = state.budget
    pilot_samples = proposal.sample(rng, budget.sample_count)
    pilot_log_weights = compute_log_weights(state.density, proposal, pilot_samples)
    count = int(min(count_required_samples(pilot_log_weights, budget), budget.max_sample_count))
    if budget.posterior_sample_count > POSTERIOR_SAMPLE_COUNT or not state.density.has_gradient:
        count = max(count, thresholds.SAMPLES_PER_POSTERIOR_SAMPLE * budget.posterior_sample_count)
    if count <= len(pilot_samples):
        return pilot_samples, pilot_log_weights
    # The pilot chose `count`, so reusing it would bias the mean.
    chunk_size = thresholds.CHUNK_SIZE_FACTOR * budget.sample_count
    samples = []
    log_weights: list[np.ndarray] = []
    with suppress(DeadlineExceeded):
        for start in range(0, count, chunk_size):
            report_progress("Estimating log Z", 0.75 + 0.1 * start / count)
            chunk = proposal.sample(rng, min(chunk_size, count - start))
            log_weights.append(compute_log_weights(state.density, proposal, chunk))
            if start < max(MAX_SAMPLE_ELEMENTS / state.density.dim, budget.posterior_sample_count):
                samples.append(chunk)
    return (np.concatenate(samples), np.concatenate(log_weights)) if samples else (pilot_samples, pilot_log_weights)


def _run_direct_attempt(rng: np.random.Generator, state: AdaptationState) -> _Attempt:
    """Estimate log Z with as many samples from the proposal of `state` as the target standard error needs."""
    proposal = state.build_proposal()
    state = apply_local_kernel(rng, state, thresholds.DECORRELATION_STEP_COUNT)
    draws = []
    for _ in range(thresholds.BRIDGE_SWEEP_COUNT):
        state, _ = rejuvenate_particles(rng, state, proposal)
        draws.append(np.column_stack([compute_log_weights(state.density, proposal, state.particles), state.particles]))
    samples, log_weights = _sample_proposal(rng, state, proposal)
    diagnostics = compare_bridge_and_importance(log_weights, np.array(draws)[..., 0], np.array(draws))
    log_diagnostics(diagnostics, len(log_weights))
    return _Attempt(state, diagnostics, log_weights, samples)


def _run_annealed_attempt(rng: np.random.Generator, state: AdaptationState, temperature_count: int) -> _Attempt:
    """Estimate log Z by AIS between the proposal and the particles of `state`."""
    kernel = state.kernels[state.local_kernel_name]
    forward_log_weights, reverse_log_weights = run_bidirectional_ais(
        rng, kernel, state.density, state.build_proposal(), state.particles, temperature_count
    )
    diagnostics = compare_bridge_and_importance(forward_log_weights, reverse_log_weights[None], state.particles[None])
    log_diagnostics(diagnostics, len(forward_log_weights))
    return _Attempt(state, diagnostics._replace(temperature_count=temperature_count), forward_log_weights, None)


def _compute_interdecile_range(particles: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " d"]:
    return np.ptp(np.quantile(particles, [0.1, 0.9], axis=0), axis=0)


def _run_escalated_attempt(rng: np.random.Generator, state: AdaptationState, temperature_count: int) -> _Attempt:
    """Move the particles further, then use AIS or, if `temperature_count` is 0, refitted proposals."""
    initial_range = _compute_interdecile_range(state.particles)
    state, _ = rejuvenate_particles(rng, state, state.build_proposal(), thresholds.ESCALATION_SWEEP_COUNT)
    if temperature_count:
        attempt = _run_annealed_attempt(rng, state, temperature_count)
    else:
        attempt = _run_direct_attempt(rng, refit_proposals(rng, state))
    final_range = _compute_interdecile_range(attempt.state.particles)
    is_spreading = bool(np.any(final_range > thresholds.MAX_SPREAD_GROWTH * initial_range))
    return attempt._replace(diagnostics=attempt.diagnostics._replace(is_spreading=is_spreading))


def _run_confirmation_attempt(rng: np.random.Generator, previous: _Attempt) -> _Attempt:
    """Repeat the search and the fits from the start, and estimate log Z again with both runs' proposals and chains.

    Half of the repeats descend from each run. The result is final, so it is not selected for a small standard error.
    """
    first = previous.state
    second = adapt_proposals(rng, first.density, first.budget)
    half = first.particle_count // 2
    state = replace(
        first,
        particles=np.concatenate([first.particles[:half], second.particles[half:]]),
        modes=first.modes._replace(has_missed_modes=first.modes.has_missed_modes or second.modes.has_missed_modes),
        trained_proposals=(*first.trained_proposals, (thresholds.SECOND_RUN_WEIGHT, second.build_proposal())),
    )
    state, _ = rejuvenate_particles(rng, state, state.build_proposal(), thresholds.RESTART_SWEEP_COUNT)
    if temperature_count := previous.diagnostics.temperature_count:
        return _run_annealed_attempt(rng, state, temperature_count)
    return _run_direct_attempt(rng, state)


def _run_restarted_attempt(rng: np.random.Generator, previous: _Attempt) -> _Attempt:
    """Start again, with the heaviest importance samples of `previous` among the starts of the mode search."""
    assert previous.samples is not None
    heaviest = np.argsort(-previous.log_weights[: len(previous.samples)])[: thresholds.HEAVY_SAMPLE_COUNT]
    state = previous.state
    points = np.concatenate([previous.samples[heaviest], state.particles[:: state.particle_count // len(heaviest)]])
    return _run_direct_attempt(rng, adapt_proposals(rng, state.density, state.budget, points))


def _has_doubtful_error(attempt: _Attempt) -> bool:
    """Whether the weights' tail or the chains suggest mass that the proposal rarely samples."""
    return attempt.diagnostics.r_hat > thresholds.MAX_R_HAT or (
        estimate_pareto_k(attempt.log_weights) > thresholds.MAX_PARETO_K
        and compute_ess_fraction(attempt.log_weights) < thresholds.MIN_ESS_FRACTION_TO_IGNORE_K
    )


def _sample_posterior(rng: np.random.Generator, attempt: _Attempt) -> Float[np.ndarray, "n d"]:
    """Resample the importance samples of `attempt` or the particles, whichever have the larger effective size."""
    state = attempt.state
    count = state.budget.posterior_sample_count
    log_weights = attempt.log_weights[: None if attempt.samples is None else len(attempt.samples)]
    effective_size = compute_ess_fraction(log_weights) * len(log_weights)
    resampled_count = max(count, state.particle_count)  # the kernel is preconditioned by the population
    if attempt.samples is not None and effective_size > state.particle_count:
        samples = attempt.samples[resample_systematic(rng, log_weights, resampled_count)]
        step_count = int(state.density.has_gradient or effective_size < count)
    else:
        logger.info("Fallback: too few effective importance samples, so the posterior samples come from the chains")
        samples = state.particles[resample_systematic(rng, np.zeros(state.particle_count), resampled_count)]
        step_count = thresholds.RESAMPLED_PARTICLE_STEP_COUNT
    samples = rng.permutation(samples)
    if step_count:
        with suppress(DeadlineExceeded):  # the steps only separate duplicates
            samples = apply_local_kernel(rng, replace(state, particles=samples), step_count).particles
    return samples[:count]


def _find_unfixable_failure(rng: np.random.Generator, state: AdaptationState) -> FailureReason | None:
    """Return a reason to withhold log Z that no escalation can remove, if there is one."""
    density = state.density.with_time_limit(None)
    if is_improper(rng, density, state.particles, state.modes.flat_directions, state.budget.probe_count):
        return FailureReason.IMPROPER_DENSITY
    return FailureReason.INCOMPLETE_MODE_SEARCH if state.modes.has_missed_modes else None


def estimate_evidence(rng: np.random.Generator, state: AdaptationState) -> Evidence:
    """Estimate log Z. While a check fails, refit the proposals, and then anneal with more and more temperatures.

    An estimate that needed such an escalation, or whose standard error is doubtful, is replaced by one that includes
    a second, independent run.

    Args:
        rng: The source of randomness.
        state: The target, with its particles and proposals.

    Returns:
        The estimate, or the reason why it is withheld, with a lower bound, diagnostics and posterior samples.

    Raises:
        DeadlineExceeded: If the target's deadline passes before the first estimate.
    """
    report_progress("Estimating log Z", 0.75)
    attempt = _run_direct_attempt(rng, state)
    accepted_se = thresholds.MAX_ACCEPTED_STANDARD_ERROR
    if state.budget.has_user_target:
        accepted_se = max(accepted_se, state.budget.target_se)
    needs_confirmation = _has_doubtful_error(attempt)
    reason = _find_unfixable_failure(rng, attempt.state)
    largest_estimate = attempt.diagnostics.importance.value
    try:
        if not reason and largest_estimate > attempt.diagnostics.bridge.value + thresholds.MARKOV_BOUND_99:
            logger.info("Fallback: importance samples hit mass that the chains missed, so searching again from them")
            needs_confirmation = True
            attempt = _run_restarted_attempt(rng, attempt)
            reason = _find_unfixable_failure(rng, attempt.state)
        for temperature_count in (0,) * thresholds.MAX_REFIT_COUNT + thresholds.AIS_TEMPERATURE_COUNTS:
            if reason or not (failure := attempt.diagnostics.find_failure_reason(accepted_se)):
                break
            action = (
                f"running AIS with {temperature_count} temperatures" if temperature_count else "refitting proposals"
            )
            logger.info("Fallback: %s, so %s", failure.name, action)
            report_progress(f"Refining log Z: {action}", 0.85)
            needs_confirmation = True
            attempt = _run_escalated_attempt(rng, attempt.state, temperature_count)
            largest_estimate = max(largest_estimate, attempt.diagnostics.importance.value)
            reason = _find_unfixable_failure(rng, attempt.state)
        reason = reason or attempt.diagnostics.find_failure_reason(thresholds.MAX_USABLE_STANDARD_ERROR)
        if needs_confirmation and not reason:
            logger.info("Confirming log Z with a second, independent run")
            attempt = _run_confirmation_attempt(rng, attempt)
            reason = _find_unfixable_failure(rng, attempt.state)
            reason = reason or attempt.diagnostics.find_failure_reason(thresholds.MAX_USABLE_STANDARD_ERROR)
    except DeadlineExceeded:
        if _has_doubtful_error(attempt) or attempt.diagnostics.find_failure_reason(
            thresholds.MAX_USABLE_STANDARD_ERROR
        ):
            reason = FailureReason.TIME_LIMIT
    if not reason and largest_estimate > attempt.diagnostics.bridge.value + thresholds.MARKOV_BOUND_99:
        reason = FailureReason.INCOMPLETE_MODE_SEARCH
    return Evidence.create(attempt.diagnostics, reason, attempt.log_weights, _sample_posterior(rng, attempt))
