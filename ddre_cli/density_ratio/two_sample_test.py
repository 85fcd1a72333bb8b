"""The test of the hypothesis that q equals p."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
lazy from scipy import sparse, special

from ddre_cli.density_ratio import thresholds
from ddre_cli.density_ratio.clustered_means import ClusteredWeights
from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.encoding import Encoding, Features
from ddre_cli.density_ratio.ensemble import encode_rows
from ddre_cli.density_ratio.long_run_variance import Variance, add_variances
from ddre_cli.density_ratio.pooled_statistics import (
    Statistic,
    list_cluster_statistics,
    list_kernel_features,
    list_marginal_statistics,
    list_recording_statistics,
)
from ddre_cli.numerics.statistics import compute_normal_tail
from ddre_cli.storage.format_v1 import FOLD_COUNT


class Significance(NamedTuple):
    """The result of `run_two_sample_test`."""

    p_value: float
    column_p_values: Float[np.ndarray, "columns"]  # of the tests that need no classifier, adjusted over the columns
    implied_kl: float  # the KL that the strongest significant one of those tests shows, to second order


class _Test(NamedTuple):
    columns: list[int]  # those that the statistic reads, if few
    p_value: float
    excess: float  # of the chi-squared statistic over its mean


def compute_z_score(values: Float[np.ndarray, "n"], weights: ClusteredWeights) -> float:
    """Return the difference of two means over its standard error under the null.

    Of the error by groups and the pooled error by rows the larger is taken, since either can be too small by chance.
    """
    signed = weights.q - weights.p
    pooled = np.abs(weights.q) * np.count_nonzero(weights.q) + np.abs(weights.p) * np.count_nonzero(weights.p)
    centered = values - pooled @ values / max(pooled.sum(), 1e-300)
    by_row = signed @ signed * (pooled @ centered**2) / max(pooled.sum(), 1e-300)
    if weights.serial is None:
        by_group = np.square(np.bincount(weights.group, signed * centered)).sum()
        return float(signed @ centered / np.sqrt(max(by_group, by_row, 1e-20)))
    variance = add_variances(_discount_change_point(weights.estimate_variances(values, values), weights))
    t = signed @ centered / np.sqrt(max(variance.value, by_row, 1e-20))
    return float(-np.sign(t) * special.ndtri(max(special.stdtr(min(variance.dof, 1e6), -abs(t)), 1e-300)))


def _discount_change_point(parts: list[Variance], weights: ClusteredWeights) -> list[Variance]:
    """Under the null two series have one spectrum, so slow variation in only one of them is drift and not noise."""
    if len(parts) < 3:
        return parts
    independent, *series = parts
    scales = weights.q @ weights.q, weights.p @ weights.p
    for own, other in ((0, 1), (1, 0)):
        limit = thresholds.MAX_VARIANCE_RATIO * series[other].value * scales[own] / scales[other]
        if (
            series[own].dof <= thresholds.MAX_CHANGE_POINT_DOF
            and series[other].dof >= thresholds.MIN_STATIONARY_DOF
            and series[own].value > limit
        ):
            return [independent, Variance(limit + series[other].value, series[other].dof)]
    return parts


def _test_classifier(log_ratios: Float[np.ndarray, "n"], samples: Samples, fold: Int[np.ndarray, "n"]) -> float:
    """Each fold's z-score is standard normal, but the folds depend on each other through their models.

    Their mean has a variance of at most 1 whatever that dependence is, so it is read as a single z-score. A fold of a
    time series has too few blocks for a variance, so there the mean is derived from the score of the whole series.
    """
    if samples.serial is not None:
        return compute_normal_tail(
            compute_z_score(np.tanh(log_ratios / 2), ClusteredWeights.from_samples(samples)) / np.sqrt(FOLD_COUNT)
        )
    scores = []
    for rows in (np.flatnonzero(fold == k) for k in range(FOLD_COUNT)):
        has_both_sides = samples.is_q[rows].any() and not samples.is_q[rows].all()
        scores.append(
            compute_z_score(np.tanh(log_ratios[rows] / 2), ClusteredWeights.from_samples(samples, rows))
            if has_both_sides
            else 0.0
        )
    return compute_normal_tail(float(np.mean(scores)))


def _test_all_levels(
    level: Int[np.ndarray, "n"], terms: Float[np.ndarray, "n"], weights: ClusteredWeights
) -> tuple[float, float]:
    """Test that `terms` sum to zero, in expectation, over the rows of each `level`. A level of -1 is excluded.

    Returns:
        The p-value, from a scaled chi-squared distribution with the same mean and variance as the sum of squared
        z-scores, and the amount by which that sum exceeds its mean.
    """
    rows = np.flatnonzero((level >= 0) & (terms != 0))
    levels = level[rows]
    level_count = level.max() + 1
    cluster = weights.cluster
    sums = sparse.csr_array((terms[rows], (cluster[rows], levels)), shape=(cluster.max() + 1, level_count))
    covariance = (sums.T @ sums).toarray()
    # Under the null every level has the same variance per row, and the products within a cluster add to it.
    by_row = np.bincount(levels, minlength=level_count) * np.mean(np.square(terms[rows]))
    variance = by_row + np.maximum(np.diag(covariance) - np.bincount(levels, terms[rows] ** 2, level_count), 0) + 1e-100
    squared_correlation = covariance**2 / np.outer(variance, variance)
    np.fill_diagonal(squared_correlation, 1 + sums.power(4).sum(axis=0) / variance**2 / 2)  # with the excess kurtosis
    dof = level_count**2 / squared_correlation.sum()
    statistic = np.sum(sums.sum(axis=0) ** 2 / variance)
    return float(special.chdtrc(dof, statistic * dof / level_count)), float(statistic - level_count)


def _test_kernel_mean(features: Float[np.ndarray, "n k"], weights: ClusteredWeights) -> _Test:
    """Test that `features` have equal means in q and p, by a ridge-regularized Hotelling statistic."""
    cluster = weights.cluster
    terms = (features - features.mean(axis=0)) * (weights.q - weights.p)[:, None]
    cluster_sums = sparse.csr_array((np.ones(len(cluster)), (cluster, np.arange(len(cluster))))) @ terms
    # As for one statistic, the pooled covariance by rows is more stable, and the products within clusters add to it.
    within_clusters, axes = np.linalg.eigh(cluster_sums.T @ cluster_sums - terms.T @ terms)
    by_row = np.cov(features.T) * np.square(weights.q - weights.p).sum()
    variances, axes = np.linalg.eigh(by_row + (axes * within_clusters.clip(0)) @ axes.T)
    regularized = variances.clip(0) + thresholds.KERNEL_RIDGE * variances.mean() + 1e-100
    scales = variances.clip(0) / regularized + 1e-12
    statistic = np.sum((terms.sum(axis=0) @ axes) ** 2 / regularized)
    # Pearson's approximation matches three moments of this weighted sum of chi-squared variables.
    mean, second, third = (np.sum(scales**power) for power in (1, 2, 3))
    dof = second**3 / third**2
    return _Test([], float(special.chdtrc(dof, max(dof + (statistic - mean) * second / third, 0))), statistic - mean)


def _test_rare_levels(samples: Samples) -> Iterator[_Test]:
    """Test each level that is too rare for a normal approximation, exactly. Rows must be exchangeable."""
    sides = samples.is_q, ~samples.is_q
    if samples.cluster.max() + 1 < len(samples.is_q) or any(np.ptp(samples.weight[side]) for side in sides):
        return
    q_fraction = samples.is_q.mean()
    smaller_fraction = min(q_fraction, 1 - q_fraction)
    for column, (values, level_count) in enumerate(zip(samples.table.T, samples.levels)):
        level = (np.nan_to_num(values, nan=level_count) if level_count else np.isnan(values)).astype(int)
        counts = np.bincount(level)
        is_rare = counts * smaller_fraction < thresholds.MIN_EXPECTED_COUNT
        is_informative = smaller_fraction**counts < thresholds.MAX_ATTAINABLE_P_VALUE
        for index in np.flatnonzero(is_rare & is_informative):
            q_count = np.count_nonzero(samples.is_q[level == index])
            tails = (
                special.bdtr(q_count, counts[index], q_fraction),
                special.bdtrc(q_count - 1, counts[index], q_fraction),
            )
            yield _Test([column], float(2 * min(tails)), 0.0)


def _test_each(statistics: Iterable[Statistic], weights: ClusteredWeights) -> list[_Test]:
    scores = ((columns, compute_z_score(values, weights)) for columns, values in statistics)
    return [_Test(columns, 2 * compute_normal_tail(abs(z)), z**2 - 1) for columns, z in scores]


def _list_categories(
    features: Features, encoding: Encoding, weights: ClusteredWeights
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each column that has many common levels, with each row's index among those levels, or -1."""
    smaller_row_count = min(np.count_nonzero(weights.q), np.count_nonzero(weights.p))
    code_columns = encoding.indicator_columns[~np.isnan(encoding.indicator_levels)]
    for column in np.unique(code_columns).tolist():
        _, level, counts = np.unique(features.values[:, column], return_inverse=True, return_counts=True)
        is_common = counts / len(level) * smaller_row_count >= thresholds.MIN_EXPECTED_COUNT / 2
        if is_common.sum() >= thresholds.MIN_OMNIBUS_LEVELS:
            yield column, np.where(is_common, np.cumsum(is_common) - 1, -1)[level]


