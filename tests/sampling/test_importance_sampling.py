import numpy as np
import pytest
from scipy import stats

from ddre_cli.sampling.bridge_sampling import estimate_log_z_bridge
from ddre_cli.sampling.importance_sampling import (
    compute_ess_fraction,
    estimate_elbo,
    estimate_log_z_importance,
    estimate_pareto_k,
    resample_systematic,
)
from ddre_cli.sampling.proposals import DefensiveMixture, sample_log_weights
from ddre_cli.sampling.smc import find_beta_increment


def compute_gaussian_log_weights(x):
    """The target is e³ N(0, 1), and q is N(0.5, 1.3²)."""
    return 3 + stats.norm.logpdf(x) - stats.norm(0.5, 1.3).logpdf(x)


@pytest.fixture
def log_weights(rng):
    return compute_gaussian_log_weights(rng.normal(0.5, 1.3, 50_000))


def test_importance_sampling_estimates_log_z(log_weights):
    assert estimate_log_z_importance(log_weights).value == pytest.approx(3, abs=0.01)


def test_importance_standard_error_matches_repeats(log_weights):
    values, errors = np.array([estimate_log_z_importance(part) for part in np.split(log_weights, 200)]).T
    assert errors.mean() == pytest.approx(values.std(), rel=0.15)


@pytest.mark.parametrize("offset", [0, -1e9])
def test_bridge_sampling_estimates_log_z(rng, log_weights, offset):
    target_log_weights = compute_gaussian_log_weights(rng.normal(size=5000))
    assert estimate_log_z_bridge(log_weights + offset, target_log_weights + offset) == pytest.approx(
        3 + offset, abs=0.01
    )


def test_elbo_is_log_z_minus_kl(log_weights):
    assert estimate_elbo(log_weights).value == pytest.approx(3 - (1.3**2 + 0.25 - 1) / 2 + np.log(1.3), abs=0.02)


def test_elbo_restricts_q_to_support():
    assert estimate_elbo(np.array([1, 1, -np.inf, -np.inf])).value == pytest.approx(1 - np.log(2))
    assert estimate_elbo(np.array([1, -np.inf])) is None


@pytest.mark.parametrize("shape", [-0.5, 0.3, 0.8, 1.2])
def test_pareto_k_recovers_tail_shape(rng, shape):
    weights = stats.genpareto(shape).rvs(50_000, rng)
    assert estimate_pareto_k(np.log(weights)) == pytest.approx(shape, abs=0.15)


def test_pareto_k_of_degenerate_weights():
    assert estimate_pareto_k(np.zeros(1000)) == 0
    assert estimate_pareto_k(np.append(np.zeros(999), 100)) > 1


def test_systematic_resampling_is_unbiased_and_within_one_of_expected_counts(rng):
    probabilities = np.array([0, 0.07, 0.5, 0, 0.13, 0.3, 0])
    counts = np.array(
        [np.bincount(resample_systematic(rng, np.log(probabilities) + 900, 11), minlength=7) for _ in range(1000)]
    )
    assert np.all(np.abs(counts - 11 * probabilities) < 1)
    assert counts.mean(axis=0) == pytest.approx(11 * probabilities, abs=0.05)


@pytest.mark.parametrize("scale", [10, 1e60])
def test_beta_increment_meets_target_ess(rng, scale):
    log_weights = scale * rng.standard_normal(1000)
    assert compute_ess_fraction(find_beta_increment(log_weights, 1.0) * log_weights) == pytest.approx(0.5, abs=0.01)


def test_defensive_mixture_is_normalized_and_differentiable(rng, funnel, wide_proposal):
    mixture = DefensiveMixture([(3, wide_proposal), (1, wide_proposal.with_tails(2, 4))])
    estimate = estimate_log_z_importance(sample_log_weights(rng, funnel, mixture, 20_000))
    assert estimate.value == pytest.approx(funnel.log_z, abs=0.04)
    x = mixture.sample(rng, 10)
    differences = [(mixture.log_prob(x + step) - mixture.log_prob(x - step)) / 2e-5 for step in 1e-5 * np.eye(2)]
    assert mixture.log_prob_and_grad(x)[1] == pytest.approx(np.transpose(differences), abs=1e-6)
