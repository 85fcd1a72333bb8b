"""One flow q(x; y) for a range of conditioning values y, and log Z(y) at each row by importance sampling from it.

    log Z(y) = E_q[log p̃(x, y) - log q(x; y)] + KL(q(·; y) ‖ p(· | y))

holds at every y, so maximizing the mean ELBO over the range tightens every row's bound at once.
"""

import hashlib
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ddre_cli.evidence import thresholds
from ddre_cli.evidence.diagnostics import count_required_samples
from ddre_cli.evidence.estimator import estimate_evidence
from ddre_cli.evidence.initial_particles import sample_initial_particles
from ddre_cli.evidence.particle_transport import select_anchors, transport_particles
from ddre_cli.evidence.proposal_adaptation import adapt_proposals
from ddre_cli.evidence.tail_diagnostics import is_improper
from ddre_cli.numerics.log_density import DeadlineExceeded, LogDensity
from ddre_cli.numerics.statistics import Estimate
from ddre_cli.progress import report_progress
from ddre_cli.sampling.budget import SamplingBudget, plan_budget
from ddre_cli.sampling.importance_sampling import (
    compute_ess_fraction,
    estimate_elbo,
    estimate_log_z_importance,
    estimate_pareto_k,
    resample_systematic,
)
from ddre_cli.sampling.kernels.base import run_kernel
from ddre_cli.sampling.kernels.independence_metropolis import IndependenceMetropolisKernel
from ddre_cli.sampling.proposals import DefensiveMixture, compute_log_weights, sample_log_weights
from ddre_cli.variational.autoregressive_flow import initialize_flow, widen_flow
from ddre_cli.variational.base import Approximation
from ddre_cli.variational.context import compute_context_knots, encode_context
from ddre_cli.variational.objectives import ConditioningSampler, TrainingSettings, fit_elbo_by_score, fit_likelihood
from ddre_cli.variational.preconditioner_fitting import fit_preconditioner

logger = logging.getLogger(__name__)

UNIFORM_PROBABILITY = 0.2  # of conditioning values from anywhere in the rows' bounding box
ENDPOINT_OVERSHOOT = 0.2  # interpolation weights extend this far beyond [0, 1], and are clipped onto the rows
ANCHOR_CANDIDATE_COUNT = 200  # sampled conditioning values, in addition to the rows


class RowEvidence(NamedTuple):
    """The estimates at one row of conditioning values."""

    elbo: Estimate | None
    log_z: Estimate | None  # None if it is withheld
    log_z_lower: float
    pareto_k: float
    samples: Float[np.ndarray, "n d"]  # equally weighted samples from the target


def make_conditioning_sampler(
    rng: np.random.Generator, rows: Float[np.ndarray, "n c"], is_integer: Bool[np.ndarray, " c"]
) -> ConditioningSampler:
    """Build a sampler of conditioning values: mostly between two rows, some at a row, and some in their bounding box.

    Args:
        rng: The source of randomness, which the sampler keeps.
        rows: The conditioning values that define the range.
        is_integer: The columns that take only integers.

    Returns:
        A function from a count to that many rows.
    """
    low = rows.min(axis=0)
    high = rows.max(axis=0)

    def sample_conditioning_values(count: int) -> Float[np.ndarray, "count c"]:
        first, second = rows[rng.integers(len(rows), size=(2, count))]
        fractions = rng.uniform(-ENDPOINT_OVERSHOOT, 1 + ENDPOINT_OVERSHOOT, (count, 1)).clip(0, 1)
        is_uniform = rng.random((count, 1)) < UNIFORM_PROBABILITY
        y = np.where(is_uniform, rng.uniform(low, high, first.shape), first + (second - first) * fractions)
        return np.where(is_integer, np.round(y), y)

    return sample_conditioning_values


@dataclass(frozen=True)
class AmortizedFit:
    """Two conditional flows, and the range over which they were fitted."""

    q: Approximation  # trained on the ELBO
    mass_covering_flow: Approximation  # fitted by maximum likelihood, so it keeps modes that the ELBO may drop
    bounds: Float[np.ndarray, "2 c"]  # the minimum and maximum of each conditioning column
    is_trusted: bool  # whether the flows cover the particles at every anchor

    def is_in_range(self, y: Float[np.ndarray, " c"]) -> bool:
        """Return whether the conditioning values `y` are within the fitted range."""
        low, high = self.bounds
        margin = thresholds.RANGE_MARGIN * (high - low)
        return bool(np.all((low - margin <= y) & (y <= high + margin)))

    def build_proposal(self, y: Float[np.ndarray, " c"]) -> DefensiveMixture:
        """Return a mixture of both flows at the conditioning values `y`."""
        probability = thresholds.MASS_COVERING_PROBABILITY
        return DefensiveMixture(
            [(1 - probability, self.q.condition(y)), (probability, widen_flow(self.mass_covering_flow).condition(y))]
        )


