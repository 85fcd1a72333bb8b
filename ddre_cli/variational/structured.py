"""The `structured` family, whose cost is linear in the dimension for a target with a sparse Hessian.

Its coordinates are h hyperparameters, k dense coordinates and m banded ones. The fixed `Frame` maps standard normal
noise to a Gaussian in the last two blocks, whose mean and Cholesky factor are tabulated along each hyperparameter, as
in Tan, Bhaskaran and Nott's conditionally structured approximation. Training shifts, scales and skews that noise.

Except for those of the `Family`, the functions here take one point.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from ddre_cli.numerics.log_density import MAX_BATCH_ELEMENTS, MIN_BATCH_SIZE
from ddre_cli.numerics.statistics import compute_normal_log_prob
from ddre_cli.numerics.types import Array
from ddre_cli.storage import format_v1
from ddre_cli.storage.format_v1 import STRUCTURED_QUANTILE_RANGE, STRUCTURED_SKEW_WIDTH
from ddre_cli.storage.records import stored_as
from ddre_cli.variational.base import Approximation, Family, Noise, TargetFits
from ddre_cli.variational.thresholds import LEADING_PREDICTOR_COUNT

type Transformed = tuple[Float[Array, " d"], Float[Array, ""]]  # a point, and a log-determinant


@stored_as(format_v1.STRUCTURED_PARAMS_KEYS)
class StructuredParams(NamedTuple):
    """The trainable change to the noise, in the frame's order. Zeros leave it as it is."""

    shift: Float[Array, " d"]
    log_scale: Float[Array, " d"]
    skew: Float[Array, " d"]
    shift_slopes: Float[Array, "h latents"]  # per unit of each hyperparameter's noise, times √d
    scale_slopes: Float[Array, "h latents"]


@stored_as(format_v1.STRUCTURED_FIXED_KEYS)
class Frame(NamedTuple):
    """A triangular map from noise to the target's coordinates.

    Row 0 of a table holds its value at `center`. The other rows hold its change at each node of each axis.
    """

    order: Int[Array, " d"]  # the target's coordinates: hyperparameters, then dense, then banded
    center: Float[Array, " h"]
    hyper_axes: Float[Array, "h h"]  # hyperparameters = center + hyper_axes @ offsets
    quantiles: Float[Array, "h knots"]  # of each offset, at evenly spaced normal scores
    nodes: Float[Array, "h nodes"]  # increasing offsets
    means: Float[Array, "rows latents"]
    log_scales: Float[Array, "rows latents"]  # of each coordinate, given the dense and the later coordinates
    band: Float[Array, "rows width m"]  # [j, i] is minus the coefficient of banded coordinate i + j + 1 in coordinate i
    dense_factor: Float[Array, "k k"]  # unit upper triangular
    coupling: Float[Array, "k m"]  # the regression of the banded coordinates on the dense ones

    @property
    def hyperparameter_count(self) -> int:
        """h."""
        return len(self.center)


type Structured = Approximation[StructuredParams, Frame]


def _locate_segments(knots: Float[Array, "h n"], values: Float[Array, " h"]) -> tuple[Array, Array, Array]:
    """Return the segment of `knots` for each of `values`, its length, and the fraction of it, which may extrapolate."""
    indices = jnp.sum(values[:, None] > knots[:, 1:-1], axis=1)
    low, high = jnp.take_along_axis(knots, indices[:, None] + np.arange(2), axis=1).T
    return indices, high - low, (values - low) / (high - low)


def _interpolate_monotone(inputs: Float[Array, "h n"], outputs: Float[Array, "h n"], values: Array) -> Transformed:
    """Apply the piecewise linear map from each row of `inputs` to that of `outputs` to an element of `values`."""
    indices, lengths, fractions = _locate_segments(inputs, values)
    low, high = jnp.take_along_axis(outputs, indices[:, None] + np.arange(2), axis=1).T
    return low + fractions * (high - low), jnp.sum(jnp.log((high - low) / lengths))


def _get_normal_scores(frame: Frame) -> Float[Array, "h knots"]:
    scores = jnp.linspace(-STRUCTURED_QUANTILE_RANGE, STRUCTURED_QUANTILE_RANGE, frame.quantiles.shape[1])
    return jnp.broadcast_to(scores, frame.quantiles.shape)


def _interpolate_tables(frame: Frame, offsets: Float[Array, " h"]) -> list[Array]:
    """Return the means, the log scales and the band at the hyperparameters' `offsets`."""
    tables = frame.means, frame.log_scales, frame.band
    if not frame.hyperparameter_count:
        return [table[0] for table in tables]
    indices, _, fractions = _locate_segments(frame.nodes, offsets)
    distances = np.arange(frame.nodes.shape[1]) - indices[:, None]
    weights = (distances == 0) * (1 - fractions[:, None]) + (distances == 1) * fractions[:, None]
    return [jnp.tensordot(jnp.append(1.0, weights), table, 1) for table in tables]


