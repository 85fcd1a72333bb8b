"""A continuous latent variable of a NumPyro model: its value, log prior and initial points in unconstrained space."""

import logging
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from numpyro import distributions as dist

from ddre_cli.numerics.types import Array
from ddre_cli.storage import format_v1
from ddre_cli.targets import thresholds
from ddre_cli.targets.constraint_specs import ConstraintSpec
from ddre_cli.targets.constraints import build_transform
from ddre_cli.targets.custom_distributions import OrderStatistics
from ddre_cli.targets.log_probability import reject_invalid_arguments
from ddre_cli.targets.log_space import UNCONSTRAINED_LOG_PROBS
from ddre_cli.targets.nesting import get_support, unwrap_distribution
from ddre_cli.targets.tracing import Site, compute_site_log_probability, get_prior, get_site_weights

logger = logging.getLogger(__name__)


class Saturation(NamedTuple):
    """Limits on the value that the rest of the model receives, for a prior that is evaluated in log space."""

    max_log_magnitude: float  # the largest |log(value)|
    max_logit: float  # the largest logit of a probability


SATURATION = Saturation(format_v1.MAX_LOG_MAGNITUDE, format_v1.MAX_LOGIT)
COARSE_SATURATION = Saturation(thresholds.COARSE_MAX_LOG_MAGNITUDE, thresholds.COARSE_MAX_LOGIT)


class Latent(NamedTuple):
    """A continuous variable's slice of the unconstrained vector."""

    offset: int
    shape: tuple[int, ...]  # of its unconstrained coordinates
    support: ConstraintSpec | None  # None if it depends on another variable or has no stored form
    is_proper: bool
    is_log_space: bool  # whether its prior stays exact where its value saturates
    is_imputed: bool  # whether `obs_mask` created it

    @property
    def indices(self) -> slice:
        """Its indices in the unconstrained vector."""
        return slice(self.offset, self.offset + math.prod(self.shape))

    def get_coordinates(self, u: Array) -> Array:
        """Return its part of the unconstrained vector `u` [d], reshaped to `shape`."""
        return u[self.indices].reshape(self.shape)


def build_prior_transform(prior: dist.Distribution) -> dist.transforms.Transform:
    """Return the bijection from unconstrained coordinates onto the support of `prior`."""
    return build_transform(get_support(prior))


def is_log_space(prior: dist.Distribution) -> bool:
    """Whether `prior` is evaluated from its unconstrained coordinates."""
    return type(unwrap_distribution(prior)) in UNCONSTRAINED_LOG_PROBS


def constrain_value(prior: dist.Distribution, coordinates: Array, saturation: Saturation) -> Array:
    """Transform unconstrained coordinates onto the support of a prior.

    Args:
        prior: The variable's prior.
        coordinates: The unconstrained coordinates.
        saturation: The limits on the value, if `prior` is evaluated in log space.

    Returns:
        The value, with shape `prior.shape()`.
    """
    transform = build_prior_transform(prior)
    if not is_log_space(prior):
        return transform(coordinates)
    base = unwrap_distribution(prior)
    max_log_magnitude, max_logit = saturation
    if isinstance(base, dist.Dirichlet):
        return jnp.clip(transform(coordinates), math.exp(-max_log_magnitude), 1 - math.exp(-max_logit))
    upper = max_logit if isinstance(base, dist.Beta) else max_log_magnitude
    return transform(jnp.clip(coordinates, -max_log_magnitude, upper))


def is_vague(prior: dist.Distribution) -> Array | bool:
    """Whether an elementwise `prior` in log space has appreciable density at ±`thresholds.VAGUE_COORDINATE`."""
    base = unwrap_distribution(prior)
    if not is_log_space(base) or base.event_dim:
        return False
    formula = UNCONSTRAINED_LOG_PROBS[type(base)]
    coordinate = jnp.asarray(thresholds.VAGUE_COORDINATE)
    return jnp.any(jnp.maximum(formula(base, coordinate), formula(base, -coordinate)) > thresholds.VAGUE_LOG_DENSITY)


def sample_prior(key: Array, prior: dist.Distribution) -> Array:
    """Sample `prior` with the random `key`, and saturate the value as `constrain_value` does."""
    limit = math.exp(SATURATION.max_log_magnitude)
    return jnp.clip(prior.sample(key), 1 / limit, limit) if is_log_space(prior) else prior.sample(key)


