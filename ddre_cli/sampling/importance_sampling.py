"""Estimates, diagnostics and resampling from importance log weights, log p̃(x) - log q(x) at samples x from q."""

import numpy as np
from jaxtyping import Float, Int

from ddre_cli.numerics.statistics import Estimate, compute_effective_size
from ddre_cli.sampling import defaults


def compute_relative_weights(log_weights: Float[np.ndarray, "*shape"]) -> Float[np.ndarray, "*shape"]:
    """Return exp(`log_weights`), scaled so that the maximum is 1."""
    return np.exp(log_weights - np.nan_to_num(log_weights.max(), neginf=0))


def compute_ess_fraction(log_weights: Float[np.ndarray, " n"]) -> float:
    """Return the effective sample size of `log_weights` as a fraction of their number."""
    return compute_effective_size(compute_relative_weights(log_weights)) / log_weights.size


def estimate_log_z_importance(log_weights: Float[np.ndarray, "*shape"]) -> Estimate:
    """Estimate log Z = log E_q[p̃/q] from `log_weights`, with its delta-method standard error."""
    weights = compute_relative_weights(log_weights)
    log_z = log_weights.max() + np.log(weights.mean())
    return Estimate(float(log_z), float(weights.std() / weights.mean() / np.sqrt(weights.size)))


def estimate_elbo(log_weights: Float[np.ndarray, " n"]) -> Estimate | None:
    """Estimate the ELBO, E_q[log p̃ - log q], of q restricted to the target's support.

    Args:
        log_weights: The log weights, which are -inf outside the support.

    Returns:
        The estimate, or None if fewer than two samples are in the support.
    """
    finite = log_weights[np.isfinite(log_weights)]
    if len(finite) < 2:
        return None
    fraction = len(finite) / log_weights.size
    standard_error = np.sqrt((finite.var() + 1 - fraction) / len(finite))
    return Estimate(float(finite.mean() + np.log(fraction)), float(standard_error))


def estimate_pareto_k(log_weights: Float[np.ndarray, " n"]) -> float:
    """Fit a generalized Pareto distribution to the largest weights (Zhang and Stephens 2009).

    Args:
        log_weights: The log weights.

    Returns:
        The shape k, or 0 if the largest weights are equal. Above 0.5 the weights' variance is infinite, and above 0.7
        their mean converges too slowly to use.
    """
    tail_size = int(min(log_weights.size / 5, 3 * np.sqrt(log_weights.size)))
    largest = np.sort(np.partition(compute_relative_weights(log_weights), -tail_size - 1)[-tail_size - 1 :])
    exceedances = largest[1:] - largest[0]
    first_quartile = exceedances[tail_size // 4]
    if first_quartile < 1e-9:
        return 0.0 if largest[0] > 0.5 else defaults.DEGENERATE_PARETO_K
    grid_size = defaults.PARETO_GRID_SIZE
    thetas = 1 / exceedances[-1] + (1 - np.sqrt(grid_size / (np.arange(grid_size) + 0.5))) / (3 * first_quartile)
    shapes = np.log1p(-thetas[:, None] * exceedances).mean(axis=1)
    posterior = compute_relative_weights(tail_size * (np.log(-thetas / shapes) - shapes - 1))
    return float(np.log1p(-(thetas @ posterior / posterior.sum()) * exceedances).mean())


def resample_systematic(
    rng: np.random.Generator, log_weights: Float[np.ndarray, " n"], count: int
) -> Int[np.ndarray, " count"]:
    """Sample indices in proportion to their weights, by systematic resampling.

    Args:
        rng: The source of randomness.
        log_weights: The unnormalized log weights.
        count: The number of indices.

    Returns:
        The indices, in ascending order.
    """
    cumulative = np.cumsum(compute_relative_weights(log_weights))
    levels = (np.arange(count) + rng.random()) / count * cumulative[-1]
    return np.searchsorted(cumulative, levels).clip(max=len(cumulative) - 1)
