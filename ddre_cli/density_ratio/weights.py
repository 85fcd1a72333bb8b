"""Importance weights for the rows of p."""

import numpy as np
from jaxtyping import Float

from ddre_cli.density_ratio.clustered_means import ClusteredWeights
from ddre_cli.density_ratio.thresholds import SUPPORT_MARGIN


def cap_unsupported_ratios(log_ratios: Float[np.ndarray, "n"], weights: ClusteredWeights) -> Float[np.ndarray, "n"]:
    """Limit each row of p to the mass that q has at similar or higher scores.

    A model extrapolates at an outlier, and no row of q supports the result.

    Args:
        log_ratios: Of the rows of q and p.
        weights: Their weights in q and in p.
    """
    q = np.abs(weights.q)
    order = np.flatnonzero(q)[np.argsort(-log_ratios[q > 0])]
    supporting_count = np.searchsorted(-log_ratios[order], SUPPORT_MARGIN - log_ratios, "right")
    support = np.append(0, np.cumsum(q[order]))[supporting_count]
    cap = np.log(support + q @ q) - np.log(np.maximum(np.abs(weights.p), 1e-300))
    return np.minimum(log_ratios, np.maximum(cap, 0))


def compute_importance_weights(
    log_ratios: Float[np.ndarray, "n"], weight: Float[np.ndarray, "n"]
) -> Float[np.ndarray, "n"]:
    """Return `weight` × exp(`log_ratios`), scaled to keep the total of `weight`."""
    product = weight * np.exp(np.minimum(log_ratios - log_ratios[weight != 0].max(), 0))
    return product * weight.sum() / product.sum()
