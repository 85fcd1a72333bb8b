"""The functions of one variable that a term can multiply, and their prior probabilities.

An update of a factor chooses among these options, in this order: the steps down and up, the smooth shapes, random
subsets of the levels, Gaussian effects of the levels, the constant, and the removal of the term.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, UInt8

from ddre_cli.density_ratio.discriminators.posterior.binning import BIN_COUNT, OTHER_BIN, Binning
from ddre_cli.density_ratio.encoding import Features

SHAPE_SCALE = 0.7  # the standard deviation of a smooth factor, which is then about as large as a step
MAX_STANDARDIZED_VALUE = 4  # an outlier would otherwise dominate a linear factor
SIGMOIDS = ((1, -1), (1, 0), (1, 1), (2, -1), (2, -0.5), (2, 0), (2, 0.5), (2, 1))  # slope and center
WAVE_FREQUENCIES = (0.7, 1.05, 1.45, 1.9, 2.6)  # radians per standard deviation
WAVE_PHASES = np.arange(8) * np.pi / 8
# A factor of levels has no closed form over its coefficient, which is therefore summed over this grid of prior scales.
LEVEL_SCALES = np.float32([0.15, 0.4, 0.8, 1.5])
LEVEL_SCALE_PROBABILITIES = np.array([0.2, 0.3, 0.3, 0.2])


class Kind(IntEnum):
    """A class of options, whose prior probability is learned."""

    STEP = 0  # or a subset of levels
    LINEAR = 1
    SIGMOID = 2
    WAVE = 3
    LEVEL_EFFECTS = 4  # has the total probability of the three smooth kinds
    CONSTANT = 5
    REMOVAL = 6


STEPS = np.vstack([np.tri(OTHER_BIN, BIN_COUNT), 1 - np.tri(OTHER_BIN, BIN_COUNT)])
SHAPE_KINDS = np.repeat(
    [Kind.LINEAR, Kind.SIGMOID, Kind.WAVE], [3, 2 * len(SIGMOIDS), 2 * len(WAVE_FREQUENCIES) * len(WAVE_PHASES)]
)
OPTION_KINDS = np.concat(
    [
        np.full(len(STEPS), Kind.STEP),
        SHAPE_KINDS,
        np.repeat([Kind.STEP, Kind.STEP, Kind.LEVEL_EFFECTS], len(LEVEL_SCALES)),
        [Kind.CONSTANT, Kind.REMOVAL],
    ]
).astype(np.int32)


class FactorDictionary(NamedTuple):
    """What the pooled rows, without their labels, fix about each variable."""

    shapes: Float[np.ndarray, "variables shapes bins"]
    log_priors: Float[np.ndarray, "variables options"]  # given the variable and the kind
    frequencies: Float[np.ndarray, "variables bins"]  # for an ordered variable, of the rows that are not missing
    is_ordered: Bool[np.ndarray, "variables"]


def _build_shapes(frequencies: Float[np.ndarray, "bins"], means: Float[np.ndarray, "bins"]) -> np.ndarray:
    """Return smooth functions of the rank and of the value, from each bin's frequency and mean value."""

    def standardize(tables: np.ndarray) -> np.ndarray:
        centered = tables - (tables @ frequencies)[..., None]
        return centered / (np.sqrt(centered**2 @ frequencies)[..., None] + 1e-6)

    rank = standardize(np.cumsum(frequencies) - frequencies / 2)
    value = standardize(standardize(means).clip(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE))
    views = np.array([rank, value], np.float32)[:, None]
    slopes, centers = np.float32(SIGMOIDS).T[:, :, None]
    angles = np.float32(WAVE_FREQUENCIES)[:, None, None] * views[:, None] + np.float32(WAVE_PHASES)[:, None]
    score = standardize(np.arange(BIN_COUNT, dtype=float)).clip(-MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE)
    parts = views, score, np.tanh(slopes * (views - centers)), np.cos(angles)
    return SHAPE_SCALE * standardize(np.vstack([part.reshape(-1, BIN_COUNT) for part in parts]))


def _compute_log_priors(frequencies: Float[np.ndarray, "bins"], is_ordered: bool) -> Float[np.ndarray, "options"]:
    below = np.cumsum(frequencies)[:OTHER_BIN]
    steps = (frequencies[:OTHER_BIN] > 0) * np.sqrt(np.clip(below * (1 - below) - 1e-9, 0, None))
    ordered = np.concat([steps, steps]) / (2 * steps.sum() or 1), 1 / np.bincount(SHAPE_KINDS)[SHAPE_KINDS]
    unordered = np.outer([0.5, 0.5, 1], LEVEL_SCALE_PROBABILITIES).ravel()
    probabilities = np.concat([np.concat(ordered) * is_ordered, unordered * (not is_ordered), [1, 1]])
    return np.log(probabilities, where=probabilities > 0, out=np.full(len(probabilities), -np.inf))


def build_dictionary(binning: Binning, bins: UInt8[np.ndarray, "variables n"], features: Features) -> FactorDictionary:
    """Return the options of each variable.

    Args:
        binning: The variables.
        bins: The bins of `features`.
        features: The pooled rows.
    """
    entries = []
    for row_bins, numeric_index, is_ordered in zip(bins, binning.numeric_indices, binning.is_ordered.tolist()):
        counts = np.bincount(row_bins, minlength=BIN_COUNT)
        counts[OTHER_BIN] *= not is_ordered
        counts[0] += not counts.any()
        occupied = np.flatnonzero(counts)
        sums = np.bincount(row_bins, features.linear[:, numeric_index] if numeric_index >= 0 else row_bins, BIN_COUNT)
        means = np.interp(np.arange(BIN_COUNT), occupied, sums[occupied] / counts[occupied])
        frequencies = counts / counts.sum()
        entries.append((_build_shapes(frequencies, means), _compute_log_priors(frequencies, is_ordered), frequencies))
    shapes, log_priors, all_frequencies = (np.array(arrays, np.float32) for arrays in zip(*entries))
    return FactorDictionary(shapes, log_priors, all_frequencies, binning.is_ordered)
