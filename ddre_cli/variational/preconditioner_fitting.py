"""Fitting of a `Preconditioner` by stepwise regression.

Regression finds the coefficients far more precisely than gradient descent would, which matters in a funnel's neck.
"""

import numpy as np
from jaxtyping import Bool, Float, Int

from ddre_cli.numerics.stepwise_regression import fit_stepwise_regression
from ddre_cli.variational import thresholds
from ddre_cli.variational.preconditioner import (
    LINEAR_LOG_SCALE_TERM,
    LOG_SCALE_TERMS,
    MEAN_TERMS,
    TERM_COUNT,
    Preconditioner,
    compute_pseudo_huber,
    compute_variance_gate,
    predict_mean_and_log_scale,
)

LOG_CHI_SQUARED_MEAN = -1.27
LOG_CHI_SQUARED_VARIANCE = np.pi**2 / 2
NORMAL_INTERDECILE_RANGE = 2.56


def _build_penalties(term_count: int, penalty: float) -> Float[np.ndarray, "terms"]:
    """Return `penalty` for every term but the first, the intercept, which is always selected."""
    return np.append(-np.inf, np.full(term_count - 1, penalty))


def _fit_mean(
    regressors: Float[np.ndarray, "n p"],
    response: Float[np.ndarray, "n"],
    log_scale: Float[np.ndarray, "n"],
    is_gated: Bool[np.ndarray, "p"],
) -> Float[np.ndarray, "3 p"]:
    """Return the mean's coefficients: a sparse set if it suffices, and otherwise every linear term as well.

    The regressors in `is_gated` set the scale. They get no linear or quadratic term, which would miss a funnel's neck.
    """
    row_count, regressor_count = regressors.shape
    weight = np.exp(np.median(log_scale) - log_scale)
    ungated = np.flatnonzero(~is_gated)
    linear_count = len(ungated)
    gated = compute_variance_gate(log_scale)[:, None] * regressors[:, : regressor_count * is_gated.any()]
    design = np.column_stack([regressors[:, ungated], regressors[:, ungated] ** 2, gated, response]) * weight[:, None]
    gram = design.T @ design

    # Select nonlinear terms after projecting every linear term out of them and out of the response.
    linear_gram = gram[:linear_count, :linear_count]
    cross_gram = gram[:linear_count, linear_count:]
    projection = np.linalg.solve(linear_gram + np.diag(1e-12 * np.diag(linear_gram) + 1e-200), cross_gram)
    residual_gram = gram[linear_count:, linear_count:] - cross_gram.T @ projection
    residual_gram[0] = residual_gram[:, 0] = 0  # the square of the constant duplicates the intercept
    residual_gram[0, 0] = 1
    penalties = _build_penalties(len(residual_gram) - 1, thresholds.CHI_SQUARED_ENTRY_THRESHOLD)
    penalties[linear_count:] = thresholds.GATED_ENTRY_THRESHOLD
    nonlinear = np.zeros(len(penalties))

    def estimate_noise_variance() -> float:
        """Exclude what the nonlinear terms explain, or a strong one would make every other term insignificant."""
        residual_sum = residual_gram[-1, -1] - nonlinear @ residual_gram[:-1, -1]
        return float(max(residual_sum, 1e-13 * gram[-1, -1]) / row_count + 1e-300)

    for _ in range(thresholds.NOISE_VARIANCE_ROUND_COUNT):
        variance = estimate_noise_variance()
        nonlinear = fit_stepwise_regression(
            residual_gram[:-1, :-1] / variance, residual_gram[:-1, -1] / variance, penalties
        )
        if not nonlinear[1:].any():
            break
    variance = estimate_noise_variance()
    dense = np.concatenate([projection[:, -1] - projection[:, :-1] @ nonlinear, nonlinear])

    linear_penalties = _build_penalties(linear_count, thresholds.LINEAR_ENTRY_THRESHOLD)
    penalties = np.append(linear_penalties, np.where(nonlinear != 0, 0, np.inf))
    sparse = fit_stepwise_regression(gram[:-1, :-1] / variance, gram[:-1, -1] / variance, penalties)
    sparse_loss = (dense - sparse) @ gram[:-1, :-1] @ (dense - sparse) / variance
    selected = sparse if sparse_loss < thresholds.MAX_SPARSE_LOSS_PER_TERM * (linear_count + 2) else dense

    coefficients = np.zeros((3, regressor_count))
    coefficients[:2, ungated] = selected[: 2 * linear_count].reshape(2, linear_count)
    coefficients[2, : gated.shape[1]] = selected[2 * linear_count :]
    return coefficients


