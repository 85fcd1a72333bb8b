"""A multilayer perceptron, with a group lasso on its inputs and early stopping."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from ddre_cli.density_ratio.datasets import EncodedRows
from ddre_cli.density_ratio.discriminators.base import Discriminator, Fitter, FoldFit, NetworkSettings, TrainingTask
from ddre_cli.density_ratio.encoding import Features
from ddre_cli.numerics.logistic_loss import compute_logistic_loss
from ddre_cli.numerics.mlp import MLPParams, apply_mlp, initialize_mlp
from ddre_cli.numerics.training import AdamStep, Schedule, TrainState, iterate_training
from ddre_cli.numerics.types import Array
from ddre_cli.runtime.compilation_cache import CachedJit
from ddre_cli.storage.format_v1 import MLP_INPUT_RANGE

MAX_DEFAULT_WIDTH = 48
DEFAULT_LEARNING_RATE = 1e-2
LASSO_STRENGTH = 0.15  # times 1/√rows, which is the size of the gradient that noise alone puts on an input
WEIGHT_PRECISION = 1.0  # of a Gaussian prior on the weights
MIN_ROWS_PER_INPUT = 100  # with fewer, the penalties are increased to prevent overfitting
PENALTY_WARMUP_FRACTION = 0.4  # of the steps; earlier penalties would prune inputs that matter only in interactions
DEFAULT_BATCH_SIZE = 256
VALIDATION_FRACTION = 0.1
MAX_VALIDATION_ROWS = 4096
EARLY_STOPPING_TOLERANCE = 2  # nats in total; a later, better converged network wins a near tie
# A high learning rate lets the penalties prune every unneeded weight. It prunes weak signals too, so these two
# settings are stacked with the default network and never replace it.
PRUNED_SETTINGS = NetworkSettings(learning_rate=0.06)
DEEP_SETTINGS = NetworkSettings(steps=6_000, hidden=(48, 48, 48), learning_rate=0.05, penalty=0.6)


class _Constants(NamedTuple):
    log_prior_odds: Float[Array, ""] | np.float32
    row_count: Float[Array, ""] | np.float32


class _Batch(NamedTuple):
    inputs: Float[Array, "*steps n inputs"]
    is_q: Bool[Array, "*steps n"]
    weight: Float[Array, "*steps n"]
    penalty: Float[Array, "*steps"]


def _build_inputs(features: Features) -> Float[Array, "n inputs"]:
    """Return normal scores and their squares, standardized values with compressed tails, and indicators."""
    xp = features.linear.__array_namespace__()
    scaled = xp.abs(features.linear) / MLP_INPUT_RANGE
    compressed = xp.copysign(MLP_INPUT_RANGE * xp.log(scaled + xp.sqrt(1 + scaled * scaled)), features.linear)  # asinh
    return xp.concat([features.scores, (features.scores**2 - 1) / 2, compressed, features.indicators], axis=1)


def initialize_network(
    rng: np.random.Generator, settings: NetworkSettings, row_count: int, input_count: int, output_count: int
) -> tuple[MLPParams, Schedule]:
    """Return a new network and its schedule.

    A narrower network fits one or two columns equally well, is faster, and tolerates a higher learning rate.

    Args:
        rng: The random source.
        settings: The user's choices. The others follow from the sizes below.
        row_count: The number of training rows.
        input_count: The network's inputs.
        output_count: The network's outputs.
    """
    width = min(16 * math.ceil((input_count + output_count) / 4), MAX_DEFAULT_WIDTH)
    hidden = (width, width) if settings.hidden is None else settings.hidden
    default_rate = DEFAULT_LEARNING_RATE * (MAX_DEFAULT_WIDTH / width if settings.hidden is None else 1)
    step_count = settings.steps or int(np.clip(12 * np.sqrt(row_count), 300, 8000))
    params = initialize_mlp(rng, [input_count, *hidden, output_count])
    return params, Schedule(step_count, settings.learning_rate or default_rate)


def make_row_sampler(
    rng: np.random.Generator, rows: Int[np.ndarray, "n"], batch_size: int
) -> Callable[[int], np.ndarray]:
    """Return a function of a count that draws [count, `batch_size`] of the indices `rows` from `rng`."""
    return lambda count: rows[rng.integers(len(rows), size=(count, batch_size))]


def _compute_training_loss(params: MLPParams, constants: _Constants, batch: _Batch) -> Float[Array, ""]:
    logits = apply_mlp(params, batch.inputs)[:, 0] + constants.log_prior_odds
    data_loss = compute_logistic_loss(logits, batch.is_q, batch.weight) / len(batch.weight)
    lasso = jnp.sum(jnp.sqrt(jnp.sum(jnp.square(params.kernels[0]), axis=1) + 1e-8))
    decay = sum(jnp.sum(jnp.square(kernel)) for kernel in params.kernels)
    row_count = constants.row_count
    penalty = LASSO_STRENGTH / jnp.sqrt(row_count) * lasso + WEIGHT_PRECISION / (2 * row_count) * decay
    return data_loss + batch.penalty * penalty


@CachedJit
def _compute_validation_loss(
    params: MLPParams,
    log_prior_odds: Float[Array, ""],
    inputs: Float[Array, "n inputs"],
    is_q: Bool[Array, "n"],
    weight: Float[Array, "n"],
) -> Float[Array, ""]:
    return compute_logistic_loss(apply_mlp(params, inputs)[:, 0] + log_prior_odds, is_q, weight) / jnp.sum(weight)


def _oversample_smaller_side(
    rows: EncodedRows, training: Int[np.ndarray, "m"]
) -> tuple[Int[np.ndarray, "pool"], Float[np.ndarray, "n"]]:
    """Return row indices that repeat the smaller side, and weights that compensate. This reduces gradient noise."""
    sizes = np.bincount(rows.is_q[training], minlength=2).clip(1)
    repeats = np.round(np.sqrt(sizes.max() / sizes)).astype(int)[rows.is_q.astype(int)]
    pool = np.repeat(training, repeats[training])
    return pool, (rows.weight / repeats / np.mean((rows.weight / repeats)[pool])).astype(np.float32)


def _fit_fold(settings: NetworkSettings, rng: np.random.Generator, rows: EncodedRows) -> FoldFit[MLPParams]:
    inputs = _build_inputs(rows.features)
    row_count, input_count = inputs.shape
    validation_count = min(int(VALIDATION_FRACTION * row_count), MAX_VALIDATION_ROWS)
    validation, training = np.split(rng.permutation(row_count), [validation_count])
    training = training[rows.weight[training] != 0]
    validation_arrays = jax.device_put(
        (rows.log_prior_odds, inputs[validation], rows.is_q[validation], rows.weight[validation])
    )
    pool, weight = _oversample_smaller_side(rows, training)
    sample_rows = make_row_sampler(rng, pool, settings.batch_size or DEFAULT_BATCH_SIZE)
    initial, schedule = initialize_network(rng, settings, row_count, input_count, 1)
    small_sample_penalty = float(np.clip(np.sqrt(MIN_ROWS_PER_INPUT * input_count / len(training)) - 1, 0, 3))
    step_counter = itertools.count()

    def sample_batches(count: int) -> _Batch:
        indices = sample_rows(count)
        progress = np.fromiter(step_counter, np.float32, count) / schedule.steps
        penalty = settings.penalty * (small_sample_penalty + np.clip(progress / PENALTY_WARMUP_FRACTION, 0, 1) ** 2)
        return _Batch(inputs.take(indices, axis=0), rows.is_q[indices], weight[indices], penalty)

    constants = _Constants(rows.log_prior_odds, np.float32(max(rows.weight.sum(), 1)))
    tolerance = EARLY_STOPPING_TOLERANCE / max(rows.weight[validation].sum(), 1)
    best_params = initial
    best_loss = np.inf
    curve = []
    step = AdamStep(_compute_training_loss)
    for state, training_loss in iterate_training(step, TrainState.start(initial), constants, sample_batches, schedule):
        validation_loss = float(_compute_validation_loss(state.params, *validation_arrays))
        curve.append((training_loss, validation_loss))
        if validation_loss <= best_loss + tolerance:
            best_params = state.params
            best_loss = min(best_loss, validation_loss)
    return FoldFit(jax.device_get(best_params), np.array(curve))


@CachedJit
def _predict_log_ratios(params: MLPParams, features: Features) -> Float[Array, "n 1"]:
    return apply_mlp(params, _build_inputs(features))


def _define_discriminator(preset: NetworkSettings | None) -> Discriminator[MLPParams]:
    def prepare_fitter(rng: np.random.Generator, task: TrainingTask) -> Fitter[MLPParams]:
        return partial(_fit_fold, preset or task.network)

    return Discriminator(MLPParams, prepare_fitter, _predict_log_ratios, stacking_penalty=3.0)


MLP = _define_discriminator(None)
PRUNED_MLP = _define_discriminator(PRUNED_SETTINGS)
DEEP_MLP = _define_discriminator(DEEP_SETTINGS)
