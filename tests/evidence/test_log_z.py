import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import ddre_cli
from ddre_cli.config.yaml_loader import list_examples, read_config
from ddre_cli.plugins import FAMILIES

HALF_LOG_TWO_PI = np.log(2 * np.pi) / 2


def estimate_density(log_density, **variables):
    return ddre_cli.elbo({"type": "density", "variables": variables, "log_density": log_density})


def assert_log_z(result, expected):
    assert result.status == "ok"
    assert abs(result.log_z - expected) < min(4 * result.log_z_se + 1e-3, 0.03)
    assert result.elbo < expected + 4 * result.elbo_se + 1e-6


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"implicit"}))
def test_elbo_and_log_z_of_conjugate_model(family):
    x = np.array([0.0, 1, 2, 3])
    y = np.array([-0.4, 1.3, 1.7, 4.4])
    target = {
        "type": "model",
        "parameters": {"a": "Normal(0, 2)", "b": "Normal(0, 2)"},
        "observed": {"y": "Normal(a + b * x, 1)"},
    }
    result = ddre_cli.elbo(target, data={"x": x, "y": y}, family=family)
    expected = stats.multivariate_normal(cov=4 + 4 * np.outer(x, x) + np.eye(4)).logpdf(y)
    precision = np.array([[4.25, 6], [6, 14.25]])
    expected_kl = np.log(np.diag(precision).prod() / np.linalg.det(precision)) / 2 if family == "mean_field" else 0
    assert_log_z(result, expected)
    assert result.elbo == pytest.approx(expected - expected_kl, abs=0.04 if expected_kl else 0.015)
    mean = np.linalg.solve(precision, [y.sum(), x @ y])
    for samples in (result.tables["samples"], result.sample(4000)):
        assert samples.mean().row(0) == pytest.approx(mean, abs=0.06)


@pytest.mark.parametrize(
    ("log_density", "expected"),
    [
        ("-0.5 * x ** 2 - 1e9", HALF_LOG_TWO_PI - 1e9),
        ("-0.5 * ((x - 4e4) / 1e-3) ** 2", HALF_LOG_TWO_PI + np.log(1e-3)),
        ("log(maximum(x - 1, 0)) - x", -1),
        ("-log1p(x ** 2)", np.log(np.pi)),
        ("logaddexp(-0.5 * (x - 60) ** 2, -0.5 * ((x + 25) / 0.1) ** 2)", HALF_LOG_TWO_PI + np.log(1.1)),
    ],
    ids=["offset", "narrow and far", "zero region", "heavy tails", "distant modes"],
)
def test_log_z_of_ill_conditioned_density(log_density, expected):
    assert_log_z(estimate_density(log_density, x={}), expected)


def test_log_z_of_piecewise_constant_density():
    assert_log_z(
        estimate_density("where(sum(x ** 2) < 1, log(20), 0)", x={"shape": 2, "lower": -2, "upper": 2}),
        np.log(16 + 19 * np.pi),
    )


def test_log_z_centered_eight_schools():
    result = ddre_cli.elbo(read_config(list_examples()["eight_schools.yaml"])["target"])
    assert_log_z(result, -31.311347)
    assert (result.tables["samples"]["tau"] < 0.5).mean() == pytest.approx(0.1, abs=0.03)


def test_log_z_of_funnel_with_scale_in_last_coordinate():
    result = ddre_cli.elbo(lambda x: -(x[9] ** 2) / 8 - 4.5 * x[9] - jnp.sum(x[:9] ** 2) * jnp.exp(-x[9]) / 2, dim=10)
    assert_log_z(result, 10 * HALF_LOG_TWO_PI + np.log(2))


@pytest.mark.parametrize(
    ("log_density", "variable"),
    [
        ("-0.5 * x[0] ** 2", {"shape": 2}),
        ("-0.5 * (x[0] + x[1]) ** 2", {"shape": 2}),
        ("-log(x)", {"lower": 0, "upper": 1}),
        ("-softplus(x)", {}),
        ("where(x > 1, inf, -0.5 * x ** 2)", {}),
    ],
)
def test_improper_density_withholds_log_z(log_density, variable):
    result = estimate_density(log_density, x=variable)
    assert (result.status, result.log_z) == ("unreliable", None) and result.warnings


def test_discrete_variables_are_marginalized_and_sampled():
    result = estimate_density("-0.5 * (x - sum(k)) ** 2 + sum(k)", x={}, k={"shape": 2, "values": [0, 1, 2]})
    assert_log_z(result, HALF_LOG_TWO_PI + 2 * special.logsumexp([0, 1, 2]))
    assert result.sample(4000)["k[1]"].mean() == pytest.approx(special.softmax([0, 1, 2]) @ [0, 1, 2], abs=0.05)


def test_diverged_training_keeps_valid_elbo():
    result = ddre_cli.elbo({"type": "laplace", "dim": 2}, family="mixture", train={"learning_rate": 1e6})
    assert_log_z(result, 0)
    assert -0.05 < result.elbo < 0 and "learning_rate" in result.warnings[0]
