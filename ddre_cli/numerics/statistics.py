"""Effective sample size, estimates with normal errors, and the standard normal distribution."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Real

from ddre_cli.numerics.types import Array

ONE_SIDED_95 = 1.645  # the standard normal's 95% quantile


class Estimate(NamedTuple):
    """A value and its standard error."""

    value: float
    se: float

    @property
    def lower(self) -> float:
        """The one-sided 95% lower confidence bound."""
        return self.value - ONE_SIDED_95 * self.se


def compute_effective_size(weight: Real[np.ndarray, "*n"]) -> float:
    """Return Kish's effective sample size of `weight`, (Σw)² / Σw², or 0 if no weight is nonzero."""
    if not (max_weight := np.abs(weight).max(initial=0)):
        return 0.0
    weight = np.asarray(weight, float) / max_weight
    return float(weight.sum() ** 2 / np.square(weight).sum())


def compute_normal_log_prob(z: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the standard normal log density at each element of `z`."""
    return -(z**2 + math.log(2 * math.pi)) / 2


def compute_normal_tail(z: float) -> float:
    """Return the probability that a standard normal variable exceeds `z`."""
    return math.erfc(z / math.sqrt(2)) / 2
