"""Exact sums, bounds and bounded importance sampling, against enumeration."""

import jax
import numpy as np
import pytest

from ddre_cli.discrete import thresholds
from ddre_cli.discrete.batched_elimination import plan_batched_elimination
from ddre_cli.discrete.factor_graph import Factor, FactorGraph, split_factors, stack_factors
from ddre_cli.discrete.mini_buckets import BoundedImportanceSum, MiniBuckets
from ddre_cli.discrete.ordering import color_variables, find_elimination_order
from ddre_cli.discrete.solver import Marginals, solve_discrete
from ddre_cli.discrete.work_budget import StoppingRule
from ddre_cli.errors import BadInput


def count_frequencies(states, graph):
    return Marginals.from_samples(np.asarray(states, int), graph.cardinalities.max()).probabilities


def solve_graph(graph):
    return solve_discrete(np.random.default_rng(0), graph, StoppingRule())


@pytest.mark.parametrize("seed", range(8))
def test_exact_sum_matches_enumeration(seed, make_random_graph, enumerate_graph):
    graph = make_random_graph(seed)
    log_z, marginals = enumerate_graph(graph)
    solution = solve_graph(graph)
    assert solution.log_z == solution.elbo == (pytest.approx(log_z, abs=1e-10), 0)
    np.testing.assert_allclose(solution.compute_marginals().probabilities, marginals, atol=1e-10)
    samples = solution.sample(np.random.default_rng(0), 4000)
    assert np.isfinite(graph.compute_log_prob(samples)).all()
    np.testing.assert_allclose(count_frequencies(samples, graph), marginals, atol=0.035)


def test_blocks_and_checkpoints_give_the_same_distribution(monkeypatch, make_random_graph, enumerate_graph):
    monkeypatch.setattr(thresholds, "BLOCK_ENTRIES", 4)
    monkeypatch.setattr(thresholds, "MAX_STORED_ENTRIES", 20)
    graph = make_random_graph(1, variable_count=12, max_cardinality=2, zero_fraction=0)
    log_z, marginals = enumerate_graph(graph)
    solution = solve_graph(graph)
    assert solution.log_z.value == pytest.approx(log_z, abs=1e-10)
    assert solution.compute_marginals() is None
    for seed in (0, 1):  # the second pass starts from the same checkpoints
        samples = solution.sample(np.random.default_rng(seed), 4000)
        np.testing.assert_allclose(count_frequencies(samples, graph), marginals, atol=0.035)


@pytest.mark.parametrize("seed", range(1, 5))
def test_mini_buckets_bound_log_z_and_their_weights(seed, make_random_graph, enumerate_graph):
    graph = make_random_graph(seed, variable_count=11, zero_fraction=0.05)
    log_z, marginals = enumerate_graph(graph)
    rng = np.random.default_rng(0)
    proposal = MiniBuckets(graph, range(11), max_entries=8)
    result = BoundedImportanceSum(proposal, proposal.sample(rng, 40_000))
    assert log_z + 0.05 < proposal.log_upper_bound
    assert result.weighted.log_weights.max() <= proposal.log_upper_bound + 1e-5
    assert abs(result.log_z.value - log_z) < 4 * result.log_z.se < 0.06
    np.testing.assert_allclose(count_frequencies(result.sample(rng, 30_000), graph), marginals, atol=0.025)
    assert MiniBuckets(graph, range(11), max_entries=3**11).log_upper_bound == pytest.approx(log_z)


def test_batched_elimination_matches_enumeration(make_random_graph, enumerate_graph):
    graph = make_random_graph(3, variable_count=6, max_arity=2, zero_fraction=0)
    factors = [*graph.iter_factors(), *(Factor((i,), np.zeros(size)) for i, size in enumerate(graph.cardinalities))]
    plan = plan_batched_elimination(graph.cardinalities, [factor.scope for factor in factors])
    entries = np.concatenate([factor.table.ravel() for factor in factors])
    log_z, marginals = enumerate_graph(graph)
    assert jax.jit(plan.compute_log_sum)(entries) + graph.log_constant == pytest.approx(log_z)
    samples = jax.jit(jax.vmap(plan.sample_state, (0, None)))(jax.random.split(jax.random.key(0), 4000), entries)
    np.testing.assert_allclose(count_frequencies(samples, graph), marginals, atol=0.035)


def test_chain_takes_logarithmically_many_steps():
    plan = plan_batched_elimination(np.full(1000, 3), [(index, index + 1) for index in range(999)])
    assert len(plan.steps) < 30


def test_shuffled_grid_gets_an_order_of_its_width():
    labels = np.random.default_rng(0).permutation(18 * 18).reshape(18, 18)
    scopes = [
        pair for grid in (labels, labels.T) for pair in zip(grid[:-1].ravel().tolist(), grid[1:].ravel().tolist())
    ]
    assert find_elimination_order(np.full(324, 2), scopes).max_message_entries <= 2**19
    colors = color_variables(324, scopes)
    assert all(colors[first] != colors[second] for first, second in scopes)


def test_additive_table_is_split():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(2, 3, 1)) + rng.normal(size=(1, 3, 4))
    graph = split_factors(FactorGraph.create(np.array([2, 3, 4]), stack_factors([Factor((0, 1, 2), table)])))
    assert sorted(scope for scope in graph.list_scopes() if len(scope) > 1) == [[0, 1], [1, 2]]
    np.testing.assert_allclose(graph.compute_log_prob(np.argwhere(np.ones((2, 3, 4)))), table.ravel())


def test_undefined_entry_is_refused_unless_it_is_impossible():
    undefined = Factor((0, 1), np.array([[0, np.nan], [0, 0]]))
    guard = Factor((1, 0), np.array([[0, 0], [-np.inf, 0]]))
    graph = FactorGraph.create(np.array([2, 2]), stack_factors([undefined, guard]))
    assert solve_graph(graph).log_z.value == pytest.approx(np.log(3))
    with pytest.raises(BadInput, match="NaN"):
        solve_graph(FactorGraph.create(np.array([2, 2]), stack_factors([undefined])))


def test_unsatisfiable_constraints_are_refused():
    factors = [Factor(scope, np.where(np.eye(2), -np.inf, 0)) for scope in [(0, 1), (1, 2), (0, 2)]]
    with pytest.raises(BadInput, match="every state has zero density"):
        solve_graph(FactorGraph.create(np.full(3, 2), stack_factors(factors)))
