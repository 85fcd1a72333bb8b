"""Seeded random models, whose log density must equal NumPyro's own with its validation on."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import potential_energy

from ddre_cli.targets.numpyro_adapter import ModelSites

ROW_COUNT = 4
POSITIVE_PRIORS = [
    lambda a: dist.Gamma(a, 2.0),
    lambda a: dist.InverseGamma(a, 0.5),
    lambda a: dist.LogNormal(a, 0.7),
    lambda a: dist.Weibull(a, 1.5),
    lambda a: dist.Pareto(a, 2.0),
    lambda a: dist.HalfCauchy(a),
    lambda a: dist.Uniform(a, 2 * a),
    lambda a: dist.TruncatedNormal(a, 1.0, low=0.5),
]
# Each likelihood takes a positive number and a probability, and comes with a generator of observations.
LIKELIHOODS = [
    (lambda a, p: dist.StudentT(a, p, 2.0), lambda rng: rng.normal(size=ROW_COUNT)),
    (lambda a, p: dist.Gamma(a, p), lambda rng: rng.exponential(size=ROW_COUNT)),
    (lambda a, p: dist.InverseGamma(a, p), lambda rng: rng.exponential(size=ROW_COUNT)),
    (lambda a, p: dist.BetaProportion(p, a), lambda rng: rng.random(ROW_COUNT)),
    (lambda a, p: dist.TruncatedNormal(p, a, high=1.0), lambda rng: rng.random(ROW_COUNT)),
    (lambda a, p: dist.HurdleGamma(p, a, 1.0), lambda rng: rng.integers(3, size=ROW_COUNT) / 2),
    (lambda a, p: dist.NegativeBinomial2(p, a), lambda rng: rng.poisson(2, ROW_COUNT)),
    (lambda a, p: dist.NegativeBinomial(a, logits=p), lambda rng: rng.poisson(2, ROW_COUNT)),
    (lambda a, p: dist.ZeroInflatedNegativeBinomial2(a, 3.0, gate=p), lambda rng: rng.poisson(1, ROW_COUNT)),
    (lambda a, p: dist.BetaBinomial(a, p, 5), lambda rng: rng.binomial(5, 0.5, ROW_COUNT)),
    (lambda a, p: dist.BetaNegativeBinomial(a, p, 2.5), lambda rng: rng.poisson(2, ROW_COUNT)),
    (lambda a, p: dist.Dirichlet(jnp.array([a, p, 1])), lambda rng: rng.dirichlet(np.ones(3), ROW_COUNT)),
    (
        lambda a, p: dist.DirichletMultinomial(jnp.array([a, p]), 5),
        lambda rng: rng.multinomial(5, [0.5] * 2, ROW_COUNT),
    ),
    (
        lambda a, p: dist.Mixture(dist.Categorical(jnp.array([p, 1 - p])), dist.Normal(jnp.array([-a, a]), 1)),
        lambda rng: rng.normal(size=ROW_COUNT),
    ),
    (
        lambda a, p: dist.MixtureGeneral(
            dist.Categorical(jnp.array([p, 1 - p])),
            [dist.LogNormal(a, 1), dist.Normal(a, 1)],
            support=dist.constraints.real,
        ),
        lambda rng: rng.normal(size=ROW_COUNT),
    ),
    (
        lambda a, p: dist.TransformedDistribution(dist.Exponential(a), dist.transforms.AffineTransform(-p, 2.0)),
        lambda rng: rng.exponential(size=ROW_COUNT),
    ),
]


def generate_model(rng, likelihood_index):
    make_likelihood, sample_observations = LIKELIHOODS[likelihood_index]
    parent_prior, child_prior = (POSITIVE_PRIORS[index] for index in rng.integers(len(POSITIVE_PRIORS), size=2))
    observations = sample_observations(rng)
    mask = rng.permutation(ROW_COUNT) > 0
    layout = rng.choice(["plate", "masked plate", "event", "scale", "scan"])

    def observe_row(carry, row):
        a = numpyro.sample("a", child_prior(carry[0]))
        numpyro.sample("y", make_likelihood(a, carry[1]), obs=row)
        return (jnp.sqrt(a), carry[1]), None

    def model():
        parent = numpyro.sample("parent", parent_prior(1.5))
        simplex = numpyro.sample("simplex", dist.Dirichlet(jnp.array([parent, 1, 0.5])))
        p = numpyro.sample("p", dist.Beta(1 + simplex[0], parent))
        if layout == "scan":
            scan(observe_row, (parent, p), jnp.asarray(observations))
            return
        likelihood = make_likelihood(numpyro.sample("a", child_prior(parent)), p)
        if layout == "event":
            numpyro.sample("y", likelihood.expand([ROW_COUNT]).mask(mask).to_event(1), obs=observations)
            return
        with (
            numpyro.plate("rows", ROW_COUNT),
            handlers.mask(mask=mask if layout == "masked plate" else True),
            handlers.scale(scale=0.5 + mask if layout == "scale" else 1.0),
        ):
            numpyro.sample("y", likelihood, obs=observations)

    return model


@pytest.mark.filterwarnings("ignore:Out-of-support")
@pytest.mark.parametrize("seed", range(len(LIKELIHOODS)))
def test_log_density_matches_numpyro(seed):
    rng = np.random.default_rng(seed)
    model = generate_model(rng, seed % len(LIKELIHOODS))
    sites = ModelSites(lambda constants, y: model(), (), np.zeros(0))

    def compute_log_densities(u):
        coordinates = {name: latent.get_coordinates(u) for name, latent in sites.latents.items()}
        with numpyro.validation_enabled():
            energy = potential_energy(model, (), {}, coordinates)
        return sites.compute_log_density((), u, np.zeros(0)), -energy

    points = rng.normal(size=(8, sites.dim))
    actual, expected = jax.jit(jax.vmap(compute_log_densities), compiler_options={"xla_backend_optimization_level": 0})(
        points
    )
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
