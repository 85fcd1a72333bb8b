"""Descriptions of how q and p differ: in each column, in a pair of columns, and in the rows that they share."""

from typing import NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Float, Int

from ddre_cli.density_ratio import thresholds
from ddre_cli.density_ratio.clustered_means import ClusteredWeights
from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.two_sample_test import compute_z_score
from ddre_cli.numerics.statistics import compute_normal_tail

MAX_PAIR_ROWS = 10_000  # of each sample; detects a change of 0.07 in a correlation
MAX_PAIR_STATISTICS = 300  # the search is quadratic in this
CONFIRMED_PAIR_COUNT = 10  # the screening ignores groups, so several candidates get the exact test
PAIR_SIGNIFICANCE_LEVEL = 0.01  # after Bonferroni's correction for every pair
MIN_SHARED_ROW_Z = 4.0  # rows that match by chance are not independent, so the margin is wide


class ColumnSummary(NamedTuple):
    """One column in q and in p. For a category, the means are the frequencies of `level`. NaN means undefined."""

    q_mean: float
    p_mean: float
    q_missing: float
    p_missing: float
    smd_before: float  # the standardized mean difference, q minus p; for a category, the largest over its levels
    smd_after: float  # the same with p reweighted, over the same standard deviation
    level: int | None  # the level of `smd_before`


class JointDifference(NamedTuple):
    """Two columns whose dependence differs between q and p."""

    column: int
    other_column: int
    other_level: int | None  # if set, `column` differs among the rows with this level of `other_column`
    p_value: float  # adjusted over the pairs


class SharedRows(NamedTuple):
    """The rows of q that equal a row of p in every column."""

    row_count: int
    fraction: float
    chance_fraction: float  # the expected `fraction` if q is an independent sample of p's distribution
    excess_fraction: float  # of q that is copied from p; 0 unless `fraction` significantly exceeds chance


def summarize_column(
    values: Float[np.ndarray, "n"],
    level_count: int,
    missing_level: int | None,
    weights: tuple[Float[np.ndarray, "n"], ...],
) -> ColumnSummary:
    """Compare one column between q and p.

    Args:
        values: Numbers with NaN for a missing value, or level indices.
        level_count: The number of levels, and 0 for a numeric column.
        missing_level: The level of a missing value, if there is one.
        weights: The normalized weights of q, of p and of reweighted p.
    """
    level = None
    with np.errstate(divide="ignore", invalid="ignore"):
        if level_count:
            indices = np.nan_to_num(values, nan=level_count).astype(int)
            means = np.array([np.bincount(indices, weight, level_count) for weight in weights])
            variances = (means * (1 - means))[:2]
            missing = np.zeros(3) if missing_level is None else means[:, missing_level]
        else:
            is_missing = np.isnan(values)
            missing = np.array([weight[is_missing].sum() for weight in weights])
            known = values[~is_missing]
            known_weights = [weight[~is_missing] / weight[~is_missing].sum() for weight in weights]
            means = np.array([[weight @ known if len(known) else np.nan] for weight in known_weights])
            variances = np.array([[weight @ (known - mean) ** 2] for weight, mean in zip(known_weights, means[:2])])
        scale = np.sqrt(variances.clip(0).mean(axis=0))
        scale[scale <= 1e-12 * np.abs(means[0])] = np.nan  # the column is constant in each sample
        before, after = (means[0] - means[1:]) / scale
    # The two levels of a binary category tie, and the one that is more frequent in q is reported.
    index, after_index = (int(np.nan_to_num(np.abs(smd) + 1e-9 * smd, nan=-1).argmax()) for smd in (before, after))
    if level_count:
        level = index
    return ColumnSummary(
        means[0, index], means[1, index], missing[0], missing[1], before[index], after[after_index], level
    )


def _rank_within_samples(values: Float[np.ndarray, "n"], weights: ClusteredWeights) -> Float[np.ndarray, "n"]:
    """Return each value's weighted mid-rank within its own sample, in [-0.5, 0.5]. A missing value gets 0."""
    ranks = np.zeros(len(values))
    for side in (weights.q, weights.p):
        rows = np.flatnonzero((side != 0) & ~np.isnan(values))
        inverse = np.unique(values[rows], return_inverse=True)[1]
        masses = np.bincount(inverse, np.abs(side[rows])) / (np.abs(side[rows]).sum() or 1)
        ranks[rows] = (np.cumsum(masses) - masses / 2 - 0.5)[inverse]
    return ranks


def _standardize_within_samples(values: Float[np.ndarray, "n"], weights: ClusteredWeights) -> Float[np.ndarray, "n"]:
    standardized = np.zeros(len(values))
    for side in (weights.q, weights.p):
        centered = (values - side @ values) * (side != 0)
        standardized += centered / np.sqrt(max(np.abs(side) @ centered**2, 1e-12))
    return standardized


