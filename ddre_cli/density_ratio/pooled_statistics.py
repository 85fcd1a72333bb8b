"""Statistics for the two-sample test. They are fitted to the pooled rows without labels, so every row can test them."""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Float, Int
lazy from scipy.cluster import vq

from ddre_cli.density_ratio import thresholds
from ddre_cli.density_ratio.encoding import Encoding, Features

type Statistic = tuple[list[int], Float[np.ndarray, "n"]]  # the columns that it reads, if few, and its bounded values

CLUSTER_COUNTS = (2, 4, 8, 16)
MAX_CLUSTERING_ROWS = 1_000
MAX_CLUSTERING_DIMENSIONS = 32
BANDWIDTHS = (0.1, 0.3, 1.0)  # times the root mean squared distance between rows
FOURIER_FEATURE_COUNT = 64  # for each bandwidth


def _is_testable(indicator: np.ndarray, smaller_size: float) -> bool:
    return smaller_size * min(indicator.mean(), 1 - indicator.mean()) >= thresholds.MIN_EXPECTED_COUNT


def list_marginal_statistics(features: Features, encoding: Encoding, smaller_size: float) -> Iterator[Statistic]:
    """Yield each column's rank, distance from the median rank, and indicators.

    Args:
        features: The pooled rows.
        encoding: Their encoding.
        smaller_size: The effective size of the smaller sample, which sets how rare a tested value may be.
    """
    for column, scores in zip(encoding.numeric_columns, features.scores.T):
        ranks = np.tanh(0.8 * scores.astype(float))
        if np.mean(ranks != np.median(ranks)) >= min(thresholds.MIN_EXPECTED_COUNT / smaller_size, 0.8):
            yield from (([column], ranks), ([column], ranks**2))
    is_binary = np.bincount(encoding.indicator_columns) == 2
    for column, level, indicator in zip(encoding.indicator_columns, encoding.indicator_levels, features.indicators.T):
        is_complement = is_binary[column] and level == 0
        if not is_complement and _is_testable(indicator, smaller_size):
            yield [column], indicator.astype(float)


def _list_rounding_indicators(values: Float[np.ndarray, "n"]) -> Iterator[np.ndarray]:
    """Yield whether each value is a multiple of 10ᵏ, for each power that is coarse against the column's spread."""
    if not len(known := values[~np.isnan(values)][:500]):
        return
    low, high = np.quantile(known, [0.1, 0.9])
    finest = max(thresholds.MIN_ROUNDING_FRACTION * (high - low), 1e-4 * max(abs(low), abs(high)))  # above float32's
    for unit in 10 ** (np.ceil(np.log10(finest)) + np.arange(3)) if high > low else ():
        if 0.02 < np.mean(np.abs(known / unit - np.round(known / unit)) < 0.005) < 1:
            yield np.abs(values / unit - np.round(values / unit)) < 0.005


def list_recording_statistics(
    table: Float[np.ndarray, "n columns"], levels: Int[np.ndarray, "columns"], smaller_size: float
) -> Iterator[Statistic]:
    """Yield indicators of rounded numbers and of rare labels, which a change in how data is recorded affects.

    Args:
        table: The pooled rows, as numbers and level indices.
        levels: Each category's number of levels, and 0 for a numeric column.
        smaller_size: The effective size of the smaller sample, which sets how rare a tested value may be.
    """
    for column, (values, level_count) in enumerate(zip(table.T, levels)):
        if level_count:
            level = np.nan_to_num(values, nan=level_count).astype(int)
            expected_counts = np.bincount(level)[level] * smaller_size / len(level)
            indicators = iter([expected_counts < 1, expected_counts < thresholds.MIN_EXPECTED_COUNT])
        else:
            indicators = _list_rounding_indicators(values)
        yield from (([column], each.astype(float)) for each in indicators if _is_testable(each, smaller_size))


def list_cluster_statistics(rng: np.random.Generator, features: Features, smaller_size: float) -> Iterator[Statistic]:
    """Yield the membership and the spread of each k-means cluster of the numeric columns, at several resolutions.

    Args:
        rng: The random source.
        features: The pooled rows, in random order.
        smaller_size: The effective size of the smaller sample, which sets how small a tested cluster may be.
    """
    x = features.linear.clip(-4, 4)
    if x.shape[1] > MAX_CLUSTERING_DIMENSIONS:
        x = x @ rng.standard_normal((x.shape[1], MAX_CLUSTERING_DIMENSIONS), np.float32)
    for count in CLUSTER_COUNTS:
        if not x.shape[1] or smaller_size < count * thresholds.MIN_EXPECTED_COUNT:
            return
        cluster, distance = vq.vq(x, vq.kmeans(x[:MAX_CLUSTERING_ROWS], count, iter=3, thresh=1e-3, rng=rng)[0])
        for is_member in (cluster == index for index in np.unique(cluster)):
            if _is_testable(is_member, smaller_size):
                spread = np.tanh((distance / (2 * np.median(distance[is_member]) + 1e-6)) ** 2, dtype=float)
                yield from (([], is_member.astype(float)), ([], is_member * (spread - spread[is_member].mean())))


def list_kernel_features(rng: np.random.Generator, features: Features) -> Iterator[np.ndarray]:
    """Yield random Fourier features [n, FOURIER_FEATURE_COUNT] of a Gaussian kernel, for each bandwidth.

    Args:
        rng: The random source.
        features: The pooled rows.
    """
    x = np.hstack([features.scores.clip(-3, 3), features.indicators])
    typical_distance = np.sqrt(2 * x.var(axis=0).sum()) + 1e-6
    for bandwidth in BANDWIDTHS:
        frequencies = rng.standard_normal((x.shape[1], FOURIER_FEATURE_COUNT // 2), np.float32)
        phases = x @ frequencies / np.float32(bandwidth * typical_distance)
        yield np.hstack([np.cos(phases), np.sin(phases)]).astype(float)
