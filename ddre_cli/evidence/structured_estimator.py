"""Estimates log Z in the whitened coordinates of a `StructuredFit`, with no more work than its accuracy requires."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from jaxtyping import Float

from ddre_cli.evidence import thresholds
from ddre_cli.evidence.diagnostics import (
    Evidence,
    EvidenceDiagnostics,
    FailureReason,
    compare_bridge_and_importance,
    count_required_samples,
    log_diagnostics,
)
from ddre_cli.evidence.structured_fit import StructuredFit
from ddre_cli.evidence.tail_diagnostics import is_improper
from ddre_cli.numerics.log_density import DeadlineExceeded, LogDensity
from ddre_cli.progress import report_progress
from ddre_cli.sampling.ais import anneal_chains
from ddre_cli.sampling.budget import MAX_TARGETED_SAMPLE_COUNT, SamplingBudget
from ddre_cli.sampling.kernels.base import Kernel, run_kernel
from ddre_cli.sampling.kernels.independence_metropolis import IndependenceMetropolisKernel
from ddre_cli.sampling.kernels.split_hmc import SplitHMCKernel
from ddre_cli.sampling.proposals import compute_log_weights

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DefensiveNormal:
    """The standard normal in `dim` dimensions, except that the first `wide_count` are sometimes scaled up together."""

    dim: int
    wide_count: int

    @property
    def _scale(self) -> float:
        return 1 + thresholds.DEFENSIVE_WIDENING / math.sqrt(max(self.wide_count, 1))

    def sample(self, rng: np.random.Generator, count: int) -> Float[np.ndarray, "count d"]:
        """Return `count` independent samples, using `rng`."""
        x = rng.standard_normal((count, self.dim))
        x[rng.random(count) < thresholds.DEFENSIVE_PROBABILITY, : self.wide_count] *= self._scale
        return x

    def _evaluate_components(self, x: Float[np.ndarray, "n d"]) -> tuple[np.ndarray, np.ndarray]:
        """Return the log density, and the wide component's responsibility."""
        probability = thresholds.DEFENSIVE_PROBABILITY
        squared_norms = np.square(x[:, : self.wide_count]).sum(axis=1)
        wide = np.log(probability) + squared_norms * (1 - self._scale**-2) / 2 - self.wide_count * np.log(self._scale)
        log_ratio = np.logaddexp(np.log1p(-probability), wide)
        log_normal = -(self.dim * math.log(2 * math.pi) + np.vecdot(x, x)) / 2
        return log_normal + log_ratio, np.exp(wide - log_ratio)

    def log_prob(self, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " n"]:
        """Return the log density at each row of `x`."""
        return self._evaluate_components(x)[0]

    def log_prob_and_grad(
        self, x: Float[np.ndarray, "n d"]
    ) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, "n d"]]:
        """Return the log density and its gradient at each row of `x`."""
        log_prob, responsibility = self._evaluate_components(x)
        gradient = -x
        gradient[:, : self.wide_count] *= 1 - responsibility[:, None] * (1 - self._scale**-2)
        return log_prob, gradient


def _extend_chains(
    rng: np.random.Generator, kernel: Kernel, density: LogDensity, position: Float[np.ndarray, "chains d"], count: int
) -> Float[np.ndarray, "draws chains d"]:
    """Return `count` further draws of each chain, or fewer if the deadline passes."""
    draws = []
    with suppress(DeadlineExceeded):
        state = kernel.init(density, position)
        for _ in range(count):
            state, _ = kernel.step(rng, density, state)
            draws.append(state.position)
    return np.reshape(draws, (-1, *position.shape))


def _plan_forward_count(pilot_log_weights: Float[np.ndarray, " n"], cost: float, budget: SamplingBudget) -> int:
    """Return the number of forward chains, each of `cost` array elements, that `budget` calls for."""
    required = count_required_samples(pilot_log_weights, budget)
    if not budget.has_user_target:
        affordable = thresholds.STRUCTURED_ALLOWANCE / cost
        necessary = required * (budget.target_se / thresholds.MAX_PLANNED_STANDARD_ERROR) ** 2
        required = min(required, np.clip(necessary, affordable, thresholds.MAX_ALLOWANCE_FACTOR * affordable))
    return int(np.clip(required, thresholds.MIN_FORWARD_COUNT, MAX_TARGETED_SAMPLE_COUNT))


