"""One network's conditional density of standardized rows, given a context.

A trunk network of the context gives each column a location and a scale. Each column's residual is then a mixture, whose
parameters depend on the trunk's features and on the earlier residuals. The components are Gaussian, or logistic if
any value stands for an interval.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special
from jaxtyping import Float

from ddre_cli.numerics.mlp import MLPParams, apply_mlp, initialize_mlp
from ddre_cli.numerics.statistics import compute_normal_log_prob
from ddre_cli.numerics.types import Array
from ddre_cli.runtime.compilation_cache import CachedJit
from ddre_cli.simulation import thresholds
from ddre_cli.simulation.scaling import ScaledRows
from ddre_cli.storage import format_v1
from ddre_cli.storage.format_v1 import DENSITY_COMPONENT_COUNT, DENSITY_INPUT_RANGE, DENSITY_LOG_SCALE_RANGE
from ddre_cli.storage.records import stored_as
from ddre_cli.variational.base import Noise
lazy from ddre_cli.simulation.networks import ColumnHeads


@stored_as(format_v1.DENSITY_HEAD_KEYS)
class HeadParams(NamedTuple):
    """The parameters of `networks.ColumnHeads`. Its inputs are the residuals, then the trunk's features."""

    hidden_kernel: Float[Array, "d hidden inputs"]
    hidden_bias: Float[Array, "d hidden"]
    output_kernel: Float[Array, "d kernel_outputs units"]
    output_bias: Float[Array, "d outputs"]


@stored_as(format_v1.DENSITY_NETWORK_KEYS)
class NetworkParams(NamedTuple):
    """The trainable parameters, in float32."""

    trunk: MLPParams  # context → each column's location, each column's log scale, and the features
    skip_kernel: Float[Array, "c trunk_outputs"]
    heads: HeadParams


@stored_as(format_v1.DENSITY_REGRESSION_KEYS)
class Regression(NamedTuple):
    """The least-squares fit of the columns on the context, in whose residuals' units the network works."""

    coefficients: Float[Array, "c d"]
    scales: Float[Array, " d"]


class _Trunk(NamedTuple):
    location: Float[Array, "d n"]
    log_scale: Float[Array, "d n"]
    features: Float[Array, "features n"]


class _Mixtures(NamedTuple):
    log_weights: Float[Array, "d k n"]
    means: Float[Array, "d k n"]
    log_scales: Float[Array, "d k n"]


