"""NumPyro models whose log Z is known in closed form or by quadrature."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import logsumexp
from numpyro import factor, sample
from scipy import special, stats

_rng = np.random.default_rng(2027)
COUNTS = _rng.poisson(_rng.gamma(2, 1.5, 25) * 2)
VOTES = np.array([41, 3, 0, 17, 8, 1, 0, 29, 5, 2, 11, 0])
HEAD_COUNTS = np.array([3, 9, 4, 0, 12, 6, 7, 2, 10, 5, 1, 8])
TOSS_COUNT = 14
MIXTURE_POINTS = np.concatenate([_rng.normal(-2, 1, 6), _rng.normal(3, 1, 5)])
WALK_OBSERVATIONS = np.cumsum(_rng.normal(0, 0.4, 30)) + _rng.normal(0, 0.5, 30)
ROTATION = np.linalg.qr(_rng.normal(size=(12, 12)))[0]
LAPLACE_SCALES = np.geomspace(0.05, 20, 12)


class EvidenceCase(NamedTuple):
    """A NumPyro model, and a function that returns its exact log Z. Neither takes arguments."""

    model: Callable
    compute_log_z: Callable


def _sample_improper_uniform(name, dim):
    return sample(name, dist.ImproperUniform(dist.constraints.real, (), (dim,)))


def _integrate_on_log_grid(compute_log_integrand, low, high, point_count=2001):
    """Return the log of a scalar function's integral over [low, high], by quadrature in the log of its argument."""
    grid = np.geomspace(low, high, point_count)
    log_terms = [compute_log_integrand(point) + np.log(point) for point in grid]
    return special.logsumexp(log_terms) + np.log(np.log(grid[1] / grid[0]))


# The names of the sample sites determine the order of the coordinates, and hence the results of a seed.


def poisson_rates_model():
    """25 independent gamma-Poisson rates."""
    rate = sample("rate", dist.Gamma(2.0, 0.7).expand([25]))
    sample("count", dist.Poisson(2 * rate), obs=COUNTS)


def sparse_simplex_model():
    """A Dirichlet-multinomial with zero counts, whose posterior is concentrated at the simplex's boundary."""
    probabilities = sample("share", dist.Dirichlet(np.full(12, 0.5)))
    sample("votes", dist.Multinomial(int(VOTES.sum()), probabilities), obs=VOTES)


def beta_binomial_model():
    """12 binomial probabilities with a common beta prior of unknown concentration."""
    concentration = sample("strength", dist.LogNormal(1.5, 1.0))
    probability = sample("chance", dist.Beta(concentration, concentration).expand([12]))
    sample("heads", dist.Binomial(TOSS_COUNT, probability), obs=HEAD_COUNTS)


def gaussian_mixture_model():
    """Three components with unknown means. Label switching gives each mode six copies."""
    mean = sample("mean", dist.Normal(0.0, 4.0).expand([3]))
    component_log_prob = dist.Normal(mean, 1.0).log_prob(MIXTURE_POINTS[:, None])
    factor("points", jnp.sum(logsumexp(component_log_prob, axis=1) - np.log(3)))


def random_walk_model():
    """A Gaussian random walk of unknown step scale, observed with noise."""
    step_scale = sample("step", dist.HalfNormal(1.0))
    level = sample("level", dist.GaussianRandomWalk(step_scale, 30))
    sample("seen", dist.Normal(level, 0.5), obs=WALK_OBSERVATIONS)


def rotated_laplace_model():
    """A rotated product of 12 Laplace densities, whose scales span a factor of 400."""
    factor("f", -jnp.sum(jnp.abs(ROTATION @ _sample_improper_uniform("x", 12)) / LAPLACE_SCALES))


def spike_and_slab_model():
    """Two concentric Gaussians in 6 dimensions, whose scales differ by a factor of 100."""
    x = _sample_improper_uniform("x", 6)
    factor("f", jnp.logaddexp(dist.Normal(0.0, 0.02).log_prob(x).sum(), dist.Normal(0.0, 2.0).log_prob(x).sum() + 0.5))


def student_t_model():
    """An unnormalized Student t in 5 dimensions, with 1.5 degrees of freedom."""
    factor("f", -3.25 * jnp.log1p(jnp.sum((_sample_improper_uniform("x", 5) - 7) ** 2) / 1.5))


def _compute_gaussian_mixture_log_z():
    """Sum over every assignment of points to components, with the means integrated out."""
    assignments = np.array(list(itertools.product(range(3), repeat=len(MIXTURE_POINTS))))
    log_terms = -len(MIXTURE_POINTS) * np.log(3 * np.sqrt(2 * np.pi)) - MIXTURE_POINTS @ MIXTURE_POINTS / 2
    for component in range(3):
        is_member = assignments == component
        member_count = is_member.sum(axis=1)
        member_sum = is_member @ MIXTURE_POINTS
        log_terms = log_terms - np.log1p(16 * member_count) / 2 + 8 * member_sum**2 / (1 + 16 * member_count)
    return special.logsumexp(log_terms)


def _compute_random_walk_log_joint(step_scale):
    """Return log p(step_scale, data), with the levels integrated out."""
    covariance = step_scale**2 * np.minimum.outer(np.arange(1, 31), np.arange(1, 31)) + 0.25 * np.eye(30)
    return stats.halfnorm.logpdf(step_scale) + stats.multivariate_normal(cov=covariance).logpdf(WALK_OBSERVATIONS)


def _compute_beta_binomial_log_joint(concentration):
    """Return log p(concentration, data), with the probabilities integrated out."""
    log_prior = stats.lognorm(1.0, scale=np.exp(1.5)).logpdf(concentration)
    return log_prior + stats.betabinom(TOSS_COUNT, concentration, concentration).logpmf(HEAD_COUNTS).sum()


CASES = {
    "poisson_rates": EvidenceCase(poisson_rates_model, lambda: stats.nbinom(2, 0.7 / 2.7).logpmf(COUNTS).sum()),
    "sparse_simplex": EvidenceCase(
        sparse_simplex_model, lambda: stats.dirichlet_multinomial(np.full(12, 0.5), VOTES.sum()).logpmf(VOTES)
    ),
    "coin_hierarchy": EvidenceCase(
        beta_binomial_model, lambda: _integrate_on_log_grid(_compute_beta_binomial_log_joint, 1e-3, 1e4)
    ),
    "three_labels": EvidenceCase(gaussian_mixture_model, _compute_gaussian_mixture_log_z),
    "random_walk": EvidenceCase(
        random_walk_model, lambda: _integrate_on_log_grid(_compute_random_walk_log_joint, 1e-5, 10)
    ),
    "turned_laplace": EvidenceCase(rotated_laplace_model, lambda: np.log(2 * LAPLACE_SCALES).sum()),
    "spike_on_slab": EvidenceCase(spike_and_slab_model, lambda: np.logaddexp(0, 0.5)),
    "heavy_tails": EvidenceCase(
        student_t_model, lambda: -stats.multivariate_t(np.zeros(5), df=1.5).logpdf(np.zeros(5))
    ),
}
