"""The encoding of conditioning values as the context features that a conditional q takes."""

import numpy as np
from jaxtyping import Float

from ddre_cli.numerics.types import Array
from ddre_cli.storage.format_v1 import CONTEXT_KNOT_COUNT, CONTEXT_RANGE
from ddre_cli.variational.thresholds import KNOT_GRID_WEIGHT

FEATURES_PER_COLUMN = 2


def compute_context_knots(rows: Float[np.ndarray, "n c"]) -> Float[np.ndarray, "c knots"]:
    """Return strictly increasing knots near the quantiles of each column of the conditioning values `rows`."""
    levels = np.linspace(0, 1, CONTEXT_KNOT_COUNT)
    widths = np.ptp(rows, axis=0)
    grid = rows.min(axis=0)[:, None] + np.where(widths > 0, widths, 1)[:, None] * levels
    return (1 - KNOT_GRID_WEIGHT) * np.quantile(rows, levels, axis=0).T + KNOT_GRID_WEIGHT * grid


def encode_context(knots: Float[Array, "c knots"], y: Float[Array, "n c"]) -> Float[Array, "n 2*c"]:
    """Return each column of `y` scaled linearly, then by its rank among `knots`. Both have about unit variance."""
    xp = y.__array_namespace__()
    grid = np.linspace(-CONTEXT_RANGE, CONTEXT_RANGE, CONTEXT_KNOT_COUNT)
    linear = 2 * CONTEXT_RANGE * (y - knots[:, 0]) / (knots[:, -1] - knots[:, 0]) - CONTEXT_RANGE
    ranks = [xp.interp(y[:, column], knots[column], grid)[:, None] for column in range(len(knots))]
    return xp.concat([linear, *ranks], axis=1)