def _fit_log_scale(regressors: Float[np.ndarray, "n p"], residuals: Float[np.ndarray, "n"]) -> Float[np.ndarray, "2 p"]:
    """Return the log scale's coefficients, by a regression of the log squared `residuals` and then Fisher scoring."""
    log_squares = np.log(np.square(residuals) + 1e-30)
    gram = regressors.T @ regressors / LOG_CHI_SQUARED_VARIANCE
    moment = regressors.T @ log_squares / LOG_CHI_SQUARED_VARIANCE
    penalties = _build_penalties(len(gram), thresholds.CHI_SQUARED_ENTRY_THRESHOLD)
    selected = np.flatnonzero(fit_stepwise_regression(gram, moment, penalties)[1:]) + 1
    design = np.column_stack([regressors[:, 0], regressors[:, selected], compute_pseudo_huber(regressors[:, selected])])
    beta = np.linalg.lstsq(design, log_squares - LOG_CHI_SQUARED_MEAN)[0]
    for _ in range(thresholds.FISHER_SCORING_STEP_COUNT):
        squares = np.minimum(np.exp(log_squares - design @ beta), thresholds.MAX_SQUARED_RESIDUAL)
        beta += np.linalg.lstsq(design, squares - 1)[0]
    log_variance_coefficients = np.zeros((2, len(gram)))
    log_variance_coefficients[0, 0] = beta[0]
    log_variance_coefficients[:, selected] = beta[1:].reshape(2, -1)
    return log_variance_coefficients / 2


def _fit_variable(
    regressors: Float[np.ndarray, "n p"], response: Float[np.ndarray, "n"], first_variable: int
) -> Float[np.ndarray, "terms p"]:
    """Return one variable's coefficients. The regressors before `first_variable` are the constant and the context."""
    coefficients = np.zeros((TERM_COUNT, regressors.shape[1]))
    is_gated = np.zeros(regressors.shape[1], bool)
    coefficients[MEAN_TERMS] = _fit_mean(regressors, response, np.zeros(len(regressors)), is_gated)
    for _ in range(thresholds.REWEIGHTING_ROUND_COUNT):
        residuals = response - predict_mean_and_log_scale(coefficients, regressors)[0]
        coefficients[LOG_SCALE_TERMS] = _fit_log_scale(regressors, residuals)
        log_scale = predict_mean_and_log_scale(coefficients, regressors)[1]
        if log_scale.std() < thresholds.MIN_LOG_SCALE_STD and not is_gated.any():
            break
        slopes = coefficients[LINEAR_LOG_SCALE_TERM, first_variable:]
        is_gated[first_variable:] = np.abs(slopes) > thresholds.MIN_SCALE_SLOPE
        masks = np.unique([np.zeros_like(is_gated), is_gated], axis=0)  # the ungated fit, then the gated one if any
        candidates = [_fit_mean(regressors, response, log_scale, mask) for mask in masks]
        errors = []
        for candidate in candidates:
            mean = predict_mean_and_log_scale(np.vstack([candidate, coefficients[LOG_SCALE_TERMS]]), regressors)[0]
            errors.append(np.mean(np.square((response - mean) / np.exp(log_scale))))
        coefficients[MEAN_TERMS] = candidates[-1 if errors[-1] < thresholds.GATED_ERROR_TOLERANCE * errors[0] else 0]
    return coefficients


