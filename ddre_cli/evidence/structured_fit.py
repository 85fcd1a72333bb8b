"""Fits a q of the `structured` family, and expresses the target in the coordinates of that q's noise."""

import logging
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float

from ddre_cli import limits
from ddre_cli.evidence import thresholds
from ddre_cli.numerics.batching import map_in_batches
from ddre_cli.numerics.log_density import LogDensity, evaluate_rows
from ddre_cli.numerics.statistics import Estimate, compute_normal_log_prob
from ddre_cli.numerics.types import Array
from ddre_cli.progress import report_progress
from ddre_cli.sampling import defaults
from ddre_cli.sampling.importance_sampling import estimate_elbo
from ddre_cli.sampling.lbfgs import maximize_lbfgs
from ddre_cli.sampling.nested_laplace import fit_nested_laplace
from ddre_cli.sampling.proposals import sample_log_weights
from ddre_cli.variational.base import Approximation
from ddre_cli.variational.objectives import TrainingSettings, fit_elbo_pathwise
from ddre_cli.variational.structured import (
    STRUCTURED,
    Frame,
    Structured,
    StructuredParams,
    Transformed,
    adjust_noise,
    apply_frame,
    initialize_structured,
    invert_frame,
)

logger = logging.getLogger(__name__)


def _apply_plain_frame(frame: Frame, noise: Array, y: Array) -> Transformed:
    return apply_frame(frame, noise)


def _apply_corrected_frame(target: Partial, frame: Frame, noise: Array, y: Array) -> Transformed:
    """Move the mean of the last block by one Newton step, since in a funnel's neck no table is precise enough.

    The step depends only on the earlier blocks, so it does not change the log-determinant.
    """
    is_last_block = np.arange(len(noise)) >= len(noise) - (frame.band.shape[2] or len(frame.dense_factor))
    step = jax.grad(lambda origin: target(apply_frame(frame, origin)[0], y))(jnp.where(is_last_block, 0, noise))
    return apply_frame(frame, noise + jnp.where(is_last_block & jnp.isfinite(step), step, 0))


def _apply_adjusted_frame(transform: Partial, params: StructuredParams, normal: Array, y: Array) -> Transformed:
    noise, noise_log_det = adjust_noise(params, normal)
    point, log_det = transform(noise, y)
    return point, noise_log_det + log_det


def _evaluate_noise(target: Partial, transform: Partial, noise: Array, y: Array) -> Array:
    point, log_det = transform(noise, y)
    return target(point, y) + log_det


def _get_noise(noise: Array, y: Array) -> Array:
    return noise


def _recover_noise(frame: Frame, point: Array, y: Array) -> Array:
    return invert_frame(frame, point)[0]


def _transform_to_point(transform: Partial, noise: Array, y: Array) -> Array:
    return transform(noise, y)[0]


