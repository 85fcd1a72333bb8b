"""Each continuous column as a sparse Gaussian regression on the earlier ones and their squares.

The two samples share every coefficient and variance unless the rows show a difference, so a change in a few of many
columns or correlations costs only a few parameters.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.density_ratio.datasets import EncodedRows
from ddre_cli.density_ratio.discriminators.base import Discriminator, Fitter, FoldFit, TrainingTask
from ddre_cli.density_ratio.discriminators.continuous_features import ContinuousColumns
from ddre_cli.density_ratio.encoding import Features
from ddre_cli.numerics.stepwise_regression import fit_stepwise_regression
from ddre_cli.storage import format_v1
from ddre_cli.storage.format_v1 import AUTOREGRESSIVE_CLIP
from ddre_cli.storage.records import stored_as

MAX_COLUMNS = 128
BATCH_SIZE = 2048
TERM_SAMPLES = np.array([[1, 1], [1, 0], [0, 1]])  # a term acts on both samples, on q alone or on p alone


@stored_as(format_v1.AUTOREGRESSIVE_KEYS)
class AutoregressiveParams(NamedTuple):
    """The regression of each column, in q and in p."""

    columns: ContinuousColumns
    coefficients: Float[np.ndarray, "2 predictors d"]
    variances: Float[np.ndarray, "2 d"]


def _build_predictors(x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n 2*d+1"]:
    x = np.clip(x, -AUTOREGRESSIVE_CLIP, AUTOREGRESSIVE_CLIP)
    return np.concat([np.ones_like(x[:, :1]), x, np.square(x) - 1], axis=1)


def _compute_gram_matrix(
    x: Float[np.ndarray, "n d"], weight: Float[np.ndarray, "n"]
) -> Float[np.ndarray, "predictors predictors"]:
    gram = np.zeros((2 * x.shape[1] + 1,) * 2)
    for start in range(0, len(x), BATCH_SIZE):
        predictors = _build_predictors(x[start : start + BATCH_SIZE]).astype(float)
        gram += (predictors.T * weight[start : start + BATCH_SIZE]) @ predictors
    return gram


def _regress_column(
    grams: Float[np.ndarray, "2 predictors predictors"], column: int
) -> tuple[Float[np.ndarray, "2 predictors"], Float[np.ndarray, "2"]]:
    """Return the coefficients and residual variances of `column`, in q and in p."""
    predictor_count = grams.shape[1]
    dim = predictor_count // 2
    response = 1 + column
    row_counts = np.maximum(grams[:, 0, 0], 1)
    earlier = np.r_[0 : 1 + column, 1 + dim : 1 + dim + column]
    penalties = np.tile(np.where(earlier > 0, 2 * np.log(len(earlier)) + 3, np.log(dim) + 2), len(TERM_SAMPLES))
    penalties[0] = -np.inf  # the shared intercept is always included
    earlier_grams = grams[:, earlier][:, :, earlier]
    moments = grams[:, earlier, response]
    coefficients = np.zeros((2, predictor_count))
    variances = np.maximum((grams[:, response, response] - grams[:, 0, response] ** 2 / row_counts) / row_counts, 1e-12)
    for _ in range(2):
        precisions = TERM_SAMPLES / variances
        gram = np.einsum("as,bs,sij->aibj", precisions, TERM_SAMPLES, earlier_grams).reshape(len(penalties), -1)
        beta = fit_stepwise_regression(gram, (precisions @ moments).ravel(), penalties)
        coefficients[:, earlier] = TERM_SAMPLES.T @ beta.reshape(len(TERM_SAMPLES), -1)
        residual = np.eye(predictor_count)[response] - coefficients
        variances = np.maximum(np.einsum("si,sij,sj->s", residual, grams, residual) / row_counts, 1e-12)
    pooled = variances @ row_counts / row_counts.sum()
    variances_differ = row_counts @ np.log(pooled / variances) > np.log(dim) + 2
    return coefficients, variances if variances_differ else np.full(2, pooled)


def _prepare_fitter(rng: np.random.Generator, task: TrainingTask) -> Fitter[AutoregressiveParams] | None:
    columns = ContinuousColumns.from_encoding(task.encoding)
    dim = len(columns.indices)
    if not 0 < dim <= MAX_COLUMNS:
        return None

    def fit_fold(rng: np.random.Generator, rows: EncodedRows) -> FoldFit[AutoregressiveParams]:
        x = columns.select_values(rows.features)
        grams = np.array([_compute_gram_matrix(x[side], rows.weight[side]) for side in (rows.is_q, ~rows.is_q)])
        coefficients, variances = zip(*(_regress_column(grams, column) for column in range(dim)))
        return FoldFit(AutoregressiveParams(columns, np.stack(coefficients, axis=-1), np.stack(variances, axis=-1)))

    return fit_fold


def _predict_log_ratios(params: AutoregressiveParams, features: Features) -> Float[np.ndarray, "n 1"]:
    x = params.columns.select_values(features)
    means = _build_predictors(x) @ params.coefficients.astype(np.float32)
    squared_residuals = np.square(np.clip(x, -AUTOREGRESSIVE_CLIP, AUTOREGRESSIVE_CLIP) - means)
    deviances = np.matvec(squared_residuals, 1 / params.variances) + np.log(params.variances).sum(axis=1, keepdims=True)
    q_log_prob, p_log_prob = -deviances / 2
    return (q_log_prob - p_log_prob)[:, None]


AUTOREGRESSIVE = Discriminator(
    AutoregressiveParams,
    _prepare_fitter,
    _predict_log_ratios,
    requirements=f"1 to {MAX_COLUMNS} continuous columns",
    is_compiled=False,
)
