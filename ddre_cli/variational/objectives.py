"""The training objectives of a q that has a density: the likelihood of samples from the target, and the ELBO.

    log Z = E_q[log p̃(x) - log q(x)] + KL(q‖p)

The first term, the ELBO, is therefore a lower bound on log Z, and maximizing it minimizes KL(q‖p). Both of its gradient
estimators have a variance that vanishes as q approaches the target.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jax.tree_util import Partial
from jaxtyping import Bool, Float

from ddre_cli.numerics.log_density import LogDensity, evaluate_rows_with_gradient
from ddre_cli.numerics.training import (
    CHUNK_STEP_COUNT,
    AdamStep,
    Schedule,
    TrainState,
    minimize_loss,
    run_training_chunk,
)
from ddre_cli.numerics.types import Array, PyTree
from ddre_cli.variational.base import Approximation, Family, Noise, compute_log_prob
from ddre_cli.variational.thresholds import (
    BASELINE_GROUP_SIZE,
    DEFAULT_BATCH_SIZE,
    FRESH_BATCHES_PER_VARIANCE,
    LOG_IMPORTANCE_RATIO_RANGE,
    MIN_FRESH_BATCH_COUNT,
    MIN_LOG_LIKELIHOOD,
    MIN_RELATIVE_LOG_WEIGHT,
)

type ConditioningSampler = Callable[[int], np.ndarray]  # count → conditioning values [count, c]


class TrainingSettings(NamedTuple):
    """The config's `train` section. None selects the default."""

    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    hidden: tuple[int, ...] | None = None

    def build_schedule(self, default_steps: int, default_learning_rate: float) -> Schedule:
        """Return the user's schedule, with `default_steps` and `default_learning_rate` for what it leaves unset."""
        return Schedule(self.steps or default_steps, self.learning_rate or default_learning_rate)


class _Samples(NamedTuple):
    """Points at which q is scored. The log densities are used only for the ELBO."""

    x: Float[Array, "*batch d"]
    y: Float[Array, "*batch c"]
    log_target: Float[Array, "*batch"]
    log_proposal: Float[Array, "*batch"]  # of the earlier q that drew `x`

    @property
    def log_weights(self) -> Float[Array, "*batch"]:
        """The log importance weights, which are NaN where both densities are zero."""
        with np.errstate(invalid="ignore"):
            return self.log_target - self.log_proposal


def _clip_log_weights(log_weights: Float[Array, "groups n"]) -> Float[Array, "groups n"]:
    """Return `log_weights` relative to the log of each group's mean weight, and bounded from below."""
    xp = log_weights.__array_namespace__()
    log_weights = xp.where(xp.isfinite(log_weights), log_weights, np.finfo(np.float32).min)
    log_weights -= log_weights.max(axis=1, keepdims=True)
    return xp.maximum(log_weights - xp.log(xp.exp(log_weights).mean(axis=1, keepdims=True)), MIN_RELATIVE_LOG_WEIGHT)


def _get_group_size(y: Float[Array, "n c"]) -> int:
    """Return the number of consecutive samples that share a row of the conditioning values `y`."""
    return BASELINE_GROUP_SIZE if y.shape[1] else len(y)


def _compute_advantages(samples: _Samples, log_q: Float[Array, "n"]) -> Float[Array, "n"]:
    """Return each sample's coefficient in the score function gradient, reweighted from its proposal to `log_q`."""
    shape = -1, _get_group_size(samples.y)
    log_ratios = jnp.clip(jnp.nan_to_num(log_q - samples.log_proposal), *LOG_IMPORTANCE_RATIO_RANGE)
    ratios = jnp.exp(log_ratios).reshape(shape)
    log_weights = _clip_log_weights((samples.log_target - log_q).reshape(shape))
    return (ratios * (log_weights - jnp.average(log_weights, axis=1, weights=ratios, keepdims=True))).ravel()


@dataclass(frozen=True)
class _WeightedLogLoss:
    """A weighted mean of -log q: the likelihood, or a surrogate whose gradient is the ELBO's, by the score function.

    Both share one compiled program, which does not contain the target.
    """

    family: Family

    def __call__(self, params: PyTree, constants: tuple[PyTree, Bool[Array, ""]], batch: _Samples) -> Float[Array, ""]:
        fixed, is_elbo = constants
        log_q = compute_log_prob(self.family, params, fixed, batch.x, batch.y)
        weights = jnp.where(is_elbo, _compute_advantages(batch, stop_gradient(log_q)), 1)
        return -jnp.mean(weights * jnp.maximum(log_q, MIN_LOG_LIKELIHOOD))


@dataclass(frozen=True)
class _PathwiseLoss:
    """The negative ELBO, with the path derivative alone as its gradient (Roeder et al. 2017)."""

    family: Family

    def __call__(
        self, params: PyTree, constants: tuple[PyTree, Partial], batch: tuple[Noise, Array]
    ) -> Float[Array, ""]:
        fixed, target = constants
        noise, y = batch
        x = self.family.sample(params, fixed, noise, y)
        log_p, target_gradient = evaluate_rows_with_gradient(target, stop_gradient(x), y)
        log_q = compute_log_prob(self.family, stop_gradient(params), fixed, x, y)
        surrogate = jnp.where(jnp.isfinite(log_p), jnp.sum(target_gradient * x, axis=1) - log_q, 0)
        log_weights = log_p - log_q
        elbo = stop_gradient(jnp.mean(log_weights, where=jnp.isfinite(log_weights)))
        return -elbo - jnp.mean(surrogate - stop_gradient(surrogate))  # the ELBO's value, with the surrogate's gradient


