"""A proposal that reaches into a funnel's neck: a Laplace approximation at each of many values of the scale variables.

It is computed from the target's curvature. A fit to particles cannot cover a region that the particles have missed.
"""

import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.numerics.statistics import compute_normal_log_prob
from ddre_cli.numerics.student_t_mixture import StudentTMixture
from ddre_cli.sampling import defaults
from ddre_cli.sampling.importance_sampling import resample_systematic
from ddre_cli.sampling.nested_laplace import measure_curvature_slopes
from ddre_cli.sampling.proposals import DefensiveMixture, Proposal, StudentTMixtureProposal

logger = logging.getLogger(__name__)

CHUNK_ROW_COUNT = 256  # each row gathers a matrix


class _Anchors(NamedTuple):
    """Gaussians in the m latent coordinates, each at one value of the h scale variables."""

    positions: Float[np.ndarray, "k h"]
    means: Float[np.ndarray, "k m"]
    whiteners: Float[np.ndarray, "k m m"]
    factors: Float[np.ndarray, "k m m"]  # their inverses
    log_dets: Float[np.ndarray, " k"]  # of the whiteners
    log_marginals: Float[np.ndarray, " k"]  # of the scale variables, up to a constant


def _multiply_rows(
    matrices: Float[np.ndarray, "k m m"], indices: Int[np.ndarray, " n"], vectors: Float[np.ndarray, "n m"]
) -> Float[np.ndarray, "n m"]:
    """Return `matrices[indices[i]] @ vectors[i]` for each i."""
    chunks = [slice(start, start + CHUNK_ROW_COUNT) for start in range(0, len(indices) + 1, CHUNK_ROW_COUNT)]
    return np.concatenate([np.matvec(matrices[indices[chunk]], vectors[chunk]) for chunk in chunks])


@dataclass(frozen=True)
class ConditionalLaplaceProposal:
    """The scale variables follow `marginal`, and the other coordinates the Gaussian of the nearest anchor."""

    scale_indices: Int[np.ndarray, " h"]
    latent_indices: Int[np.ndarray, " m"]
    marginal: Proposal
    anchors: _Anchors

    def _find_nearest(self, values: Float[np.ndarray, "n h"]) -> Int[np.ndarray, " n"]:
        center = self.anchors.positions.mean(axis=0)
        positions = self.anchors.positions - center
        chunks = np.array_split(values - center, len(values) // CHUNK_ROW_COUNT + 1)
        half_norms = np.vecdot(positions, positions) / 2
        return np.concatenate([(chunk @ positions.T - half_norms).argmax(axis=1) for chunk in chunks])

    def sample(self, rng: np.random.Generator, count: int) -> Float[np.ndarray, "count d"]:
        """Return `count` independent samples, using `rng`."""
        x = np.empty((count, len(self.scale_indices) + len(self.latent_indices)))
        x[:, self.scale_indices] = values = self.marginal.sample(rng, count)
        nearest = self._find_nearest(values)
        offsets = _multiply_rows(self.anchors.factors, nearest, rng.standard_normal((count, len(self.latent_indices))))
        x[:, self.latent_indices] = self.anchors.means[nearest] + offsets
        return x

    def _whiten_latents(self, x: Float[np.ndarray, "n d"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each row's anchor, its whitened latent coordinates, and their conditional log density."""
        nearest = self._find_nearest(x[:, self.scale_indices])
        z = _multiply_rows(self.anchors.whiteners, nearest, x[:, self.latent_indices] - self.anchors.means[nearest])
        return nearest, z, compute_normal_log_prob(z).sum(axis=1) + self.anchors.log_dets[nearest]

    def log_prob(self, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " n"]:
        """Return the log density at each row of `x`."""
        return self.marginal.log_prob(x[:, self.scale_indices]) + self._whiten_latents(x)[2]

    def log_prob_and_grad(
        self, x: Float[np.ndarray, "n d"]
    ) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, "n d"]]:
        """Return the log density at each row of `x`, and its gradient within the cell of the nearest anchor."""
        nearest, z, conditional_log_prob = self._whiten_latents(x)
        gradient = np.empty(x.shape)
        log_prob, gradient[:, self.scale_indices] = self.marginal.log_prob_and_grad(x[:, self.scale_indices])
        gradient[:, self.latent_indices] = -_multiply_rows(self.anchors.whiteners.mT, nearest, z)
        return log_prob + conditional_log_prob, gradient


def _differentiate_gradient(
    density: LogDensity, x: Float[np.ndarray, "n d"], axes: Float[np.ndarray, "m d"]
) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, "n m"], Float[np.ndarray, "n m m"]]:
    """Return the log density at each row of `x`, with its gradient and negated Hessian along the rows of `axes`."""
    step = defaults.ANCHOR_DIFFERENCE_STEP
    stencil = x[:, None] + step * np.vstack([np.zeros(density.dim), axes])
    log_probs, gradients = density.log_prob_and_grad(stencil.reshape(-1, density.dim))
    gradients = (gradients @ axes.T).reshape(len(x), -1, len(axes)).clip(-1e100, 1e100)
    precisions = (gradients[:, :1] - gradients[:, 1:]) / step
    return log_probs[:: len(axes) + 1], gradients[:, 0], (precisions + precisions.mT) / 2


