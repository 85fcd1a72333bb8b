"""Simulators whose likelihood is known, so that their posteriors and log Z follow by quadrature.

They were written before the estimator's thresholds were set, and were not used to set them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special, stats

TIMES = np.array([0.25, 0.5, 1, 2, 4, 8])
DOSES = np.linspace(-2, 2, 5)


class SimulatorCase(NamedTuple):
    """A simulator of two scalar parameters, `a` and `b`."""

    priors: tuple[str, str]  # as in a config
    prior_distributions: tuple  # the same, in SciPy
    simulate: Callable  # (rng, a, b) → outputs [k]
    compute_log_likelihood: Callable  # (outputs [k], a [..., 1], b [..., 1]) → [...]


def _compute_concentrations(a, b):
    return 10 * (np.exp(-b * TIMES) - np.exp(-(a + b) * TIMES))


def simulate_drug(rng, a, b):
    """Concentrations after absorption and elimination, with multiplicative noise."""
    return _compute_concentrations(a, b) * rng.lognormal(0, 0.2, len(TIMES))


def simulate_bioassay(rng, a, b):
    """Responders among 12 subjects at each of five doses."""
    return rng.binomial(12, special.expit(a + b * DOSES))


def simulate_autoregression(rng, a, b):
    """Eight steps of an AR(1) process from zero."""
    values = [0.0]
    for _ in range(8):
        values.append(rng.normal(a * values[-1], b))
    return np.array(values[1:])


def simulate_ranging(rng, a, b):
    """Heavy-tailed distances to two stations on a line, so the posterior has two modes. It fails far from the line."""
    if rng.random() < special.expit(3 * (b - 1)):
        return np.full(2, np.nan)
    return np.hypot(a - np.array([-1, 1]), b) + 0.15 * rng.standard_t(4, 2)


def _compute_autoregression_log_likelihood(x, a, b):
    return stats.norm.logpdf(x, a * np.append(0, x[:-1]), b).sum(axis=-1)


def _compute_ranging_log_likelihood(x, a, b):
    log_density = stats.t.logpdf(x, 4, np.hypot(a - np.array([-1, 1]), b), 0.15).sum(axis=-1)
    return log_density + special.log_expit(-3 * (b[..., 0] - 1))


CASES = {
    "drug": SimulatorCase(
        ("LogNormal(0.3, 0.5)", "LogNormal(-1.5, 0.5)"),
        (stats.lognorm(0.5, scale=np.exp(0.3)), stats.lognorm(0.5, scale=np.exp(-1.5))),
        simulate_drug,
        lambda x, a, b: stats.lognorm.logpdf(x, 0.2, scale=_compute_concentrations(a, b)).sum(axis=-1),
    ),
    "bioassay": SimulatorCase(
        ("Normal(0, 1)", "Gamma(3, 2)"),
        (stats.norm(), stats.gamma(3, scale=0.5)),
        simulate_bioassay,
        lambda x, a, b: stats.binom.logpmf(x, 12, special.expit(a + b * DOSES)).sum(axis=-1),
    ),
    "autoregression": SimulatorCase(
        ("Uniform(-1, 1)", "Uniform(0.5, 2)"),
        (stats.uniform(-1, 2), stats.uniform(0.5, 1.5)),
        simulate_autoregression,
        _compute_autoregression_log_likelihood,
    ),
    "ranging": SimulatorCase(
        ("Normal(0, 1.5)", "Normal(0, 1.5)"),
        (stats.norm(0, 1.5), stats.norm(0, 1.5)),
        simulate_ranging,
        _compute_ranging_log_likelihood,
    ),
}


def integrate_posterior(case, x, point_count=300):
    """Return log Z of the outputs `x`, each parameter's grid [2, points], and its marginal posterior CDF there."""
    scores = np.linspace(-5, 5, point_count)
    grids = np.array([prior.ppf(special.ndtr(scores)) for prior in case.prior_distributions])
    log_masses = stats.norm.logpdf(scores) + np.log(scores[1] - scores[0])
    a, b = np.meshgrid(*grids, indexing="ij")
    log_joint = case.compute_log_likelihood(x, a[..., None], b[..., None]) + log_masses[:, None] + log_masses
    log_z = special.logsumexp(log_joint)
    marginals = np.array([np.exp(log_joint - log_z).sum(axis=axis) for axis in (1, 0)])
    return log_z, grids, np.cumsum(marginals, axis=1) - marginals / 2