def unconstrain_sample(key: Array, site: Site, latent: Latent) -> Array:
    """Map a sample from a latent site's prior to coordinates with the density of `compute_log_prior`.

    Args:
        key: The random key for the coordinates that `obs_mask` discards, which are standard normal.
        site: The site, with its sampled value.
        latent: Its layout.

    Returns:
        The coordinates, with shape `latent.shape`.
    """
    transform = build_prior_transform(site["fn"])
    coordinates = transform.inv(site["value"])
    if not latent.is_imputed or (weights := get_site_weights(site)) is None:
        return coordinates
    is_discarded = weights[(..., *[0] * transform.codomain.event_dim, *[None] * transform.domain.event_dim)] == 0
    return jnp.where(is_discarded, jax.random.normal(key, latent.shape), coordinates)


def compute_log_prior(site: Site, latent: Latent, coordinates: Array) -> Array:
    """Evaluate the log density of a latent site's unconstrained coordinates, including the log Jacobian.

    Args:
        site: The site, after the model has run.
        latent: Its layout.
        coordinates: Its coordinates, with shape `latent.shape`.

    Returns:
        A scalar.
    """
    prior = get_prior(site)
    transform = build_prior_transform(prior)
    log_jacobian = transform.log_abs_det_jacobian(coordinates, site["value"])
    weights = get_site_weights(site)
    if weights is not None:
        weights = weights[(..., *[0] * transform.codomain.event_dim)]
    correction = log_jacobian
    if latent.is_imputed and weights is not None:
        # The model discards these coordinates where a value was observed. A standard normal integrates them out.
        log_normal = dist.Normal().log_prob(coordinates).sum(tuple(range(-transform.domain.event_dim, 0)))
        correction = jnp.where(weights == 0, log_normal, log_jacobian)
    if not latent.is_log_space:
        return jnp.sum(compute_site_log_probability(site)) + jnp.sum(correction)
    base = unwrap_distribution(prior)
    log_probs = reject_invalid_arguments(base, UNCONSTRAINED_LOG_PROBS[type(base)](base, coordinates))
    if weights is not None:
        weighted = jnp.where(weights == 0, 0, weights * (log_probs - log_jacobian)) + correction
        log_probs = jnp.where(weights == 1, log_probs, weighted)
    return jnp.sum(log_probs)


def compute_initial_coordinates(prior: dist.Distribution, noise: Array) -> Array:
    """Map standard normal `noise` to unconstrained coordinates of the same shape, with roughly the moments of `prior`.

    Samples from `prior` would be slow to compile, and those from Gamma(0.001, 0.001) underflow.
    """
    base = unwrap_distribution(prior)
    is_ordered = isinstance(base, OrderStatistics)
    element = base.element if is_ordered else base
    support = get_support(element)
    center = jnp.zeros(noise.shape)
    spread = jnp.full(noise.shape, thresholds.DEFAULT_INITIAL_SCALE)
    try:
        if support is dist.constraints.real:
            loc = element.loc if hasattr(element, "loc") else element.mean
            scale = element.scale if hasattr(element, "scale") else jnp.sqrt(element.variance)
            if is_ordered:
                center = jnp.full(noise.shape, jnp.log(scale / noise.shape[0])).at[0].set(loc - scale / 2)
                spread = jnp.ones(noise.shape).at[0].set(scale)
            else:
                center, spread = (jnp.broadcast_to(moment, noise.shape) for moment in (loc, scale))
        elif isinstance(element, dist.LogNormal):  # its mean is far in the tail when `scale` is large
            center += element.loc
            spread = jnp.maximum(spread, element.scale)
        elif isinstance(element, dist.LogUniform) and not is_ordered:  # most of its mass is at very negative logits
            return build_prior_transform(prior).inv(element.icdf(jax.scipy.special.ndtr(noise.clip(-5, 5))))
        elif hasattr(support, "lower_bound") and not hasattr(support, "upper_bound") and not is_ordered:
            typical_value = element.scale if isinstance(element, dist.HalfCauchy) else element.mean
            center += build_prior_transform(prior).inv(typical_value)
    except NotImplementedError, ValueError, TypeError:
        logger.info("Fallback: %s has no moments, so its initial points have the default scale", type(element).__name__)
    center = jnp.where(jnp.isfinite(center), center, 0)
    return center + jnp.where(jnp.isfinite(spread), spread, thresholds.DEFAULT_INITIAL_SCALE) * noise
