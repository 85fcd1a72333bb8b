from dataclasses import replace

import jax.numpy as jnp
import numpy as np

from ddre_cli.sampling.budget import plan_budget
from ddre_cli.sampling.mode_search import find_modes


def test_batch_size_changes_neither_budget_nor_result(make_density):
    density = make_density(lambda x: -jnp.sum(x**2), 2)
    rebatched = replace(density, batch_size=density.batch_size // 4)
    assert plan_budget(rebatched) == plan_budget(density)
    first, second = (find_modes(np.random.default_rng(0), each, plan_budget(each)) for each in (density, rebatched))
    np.testing.assert_array_equal(first.initial_points, second.initial_points)
    np.testing.assert_allclose(first.laplace.mixture.whiteners, second.laplace.mixture.whiteners, atol=1e-9)


def test_budget_follows_cost_allowance(make_density):
    cheap = make_density(lambda x: -jnp.sum(x**2), 2)
    costly = make_density(lambda x: -jnp.sum((np.ones((100_000, 2)) @ x) ** 2), 2)
    assert plan_budget(costly).sample_count < plan_budget(cheap).sample_count
    assert (plan_budget(cheap).start_count, plan_budget(costly).start_count) == (1024, 256)
    assert plan_budget(costly, cost_allowance=10**10) == plan_budget(cheap)
