import itertools

import numpy as np
import pytest
from scipy import special

from ddre_cli.discrete.factor_graph import Factor, FactorGraph, stack_factors
from ddre_cli.runtime.precision import use_job_settings


@pytest.fixture(autouse=True)
def _use_job_settings():
    with use_job_settings():
        yield


@pytest.fixture
def make_random_graph():
    def make_graph(seed, *, variable_count=9, max_cardinality=3, max_arity=3, zero_fraction=0.1):
        rng = np.random.default_rng(seed)
        cardinalities = rng.integers(1 if max_cardinality > 2 else 2, max_cardinality + 1, variable_count)
        factors = []
        for arity in rng.integers(1, max_arity + 1, 2 * variable_count):
            scope = rng.choice(variable_count, arity, replace=False)
            table = rng.normal(size=cardinalities[scope])
            is_zero = rng.random(table.shape) < zero_fraction
            is_zero[(-1,) * arity] = False  # so that one state is always possible
            factors.append(Factor(tuple(scope), np.where(is_zero, -np.inf, table)))
        return FactorGraph.create(cardinalities, stack_factors(factors), 0.7)

    return make_graph


@pytest.fixture
def enumerate_graph():
    def compute_log_z_and_marginals(graph):
        states = np.array(list(itertools.product(*map(range, graph.cardinalities))))
        log_probs = graph.compute_log_prob(states)
        probabilities = special.softmax(log_probs)
        marginals = [np.bincount(column, probabilities, graph.cardinalities.max()) for column in states.T]
        return special.logsumexp(log_probs), np.array(marginals)

    return compute_log_z_and_marginals
