"""Networks that estimate the ratio of distant samples through intermediate distributions, or waymarks.

Waymark j is √(1 - a²) x_q + a x_p for an `a` between 0 and 1. One network has a head for each waymark, and the log
ratio is the first head less the last. `telescoping` (Rhodes et al. 2020) classifies each pair of adjacent waymarks, and
`multiclass` (Srivastava et al. 2023) classifies each against all the others.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ddre_cli.density_ratio.datasets import EncodedRows
from ddre_cli.density_ratio.discriminators.base import Discriminator, FoldFit, NetworkSettings
from ddre_cli.density_ratio.discriminators.mlp import DEFAULT_BATCH_SIZE, initialize_network, make_row_sampler
from ddre_cli.density_ratio.encoding import Features
from ddre_cli.numerics.logistic_loss import compute_logistic_loss
from ddre_cli.numerics.mlp import MLPParams, apply_mlp
from ddre_cli.numerics.training import LossFunction, minimize_loss
from ddre_cli.numerics.types import Array
from ddre_cli.runtime.compilation_cache import CachedJit
from ddre_cli.storage.format_v1 import WAYMARK_INPUT_RANGE

WAYMARK_COUNT = 8
MIXING_COEFFICIENTS = np.sin(np.linspace(0, np.pi / 2, WAYMARK_COUNT), dtype=np.float32)[:, None, None]


class _Batch(NamedTuple):
    q_inputs: Float[Array, "*steps n inputs"]
    p_inputs: Float[Array, "*steps n inputs"]
    q_weight: Float[Array, "*steps n"]
    p_weight: Float[Array, "*steps n"]


def _build_inputs(features: Features) -> Float[Array, "n inputs"]:
    """Use standardized values, since normal scores would remove the gap that the waymarks span."""
    xp = features.linear.__array_namespace__()
    compressed = WAYMARK_INPUT_RANGE * xp.asinh(features.linear / WAYMARK_INPUT_RANGE)
    return xp.concat([compressed, features.indicators], axis=1)


def _compute_heads(params: MLPParams, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch heads"]:
    return apply_mlp(params, jnp.concat([x, jnp.square(x)], axis=-1))


def _evaluate_waymarks(
    params: MLPParams, batch: _Batch
) -> tuple[Float[Array, "waymarks n waymarks"], Float[Array, "waymarks n"]]:
    """Return the heads at each waymark's rows, and those rows' weights."""
    a = MIXING_COEFFICIENTS
    weight = jnp.where(a[:, 0] < 1, batch.q_weight, 1) * jnp.where(a[:, 0] > 0, batch.p_weight, 1)
    return _compute_heads(params, np.sqrt(1 - a**2) * batch.q_inputs + a * batch.p_inputs), weight


def _compute_telescoping_loss(params: MLPParams, constants: tuple, batch: _Batch) -> Float[Array, ""]:
    heads, weight = _evaluate_waymarks(params, batch)
    logits = heads[..., :-1] - heads[..., 1:]
    pair = np.arange(WAYMARK_COUNT - 1)
    first_loss = compute_logistic_loss(logits[pair, :, pair], np.array(True), weight[:-1])
    second_loss = compute_logistic_loss(logits[pair + 1, :, pair], np.array(False), weight[1:])
    return (first_loss + second_loss) / (2 * weight[1:].size)


def _compute_multiclass_loss(params: MLPParams, constants: tuple, batch: _Batch) -> Float[Array, ""]:
    """Return the softmax loss, which is the logistic loss of a waymark's own head against the others together."""
    heads, weight = _evaluate_waymarks(params, batch)
    is_own = np.eye(WAYMARK_COUNT, dtype=bool)[:, None]
    logits = jnp.sum(heads * is_own, axis=-1) - jax.nn.logsumexp(jnp.where(is_own, -jnp.inf, heads), axis=-1)
    return compute_logistic_loss(logits, np.array(True), weight) / weight.size


def _fit_fold(
    loss: LossFunction, settings: NetworkSettings, rng: np.random.Generator, rows: EncodedRows
) -> FoldFit[MLPParams]:
    inputs = _build_inputs(rows.features)
    sides = [np.flatnonzero(side & (rows.weight != 0)) for side in (rows.is_q, ~rows.is_q)]
    samplers = [make_row_sampler(rng, side, max((settings.batch_size or DEFAULT_BATCH_SIZE) // 4, 1)) for side in sides]
    q_weight, p_weight = (rows.weight / rows.weight[side].mean() for side in sides)

    def sample_batches(count: int) -> _Batch:
        q_rows, p_rows = (sample_rows(count) for sample_rows in samplers)
        return _Batch(inputs[q_rows], inputs[p_rows], q_weight[q_rows], p_weight[p_rows])

    initial, schedule = initialize_network(rng, settings, len(inputs), 2 * inputs.shape[1], WAYMARK_COUNT)
    return FoldFit(minimize_loss(loss, initial, (), sample_batches, schedule)[0])


@CachedJit
def _predict_log_ratios(params: MLPParams, features: Features) -> Float[Array, "n 1"]:
    heads = _compute_heads(params, _build_inputs(features))
    return heads[:, :1] - heads[:, -1:]


def _define_discriminator(loss: LossFunction) -> Discriminator[MLPParams]:
    return Discriminator(MLPParams, lambda rng, task: partial(_fit_fold, loss, task.network), _predict_log_ratios)


TELESCOPING = _define_discriminator(_compute_telescoping_loss)
MULTICLASS = _define_discriminator(_compute_multiclass_loss)
