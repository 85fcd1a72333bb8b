"""Finite stand-ins for the log values -inf and NaN, with which a zero factor outweighs an undefined one in a sum."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ddre_cli.discrete.thresholds import SENTINEL_MARGIN, UNDEFINED_LOG_VALUE, ZERO_LOG_VALUE
from ddre_cli.numerics.types import Array


def encode_log_values(values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Replace -inf in `values` by the stand-in for zero, and NaN and +inf by that for undefined."""
    return jnp.where(jnp.isfinite(values), values, jnp.where(jnp.isneginf(values), ZERO_LOG_VALUE, UNDEFINED_LOG_VALUE))


def decode_log_values(values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return `values` with -inf or NaN in place of each sum that has a stand-in."""
    xp = values.__array_namespace__()
    defined = xp.where(values > SENTINEL_MARGIN * UNDEFINED_LOG_VALUE, np.nan, values)
    return xp.where(values < SENTINEL_MARGIN * ZERO_LOG_VALUE, -np.inf, defined)


def count_zeros(values: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Return the number of stand-ins for zero in each of the sums `values`, which measures its violations."""
    return values / ZERO_LOG_VALUE