def _list_pair_statistics(
    samples: Samples, rows: Int[np.ndarray, "m"], weights: ClusteredWeights, columns: Int[np.ndarray, "columns"]
) -> list[tuple[int, int | None, np.ndarray]]:
    """Return (column, level, values) for each number's rank and squared rank, and for each common level."""
    min_frequency = 2 * thresholds.MIN_EXPECTED_COUNT / min(weights.compute_effective_sizes())
    statistics: list[tuple[int, int | None, np.ndarray]] = []
    for column in columns:
        values = samples.table[rows, column]
        if level_count := samples.levels[column]:
            indices = np.nan_to_num(values, nan=level_count).astype(int)
            frequencies = np.minimum(np.bincount(indices, weights.q), np.bincount(indices, weights.p))
            levels = np.argsort(-frequencies)[: min((frequencies >= min_frequency).sum(), MAX_PAIR_STATISTICS // 10)]
            statistics += [(column, int(level), (indices == level).astype(float)) for level in levels]
        else:
            ranks = _rank_within_samples(values, weights)
            if min(weights.q @ (ranks != np.median(ranks[weights.q != 0])), 1) >= min_frequency:
                statistics += [(column, None, ranks), (column, None, ranks**2)]
        if len(statistics) >= MAX_PAIR_STATISTICS:
            break
    return statistics


def _measure_subgroup_shift(
    values: Float[np.ndarray, "n"], is_member: Float[np.ndarray, "n"], weights: ClusteredWeights
) -> float:
    """Return the absolute z-score of the difference between q and p in `values`, within one subgroup."""
    q, p = (side * is_member / (side @ is_member) for side in (weights.q, weights.p))
    return abs(compute_z_score(values, weights._replace(q=q, p=p)))


def find_joint_difference(
    samples: Samples, importance: Float[np.ndarray, "columns"], column_p_values: Float[np.ndarray, "columns"]
) -> JointDifference | None:
    """Find the pair of columns whose correlation differs most between q and p.

    Ranks are taken within each sample, so a monotone change of one column is not a difference in a pair.

    Args:
        samples: The rows of q and p.
        importance: Orders the columns, if there are too many to search.
        column_p_values: Of each column alone.

    Returns:
        The pair, or None unless the evidence for it is significant, and stronger than that for either column alone.
    """
    rng = np.random.default_rng(0)  # the description need not vary with the seed
    sides = (np.flatnonzero(side & (samples.weight != 0)) for side in (samples.is_q, ~samples.is_q))
    rows = np.concatenate([rng.permutation(side)[:MAX_PAIR_ROWS] for side in sides])
    weights = ClusteredWeights.from_samples(samples, rows)
    statistics = _list_pair_statistics(samples, rows, weights, np.argsort(-importance, kind="stable"))
    owners = np.array([column for column, _, _ in statistics])
    is_pair = np.triu(owners[:, None] != owners)
    if not is_pair.any():
        return None
    x = np.array([_standardize_within_samples(values, weights) for _, _, values in statistics], np.float32)
    signed = (weights.q - weights.p).astype(np.float32)
    screening_z = np.abs((x * signed) @ x.T) / np.sqrt(np.square(x * signed) @ np.square(x).T + 1e-12)
    # A product of two indicators is too skewed for the normal approximation unless they often coincide.
    frequencies = np.array([1 if level is None else values.mean() for _, level, values in statistics])
    is_pair &= np.outer(frequencies, frequencies) * min(weights.compute_effective_sizes()) >= 5
    order = np.argsort(-screening_z[is_pair])[:CONFIRMED_PAIR_COUNT]
    candidates = [
        (abs(compute_z_score((x[i] * x[j]).astype(float), weights)), i, j) for i, j in np.argwhere(is_pair)[order]
    ]
    for z, i, j in sorted(candidates, reverse=True):
        p_value = float(2 * is_pair.sum() * compute_normal_tail(z))
        if p_value >= min(PAIR_SIGNIFICANCE_LEVEL, *column_p_values[owners[[i, j]]]):
            continue
        if statistics[j][1] is None or (statistics[i][1] is not None and frequencies[i] < frequencies[j]):
            i, j = j, i
        column, level, values = statistics[i]
        other_column, other_level, _ = statistics[j]
        if other_level is not None:
            # A change in one level also changes the correlation with the others, so test within each level.
            if level is None:
                pooled = weights._replace(q=np.abs(weights.q) + np.abs(weights.p), p=np.zeros(len(rows)))
                ranks = _rank_within_samples(samples.table[rows, column], pooled)
                values = ranks if values.min() < 0 else ranks**2
            subgroups = {each[1]: each[2] for each in statistics if each[0] == other_column}
            other_level = max(subgroups, key=lambda each: _measure_subgroup_shift(values, subgroups[each], weights))
        return JointDifference(int(column), int(other_column), other_level, p_value)
    return None


def count_shared_rows(samples: Samples) -> SharedRows:
    """Count the rows of q that are identical to a row of p.

    The fraction expected by chance is that of p's rows that are identical to another row of p.
    """
    digests = pl.DataFrame(samples.table, orient="row").hash_rows().to_numpy()
    distinct, counts = np.unique(digests[~samples.is_q], return_counts=True)
    q_digests = np.sort(digests[samples.is_q])
    is_shared = distinct[np.searchsorted(distinct, q_digests).clip(max=len(distinct) - 1)] == q_digests
    fraction = float(is_shared.mean())
    chance = float(counts[counts > 1].sum() / counts.sum())
    # Rows of p match in pairs, which doubles the variance. One pair is added for a sample that has none.
    rate = chance * (1 - chance) + 2 / counts.sum()
    standard_error = np.sqrt(rate * (1 / len(q_digests) + 2 / counts.sum()))
    excess = (fraction - chance) / (1 - chance) if fraction > chance + MIN_SHARED_ROW_Z * standard_error else 0.0
    return SharedRows(int(is_shared.sum()), fraction, chance, excess)
