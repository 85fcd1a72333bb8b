"""A change of variables that centers and scales each continuous coordinate given one discrete variable, its parent.

In spike-and-slab regression a coefficient is narrow if its indicator is 1, and follows its wide prior otherwise. A
Gibbs update at a fixed coefficient then rarely switches the indicator on. At a fixed standardized coefficient it does.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ddre_cli.discrete import thresholds
from ddre_cli.discrete.densities import FactorProgram, Positions


class Standardization(NamedTuple):
    """The location and scale of each continuous coordinate, for each value of its parent."""

    parents: Int[np.ndarray, " u"]
    locations: Float[np.ndarray, "u k"]
    scales: Float[np.ndarray, "u k"]

    def _look_up(self, positions: Positions) -> tuple[Float[np.ndarray, "n u"], Float[np.ndarray, "n u"]]:
        indices = positions[:, self.parents].astype(int) + self.scales.shape[1] * np.arange(len(self.parents))
        return self.locations.take(indices), self.scales.take(indices)

    def standardize(self, positions: Positions) -> Positions:
        """Return `positions` in the new coordinates."""
        locations, scales = self._look_up(positions)
        count = len(self.parents)
        return np.hstack([positions[:, :-count], (positions[:, -count:] - locations) / scales])

    def restore(self, positions: Positions) -> Positions:
        """Return `positions`, which are in the new coordinates, in the original ones."""
        locations, scales = self._look_up(positions)
        count = len(self.parents)
        return np.hstack([positions[:, :-count], locations + scales * positions[:, -count:]])

    def transform_program(self, program: FactorProgram) -> FactorProgram:
        """Return `program` in the new coordinates, as one factor, which has the same integral."""
        log_scales = self._replace(scales=np.log(self.scales))

        def merge_factors(positions: Positions, factors: np.ndarray) -> Float[np.ndarray, "n 2"]:
            totals = factors.sum(axis=1) + log_scales._look_up(positions)[1].sum(axis=1)
            return np.column_stack([np.zeros(len(totals)), totals])

        def evaluate_with_gradient(positions: Positions) -> tuple[np.ndarray, np.ndarray]:
            factors, gradient = program.evaluate_with_gradient(self.restore(positions))
            return merge_factors(positions, factors), gradient * self._look_up(positions)[1]

        return program._replace(
            scopes=[(), tuple(range(len(program.cardinalities)))],
            evaluate_factors=lambda x: merge_factors(x, program.evaluate_factors(self.restore(x))),
            evaluate_with_gradient=evaluate_with_gradient,
            cost=program.cost + thresholds.STANDARDIZATION_COST * len(self.parents),
            initial_positions=self.standardize(program.initial_positions),
        )


def fit_standardization(cardinalities: Int[np.ndarray, " v"], particles: Positions) -> Standardization | None:
    """Give each continuous coordinate the parent under which a normal distribution fits it best.

    Args:
        cardinalities: The number of values of each discrete variable.
        particles: Approximate samples from the target.

    Returns:
        The map, or None if no parent explains much of any coordinate.
    """
    states, continuous = np.hsplit(particles, [len(cardinalities)])
    center = continuous.mean(axis=0)
    spread = continuous.std(axis=0)
    residuals = (continuous - center) / spread
    indicators = (states.T[:, None] == np.arange(cardinalities.max())[:, None]).astype(float)
    counts = indicators.sum(axis=2, keepdims=True)
    is_estimable = counts >= thresholds.MIN_STANDARDIZATION_COUNT
    means = np.where(is_estimable, indicators @ residuals / counts.clip(1), 0)
    variances = np.where(is_estimable, indicators @ residuals**2 / counts.clip(1) - means**2, 1)
    variances = np.where(variances > thresholds.MIN_VARIANCE_RATIO, variances, 1)
    gains = -(counts * np.log(variances)).sum(axis=1) / (2 * len(particles))
    if not gains.max() >= thresholds.MIN_STANDARDIZATION_GAIN:
        return None
    parents = gains.argmax(axis=0)
    selection = (parents, slice(None), np.arange(len(parents)))
    locations = center[:, None] + spread[:, None] * means[selection]
    return Standardization(parents, locations, spread[:, None] * np.sqrt(variances[selection]))
