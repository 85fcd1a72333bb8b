"""Mixtures of Student-t distributions. With many degrees of freedom they are Gaussian mixtures.

They are evaluated in NumPy: the work is matrix products, and a compiled program for each number of components would
take longer to compile than to run.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ddre_cli.storage import format_v1
from ddre_cli.storage.records import stored_as

GAUSSIAN_DOF = 1e6  # degrees of freedom at which a Student-t is numerically a Gaussian
FIXED_GAUSSIAN_DOF = 1e9  # the same, for an initial mixture whose degrees of freedom EM must not change
CHUNK_ELEMENT_COUNT = 1 << 16  # components × dimensions × rows, which then stay in the processor's cache
MIN_CHUNK_ROW_COUNT = 256
MAX_ROUNDING_ERROR = 1e-4  # nats; above this, the rounding of 1 + distance² / dof is corrected
MIN_LOG_RESPONSIBILITY = -50.0  # a smaller one adds nothing, and could be a subnormal number, which is slow


@stored_as(format_v1.MIXTURE_KEYS)
class StudentTMixture(NamedTuple):
    """A mixture of k components with common degrees of freedom."""

    log_weights: Float[np.ndarray, "*samples k"]  # [2, k] if two samples share the components
    means: Float[np.ndarray, "k d"]
    whiteners: Float[np.ndarray, "k d d"]  # the inverse of each scale matrix's Cholesky factor
    dof: Float[np.ndarray, ""]


def create_standard_mixture(dim: int, dof: float) -> StudentTMixture:
    """Return one component of unit scale at the origin, in `dim` dimensions with `dof` degrees of freedom."""
    return StudentTMixture(np.zeros(1), np.zeros((1, dim)), np.eye(dim)[None], np.asarray(dof))


def compute_standard_log_prob(
    squared_distances: Float[np.ndarray, "*shape"], dof: float, dim: int
) -> Float[np.ndarray, "*shape"]:
    """Return the log density of a standard Student-t with `dof` in `dim` dimensions, at `squared_distances`."""
    ratios = squared_distances * (1 / dof)
    totals = ratios + 1
    log_probs = np.log(totals)  # `np.log1p` is not vectorized on most processors
    if dof * np.finfo(totals.dtype).eps > MAX_ROUNDING_ERROR:
        log_probs += np.fmin((ratios - (totals - 1)) / totals, 1)
    log_probs *= -(dof + dim) / 2
    log_probs += math.lgamma((dof + dim) / 2) - math.lgamma(dof / 2) - dim / 2 * math.log(dof * math.pi)
    return log_probs


def iterate_offsets(
    means: Float[np.ndarray, "k d"], columns: Float[np.ndarray, "d n"]
) -> Iterator[tuple[slice, Float[np.ndarray, "k d chunk"]]]:
    """Yield each chunk of the points `columns`, and their offsets from each of `means`."""
    size = max(CHUNK_ELEMENT_COUNT // means.size, MIN_CHUNK_ROW_COUNT)
    for start in range(0, max(columns.shape[1], 1), size):
        chunk = slice(start, start + size)
        yield chunk, np.subtract(columns[:, chunk], means[:, :, None], order="C")


def evaluate_offsets(
    mixture: StudentTMixture, offsets: Float[np.ndarray, "k d n"]
) -> tuple[Float[np.ndarray, "k d n"], Float[np.ndarray, "k n"], Float[np.ndarray, "k n"]]:
    """Return the whitened `offsets`, their squared norms, and the log density of each component of `mixture`."""
    whitened = mixture.whiteners @ offsets
    distances = np.einsum("kdn,kdn->kn", whitened, whitened)
    log_probs = compute_standard_log_prob(distances, float(mixture.dof), offsets.shape[1])
    log_probs += np.log(np.diagonal(mixture.whiteners, axis1=1, axis2=2)).sum(axis=1, keepdims=True)
    return whitened, distances, log_probs


def normalize_components(
    log_joint: Float[np.ndarray, "k n"],
) -> tuple[Float[np.ndarray, "n"], Float[np.ndarray, "k n"]]:
    """Return the log of the sum of exp(`log_joint`) over the components, and each component's fraction of it."""
    if len(log_joint) == 1:
        return log_joint[0], np.ones_like(log_joint)
    maximum = log_joint.max(axis=0)
    relative = log_joint - maximum
    np.exp(np.fmax(relative, MIN_LOG_RESPONSIBILITY, out=relative), out=relative)
    total = relative.sum(axis=0)
    relative *= 1 / total
    return maximum + np.log(total), relative


def compute_component_log_probs(mixture: StudentTMixture, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "k n"]:
    """Return log(weight × density) of each component of `mixture` at each row of `x`."""
    chunks = iterate_offsets(mixture.means, np.ascontiguousarray(x.T))
    return mixture.log_weights[:, None] + np.hstack([evaluate_offsets(mixture, offsets)[2] for _, offsets in chunks])


def compute_mixture_log_prob(mixture: StudentTMixture, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n"]:
    """Return the log density of `mixture` at each row of `x`."""
    return normalize_components(compute_component_log_probs(mixture, x))[0]


def compute_mixture_log_prob_and_grad(
    mixture: StudentTMixture, x: Float[np.ndarray, "n d"]
) -> tuple[Float[np.ndarray, "n"], Float[np.ndarray, "n d"]]:
    """Return the log density of `mixture` and its gradient at each row of `x`."""
    log_prob = np.empty(len(x))
    gradient = np.empty(x.shape)
    stacked_whiteners = mixture.whiteners.reshape(-1, x.shape[1])
    for chunk, offsets in iterate_offsets(mixture.means, np.ascontiguousarray(x.T)):
        whitened, distances, log_probs = evaluate_offsets(mixture, offsets)
        log_prob[chunk], responsibilities = normalize_components(mixture.log_weights[:, None] + log_probs)
        whitened *= (responsibilities * -(mixture.dof + x.shape[1]) / (mixture.dof + distances))[:, None]
        gradient[chunk] = whitened.reshape(len(stacked_whiteners), -1).T @ stacked_whiteners
    return log_prob, gradient


def marginalize_mixture(mixture: StudentTMixture, columns: Int[np.ndarray, "m"]) -> StudentTMixture:
    """Return the marginal distribution of the coordinates `columns` under `mixture`."""
    factors = np.linalg.inv(np.asarray(mixture.whiteners, float))[:, columns]
    whiteners = np.linalg.inv(np.linalg.cholesky(factors @ factors.mT)).astype(mixture.whiteners.dtype)
    return mixture._replace(means=mixture.means[:, columns], whiteners=whiteners)


def sample_mixture(rng: np.random.Generator, mixture: StudentTMixture, count: int) -> Float[np.ndarray, "n d"]:
    """Return `count` independent samples from `mixture`, drawn with `rng`."""
    probabilities = np.exp(mixture.log_weights - np.logaddexp.reduce(mixture.log_weights))
    components = rng.choice(len(probabilities), count, p=probabilities)
    x = rng.standard_normal((count, mixture.means.shape[1]))
    x /= np.sqrt(rng.chisquare(mixture.dof, (count, 1)) / mixture.dof)
    for component in np.unique(components):
        rows = components == component
        x[rows] = mixture.means[component] + x[rows] @ np.linalg.inv(mixture.whiteners[component]).T
    return x
