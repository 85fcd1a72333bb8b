"""Scaling, screening and the learned densities, against closed forms."""

import numpy as np
import pytest
from scipy import special, stats

from ddre_cli.runtime.precision import use_job_settings
from ddre_cli.simulation import thresholds
from ddre_cli.simulation.calibration import find_prior_mismatch, measure_calibration
from ddre_cli.simulation.critic import fit_critic, predict_log_ratios
from ddre_cli.simulation.density_training import fit_density
from ddre_cli.simulation.scaling import fit_scaling
from ddre_cli.simulation.screening import find_informative_outputs


def test_scaling_finds_lattices_bounds_and_logarithms(rng):
    size = 2000
    columns = (
        rng.normal(size=size),
        rng.lognormal(0, 2, size),
        5 * rng.poisson(30, size),
        rng.binomial(8, 0.5, size) / 8,
    )
    x = np.column_stack([*columns, rng.normal(size=size).clip(-1)])
    scaling = fit_scaling(x)
    assert scaling.step == pytest.approx([0, 0, 5, 1 / 8, 0])
    assert list(scaling.edges[:, 4]) == [-1, np.inf]
    assert stats.kstest(scaling.standardize(x)[:, 1], "norm").pvalue > 0.01
    assert scaling.unstandardize(scaling.standardize(x)) == pytest.approx(x)


def test_density_of_counts_and_censored_values(rng):
    def simulate(size):
        context = rng.normal(size=(size, 1))
        mean = context[:, 0]
        x = np.column_stack([rng.binomial(6, special.expit(mean)), rng.normal(mean).clip(0)])
        censored = np.where(x[:, 1] > 0, stats.norm.logpdf(x[:, 1], mean), stats.norm.logcdf(0, mean))
        return x, context, stats.binom.logpmf(x[:, 0], 6, special.expit(mean)) + censored

    with use_job_settings():
        density = fit_density(rng, *simulate(3000)[:2], 1, max_step_count=thresholds.FIRST_CYCLE_STEPS)
        x, context, expected = simulate(3000)
        errors = density.compute_member_log_probs(x, context)[0] - expected
    assert abs(errors.mean()) < 0.03 and np.abs(errors).mean() < 0.15


def test_screening_keeps_outputs_that_matter_only_jointly(rng):
    parameters = rng.uniform(-0.9, 0.9, (4000, 2))
    outputs = rng.standard_t(3, (4000, 30))
    outputs[:, 0] = parameters[:, 0] + outputs[:, 1]  # column 1 is the noise of column 0
    first, second = rng.normal(size=(2, 4000))
    outputs[:, 2] = first
    outputs[:, 3] = parameters[:, 1] * first + np.sqrt(1 - parameters[:, 1] ** 2) * second
    assert list(np.flatnonzero(find_informative_outputs(parameters, outputs))) == [0, 1, 2, 3]


@pytest.mark.parametrize("shift", [0.0, 0.6])
def test_critic_estimates_log_ratio_and_kl(rng, shift):
    with use_job_settings():
        critic = fit_critic(rng, rng.normal([shift, 0], 1, (8000, 2)), rng.normal(size=(8000, 2)))
        low, high = predict_log_ratios(critic, np.float32([[-0.5, 0], [0.5, 0]]))
    assert high - low == pytest.approx(shift, abs=0.15)
    assert critic.kl == pytest.approx(shift**2 / 2, abs=0.05)


@pytest.mark.parametrize(
    ("scale", "shift", "is_miscalibrated"), [(1, 0, False), (0.6, 0, True), (1.6, 0, True), (1, 0.4, True)]
)
def test_calibration_detects_a_wrong_posterior(rng, scale, shift, is_miscalibrated):
    candidates = rng.normal(0, 2, (1000, 48))
    candidates[:, 0] /= 2
    log_posterior = stats.norm.logpdf(candidates, shift, scale)
    probabilities = special.softmax(log_posterior - stats.norm.logpdf(candidates, 0, 2), axis=1)
    calibration = measure_calibration(rng, np.dstack([candidates, log_posterior]), probabilities)
    assert calibration.is_miscalibrated == is_miscalibrated
    assert (calibration.coverage == pytest.approx(0.9, abs=0.02)) or is_miscalibrated


def test_prior_mismatch_names_the_statistic(rng):
    prior = rng.normal(size=(20_000, 3))
    assert find_prior_mismatch(rng.normal(size=(5000, 3)), prior) is None
    assert find_prior_mismatch(rng.normal(0, [1, 1.3, 1], (5000, 3)), prior) == 1
