"""Unconstrained least-squares importance fitting (Kanamori et al. 2009), the classical baseline."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from ddre_cli.density_ratio.datasets import EncodedRows
from ddre_cli.density_ratio.discriminators.base import Discriminator, FoldFit
from ddre_cli.density_ratio.encoding import Features
from ddre_cli.numerics.logistic_loss import compute_logistic_loss
from ddre_cli.numerics.types import Array
from ddre_cli.runtime.compilation_cache import CachedJit
from ddre_cli.storage import format_v1
from ddre_cli.storage.records import stored_as

CENTER_COUNT = 100
ROWS_PER_CENTER = 5
MAX_ROWS = 50_000
VALIDATION_FRACTION = 0.3
BANDWIDTH_GRID = (0.15, 0.3, 0.6, 1.2)  # times the root mean squared distance between rows
RIDGE_GRID = (1e-4, 1e-3, 1e-2, 1e-1, 1.0)

type Moments = tuple[Float[Array, "k k"], Float[Array, "k"]]


@stored_as(format_v1.ULSIF_KEYS)
class UlsifParams(NamedTuple):
    """The ratio as a linear combination of Gaussian kernels."""

    centers: Float[Array, "k d"]
    bandwidth: Float[Array, ""]
    coefficients: Float[Array, "k"]


def _evaluate_kernels(
    features: Features, centers: Float[Array, "k d"], bandwidth: Float[Array, ""]
) -> Float[Array, "n k"]:
    x = jnp.concat([features.scores, features.indicators], axis=1)
    squared_distance = jnp.sum(x**2, axis=1)[:, None] - 2 * x @ centers.T + jnp.sum(centers**2, axis=1)
    return jnp.exp(-squared_distance / (2 * bandwidth**2))


@CachedJit
def _compute_moments(
    rows: EncodedRows, centers: Float[Array, "k d"], bandwidth: Float[Array, ""], mask: Bool[Array, "n"]
) -> Moments:
    """Return H = E_p[k kᵀ] and h = E_q[k]. The squared error of the ratio θ·k is θ·Hθ/2 - θ·h, plus a constant."""
    kernels = _evaluate_kernels(rows.features, centers, bandwidth)
    q, p = (rows.weight * mask * side for side in (rows.is_q, ~rows.is_q))
    return (kernels.T * p) @ kernels / jnp.maximum(p.sum(), 1e-6), q @ kernels / jnp.maximum(q.sum(), 1e-6)


def _solve_ridge(moments: Moments, ridge: float) -> Float[np.ndarray, "k"]:
    return np.linalg.solve(moments[0] + ridge * np.eye(CENTER_COUNT), moments[1]).astype(np.float32)


def choose_centers(rng: np.random.Generator, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "k d"]:
    """Return CENTER_COUNT kernel centers for the rows `x` of q, grouped at random by `rng`.

    The centers are saved, so they must not be input rows. Each is the mean of a random row and its nearest neighbors,
    ROWS_PER_CENTER in all, and no row is in two groups (microaggregation). With few rows, centers are repeated.
    """
    x = rng.permutation(x)[: 4 * CENTER_COUNT * ROWS_PER_CENTER]
    centers = []
    for _ in range(np.clip(len(x) // ROWS_PER_CENTER, 1, CENTER_COUNT)):
        group = np.argsort(np.square(x - x[0]).sum(axis=1))[:ROWS_PER_CENTER]
        centers.append(x[group].mean(axis=0))
        x = np.delete(x, group, axis=0)
    return np.resize(centers, (CENTER_COUNT, x.shape[1]))


@CachedJit
def _compute_validation_loss(params: UlsifParams, rows: EncodedRows, mask: Bool[Array, "n"]) -> Float[Array, ""]:
    """Return the balanced logistic loss. The squared loss would select by the few rows with the largest ratios."""
    q, p = (rows.weight * mask * side for side in (rows.is_q, ~rows.is_q))
    weight = q / jnp.maximum(q.sum(), 1e-6) + p / jnp.maximum(p.sum(), 1e-6)
    return compute_logistic_loss(_predict_log_ratios(params, rows.features)[:, 0], rows.is_q, weight)


def _fit_fold(rng: np.random.Generator, rows: EncodedRows) -> FoldFit[UlsifParams]:
    rows = rows.limit_rows(MAX_ROWS)
    x = np.hstack([rows.features.scores, rows.features.indicators])
    centers = choose_centers(rng, x[rows.is_q])
    typical_distance = np.sqrt(2 * x[rows.weight != 0].var(axis=0).sum()) + 1e-6
    is_validation = rng.random(len(x)) < VALIDATION_FRACTION
    candidates = []
    for bandwidth in np.float32(typical_distance * np.array(BANDWIDTH_GRID)):
        training_moments = jax.device_get(_compute_moments(rows, centers, bandwidth, ~is_validation))
        for ridge in RIDGE_GRID:
            params = UlsifParams(centers, np.asarray(bandwidth), _solve_ridge(training_moments, ridge))
            candidates.append((float(_compute_validation_loss(params, rows, is_validation)), bandwidth, ridge))
    _, bandwidth, ridge = min(candidates)
    theta = _solve_ridge(jax.device_get(_compute_moments(rows, centers, bandwidth, np.ones(len(x), bool))), ridge)
    return FoldFit(UlsifParams(centers, np.asarray(bandwidth), theta))


@CachedJit
def _predict_log_ratios(params: UlsifParams, features: Features) -> Float[Array, "n 1"]:
    ratio = _evaluate_kernels(features, params.centers, params.bandwidth) @ params.coefficients
    return jnp.log(jnp.maximum(ratio, format_v1.ULSIF_MIN_RATIO))[:, None]


ULSIF = Discriminator(UlsifParams, lambda rng, task: _fit_fold, _predict_log_ratios)
