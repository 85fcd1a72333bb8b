"""Starting points for modes whose basins of attraction are too narrow for random starts to reach."""

import itertools
import logging
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.sampling import defaults
from ddre_cli.sampling.budget import SamplingBudget
from ddre_cli.sampling.lbfgs import maximize_lbfgs

logger = logging.getLogger(__name__)


class ScanResult(NamedTuple):
    """The result of `scan_coordinates`."""

    starts: Float[np.ndarray, "n d"]
    is_resolved: bool  # False if a finer grid still revealed more maxima when the budget ran out
    rugged_count: int  # coordinates with so many maxima that the others were optimized along them


def screen_prior(rng: np.random.Generator, density: LogDensity, budget: SamplingBudget) -> Float[np.ndarray, "n d"]:
    """Return the highest of `budget.screening_count` initial points of `density`, which are drawn with `rng`."""
    if not budget.screening_count:
        return np.zeros((0, density.dim))
    points = density.sample_initial_points(rng, budget.screening_count)
    return points[np.argsort(-density.log_prob(points))[: defaults.SCREENED_START_COUNT]]


def _build_line(origin: Float[np.ndarray, " d"], coordinate: int, values: Float[np.ndarray, " n"]) -> np.ndarray:
    points = np.tile(origin, (len(values), 1))
    points[:, coordinate] = values
    return points


def _find_maxima(log_probs: Float[np.ndarray, " n"]) -> Int[np.ndarray, " maxima"]:
    """Return the local maxima of a scan, except for rounding noise."""
    top = np.nan_to_num(log_probs.max(), neginf=0)
    levels = np.round((log_probs - top).clip(-defaults.MAX_SCAN_DEPTH) / (defaults.SCAN_RESOLUTION + 1e-10 * abs(top)))
    differences = np.diff(levels, prepend=-np.inf, append=-np.inf)
    changes = np.flatnonzero(differences)
    is_peak = (differences[changes[:-1]] > 0) & (differences[changes[1:]] < 0)
    return (changes[:-1][is_peak] + changes[1:][is_peak] - 1) // 2


def _scan_line(
    density: LogDensity, origin: Float[np.ndarray, " d"], coordinate: int, values: np.ndarray, max_point_count: int
) -> tuple[np.ndarray, bool]:
    """Refine the grid `values` until it reveals no more maxima. Return them, and whether no high one is missed."""
    previous_counts = np.ones(2)
    while True:
        log_probs = density.log_prob(_build_line(origin, coordinate, values))
        maxima = _find_maxima(log_probs)
        drops = log_probs.max() - log_probs
        is_high = drops <= defaults.SCAN_DEPTH_FACTOR * np.quantile(drops, 0.5, method="lower")
        counts = np.array([len(maxima), is_high[maxima].sum()])
        is_resolved = (counts <= defaults.MAX_RESOLVED_GROWTH * previous_counts) | (
            (counts < defaults.MIN_RUGGED_MAXIMUM_COUNT)
            | (counts * defaults.RESOLVED_POINTS_PER_MAXIMUM <= len(values))
        )
        if is_resolved[0] or len(values) * defaults.SCAN_REFINEMENT > max_point_count:
            return values[maxima], bool(is_resolved.any())
        previous_counts = counts
        values = _subdivide_intervals(values, defaults.SCAN_REFINEMENT)


def _subdivide_intervals(values: Float[np.ndarray, " n"], factor: int) -> Float[np.ndarray, " m"]:
    return np.interp(np.arange((len(values) - 1) * factor + 1) / factor, np.arange(len(values)), values)


def _optimize_others(
    density: LogDensity, points: Float[np.ndarray, "n d"], fixed: list[int], scales: Float[np.ndarray, " d"]
) -> tuple[Float[np.ndarray, "n d"], Float[np.ndarray, " n"]]:
    """Maximize `density` from `points` over all but the `fixed` coordinates."""
    axes = np.where(np.isin(np.arange(density.dim), fixed), 0, scales)
    return maximize_lbfgs(density, points, axes, defaults.PROFILE_ITERATION_COUNT)


def scan_coordinates(
    density: LogDensity, origin: Float[np.ndarray, " d"], scales: Float[np.ndarray, " d"], budget: SamplingBudget
) -> ScanResult:
    """Scan each coordinate over its prior. Where that shows many maxima, optimize the others at each grid point.

    A smooth target costs one coarse scan per coordinate. The scans repeat from any higher point that they find, as a
    second signal appears only once the first is fitted.

    Args:
        density: The target.
        origin: The best optimum so far.
        scales: The conditional standard deviations at `origin`.
        budget: The limit on a scan's length.

    Returns:
        Points in the basins of the highest maxima.
    """
    grids = density.compute_prior_grid(defaults.INITIAL_SCAN_POINT_COUNT).T
    best_log_prob = density.log_prob(origin[None])[0]
    starts = [np.zeros((0, density.dim))]
    rugged: list[int] = []
    is_resolved = True
    for _ in range(defaults.MAX_SCAN_ROUNDS):
        initial_log_prob = best_log_prob
        for coordinate in list(rugged or range(density.dim)):
            maxima, is_line_resolved = _scan_line(density, origin, coordinate, grids[coordinate], budget.max_scan_count)
            is_resolved &= is_line_resolved
            if len(maxima) < defaults.MIN_RUGGED_MAXIMUM_COUNT:
                starts += [_build_line(origin, coordinate, maxima)] if len(maxima) > 1 else []
                continue
            rugged += [] if coordinate in rugged else [coordinate]
            maxima = maxima[:: math.ceil(len(maxima) / budget.max_profile_count)]
            factor = int(np.clip(budget.max_profile_count // len(maxima), 1, defaults.PROFILE_POINTS_PER_MAXIMUM))
            line = _build_line(origin, coordinate, _subdivide_intervals(maxima, factor))
            points, log_probs = _optimize_others(density, line, [coordinate], scales)
            highest = np.argsort(-log_probs)[: defaults.SCREENED_START_COUNT]
            points, log_probs = maximize_lbfgs(density, points[highest], scales)
            logger.info("Scan of coordinate %d: %d maxima, resolved=%s", coordinate, len(maxima), is_line_resolved)
            starts.append(points)
            if log_probs.max() > best_log_prob:
                origin = points[log_probs.argmax()]
                best_log_prob = log_probs.max()
        if len(rugged) < 2 or best_log_prob < initial_log_prob + defaults.MIN_SCAN_GAIN:
            break
    if 1 < len(rugged) <= defaults.MAX_PERMUTED_COORDINATE_COUNT:  # such as the periods of exchangeable signals
        permuted = np.tile(origin, (len(permutations := list(itertools.permutations(origin[rugged]))), 1))
        permuted[:, rugged] = permutations
        starts.append(_optimize_others(density, permuted, rugged, scales)[0])
    return ScanResult(np.concatenate(starts), is_resolved, len(rugged))
