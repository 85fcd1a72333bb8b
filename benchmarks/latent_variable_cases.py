"""Hierarchical, mixture and state-space NumPyro models, whose log Z is known by quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from evidence_cases import EvidenceCase
from numpyro import factor, sample
from scipy import special, stats

_rng = np.random.default_rng(108)
EXPOSURES = _rng.uniform(2, 30, 30)
INFECTIONS = _rng.poisson(EXPOSURES * np.exp(_rng.normal(-0.5, 0.6, 30)))
RATINGS = _rng.normal(0, 0.5, (10, 1)) + _rng.normal(0, 1.2, 15) + _rng.normal(0, 0.8, (10, 15))
CLAIMS = _rng.poisson(np.where(_rng.random(200) < 0.3, 7.0, 1.5))
DOSES = _rng.uniform(-2, 2, 60)
RESPONSES = 0.5 + 1.3 * DOSES + _rng.normal(size=60) * np.where(_rng.random(60) < 0.15, 4, 0.4)
_LAGS = np.abs(np.subtract.outer(np.arange(40), np.arange(40)))
SIGNAL = _rng.multivariate_normal(np.zeros(40), 0.8**_LAGS + 0.16 * np.eye(40))
REGIME_VALUES = _rng.normal(np.where(np.cumsum(_rng.random(150) < 0.08) % 2, 1.2, -0.8))


def _integrate_on_grid(compute_log_integrand, *bounds, point_count=80):
    """Return the log of a function's integral over the box `bounds`, by the midpoint rule."""
    steps = [(high - low) / point_count for low, high in bounds]
    axes = [low + step * (np.arange(point_count) + 0.5) for (low, _), step in zip(bounds, steps)]
    return special.logsumexp(compute_log_integrand(*np.meshgrid(*axes, indexing="ij"))) + np.log(steps).sum()


def infection_rates_model():
    """Poisson counts with a normal random effect for each of 30 hospitals."""
    mean, scale = sample("mean", dist.Normal(0.0, 2.0)), sample("scale", dist.HalfNormal(1.0))
    log_rate = sample("log_rate", dist.Normal(mean, scale).expand([30]))
    sample("count", dist.Poisson(EXPOSURES * jnp.exp(log_rate)), obs=INFECTIONS)


def _compute_infection_rates_log_joint(mean, scale):
    log_rates = np.linspace(-6, 4, 1001)
    likelihoods = stats.poisson.pmf(INFECTIONS, EXPOSURES * np.exp(log_rates)[:, None])
    marginals = stats.norm.pdf(log_rates, mean[..., None], scale[..., None]) @ likelihoods * 0.01
    return stats.norm.logpdf(mean, 0, 2) + stats.halfnorm.logpdf(scale) + np.log(marginals).sum(axis=-1)


def crossed_effects_model():
    """Ratings with crossed, non-centered effects of 10 raters and 15 items, and three unknown scales."""
    scales = sample("scales", dist.HalfNormal(1.5).expand([3]))
    rater, item = sample("rater", dist.Normal().expand([10, 1])), sample("item", dist.Normal().expand([15]))
    sample("rating", dist.Normal(scales[0] * rater + scales[1] * item, scales[2]), obs=RATINGS)


def _compute_crossed_effects_log_joint(rater, item, noise):
    """The covariance of a balanced design has four eigenspaces, as in an analysis of variance."""
    mean = RATINGS.mean()
    by_rater, by_item = (RATINGS.mean(axis, keepdims=True) - mean for axis in (1, 0))
    eigenspaces = (
        (1, 150 * mean**2, 15 * rater**2 + 10 * item**2 + noise**2),
        (9, 15 * np.sum(by_rater**2), 15 * rater**2 + noise**2),
        (14, 10 * np.sum(by_item**2), 10 * item**2 + noise**2),
        (126, np.sum((RATINGS - mean - by_rater - by_item) ** 2), noise**2),
    )
    deviance = sum(rank * np.log(2 * np.pi * variance) + squares / variance for rank, squares, variance in eigenspaces)
    return stats.halfnorm.logpdf([rater, item, noise], 0, 1.5).sum(axis=0) - deviance / 2


def poisson_mixture_model():
    """200 counts from two Poisson components. Label switching gives two modes."""
    rates, weight = sample("rates", dist.Exponential(0.2).expand([2])), sample("weight", dist.Uniform())
    log_probs = dist.Poisson(rates).log_prob(CLAIMS[:, None]) + jnp.log(jnp.array([weight, 1 - weight]))
    factor("claims", jax.nn.logsumexp(log_probs, axis=1).sum())


