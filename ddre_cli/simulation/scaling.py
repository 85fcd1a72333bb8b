"""The map from a table's columns to the standardized values and intervals that a learned density models.

A value on a lattice, such as a count, stands for the interval that rounds to it. A frequent minimum or maximum stands
for everything beyond it. Both then have a probability, and every other value has a density.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ddre_cli.numerics.types import Array
from ddre_cli.simulation import thresholds
from ddre_cli.storage import format_v1
from ddre_cli.storage.format_v1 import DENSITY_OPEN_BOUND, DENSITY_POINT_WIDTH
from ddre_cli.storage.records import stored_as


class Intervals(NamedTuple):
    """The standardized interval of each value. That of a continuous value is very narrow."""

    lower: Float[Array, "*n d"]
    upper: Float[Array, "*n d"]
    width: Float[Array, "*n d"]  # the difference, which float32 could not compute


class ScaledRows(NamedTuple):
    """Rows in standardized space, in float32."""

    values: Float[Array, "*n d"]
    intervals: Intervals | None = None  # None if every column is continuous


@stored_as(format_v1.SCALING_KEYS)
class Scaling(NamedTuple):
    """Each column's map (asinh((x - origin) / linear_range) - center) / scale, and its point masses."""

    origin: Float[Array, " d"]
    linear_range: Float[Array, " d"]  # the map is linear well within this distance of `origin`, and logarithmic beyond
    center: Float[Array, " d"]
    scale: Float[Array, " d"]
    step: Float[Array, " d"]  # of the lattice; 0 for a continuous column
    edges: Float[Array, "2 d"]  # the minimum and the maximum if they are point masses, or else infinite

    def standardize(self, x: Float[Array, "*n d"]) -> Float[Array, "*n d"]:
        """Return the standardized values of the rows `x`."""
        return (x.__array_namespace__().asinh((x - self.origin) / self.linear_range) - self.center) / self.scale

    def unstandardize(self, values: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
        """Invert `standardize` at `values`."""
        return self.origin + self.linear_range * np.sinh(self.center + self.scale * values)

    def compute_log_slopes(self, x: Float[Array, "*n d"]) -> Float[Array, "*n d"]:
        """Return the log derivative of `standardize` at each element of `x`."""
        xp = x.__array_namespace__()
        return -xp.log(xp.hypot(x - self.origin, self.linear_range) * self.scale)

    def find_point_masses(self, x: Float[np.ndarray, "n d"]) -> Bool[np.ndarray, "n d"]:
        """Return which elements of `x` have a probability and not a density."""
        return (self.step > 0) | (x <= self.edges[0]) | (x >= self.edges[1])

    @property
    def has_point_masses(self) -> bool:
        """Whether any column has a lattice or a frequent extreme."""
        return bool(self.step.any() or np.isfinite(self.edges).any())

    def scale_rows(self, x: Float[np.ndarray, "n d"]) -> ScaledRows:
        """Return the standardized values of `x`, and their intervals if any column has point masses."""
        values = self.standardize(x).astype(np.float32)
        if not self.has_point_masses:
            return ScaledRows(values)
        lower = np.where(x <= self.edges[0], -DENSITY_OPEN_BOUND, self.standardize(x - self.step / 2))
        upper = np.where(x >= self.edges[1], DENSITY_OPEN_BOUND, self.standardize(x + self.step / 2))
        width = np.where(self.find_point_masses(x), upper - lower, DENSITY_POINT_WIDTH)
        return ScaledRows(values, Intervals(*np.float32([lower, upper, width])))

    def compute_log_jacobian(self, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " n"]:
        """Return the term that converts a log probability of `scale_rows(x)` to a log density of `x`."""
        interval_count = self.has_point_masses * np.sum(~self.find_point_masses(x), axis=1)
        return self.sum_log_slopes(x) - interval_count * np.log(DENSITY_POINT_WIDTH)

    def sum_log_slopes(self, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " n"]:
        """Return the sum of `compute_log_slopes` over the continuous values in each row of `x`."""
        return np.sum(self.compute_log_slopes(x), axis=1, where=~self.find_point_masses(x))


def _find_lattice_step(levels: Float[np.ndarray, " m"], row_count: int) -> float:
    """Return the spacing of the sorted distinct `levels`, or 0 if they are on no lattice that matters."""
    if len(levels) < 2:
        return 1.0
    if np.all(levels % 1 == 0) and np.abs(levels).max() < thresholds.MAX_LATTICE_INTEGER:
        return float(np.gcd.reduce(np.diff(levels).astype(np.int64)))
    if len(levels) > thresholds.MAX_LATTICE_LEVEL_FRACTION * row_count:
        return 0.0
    gaps = np.diff(levels)
    multiples = gaps / gaps.min()
    is_lattice = np.abs(multiples - multiples.round()).max() < thresholds.LATTICE_TOLERANCE
    return float(gaps.sum() / multiples.round().sum()) if is_lattice else 0.0


def find_edges(x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "2 d"]:
    """Return the minimum and the maximum of each column of `x` if they are point masses, or else infinity."""
    extremes = np.array([x.min(axis=0), x.max(axis=0)])
    is_frequent = (x == extremes[:, None]).sum(axis=1) >= thresholds.count_edge_ties(len(x))
    return np.where(is_frequent, extremes, [[-np.inf], [np.inf]])


def _fit_column(x: Float[np.ndarray, " n"]) -> tuple[float, ...]:
    """Return one column's entries of `Scaling`. Its map is the one under which it is most nearly normal."""
    levels = np.unique(x)
    step = _find_lattice_step(levels, len(x))
    median = float(np.median(x))
    spread = float(np.median(np.abs(levels - median))) or 1.0
    candidates = [(0.0, median, thresholds.LINEAR_RANGE_FACTOR * max(np.ptp(x), spread))]
    if len(levels) > 2:
        candidates.append((thresholds.MIN_COMPRESSION_GAIN, median, spread))
        if levels[0] >= 0:
            candidates.append((thresholds.MIN_LOGARITHM_GAIN, 0.0, float(levels[levels > 0][0])))

    def compute_loss(candidate: tuple[float, float, float]) -> float:
        margin, origin, linear_range = candidate
        log_slopes = -np.log(np.hypot(x - origin, linear_range))
        return margin + np.log(np.asinh((x - origin) / linear_range).std() + 1e-300) - log_slopes.mean()

    _, origin, linear_range = min(candidates, key=compute_loss)
    mapped = np.asinh((x - origin) / linear_range)
    return origin, linear_range, mapped.mean(), mapped.std() or 1 / linear_range, step


def fit_scaling(x: Float[np.ndarray, "n d"], *, is_continuous: bool = False) -> Scaling:
    """Fit the scaling of the finite rows `x`. With `is_continuous`, no value is a point mass."""
    origin, linear_range, center, scale, step = np.reshape([_fit_column(column) for column in x.T], (-1, 5)).T
    if is_continuous:
        return Scaling(origin, linear_range, center, scale, 0 * step, np.outer([-np.inf, np.inf], np.ones_like(step)))
    return Scaling(origin, linear_range, center, scale, step, find_edges(x))
