"""The logistic loss, which trains every discriminator, the stack and the critic, and solves bridge sampling.

The functions take NumPy or JAX arrays, and broadcast `is_q` and `weight` against `logit`.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Real

from ddre_cli.numerics.types import Array

# Nats. A row of negative weight lowers the total by being misclassified, so without a cap there is no minimum.
MAX_NEGATIVE_WEIGHT_LOSS = 6.0


class LossDerivatives(NamedTuple):
    """The weighted loss, and what a Newton step on it needs."""

    loss: Float[Array, ""] | np.floating
    residual: Float[Array, "n"]  # the negative derivative with respect to each logit
    information: Float[Array, "n"]  # the absolute value of the second derivative


def compute_row_losses(logit: Float[Array, "*n"], is_q: Bool[Array, "*#n"]) -> Float[Array, "*n"]:
    """Return -log σ(`logit`) where `is_q`, and -log σ(-`logit`) elsewhere.

    The expected sum is minimized at logit = log q(x)/p(x) + log(n_q/n_p).
    """
    xp = logit.__array_namespace__()
    margin = xp.where(is_q, logit, -logit)
    return (xp.abs(margin) - margin) / 2 + xp.log1p(xp.exp(-xp.abs(margin)))


def compute_logistic_loss(
    logit: Float[Array, "*n"], is_q: Bool[Array, "*#n"] | bool, weight: Real[Array, "*#n"]
) -> Float[Array, ""] | np.floating:
    """Return the weighted sum of the row losses.

    Args:
        logit: The predicted log odds that each row is from q.
        is_q: The labels.
        weight: The row weights. Where one is negative, the row's loss is capped at `MAX_NEGATIVE_WEIGHT_LOSS`.
    """
    xp = logit.__array_namespace__()
    losses = compute_row_losses(logit, xp.asarray(is_q))
    return xp.sum(weight * xp.where(weight < 0, xp.minimum(losses, MAX_NEGATIVE_WEIGHT_LOSS), losses))


def compute_log_prior_odds(is_q: Bool[np.ndarray, "n"], weight: Real[np.ndarray, "n"]) -> float:
    """Return log(n_q/n_p), from the `weight` of the rows on each side of `is_q`."""
    return float(np.log(max(weight[is_q].sum(), 1e-3) / max(weight[~is_q].sum(), 1e-3)))


def sigmoid(logit: Float[Array, "*n"]) -> Float[Array, "*n"]:
    """Return σ(`logit`), without overflow."""
    return 0.5 + 0.5 * logit.__array_namespace__().tanh(logit / 2)


def compute_loss_derivatives(
    logit: Float[Array, "*n"], is_q: Bool[Array, "*#n"], weight: Real[Array, "*#n"]
) -> LossDerivatives:
    """Return `compute_logistic_loss(logit, is_q, weight)` with its derivatives with respect to `logit`."""
    xp = logit.__array_namespace__()
    probability = sigmoid(logit)
    error = xp.where(is_q, 1 - probability, -probability)
    is_capped = (weight < 0) & (xp.abs(error) > float(-np.expm1(-MAX_NEGATIVE_WEIGHT_LOSS)))
    information = xp.abs(weight) * probability * (1 - probability)
    loss = compute_logistic_loss(logit, is_q, weight)
    return LossDerivatives(loss, xp.where(is_capped, 0, weight * error), information)
