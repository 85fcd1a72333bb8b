"""Divergences and classification metrics from out-of-fold log ratios f ≈ log q/p."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.density_ratio import thresholds
from ddre_cli.density_ratio.clustered_means import ClusteredWeights
from ddre_cli.numerics.logistic_loss import compute_logistic_loss, sigmoid
from ddre_cli.numerics.statistics import Estimate

BOUND_CLIP_FRACTIONS = np.array([0.125, 0.25, 0.5, 0.75])  # of log(n_p), at which the bound's critic is clipped


class FitDiagnostics(NamedTuple):
    """What is known of the log ratio's error, from a subsample of q."""

    weight: Float[np.ndarray, "m"]  # sums to 1
    fold_log_ratios: Float[np.ndarray, "folds m"]
    variance: Float[np.ndarray, "m"]  # the expected squared error of a fold's log ratio
    misfit_kl: float  # nats that every member may have missed, by their disagreement or by `residual_diagnostics`


def clip_log_ratios(log_ratios: Float[np.ndarray, "*shape"], weights: ClusteredWeights) -> Float[np.ndarray, "*shape"]:
    """Clip `log_ratios` to [-log(n_q) - 2, log(n_p) + 4], for the sizes in `weights`, to bound outliers' influence."""
    n_q, n_p = weights.compute_effective_sizes()
    return np.clip(log_ratios, -np.log(n_q) - 2, np.log(n_p) + thresholds.MAX_LOG_RATIO_EXCESS)


def estimate_kl(
    log_ratios: Float[np.ndarray, "n"],
    weights: ClusteredWeights,
    diagnostics: FitDiagnostics,
    outside_fraction: float,
) -> Estimate:
    """Estimate KL(q‖p) = E_q[f] + E_q[h] - E_p[h eᶠ] + E_q[h v]/2, with h = 1 / (1 + eᶠ/√n_p).

    The middle terms cancel at the true f. They remove the first-order error of E_q[f] wherever p has enough rows,
    and h tapers them where it has not. What remains is -E_q[h δ²]/2 for an error δ in f, which the last term offsets
    with v, the expected δ².

    Args:
        log_ratios: f, out of fold.
        weights: The rows' weights and dependence.
        diagnostics: The variance v, and the misfit that it omits.
        outside_fraction: The fraction of q that lies where p has no rows.
    """
    n_q, n_p = weights.compute_effective_sizes()
    f = clip_log_ratios(log_ratios, weights)
    fold_log_ratios = clip_log_ratios(diagnostics.fold_log_ratios, weights)
    taper_midpoint = np.log(n_p) / 2
    taper = sigmoid(taper_midpoint - f)
    value, sampling_error = weights.estimate_difference(f + taper, taper * np.exp(f))

    deviations = fold_log_ratios - fold_log_ratios.mean(axis=0)
    subsample_taper = sigmoid(taper_midpoint - fold_log_ratios.mean(axis=0))
    correction = (
        abs(diagnostics.weight @ (subsample_taper * np.minimum(diagnostics.variance, thresholds.MAX_ROW_VARIANCE))) / 2
    )
    errors = (
        sampling_error,
        thresholds.CORRECTION_RELATIVE_ERROR * correction,
        diagnostics.misfit_kl,
        np.linalg.norm(deviations @ (diagnostics.weight * (1 - subsample_taper))),  # the first order, where h < 1
        thresholds.EXTRAPOLATION_RELATIVE_ERROR * weights.q @ np.maximum(f - taper_midpoint, 0)
        + thresholds.OUTSIDE_SUPPORT_ERROR * outside_fraction,
        thresholds.UNDETECTED_KL_FACTOR * (1 / n_q + 1 / n_p),
    )
    return Estimate(max(value + correction, 0.0), float(np.linalg.norm(errors)))


def compute_kl_lower_bound(log_ratios: Float[np.ndarray, "n"], weights: ClusteredWeights) -> float:
    """Return a 95% Donsker–Varadhan bound: KL ≥ E_q[g] - log E_p[eᵍ] for any g, here the clipped log ratio.

    It holds however wrong the log ratio is. The terms in 1/n allow for regions that a sample has missed. The bounds
    for several clipping levels are highly correlated, so a margin of 2 standard errors covers their maximum.

    Args:
        log_ratios: Out of fold.
        weights: The rows' weights and dependence.
    """
    n_q, n_p = weights.compute_effective_sizes()
    bounds = [0.0]
    for limit in np.log(n_p + 1) * BOUND_CLIP_FRACTIONS:
        g = np.clip(log_ratios, -2 * limit, limit)
        normalizer = max(weights.p @ np.exp(g), 0) + (np.exp(g.max()) - np.exp(g.min())) / n_p * 3
        if normalizer > 0:
            unsampled_q = (g.max() - g.min()) / n_q
            standard_error = weights.estimate_difference(g, np.exp(g) / normalizer).se
            bounds.append(weights.q @ g - unsampled_q - np.log(normalizer) - 2 * standard_error)
    return float(max(bounds))


def compute_balanced_loss(log_ratios: Float[np.ndarray, "n"], weights: ClusteredWeights) -> float:
    """Return the logistic loss of `log_ratios`, with q and p of `weights` counting equally."""
    is_q = np.ones(len(log_ratios), bool)
    q_loss = compute_logistic_loss(log_ratios, is_q, weights.q)
    return float(q_loss + compute_logistic_loss(log_ratios, ~is_q, weights.p)) / 2


def estimate_js_divergence(log_ratios: Float[np.ndarray, "n"], weights: ClusteredWeights) -> float:
    """Return the Jensen–Shannon divergence: log 2 less the balanced loss of `log_ratios` under `weights`."""
    return float(np.clip(np.log(2) - compute_balanced_loss(log_ratios, weights), 0, np.log(2)))


def compute_auc(log_ratios: Float[np.ndarray, "n"], weights: ClusteredWeights) -> float:
    """Return the probability, under `weights`, that a row of q has the higher of two `log_ratios`. Ties count half."""
    rank = np.unique(log_ratios, return_inverse=True)[1]
    q, p = (np.bincount(rank, side) for side in (weights.q, weights.p))
    return float(np.clip(q @ (np.cumsum(p) - p / 2), 0, 1))
