"""For wide numeric tables, such as embeddings, whose shift is spread over many columns, at a cost linear in the width.

The leading principal components enter a sparse logistic regression, with their squares. In the remaining directions
the columns count as independent, and the difference of their means is shrunk by James and Stein's rule.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.density_ratio.datasets import EncodedRows
from ddre_cli.density_ratio.discriminators.base import Discriminator, Fitter, FoldFit, TrainingTask
from ddre_cli.density_ratio.encoding import Features
from ddre_cli.numerics.logistic_loss import compute_loss_derivatives
from ddre_cli.storage import format_v1
from ddre_cli.storage.records import stored_as

MIN_COLUMNS = 65  # the other discriminators can use every column of a narrower table
COMPONENT_COUNT = 48
POWER_ITERATION_COUNT = 3
NEWTON_STEP_COUNT = 15
MIN_Z_SQUARED = 2.5  # of a term that keeps a positive prior variance; at 1, a third of the useless terms would
MAX_PRIOR_VARIANCE = 25.0  # keeps the coefficients finite when the samples are separable


@stored_as(format_v1.LOW_RANK_KEYS)
class LowRankParams(NamedTuple):
    """A linear function of the normal scores, plus a multiple of each component's square."""

    loadings: Float[np.ndarray, "numbers components"]  # give components of unit variance
    linear: Float[np.ndarray, "numbers"]
    quadratic: Float[np.ndarray, "components"]
    intercept: Float[np.ndarray, ""]


def _find_principal_axes(rng: np.random.Generator, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "d components"]:
    axes = rng.standard_normal((x.shape[1], COMPONENT_COUNT), np.float32)
    for _ in range(POWER_ITERATION_COUNT):
        axes = np.linalg.qr(x.T @ (x @ axes)).Q
    projections = x @ axes
    return axes @ np.linalg.eigh(projections.T @ projections).eigenvectors


def _fit_residual_direction(x: Float[np.ndarray, "n d"], axes: np.ndarray, rows: EncodedRows) -> Float[np.ndarray, "d"]:
    """Return the coefficients of the linear discriminant in the directions orthogonal to `axes`."""
    q, p = (rows.weight * side / (rows.weight[side].sum() or 1) for side in (rows.is_q, ~rows.is_q))
    residuals = x - (x @ axes) @ axes.T
    variances = np.abs(q + p) @ np.square(residuals) / 2 / (1 - np.square(axes).sum(axis=1) + 1e-3) + 1e-3
    difference = (q - p) @ residuals
    expected_distance = (x.shape[1] - COMPONENT_COUNT) * (q @ q + p @ p)
    shrinkage = max(1 - expected_distance / (np.sum(difference**2 / variances) + 1e-9), 0)
    coefficients = shrinkage * difference / variances
    return coefficients - axes @ (axes.T @ coefficients)


def _fit_sparse_logistic(design: Float[np.ndarray, "n k"], offset: np.ndarray, rows: EncodedRows) -> np.ndarray:
    """Return coefficients under Gaussian priors whose variances MacKay's rule estimates. The first is the intercept."""
    beta = np.zeros(design.shape[1])
    variances = np.full(design.shape[1], 0.1)
    for _ in range(NEWTON_STEP_COUNT):
        variances[0] = MAX_PRIOR_VARIANCE
        derivatives = compute_loss_derivatives(offset + design @ beta, rows.is_q, rows.weight)
        covariance = np.linalg.inv((design.T * derivatives.information) @ design + np.diag(1 / variances))
        step = covariance @ (derivatives.residual @ design - beta / variances)
        beta += step / max(np.abs(step).max(), 1)
        variances = np.clip(
            beta**2 / MIN_Z_SQUARED / (1 - np.diag(covariance) / variances + 1e-9), 1e-8, MAX_PRIOR_VARIANCE
        )
    return beta


def _prepare_fitter(rng: np.random.Generator, task: TrainingTask) -> Fitter[LowRankParams] | None:
    scores = task.rows.features.scores
    if scores.shape[1] < MIN_COLUMNS or task.in_x is not None:
        return None
    axes = _find_principal_axes(rng, scores)
    loadings = axes / ((scores @ axes).std(axis=0) + 1e-3)

    def fit_fold(rng: np.random.Generator, rows: EncodedRows) -> FoldFit[LowRankParams]:
        x = rows.features.scores
        direction = _fit_residual_direction(x, axes, rows)
        components = (x @ loadings).astype(float)
        design = np.hstack([np.ones((len(x), 1)), components, components**2 - 1])
        beta = _fit_sparse_logistic(design, x @ direction + rows.log_prior_odds, rows)
        linear, quadratic = np.split(beta[1:], 2)
        intercept = np.asarray(beta[0] - quadratic.sum())
        return FoldFit(LowRankParams(loadings, direction + loadings @ linear, quadratic, intercept))

    return fit_fold


def _predict_log_ratios(params: LowRankParams, features: Features) -> Float[np.ndarray, "n 1"]:
    quadratic = np.square(features.scores @ params.loadings) @ params.quadratic
    return (features.scores @ params.linear + quadratic + params.intercept)[:, None]


LOW_RANK = Discriminator(LowRankParams, _prepare_fitter, _predict_log_ratios, is_compiled=False)