def _test_homogeneity(samples: Samples, encoding: Encoding, rows: Int[np.ndarray, "m"]) -> list[list[_Test]]:
    """Return the families of tests of q against p."""
    features = encode_rows(encoding, samples.table, rows)
    weights = ClusteredWeights.from_samples(samples, rows)
    marginal = _test_each(list_marginal_statistics(features, encoding, min(weights.compute_effective_sizes())), weights)
    categories = _list_categories(features, encoding, weights)
    omnibus = [_Test([column], *_test_all_levels(each, weights.q - weights.p, weights)) for column, each in categories]

    rng = np.random.default_rng(0)  # the statistics need not vary with the seed
    rows = rows[: thresholds.MAX_MULTIVARIATE_TEST_ROWS]
    features = features.take(slice(len(rows)))
    weights = ClusteredWeights.from_samples(samples, rows)
    smaller_size = min(weights.compute_effective_sizes())
    recording = _test_each(list_recording_statistics(samples.table[rows], samples.levels, smaller_size), weights)
    clusters = _test_each(list_cluster_statistics(rng, features, smaller_size), weights)
    has_rows = smaller_size >= thresholds.MIN_KERNEL_TEST_ROWS
    kernels = [_test_kernel_mean(each, weights) for each in list_kernel_features(rng, features)] if has_rows else []
    return [marginal, omnibus, [*recording, *_test_rare_levels(samples)], clusters, kernels]


