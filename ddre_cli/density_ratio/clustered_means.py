"""Weighted means over q and p, with errors that allow for groups and for serial dependence."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ddre_cli.density_ratio.datasets import Samples, SerialLayout, get_clusters
from ddre_cli.density_ratio.encoding import RowIndex
from ddre_cli.density_ratio.long_run_variance import Variance, add_variances, estimate_long_run_variance
from ddre_cli.numerics.statistics import Estimate, compute_effective_size


class ClusteredWeights(NamedTuple):
    """Each row's weight in a mean over q and in a mean over p, and the dependence between the rows."""

    q: Float[np.ndarray, "n"]  # sums to 1 and is zero on p's rows
    p: Float[np.ndarray, "n"]
    group: Int[np.ndarray, "n"]
    serial: SerialLayout | None = None

    @classmethod
    def from_samples(cls, samples: Samples, rows: RowIndex = slice(None)) -> ClusteredWeights:
        """Return the normalized weights of the selected `rows` of `samples`."""
        weight = samples.weight[rows]
        is_q = samples.is_q[rows]
        q, p = (weight * side / (weight[side].sum() or 1) for side in (is_q, ~is_q))
        return cls(q, p, samples.group[rows], None if samples.serial is None else samples.serial.take(rows))

    @property
    def cluster(self) -> Int[np.ndarray, "n"]:
        """As `Samples.cluster`."""
        return get_clusters(self.group, self.serial)

    def compute_effective_sizes(self) -> tuple[float, float]:
        """Return the effective numbers of groups in q and in p."""
        q_size, p_size = (max(compute_effective_size(np.bincount(self.group, side)), 1.0) for side in (self.q, self.p))
        return q_size, p_size

    def estimate_variances(self, q_values: Float[np.ndarray, "n"], p_values: Float[np.ndarray, "n"]) -> list[Variance]:
        """Return the independent parts of the variance of E_q[`q_values`] - E_p[`p_values`].

        The first part is from the independent groups, and there is one more for each time series.
        """
        influence = self.q * (q_values - self.q @ q_values) - self.p * (p_values - self.p @ p_values)
        if self.serial is None:
            return [Variance(float(np.square(np.bincount(self.group, influence)).sum()), np.inf)]
        series = self.serial.series
        independent = Variance(float(np.square(np.bincount(self.group, influence * (series < 0))).sum()), np.inf)
        masks = [mask for index in range(series.max() + 1) if (mask := series == index).any()]
        return [independent, *(estimate_long_run_variance(influence[m], self.serial.position[m]) for m in masks)]

    def estimate_difference(self, q_values: Float[np.ndarray, "n"], p_values: Float[np.ndarray, "n"]) -> Estimate:
        """Return E_q[`q_values`] - E_p[`p_values`], with its standard error."""
        variance = add_variances(self.estimate_variances(q_values, p_values))
        student_inflation = 1 + 2.5 / variance.dof  # so that two standard errors cover as they do for a normal
        difference = self.q @ q_values - self.p @ p_values
        return Estimate(float(difference), float(np.sqrt(variance.value * student_inflation)))
