"""The basis of the additive model. A term is a product of up to three factors, each a function of one feature."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ddre_cli.density_ratio.encoding import Features
from ddre_cli.numerics.types import Array
from ddre_cli.storage import format_v1

MAX_ORDER = format_v1.ADDITIVE_MAX_ORDER
IDENTITY, STEP, HINGE, SMOOTH_HINGE = format_v1.ADDITIVE_FACTOR_KINDS


class Factor(NamedTuple):
    """A function of one feature."""

    feature: int  # a row of `stack_features`
    kind: int = IDENTITY
    knot: float = 0.0
    direction: float = 1.0


type Term = tuple[Factor, ...]


def stack_features(features: Features) -> Float[Array, "features n"]:
    """Return a constant, then the normal scores, linear views, logged views and indicators of `features`, as rows."""
    constant = jnp.ones((len(features.indicators), 1), jnp.float32)
    stacked = jnp.concat([constant, features.scores, features.linear, features.logged, features.indicators], axis=1).T
    clipped = jnp.clip(stacked, -format_v1.ADDITIVE_LINEAR_RANGE, format_v1.ADDITIVE_LINEAR_RANGE)
    return clipped + jnp.sign(stacked) * jnp.log1p(jnp.abs(stacked - clipped))


def pack_terms(terms: Sequence[Term], capacity: int) -> Float[np.ndarray, "capacity order 4"]:
    """Return `terms` as an array of `capacity` terms, in which every unused factor is the constant."""
    packed = np.tile(np.array(Factor(0), np.float32), (capacity, MAX_ORDER, 1))
    for index, term in enumerate(terms):
        if term:
            packed[index, : len(term)] = term
    return packed


def evaluate_terms(
    features: Float[Array, "features n"], packed: Float[Array, "capacity order 4"]
) -> Float[Array, "capacity n"]:
    """Return the value of each `packed` term at the stacked `features`."""
    product = np.ones((), np.float32)
    for index in range(MAX_ORDER):
        feature, kind, knot, direction = packed[:, index].T[:, :, None]
        offset = (features[feature[:, 0].astype(jnp.int32)] - knot) * direction
        smoothing = jnp.where(kind == SMOOTH_HINGE, np.float32(format_v1.ADDITIVE_HINGE_SMOOTHING**2), np.float32(0))
        hinge = (offset + jnp.sqrt(offset * offset + smoothing)) / 2
        step = (offset > 0).astype(offset.dtype)
        product = jnp.where(kind == IDENTITY, offset, jnp.where(kind == STEP, step, hinge)) * product
    return product
