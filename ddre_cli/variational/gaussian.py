"""The Gaussian families: `mean_field`, `full_rank` and `mixture`.

The fixed parameters are a fitted mixture. Training learns a shift and a triangular scale matrix for each component, in
that component's whitened coordinates.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ddre_cli.numerics.statistics import compute_normal_log_prob
from ddre_cli.numerics.student_t_mixture import StudentTMixture
from ddre_cli.numerics.types import Array
from ddre_cli.storage import format_v1
from ddre_cli.storage.records import stored_as
from ddre_cli.variational.base import Approximation, Family, Noise, TargetFits


@stored_as(format_v1.GAUSSIAN_PARAMS_KEYS)
class GaussianParams(NamedTuple):
    """The trainable change to each of k components. Zeros leave the components as they are."""

    logits: Float[Array, "k"]
    shift: Float[Array, "k d"]
    log_scale: Float[Array, "k d"]
    shear: Float[Array, "k d d"] | None = None  # only the strict lower triangle is used; None for `mean_field`


@stored_as(format_v1.GAUSSIAN_FIXED_KEYS)
class FixedGaussianParams(NamedTuple):
    """The Gaussian mixture at which training starts."""

    log_weights: Float[Array, "k"]
    means: Float[Array, "k d"]
    whiteners: Float[Array, "k d d"]  # the inverses of `cholesky_factors`
    cholesky_factors: Float[Array, "k d d"]


def _build_scale_matrices(params: GaussianParams) -> Float[Array, "k d d"]:
    """Return lower triangular matrices. The shear is scaled down, or the gradient noise of its entries would add up."""
    dim = params.shift.shape[1]
    diagonal = jnp.exp(params.log_scale)[:, :, None] * jnp.eye(dim)
    if params.shear is None:
        return diagonal
    return diagonal + jnp.tril(params.shear, -1) / np.sqrt(dim)


def _compute_log_weights(params: GaussianParams, fixed: FixedGaussianParams) -> Float[Array, "k"]:
    return jax.nn.log_softmax(fixed.log_weights + params.logits)


def _sample_gaussian(
    params: GaussianParams, fixed: FixedGaussianParams, noise: Noise, y: Float[Array, "n c"]
) -> Float[Array, "n d"]:
    factors = fixed.cholesky_factors @ _build_scale_matrices(params)
    means = fixed.means + jnp.matvec(fixed.cholesky_factors, params.shift)
    if len(means) == 1:
        return means[0] + noise.normal @ factors[0].T
    cumulative_weights = jnp.cumsum(jnp.exp(_compute_log_weights(params, fixed)))
    components = jnp.sum(cumulative_weights[:-1] < noise.uniform[:, :1], axis=1)
    return means[components] + jnp.matvec(factors[components], noise.normal)


def _compute_gaussian_log_prob(
    params: GaussianParams, fixed: FixedGaussianParams, x: Float[Array, "n d"], y: Float[Array, "n c"]
) -> Float[Array, "n"]:
    whitened = fixed.whiteners @ (x.T - fixed.means[:, :, None]) - params.shift[:, :, None]
    identity = jnp.broadcast_to(jnp.eye(x.shape[1]), fixed.whiteners.shape)
    z = jax.scipy.linalg.solve_triangular(_build_scale_matrices(params), identity, lower=True) @ whitened
    log_dets = jnp.sum(jnp.log(jnp.diagonal(fixed.whiteners, axis1=1, axis2=2)) - params.log_scale, axis=1)
    log_coefficients = _compute_log_weights(params, fixed) + log_dets
    return jax.nn.logsumexp(log_coefficients[:, None] + jnp.sum(compute_normal_log_prob(z), axis=1), axis=0)


def initialize_gaussian(family: Family, mixture: StudentTMixture) -> Approximation[GaussianParams, FixedGaussianParams]:
    """Return the member of `family` nearest to `mixture`, which has one component unless `family` is `MIXTURE`."""
    component_count, dim = mixture.means.shape
    params = GaussianParams(np.zeros(component_count), np.zeros(mixture.means.shape), np.zeros(mixture.means.shape))
    whiteners = mixture.whiteners
    if family == MEAN_FIELD:  # the ELBO's optimum matches the diagonal of the precision, not of the covariance
        whiteners = np.linalg.norm(whiteners, axis=1)[:, :, None] * np.eye(dim)
    else:
        params = params._replace(shear=np.zeros((component_count, dim, dim)))
    fixed = FixedGaussianParams(mixture.log_weights, mixture.means, whiteners, np.linalg.inv(whiteners))
    return Approximation(family, params, fixed, dim)


def _get_single_components(fits: TargetFits) -> list[StudentTMixture]:
    """Return the fit to all the particles, and the mixture's heaviest component, which the ELBO often prefers."""
    mixture = fits.best_mixture
    heaviest = [int(np.argmax(mixture.log_weights))]
    component = StudentTMixture(np.zeros(1), mixture.means[heaviest], mixture.whiteners[heaviest], mixture.dof)
    return [fits.single_component, component]


def _initialize_mean_field(rng: np.random.Generator, fits: TargetFits) -> list[Approximation]:
    return [initialize_gaussian(MEAN_FIELD, component) for component in _get_single_components(fits)]


def _initialize_full_rank(rng: np.random.Generator, fits: TargetFits) -> list[Approximation]:
    return [initialize_gaussian(FULL_RANK, component) for component in _get_single_components(fits)]


def _initialize_mixture(rng: np.random.Generator, fits: TargetFits) -> list[Approximation]:
    return [initialize_gaussian(MIXTURE, fits.get_or_fit_mixture(rng))]


MIXTURE = Family(
    "mixture", GaussianParams, FixedGaussianParams, _sample_gaussian, _compute_gaussian_log_prob, _initialize_mixture
)
FULL_RANK = MIXTURE._replace(name="full_rank", initialize=_initialize_full_rank, is_reparameterized=True)
MEAN_FIELD = MIXTURE._replace(name="mean_field", initialize=_initialize_mean_field, is_reparameterized=True)
