"""Adjustment of p-values for multiple tests."""

import numpy as np
from jaxtyping import Float


def adjust_by_holm(p_values: Float[np.ndarray, "n"]) -> Float[np.ndarray, "n"]:
    """Return Holm's adjustment of `p_values`, which is valid under any dependence. A NaN is no test, and stays NaN."""
    order = np.argsort(p_values)
    multipliers = np.count_nonzero(~np.isnan(p_values)) - np.arange(len(p_values))
    adjusted = np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(p_values[order] * multipliers)
    return np.minimum(adjusted, 1)
