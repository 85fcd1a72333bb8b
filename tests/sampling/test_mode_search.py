from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from ddre_cli.sampling.budget import plan_budget
from ddre_cli.sampling.laplace import fit_laplace_approximation
from ddre_cli.sampling.lbfgs import maximize_lbfgs
from ddre_cli.sampling.mode_screening import scan_coordinates
from ddre_cli.sampling.mode_search import find_modes


def test_lbfgs_reaches_mode_of_ill_conditioned_density(rng, make_density):
    scales = np.array([0.1, 0.5, 1, 3])
    density = make_density(lambda x: -jnp.sum(jnp.cosh((x - 2) / scales) - 1), 4)
    position, log_prob = maximize_lbfgs(density, 2 + 2 * scales * rng.standard_normal((32, 4)), np.eye(4))
    assert np.median(np.abs(position - 2) / scales) < 0.01
    assert np.mean(log_prob > -0.01) > 0.9
    assert log_prob == pytest.approx(density.log_prob(position))


def test_laplace_approximation_of_gaussian_is_exact(make_density):
    mean = np.array([300.0, -2])
    covariance = np.array([[1e4, 0.9], [0.9, 1e-4]])
    precision = np.linalg.inv(covariance)
    mode = fit_laplace_approximation(
        make_density(lambda x: 7 - (x - mean) @ precision @ (x - mean) / 2, 2), np.zeros(2)
    )
    assert mode.is_regular
    assert mode.position == pytest.approx(mean)
    assert mode.axes @ mode.axes.T == pytest.approx(covariance)
    assert mode.log_mass == pytest.approx(7 + np.linalg.slogdet(covariance)[1] / 2)


def test_laplace_approximation_on_ridge_is_irregular(make_density):
    assert not fit_laplace_approximation(make_density(lambda x: -(jnp.sum(x) ** 2), 2), np.ones(2)).is_regular


def test_mode_search_weights_modes_by_mass(rng, make_density):
    density = make_density(lambda x: jnp.logaddexp(-((x[0] - 20) ** 2) / 18, -((x[0] + 10) ** 2) / 2), 1)
    result = find_modes(rng, density, plan_budget(density))
    mixture = result.laplace.mixture
    assert result.is_complete
    assert mixture.means[:, 0] == pytest.approx([20, -10], abs=0.05)
    assert np.exp(mixture.log_weights) == pytest.approx([0.75, 0.25], abs=1e-3)


def test_scan_finds_narrow_period_beside_wide_decoy(rng, make_density):
    t = rng.uniform(0, 300, 40)
    y = 3 * np.sin(2.1 * t) + 2 * np.sin(0.02 * t)
    density = make_density(lambda x: -jnp.sum((y - x[1] * jnp.sin(jnp.exp(x[0] - 2) * t)) ** 2) - x @ x / 2, 2)
    budget = plan_budget(density)
    scan = scan_coordinates(density, np.array([2 + np.log(0.02), 2]), np.array([0.01, 0.1]), budget)
    best = scan.starts[density.log_prob(scan.starts).argmax()]
    assert scan.is_resolved
    assert np.exp(best[0] - 2) == pytest.approx(2.1, abs=0.002)
    assert not scan_coordinates(density, best, np.array([1e-4, 0.1]), budget._replace(max_scan_count=256)).is_resolved


def test_screening_finds_spike_in_prior(rng, make_density):
    def compute_log_prob(x):
        return jnp.logaddexp(-x @ x / 2, -jnp.sum((x - 0.7) ** 2) / (2 * 0.005**2) - 2 * np.log(0.005))

    density = replace(make_density(compute_log_prob, 2), is_unscaled=np.zeros(2, bool))
    result = find_modes(rng, density, plan_budget(density))
    assert result.log_mass == pytest.approx(np.log(4 * np.pi), abs=0.01)
