"""The optimal bridge sampling estimator of log Z (Meng and Wong 1996)."""

import numpy as np
from jaxtyping import Float

from ddre_cli.numerics.logistic_loss import compute_loss_derivatives
from ddre_cli.sampling import defaults
from ddre_cli.sampling.importance_sampling import estimate_log_z_importance


def compute_bridge_standard_error(
    proposal_log_weights: Float[np.ndarray, " n"], target_log_weights: Float[np.ndarray, " m"], log_z: float
) -> float:
    """Return the asymptotic standard error of the estimate `log_z`, if all the samples were independent."""
    counts = np.array([len(target_log_weights), len(proposal_log_weights)])
    logits = np.concatenate([target_log_weights, proposal_log_weights]) - log_z + np.log(counts[0] / counts[1])
    logits = logits.clip(-defaults.MAX_BRIDGE_LOGIT, defaults.MAX_BRIDGE_LOGIT)
    is_target = np.arange(len(logits)) < counts[0]
    information = compute_loss_derivatives(logits, is_target, np.ones(len(logits))).information.sum()
    return float(np.sqrt(max(1 / (information + 1e-300) - np.sum(1 / counts), 0)))


def estimate_log_z_bridge(
    proposal_log_weights: Float[np.ndarray, " n"], target_log_weights: Float[np.ndarray, " m"]
) -> float:
    """Find the log Z that minimizes the logistic loss of the classifier whose logit is log p̃ - log q - log Z.

    The minimum is found by Newton's method from the importance sampling estimate, safeguarded by bisection.

    Args:
        proposal_log_weights: log p̃ - log q at samples from the proposal q.
        target_log_weights: log p̃ - log q at samples from the target.

    Returns:
        The estimate of log Z.
    """
    origin = float(np.median(target_log_weights))
    high = defaults.MAX_BRIDGE_LOGIT
    low = -high
    logits = np.clip(np.concatenate([target_log_weights, proposal_log_weights]) - origin, low, high)
    logits += np.log(len(target_log_weights) / len(proposal_log_weights))
    is_target = np.arange(len(logits)) < len(target_log_weights)
    row_weights = np.ones(len(logits))
    initial_offset = np.nan_to_num(estimate_log_z_importance(proposal_log_weights).value - origin)
    offset = float(np.clip(initial_offset, low / 10, high / 10))
    for _ in range(defaults.BRIDGE_MAX_ITERATIONS):
        derivatives = compute_loss_derivatives(logits - offset, is_target, row_weights)
        step = -derivatives.residual.sum() / (derivatives.information.sum() + 1e-300)
        if abs(step) < defaults.BRIDGE_TOLERANCE:
            break
        if step > 0:
            low = offset
        else:
            high = offset
        offset = offset + step if low < offset + step < high else (low + high) / 2
    return origin + offset
