"""The factors that are found in a log density, against enumeration."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import distributions as dist
from numpyro.contrib.control_flow import scan
from scipy import special, stats

from ddre_cli.discrete.elimination import ExactSum
from ddre_cli.discrete.log_values import decode_log_values
from ddre_cli.targets import factor_evaluation
from ddre_cli.targets.factor_evaluation import FactorEvaluator
from ddre_cli.targets.factor_extraction import extract_factors
from ddre_cli.targets.numpyro_adapter import ModelSites

SIZE = 8
NO_VALUES = np.zeros(0)
RNG = np.random.default_rng(0)
DENSE = RNG.normal(size=(SIZE, SIZE))
CHAIN = np.diag(RNG.normal(size=SIZE - 1), 1)
EDGES = np.array([[0, 3], [3, 5], [1, 7], [5, 0], [2, 2]])
STATES = np.array(list(itertools.product([0.0, 1.0], repeat=SIZE)))

# Each log density of 8 binary variables, with the largest arity of its tables.
DENSITIES = {
    "product with a sum": (lambda s: jnp.sum(s * (jnp.roll(s, 1) + jnp.roll(s, 3))), 2),
    "sparse quadratic form": (lambda s: s @ CHAIN @ s, 2),
    "dense least squares": (lambda s: -jnp.sum((DENSE @ s - 1) ** 2) / 20, 2),
    "integer count": (lambda s: 0.7 * jnp.sum(s[EDGES[:, 0]] == s[EDGES[:, 1]]), 2),
    "table lookup": (lambda s: jnp.asarray(DENSE)[s[:-1].astype(int), s[1:].astype(int)].sum(), 2),
    "segment sum": (lambda s: jnp.sin(jnp.zeros(3).at[np.arange(SIZE) % 3].add(s)).sum(), 3),
    "any": (lambda s: jnp.where(jnp.any(s[1:] + s[:-1] > 1) | (s[0] > s[7]), -np.inf, s.sum()), 2),
    "violation count": (lambda s: jnp.where(jnp.sum(s[1:] * s[:-1]) == 0, s[2], -np.inf), 2),
    "fixed count": (lambda s: jnp.where(s.sum() == 3, s[0], -np.inf), SIZE),
    "softplus": (lambda s: jax.nn.softplus(s @ DENSE[:, :3] + 1).sum(), 2),
    "log cosh": (lambda s: jnp.log(2 * jnp.cosh(s @ DENSE[:, :3])).sum(), 2),
    "scaled softplus": (lambda s: 0.5 * jax.nn.softplus(s @ DENSE[:, :3]).sum(), SIZE),
    "determinant": (lambda s: jnp.linalg.slogdet(np.eye(SIZE) + (DENSE * s) @ DENSE.T)[1], SIZE),
}


@pytest.mark.parametrize("name", DENSITIES)
def test_tables_match_enumeration(name):
    function, expected_arity = DENSITIES[name]
    factorization = extract_factors(lambda u, y, s: function(s), [np.array([0.0, 1.0])] * SIZE, 1, 0)
    graph = FactorEvaluator(factorization, 0).build_graph(NO_VALUES)
    assert max(map(len, graph.list_scopes())) == expected_arity
    expected = special.logsumexp(jax.jit(jax.vmap(function))(STATES))
    assert ExactSum(graph, range(len(graph.cardinalities))).log_z == pytest.approx(expected, abs=1e-9)


def test_wrong_analysis_is_replaced_by_one_factor(monkeypatch):
    def extract_with_a_missing_dependency(*arguments):
        factorization = extract_factors(*arguments)
        monkeypatch.undo()
        factorization.scopes[1] = factorization.scopes[1][:1]
        return factorization

    monkeypatch.setattr(factor_evaluation, "extract_factors", extract_with_a_missing_dependency)
    evaluator = factor_evaluation.factorize_model(
        lambda u, y, s: jnp.sum(s[1:] * s[:-1]), [np.array([0.0, 1.0])] * SIZE, 0, NO_VALUES
    )
    assert evaluator.factorization.scopes == [(), tuple(range(SIZE))]
    totals = decode_log_values(evaluator.evaluate_factors(NO_VALUES, STATES).sum(axis=1))
    np.testing.assert_allclose(totals, np.sum(STATES[:, 1:] * STATES[:, :-1], axis=1))


def test_hidden_markov_model_matches_the_forward_algorithm():
    transitions = np.array([[0.8, 0.2, 0], [0.1, 0.6, 0.3], [0.5, 0, 0.5]])
    observations = np.random.default_rng(0).normal(size=24)

    def model(constants, y):
        means = numpyro.sample("means", dist.Normal().expand([3]))

        def advance_state(previous, observation):
            state = numpyro.sample("state", dist.Categorical(jnp.asarray(transitions)[previous]))
            numpyro.sample("observation", dist.Normal(means[state]), obs=observation)
            return state, None

        scan(advance_state, 0, observations)

    def run_forward_algorithm(means):
        probabilities = np.eye(3)[0]
        for observation in observations:
            probabilities = probabilities @ transitions * stats.norm.pdf(observation, means)
        return np.log(probabilities.sum()) + stats.norm.logpdf(means).sum()

    sites = ModelSites(model, (), NO_VALUES)
    assert sites.is_summed
    means = np.array([-1.0, 0.2, 1.5])
    value, gradient = jax.jit(jax.value_and_grad(lambda u: sites.compute_log_density((), u, NO_VALUES)))(means)
    assert value == pytest.approx(run_forward_algorithm(means))
    differences = [
        run_forward_algorithm(means + step) - run_forward_algorithm(means - step) for step in 1e-5 * np.eye(3)
    ]
    np.testing.assert_allclose(gradient, np.array(differences) / 2e-5, rtol=1e-5)


def test_labels_are_summed_and_sampled_row_by_row():
    observations = np.linspace(-2, 2, 30)

    def model(constants, y):
        shift = numpyro.sample("shift", dist.Normal())
        with numpyro.plate("rows", 30):
            labels = numpyro.sample("labels", dist.Bernoulli(0.3))
            numpyro.sample("observations", dist.Normal(shift * labels), obs=observations)

    sites = ModelSites(model, (), NO_VALUES)
    u = np.array([1.2])
    joint = np.array([[0.7], [0.3]]) * stats.norm.pdf(observations, [[0], [1.2]])
    log_prior = stats.norm.logpdf(1.2)
    assert jax.jit(sites.compute_log_density)((), u, NO_VALUES) == pytest.approx(log_prior + np.log(joint.sum(0)).sum())
    assert jax.jit(lambda u: sites.compute_log_density((), u, NO_VALUES, prior_only=True))(u) == pytest.approx(
        log_prior
    )
    samples = jax.jit(jax.vmap(lambda uniform: sites.constrain_point((), u, NO_VALUES, uniform)))(RNG.random(4000))
    np.testing.assert_allclose(samples.mean(axis=0), [1.2, *(joint[1] / joint.sum(0))], atol=0.035)
