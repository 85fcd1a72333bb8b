"""A model whose prior is known only by samples."""

import numpy as np
import pytest
from scipy import special, stats

from ddre_cli.commands.elbo_runner import load_elbo_inputs
from ddre_cli.commands.evidence_validation import validate_evidence
from ddre_cli.commands.registry import resolve_config
from ddre_cli.errors import BadInput
from ddre_cli.numerics.statistics import Estimate
from ddre_cli.runtime.precision import use_job_settings
from ddre_cli.simulation import thresholds
from ddre_cli.targets.prior_samples import fit_sampled_variables
from ddre_cli.targets.sampled_variables import decode_sampled_variables


@pytest.fixture(scope="module")
def problem():
    """The prior is a ~ N(0, 1) and log b ~ N(a, 0.5), and the observation is 0.5 ~ N(log b, 1)."""
    rng = np.random.default_rng(0)
    a = rng.normal(size=4000)
    columns = {"lp__": -(a**2), "a": a, "b": rng.lognormal(a, 0.5), "cubed": a**3, "label": np.arange(4000) % 3}
    samples = {name: values.tolist() for name, values in columns.items()}
    target = {"type": "model", "prior_samples": samples, "data": {"y": 0.5}, "observed": {"y": "Normal(log(b), 1)"}}
    with pytest.MonkeyPatch.context() as patch, use_job_settings():
        patch.setattr(thresholds, "FIRST_CYCLE_STEPS", 300)
        patch.setattr(thresholds, "MAX_LARGE_TABLE_STEPS", 300)
        return load_elbo_inputs(resolve_config({"target": target}, "test", "elbo")).problem


def test_log_z_is_within_the_stated_error(problem, rng):
    axis = np.linspace(-6, 6, 121)
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    with use_job_settings():
        log_probs = problem.density.log_prob(grid)
        log_z = Estimate(special.logsumexp(log_probs) + 2 * np.log(0.1), 1e-4)
        samples = rng.choice(grid, 1000, p=special.softmax(log_probs))
        valid = validate_evidence(problem, np.zeros(0), samples, None, log_z, log_z.lower)
        conflicting = validate_evidence(problem, np.zeros(0), samples + 5, None, log_z, log_z.lower)
    assert problem.variables.names == ["a", "b"] and "'cubed', 'label'" in problem.sampled_variables.warning
    assert abs(log_z.value - stats.norm.logpdf(0.5, 0, 1.5)) < 2 * valid.log_z.se < 0.2
    assert valid.log_z.se > valid.prior_se > 0.005
    assert conflicting.log_z is None and "almost no rows" in conflicting.message


def test_decoded_prior_samples_the_joint_distribution(problem, rng):
    with use_job_settings():
        a, b = decode_sampled_variables(*problem.sampled_variables.encode()).sample(rng, 2000).T
    assert stats.kstest(a, "norm").statistic < 0.05
    assert stats.kstest(2 * (np.log(b) - a), "norm").statistic < 0.05


@pytest.mark.parametrize(
    ("make_columns", "message"),
    [
        (lambda x: {"a": x[:100]}, "at least 500 rows"),
        (lambda x: {"a": x.round()}, "'a' is constant or discrete"),
        (lambda x: {"a[0]": x, "a[1]": 1 - x}, "'a' is a function of the other columns"),
        (lambda x: {"a": x, "weight": x**2}, "looks like weights"),
        (lambda x: {"c": x}, "uses none of its columns"),
    ],
)
def test_invalid_samples_are_bad_input(rng, make_columns, message):
    with pytest.raises(BadInput, match=message):
        fit_sampled_variables(rng, make_columns(rng.normal(size=600)), {"a"})
