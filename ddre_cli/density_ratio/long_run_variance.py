"""The variance of a sum over a time series, by the equal-weighted cosine estimator (Lazarus et al. 2018)."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

BIN_COUNT = 256
BAND_SIZE = 48  # the lowest frequencies; higher ones say little about the variance of a sum
POWER_FRACTION = 1 / 3  # over the frequencies that hold this much of an AR(1) spectrum, the spectrum is nearly flat
MIN_FREQUENCIES = 2

_FREQUENCIES = np.arange(1, BAND_SIZE + 1)
_COSINES = np.sqrt(2) * np.cos(np.pi * _FREQUENCIES[:, None] * (np.arange(BIN_COUNT) + 0.5) / BIN_COUNT)


class Variance(NamedTuple):
    """A variance estimate, and the degrees of freedom of its chi-squared distribution."""

    value: float
    dof: float


def estimate_long_run_variance(terms: Float[np.ndarray, "n"], position: Float[np.ndarray, "n"]) -> Variance:
    """Estimate the variance of the sum of `terms`, whatever their autocorrelation.

    Args:
        terms: Centered.
        position: Each term's position in the series, in [0, 1).

    Returns:
        The mean power at the lowest frequencies. A steeper spectrum leaves fewer of them, and so a lower `dof`.
    """
    sums = np.bincount((position * BIN_COUNT).astype(int), terms, BIN_COUNT)
    power = np.cumsum(np.square(_COSINES[: max(len(terms) // 2, MIN_FREQUENCIES)] @ sums))
    count = max(int(np.searchsorted(power, POWER_FRACTION * power[-1])) + 1, MIN_FREQUENCIES)
    return Variance(float(power[count - 1] / count), count)


def add_variances(parts: list[Variance]) -> Variance:
    """Return the sum of the independent estimates `parts`, with Satterthwaite's degrees of freedom."""
    total = sum(part.value for part in parts)
    uncertainty = sum((part.value / total) ** 2 / part.dof for part in parts) if total else 0
    return Variance(total, 1 / uncertainty if uncertainty else np.inf)