def fit_likelihood(
    rng: np.random.Generator,
    q: Approximation,
    x: Float[np.ndarray, "n d"],
    y: Float[np.ndarray, "n c"],
    schedule: Schedule,
) -> Approximation:
    """Train q by maximum likelihood, which minimizes KL(p‖q) and so covers every mode of the samples.

    Args:
        rng: The random source.
        q: The initial approximation.
        x: Equally weighted samples from the target.
        y: The conditioning values of each sample.
        schedule: The step count and the peak learning rate.

    Returns:
        The trained approximation.
    """

    def sample_batches(count: int) -> _Samples:
        rows = rng.integers(len(x), size=(count, DEFAULT_BATCH_SIZE))
        return _Samples(x[rows], y[rows], np.zeros(rows.shape), np.zeros(rows.shape))

    params, _ = minimize_loss(_WeightedLogLoss(q.family), q.params, (q.fixed, np.False_), sample_batches, schedule)
    return replace(q, params=params)


def fit_elbo_pathwise(
    rng: np.random.Generator, q: Approximation, density: LogDensity, schedule: Schedule, batch_size: int
) -> tuple[Approximation, Float[np.ndarray, "chunks"]]:
    """Maximize the ELBO of a reparameterized q by the path derivative, which compiles the target into the loop.

    Args:
        rng: The random source.
        q: The initial approximation.
        density: The target.
        schedule: The step count and the peak learning rate.
        batch_size: Samples per step.

    Returns:
        The trained approximation, and the mean ELBO in each chunk of steps.
    """

    def sample_batches(count: int) -> tuple[Noise, np.ndarray]:
        density.check_deadline()
        return Noise.sample(rng, count, batch_size, q.dim), np.tile(density.y, (count, batch_size, 1))

    constants = q.fixed, density.log_density
    params, losses = minimize_loss(_PathwiseLoss(q.family), q.params, constants, sample_batches, schedule)
    return replace(q, params=params), -losses


def _shuffle_into_batches(rng: np.random.Generator, samples: _Samples, groups_per_batch: int) -> _Samples:
    """Return one chunk of batches, from as many passes over the groups of `samples` as that takes."""
    groups = np.arange(len(samples.x)).reshape(-1, BASELINE_GROUP_SIZE)
    group_count = CHUNK_STEP_COUNT * groups_per_batch
    passes = np.concat([rng.permutation(groups) for _ in range(math.ceil(group_count / len(groups)))])
    return _Samples(*(array[passes[:group_count].reshape(CHUNK_STEP_COUNT, -1)] for array in samples))


def fit_elbo_by_score(
    rng: np.random.Generator,
    q: Approximation,
    density: LogDensity,
    schedule: Schedule,
    batch_size: int,
    sample_conditioning: ConditioningSampler | None = None,
) -> tuple[Approximation, Float[np.ndarray, "chunks"]]:
    """Maximize the ELBO by the score function, with the mean log weight as the baseline.

    The target is evaluated before each chunk of steps, on samples that those steps reuse. The gradient's noise is
    proportional to the variance of the log weights, and so is the number of samples.

    Args:
        rng: The random source.
        q: The initial approximation.
        density: The target.
        schedule: The step count and the peak learning rate.
        batch_size: Samples per step, rounded up to a multiple of `BASELINE_GROUP_SIZE`.
        sample_conditioning: The distribution of conditioning values to train over. By default, `density.y` alone.

    Returns:
        The trained approximation, and the ELBO after each chunk of steps.
    """
    groups_per_batch = math.ceil(batch_size / BASELINE_GROUP_SIZE)

    def draw_samples(q: Approximation, batch_count: int) -> _Samples:
        group_count = batch_count * groups_per_batch
        y = sample_conditioning(group_count) if sample_conditioning else np.tile(density.y, (group_count, 1))
        y = np.repeat(y, BASELINE_GROUP_SIZE, axis=0)
        x = q.condition(y).sample(rng, len(y))
        return _Samples(x, y, density.condition(y).log_prob(x), q.condition(y).log_prob(x))

    step = AdamStep(_WeightedLogLoss(q.family))
    state = TrainState.start(q.params)
    constants = jax.device_put((q.fixed, np.True_))
    samples = draw_samples(q, MIN_FRESH_BATCH_COUNT)
    elbos = []
    for start in range(0, schedule.steps, CHUNK_STEP_COUNT):
        batches = _shuffle_into_batches(rng, samples, groups_per_batch)
        state, _ = run_training_chunk(step, state, constants, batches, schedule, start)
        q = replace(q, params=jax.device_get(state.params))
        variance = _clip_log_weights(samples.log_weights.reshape(-1, _get_group_size(samples.y))).var(axis=1).mean()
        batch_count = min(
            FRESH_BATCHES_PER_VARIANCE * variance, CHUNK_STEP_COUNT, schedule.steps - start - CHUNK_STEP_COUNT
        )
        samples = draw_samples(q, int(max(batch_count, MIN_FRESH_BATCH_COUNT)))
        elbos.append(np.ma.masked_invalid(samples.log_weights).mean())
    return q, np.ma.filled(np.ma.stack(elbos), np.nan)
