"""The NumPyro distributions behind a config's `ordered` and `values` keys."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from ddre_cli.numerics.types import Array
from ddre_cli.targets.constraints import Increasing


class OrderStatistics(dist.Distribution):
    """The sorted values of `count` independent samples from the scalar distribution `element`."""

    def __init__(self, element: dist.Distribution, count: int) -> None:
        self.element = element
        super().__init__((), (count,))

    @property
    def support(self) -> dist.constraints.Constraint:
        return Increasing(self.element.support)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        """Return samples with shape [*sample_shape, count], from the random `key`."""
        return jnp.sort(self.element.sample(key, (*sample_shape, *self.event_shape)))

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        """Return the log density [...] of the increasing vectors `value` [..., count]."""
        return jnp.sum(self.element.log_prob(value), axis=-1) + math.lgamma(self.event_shape[0] + 1)


class CountingMeasure(dist.Distribution):
    """Weight 1 on each of `values`, for each element of an array of `shape`."""

    support = dist.constraints.real

    def __init__(self, values: np.ndarray, shape: tuple[int, ...]) -> None:
        self.values = values
        super().__init__(shape)

    def log_prob(self, value: Array, intermediates: Any = None) -> Array:
        """Return zeros with the shape of `value`."""
        return jnp.zeros(jnp.shape(value))
