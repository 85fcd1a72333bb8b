"""NumPyro's log densities, rearranged to stay accurate where its own formulas underflow or cancel.

Two regimes need this. A vague or sparse prior has mass closer to a bound than float64 resolves, so its density is
evaluated from the unconstrained coordinate. A heavy-tailed prior on a concentration reaches values at which a
difference of `gammaln` terms is only rounding error, so those differences use Stirling's series.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, log_ndtr, xlog1py
from numpyro import distributions as dist

from ddre_cli.numerics.types import Array
from ddre_cli.targets.thresholds import STIRLING_THRESHOLD

type Formula = Callable[[dist.Distribution, Array], Array]  # of a value or of its unconstrained coordinates


def _compute_log_rising_factorial(base: Array, count: Array | float) -> Array:
    """Return gammaln(base + count) - gammaln(base), without cancellation for a large `base`."""
    is_large = base > STIRLING_THRESHOLD
    large = jnp.where(is_large, base, STIRLING_THRESHOLD)
    small = jnp.where(is_large, 1.0, base)
    series = (large + count - 0.5) * jnp.log1p(count / large) + count * (jnp.log(large) - 1)
    series += (1 / (large + count) - 1 / large) / 12
    return jnp.where(is_large, series, gammaln(small + count) - gammaln(small))


def _compute_log_gamma_peak(concentration: Array) -> Array:
    """Return the maximum log density of log(x) for x ~ Gamma(a), a = `concentration`: a log(a) - a - gammaln(a)."""
    is_large = concentration > STIRLING_THRESHOLD
    small = jnp.where(is_large, 1.0, concentration)
    series = jnp.log(concentration / (2 * math.pi)) / 2 - 1 / (12 * concentration)
    return jnp.where(is_large, series, small * jnp.log(small) - small - gammaln(small))


def _compute_log_gamma_of_log(concentration: Array, rate: Array, log_value: Array) -> Array:
    """Return the log density of log(x) at `log_value`, for x ~ Gamma(`concentration`, `rate`)."""
    offset = log_value + (jnp.log(rate) - jnp.log(concentration))
    return concentration * (offset - jnp.expm1(offset)) + _compute_log_gamma_peak(concentration)


def _compute_log_gamma(concentration: Array, rate: Array, value: Array) -> Array:
    """Return the Gamma log density. A `value` of 0 is in the support only if its density is finite and positive."""
    log_value = jnp.log(jnp.where(value == 0, 1.0, value))
    at_zero = jnp.where(concentration == 1, jnp.log(rate), -np.inf)
    return jnp.where(value == 0, at_zero, _compute_log_gamma_of_log(concentration, rate, log_value) - log_value)


def _compute_log_dirichlet(log_gamma: Callable[..., Array], concentration: Array, coordinates: Array) -> Array:
    """Evaluate a Dirichlet as independent Gammas conditioned on a sum of 1. `log_gamma` is either function above."""
    total = jnp.sum(concentration, axis=-1, keepdims=True)
    return jnp.sum(log_gamma(concentration, total, coordinates), axis=-1) - _compute_log_gamma_peak(total[..., 0])


def _compute_log_beta(
    log_gamma: Callable[..., Array], beta: dist.Distribution, coordinate: Array, complement: Array
) -> Array:
    total = beta.concentration1 + beta.concentration0
    return (
        log_gamma(beta.concentration1, total, coordinate)
        + log_gamma(beta.concentration0, total, complement)
        - _compute_log_gamma_peak(total)
    )


def _compute_log_gamma_poisson(distribution: dist.Distribution, value: Array) -> Array:
    concentration = distribution.concentration
    return (
        _compute_log_rising_factorial(concentration, value)
        - gammaln(value + 1)
        - concentration * jnp.log1p(jnp.divide(1.0, distribution.rate))
        - xlog1py(value, distribution.rate)
    )


def _compute_log_beta_moment(beta: dist.Distribution, successes: Array, failures: Array) -> Array:
    """Return log E[p**successes * (1 - p)**failures] for p ~ Beta(beta.concentration1, beta.concentration0)."""
    return (
        _compute_log_rising_factorial(beta.concentration1, successes)
        + _compute_log_rising_factorial(beta.concentration0, failures)
        - _compute_log_rising_factorial(beta.concentration1 + beta.concentration0, successes + failures)
    )


def _compute_log_beta_binomial(distribution: dist.Distribution, value: Array) -> Array:
    failures = distribution.total_count - value
    log_coefficient = _compute_log_rising_factorial(failures + 1, value) - gammaln(value + 1)
    return log_coefficient + _compute_log_beta_moment(distribution, value, failures)


def _compute_log_beta_negative_binomial(distribution: dist.Distribution, value: Array) -> Array:
    log_coefficient = _compute_log_rising_factorial(distribution.n, value) - gammaln(value + 1)
    return log_coefficient + _compute_log_beta_moment(distribution, value, distribution.n)


def _compute_log_dirichlet_multinomial(distribution: dist.Distribution, value: Array) -> Array:
    total = jnp.sum(value, axis=-1)
    return (
        jnp.sum(_compute_log_rising_factorial(distribution.concentration, value) - gammaln(value + 1), axis=-1)
        - _compute_log_rising_factorial(jnp.sum(distribution.concentration, axis=-1), total)
        + gammaln(total + 1)
    )


def _compute_log_student_t(distribution: dist.Distribution, value: Array) -> Array:
    df = distribution.df
    log_normalizer = (
        jnp.log(distribution.scale) + jnp.log(math.pi * df) / 2 - _compute_log_rising_factorial(df / 2, 0.5)
    )
    return -(df + 1) / 2 * jnp.log1p(((value - distribution.loc) / distribution.scale) ** 2 / df) - log_normalizer


def _compute_log_one_sided_truncation(distribution: dist.Distribution, value: Array) -> Array:
    """NumPyro takes the log of the retained mass, which underflows 38 standard deviations into a Normal's tail."""
    base = distribution.base_dist
    if type(base) is not dist.Normal:
        return type(distribution).log_prob(distribution, value)
    is_left = isinstance(distribution, dist.LeftTruncatedDistribution)
    distance = base.loc - distribution.low if is_left else distribution.high - base.loc
    is_unbounded = jnp.isposinf(distance)
    log_mass = log_ndtr(jnp.where(is_unbounded, 0.0, distance) / base.scale)
    return base.log_prob(value) - jnp.where(is_unbounded, 0.0, log_mass)


