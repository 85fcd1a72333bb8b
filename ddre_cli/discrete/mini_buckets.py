"""Weighted mini-bucket elimination: an upper bound on log Z (Liu and Ihler 2011), and a proposal from it.

No importance weight of that proposal exceeds the bound (Liu, Fisher and Ihler 2015). So the mass that a sample has
missed is bounded too, and the estimate needs no check by other samplers.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ddre_cli.discrete import thresholds
from ddre_cli.discrete.batched_elimination import compute_strides
from ddre_cli.discrete.elimination import Buckets, add_tables, align_table, list_joint_scope, sum_out_first_axis
from ddre_cli.discrete.factor_graph import Factor, FactorGraph
from ddre_cli.discrete.work_budget import WorkBudget
from ddre_cli.numerics.statistics import Estimate
from ddre_cli.sampling.importance_sampling import compute_ess_fraction, estimate_log_z_importance, resample_systematic

logger = logging.getLogger(__name__)


class _Conditional(NamedTuple):
    """The distribution of one variable in one mini-bucket, given the mini-bucket's other variables."""

    parents: Int[np.ndarray, " p"]
    strides: Float[np.ndarray, " p"]
    probabilities: Float[np.ndarray, "k states"]


class WeightedStates(NamedTuple):
    """Importance samples."""

    states: Int[np.ndarray, "n v"]
    log_weights: Float[np.ndarray, " n"]


def _partition_factors(factors: Sequence[Factor], sizes: Sequence[int], max_entries: int) -> list[list[Factor]]:
    """Put each factor, largest first, in the first part whose joint table it does not grow past `max_entries`."""
    parts: list[tuple[set[int], list[Factor]]] = []
    for factor in sorted(factors, key=lambda factor: -factor.table.size):
        for scope, members in parts:
            union = scope.union(factor.scope)
            if len(union) == len(scope) or math.prod(map(sizes.__getitem__, union)) <= max_entries:
                scope.update(factor.scope)
                members.append(factor)
                break
        else:
            parts.append((set(factor.scope), [factor]))
    return [members for _, members in parts]


class MiniBuckets:
    """The elimination of `graph` in `order`, with Hölder's inequality for each bucket of over `max_entries` entries.

    Attributes:
        log_upper_bound: A deterministic bound on log Z, which is log Z if no bucket is divided.
        entry_count: The total size of the mini-buckets.
        sample_seconds: An estimate, from operation counts, of the time of one sample.
    """

    def __init__(self, graph: FactorGraph, order: Sequence[int], max_entries: int) -> None:
        buckets = Buckets(graph, order)
        sizes = graph.cardinalities.tolist()
        self._dtype = np.min_scalar_type(-max(sizes))
        self._conditionals: dict[int, list[_Conditional]] = {}
        for variable in order:
            parts = _partition_factors(buckets.pop_factors(variable), sizes, max_entries)
            scopes = [list_joint_scope(variable, part) for part in parts]
            powers = [
                len(parts) * add_tables([align_table(factor, scope) for factor in part])
                for part, scope in zip(parts, scopes)
            ]
            if (
                len(parts) > 1
            ):  # shifts that add to 0 keep the product, and those that equalize the marginals tighten it
                marginals = np.array([sum_out_first_axis(power.reshape(len(power), -1).T) for power in powers])
                shifts = np.nan_to_num(marginals.mean(axis=0) - marginals, nan=-np.inf, neginf=-np.inf)
                powers = [(power.T + shift).T for power, shift in zip(powers, shifts)]
            self._conditionals[variable] = []
            for scope, power in zip(scopes, powers):
                normalizer = sum_out_first_axis(power)
                buckets.add_factor(Factor(scope[1:], np.asarray(normalizer / len(parts))))
                probabilities = np.nan_to_num(np.exp(power - normalizer, dtype=float), copy=False).astype(np.float32)
                strides = np.array(compute_strides(power.shape[1:]), np.float32)
                conditional = _Conditional(np.array(scope[1:], int), strides, probabilities.reshape(len(power), -1))
                self._conditionals[variable].append(conditional)
        self.log_upper_bound = buckets.log_constant
        conditionals = [each for parts in self._conditionals.values() for each in parts]
        self.entry_count = sum(each.probabilities.size for each in conditionals)
        self.sample_seconds = 1e-9 * sum(10 + len(each.parents) + 8 * len(each.probabilities) for each in conditionals)

    def _sample_batch(self, rng: np.random.Generator, count: int) -> WeightedStates:
        columns = np.zeros((len(self._conditionals), count), np.float32)
        log_weights = np.full(count, self.log_upper_bound)
        samples = np.arange(count)
        for variable, conditionals in reversed(self._conditionals.items()):
            parts = [
                probabilities.take((strides @ columns[parents]).astype(int), axis=1, mode="clip")
                for parents, strides, probabilities in conditionals
            ]
            cumulative = np.sum(parts, axis=0)
            for index in range(1, len(cumulative)):
                cumulative[index] += cumulative[index - 1]
            values = (cumulative[:-1] <= cumulative[-1] * rng.random(count, np.float32)).sum(axis=0)
            columns[variable] = values
            if len(parts) > 1:  # the weight is the bound times the ratios of geometric to arithmetic means
                selected = np.array([part[values, samples] for part in parts], float)
                log_weights += np.log(selected * cumulative[-1] / selected.sum(axis=0)).mean(axis=0)
        return WeightedStates(columns.T.astype(self._dtype), np.nan_to_num(log_weights, nan=-np.inf, neginf=-np.inf))

    def sample(self, rng: np.random.Generator, count: int) -> WeightedStates:
        """Return `count` independent samples of the proposal, using `rng`."""
        size = thresholds.PROPOSAL_BATCH_SIZE
        batches = [self._sample_batch(rng, min(size, count - start)) for start in range(0, count, size)]
        return WeightedStates(*map(np.concatenate, zip(*batches)))