def _solve_band(band: Float[Array, "width m"], values: Float[Array, " m"]) -> Float[Array, " m"]:
    """Solve a unit upper triangular system by back substitution."""

    def substitute_row(later: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        solution = row[1] - jnp.sum(row[0] * later)
        return jnp.append(solution, later[:-1]), solution

    if not len(band):
        return values
    return jax.lax.scan(substitute_row, jnp.zeros(len(band)), (band.T, values), reverse=True)[1]


def _multiply_band(band: Float[Array, "width m"], values: Float[Array, " m"]) -> Float[Array, " m"]:
    """Invert `_solve_band`."""
    width, size = band.shape
    later = jnp.pad(values, (0, width))[np.arange(1, width + 1)[:, None] + np.arange(size)]
    return values + jnp.sum(band * later, axis=0)


def apply_frame(frame: Frame, noise: Float[Array, " d"]) -> Transformed:
    """Return the point that `frame` maps `noise` to, and log |det d point / d noise|."""
    hyper_noise, noise = jnp.split(noise, [frame.hyperparameter_count])
    offsets, log_det = _interpolate_monotone(_get_normal_scores(frame), frame.quantiles, hyper_noise)
    means, log_scales, band = _interpolate_tables(frame, offsets)
    dense, banded = jnp.split(jnp.exp(log_scales) * noise, [len(frame.dense_factor)])
    dense = frame.dense_factor @ dense
    banded = _solve_band(band, banded) + dense @ frame.coupling
    ordered = jnp.concat([frame.center + frame.hyper_axes @ offsets, means + jnp.concat([dense, banded])])
    point = jnp.zeros_like(ordered).at[frame.order].set(ordered, unique_indices=True)
    return point, log_det + jnp.sum(log_scales) + jnp.linalg.slogdet(frame.hyper_axes)[1]


def invert_frame(frame: Frame, point: Float[Array, " d"]) -> Transformed:
    """Return the noise that `frame` maps to `point`, and log |det d noise / d point|."""
    hyperparameters, latents = jnp.split(point[frame.order], [frame.hyperparameter_count])
    offsets = jnp.linalg.inv(frame.hyper_axes) @ (hyperparameters - frame.center)
    hyper_noise, log_det = _interpolate_monotone(frame.quantiles, _get_normal_scores(frame), offsets)
    means, log_scales, band = _interpolate_tables(frame, offsets)
    dense, banded = jnp.split(latents - means, [len(frame.dense_factor)])
    banded = _multiply_band(band, banded - dense @ frame.coupling)
    dense = jax.scipy.linalg.solve_triangular(frame.dense_factor, dense, unit_diagonal=True)
    noise = jnp.concat([hyper_noise, jnp.concat([dense, banded]) * jnp.exp(-log_scales)])
    return noise, log_det - jnp.sum(log_scales) - jnp.linalg.slogdet(frame.hyper_axes)[1]


def _compute_affine_terms(params: StructuredParams, hyper_noise: Float[Array, " h"]) -> tuple[Array, Array]:
    """Return each coordinate's shift and log scale. The slopes are scaled down, or their noise would add up."""
    regressors = hyper_noise / math.sqrt(len(params.shift))
    padding = (len(hyper_noise), 0)
    shift = params.shift + jnp.pad(regressors @ params.shift_slopes, padding)
    return shift, params.log_scale + jnp.pad(regressors @ params.scale_slopes, padding)


def _compute_skew_slope(skew: Float[Array, " n"]) -> Float[Array, " n"]:
    """Return the skewing term's coefficient, whose magnitude is below 1 so that the map increases."""
    return jnp.tanh(STRUCTURED_SKEW_WIDTH * skew)


_SKEW_CENTER = STRUCTURED_SKEW_WIDTH + 1 / (2 * STRUCTURED_SKEW_WIDTH)  # about the skewing term's mean


def adjust_noise(params: StructuredParams, normal: Float[Array, " d"]) -> Transformed:
    """Return the frame's noise for the standard `normal` vector, and the log-determinant of that map."""
    shift, log_scale = _compute_affine_terms(params, normal[: len(params.shift_slopes)])
    slope = _compute_skew_slope(params.skew)
    root = jnp.sqrt(STRUCTURED_SKEW_WIDTH**2 + normal**2)
    skewed = normal + slope * (root - _SKEW_CENTER)
    return shift + jnp.exp(log_scale) * skewed, jnp.sum(log_scale + jnp.log1p(slope * normal / root))


def _recover_normal(params: StructuredParams, noise: Float[Array, " d"]) -> Float[Array, " d"]:
    """Invert `adjust_noise`."""
    slope = _compute_skew_slope(params.skew)

    def invert_elements(shift: Array, log_scale: Array) -> Array:
        value = (noise - shift) * jnp.exp(-log_scale) + slope * _SKEW_CENTER
        return (value - slope * jnp.sqrt(value**2 + STRUCTURED_SKEW_WIDTH**2 * (1 - slope**2))) / (1 - slope**2)

    hyper_normal = invert_elements(params.shift, params.log_scale)[: len(params.shift_slopes)]
    return invert_elements(*_compute_affine_terms(params, hyper_normal))


def _map_rows(function: Callable[[Array], Array], frame: Frame | None, rows: Float[Array, "n d"]) -> Array:
    """Apply `function` to `rows`, in batches if each row interpolates a large band of `frame`."""
    if frame is None or frame.band[0].size * len(rows) <= MAX_BATCH_ELEMENTS:
        return jax.vmap(function)(rows)
    return jax.lax.map(function, rows, batch_size=MIN_BATCH_SIZE)


def _sample_structured(
    params: StructuredParams, frame: Frame | None, noise: Noise, y: Float[Array, "n c"]
) -> Float[Array, "n d"]:
    def transform_row(normal: Array) -> Array:
        adjusted, _ = adjust_noise(params, normal)
        return adjusted if frame is None else apply_frame(frame, adjusted)[0]

    return _map_rows(transform_row, frame, jnp.asarray(noise.normal, float))


def _compute_structured_log_prob(
    params: StructuredParams, frame: Frame | None, x: Float[Array, "n d"], y: Float[Array, "n c"]
) -> Float[Array, " n"]:
    def evaluate_row(point: Array) -> Array:
        noise, log_det = (point, 0) if frame is None else invert_frame(frame, point)
        normal = _recover_normal(params, noise)
        return jnp.sum(compute_normal_log_prob(normal)) - adjust_noise(params, normal)[1] + log_det

    return _map_rows(evaluate_row, frame, x)


def build_gaussian_frame(mean: Float[np.ndarray, " d"], factor: Float[np.ndarray, "*d d"]) -> Frame:
    """Return the frame of a Gaussian.

    Args:
        mean: Its mean.
        factor: The standard deviations [d] of independent coordinates, or an upper triangular square root [d, d] of
            the covariance, with a positive diagonal.
    """
    dim = len(mean)
    dense_count = dim if factor.ndim == 2 else 0
    scales = np.diag(factor) if dense_count else factor
    return Frame(
        order=np.arange(dim),
        center=np.zeros(0),
        hyper_axes=np.zeros((0, 0)),
        quantiles=np.zeros((0, 2)),
        nodes=np.zeros((0, 2)),
        means=mean[None],
        log_scales=np.log(scales)[None],
        band=np.zeros((1, 0, dim - dense_count)),
        dense_factor=factor / scales if dense_count else np.zeros((0, 0)),
        coupling=np.zeros((dense_count, dim - dense_count)),
    )


def initialize_structured(frame: Frame) -> Structured:
    """Return the member of the family that applies `frame` to standard normal noise."""
    dim = len(frame.order)
    slopes = np.zeros((frame.hyperparameter_count, dim - frame.hyperparameter_count))
    zeros = np.zeros(dim)
    return Approximation(STRUCTURED, StructuredParams(zeros, zeros, zeros, slopes, slopes), frame, dim)


def _initialize_from_fits(rng: np.random.Generator, fits: TargetFits) -> list[Approximation]:
    """Return the fitted Gaussian. Its first coordinates are the hyperparameters, as they usually are in a model."""
    mean = fits.single_component.means[0]
    factor = np.linalg.inv(fits.single_component.whiteners[0])  # lower triangular
    count = min(len(mean) - 1, LEADING_PREDICTOR_COUNT)
    triangle = np.linalg.qr(fits.single_component.whiteners[0, count:, count:], mode="r")
    latents = build_gaussian_frame(mean[count:], np.linalg.inv(triangle * np.sign(np.diag(triangle))[:, None]))
    nodes = np.tile([-1.0, 1.0], (count, 1))
    mean_changes = (nodes[:, :, None] * factor[count:, :count].T[:, None]).reshape(nodes.size, len(mean) - count)
    frame = latents._replace(
        order=np.arange(len(mean)),
        center=mean[:count],
        hyper_axes=factor[:count, :count],
        quantiles=STRUCTURED_QUANTILE_RANGE * nodes,
        nodes=nodes,
        means=np.vstack([latents.means, mean_changes]),
        log_scales=np.vstack([latents.log_scales, np.zeros_like(mean_changes)]),
        band=np.zeros((1 + nodes.size, 0, 0)),
    )
    return [initialize_structured(frame)]


# With None for the frame, a member is a distribution of the frame's noise, which is how it is trained.
STRUCTURED = Family(
    "structured",
    StructuredParams,
    Frame,
    _sample_structured,
    _compute_structured_log_prob,
    _initialize_from_fits,
    is_reparameterized=True,
)