def find_scale_variables(
    rng: np.random.Generator, density: LogDensity, particles: Float[np.ndarray, "n d"]
) -> Int[np.ndarray, " h"]:
    """Return the coordinates that set the scales of others, if one varies enough among `particles` to make a funnel."""
    spreads = particles.std(axis=0)
    points = rng.choice(particles, defaults.SCALE_PROBE_POINT_COUNT)
    precisions = _differentiate_gradient(density, points, np.diag(spreads))[2]
    scales = spreads / np.sqrt(np.abs(np.diagonal(precisions, axis1=1, axis2=2)).clip(1))
    all_slopes = np.array([measure_curvature_slopes(rng, density, *pair) for pair in zip(points, scales)])
    # A scale variable acts in one direction everywhere, unlike a coordinate that selects a mode.
    is_consistent = np.abs(np.sign(all_slopes).sum(axis=0)) >= len(points) - 2
    slopes = np.abs(np.median(all_slopes, axis=0)) * is_consistent
    effects = np.where(slopes > defaults.MIN_FUNNEL_SLOPE, slopes * spreads, 0)
    indices = np.argsort(-effects)[: min(defaults.MAX_SCALE_VARIABLE_COUNT, density.dim - 1)]
    indices = np.sort(indices[effects[indices] > defaults.MIN_FUNNEL_EFFECT])
    return indices if np.any(spreads[indices] > defaults.MIN_FUNNEL_SPREAD) else indices[:0]


def _fit_anchors(
    density: LogDensity,
    particles: Float[np.ndarray, "n d"],
    scale_indices: Int[np.ndarray, " h"],
    positions: Float[np.ndarray, "k h"],
) -> _Anchors:
    """Run Newton's method on the other coordinates at each of `positions`, from the median of `particles`."""
    latent_indices = np.setdiff1d(np.arange(density.dim), scale_indices)
    scales = np.ptp(np.quantile(particles[:, latent_indices], [0.16, 0.84], axis=0), axis=0) / 2 + 1e-150
    axes = scales[:, None] * np.eye(density.dim)[latent_indices]
    x = np.tile(np.median(particles, axis=0), (len(positions), 1))
    x[:, scale_indices] = positions
    log_probs = np.empty(len(x))
    roots = np.empty((len(x), len(scales)))
    rotations = np.empty((len(x), len(scales), len(scales)))
    active = np.arange(len(x))
    for _ in range(defaults.ANCHOR_NEWTON_MAX_ITERATIONS):
        previous_log_probs, gradients, precisions = _differentiate_gradient(density, x[active], axes)
        curvatures, rotation = np.linalg.eigh(precisions)
        curvatures = np.abs(curvatures).clip(defaults.MIN_ANCHOR_CURVATURE)
        roots[active] = np.sqrt(curvatures)
        rotations[active] = rotation
        steps = np.matvec(rotation, np.vecmat(gradients, rotation) / curvatures) @ axes
        candidates = x[active, None] + np.array(defaults.ANCHOR_STEP_FRACTIONS)[:, None] * steps[:, None]
        candidate_log_probs = density.log_prob(candidates.reshape(-1, density.dim)).reshape(len(active), -1)
        x[active] = candidates[np.arange(len(active)), candidate_log_probs.argmax(axis=1)]
        log_probs[active] = candidate_log_probs.max(axis=1)
        if not len(active := active[log_probs[active] > previous_log_probs + defaults.ANCHOR_NEWTON_TOLERANCE]):
            break
    log_dets = np.log(roots / scales).sum(axis=1)
    whiteners = roots[:, :, None] * rotations.mT / scales
    factors = scales[:, None] * rotations / roots[:, None]
    return _Anchors(positions, x[:, latent_indices], whiteners, factors, log_dets, log_probs - log_dets)