def _run_attempt(
    rng: np.random.Generator,
    density: LogDensity,
    proposal: DefensiveNormal,
    kernel: SplitHMCKernel,
    draws: Float[np.ndarray, "draws chains d"],
    temperature_count: int,
    budget: SamplingBudget,
) -> tuple[EvidenceDiagnostics, Float[np.ndarray, " n"]]:
    """Bridge between `proposal` and the target's `draws`. Return the diagnostics and the forward log weights."""
    report_progress("Estimating log Z", 0.6)
    betas = np.linspace(0, 1, temperature_count + 2)

    def compute_path_log_weights(position: np.ndarray, betas: np.ndarray) -> np.ndarray:
        if not temperature_count:
            return compute_log_weights(density, proposal, position)
        return anneal_chains(rng, kernel, density, proposal, position, betas).log_weights

    def sample_forward_chunk() -> np.ndarray:
        return compute_path_log_weights(proposal.sample(rng, thresholds.FORWARD_CHUNK_SIZE), betas)

    reverse_draws = draws[:: thresholds.REVERSE_THINNING] if temperature_count else draws
    reverse = np.array([compute_path_log_weights(position, betas[::-1]) for position in reverse_draws])
    pilot_chunk_count = 1 if temperature_count else thresholds.STRUCTURED_PILOT_COUNT // thresholds.FORWARD_CHUNK_SIZE
    pilot = np.concatenate([sample_forward_chunk() for _ in range(pilot_chunk_count)])
    evaluation_count = 1 + temperature_count * (1 + thresholds.GRADIENT_COST_FACTOR * (kernel.step_count + 1))
    count = _plan_forward_count(pilot, evaluation_count * density.cost, budget)
    chunks = []  # the pilot chose `count`, so reusing it would bias the mean
    with suppress(DeadlineExceeded):
        for start in range(0, count, thresholds.FORWARD_CHUNK_SIZE):
            report_progress("Estimating log Z", 0.65 + 0.2 * start / count)
            chunks.append(sample_forward_chunk())
    forward = np.concatenate(chunks) if len(chunks) >= pilot_chunk_count else pilot
    draw_summaries = np.dstack([draws[..., : proposal.wide_count], np.vecdot(draws, draws)])
    diagnostics = compare_bridge_and_importance(forward, reverse, draw_summaries)
    diagnostics = diagnostics._replace(temperature_count=temperature_count)
    log_diagnostics(diagnostics, len(forward))
    return diagnostics, forward


def estimate_structured_evidence(
    rng: np.random.Generator, target: LogDensity, fit: StructuredFit, budget: SamplingBudget
) -> Evidence:
    """Estimate log Z by bridge sampling, through as many temperatures as the variance of the log weights requires.

    Args:
        rng: The source of randomness.
        target: The target.
        fit: Its approximation.
        budget: The standard error to plan for, and the number of posterior samples.

    Returns:
        The estimate, or the reason why it is withheld, with a lower bound, diagnostics and posterior samples.

    Raises:
        DeadlineExceeded: If the deadline passes before the first estimate.
    """
    report_progress("Running Markov chains", 0.55)
    density = fit.whitened.density
    variance = fit.log_weight_variance
    is_low_dimensional = density.dim <= thresholds.MAX_WIDENED_DIMENSION
    proposal = DefensiveNormal(density.dim, density.dim if is_low_dimensional else fit.q.fixed.hyperparameter_count)
    position = proposal.sample(rng, thresholds.STRUCTURED_CHAIN_COUNT)
    position, kernel, info = run_kernel(rng, SplitHMCKernel(), density, position, thresholds.WARMUP_STEP_COUNT)
    assert isinstance(kernel, SplitHMCKernel)
    logger.info("Warmup: %d steps per trajectory, %s", kernel.step_count, info)
    draws = _extend_chains(rng, kernel, density, position, thresholds.BRIDGE_DRAW_COUNT)

    is_tractable = variance < thresholds.MAX_ANNEALED_VARIANCE and not fit.has_other_modes
    temperature_count = math.ceil(variance) if is_tractable and variance > thresholds.MAX_DIRECT_VARIANCE else 0
    run_attempt = partial(_run_attempt, rng, density, proposal, kernel, draws)
    minimal_budget = budget._replace(target_se=thresholds.MAX_USABLE_STANDARD_ERROR)  # enough for a lower bound
    diagnostics, log_weights = run_attempt(temperature_count, budget if is_tractable else minimal_budget)
    if is_tractable and (reason := diagnostics.find_failure_reason(thresholds.MAX_USABLE_STANDARD_ERROR)):
        temperature_count = thresholds.ESCALATION_TEMPERATURE_FACTOR * (temperature_count + 1)
        logger.info("Fallback: %s, so running AIS with %d temperatures", reason.name, temperature_count)
        with suppress(DeadlineExceeded):
            diagnostics, log_weights = run_attempt(temperature_count, budget)
    reason = diagnostics.find_failure_reason(thresholds.MAX_USABLE_STANDARD_ERROR)
    if fit.has_other_modes:
        reason = FailureReason.INCOMPLETE_MODE_SEARCH

    report_progress("Sampling the posterior", 0.85)
    remaining_count = max(math.ceil(budget.posterior_sample_count / len(position)) - len(draws), 0)
    if not reason and variance < thresholds.MAX_EXACT_VARIANCE:
        draws = np.concatenate([draws, rng.standard_normal((remaining_count, *position.shape))])
    elif not reason:
        is_close = variance < thresholds.MAX_INDEPENDENCE_VARIANCE
        sampler = IndependenceMetropolisKernel(proposal, update_count=1) if is_close else kernel
        draws = np.concatenate([draws, _extend_chains(rng, sampler, density, draws[-1], remaining_count)])
    samples = fit.whitened.transform_noise(draws.reshape(-1, density.dim))
    probed_samples = samples[: thresholds.STRUCTURED_PILOT_COUNT]
    no_directions = np.zeros((0, density.dim))
    axis_count = thresholds.STRUCTURED_STRETCHED_AXIS_COUNT
    if is_improper(rng, target.with_time_limit(None), probed_samples, no_directions, len(position), axis_count):
        reason = FailureReason.IMPROPER_DENSITY
    return Evidence.create(diagnostics, reason, log_weights, samples[: budget.posterior_sample_count])
