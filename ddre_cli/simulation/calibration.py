"""Simulation-based calibration (Talts et al. 2018) from weighted candidates.

If the posterior is right, the true point is each of a simulation's candidates with the probability that the
discriminator gives it. Its randomized rank under those probabilities is then uniform, for any number of candidates.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
lazy from scipy import stats

from ddre_cli.simulation import thresholds


class Calibration(NamedTuple):
    """The ranks of held-out simulations' true values in their posteriors, and a test of their uniformity."""

    ranks: Float[np.ndarray, "n statistics"]  # of each parameter, and last of the posterior density
    p_value: float
    max_error: float  # the largest difference between a nominal and an observed probability
    worst_statistic: int

    @property
    def coverage(self) -> float:
        """The fraction of the parameters' central 90% intervals that hold the true value."""
        return float(np.mean(np.abs(self.ranks[:, :-1] - 0.5) < 0.45))

    @property
    def is_miscalibrated(self) -> bool:
        """Whether the error is both significant and large enough to matter."""
        return self.p_value < thresholds.CALIBRATION_LEVEL and self.max_error > thresholds.MAX_CALIBRATION_ERROR


def measure_calibration(
    rng: np.random.Generator, statistics: Float[np.ndarray, "n k statistics"], probabilities: Float[np.ndarray, "n k"]
) -> Calibration:
    """Rank the true values, and test the one-sided and the central intervals of each statistic.

    Args:
        rng: Breaks ties.
        statistics: Each candidate's parameters and log posterior density. The first candidate is the true one.
        probabilities: The probability that each candidate is the true one.

    Returns:
        The ranks and the test.
    """
    true_values = statistics[:, :1]
    below, tied = (
        np.einsum("nks,nk->ns", each, probabilities) for each in (statistics < true_values, statistics == true_values)
    )
    ranks = below + rng.random(below.shape) * tied
    tests = stats.kstest(np.hstack([ranks, np.abs(2 * ranks - 1)]), stats.uniform.cdf, axis=0)
    worst = int(tests.statistic.argmax())
    p_value = min(float(tests.pvalue[worst]) * len(tests.pvalue), 1.0)
    return Calibration(ranks, p_value, float(tests.statistic[worst]), worst % ranks.shape[1])


def find_prior_mismatch(
    points: Float[np.ndarray, "n statistics"], prior_points: Float[np.ndarray, "m statistics"]
) -> int | None:
    """Return the statistic whose distribution in `points` differs most from that in `prior_points`, if any does."""
    tests = stats.ks_2samp(points, prior_points, method="asymp")
    worst = int(tests.statistic.argmax())
    is_significant = tests.pvalue[worst] * len(tests.pvalue) < thresholds.PRIOR_MISMATCH_LEVEL
    return worst if is_significant and tests.statistic[worst] > thresholds.MAX_PRIOR_CDF_ERROR else None