def _test_independence(
    samples: Samples, encoding: Encoding, rows: Int[np.ndarray, "m"], in_x: Bool[np.ndarray, "columns"]
) -> list[list[_Test]]:
    """Return the families of tests of products across x and y."""
    features = encode_rows(encoding, samples.table, rows)
    weights = ClusteredWeights.from_samples(samples, rows)
    uncentered = list_marginal_statistics(features, encoding, min(weights.compute_effective_sizes()))
    marginals = [(columns, values - weights.q @ values) for columns, values in uncentered]
    x, y = (
        [each for each in marginals if in_x[each[0][0]] == side][: thresholds.MAX_CROSSED_STATISTICS]
        for side in (True, False)
    )
    products = ((i + j, np.tanh(a * b / (2 * a.std() * b.std() + 1e-12))) for i, a in x for j, b in y)
    omnibus = [
        # The values are centered, so the unpaired rows would only add noise.
        _Test([column, *other], *_test_all_levels(level, weights.q * values, weights))
        for column, level in _list_categories(features, encoding, weights)
        for other, values in (y if in_x[column] else x)
    ]
    return [_test_each(products, weights), omnibus]


def run_two_sample_test(
    log_ratios: Float[np.ndarray, "n"],
    samples: Samples,
    fold: Int[np.ndarray, "n"],
    encoding: Encoding,
    rows: Int[np.ndarray, "m"],
    in_x: Bool[np.ndarray, "columns"] | None,
) -> Significance:
    """Join the classifier's test and each family of tests on `pooled_statistics` by Bonferroni's rule.

    The families need no training, so they use every row and find shifts too small for the classifier. Where p is the
    product of q's marginals, they test products across x and y.

    Args:
        log_ratios: Out of fold.
        samples: The rows of q and p.
        fold: Each row's fold.
        encoding: The encoding of `samples`.
        rows: The indices of the subsample for the tests that need no training.
        in_x: For mutual information, whether each column is in x.
    """
    if in_x is None:
        families = _test_homogeneity(samples, encoding, rows)
    else:
        families = _test_independence(samples, encoding, rows, in_x)
    family_count = 1 + sum(map(bool, families))
    p_value = min(family_count * _test_classifier(log_ratios, samples, fold), 1.0)
    column_p_values = np.ones(samples.table.shape[1])
    largest_excess = 0.0
    for family in families:
        for test in family:
            adjusted = family_count * len(family) * test.p_value
            p_value = min(p_value, adjusted)
            column_p_values[test.columns] = np.minimum(column_p_values[test.columns], adjusted)
            largest_excess = max(largest_excess, test.excess if adjusted < thresholds.SIGNIFICANCE_LEVEL else 0)
    weights = ClusteredWeights.from_samples(samples, rows)
    implied_kl = largest_excess * (weights.q @ weights.q + weights.p @ weights.p) / 2
    return Significance(p_value, column_p_values, implied_kl)
