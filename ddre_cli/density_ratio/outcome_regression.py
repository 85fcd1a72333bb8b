"""Gaussian-process regression of an outcome on the encoded columns.

The prior is a sum of one additive component for each column and a squared-exponential kernel with a length scale for
each input. The kernel is approximated by Nyström features, so the fit is a Bayesian linear regression. All
hyperparameters maximize the marginal likelihood.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import linalg, optimize

from ddre_cli.density_ratio.encoding import Encoding, Features

HINGE_KNOTS = (-1.3, -0.65, 0.0, 0.65, 1.3)  # in normal scores
MAX_ADDITIVE_TERMS = 600  # those most correlated with the outcome; each evidence step is cubic in their number
MAX_KERNEL_INPUTS = 48  # a few hundred rows can't determine more length scales
MAX_LENGTH_SCALE_ROWS = 400  # each step of the search is cubic in this
MAX_LENGTH_SCALE_STEPS = 25  # later steps change the held-out error by under 1%
MAX_INDUCING_POINTS = 384
EVIDENCE_STEPS = 8  # of MacKay's fixed-point iteration
LOG_HYPERPARAMETER_SD = 1.5  # of a weak prior, which keeps a small or noisy table from reaching a degenerate kernel
MIN_NOISE_FRACTION = 1e-6  # of the outcome's variance; keeps the system well conditioned if the outcome is exact
EXTRAPOLATION_MARGIN = 0.5  # an input is clipped this many times its training range beyond that range


class _Kernel(NamedTuple):
    inputs: Int[np.ndarray, "inputs"]  # indices among the additive terms
    inverse_scales: Float[np.ndarray, "inputs"]
    inducing_points: Float[np.ndarray, "points inputs"]  # scaled
    whitener: Float[np.ndarray, "points points"]

    def compute_features(self, terms: Float[np.ndarray, "n terms"]) -> Float[np.ndarray, "n points"]:
        return _compute_kernel(terms[:, self.inputs] * self.inverse_scales, self.inducing_points) @ self.whitener


class OutcomeModel(NamedTuple):
    """The posterior mean of the outcome."""

    limits: Float[np.ndarray, "2 terms"]
    additive_coefficients: Float[np.ndarray, "terms"]
    kernel: _Kernel
    kernel_coefficients: Float[np.ndarray, "points"]
    intercept: float

    def predict(self, features: Features) -> Float[np.ndarray, "n"]:
        """Return the expected outcome at each row of `features`."""
        terms = _build_terms(features).clip(*self.limits)
        kernel = self.kernel._replace(whitener=self.kernel.whitener @ self.kernel_coefficients[:, None])
        return self.intercept + terms @ self.additive_coefficients + kernel.compute_features(terms)[:, 0]


def _build_terms(features: Features) -> Float[np.ndarray, "n terms"]:
    """Return the indicators, followed by each view of the numbers: scores, linear, logged, and the hinges."""
    hinges = (np.maximum(np.copysign(1, knot).item() * (features.scores - knot), 0) for knot in HINGE_KNOTS)
    return np.hstack([features.indicators, features.scores, features.linear, features.logged, *hinges])


def _compute_kernel(x: Float[np.ndarray, "n d"], z: Float[np.ndarray, "m d"]) -> Float[np.ndarray, "n m"]:
    exponent = x @ z.T - np.square(x).sum(axis=1)[:, None] / 2 - np.square(z).sum(axis=1) / 2
    return np.exp(exponent.clip(-50, 0))  # the lower limit avoids slow subnormal numbers


def _invert_covariance(covariance: Float[np.ndarray, "n n"]) -> tuple[Float[np.ndarray, "n n"], float]:
    """Return the inverse and the log determinant of a positive definite matrix."""
    factor = linalg.cholesky(covariance, lower=True, check_finite=False)
    triangle = linalg.lapack.dpotri(factor, lower=True)[0]
    return triangle + np.tril(triangle, -1).T, float(2 * np.log(np.diag(factor)).sum())


def _fit_inverse_scales(x: Float[np.ndarray, "n d"], y: Float[np.ndarray, "n"]) -> Float[np.ndarray, "d"]:
    """Return the inverse length scales of a squared-exponential kernel, beside a linear one, for the standardized y."""
    x = x - x.mean(axis=0)
    total_variance = max(x.var(axis=0).sum(), 1.0)
    linear_kernel = x @ x.T / total_variance
    prior_mean = np.append(np.log([0.5, 0.5, 0.3]), np.full(x.shape[1], -np.log(2 * total_variance) / 2))

    def compute_loss(log_parameters: np.ndarray) -> tuple[float, np.ndarray]:
        amplitude, linear_variance, noise_variance = np.exp(log_parameters[:3])
        scaled = x * np.exp(log_parameters[3:])
        kernel = amplitude * _compute_kernel(scaled, scaled)
        covariance = kernel + linear_variance * linear_kernel + noise_variance * np.eye(len(y))
        precision, log_determinant = _invert_covariance(covariance)
        alpha = precision @ y
        sensitivity = (precision - np.outer(alpha, alpha)) / 2  # the loss's gradient in the covariance
        weighted = sensitivity * kernel
        variance_gradient = [
            weighted.sum(),
            linear_variance * np.vdot(sensitivity, linear_kernel),
            noise_variance * np.trace(sensitivity),
        ]
        scale_gradient = 2 * (scaled * (weighted @ scaled)).sum(axis=0) - 2 * weighted.sum(axis=1) @ scaled**2
        z = (log_parameters - prior_mean) / LOG_HYPERPARAMETER_SD
        loss = (y @ alpha + log_determinant + z @ z) / 2
        return loss, np.append(variance_gradient, scale_gradient) + z / LOG_HYPERPARAMETER_SD

    bounds = optimize.Bounds(prior_mean - 8, prior_mean + 6)
    options = {"maxfun": MAX_LENGTH_SCALE_STEPS, "ftol": 1e-3}
    solution = optimize.minimize(compute_loss, prior_mean, method="L-BFGS-B", jac=True, bounds=bounds, options=options)
    return np.exp(solution.x[3:])


def _fit_kernel(
    terms: Float[np.ndarray, "n terms"], inputs: Int[np.ndarray, "inputs"], y: Float[np.ndarray, "n"]
) -> _Kernel:
    head = slice(MAX_LENGTH_SCALE_ROWS)
    inverse_scales = _fit_inverse_scales(terms[head, inputs].astype(float), y[head])
    points = np.unique(terms[:MAX_INDUCING_POINTS, inputs], axis=0) * inverse_scales
    factor = linalg.cholesky(_compute_kernel(points, points) + 1e-6 * np.eye(len(points)))
    return _Kernel(inputs, inverse_scales, points, linalg.lapack.dtrtri(factor)[0])


def _fit_grouped_ridge(
    design: Float[np.ndarray, "n k"], y: Float[np.ndarray, "n"], groups: Int[np.ndarray, "k"]
) -> Float[np.ndarray, "k"]:
    """Return the posterior mean of the coefficients, with one prior variance for each of `groups`."""
    gram = design.T @ design
    moment = y @ design
    groups = np.unique(groups, return_inverse=True)[1]
    # Initially the groups explain equal fractions of the variance.
    prior_variances = len(y) / (groups.max() + 1) / np.maximum(np.bincount(groups, np.diag(gram)), 1)
    noise_variance = 0.3
    for _ in range(EVIDENCE_STEPS):
        scales = np.sqrt(prior_variances[groups] / noise_variance)
        covariance, _ = _invert_covariance(gram * np.outer(scales, scales) + np.eye(len(scales)))
        coefficients = scales * (covariance @ (scales * moment))
        dof = np.bincount(groups, 1 - np.diag(covariance))
        prior_variances = np.minimum(np.bincount(groups, coefficients**2) / np.maximum(dof, 1e-9), 100)
        squared_error = y @ y - 2 * coefficients @ moment + coefficients @ gram @ coefficients
        noise_variance = max(squared_error / max(len(y) - dof.sum(), 1), MIN_NOISE_FRACTION)
    return coefficients


def fit_outcome_model(
    encoding: Encoding, features: Features, outcome: Float[np.ndarray, "n"], weight: Float[np.ndarray, "n"]
) -> OutcomeModel:
    """Fit the regression of `outcome` on `features`.

    Args:
        encoding: The encoding of `features`.
        features: The training rows. Every prefix must be a random subsample.
        outcome: Finite values.
        weight: Positive row weights.
    """
    weight = weight / weight.mean()
    mean = np.average(outcome, weights=weight)
    scale = np.sqrt(np.average((outcome - mean) ** 2, weights=weight)) or 1.0
    y = (outcome - mean) / scale
    terms = _build_terms(features)
    low = terms.min(axis=0)
    high = terms.max(axis=0)
    limits = np.array([low, high]) + EXTRAPOLATION_MARGIN * np.array([low - high, high - low])
    ranking = np.argsort(-np.abs((weight * y).astype(np.float32) @ terms) / (terms.std(axis=0) + 1e-3), kind="stable")
    additive = ranking[:MAX_ADDITIVE_TERMS]
    input_count = len(encoding.indicator_columns) + len(encoding.numeric_columns)
    kernel = _fit_kernel(terms, ranking[ranking < input_count][:MAX_KERNEL_INPUTS], y)

    # A column's indicators, its three smooth views and its hinges each have their own prior variance.
    numeric = 3 * encoding.numeric_columns
    groups = np.concatenate([3 * encoding.indicator_columns, *[numeric + 1] * 3, *[numeric + 2] * len(HINGE_KNOTS)])
    design = np.hstack([terms[:, additive], kernel.compute_features(terms)])
    design_mean = weight @ design / len(weight)
    design -= design_mean
    design *= np.sqrt(weight)[:, None]
    design_groups = np.append(groups[additive], np.full(len(kernel.whitener), -1))
    coefficients = scale * _fit_grouped_ridge(design, np.sqrt(weight) * y, design_groups)
    additive_coefficients = np.zeros(terms.shape[1])
    additive_coefficients[additive] = coefficients[: len(additive)]
    intercept = float(mean - design_mean @ coefficients)
    return OutcomeModel(limits, additive_coefficients, kernel, coefficients[len(additive) :], intercept)
