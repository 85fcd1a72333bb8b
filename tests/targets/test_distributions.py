"""The built-in distributions, whose densities and samplers must agree."""

import numpy as np
import pytest
from scipy import integrate

from ddre_cli.config.commands import SourceChoice
from ddre_cli.config.validation import validate_config
from ddre_cli.targets.distributions import build_distribution


@pytest.mark.parametrize(
    "config",
    [
        {"type": "normal", "cov": [[1, 0.5], [0.5, 2]]},
        {"type": "student_t", "loc": [1, 0], "df": 9},
        {"type": "laplace", "dim": 2},
        {"type": "uniform", "low": [-2.05, -1.05], "high": 3.05},
        {"type": "banana", "curvature": 0.5},
        {"type": "funnel", "scale": 0.7},
        {
            "type": "mixture",
            "weights": [1, 3],
            "components": [{"type": "normal", "loc": [2, 0]}, {"type": "banana", "curvature": 0.2}],
        },
    ],
    ids=lambda config: config["type"],
)
def test_density_is_normalized_and_matches_samples(rng, config):
    distribution = build_distribution(validate_config(SourceChoice, {"source": config}, "").source)
    axis = np.linspace(-20, 20, 401)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1)
    density = np.exp(distribution.log_density(grid))
    moments = [
        integrate.trapezoid(integrate.trapezoid(density * integrand, axis), axis)
        for integrand in (1, *np.moveaxis(np.cos(grid - 0.5), -1, 0))
    ]
    assert moments == pytest.approx([1, *np.cos(distribution.sample(rng, 100_000) - 0.5).mean(axis=0)], abs=0.01)
