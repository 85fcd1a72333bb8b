"""Variables of a NumPyro model whose joint prior was estimated from samples, and their stored form."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jaxtyping import Float
from numpyro import distributions as dist
lazy from scipy import special

from ddre_cli.numerics.statistics import compute_normal_log_prob
from ddre_cli.numerics.types import Array, NamedArrays
from ddre_cli.simulation.sampled_prior import SampledPrior
from ddre_cli.storage import format_v1
from ddre_cli.storage.format_v1 import PRIOR_SUPPORT_POSITIVE, PRIOR_SUPPORT_REAL, PRIOR_SUPPORT_UNIT
from ddre_cli.storage.records import add_prefix, decode_record, encode_record, select_by_prefix

FACTOR_NAME = "prior_samples"


class PriorVariable(NamedTuple):
    """One variable among the columns, in the order of `format_v1.PRIOR_VARIABLE_KEYS`."""

    name: str
    shape: Sequence[int]
    labels: Sequence[str] | None  # along its only axis, unless they are the indices from 0
    support: str  # the narrowest of format 1's that holds every sample

    def unconstrain(self, values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Map `values` from the support to the real line."""
        xp = values.__array_namespace__()
        if self.support == PRIOR_SUPPORT_REAL:
            return values
        if self.support == PRIOR_SUPPORT_POSITIVE:
            return xp.log(values.clip(1e-300, 1e300))
        values = values.clip(1e-300, 1 - 2**-53)
        return xp.log(values) - xp.log1p(-values)

    def constrain(self, points: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
        """Invert `unconstrain` at `points`."""
        if self.support == PRIOR_SUPPORT_REAL:
            return points
        return np.exp(points) if self.support == PRIOR_SUPPORT_POSITIVE else special.expit(points)


class SampledVariables(NamedTuple):
    """Variables whose joint prior was estimated from samples."""

    variables: Sequence[PriorVariable]
    prior: SampledPrior
    moments: Float[np.ndarray, "2 d"]  # the mean and the standard deviation of each unconstrained element
    warning: str | None = None

    def _split_columns(self, matrix: Float[np.ndarray, "n d"]) -> list[tuple[PriorVariable, np.ndarray]]:
        ends = np.cumsum([math.prod(variable.shape) for variable in self.variables])
        return list(zip(self.variables, np.split(matrix, ends[:-1], axis=1)))

    def add_sites(self) -> dict[str, Array]:
        """Sample each variable from a transformed normal, and add the factor that turns those into the joint prior."""
        values = {}
        for variable, moments in self._split_columns(self.moments):
            mean, scale = moments.reshape(2, *variable.shape)
            base = (
                dist.LogNormal(mean, scale) if variable.support == PRIOR_SUPPORT_POSITIVE else dist.Normal(mean, scale)
            )
            if variable.support == PRIOR_SUPPORT_UNIT:
                base = dist.TransformedDistribution(base, dist.transforms.SigmoidTransform())
            values[variable.name] = numpyro.sample(variable.name, base)
        point = jnp.concat([each.unconstrain(jnp.asarray(values[each.name])).ravel() for each in self.variables])
        mean, scale = self.moments
        base_log_prob = jnp.sum(compute_normal_log_prob((point - mean) / scale) - np.log(scale))
        numpyro.factor(FACTOR_NAME, self.prior.compute_log_prob(point) - base_log_prob)
        return values

    def sample(self, rng: np.random.Generator, count: int) -> Float[np.ndarray, "count d"]:
        """Return `count` rows of the variables' values, drawn with `rng`."""
        return np.hstack(
            [each.constrain(points) for each, points in self._split_columns(self.prior.sample(rng, count))]
        )

    def estimate_log_z_variance(self, samples: Float[np.ndarray, "n v"]) -> float | None:
        """Return `SampledPrior.estimate_log_z_variance` for posterior `samples` that begin with these variables."""
        values = samples[:, : self.moments.shape[1]]
        return self.prior.estimate_log_z_variance(
            np.hstack([each.unconstrain(x) for each, x in self._split_columns(values)])
        )

    def encode(self) -> tuple[dict[str, Any], NamedArrays]:
        """Return the entries of a saved model's description, and its arrays."""
        variables = [dict(zip(format_v1.PRIOR_VARIABLE_KEYS, each, strict=True)) for each in self.variables]
        arrays = encode_record(self.prior) | {format_v1.PRIOR_MOMENTS_KEY: self.moments}
        return {format_v1.PRIOR_VARIABLES_KEY: variables}, add_prefix(
            format_v1.SAMPLED_PRIOR_PREFIX, jax.device_get(arrays)
        )


def decode_sampled_variables(description: Mapping[str, Any], arrays: NamedArrays) -> SampledVariables | None:
    """Return what `SampledVariables.encode` put in a saved model's `description` and `arrays`, if it has that."""
    if (entries := description.get(format_v1.PRIOR_VARIABLES_KEY)) is None:
        return None
    variables = [PriorVariable(*(entry[key] for key in format_v1.PRIOR_VARIABLE_KEYS)) for entry in entries]
    arrays = select_by_prefix(format_v1.SAMPLED_PRIOR_PREFIX, arrays)
    return SampledVariables(variables, decode_record(SampledPrior, arrays), arrays[format_v1.PRIOR_MOMENTS_KEY])
