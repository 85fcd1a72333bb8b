"""The non-negative combination of the discriminators' log ratios that minimizes the held-out logistic loss."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ddre_cli.density_ratio.thresholds import (
    MAX_MEMBER_DEVIATION,
    MAX_WINSORIZING_LOSS,
    STACK_RIDGE,
    STACK_TOTAL_WIDTH,
)
from ddre_cli.numerics.logistic_loss import (
    LossDerivatives,
    compute_log_prior_odds,
    compute_logistic_loss,
    compute_loss_derivatives,
)

MAX_NEWTON_STEPS = 40
CONVERGENCE_TOLERANCE = 0.01  # nats gained by one step


def combine_estimates(
    estimates: Float[np.ndarray, "n k"], weights: Float[np.ndarray, "k"], max_deviation: float
) -> Float[np.ndarray, "n"]:
    """Return the weighted sum of each row's estimates.

    Args:
        estimates: Log ratios.
        weights: Non-negative stacking weights.
        max_deviation: The distance from a row's weighted median at which its estimates are winsorized.
    """
    estimates = estimates[:, weights > 0]
    weights = weights[weights > 0]
    total = estimates @ weights
    if len(weights) > 1 and (is_dispersed := np.ptp(estimates, axis=1) > max_deviation).any():
        dispersed = estimates[is_dispersed]
        order = np.argsort(dispersed, axis=1)
        middle = np.argmax(np.cumsum(weights[order], axis=1) >= weights.sum() / 2, axis=1, keepdims=True)
        median = np.take_along_axis(dispersed, np.take_along_axis(order, middle, axis=1), axis=1)
        total[is_dispersed] = dispersed.clip(median - max_deviation, median + max_deviation) @ weights
    return total


class Stack(NamedTuple):
    """Fitted stacking weights."""

    weights: Float[np.ndarray, "k"]
    intercept: Float[np.ndarray, ""]
    max_deviation: float  # for `combine_estimates`

    def predict(self, estimates: Float[np.ndarray, "n k"]) -> Float[np.ndarray, "n"]:
        """Return the log ratio of each row of the members' `estimates`."""
        return combine_estimates(estimates, self.weights, self.max_deviation) + self.intercept


def solve_nonnegative_qp(hessian: Float[np.ndarray, "k k"], linear: Float[np.ndarray, "k"]) -> Float[np.ndarray, "k"]:
    """Minimize x·Hx/2 - linear·x, with every element of x but the last non-negative, by an active-set method.

    Args:
        hessian: H, positive definite.
        linear: The linear coefficients.
    """
    is_bounded = np.arange(len(linear)) < len(linear) - 1
    is_free = ~is_bounded
    x = np.zeros(len(linear))
    for _ in range(6 * len(linear)):
        unconstrained = np.zeros_like(x)
        unconstrained[is_free] = np.linalg.solve(hessian[np.ix_(is_free, is_free)], linear[is_free])
        if (is_blocked := is_bounded & (unconstrained < 0)).any():
            step_limits = np.where(is_blocked, x / np.where(is_blocked, x - unconstrained, 1), np.inf)
            x += step_limits.min() * (unconstrained - x)
            is_free[step_limits.argmin()] = False
            continue
        x = unconstrained
        descent = np.where(is_free, 0, linear - hessian @ x)
        if descent.max() <= 1e-9:
            break
        is_free[descent.argmax()] = True
    return np.where(is_bounded, np.maximum(x, 0), x)


def fit_stack(
    estimates: Float[np.ndarray, "n k"],
    is_q: Bool[np.ndarray, "n"],
    weight: Float[np.ndarray, "n"],
    penalties: Float[np.ndarray, "k"],
) -> Stack:
    """Fit the stack by projected Newton steps on the penalized logistic loss.

    Args:
        estimates: Out-of-fold log ratios.
        is_q: Whether each row is from q.
        weight: The rows' weights, scaled as in `EncodedRows`.
        penalties: The cost, in nats, of a unit of weight on each estimate.
    """
    design = np.vstack([estimates.T, np.ones(len(estimates))])
    log_prior_odds = compute_log_prior_odds(is_q, weight)
    is_weight = np.append(np.ones(estimates.shape[1]), 0)  # the last coefficient is the intercept
    ridge = STACK_RIDGE * is_weight + 1e-2
    cost = np.append(penalties - penalties.min(), 0)

    def evaluate_objective(beta: Float[np.ndarray, "coefficients"]) -> tuple[float, LossDerivatives]:
        derivatives = compute_loss_derivatives(beta @ design + log_prior_odds, is_q, weight)
        prior = cost @ beta + ridge @ beta**2 / 2 + np.log1p(((is_weight @ beta - 1) / STACK_TOTAL_WIDTH) ** 2)
        return derivatives.loss + prior, derivatives

    beta = np.zeros(len(design))
    objective, derivatives = evaluate_objective(beta)
    for _ in range(MAX_NEWTON_STEPS):
        prior_precision = 2 / (STACK_TOTAL_WIDTH**2 + (is_weight @ beta - 1) ** 2)
        information = (design * derivatives.information) @ design.T
        hessian = information + np.diag(ridge) + prior_precision * np.outer(is_weight, is_weight)
        linear = design @ derivatives.residual + information @ beta + prior_precision * is_weight - cost
        step = solve_nonnegative_qp(hessian, linear) - beta
        while (trial := evaluate_objective(beta + step))[0] > objective and np.abs(step).max() > 1e-7:
            step /= 2
        beta = beta + step
        previous_objective = objective
        objective, derivatives = trial
        if previous_objective - objective < CONVERGENCE_TOLERANCE:
            break
    stack = Stack(beta[:-1], np.asarray(beta[-1]), MAX_MEMBER_DEVIATION)
    winsorizing_loss = compute_logistic_loss(stack.predict(estimates) + log_prior_odds, is_q, weight) - derivatives.loss
    return stack if winsorizing_loss <= MAX_WINSORIZING_LOSS else stack._replace(max_deviation=np.inf)


def compute_weight_bounds(
    estimates: Float[np.ndarray, "n k"], stack: Stack, is_q: Bool[np.ndarray, "n"], weight: Float[np.ndarray, "n"]
) -> Float[np.ndarray, "k"]:
    """Return each estimate's weight, plus any Newton step towards that estimate, plus the step's standard error.

    An estimate near the stack has a large bound, since these rows cannot tell the two apart.

    Args:
        estimates: Out-of-fold log ratios.
        stack: The result of `fit_stack` for them.
        is_q: Whether each row is from q.
        weight: The rows' weights, scaled as in `EncodedRows`.
    """
    log_ratio = stack.predict(estimates)
    _, residual, information = compute_loss_derivatives(log_ratio + compute_log_prior_odds(is_q, weight), is_q, weight)
    directions = (estimates - log_ratio[:, None]).clip(-MAX_MEMBER_DEVIATION, MAX_MEMBER_DEVIATION)
    directions -= information @ directions / (information.sum() + 1e-9)
    precisions = information @ directions**2 + STACK_RIDGE
    return stack.weights + np.maximum(residual @ directions / precisions, 0) + 1 / np.sqrt(precisions)
