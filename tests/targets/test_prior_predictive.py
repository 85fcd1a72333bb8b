"""The reference samples of the prior contrast, which must follow the log density that comes with them."""

import numpy as np
import numpyro
import pytest
from numpyro import distributions as dist

from ddre_cli.targets.factory import build_numpyro_problem
from ddre_cli.targets.model_data import read_conditioning_values
from ddre_cli.targets.prior_predictive import build_reference, check_contrast


@pytest.mark.parametrize(
    ("likelihood", "observation"),
    [(dist.LogNormal(3.0, 0.5), 20.0), (dist.Normal(np.array([2.0]), 0.5).to_event(1), [0.0])],
)
def test_prior_reference_with_obs_mask_matches_its_log_density(rng, likelihood, observation):
    def model():
        with numpyro.plate("rows", 2):
            numpyro.sample("y", likelihood, obs=np.array([observation] * 2), obs_mask=np.array([True, False]))

    problem = build_numpyro_problem(model, {}, "model")
    conditioning = read_conditioning_values(None)
    check_contrast(problem, conditioning, "prior")
    reference = build_reference(rng, problem, conditioning, lambda count: np.zeros((count, 0)), "prior")

    axis = np.linspace(-6, 6, 201)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    masses = np.exp(reference.log_prob(grid, np.zeros((len(grid), 0)))) * (axis[1] - axis[0]) ** 2
    assert masses.sum() == pytest.approx(1, abs=1e-3)
    np.testing.assert_allclose(reference.x.mean(axis=0), masses @ grid, atol=0.03)
    np.testing.assert_allclose((reference.x**2).mean(axis=0), masses @ grid**2, rtol=0.05)