class WhitenedTarget(NamedTuple):
    """A target in coordinates in which it is close to the standard normal. Its log Z is unchanged."""

    density: LogDensity
    transform: Partial  # (noise [d], y [c]) → the target's point [d], and the log-determinant

    @classmethod
    def create(cls, target: LogDensity, transform: Partial, frame: Frame) -> WhitenedTarget:
        """Return `target` as a density of the noise that `transform`, which applies `frame`, takes."""
        log_density = Partial(_evaluate_noise, target.log_density, transform)
        density = LogDensity.create(log_density, Partial(_get_noise), np.zeros(target.dim, bool), target.y)
        multiplication_count = frame.dense_factor.size + frame.coupling.size + frame.band.size
        cost = density.cost + int(thresholds.MULTIPLICATION_COST * multiplication_count)
        cost += thresholds.HOST_COST_PER_DIMENSION * density.dim
        batch_size = thresholds.STRUCTURED_BATCH_SIZES[target.cost > thresholds.MAX_FULL_BATCH_COST]
        batch_size = min(batch_size, target.batch_size)
        return cls(replace(density, cost=cost, batch_size=batch_size, deadline=target.deadline), transform)

    def map_rows(self, function: Partial, rows: Float[np.ndarray, "n d"]) -> np.ndarray:
        """Apply `function` to each of `rows` and the conditioning values."""
        y = np.broadcast_to(self.density.y, (len(rows), len(self.density.y)))
        return map_in_batches(Partial(evaluate_rows, function), self.density.batch_size, rows, y)

    def transform_noise(self, noise: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
        """Return the target's point for each row of `noise`."""
        return self.map_rows(Partial(_transform_to_point, self.transform), noise)

    def sample_normal_log_weights(self, rng: np.random.Generator) -> Float[np.ndarray, " n"]:
        """Return the importance log weights of a few standard normal samples, drawn with `rng`."""
        noise = rng.standard_normal((thresholds.STRUCTURED_PILOT_COUNT, self.density.dim))
        return self.density.log_prob(noise) - compute_normal_log_prob(noise).sum(axis=1)


class StructuredFit(NamedTuple):
    """The result of `fit_structured`."""

    q: Structured
    elbo: Estimate | None
    elbo_curve: Float[np.ndarray, " chunks"]  # empty if q was not trained
    is_improved: bool  # False if training lowered the ELBO, so that q is its initial value
    whitened: WhitenedTarget
    log_weight_variance: float  # under the standard normal, in `whitened`
    has_other_modes: bool


def _measure_variance(log_weights: Float[np.ndarray, " n"]) -> float:
    """Return the variance of `log_weights`, clipped from below: a few negligible weights cost little efficiency."""
    low, median = np.quantile(np.nan_to_num(log_weights, neginf=-1e100), [0.16, 0.5])
    return float(np.var(np.maximum(log_weights, median - 3 * (median - low) - 1)))


def _has_other_modes(whitened: WhitenedTarget, frame: Frame, points: Float[np.ndarray, "n d"]) -> bool:
    """Test whether L-BFGS from `points`, at the central hyperparameters, shows the frame's mode not to be the only one.

    Where the general estimator can search instead, any other optimum counts. Otherwise only a significant one does.
    """
    density = whitened.density
    is_free = np.arange(density.dim) >= frame.hyperparameter_count
    points = points.copy()
    points[:, frame.order[~is_free]] = frame.center
    starts = np.vstack([np.zeros(density.dim), is_free * whitened.map_rows(Partial(_recover_noise, frame), points)])
    optima, log_probs = maximize_lbfgs(density, starts, is_free * 1.0, thresholds.UNIQUENESS_ITERATION_COUNT)
    is_hit = np.linalg.norm(optima - optima[0], axis=1) < 1
    is_significant = log_probs > log_probs[0] - defaults.MAX_LOG_MASS_DEFICIT
    is_converged = np.linalg.norm(is_free * density.log_prob_and_grad(optima)[1], axis=1) < 1
    is_other = ~is_hit & np.isfinite(log_probs) & is_converged
    logger.info(
        "Mode search: %d of %d starts end at the mode, %d at others", is_hit[1:].sum(), len(points), is_other.sum()
    )
    can_search = density.dim <= limits.MAX_DIMENSIONS
    return bool(is_hit[1:].sum() < defaults.MIN_HIT_COUNT or np.any(is_other & (is_significant | can_search)))


def fit_structured(
    rng: np.random.Generator,
    density: LogDensity,
    training: TrainingSettings,
    known_points: Float[np.ndarray, "n d"] | None = None,
) -> StructuredFit | None:
    """Fit the nested Laplace approximation, and train it on the ELBO unless it is already close to the target.

    Args:
        rng: The source of randomness.
        density: The target, which must have a gradient.
        training: The user's training settings. If any is set, q is always trained.
        known_points: Further starting points, such as the user's samples.

    Returns:
        The fit, or None if the target has no regular mode.
    """
    report_progress("Fitting the nested Laplace approximation", 0.1)
    points = density.sample_initial_points(rng, thresholds.UNIQUENESS_START_COUNT)
    if known_points is not None:
        points = np.concatenate([points, rng.permutation(known_points)[: len(points)]])
    if (frame := fit_nested_laplace(rng, density, points)) is None:
        return None
    q = initialize_structured(frame)
    has_funnel = np.abs(frame.log_scales[1:]).max(initial=0) > thresholds.MIN_FUNNEL_LOG_SCALE_CHANGE
    frame = jax.device_put(frame)
    transform = (
        Partial(_apply_corrected_frame, density.log_density, frame)
        if has_funnel
        else Partial(_apply_plain_frame, frame)
    )
    whitened = WhitenedTarget.create(density, transform, frame)
    report_progress("Searching for other modes", 0.35)
    has_other_modes = _has_other_modes(whitened, frame, points)
    log_weights = whitened.sample_normal_log_weights(rng)
    variance = _measure_variance(log_weights)
    logger.info("Nested Laplace: log weight variance %.3g, funnel=%s, cost %d", variance, has_funnel, density.cost)

    elbo_curve = np.zeros(0)
    is_improved = True
    if not has_other_modes and (variance > thresholds.MAX_UNTRAINED_VARIANCE or training != TrainingSettings()):
        report_progress("Training q on the ELBO", 0.45)
        schedule = training.build_schedule(*thresholds.STRUCTURED_SCHEDULE)
        batch_size = training.batch_size or thresholds.STRUCTURED_TRAINING_BATCH_SIZE
        noise_q: Approximation = Approximation(STRUCTURED, q.params, None, q.dim)
        trained, elbo_curve = fit_elbo_pathwise(rng, noise_q, whitened.density, schedule, batch_size)
        adjusted = Partial(_apply_adjusted_frame, transform, jax.device_put(trained.params))
        candidate = WhitenedTarget.create(density, adjusted, frame)
        trained_log_weights = candidate.sample_normal_log_weights(rng)
        before, after = (estimate_elbo(each) or Estimate(-np.inf, 0) for each in (log_weights, trained_log_weights))
        logger.info("q: ELBO %.3f ± %.3f before %s, %.3f ± %.3f after", *before, schedule, *after)
        if is_improved := bool(after.value >= before.value - thresholds.REGRESSION_Z_SCORE * before.se):
            q = replace(q, params=trained.params)
            whitened = candidate
            log_weights = trained_log_weights
        else:
            logger.info("Fallback: training lowered the ELBO, so q keeps its initial value")
    q_log_weights = sample_log_weights(rng, density, q, len(log_weights)) if has_funnel else log_weights
    elbo = estimate_elbo(q_log_weights)
    return StructuredFit(q, elbo, elbo_curve, is_improved, whitened, _measure_variance(log_weights), has_other_modes)
