"""Detection of rows of q outside the support of p's sample."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ddre_cli.density_ratio import thresholds
from ddre_cli.density_ratio.clustered_means import ClusteredWeights
from ddre_cli.density_ratio.datasets import Samples


class Overlap(NamedTuple):
    """How much of q lies where p has no rows."""

    outside_fraction: float
    is_separated: bool  # whether that rules out a KL from the discriminators
    separating_columns: tuple[int, ...] = ()  # those that rule it out by themselves


def _measure_exceedance(values: Float[np.ndarray, "n"], weights: ClusteredWeights, n_q: float, n_p: float) -> Overlap:
    """Compare the mass of q above p's largest value with its mass among p's largest few."""
    p_values = values[(weights.p > 0) & ~np.isnan(values)]
    if not len(p_values):
        return Overlap(0.0, False)
    boundary_count = min(thresholds.BOUNDARY_ROWS, len(p_values))
    boundary_start = np.partition(p_values, -boundary_count)[-boundary_count]
    outside = weights.q @ (values > p_values.max())
    boundary_mass = weights.q @ (values >= boundary_start) - outside + 1 / n_q
    mass_per_row = boundary_mass / max(np.sum(p_values >= boundary_start) - 1, 1)
    limit = min(thresholds.MAX_EXCEEDANCE_RATIO * mass_per_row, max(thresholds.MAX_OUTSIDE_FRACTION, 15 / n_p))
    is_abrupt = outside > limit and outside * n_q >= thresholds.MIN_OUTSIDE_ROWS
    return Overlap(outside, is_abrupt or outside > thresholds.MAX_OUTSIDE_FRACTION_SMALL_SAMPLE)


def _measure_absent_levels(level: Int[np.ndarray, "n"], weights: ClusteredWeights, n_q: float, n_p: float) -> Overlap:
    """Measure the mass of q in the levels that p lacks."""
    masses = np.bincount(level, weights.q)[np.bincount(level, weights.p > 0) == 0]
    limit = max(min(thresholds.MAX_EXCEEDANCE_RATIO / n_p, 0.5), thresholds.MIN_OUTSIDE_ROWS / n_q)
    return Overlap(masses.sum(), bool(masses.max(initial=0) > limit))


def measure_overlap(rng: np.random.Generator, log_ratios: Float[np.ndarray, "n"], samples: Samples) -> Overlap:
    """Look for q beyond p along the log ratio, along each numeric column in both directions, and in each category.

    Args:
        rng: The random source, which selects one row of each group.
        log_ratios: Out of fold.
        samples: The rows of q and p.
    """
    order = rng.permutation(len(log_ratios))
    _, first, unit = np.unique((2 * samples.group + samples.is_q)[order], return_index=True, return_inverse=True)
    group_weight = np.zeros(len(log_ratios))
    group_weight[order[first]] = np.bincount(unit, samples.weight[order])
    rows = order[np.sort(first)][: thresholds.MAX_OVERLAP_ROWS]
    weights = ClusteredWeights.from_samples(samples._replace(weight=group_weight), rows)
    n_q, n_p = weights.compute_effective_sizes()
    checks = [_measure_exceedance(log_ratios[rows], weights, n_q, n_p)]
    separating_columns = []
    for column, level_count in enumerate(samples.levels):
        values = samples.table[rows, column]
        level = np.nan_to_num(values, nan=level_count) if level_count else np.isnan(values)
        column_checks = [_measure_absent_levels(level.astype(int), weights, n_q, n_p)]
        if not level_count:
            column_checks += [_measure_exceedance(signed, weights, n_q, n_p) for signed in (values, -values)]
        if any(check.is_separated for check in column_checks):
            separating_columns.append(column)
        checks += column_checks
    null_maximum = np.log(len(checks)) / n_p  # the expected largest fraction if q equals p
    outside = float(np.clip(max(check.outside_fraction for check in checks) - null_maximum, 0, 1))
    return Overlap(outside, any(check.is_separated for check in checks), tuple(separating_columns))
