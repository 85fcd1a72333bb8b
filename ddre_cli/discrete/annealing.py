"""Estimates log Z by annealing from q to the target and back, and escalates while the two directions disagree.

The reverse chains start from populations that q was not fitted to, so a mode that q lacks shows as a disagreement.
"""

import logging
import math
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Float

from ddre_cli.discrete import thresholds
from ddre_cli.discrete.bidirectional import AnnealingFailure, BidirectionalEstimate, combine_directions
from ddre_cli.discrete.densities import GibbsDensity, Positions
from ddre_cli.discrete.gibbs import GibbsKernel
from ddre_cli.discrete.mean_field import train_mixture
from ddre_cli.discrete.populations import Annealer, Schedule, interpolate_schedule, sample_populations
from ddre_cli.discrete.product_mixture import ProductMixture, build_uniform, match_moments
from ddre_cli.discrete.validation import has_undefined_neighbor, is_improper
from ddre_cli.discrete.work_budget import WorkBudget
from ddre_cli.numerics.statistics import Estimate
from ddre_cli.progress import report_progress
from ddre_cli.sampling.ais import AnnealedChains
from ddre_cli.sampling.importance_sampling import estimate_elbo, estimate_log_z_importance, resample_systematic
from ddre_cli.sampling.kernels.base import run_kernel
from ddre_cli.sampling.proposals import compute_log_weights

logger = logging.getLogger(__name__)


class _Pilot(NamedTuple):
    """A short run in both directions."""

    annealer: Annealer
    knots: Schedule
    temperature_count: int
    weight_variance: float  # of the log weights; for normal ones, it is also the gap between the directions
    forward: Estimate | None


@dataclass(frozen=True)
class AnnealedSum:
    """The result of `estimate_by_annealing`.

    Attributes:
        estimate: The last attempt's estimates.
        failure: Why log Z is withheld, or None.
        elbo: The ELBO of the best q; or, if no q has feasible samples, that of the forward chains.
        component_count: The number of components of that q.
        chains: The final positions of the forward chains, with their importance weights.
    """

    estimate: BidirectionalEstimate
    failure: AnnealingFailure | None
    elbo: Estimate | None
    component_count: int
    chains: AnnealedChains
    _annealer: Annealer = field(repr=False)

    def sample(self, rng: np.random.Generator, count: int) -> Positions:
        """Return `count` positions from the target, by resampling the forward chains and moving the copies apart."""
        indices = rng.permutation(resample_systematic(rng, self.chains.log_weights, count))
        positions = self.chains.position[indices]
        return self._annealer.advance_positions(rng, positions, thresholds.DECORRELATION_SWEEP_COUNT)


