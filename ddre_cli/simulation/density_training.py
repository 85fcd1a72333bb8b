"""Training of a `LearnedDensity` by penalized maximum likelihood, for as long as held-out rows improve."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from ddre_cli.numerics.batching import pad_rows, round_up_length
from ddre_cli.numerics.training import Schedule, minimize_loss
from ddre_cli.numerics.types import Array
from ddre_cli.runtime.threads import map_in_threads
from ddre_cli.simulation import thresholds
from ddre_cli.simulation.autoregressive import NetworkParams, Regression, compute_log_probs, initialize_network
from ddre_cli.simulation.learned_density import LearnedDensity, evaluate_network, stack_members
from ddre_cli.simulation.scaling import ScaledRows, fit_scaling

logger = logging.getLogger(__name__)


class _TrainingData(NamedTuple):
    rows: ScaledRows
    context: Float[Array, "n c"]
    regression: Regression
    penalty: Float[Array, ""]


def compute_sparsity_penalty(kernels: Sequence[Array]) -> Float[Array, ""]:
    """Return a concave penalty on `kernels`, which zeroes weak weights and spares strong ones."""
    scale = thresholds.PENALTY_SCALE
    return scale * jnp.sum(jnp.array([jnp.sum(jnp.abs(each) / (scale + jnp.abs(each))) for each in kernels]))


def _compute_loss(params: NetworkParams, data: _TrainingData, indices: Int[Array, " batch"]) -> Float[Array, ""]:
    rows, context = jax.tree.map(lambda array: array[indices], (data.rows, data.context))
    kernels = (*params.trunk.kernels, params.skip_kernel, params.heads.hidden_kernel, params.heads.output_kernel)
    return data.penalty * compute_sparsity_penalty(kernels) - jnp.mean(
        compute_log_probs(params, data.regression, rows, context)
    )


def _fit_regression(values: Float[np.ndarray, "n d"], context: Float[np.ndarray, "n c"]) -> Regression:
    """Regress the centered `values` on the centered `context`."""
    context = context.astype(float)
    coefficients = np.linalg.solve(context.T @ context + np.eye(context.shape[1]), context.T @ values)
    scales = np.maximum((values - context @ coefficients).std(axis=0), thresholds.MIN_RESIDUAL_SCALE)
    return Regression(coefficients.astype(np.float32), scales.astype(np.float32))


def _train_member(
    rng: np.random.Generator,
    data: _TrainingData,
    training: Int[np.ndarray, " n"],
    validation: Int[np.ndarray, " m"],
    max_step_count: int,
) -> NetworkParams:
    """Train in cycles of doubling length, until one gains too little. Return the best of their results."""
    validation_inputs = jax.tree.map(lambda array: array[validation], (data.rows, data.context))

    def sample_batches(count: int) -> np.ndarray:
        return rng.choice(training, (count, thresholds.BATCH_SIZE)).astype(np.int32)

    best = initialize_network(rng, data.rows.values.shape[1], data.context.shape[1])
    best_scores = np.full(len(validation), -np.inf)
    step_count = thresholds.FIRST_CYCLE_STEPS
    while True:
        factor = thresholds.FIRST_PENALTY_FACTOR if step_count == thresholds.FIRST_CYCLE_STEPS else 1
        params, _ = minimize_loss(
            _compute_loss,
            best,
            data._replace(penalty=np.asarray(factor * data.penalty, np.float32)),
            sample_batches,
            Schedule(step_count, thresholds.LEARNING_RATE),
        )
        scores = evaluate_network(params, data.regression, *validation_inputs)
        gain = np.nan_to_num(scores - best_scores).clip(-thresholds.MAX_ROW_GAIN, thresholds.MAX_ROW_GAIN).mean()
        logger.info("%d steps: held-out log density %.3f, gain %.3f", step_count, scores.mean(), gain)
        if gain > 0:
            best = params
            best_scores = scores
        step_count *= 2
        if gain < thresholds.MIN_CYCLE_GAIN or step_count > max_step_count:
            return best


def assign_validation_folds(row_count: int) -> Int[np.ndarray, " n"]:
    """Deal contiguous blocks of `row_count` rows to the folds, so that a chain's neighbouring rows share a fold."""
    return np.arange(row_count) * thresholds.BLOCK_COUNT // row_count % thresholds.FOLD_COUNT


def fit_density(
    rng: np.random.Generator,
    x: Float[np.ndarray, "n d"],
    context: Float[np.ndarray, "n c"],
    member_count: int,
    *,
    is_continuous: bool = False,
    max_step_count: int | None = None,
) -> LearnedDensity:
    """Estimate the density of rows given their context.

    Args:
        rng: The random source.
        x: The finite rows.
        context: The finite values that each row is conditioned on. It may have no columns.
        member_count: The number of networks. Member k is not trained on fold k of `assign_validation_folds`.
        is_continuous: Whether to give tied values a density, and not a probability.
        max_step_count: The length of the longest cycle of training.

    Returns:
        The ensemble.
    """
    scaling = fit_scaling(x, is_continuous=is_continuous)
    context_scaling = fit_scaling(context, is_continuous=True)
    rows = scaling.scale_rows(x)
    scaled_context = context_scaling.standardize(context).astype(np.float32)
    regression = _fit_regression(rows.values, scaled_context)
    padded_rows, padded_context = jax.tree.map(
        lambda array: pad_rows(array, round_up_length(len(x))), (rows, scaled_context)
    )
    data = _TrainingData(
        padded_rows, padded_context, regression, np.asarray(thresholds.PENALTY / np.sqrt(len(x)), np.float32)
    )
    folds = assign_validation_folds(len(x))
    min_steps, max_steps = np.multiply(thresholds.LONGEST_CYCLE_EPOCH_RANGE, len(x) / thresholds.BATCH_SIZE)
    step_limit = max_step_count or int(
        min(np.clip(thresholds.MAX_CYCLE_STEPS, min_steps, max_steps), thresholds.MAX_LARGE_TABLE_STEPS)
    )

    def train_member(job: tuple[int, np.random.Generator]) -> NetworkParams:
        fold, generator = job
        return _train_member(
            generator,
            data,
            np.flatnonzero(folds != fold),
            np.flatnonzero(folds == fold),
            step_limit,
        )

    members = list(map_in_threads(train_member, enumerate(rng.spawn(member_count))))
    density = LearnedDensity(scaling, context_scaling, regression, stack_members(members), np.zeros(()))
    if member_count == 1:
        return density
    held_out = np.flatnonzero(folds < member_count)
    log_probs = density.compute_member_log_probs(x[held_out], context[held_out])
    unseen = np.choose(folds[held_out], log_probs)
    excess = np.nan_to_num((log_probs.sum(axis=0) - unseen) / (member_count - 1) - unseen)
    return density._replace(
        optimism=np.asarray(max(excess.clip(-thresholds.MAX_ROW_GAIN, thresholds.MAX_ROW_GAIN).mean(), 0.0))
    )