@dataclass(frozen=True)
class BoundedImportanceSum:
    """An estimate of log Z from the `weighted` samples of `proposal`."""

    proposal: MiniBuckets
    weighted: WeightedStates

    @property
    def log_z(self) -> Estimate:
        """The estimate. Its error includes the effect of one more sample with the largest possible weight."""
        value, se = estimate_log_z_importance(self.weighted.log_weights)
        unseen_fraction = np.exp(self.proposal.log_upper_bound - value) / len(self.weighted.log_weights)
        return Estimate(value, math.hypot(se, unseen_fraction, thresholds.MIN_IMPORTANCE_STANDARD_ERROR))

    def sample(self, rng: np.random.Generator, count: int) -> Int[np.ndarray, "count v"]:
        """Return `count` states by resampling, from new samples whenever half of the effective ones are used."""
        pool_size = len(self.weighted.log_weights)
        chunk_size = max(int(compute_ess_fraction(self.weighted.log_weights) * pool_size / 2), 1)
        chunks = []
        for start in range(0, count, chunk_size):
            states, log_weights = self.weighted if count <= chunk_size else self.proposal.sample(rng, pool_size)
            chunks.append(
                states[rng.permutation(resample_systematic(rng, log_weights, min(chunk_size, count - start)))]
            )
        return np.concatenate(chunks)


def estimate_by_mini_buckets(
    rng: np.random.Generator, graph: FactorGraph, order: Sequence[int], budget: WorkBudget
) -> tuple[float, BoundedImportanceSum | None]:
    """Bound log Z with larger and larger mini-buckets, until importance sampling from them is affordable.

    Args:
        rng: The source of randomness.
        graph: The distribution.
        order: The order of elimination.
        budget: The target standard error, and the work allowed, from which this subtracts what it uses.

    Returns:
        The least upper bound, and the estimate if it can reach the target standard error.
    """
    log_upper_bound = math.inf
    for max_entries in thresholds.MINI_BUCKET_ENTRIES:
        proposal = MiniBuckets(graph, order, max_entries)
        log_upper_bound = min(log_upper_bound, proposal.log_upper_bound)
        pilot = proposal.sample(rng, thresholds.PROPOSAL_BATCH_SIZE).log_weights
        budget.seconds -= (
            thresholds.MINI_BUCKET_ENTRY_SECONDS * proposal.entry_count + len(pilot) * proposal.sample_seconds
        )
        value, se = estimate_log_z_importance(pilot)
        gap = proposal.log_upper_bound - value
        sampling_count = len(pilot) * (se / budget.target_se) ** 2
        required_count = sampling_count / 2 + np.hypot(sampling_count / 2, np.exp(gap) / budget.target_se)
        logger.info("Mini-buckets of %d entries: bound %.3f, about %.2f above log Z", max_entries, log_upper_bound, gap)
        seconds = required_count * proposal.sample_seconds
        next_entry_count = proposal.entry_count * thresholds.MINI_BUCKET_GROWTH
        can_grow = (
            max_entries < thresholds.MINI_BUCKET_ENTRIES[-1] and next_entry_count <= thresholds.MAX_STORED_ENTRIES
        )
        is_growth_cheaper = can_grow and seconds > 2 * thresholds.MINI_BUCKET_ENTRY_SECONDS * next_entry_count
        is_affordable = (
            budget.can_afford(seconds) and required_count * len(order) <= thresholds.MAX_RETAINED_STATE_ELEMENTS
        )
        if is_affordable and not is_growth_cheaper:  # new samples, since the pilot's chose their number
            weighted = proposal.sample(rng, max(math.ceil(required_count), thresholds.MIN_PROPOSAL_SAMPLE_COUNT))
            return log_upper_bound, BoundedImportanceSum(proposal, weighted)
        if not can_grow or not gap <= thresholds.MAX_CLOSABLE_GAP:
            break
    return log_upper_bound, None