@dataclass
class _Estimator:
    rng: np.random.Generator
    density: GibbsDensity
    budget: WorkBudget

    @property
    def remaining_sweep_count(self) -> float:
        return self.budget.seconds / self.density.sweep_seconds

    def can_afford(self, sweep_count: float) -> bool:
        return self.budget.can_afford(sweep_count * self.density.sweep_seconds)

    def charge_sweeps(self, sweep_count: float) -> None:
        self.budget.seconds -= sweep_count * self.density.sweep_seconds

    def _anneal_both_ways(
        self, annealer: Annealer, betas: Schedule, positions: Positions
    ) -> tuple[AnnealedChains, Float[np.ndarray, " n"]]:
        """Return forward chains, with zero weight where infeasible, and the log weights of chains from `positions`."""
        self.charge_sweeps(2 * len(positions) * len(betas))
        log_weights, ends = annealer.anneal_positions(self.rng, annealer.base.sample(self.rng, len(positions)), betas)
        forward = AnnealedChains(np.where(self.density.is_feasible(ends), log_weights, -np.inf), ends)
        reversal = annealer._replace(kernel=replace(annealer.kernel, is_reversed=True))
        return forward, reversal.anneal_positions(self.rng, positions, betas[::-1]).log_weights

    def run_pilot(self, annealer: Annealer, knots: Schedule, temperature_count: int, islands: np.ndarray) -> _Pilot:
        positions = islands[:, : -(-thresholds.PILOT_CHAIN_COUNT // len(islands))].reshape(-1, islands.shape[2])
        forward, reverse = self._anneal_both_ways(annealer, interpolate_schedule(knots, temperature_count), positions)
        finite = forward.log_weights[np.isfinite(forward.log_weights)]
        if len(finite) < 2:
            return _Pilot(annealer, knots, temperature_count, math.inf, None)
        spreads = [np.ptp(np.quantile(log_weights, [0.16, 0.84])) / 2 for log_weights in (finite, reverse)]
        variance = max(np.median(reverse) - np.median(finite), np.mean(np.square(spreads)))
        variance += math.log(len(positions) / len(finite))
        logger.info("Pilot run: %d temperatures, log weight variance %.3g", temperature_count, variance)
        return _Pilot(annealer, knots, temperature_count, variance, estimate_log_z_importance(forward.log_weights))

    def tune_schedule(self, pilot: _Pilot, islands: np.ndarray) -> Schedule:
        """Add temperatures until the log weights have their target variance, within a share of the budget."""
        chain_count = islands.shape[0] * islands.shape[1]
        while True:
            affordable = self.remaining_sweep_count * thresholds.MAX_ROUND_BUDGET_FRACTION / (2 * chain_count)
            required = pilot.temperature_count * pilot.weight_variance / thresholds.TARGET_WEIGHT_VARIANCE
            count = int(max(min(required, affordable), thresholds.MIN_TEMPERATURE_COUNT))
            pilot_count = thresholds.MAX_TEMPERATURE_GROWTH * pilot.temperature_count
            if count <= pilot_count or not self.can_afford(0):
                return interpolate_schedule(pilot.knots, count)
            pilot = self.run_pilot(pilot.annealer, pilot.knots, pilot_count, islands)

    def run_rounds(
        self, annealer: Annealer, betas: Schedule, islands: np.ndarray
    ) -> tuple[BidirectionalEstimate, AnnealedChains]:
        """Anneal every member of `islands` repeatedly, until the error is small enough or more rounds cannot help."""
        positions = islands.reshape(-1, islands.shape[2])
        sweep_count = math.ceil(thresholds.ROUND_SWEEP_FRACTION * len(betas))
        rounds = []
        while True:
            rounds.append(self._anneal_both_ways(annealer, betas, positions))
            forward, reverse = (
                np.hstack([log_weights.reshape(len(islands), -1) for log_weights in direction])
                for direction in zip(*((chains.log_weights, reverse) for chains, reverse in rounds))
            )
            estimate = combine_directions(forward, reverse)
            fraction = min((self.budget.target_se / estimate.independent_se) ** 2, 1)
            report_progress("Annealing", 0.5 + 0.45 * fraction)
            if (
                estimate.independent_se <= self.budget.target_se
                or estimate.z_score > thresholds.DECISIVE_Z_SCORE
                or len(rounds) * positions.size >= thresholds.MAX_RETAINED_ELEMENTS
                or not self.can_afford(2 * len(positions) * len(betas))
            ):
                break
            self.charge_sweeps(len(positions) * sweep_count)
            positions = annealer.advance_positions(self.rng, positions, sweep_count)
        logger.info("log Z from %d temperatures and %d chains each way: %s", len(betas) - 2, forward.size, estimate)
        return estimate, AnnealedChains(*map(np.concatenate, zip(*(chains for chains, _ in rounds))))

    def equilibrate_islands(self, annealer: Annealer, islands: np.ndarray) -> tuple[GibbsKernel, np.ndarray]:
        """Return the kernel with its parameters fixed, and `islands` after further sweeps on the target."""
        positions = islands.reshape(-1, islands.shape[2])
        kernel = annealer.kernel.freeze(self.density, positions)
        sweep_count = thresholds.EQUILIBRATION_SWEEP_COUNT
        if self.density.continuous_size:
            tuning_positions = self.rng.permutation(positions)[: thresholds.PILOT_CHAIN_COUNT]
            kernel = cast(GibbsKernel, run_kernel(self.rng, kernel, self.density, tuning_positions, sweep_count).kernel)
        self.charge_sweeps(len(positions) * sweep_count)
        positions = annealer._replace(kernel=kernel).advance_positions(self.rng, positions, sweep_count)
        return kernel, positions.reshape(islands.shape)

    def estimate_elbo(self, q: ProductMixture) -> Estimate | None:
        log_weights = []
        for _ in range(-(-thresholds.ELBO_SAMPLE_COUNT // self.density.batch_size)):
            positions = q.sample(self.rng, min(self.density.batch_size, thresholds.ELBO_SAMPLE_COUNT))
            is_feasible = self.density.is_feasible(positions)
            log_weights.append(np.where(is_feasible, compute_log_weights(self.density, q, positions), -np.inf))
        return estimate_elbo(np.concatenate(log_weights))


def _drop_trapped_chains(density: GibbsDensity, positions: Positions, samples: Positions) -> Positions:
    """Return `positions` without those whose density is far below that of all `samples`, unless too few remain."""
    log_probs = density.log_prob(samples)
    is_typical = density.log_prob(positions) >= log_probs.min() - log_probs.std()
    return positions[is_typical] if is_typical.sum() >= thresholds.MIN_ISLAND_SIZE else positions


def estimate_by_annealing(
    rng: np.random.Generator, density: GibbsDensity, initial_positions: Positions, budget: WorkBudget
) -> AnnealedSum | AnnealingFailure:
    """Fit q, and estimate log Z by bridge sampling between forward and reverse AIS.

    Args:
        rng: The source of randomness.
        density: The target.
        initial_positions: Dispersed positions, which set the initial scale of the continuous coordinates.
        budget: The target standard error, and the work allowed.

    Returns:
        The estimate with its checks, or the reason why there is none.
    """
    if is_improper(rng, density, initial_positions):
        return AnnealingFailure.IMPROPER_DENSITY
    estimator = _Estimator(rng, density, budget)
    from_uniform = Annealer(GibbsKernel(), density, build_uniform(density, initial_positions))
    report_progress("Searching for modes", 0.15)
    uniform_knots = from_uniform.find_knots(rng)
    segment_count = max(len(uniform_knots) - 1, thresholds.MIN_SEGMENT_COUNT)
    temperature_counts = [segment_count * length for length in thresholds.POPULATION_SEGMENT_LENGTHS]
    group_count = thresholds.ISLAND_COUNT + thresholds.SEARCH_ISLAND_COUNT
    affordable_count = thresholds.POPULATION_BUDGET_FRACTION * estimator.remaining_sweep_count / temperature_counts[0]
    island_size = int(np.clip(affordable_count / group_count, thresholds.MIN_ISLAND_SIZE, thresholds.MAX_ISLAND_SIZE))
    training_positions = np.zeros((0, initial_positions.shape[1]), density.dtype)
    forward_estimates: list[Estimate] = []
    result: AnnealedSum | AnnealingFailure = AnnealingFailure.INFEASIBLE
    for attempt, temperature_count in enumerate(temperature_counts):
        population_cost = group_count * island_size * temperature_count
        if attempt and not estimator.can_afford(2 * population_cost):
            break
        estimator.charge_sweeps(population_cost)
        islands, search_positions = sample_populations(rng, from_uniform, uniform_knots, temperature_count, island_size)
        if len(islands) < thresholds.MIN_ISLAND_COUNT:
            logger.info("Fallback: only %d populations satisfy the constraints, so annealing more slowly", len(islands))
            continue
        kernel, islands = estimator.equilibrate_islands(from_uniform, islands)
        members = islands.reshape(-1, islands.shape[2])
        if has_undefined_neighbor(rng, density, members):
            return AnnealingFailure.UNDEFINED_DENSITY
        if is_improper(rng, density, members):
            return AnnealingFailure.IMPROPER_DENSITY

        report_progress("Training q", 0.4)
        if (is_feasible := density.is_feasible(search_positions)).sum() >= thresholds.MIN_ISLAND_SIZE:
            search_positions = search_positions[is_feasible]
        training_positions = np.vstack([training_positions, search_positions])
        candidates = [match_moments(density, _drop_trapped_chains(density, training_positions, members))]
        if not density.continuous_size and (mixture := train_mixture(rng, density, training_positions)):
            candidates.append(mixture)
        paths = [(from_uniform._replace(kernel=kernel), uniform_knots)]
        paths += [(annealer := Annealer(kernel, density, q), annealer.find_knots(rng)) for q in candidates]
        pilots = [estimator.run_pilot(*path, thresholds.PILOT_TEMPERATURE_COUNT, islands) for path in paths]
        pilot = min(pilots, key=lambda pilot: pilot.weight_variance)
        estimate, chains = estimator.run_rounds(pilot.annealer, estimator.tune_schedule(pilot, islands), islands)

        elbos = [(elbo, len(q.log_weights)) for q in candidates if (elbo := estimator.estimate_elbo(q))]
        elbo, component_count = max(elbos, default=(estimate_elbo(chains.log_weights), 1))
        forward_estimates += [each for each in (elbo, *(pilot.forward for pilot in pilots)) if each]
        failure = estimate.find_failure(forward_estimates)
        result = AnnealedSum(estimate, failure, elbo, component_count, chains, pilot.annealer)
        if failure is None:
            break
        logger.info("Fallback: %s, so the populations are annealed more slowly and q is refitted", failure.name)
        forward_estimates.append(estimate.forward)
        training_positions = np.vstack([training_positions, *islands[:, : thresholds.REUSED_ISLAND_MEMBER_COUNT]])
    return result
