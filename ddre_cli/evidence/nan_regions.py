"""Detection of regions where a log density is NaN, which the samplers treat as zero density."""

from enum import Enum, auto

import numpy as np
from jaxtyping import Float

from ddre_cli.evidence import thresholds
from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.sampling.budget import plan_budget


class NanRegion(Enum):
    """Where the log density is NaN, relative to the target's mass."""

    NONE = auto()
    NEGLIGIBLE = auto()  # the density is negligible at the region's boundary
    TRUNCATING = auto()  # the region truncates the mass, so log Z depends on the value intended there


def find_nan_region(rng: np.random.Generator, density: LogDensity, samples: Float[np.ndarray, "n d"]) -> NanRegion:
    """Search for NaN around the samples and at initial points, and evaluate the region's boundary by bisection.

    Args:
        rng: The source of randomness.
        density: The target, at one row of conditioning values.
        samples: Samples from the target.

    Returns:
        The kind of region found.
    """

    def choose_samples(count: int) -> np.ndarray:
        return samples[rng.integers(len(samples), size=count)]

    probe_count = plan_budget(density).probe_count
    noise = rng.choice(thresholds.NAN_PROBE_SCALES, (probe_count, 1)) * rng.standard_normal((probe_count, density.dim))
    perturbed_samples = choose_samples(probe_count) + samples.std(axis=0) * noise
    probes = np.concatenate([perturbed_samples, density.sample_initial_points(rng, probe_count)])
    is_nan = density.is_nan(probes)
    if not is_nan.any():
        return NanRegion.NONE

    valid_ends = choose_samples(thresholds.NAN_SEGMENT_COUNT)
    nan_ends = probes[rng.choice(np.flatnonzero(is_nan), thresholds.NAN_SEGMENT_COUNT)]
    for _ in range(thresholds.NAN_BISECTION_COUNT):
        midpoints = (valid_ends + nan_ends) / 2
        is_midpoint_nan = density.is_nan(midpoints)[:, None]
        valid_ends = np.where(is_midpoint_nan, valid_ends, midpoints)
        nan_ends = np.where(is_midpoint_nan, midpoints, nan_ends)
    low_log_prob = np.quantile(density.log_prob(choose_samples(probe_count)), 0.01, method="lower")
    if np.any(density.log_prob(valid_ends) > low_log_prob - thresholds.NAN_BOUNDARY_LOG_PROB_DEFICIT):
        return NanRegion.TRUNCATING
    return NanRegion.NEGLIGIBLE if is_nan[probe_count:].mean() >= thresholds.MIN_NAN_FRACTION else NanRegion.NONE