def _build_kernel_density(rng: np.random.Generator, values: Float[np.ndarray, "n h"]) -> StudentTMixtureProposal:
    """Return a kernel density estimate of `values`, with about their covariance."""
    count = defaults.MARGINAL_KERNEL_COUNT
    bandwidth = defaults.MARGINAL_BANDWIDTH
    mean = values.mean(axis=0)
    covariance = np.atleast_2d(np.cov(values.T)) + 1e-6 * np.eye(len(mean))
    chosen = values[np.argsort(values[:, 0])[resample_systematic(rng, np.zeros(len(values)), count)]]
    whiteners = np.tile(np.linalg.inv(np.linalg.cholesky(covariance)) / bandwidth, (count, 1, 1))
    centers = mean + np.sqrt(1 - bandwidth**2) * (chosen - mean)
    return StudentTMixtureProposal(
        StudentTMixture(np.full(count, -np.log(count)), centers, whiteners, np.asarray(defaults.MARGINAL_KERNEL_DOF))
    )


def fit_conditional_laplace(
    rng: np.random.Generator, density: LogDensity, particles: Float[np.ndarray, "n d"]
) -> ConditionalLaplaceProposal | None:
    """Build the proposal, with the scale variables' marginal adapted by importance sampling of the Laplace estimate.

    A second part of that marginal starts at the prior and follows a tempered estimate, so it covers a long tail.

    Args:
        rng: The source of randomness.
        density: The target.
        particles: Approximate samples from it, which need not enter the neck.

    Returns:
        The proposal, or None if the target has no funnel.
    """
    scale_indices = find_scale_variables(rng, density, particles)
    if not len(scale_indices):
        return None
    count = defaults.ANCHOR_COUNTS[len(scale_indices) > 1]
    core = _build_kernel_density(rng, particles[:, scale_indices])
    tails = _build_kernel_density(rng, density.sample_initial_points(rng, count)[:, scale_indices])
    rounds = []
    for _ in range(defaults.ANCHOR_ROUND_COUNT):
        source = DefensiveMixture([(1, core), (1, tails)])
        anchors = _fit_anchors(density, particles, scale_indices, source.sample(rng, count))
        if not np.isfinite(anchors.log_marginals).any():
            return None
        source_log_probs = source.log_prob(anchors.positions)
        core, tails = (
            _build_kernel_density(rng, anchors.positions[resample_systematic(rng, log_weights, count)])
            for log_weights in np.outer([1, defaults.TAIL_EXPONENT], anchors.log_marginals) - source_log_probs
        )
        rounds.append(anchors)
    marginal = DefensiveMixture([(1 - defaults.TAIL_WEIGHT, core), (defaults.TAIL_WEIGHT, tails)])
    logger.info("Conditional Laplace proposal: scale variables %s", scale_indices)
    latent_indices = np.setdiff1d(np.arange(density.dim), scale_indices)
    all_anchors = _Anchors(*(np.concatenate(arrays) for arrays in zip(*rounds)))
    return ConditionalLaplaceProposal(scale_indices, latent_indices, marginal, all_anchors)