def _compute_centered_ranks(x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n d"]:
    return np.argsort(np.argsort(x, axis=0), axis=0) / len(x) - 0.5


def _propose_orders(x: Float[np.ndarray, "n d"]) -> list[Int[np.ndarray, "d"]]:
    """Return the model's order, one with scale variables first, and one with quadratic predictors first.

    If u sets the scale of v, then v² also predicts u, so only fitting both orders can identify the direction.
    """
    row_count, dim = x.shape
    ranks = _compute_centered_ranks(x)
    residuals = (x - x.mean(axis=0)) @ np.linalg.pinv(np.atleast_2d(np.cov(x.T)), hermitian=True)
    magnitude_ranks = _compute_centered_ranks(np.abs(residuals - np.median(residuals, axis=0)))
    # Squared Spearman correlations: a uniform rank has variance 1/12, and its absolute value has 1/48.
    scale_dependence = (12 * ranks.T @ magnitude_ranks / row_count) ** 2
    quadratic_dependence = (24 * (np.abs(ranks) - 0.25).T @ ranks / row_count) ** 2
    orders = [np.arange(dim)]
    for dependence in (scale_dependence, quadratic_dependence):
        is_edge = ~np.eye(dim, dtype=bool) & (dependence > thresholds.MIN_SQUARED_RANK_CORRELATION)
        edges = np.where(is_edge, dependence, 0)
        orders.append(np.argsort(np.round(edges.sum(axis=0) - edges.sum(axis=1), 1), kind="stable"))
    return orders


def _score_predictors(x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "d d"]:
    """Return how strongly each variable (row) depends on each other one (column), by value or by magnitude."""
    dim = x.shape[1]
    x = x.clip(-thresholds.MAX_ASSOCIATION_VALUE, thresholds.MAX_ASSOCIATION_VALUE)
    joint_correlation = np.nan_to_num(np.corrcoef(np.hstack([x, np.abs(x)]).T))
    correlation = joint_correlation[:dim, :dim]
    magnitude_correlation = np.abs(joint_correlation[dim:]).reshape(dim, 2, -1).max(axis=1)
    precision = np.linalg.inv(correlation + 1e-6 * np.eye(dim))
    partial_correlation = precision / np.sqrt(np.outer(np.diag(precision), np.diag(precision)))
    scores = np.maximum(np.abs(partial_correlation) + np.abs(correlation) / 2, magnitude_correlation)
    return scores + (np.arange(dim) < thresholds.LEADING_PREDICTOR_COUNT)


def _fit_in_order(
    x: Float[np.ndarray, "n d"], context: Float[np.ndarray, "n f"], order: Int[np.ndarray, "d"]
) -> Preconditioner:
    dim = x.shape[1]
    first_variable = 1 + context.shape[1]
    low, center, high = np.quantile(x[:, order], [0.1, 0.5, 0.9], axis=0)
    scale = (high - low) / NORMAL_INTERDECILE_RANGE + 1e-12 * (np.abs(center) + 1e-100)
    preconditioner = Preconditioner(order, center, scale, np.zeros((TERM_COUNT, first_variable + dim, dim)))
    regressors = preconditioner.build_regressors(x, context)
    regressors = np.asfortranarray(regressors.clip(-thresholds.MAX_REGRESSOR_VALUE, thresholds.MAX_REGRESSOR_VALUE))
    scores = _score_predictors(regressors[:, first_variable:])
    for index in range(dim):
        predictors = np.sort(np.argsort(-scores[index, :index])[: thresholds.MAX_PREDICTOR_COUNT])
        columns = np.r_[:first_variable, first_variable + predictors]
        preconditioner.coefficients[:, columns, index] = _fit_variable(
            regressors[:, columns], regressors[:, first_variable + index], first_variable
        )
    return preconditioner


def fit_preconditioner(
    x: Float[np.ndarray, "n d"], context: Float[np.ndarray, "n f"], order: Int[np.ndarray, "d"] | None = None
) -> Preconditioner:
    """Fit a preconditioner to samples from a target.

    Args:
        x: Equally weighted samples.
        context: The context features of each sample. f is 0 for an unconditional target.
        order: The autoregressive order of the variables. By default, the best of up to three is selected.

    Returns:
        A bijection that maps `x` to roughly standard normal noise.
    """
    orders = _propose_orders(x) if order is None else [order]
    candidates = [_fit_in_order(x, context, each) for each in np.unique(orders, axis=0)]
    log_dets = [candidate.forward_and_log_det(x, context)[1].mean() for candidate in candidates]
    is_improved = max(log_dets) > log_dets[0] + thresholds.MIN_REORDERING_GAIN
    return candidates[int(np.argmax(log_dets)) if is_improved else 0]
