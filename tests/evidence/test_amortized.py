import numpy as np
import pytest
from scipy import stats

import ddre_cli

MODEL = {
    "type": "model",
    "parameters": {"x": {"prior": "Normal(0, 1)", "shape": [2]}},
    "observed": {"y": "Normal(sum(x), 1)"},
}


def compute_exact_log_z(y):
    return stats.norm(0, 3**0.5).logpdf(y)


def test_amortized_flow_estimates_log_z_at_fitted_and_new_rows(tmp_path):
    result = ddre_cli.elbo(MODEL, given={"y": [-3, 0, 4]}, train={"steps": 500})
    rows = result.tables["conditional"]
    assert rows["log_z"].to_list() == pytest.approx(compute_exact_log_z([-3, 0, 4]), abs=0.02)
    assert "log_z" not in result.metrics
    assert rows["elbo"].to_list() == pytest.approx(compute_exact_log_z([-3, 0, 4]), abs=0.02)

    loaded = ddre_cli.load(result.save(tmp_path / "run"))
    applied = loaded.apply({"y": [1.5, 40, np.nan]})
    assert applied["status"].to_list() == ["ok", "unreliable", "unreliable"]
    assert applied["log_z"].to_list() == [pytest.approx(compute_exact_log_z(1.5), abs=0.02), None, None]
    assert applied["log_z_lower"][1] < compute_exact_log_z(40)
    assert loaded.apply({"y": [1.5]})["log_z"][0] == applied["log_z"][0]


@pytest.mark.parametrize("contrast", ["adaptive", "prior", "joint"])
def test_implicit_q_matches_posterior_moments(contrast):
    train = {"steps": 600, "learning_rate": 0.003, "hidden": [16], "batch_size": 64 if contrast == "adaptive" else 384}
    result = ddre_cli.elbo(MODEL, given={"y": [-3, 0, 4]}, family="implicit", contrast=contrast, train=train)
    samples = result.sample(5000).filter(y=4).drop("y").to_numpy()
    assert samples.mean(axis=0) == pytest.approx([4 / 3] * 2, abs=0.1)
    assert np.cov(samples.T) == pytest.approx(np.eye(2) - 1 / 3, abs=0.1)
    assert result.tables["conditional"]["elbo_estimate"].to_list() == pytest.approx(
        compute_exact_log_z([-3, 0, 4]), abs=0.08
    )


def test_adversarial_collapse_is_restarted_and_reported():
    train = {"steps": 50, "learning_rate": 3, "hidden": [16], "batch_size": 64}
    result = ddre_cli.elbo(MODEL, given={"y": [-3, 0, 4]}, family="implicit", train=train)
    assert result.restarts == 2 and "below a flow" in result.warnings[0]
    assert result.tables["conditional"]["log_z"].to_list() == pytest.approx(compute_exact_log_z([-3, 0, 4]), abs=0.02)


@pytest.mark.parametrize(
    ("second_mode", "second_mass"), [("-(x - 50) ** 2 / 2", (2 * np.pi) ** 0.5), ("-abs(x - 50)", 2)]
)
def test_mode_that_exists_at_one_row_is_counted(second_mode, second_mass):
    log_density = f"logaddexp(-x ** 2 / 2, {second_mode} - 1e5 * (y - 0.3) ** 2)"
    target = {"type": "density", "variables": {"x": {}}, "log_density": log_density}
    result = ddre_cli.elbo(target, given={"y": [0, 1]}, train={"steps": 100})
    expected = np.log((2 * np.pi) ** 0.5 + np.array([second_mass, 0]))
    assert result.apply({"y": [0.3, 0.5]})["log_z"].to_list() == pytest.approx(expected, abs=0.03)
