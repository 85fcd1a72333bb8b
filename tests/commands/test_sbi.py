"""`ddre sbi` on a Gaussian simulator that fails more often at a high mean, whose posterior follows by quadrature."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy import special, stats

import ddre_cli
from ddre_cli.simulation import estimator, thresholds
from ddre_cli.simulation.posterior import fit_discriminator
from ddre_cli.sweeps.bayes_factors import compute_bayes_factors

PARAMETERS = {"mean": "Normal(0, 1)"}
GRID = np.linspace(-6, 6, 2001)


def simulate_with_failures(rng, mean):
    return np.nan if rng.random() < special.expit(2 * mean - 1) else {"y": rng.normal(mean)}


def compute_posterior(y):
    """Return log Z and the posterior mean."""
    log_joint = stats.norm.logpdf(GRID) + stats.norm.logpdf(y, GRID) + special.log_expit(1 - 2 * GRID)
    return special.logsumexp(log_joint) + np.log(GRID[1] - GRID[0]), special.softmax(log_joint) @ GRID


@pytest.fixture(scope="module")
def result():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(thresholds, "FIRST_CYCLE_STEPS", 300)
        patch.setattr(thresholds, "MAX_LARGE_TABLE_STEPS", 300)
        return ddre_cli.sbi(
            simulate_with_failures, parameters=PARAMETERS, observations={"y": [-1, 1]}, simulation_count=4000
        )


def test_posterior_and_log_z_account_for_failures(result):
    assert result.status == "ok" and result.coverage == pytest.approx(0.9, abs=0.06)
    assert result.failed_simulations == result.tables["simulations"]["y"].null_count() > 1000
    for y, row in zip([-1, 1], result.tables["observations"].rows(named=True)):
        log_z, mean = compute_posterior(y)
        assert abs(row["log_z"] - log_z) < 2.5 * row["log_z_se"] < 0.5
        assert result.tables["samples"].filter(observation=row["observation"])["mean"].mean() == pytest.approx(
            mean, abs=0.1
        )
    assert result.log_z == pytest.approx(result.tables["observations"]["log_z"].sum())


def test_saved_model_scores_and_samples(result, tmp_path):
    loaded = ddre_cli.load(result.save(tmp_path / "run", plots=False))
    scored = loaded.apply({"Y": [0.0, 15.0, np.nan]})
    assert list(scored["status"]) == ["ok", "unreliable", "unreliable"]
    assert (scored["log_z"][0], scored["mean_mean"][0]) == pytest.approx(compute_posterior(0), abs=0.15)
    assert scored["log_z"].null_count() == scored["mean_sd"].null_count() == 2
    assert loaded.sample(50).equals(result.sample(50))
    assert list(loaded.sample(2)["observation"]) == [0, 0, 1, 1]


def test_overconfident_posterior_is_unreliable(monkeypatch):
    def fit_overconfident_discriminator(terms):
        fit = fit_discriminator(terms)
        return replace(fit, weights=8 * fit.weights)

    monkeypatch.setattr(thresholds, "FIRST_CYCLE_STEPS", 300)
    monkeypatch.setattr(thresholds, "MAX_LARGE_TABLE_STEPS", 300)
    monkeypatch.setattr(estimator, "fit_discriminator", fit_overconfident_discriminator)
    with pytest.warns(ddre_cli.UnreliableResultWarning, match="calibrat"):
        result = ddre_cli.sbi(
            simulate_with_failures, parameters=PARAMETERS, observations={"y": [-1, 1]}, simulation_count=4000
        )
    assert result.status == "unreliable" and result.log_z is None and result.coverage < 0.8
    assert "unreliable_samples" in result.tables and "samples" not in result.tables


def test_learned_error_does_not_average_over_seeds():
    run = {"log_z": -3.0, "log_z_se": 0.2, "log_z_model_se": 0.19, "proper_prior": True, "observations.digest": "a"}
    models, _ = compute_bayes_factors({"first": [run] * 4, "second": [run | {"log_z": -5.0}] * 4})
    assert models["second"]["log_bayes_factor"] == -2
    assert models["second"]["log_bayes_factor_se"] == pytest.approx(0.19 * 2**0.5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.filter(pl.col("mean") < 1), "'mean' does not follow the stated prior"),
        (lambda table: table.drop("mean"), "no column 'mean'"),
        (lambda table: table.with_columns(runtime=1.5), "no column 'runtime'.*'ignore'"),
        (lambda table: table.head(300), "Only 300 of 300 simulations"),
    ],
)
def test_invalid_table_is_bad_input(rng, change, message):
    table = pl.DataFrame({"mean": rng.normal(size=2000), "y": rng.normal(size=2000)})
    with pytest.raises(ddre_cli.BadInput, match=message):
        ddre_cli.sbi(simulations=change(table), parameters=PARAMETERS, observations={"y": 0})


@pytest.mark.parametrize(
    ("prior", "message"),
    [("Flat()", "must be proper"), ("Bernoulli(0.5)", "must be continuous"), ("Norml(0, 1)", "^parameters.mean")],
)
def test_invalid_prior_is_bad_input(prior, message):
    with pytest.raises(ddre_cli.BadInput, match=message):
        ddre_cli.sbi(simulate_with_failures, parameters={"mean": prior}, observations={"y": 0})