def compute_log_simplex(unconstrained: Array) -> Array:
    """Compute the log of NumPyro's stick-breaking transform, accurate for every coordinate.

    Args:
        unconstrained: Shape [..., k - 1].

    Returns:
        Shape [..., k]. The sum over the last axis is the transform's log Jacobian determinant.
    """
    logits = unconstrained - np.log(np.arange(unconstrained.shape[-1], 0, -1))
    zero = jnp.zeros((*logits.shape[:-1], 1))
    log_remainders = jnp.concat([zero, jnp.cumsum(jax.nn.log_sigmoid(-logits), axis=-1)], axis=-1)
    return log_remainders + jnp.concat([jax.nn.log_sigmoid(logits), zero], axis=-1)


def _compute_log_weibull_of_log(distribution: dist.Distribution, log_value: Array) -> Array:
    standardized = distribution.concentration * (log_value - jnp.log(distribution.scale))
    return jnp.log(distribution.concentration) + standardized - jnp.exp(standardized)


def _compute_log_pareto_of_log_excess(distribution: dist.Distribution, log_excess: Array) -> Array:
    relative = log_excess - jnp.log(distribution.scale)
    return jnp.log(distribution.alpha) + jax.nn.log_sigmoid(relative) - distribution.alpha * jax.nn.softplus(relative)


def _index_by_type(*entries: tuple[tuple[type, ...], Formula]) -> frozendict[type, Formula]:
    """Key each formula by exact type, because a user's subclass may override `log_prob`."""
    return frozendict((each, formula) for types, formula in entries for each in types)


# Replacements for `log_prob`, as functions of the value.
STABLE_LOG_PROBS = _index_by_type(
    ((dist.Gamma, dist.Chi2), lambda d, x: _compute_log_gamma(d.concentration, d.rate, x)),
    ((dist.InverseGamma,), lambda d, x: _compute_log_gamma_of_log(d.concentration, d.rate, -jnp.log(x)) - jnp.log(x)),
    ((dist.Beta, dist.BetaProportion), lambda d, x: _compute_log_beta(_compute_log_gamma, d, x, 1 - x)),
    ((dist.Dirichlet,), lambda d, x: _compute_log_dirichlet(_compute_log_gamma, d.concentration, x)),
    (
        (dist.GammaPoisson, dist.NegativeBinomial2, dist.NegativeBinomialProbs, dist.NegativeBinomialLogits),
        _compute_log_gamma_poisson,
    ),
    (tuple(dist.NegativeBinomial2.__subclasses__()[:1]), _compute_log_gamma_poisson),  # HurdleNegativeBinomial2's base
    ((dist.BetaBinomial,), _compute_log_beta_binomial),
    ((dist.BetaNegativeBinomial,), _compute_log_beta_negative_binomial),
    ((dist.DirichletMultinomial,), _compute_log_dirichlet_multinomial),
    ((dist.StudentT,), _compute_log_student_t),
    ((dist.LeftTruncatedDistribution, dist.RightTruncatedDistribution), _compute_log_one_sided_truncation),
)

# Priors as densities of the unconstrained coordinates of `biject_to(support)`, so the log Jacobian is included.
UNCONSTRAINED_LOG_PROBS = _index_by_type(
    ((dist.Gamma, dist.Chi2), lambda d, u: _compute_log_gamma_of_log(d.concentration, d.rate, u)),
    ((dist.InverseGamma,), lambda d, u: _compute_log_gamma_of_log(d.concentration, d.rate, -u)),
    ((dist.LogNormal,), lambda d, u: d.base_dist.log_prob(u)),
    ((dist.Weibull,), _compute_log_weibull_of_log),
    ((dist.Pareto,), _compute_log_pareto_of_log_excess),
    (
        (dist.Beta, dist.BetaProportion),
        lambda d, u: _compute_log_beta(_compute_log_gamma_of_log, d, jax.nn.log_sigmoid(u), jax.nn.log_sigmoid(-u)),
    ),
    (
        (dist.Dirichlet,),
        lambda d, u: _compute_log_dirichlet(_compute_log_gamma_of_log, d.concentration, compute_log_simplex(u)),
    ),
)
