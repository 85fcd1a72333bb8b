import numpy as np
import pytest

from ddre_cli.commands.evidence_validation import validate_evidence
from ddre_cli.config.elbo import ElboConfig
from ddre_cli.config.validation import validate_config
from ddre_cli.numerics.statistics import Estimate
from ddre_cli.runtime.precision import use_float64
from ddre_cli.targets.factory import build_problem
from ddre_cli.targets.model_data import read_conditioning_values


def validate_samples(target, samples, log_z=-1.0):
    with use_float64():
        problem = build_problem(
            validate_config(ElboConfig, {"target": target}, "test").target, read_conditioning_values(None)
        )
        estimate = Estimate(log_z, 0.005)
        return validate_evidence(
            problem, np.zeros(0), samples.reshape(len(samples), -1), estimate, estimate, estimate.lower
        )


def make_density(log_density):
    return {"type": "density", "variables": {"x": {}}, "log_density": log_density}


def make_model(prior, likelihood):
    return {"type": "model", "parameters": {"x": prior}, "observed": {"y": likelihood}, "data": {"y": 0}}


@pytest.mark.parametrize("target", [make_density("-(x ** (2 / 3))"), make_model("Normal(0, 1)", "Poisson(sqrt(x))")])
def test_nan_region_that_truncates_the_mass_withholds_log_z(rng, target):
    result = validate_samples(target, rng.exponential(size=1000))
    assert result.log_z is None and "NaN" in result.message
    assert result.log_z_lower == pytest.approx(-1, abs=0.02)


def test_nan_region_beyond_a_vanishing_density_is_reported(rng):
    result = validate_samples(make_density("log(x) - x"), rng.gamma(2, size=1000))
    assert result.log_z.value == -1 and "NaN" in result.message


def test_explicit_zero_density_is_valid(rng):
    result = validate_samples(make_density("where((x > 0) & (x < 50), -x, -inf)"), rng.exponential(size=1000))
    assert (result.log_z.value, result.message) == (-1, None)


@pytest.mark.parametrize(("likelihood", "is_valid"), [("Poisson(x)", False), ("Normal(x, 0.01)", True)])
def test_positive_log_z_of_counts_is_not_reported_as_bound(rng, likelihood, is_valid):
    result = validate_samples(make_model("Exponential(1)", likelihood), rng.normal(size=1000), log_z=3.0)
    assert (result.log_z is not None, result.elbo is not None, np.isfinite(result.log_z_lower)) == (is_valid,) * 3


@pytest.mark.parametrize(("likelihood", "is_valid"), [("Poisson(x)", True), ("Normal(log(x), 100)", False)])
def test_saturated_value_is_valid_only_if_the_likelihood_is_unaffected(rng, likelihood, is_valid):
    result = validate_samples(make_model("Gamma(0.001, 0.001)", likelihood), -rng.exponential(1000, size=1000))
    assert (result.log_z is not None, np.isfinite(result.log_z_lower)) == (is_valid,) * 2


@pytest.mark.parametrize(("log_z", "is_valid"), [(-0.925, True), (-5.5, False)])
def test_mass_missed_in_the_funnel_of_a_vague_scale_withholds_log_z(rng, log_z, is_valid):
    """The scale is nearly always 0, so log Z is close to log N(0 | 0, 1) = -0.919."""
    target = make_model("Normal(0, scale)", "Normal(x, 1)")
    target["parameters"]["scale"] = "Gamma(0.001, 0.001)"
    result = validate_samples(target, rng.normal(size=(1000, 2)), log_z)
    assert (result.log_z is not None) == is_valid
    assert result.log_z_lower == pytest.approx(log_z, abs=0.02)