def _compute_poisson_mixture_log_joint(low, high, weight):
    """This covers one of the two modes, so it is doubled."""
    log_likelihood = sum(
        count * np.log(weight * stats.poisson.pmf(value, low) + (1 - weight) * stats.poisson.pmf(value, high))
        for value, count in zip(*np.unique(CLAIMS, return_counts=True))
    )
    return np.log(2 * 0.2**2) - 0.2 * (low + high) + log_likelihood


def outlier_regression_model():
    """A line, whose residuals are a mixture of a narrow and a wide normal."""
    line, fraction = sample("line", dist.Normal(0.0, 3.0).expand([2])), sample("fraction", dist.Beta(1.0, 4.0))
    residuals = RESPONSES - line[0] - line[1] * DOSES
    narrow, wide = (dist.Normal(0.0, scale).log_prob(residuals) for scale in (0.4, 4.0))
    factor("responses", jnp.logaddexp(jnp.log1p(-fraction) + narrow, jnp.log(fraction) + wide).sum())


def _compute_outlier_regression_log_joint(intercept, slope, fraction):
    log_joint = stats.norm.logpdf([intercept, slope], 0, 3).sum(axis=0) + stats.beta.logpdf(fraction, 1, 4)
    for dose, response in zip(DOSES, RESPONSES):
        narrow, wide = (stats.norm.pdf(response - intercept - slope * dose, 0, scale) for scale in (0.4, 4))
        log_joint += np.log((1 - fraction) * narrow + fraction * wide)
    return log_joint


def noisy_autoregression_model():
    """A stationary AR(1) process of 40 steps, observed with noise."""
    correlation, scale = sample("correlation", dist.Uniform(-1.0, 1.0)), sample("scale", dist.HalfNormal(2.0))
    innovations = sample("innovations", dist.Normal().expand([40]))

    def advance(state, innovation):
        return correlation * state + jnp.sqrt(1 - correlation**2) * innovation, state

    last, states = jax.lax.scan(advance, innovations[0], innovations[1:])
    sample("signal", dist.Normal(scale * jnp.append(states, last), 0.4), obs=SIGNAL)


@np.vectorize
def _compute_noisy_autoregression_log_joint(correlation, scale):
    likelihood = stats.multivariate_normal(cov=scale**2 * correlation**_LAGS + 0.16 * np.eye(40))
    return np.log(0.5) + stats.halfnorm.logpdf(scale, 0, 2) + likelihood.logpdf(SIGNAL)


def hidden_markov_model():
    """Two regimes over 150 steps, summed out by the forward algorithm. Label switching gives two modes."""
    means, switching = sample("means", dist.Normal(0.0, 2.0).expand([2])), sample("switching", dist.Beta(1.0, 5.0))

    def advance(probabilities, value):
        joint = probabilities * jnp.exp(dist.Normal(means).log_prob(value))
        return ((1 - switching) * joint + switching * joint[::-1]) / joint.sum(), jnp.log(joint.sum())

    factor("values", jax.lax.scan(advance, jnp.full(2, 0.5), REGIME_VALUES)[1].sum())


def _compute_hidden_markov_log_joint(low, high, switching):
    """This covers one of the two modes, so it is doubled."""
    log_joint = np.log(2) + stats.norm.logpdf([low, high], 0, 2).sum(axis=0) + stats.beta.logpdf(switching, 1, 5)
    probabilities = 0.5
    for value in REGIME_VALUES:
        joint = probabilities * np.exp(-np.square([value - low, value - high]) / 2) / np.sqrt(2 * np.pi)
        log_joint += np.log(joint.sum(axis=0))
        probabilities = ((1 - switching) * joint + switching * joint[::-1]) / joint.sum(axis=0)
    return log_joint


def _define_case(model, compute_log_joint, *bounds):
    return EvidenceCase(model, lambda: _integrate_on_grid(compute_log_joint, *bounds))


CASES = {
    "infection_rates": _define_case(infection_rates_model, _compute_infection_rates_log_joint, (-2, 1), (0.05, 2)),
    "crossed_effects": _define_case(
        crossed_effects_model, _compute_crossed_effects_log_joint, (0, 3), (0, 4), (0.4, 1.4)
    ),
    "poisson_mixture": _define_case(
        poisson_mixture_model, _compute_poisson_mixture_log_joint, (0.3, 3.5), (3.5, 11), (0.3, 1)
    ),
    "outlier_regression": _define_case(
        outlier_regression_model, _compute_outlier_regression_log_joint, (-0.2, 1.2), (0.7, 1.9), (0, 0.7)
    ),
    "noisy_autoregression": _define_case(
        noisy_autoregression_model, _compute_noisy_autoregression_log_joint, (-1, 1), (0, 8)
    ),
    "hidden_markov": _define_case(
        hidden_markov_model, _compute_hidden_markov_log_joint, (-2, 0.2), (0.2, 2.5), (0, 0.4)
    ),
}
