"""Conditional models whose posterior and log Z(y) are known."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special, stats

LOADINGS = np.linspace(-1, 2, 12)


class ConditionalCase(NamedTuple):
    """A model as a config of `ddre elbo`, and its exact answers in NumPy."""

    config: dict
    compute_log_joint: Callable  # log p(x, y) [...] of x [..., d] and a scalar y
    compute_log_z: Callable  # log p(y) of a scalar y


def _build_config(prior, shape, likelihood, conditioning_values, **data):
    target = {
        "type": "model",
        "data": data,
        "parameters": {"x": {"prior": prior, "shape": shape}},
        "observed": {"y": likelihood},
    }
    return {"target": target, "given": {"y": conditioning_values}, "family": "implicit"}


def _integrate_2d(compute_log_joint, y):
    """Return log Z(y) by quadrature over a two-dimensional x."""
    axis = np.linspace(-9, 9, 901)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1)
    return special.logsumexp(compute_log_joint(grid, y)) + 2 * np.log(axis[1] - axis[0])


def _compute_explaining_away_log_joint(x, y):
    mean = 3 + (np.maximum(x, 0) ** 3).sum(-1)
    return stats.norm(0, 2**0.5).logpdf(x).sum(-1) + stats.expon(scale=mean).logpdf(y)


def _compute_bimodal_log_joint(x, y):
    """y is about x[0]² + x[1]/2, so the posterior for a large y has two separate modes."""
    return stats.norm(0, 1.5).logpdf(x).sum(-1) + stats.norm(x[..., 0] ** 2 + 0.5 * x[..., 1], 0.5).logpdf(y)


def _compute_hyperbola_log_joint(x, y):
    """The two branches of x[0] x[1] = y have unequal masses."""
    return stats.norm([0.3, 0.2], 1.2).logpdf(x).sum(-1) + stats.norm(x[..., 0] * x[..., 1], 0.4).logpdf(y)


def _compute_ring_log_joint(x, y):
    return stats.norm([0.5, 0], 1.5).logpdf(x).sum(-1) + stats.norm(np.linalg.norm(x, axis=-1), 0.4).logpdf(y)


def _compute_linear_log_joint(x, y):
    return stats.norm.logpdf(x).sum(-1) + stats.laplace(x @ LOADINGS, 1).logpdf(y)


def _compute_linear_log_z(y):
    """Return log Z(y) by quadrature over x @ LOADINGS, which is Gaussian under the prior."""
    projection = np.linspace(-40, 40, 16_001)
    log_joint = stats.norm(0, np.linalg.norm(LOADINGS)).logpdf(projection) + stats.laplace(projection, 1).logpdf(y)
    return special.logsumexp(log_joint) + np.log(projection[1] - projection[0])


CASES = {
    "explaining_away": ConditionalCase(
        _build_config("Normal(0, sqrt(2))", [2], "Exponential(1 / (3 + sum(maximum(x, 0) ** 3)))", [0, 5, 8, 12, 50]),
        _compute_explaining_away_log_joint,
        partial(_integrate_2d, _compute_explaining_away_log_joint),
    ),
    "two_pieces": ConditionalCase(
        _build_config("Normal(0, 1.5)", [2], "Normal(x[0] ** 2 + 0.5 * x[1], 0.5)", [1, 4, 7]),
        _compute_bimodal_log_joint,
        partial(_integrate_2d, _compute_bimodal_log_joint),
    ),
    "hyperbola": ConditionalCase(
        _build_config("Normal([0.3, 0.2], 1.2)", [2], "Normal(x[0] * x[1], 0.4)", [0.5, 1.5, 3]),
        _compute_hyperbola_log_joint,
        partial(_integrate_2d, _compute_hyperbola_log_joint),
    ),
    "ring": ConditionalCase(
        _build_config("Normal([0.5, 0], 1.5)", [2], "Normal(sqrt(sum(x ** 2)), 0.4)", [1, 2, 3]),
        _compute_ring_log_joint,
        partial(_integrate_2d, _compute_ring_log_joint),
    ),
    "twelve_dimensions": ConditionalCase(
        _build_config("Normal(0, 1)", [12], "Laplace(x @ loadings, 1)", [-6, 0, 8], loadings=LOADINGS.tolist()),
        _compute_linear_log_joint,
        _compute_linear_log_z,
    ),
}
