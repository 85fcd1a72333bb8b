"""A discriminator of real rows against a learned density's samples. Its logit is what that density misses."""

import logging
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ddre_cli.numerics.batching import EVALUATION_BATCH_SIZE, map_in_batches
from ddre_cli.numerics.logistic_loss import compute_logistic_loss
from ddre_cli.numerics.mlp import MLPParams, initialize_mlp
from ddre_cli.numerics.training import minimize_loss
from ddre_cli.numerics.types import Array
from ddre_cli.runtime.compilation_cache import CachedJit
from ddre_cli.simulation import thresholds
from ddre_cli.simulation.density_training import assign_validation_folds, compute_sparsity_penalty
from ddre_cli.storage import format_v1
from ddre_cli.storage.records import stored_as
lazy from ddre_cli.numerics.networks import MLP

logger = logging.getLogger(__name__)


@stored_as(format_v1.CRITIC_KEYS)
class Critic(NamedTuple):
    """An estimate of log(real density / learned density), up to a constant."""

    network: MLPParams
    gain: Float[Array, ""]  # multiplies the network's output; 0 if held-out rows don't support it
    kl: Float[Array, ""]  # the divergence that it shows on held-out rows


def _apply_network(network: MLPParams, inputs: Float[Array, "*n k"]) -> Float[Array, "*n"]:
    """The output is bounded, so that a corrected density stays proper."""
    bound = format_v1.CRITIC_MAX_LOGIT
    return bound * jnp.tanh(MLP(network.widths).apply({"params": network.to_flax()}, inputs)[..., 0] / bound)


@CachedJit
def predict_log_ratios(critic: Critic, inputs: Float[Array, "n k"]) -> Float[Array, " n"]:
    """Return the logit of `critic` at each row of `inputs`."""
    return critic.gain * _apply_network(critic.network, inputs)


def _compute_loss(network: MLPParams, penalty: Float[Array, ""], pairs: Float[Array, "n 2 k"]) -> Float[Array, ""]:
    weight = np.asarray(1 / (2 * len(pairs)), np.float32)
    loss = compute_logistic_loss(_apply_network(network, pairs), np.array([True, False]), weight)
    return loss + penalty * compute_sparsity_penalty(network.kernels)


def fit_critic(rng: np.random.Generator, real: Float[np.ndarray, "n k"], generated: Float[np.ndarray, "n k"]) -> Critic:
    """Train a critic, and shrink it by the factor that is best on held-out rows.

    Args:
        rng: The random source.
        real: Standardized real rows.
        generated: The learned density's samples, in the same space.

    Returns:
        The critic.
    """
    pairs = np.stack([real, generated], axis=1).astype(np.float32)
    is_held_out = assign_validation_folds(len(pairs)) % thresholds.CRITIC_HOLDOUT_PERIOD == 0
    training = pairs[~is_held_out]
    network, _ = minimize_loss(
        _compute_loss,
        initialize_mlp(rng, [real.shape[1], *thresholds.CRITIC_WIDTHS, 1]),
        np.asarray(thresholds.CRITIC_PENALTY / np.sqrt(len(training)), np.float32),
        lambda count: training[rng.integers(len(training), size=(count, thresholds.BATCH_SIZE))],
        thresholds.CRITIC_SCHEDULE,
    )
    critic = Critic(network, np.ones((), np.float32), np.zeros(()))
    predict = partial(predict_log_ratios, jax.device_put(critic))
    logits = map_in_batches(predict, EVALUATION_BATCH_SIZE, pairs[is_held_out].reshape(-1, real.shape[1]))
    is_real = np.arange(len(logits)) % 2 == 0
    gains = np.linspace(0, 1, thresholds.CRITIC_GAIN_COUNT)
    losses = np.array([compute_logistic_loss(gain * logits, is_real, np.ones(len(logits))) for gain in gains])
    losses += thresholds.CRITIC_MARGIN * (gains > 0)
    # A small KL is four times the Jensen-Shannon divergence, which is the decrease in the mean loss.
    kl = 4 * (losses[0] - losses.min()) / len(logits)
    logger.info("Critic: gain %.2f, KL %.4f", gains[losses.argmin()], kl)
    return Critic(network, np.asarray(gains[losses.argmin()], np.float32), np.asarray(kl))
