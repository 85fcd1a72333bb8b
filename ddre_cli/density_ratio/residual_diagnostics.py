"""Estimates of the KL that a fitted log ratio has missed, from patterns in its out-of-fold residuals."""

import numpy as np
from jaxtyping import Bool, Float, Int
lazy from scipy import spatial

from ddre_cli.density_ratio.datasets import EncodedRows
from ddre_cli.density_ratio.encoding import Features
from ddre_cli.density_ratio.thresholds import MAX_RESIDUAL_ROWS, NEIGHBOR_ERROR_CORRELATION, RESIDUAL_Z_THRESHOLD
from ddre_cli.numerics.logistic_loss import LossDerivatives, compute_loss_derivatives
from ddre_cli.runtime.threads import map_in_threads

COLUMNS_PER_TEST = 64
PRODUCT_COLUMNS_PER_TEST = 12
NEIGHBOR_COUNT = 10
NEIGHBOR_DIMENSIONS = 6


def _build_test_terms(features: Features, columns: slice) -> Float[np.ndarray, "n terms"]:
    """Return a constant, normal scores, their squares and products, and indicators."""
    scores = features.scores[:, columns].clip(-3, 3)
    left, right = np.triu_indices(min(scores.shape[1], PRODUCT_COLUMNS_PER_TEST), 1)
    products = scores[:, left] * scores[:, right]
    return np.hstack([np.ones((len(scores), 1)), scores, scores**2, products, features.indicators[:, columns]])


def _run_score_test(terms: Float[np.ndarray, "n terms"], derivatives: LossDerivatives, rows: EncodedRows) -> float:
    term_count = terms.shape[1]
    score = derivatives.residual @ terms
    step = np.linalg.solve((terms.T * derivatives.information) @ terms + np.eye(term_count), score)
    # The empirical variance of the score, since badly misclassified rows vary more than the information implies.
    chi_squared = score @ np.linalg.solve((terms.T * derivatives.residual**2) @ terms + np.eye(term_count), score)
    critical_value = term_count + RESIDUAL_Z_THRESHOLD * np.sqrt(2 * term_count)
    shrinkage = max(0.0, 1 - critical_value / max(chi_squared, 1e-9))
    return float(shrinkage * np.average(np.square(terms @ step), weights=np.abs(rows.weight) * rows.is_q + 1e-12) / 2)


def estimate_residual_kl(log_ratios: Float[np.ndarray, "n"], rows: EncodedRows) -> float:
    """Return E_q[δ²]/2, where δ is one Newton step of a logistic regression on simple terms.

    The result is zero unless a score test rejects clearly. Columns are tested in chunks, so the cost is linear in
    their number.

    Args:
        log_ratios: Out of fold.
        rows: The same rows, encoded.
    """
    rows = rows.take(slice(MAX_RESIDUAL_ROWS))
    derivatives = compute_loss_derivatives(log_ratios[:MAX_RESIDUAL_ROWS] + rows.log_prior_odds, rows.is_q, rows.weight)
    starts = range(0, max(rows.features.scores.shape[1], rows.features.indicators.shape[1]), COLUMNS_PER_TEST)
    chunks = (_build_test_terms(rows.features, slice(start, start + COLUMNS_PER_TEST)) for start in starts)
    return sum(_run_score_test(terms, derivatives, rows) for terms in chunks)


def estimate_neighbor_residual_kl(
    log_ratios: Float[np.ndarray, "n"],
    rows: EncodedRows,
    fold: Int[np.ndarray, "n"],
    relevance: Float[np.ndarray, "numbers"],
) -> float:
    """Return E_q[δ²]/2 for an error δ of any shape, from the covariance of nearest neighbours' residuals.

    Args:
        log_ratios: Out of fold.
        rows: The same rows, encoded.
        fold: Each row's fold. Neighbours come from other folds, and therefore from other groups.
        relevance: Each numeric column's weight in the distance.
    """
    if not relevance.any():
        return 0.0
    rows = rows.take(slice(MAX_RESIDUAL_ROWS))
    fold = fold[:MAX_RESIDUAL_ROWS]
    columns = np.argsort(-relevance)[:NEIGHBOR_DIMENSIONS]
    x = rows.features.scores[:, columns] * np.sqrt(relevance[columns])

    def find_neighbors(in_fold: Bool[np.ndarray, "n"]) -> Int[np.ndarray, "m neighbors"]:
        tree = spatial.KDTree(x[~in_fold], balanced_tree=False)
        return np.flatnonzero(~in_fold)[tree.query(x[in_fold], NEIGHBOR_COUNT, eps=1)[1]]

    neighbors = np.empty((len(fold), NEIGHBOR_COUNT), int)
    masks = [fold == each for each in np.unique(fold)]
    for in_fold, found in zip(masks, map_in_threads(find_neighbors, masks)):
        neighbors[in_fold] = found
    derivatives = compute_loss_derivatives(log_ratios[:MAX_RESIDUAL_ROWS] + rows.log_prior_odds, rows.is_q, rows.weight)
    products = derivatives.residual[:, None] * derivatives.residual[neighbors]
    standard_error = np.sqrt(2 * np.square(products).sum())  # most pairs are counted twice
    if products.sum() <= RESIDUAL_Z_THRESHOLD * standard_error:
        return 0.0
    information = np.sum(derivatives.information[:, None] * derivatives.information[neighbors])
    return float(products.sum() / information / NEIGHBOR_ERROR_CORRELATION / 2)
