"""Tests of independence from covariances between functions of x and functions of y."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
lazy from scipy import special

from ddre_cli.density_ratio.clustered_means import ClusteredWeights
from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.long_run_variance import add_variances
from ddre_cli.density_ratio.mutual_information import compute_normal_scores

MAX_SCORE = 2.5  # normal scores are clipped, so that no row dominates a covariance
MAX_TESTED_LEVELS = 24  # the most frequent of a column; a learned statistic covers the others
MAX_PROBES = 64  # on each side; more would lose power to the correction
MIN_LEVEL_COUNT = 5  # of rows with and without an indicator
CROSS_FITTING_VARIANCE = 2.0  # each pair of rows enters a cross-fitted statistic twice: in training and in testing


class Probes(NamedTuple):
    """Standardized, bounded functions of one side's columns."""

    values: Float[np.ndarray, "n probes"]
    is_location: Bool[np.ndarray, "probes"]  # a score or an indicator, as opposed to a measure of spread


def build_probes(samples: Samples) -> Probes:
    """Return the clipped normal score, its absolute value and the indicators of each column of `samples`."""
    locations: list[np.ndarray] = []
    spreads: list[np.ndarray] = []
    for values, level_count in zip(samples.table.T, samples.levels):
        if level_count:
            counts = np.bincount(np.nan_to_num(values).astype(int))
            levels = np.argsort(-counts, kind="stable")[: 1 if level_count == 2 else MAX_TESTED_LEVELS]
            indicators = [values == level for level in levels]
        else:
            scores = np.nan_to_num(compute_normal_scores(values)).clip(-MAX_SCORE, MAX_SCORE)
            locations.append(scores)
            spreads.append(np.abs(scores))
            indicators = [np.isnan(values)]
        locations += [each for each in indicators if min(each.sum(), (~each).sum()) >= MIN_LEVEL_COUNT]
    probes = np.array([*locations, *spreads], float).reshape(-1, len(samples.table)).T
    kept = np.flatnonzero(np.ptp(probes, axis=0) > 0)[:MAX_PROBES]
    probes = probes[:, kept]
    return Probes((probes - probes.mean(axis=0)) / probes.std(axis=0), kept < len(locations))


class MeanTest:
    """Tests whether terms, one for each row, have mean zero. It allows for groups and serial dependence."""

    def __init__(self, samples: Samples) -> None:
        self.weights = ClusteredWeights.from_samples(samples)
        self.dof = max(self.weights.compute_effective_sizes()[0] - 1, 1)

    def compute_standard_error(self, terms: Float[np.ndarray, "n"]) -> float:
        """Return the standard error of the mean of `terms`."""
        return self.weights.estimate_difference(terms, terms).se

    def compute_tail(
        self, mean: float, terms: Sequence[np.ndarray], null_variance: float, inflation: float = 1.0
    ) -> float:
        """Return the one-sided p-value of a mean.

        Args:
            mean: The statistic.
            terms: Each [n], with a mean that varies as the statistic does. The largest variance is used.
            null_variance: The variance of one term if the rows are exchangeable. It is a floor, since the sample
                variance of sparse terms can be too small by chance.
            inflation: A factor on the variance.
        """
        variance = max(add_variances(self.weights.estimate_variances(each, each)) for each in terms)
        value = max(variance.value, null_variance / len(terms[0]), 1e-24) * inflation
        return float(special.stdtr(min(variance.dof, self.dof), -mean / np.sqrt(value)))


class ProjectedProbes(NamedTuple):
    """The residuals of the probes of x and of y from one least-squares projection."""

    x: Float[np.ndarray, "n x_probes"]
    y: Float[np.ndarray, "n y_probes"]
    dof_fraction: float  # the residual degrees of freedom, over n


def iter_covariance_families(
    test: MeanTest, x: Probes, y: Probes, projected: ProjectedProbes | None = None
) -> Iterator[list[float]]:
    """Test that each probe of x is uncorrelated with each of y.

    Args:
        test: The dependence between the rows.
        x: The probes of x, less their conditional means.
        y: The same for y.
        projected: For a conditional test, the values of `x` and `y` after a least-squares projection.

    Yields:
        The two-sided p-values of the pairs of locations, and then those of the other pairs.
    """
    x_projected, y_projected, dof_fraction = projected or (x.values, y.values, 1.0)
    p_values = np.ones((len(x.is_location), len(y.is_location)))
    for i, j in np.ndindex(p_values.shape):
        products = x_projected[:, i] * y_projected[:, j]
        terms = [products / np.sqrt(dof_fraction)]
        if projected:  # a projection correlates the residuals of different groups, which these terms are free of
            terms += [x_projected[:, i] * y.values[:, j], x.values[:, i] * y_projected[:, j]]
        null_variance = np.mean(x_projected[:, i] ** 2) * np.mean(y_projected[:, j] ** 2) / dof_fraction
        p_values[i, j] = 2 * test.compute_tail(abs(products.mean()), terms, null_variance)
    is_location_pair = np.outer(x.is_location, y.is_location)
    yield p_values[is_location_pair].tolist()
    yield p_values[~is_location_pair].tolist()


def combine_families(families: Sequence[Sequence[float]]) -> float:
    """Return one p-value by Bonferroni's rule, giving each non-empty one of `families` an equal weight."""
    adjusted = [len(family) * min(family) for family in families if family]
    return min(len(adjusted) * min(adjusted), 1.0) if adjusted else 1.0