def _sample_target(
    rng: np.random.Generator, density: LogDensity, budget: SamplingBudget
) -> tuple[Float[np.ndarray, "n d"], bool]:
    """Return samples from `density` that do not depend on the flows, and whether the search has missed modes."""
    modes, particles = sample_initial_particles(rng, density, budget)
    if modes.laplace:  # corrects the modes' weights
        kernel = IndependenceMetropolisKernel(modes.laplace.with_tails(5))
        particles = run_kernel(rng, kernel, density, particles).position
    return particles, modes.has_missed_modes


def _covers_particles(
    rng: np.random.Generator,
    density: LogDensity,
    proposal: DefensiveMixture,
    log_z: float,
    particles: Float[np.ndarray, "n d"],
    budget: SamplingBudget,
) -> bool:
    """Return whether `log_z`, estimated with `proposal`, accounts for the mass at the target's `particles`.

    Importance weights cannot reveal a mode that the proposal never samples, so `particles` must be found independently.
    """
    is_uncovered = compute_log_weights(density, proposal, particles) > log_z + thresholds.MAX_LOG_WEIGHT_EXCESS
    if is_uncovered.mean() >= thresholds.MAX_UNCOVERED_FRACTION:
        return False
    return not is_improper(rng, density, particles, np.zeros((0, density.dim)), budget.probe_count)


def fit_amortized_flow(
    rng: np.random.Generator,
    density: LogDensity,
    rows: Float[np.ndarray, "n c"],
    is_integer: Bool[np.ndarray, " c"],
    training: TrainingSettings,
) -> AmortizedFit:
    """Fit a conditional flow to samples from the target by maximum likelihood, and then train it on the ELBO.

    Args:
        rng: The source of randomness.
        density: The conditional target.
        rows: The conditioning values that define the range.
        is_integer: The conditioning columns that take only integers.
        training: The user's settings for training on the ELBO.

    Returns:
        The flow before and after that training.
    """
    report_progress("Finding the target's mass", 0.1)
    budget = plan_budget(density)
    sampler = make_conditioning_sampler(rng, rows, is_integer)
    knots = compute_context_knots(rows)
    anchors = select_anchors(np.concatenate([rows, sampler(ANCHOR_CANDIDATE_COUNT)]), knots)
    logger.info("Conditional target: %d dimensions, %d anchors, %s", density.dim, len(anchors), budget)
    anchor_particles = np.array([_sample_target(rng, density.condition(anchor), budget)[0] for anchor in anchors])
    y = sampler(budget.sample_count)
    x = transport_particles(rng, density, anchors, anchor_particles, y, knots, is_integer)
    is_supported = np.isfinite(density.condition(y).log_prob(x))
    x = x[is_supported]
    y = y[is_supported]

    report_progress("Training the conditional flow", 0.35)
    initial_flow = initialize_flow(rng, fit_preconditioner(x, encode_context(knots, y)), knots)
    mass_covering_flow = fit_likelihood(rng, initial_flow, x, y, thresholds.AMORTIZED_LIKELIHOOD_SCHEDULE)
    schedule = training.build_schedule(*thresholds.AMORTIZED_ELBO_SCHEDULE)
    batch_size = training.batch_size or budget.training_batch_size
    q, _ = fit_elbo_by_score(rng, mass_covering_flow, density, schedule, batch_size, sampler)
    before, after = (
        estimate_elbo(sample_log_weights(rng, density.condition(y), flow.condition(y), len(y)))
        for flow in (mass_covering_flow, q)
    )
    logger.info("Conditional flow: mean ELBO %s before training, %s after", before, after)
    if not (after and before and after.value > before.value - thresholds.AMORTIZED_REGRESSION_Z_SCORE * before.se):
        logger.info("Fallback: training lowered the mean ELBO, so q is the maximum likelihood flow")
        q = mass_covering_flow

    fit = AmortizedFit(q, mass_covering_flow, np.array([rows.min(axis=0), rows.max(axis=0)]), is_trusted=True)
    for anchor, particles in zip(anchors, anchor_particles):
        conditioned = density.condition(anchor)
        proposal = fit.build_proposal(anchor)
        log_weights = sample_log_weights(rng, conditioned, proposal, thresholds.MIN_ROW_SAMPLE_COUNT)
        log_z = estimate_log_z_importance(log_weights).value
        if not _covers_particles(rng, conditioned, proposal, log_z, particles, budget):
            logger.info("Fallback: the flows miss mass at given=%s, so every row gets the full estimator", anchor)
            return replace(fit, is_trusted=False)
    return fit


