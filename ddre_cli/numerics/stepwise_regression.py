"""Sparse least squares from a Gram matrix, by forward selection and backward elimination."""

import numpy as np
from jaxtyping import Float

MAX_TERM_COUNT = 24
MIN_RESIDUAL_FRACTION = 1e-7  # of a term's squared norm; with less, it is collinear with the selected terms


def _select_forward(
    gram: Float[np.ndarray, "p p"], moment: Float[np.ndarray, "p"], penalties: Float[np.ndarray, "p"]
) -> list[int]:
    """Return term 0 and the terms whose χ² exceeds their penalty, greedily, by a pivoted Cholesky factorization."""
    residual_norms = np.diag(gram).copy()
    residual_moment = moment.copy()
    factor = np.zeros((MAX_TERM_COUNT, len(moment)))
    selected = []
    for step in range(MAX_TERM_COUNT):
        is_independent = residual_norms > MIN_RESIDUAL_FRACTION * np.diag(gram) + 1e-12
        with np.errstate(divide="ignore", invalid="ignore"):
            gains = np.where(is_independent, residual_moment**2 / residual_norms - penalties, -np.inf)
        term = int(gains.argmax()) if step else 0
        if step and not gains[term] > 0:
            break
        selected.append(term)
        pivot = np.sqrt(residual_norms[term])
        factor[step] = (gram[term] - factor[:, term] @ factor) / pivot
        residual_moment -= factor[step] * residual_moment[term] / pivot
        residual_norms -= factor[step] ** 2
    return selected


def fit_stepwise_regression(
    gram: Float[np.ndarray, "p p"], moment: Float[np.ndarray, "p"], penalties: Float[np.ndarray, "p"]
) -> Float[np.ndarray, "p"]:
    """Fit a linear regression on at most `MAX_TERM_COUNT` terms.

    Args:
        gram: XᵀX over the noise variance.
        moment: Xᵀy over the noise variance.
        penalties: The χ² that each term must exceed. Term 0 is selected first, and its penalty must not be positive.

    Returns:
        The least-squares coefficients of the selected terms, and zeros for the others.
    """
    selected = _select_forward(gram, moment, penalties)
    while True:  # eliminate early terms that later ones have made redundant
        covariance = np.linalg.pinv(gram[np.ix_(selected, selected)], hermitian=True)
        beta = covariance @ moment[selected]
        gains = beta**2 / np.diag(covariance) - penalties[selected]
        if not gains.min() < 0:
            break
        del selected[gains.argmin()]
    coefficients = np.zeros(len(moment))
    coefficients[selected] = beta
    return coefficients