def initialize_network(rng: np.random.Generator, dim: int, context_width: int) -> NetworkParams:
    """Return parameters, drawn with `rng`, for `dim` columns that are about normal given `context_width` inputs."""
    feature_count = thresholds.FEATURE_COUNT if context_width else 0
    trunk_widths = thresholds.TRUNK_WIDTHS if context_width else ()
    trunk = initialize_mlp(rng, [context_width, *trunk_widths, 2 * dim + feature_count])
    trunk.kernels[-1][:, 2 * dim :] *= thresholds.FEATURE_GAIN
    width = int(np.clip(thresholds.HEAD_UNIT_COUNT // dim, *thresholds.HEAD_WIDTH_RANGE))
    mask = _build_mask(dim, feature_count)
    hidden_kernel = rng.normal(size=(dim, 2 * width + 1, dim + feature_count)) * mask
    hidden_kernel /= np.sqrt(mask.sum(axis=2, keepdims=True) + 1)
    hidden_bias = rng.normal(0, 0.5, (dim, 2 * width + 1))
    hidden_kernel[:, 0] = hidden_bias[:, 0] = 0
    means = np.linspace(-1, 1, DENSITY_COMPONENT_COUNT) * thresholds.INITIAL_MEAN_RANGE
    log_scales = np.full(DENSITY_COMPONENT_COUNT, np.log(1 - means.var()) / 2)
    heads = HeadParams(
        hidden_kernel,
        hidden_bias,
        np.zeros((dim, 3 * DENSITY_COMPONENT_COUNT + 2, width)),
        np.tile(np.concat([0 * means, means, log_scales]), (dim, 1)),
    )
    params = NetworkParams(trunk, np.zeros((context_width, 2 * dim + feature_count)), heads)
    return jax.tree.map(lambda array: array.astype(np.float32), params)


def _build_mask(dim: int, feature_count: int) -> Float[np.ndarray, "d 1 inputs"]:
    """Return 1 where a column's head takes an input: the earlier columns' residuals, and every feature."""
    return np.hstack([np.tri(dim, k=-1), np.ones((dim, feature_count))]).astype(np.float32)[:, None]


def _apply_soft_clip(values: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return values * jax.lax.rsqrt(1 + jnp.square(values / DENSITY_INPUT_RANGE))


def _apply_trunk(params: NetworkParams, regression: Regression, context: Float[Array, "n c"]) -> _Trunk:
    dim = len(regression.scales)
    outputs = (apply_mlp(params.trunk, _apply_soft_clip(context)) + context @ params.skip_kernel).T
    location = (context @ regression.coefficients).T + regression.scales[:, None] * outputs[:dim]
    log_scale = jnp.log(regression.scales)[:, None] + jnp.clip(outputs[dim : 2 * dim], *DENSITY_LOG_SCALE_RANGE)
    return _Trunk(location, log_scale, outputs[2 * dim :])


def _apply_heads(heads: HeadParams, residuals: Float[Array, "columns n"], features: Float[Array, "f n"]) -> _Mixtures:
    network = ColumnHeads(len(heads.output_kernel), heads.output_kernel.shape[2])
    outputs = network.apply({"params": heads._asdict()}, jnp.concat([_apply_soft_clip(residuals), features]))
    logits, means, log_scales = jnp.split(outputs, 3, axis=1)
    return _Mixtures(jax.nn.log_softmax(logits, axis=1), means, jnp.clip(log_scales, *DENSITY_LOG_SCALE_RANGE))


def _standardize_components(
    params: NetworkParams, regression: Regression, rows: ScaledRows, context: Float[Array, "#n c"]
) -> tuple[Float[Array, "d k n"], Float[Array, "d k n"], Float[Array, "d k n"]]:
    """Return the log weight, the mean and the log scale of each component, in the space of `rows`."""
    location, log_scale, features = _apply_trunk(params, regression, context)
    residuals = (rows.values.T - location) * jnp.exp(-log_scale)
    heads = params.heads._replace(hidden_kernel=params.heads.hidden_kernel * _build_mask(len(location), len(features)))
    mixtures = _apply_heads(heads, residuals, jnp.broadcast_to(features, (len(features), len(rows.values))))
    means = location[:, None] + jnp.exp(log_scale)[:, None] * mixtures.means
    return mixtures.log_weights, means, log_scale[:, None] + mixtures.log_scales


def compute_log_probs(
    params: NetworkParams, regression: Regression, rows: ScaledRows, context: Float[Array, "#n c"]
) -> Float[Array, " n"]:
    """Return the log density of each of `rows` or, if it has intervals, their log probability.

    Args:
        params: The network.
        regression: Its fixed part.
        rows: The standardized rows.
        context: The standardized context of each row, or one for all of them.
    """
    log_weights, means, log_scales = _standardize_components(params, regression, rows, context)
    precisions = jnp.exp(-log_scales)
    if rows.intervals is None:
        log_probs = compute_normal_log_prob((rows.values.T[:, None] - means) * precisions) - log_scales
    else:
        lower, upper, width = (bound.T[:, None] for bound in rows.intervals)
        precisions *= format_v1.DENSITY_LOGISTIC_SLOPE
        log_probs = jax.nn.log_sigmoid((upper - means) * precisions) + jax.nn.log_sigmoid((means - lower) * precisions)
        log_probs += jnp.log(-jnp.expm1(-width * precisions))
    return jnp.sum(jax.nn.logsumexp(log_weights + log_probs, axis=1), axis=0)


@CachedJit
def compute_normal_scores(
    params: NetworkParams,
    regression: Regression,
    rows: ScaledRows,
    context: Float[Array, "n c"],
    uniform: Float[Array, "n d"],
) -> Float[Array, "n d"]:
    """Return the Rosenblatt transform of `rows`, which is standard normal if they follow the density.

    `uniform` selects a point in each interval's range of probabilities. See `compute_log_probs` for the rest.
    """
    log_weights, means, log_scales = _standardize_components(params, regression, rows, context)

    def compute_cdf(values: Array) -> Array:
        z = (values.T[:, None] - means) * jnp.exp(-log_scales)
        cdfs = special.ndtr(z) if rows.intervals is None else jax.nn.sigmoid(format_v1.DENSITY_LOGISTIC_SLOPE * z)
        return jnp.sum(jnp.exp(log_weights) * cdfs, axis=1).T

    if rows.intervals is None:
        cdf = compute_cdf(rows.values)
    else:
        cdf = uniform * compute_cdf(rows.intervals.lower) + (1 - uniform) * compute_cdf(rows.intervals.upper)
    return special.ndtri(cdf.clip(thresholds.MIN_TAIL_PROBABILITY, 1 - thresholds.MIN_TAIL_PROBABILITY))


@CachedJit
def transform_noise(
    params: NetworkParams, regression: Regression, noise: Noise, context: Float[Array, "n c"]
) -> Float[Array, "n d"]:
    """Return the standardized row that each row of `noise` determines, for a density without intervals."""
    location, log_scale, features = _apply_trunk(params, regression, context)

    def sample_column(residuals: Array, inputs: tuple[Array, HeadParams, Array, Array]) -> tuple[Array, None]:
        index, heads, normal, uniform = inputs
        mixtures = _apply_heads(jax.tree.map(lambda array: array[None], heads), residuals, features)
        log_weights, means, log_scales = (array[0] for array in mixtures)
        component = jnp.sum(jnp.cumsum(jnp.exp(log_weights[:-1]), axis=0) < uniform, axis=0)
        is_selected = component == np.arange(DENSITY_COMPONENT_COUNT)[:, None]
        return residuals.at[index].set(jnp.sum(is_selected * (means + jnp.exp(log_scales) * normal), axis=0)), None

    inputs = np.arange(len(location)), params.heads, noise.normal.T, noise.uniform.T
    residuals, _ = jax.lax.scan(sample_column, jnp.zeros_like(location), inputs)
    return (location + jnp.exp(log_scale) * residuals).T
