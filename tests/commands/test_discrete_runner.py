"""`elbo` on discrete targets: metrics, tables, plots and the saved model."""

import itertools

import numpy as np
import polars as pl
import pytest
from scipy import special, stats

import ddre_cli
from ddre_cli.errors import BadInput
from ddre_cli.report.plot_utils import render_plot

ISING = {
    "type": "density",
    "variables": {"s": {"shape": [4, 4], "values": [1, -1]}},
    "log_density": "beta * sum(s * roll(s, 1, 0) + s * roll(s, 1, 1)) + 0.1 * sum(s)",
}


def enumerate_ising(beta):
    """Return log Z and the probability that a spin is 1."""
    s = np.array(list(itertools.product([-1, 1], repeat=16))).reshape(-1, 4, 4)
    log_probs = (beta * s * (np.roll(s, 1, 1) + np.roll(s, 1, 2)) + 0.1 * s).sum(axis=(1, 2))
    return special.logsumexp(log_probs), special.softmax(log_probs) @ (s[:, 0, 0] == 1)


def test_given_rows_are_summed_sampled_and_applied(tmp_path):
    result = ddre_cli.elbo(ISING, given={"beta": [0.1, 0.4]}, sample_count=10)
    log_z, probabilities = zip(*map(enumerate_ising, (0.1, 0.4)))
    conditional = result.tables["conditional"]
    for name in ("log_z", "elbo", "log_z_upper"):
        assert conditional[name].to_list() == pytest.approx(log_z)
    assert conditional["log_z_se"].to_list() == [0, 0]
    marginals = result.tables["marginals"].filter(variable="s[2,1]", value=1)
    assert marginals.select("beta", "probability", "probability_se").rows() == [
        pytest.approx((beta, probability, 0)) for beta, probability in zip((0.1, 0.4), probabilities)
    ]
    assert result.tables["samples"].shape == (20, 17)
    plots = {plot.name: plot for plot in result.build_plots()}
    assert {"probabilities", "lattice"} < set(plots)
    assert render_plot(plots["lattice"]).startswith(b"\x89PNG")

    result.save(tmp_path / "run", plots=False)
    run = ddre_cli.load(tmp_path / "run")
    means = run.sample(3000).group_by("beta", maintain_order=True).agg(pl.col("s[0,0]").mean())["s[0,0]"]
    assert means.to_list() == pytest.approx(2 * np.array(probabilities) - 1, abs=0.07)
    assert run.apply({"beta": [0.25, None]})["log_z"].to_list() == [pytest.approx(enumerate_ising(0.25)[0]), None]


def test_uai_run_is_sampled_until_its_file_changes(tmp_path):
    model = tmp_path / "m.uai"
    model.write_text("BAYES 2 2 3 2 1 0 2 0 1  2 0.25 0.75  6 0.2 0.3 0.5 0.6 0.3 0.1")
    evidence = tmp_path / "m.evid"
    evidence.write_text("1 1 2")
    result = ddre_cli.elbo({"type": "uai", "path": model, "evidence": evidence})
    assert (result.log_z, result.log_z_se) == (pytest.approx(np.log(0.2)), 0)
    assert result.tables["marginals"]["probability"].to_list() == pytest.approx([0.625, 0.375, 0, 0, 1])
    assert result.tables["variables"]["mean"].to_list() == pytest.approx([0.375, 2])
    result.save(tmp_path / "run", plots=False)
    assert ddre_cli.load(tmp_path / "run").sample(4000).mean().row(0) == pytest.approx((0.375, 2), abs=0.03)
    evidence.write_text("0")
    with pytest.raises(BadInput, match="has changed"):
        ddre_cli.load(tmp_path / "run").sample(1)


def test_variable_selection_matches_enumeration():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(12, 7))
    y = x[:, :2] @ [1.5, -0.8] + rng.normal(size=12)
    target = {
        "type": "model",
        "parameters": {"g": {"prior": "Bernoulli(0.5)", "shape": [7]}, "b": {"prior": "Normal(0, 3)", "shape": [7]}},
        "observed": {"y": "Normal(X @ (g * b), 1)"},
    }
    subsets = np.array(list(itertools.product([0, 1], repeat=7)))
    log_probs = [stats.multivariate_normal.logpdf(y, cov=np.eye(12) + 9 * (x * g) @ x.T) for g in subsets]
    log_z = special.logsumexp(log_probs) - 7 * np.log(2)
    result = ddre_cli.elbo(target, data={"X": x, "y": y}, target_se=0.025, sample_count=1000)
    assert abs(result.log_z - log_z) < 4 * result.log_z_se < 0.15
    assert result.elbo < log_z
    assert result.metrics["proper_prior"]  # with the next, what a Bayes factor requires
    assert result.metrics["observations"]["count"] == 12
    inclusion = result.tables["marginals"].filter(value=1)["probability"]
    np.testing.assert_allclose(inclusion, special.softmax(log_probs) @ subsets, atol=0.06)
    excluded = result.tables["samples"].filter(pl.col("g[6]") == 0)["b[6]"]
    assert excluded.std() == pytest.approx(3, abs=0.4)


@pytest.mark.filterwarnings("ignore:log Z can't be given")
def test_improper_density_has_no_estimate_and_no_samples():
    log_density = "-(t[0] + 2 * t[1]) ** 2 - sin(sum(s))"
    variables = {"s": {"shape": [20], "values": [0, 1]}, "t": {"shape": [2]}}
    result = ddre_cli.elbo({"type": "density", "variables": variables, "log_density": log_density})
    assert (result.log_z, result.metrics["status"], dict(result.tables)) == (None, "unreliable", {})
    assert "improper" in result.metrics["warnings"][0]


@pytest.mark.parametrize(
    ("variable", "log_density", "options", "message"),
    [
        ({"shape": [20_001], "values": [0, 1]}, "sum(s)", {}, "discrete variables, with 's': .* 20,000"),
        ({"shape": [2_000], "values": list(range(501))}, "sum(s)", {}, "number of values of one: .* 1,000,000"),
        ({"shape": [13], "values": [0, 1]}, "sum(s)", {"family": "flow"}, "Use family: auto"),
        ({"shape": [13], "values": [0, 1]}, "sum(log(s - 0.5))", {}, "NaN"),
    ],
)
def test_invalid_target_is_refused(variable, log_density, options, message):
    with pytest.raises(BadInput, match=message):
        ddre_cli.elbo({"type": "density", "variables": {"s": variable}, "log_density": log_density}, **options)
