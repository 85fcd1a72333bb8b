"""The Gibbs kernel and bidirectional annealing, against enumeration."""

import itertools

import numpy as np
import pytest

from ddre_cli.discrete import annealing
from ddre_cli.discrete.bidirectional import AnnealingFailure, combine_directions
from ddre_cli.discrete.densities import (
    FactorProgram,
    ProgramDensity,
    QuadraticDensity,
    TableDensity,
    build_graph_density,
)
from ddre_cli.discrete.factor_graph import Factor, FactorGraph, prune_values, stack_factors
from ddre_cli.discrete.gibbs import GibbsKernel
from ddre_cli.discrete.product_mixture import ProductMixture, normalize_logits
from ddre_cli.discrete.solver import Marginals
from ddre_cli.discrete.work_budget import WorkBudget
from ddre_cli.numerics.statistics import Estimate
from ddre_cli.sampling.kernels.base import run_kernel
from ddre_cli.sampling.tempering import TemperedDensity


def anneal_graph(graph, seconds=2.0):
    positions = np.zeros((1, len(graph.cardinalities)))
    budget = WorkBudget(0.02, seconds, np.inf)
    return annealing.estimate_by_annealing(np.random.default_rng(0), build_graph_density(graph), positions, budget)


def make_ferromagnet(variable_count, cardinality, coupling):
    """Return a fully connected Potts model, whose modes no Gibbs sweep can move between."""
    pairs = itertools.combinations(range(variable_count), 2)
    factors = [Factor(pair, coupling * np.eye(cardinality)) for pair in pairs]
    return FactorGraph.create(np.full(variable_count, cardinality), stack_factors(factors))


@pytest.mark.parametrize(
    ("options", "density_type"),
    [({"max_cardinality": 2, "max_arity": 2}, QuadraticDensity), ({"max_cardinality": 3}, TableDensity)],
)
@pytest.mark.parametrize("is_reversed", [False, True])
def test_kernel_preserves_the_tempered_mixture(options, density_type, is_reversed, make_random_graph):
    rng = np.random.default_rng(0)
    graph = make_random_graph(2, variable_count=5, zero_fraction=0, **options)
    density = build_graph_density(graph)
    assert type(density) is density_type
    log_probs = normalize_logits(2 * rng.normal(size=(graph.cardinalities.max(), 5, 3)), graph.cardinalities)
    q = ProductMixture(np.log([0.5, 0.3, 0.2]), log_probs, np.zeros(0), np.zeros(0), np.float32)
    states = np.argwhere(np.ones(graph.cardinalities))
    positions = states.astype(np.float32)
    np.testing.assert_allclose(density.log_prob(positions), graph.compute_log_prob(states), atol=1e-5)
    assert np.exp(q.log_prob(positions)).sum() == pytest.approx(1)
    tempered = TemperedDensity(q, density, 0.5)
    expected = np.exp(tempered.log_prob(positions))
    expected /= expected.sum()
    starts = positions[rng.choice(len(states), 50_000, p=expected)]
    ends = run_kernel(rng, GibbsKernel(is_reversed), tempered, starts, 3, adapt=False).position
    assert np.mean((ends != starts).any(axis=1)) > 0.3  # the identity would pass the next check
    counts = np.bincount(np.ravel_multi_index(ends.T.astype(int), graph.cardinalities), minlength=len(states))
    assert np.abs((counts - 50_000 * expected) / np.sqrt(50_000 * expected + 1)).max() < 4.5


@pytest.mark.parametrize("seed", range(2))
def test_hard_constraints_match_enumeration(seed, make_random_graph, enumerate_graph):
    graph, _ = prune_values(make_random_graph(seed, variable_count=11, zero_fraction=0.2))
    log_z, marginals = enumerate_graph(graph)
    result = anneal_graph(graph)
    assert result.failure is None
    assert abs(result.estimate.bridge.value - log_z) < 4 * result.estimate.bridge.se < 0.12
    assert result.elbo.lower < log_z
    samples = result.sample(np.random.default_rng(0), 4000).astype(int)
    assert np.isfinite(graph.compute_log_prob(samples)).all()
    np.testing.assert_allclose(Marginals.from_samples(samples, marginals.shape[1]).probabilities, marginals, atol=0.07)


@pytest.mark.parametrize(("variable_count", "cardinality"), [(14, 2), (9, 3)])
def test_q_has_a_component_for_each_symmetric_mode(variable_count, cardinality, enumerate_graph):
    graph = make_ferromagnet(variable_count, cardinality, 1.0)
    log_z, _ = enumerate_graph(graph)
    result = anneal_graph(graph)
    assert (result.failure, result.component_count) == (None, cardinality)
    assert result.estimate.bridge.value == pytest.approx(log_z, abs=0.02)
    assert result.elbo.value == pytest.approx(log_z, abs=0.05)


def test_q_that_lacks_a_mode_gives_no_estimate(monkeypatch):
    def build_one_mode(density, positions):
        log_probs = normalize_logits(np.array([[[0.0]] * 30, [[12.0]] * 30]), density.cardinalities)
        return ProductMixture(np.zeros(1), log_probs, np.zeros(0), np.zeros(0), density.dtype)

    def run_pilot_preferring_one_mode(estimator, annealer, *arguments):
        pilot = run_pilot(estimator, annealer, *arguments)
        return pilot._replace(weight_variance=float(annealer.base.logits.max() < 1), forward=None)

    run_pilot = annealing._Estimator.run_pilot
    monkeypatch.setattr(annealing, "match_moments", build_one_mode)
    monkeypatch.setattr(annealing, "train_mixture", lambda *arguments: None)
    monkeypatch.setattr(annealing._Estimator, "run_pilot", run_pilot_preferring_one_mode)
    result = anneal_graph(make_ferromagnet(30, 2, 1.0), seconds=0.3)
    assert result.failure is AnnealingFailure.DIRECTIONS_DISAGREE


def test_kernel_on_a_subset_of_values_preserves_the_target():
    rng = np.random.default_rng(0)
    table = 1.5 * rng.normal(size=(20, 3))

    def evaluate_factors(positions):
        return np.column_stack([np.zeros(len(positions)), table[*positions.T.astype(int)]])

    states = np.argwhere(np.ones(table.shape)).astype(float)
    density = ProgramDensity(FactorProgram(np.array(table.shape), [(), (0, 1)], evaluate_factors, None, 1, states))
    ends = run_kernel(rng, GibbsKernel(), density, np.zeros((4000, 2)), 40, adapt=False).position
    counts = np.bincount(np.ravel_multi_index(ends.T.astype(int), table.shape), minlength=table.size)
    expected = 4000 * np.exp(table.ravel()) / np.exp(table).sum()
    assert np.abs((counts - expected) / np.sqrt(expected + 1)).max() < 4


def test_standard_error_is_calibrated():
    rng = np.random.default_rng(0)
    estimates = [combine_directions(rng.normal(-0.5, 1, (16, 64)), rng.normal(0.5, 1, (16, 64))) for _ in range(200)]
    assert 0.7 < np.sqrt(np.mean([(each.bridge.value / each.bridge.se) ** 2 for each in estimates])) < 1.05
    assert sum(each.find_failure([]) is not None for each in estimates) <= 2
    assert estimates[0].find_failure([Estimate(1.0, 0.1)]) is AnnealingFailure.MISSED_MASS