def _sample_row(
    rng: np.random.Generator,
    density: LogDensity,
    fit: AmortizedFit,
    elbo: Estimate | None,
    sample_count: int,
    posterior_sample_count: int,
) -> tuple[RowEvidence, Float[np.ndarray, " n"]]:
    """Return the bounds and the samples that importance sampling from the flows gives, and its log weights."""
    proposal = fit.build_proposal(density.y)
    samples = proposal.sample(rng, sample_count)
    log_weights = compute_log_weights(density, proposal, samples)
    samples = rng.permutation(samples[resample_systematic(rng, log_weights, posterior_sample_count)])
    lower_bound = estimate_log_z_importance(log_weights).value - thresholds.MARKOV_BOUND_95
    return RowEvidence(elbo, None, lower_bound, estimate_pareto_k(log_weights), samples), log_weights


def _estimate_in_range(
    rng: np.random.Generator, density: LogDensity, fit: AmortizedFit, budget: SamplingBudget
) -> RowEvidence:
    """Estimate log Z with the flows if they pass every check, and otherwise with the full estimator."""
    y = density.y
    q_log_weights = sample_log_weights(rng, density, fit.q.condition(y), thresholds.MIN_ROW_SAMPLE_COUNT)
    required_count = thresholds.ROW_STANDARD_ERROR_INFLATION**2 * count_required_samples(q_log_weights, budget)
    min_count = max(thresholds.MIN_ROW_SAMPLE_COUNT, 3 * budget.posterior_sample_count)
    sample_count = int(max(min(required_count, thresholds.MAX_ROW_SAMPLE_COUNT), min_count))
    elbo = estimate_elbo(q_log_weights)
    row, log_weights = _sample_row(rng, density, fit, elbo, sample_count, budget.posterior_sample_count)
    log_z = estimate_log_z_importance(log_weights)
    ess_fraction = compute_ess_fraction(log_weights)
    logger.info("given=%s: log Z %.4f ± %.4f, Pareto k %.2f, ESS fraction %.2f", y, *log_z, row.pareto_k, ess_fraction)
    if not np.isfinite(log_z.value):
        logger.info("Fallback: given=%s has no sample of finite weight, so only bounds are reported", y)
        return row
    if (
        fit.is_trusted
        and log_z.se <= (budget.target_se if budget.has_user_target else thresholds.MAX_ACCEPTED_STANDARD_ERROR)
        and (row.pareto_k < thresholds.MAX_PARETO_K or ess_fraction > thresholds.MIN_ESS_FRACTION_TO_IGNORE_K)
    ):
        particles, has_missed_modes = _sample_target(rng, density, budget)
        proposal = fit.build_proposal(y)
        if not has_missed_modes and _covers_particles(rng, density, proposal, log_z.value, particles, budget):
            return row._replace(log_z=log_z, log_z_lower=log_z.lower)
    logger.info("Fallback: the flows fail a check at given=%s, so the row gets the full estimator", y)
    evidence = estimate_evidence(rng, adapt_proposals(rng, density, budget))
    return RowEvidence(elbo, evidence.log_z, evidence.log_z_lower, evidence.pareto_k, evidence.samples)


def estimate_row_evidence(
    density: LogDensity,
    fit: AmortizedFit,
    y: Float[np.ndarray, " c"],
    posterior_sample_count: int,
    seed: int,
    target_se: float | None = None,
) -> RowEvidence:
    """Estimate log Z at one row of conditioning values, independently of the other rows.

    Inside the fitted range, importance sampling from the flows is checked against a mode search and SMC at this row.
    If a check fails, the full estimator runs on the row. Outside the range, or after the target's deadline, only
    bounds are returned.

    Args:
        density: The conditional target.
        fit: The flows fitted over the range.
        y: The row's conditioning values.
        posterior_sample_count: The number of posterior samples to return.
        seed: The job's seed, which is combined with `y`.
        target_se: The standard error that the user requires, if any.

    Returns:
        The row's estimates and posterior samples.
    """
    rng = np.random.default_rng([seed, *hashlib.sha256((y + 0.0).tobytes()).digest()[:8]])  # + 0.0 normalizes -0.0
    density = density.condition(y)
    budget = plan_budget(density).require_standard_error(target_se)
    budget = budget._replace(posterior_sample_count=posterior_sample_count)
    if fit.is_in_range(y):
        with suppress(DeadlineExceeded):
            return _estimate_in_range(rng, density, fit, budget)
    logger.info("Fallback: given=%s is outside the fitted range or past the deadline, so it gets only bounds", y)
    count = thresholds.BOUND_SAMPLE_COUNT if density.is_past_deadline else thresholds.MIN_ROW_SAMPLE_COUNT
    density = density.with_time_limit(None)
    elbo = estimate_elbo(sample_log_weights(rng, density, fit.q.condition(y), count))
    return _sample_row(rng, density, fit, elbo, count, posterior_sample_count)[0]
