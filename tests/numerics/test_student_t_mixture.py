import numpy as np
import pytest
from scipy import stats

from ddre_cli.numerics.mixture_fitting import fit_mixture, select_mixture
from ddre_cli.numerics.student_t_mixture import (
    FIXED_GAUSSIAN_DOF,
    StudentTMixture,
    compute_mixture_log_prob,
    compute_mixture_log_prob_and_grad,
    marginalize_mixture,
    sample_mixture,
)

WEIGHTS = np.array([0.3, 0.7])
MEANS = np.array([[-4.0, 0.0], [4.0, 2.0]])
SCALE_MATRICES = np.array([[[1.0, 0.6], [0.6, 1.0]], [[0.5, 0.0], [0.0, 2.0]]])
DOF = 5.0
MIXTURE = StudentTMixture(np.log(WEIGHTS), MEANS, np.linalg.inv(np.linalg.cholesky(SCALE_MATRICES)), np.asarray(DOF))
PERTURBED = StudentTMixture(np.log([0.5, 0.5]), MEANS + 1, np.array([np.eye(2)] * 2), np.asarray(30.0))
ROW_COUNT = 8000


def test_log_prob_matches_scipy(rng):
    x = rng.normal(0, 4, (20, 2))
    components = [stats.multivariate_t(mean, scale, DOF).pdf(x) for mean, scale in zip(MEANS, SCALE_MATRICES)]
    np.testing.assert_allclose(compute_mixture_log_prob(MIXTURE, x), np.log(WEIGHTS @ components))


def test_gradient_matches_finite_differences_across_chunks(rng):
    x = rng.normal(0, 4, (40_000, 2))
    log_prob, gradient = compute_mixture_log_prob_and_grad(MIXTURE, x)
    np.testing.assert_allclose(log_prob, compute_mixture_log_prob(MIXTURE, x))
    forward, backward = (
        [compute_mixture_log_prob(MIXTURE, x + each) for each in step * np.eye(2)] for step in (1e-5, -1e-5)
    )
    np.testing.assert_allclose(gradient.T, np.subtract(forward, backward) / 2e-5, atol=1e-6)


def test_float32_gaussian_log_prob_is_accurate(rng):
    x = rng.normal(0, 3, (100, 2)).astype(np.float32)
    gaussian = StudentTMixture(*map(np.float32, ([0], [[0, 0]], [np.eye(2)])), np.array(FIXED_GAUSSIAN_DOF, np.float32))
    np.testing.assert_allclose(compute_mixture_log_prob(gaussian, x), stats.norm.logpdf(x).sum(axis=1), rtol=1e-5)


def test_log_prob_is_negative_infinity_where_the_distance_overflows():
    with np.errstate(all="ignore"):
        assert compute_mixture_log_prob(MIXTURE, np.array([[1e200, 0.0]])) == -np.inf


def test_samples_and_marginal_match_closed_form(rng):
    marginal = stats.t(DOF, MEANS[:, 1], np.sqrt(SCALE_MATRICES[:, 1, 1]))
    for mixture in (MIXTURE, marginalize_mixture(MIXTURE, np.array([1]))):
        x = sample_mixture(rng, mixture, ROW_COUNT)[:, -1]
        assert stats.kstest(x, lambda x: marginal.cdf(x[:, None]) @ WEIGHTS).pvalue > 1e-3


def test_em_recovers_parameters(rng):
    x = sample_mixture(rng, MIXTURE, ROW_COUNT)
    fit = fit_mixture(PERTURBED, x, np.ones(ROW_COUNT), steps=100, floor=1e-9)
    np.testing.assert_allclose(np.exp(fit.mixture.log_weights), WEIGHTS, atol=0.02)
    np.testing.assert_allclose(fit.mixture.means, MEANS, atol=0.08)
    np.testing.assert_allclose(fit.mixture.whiteners, MIXTURE.whiteners, atol=0.08)
    assert fit.mixture.dof == pytest.approx(DOF, rel=0.2)
    assert fit.log_likelihood == pytest.approx(float(compute_mixture_log_prob(fit.mixture, x).mean()), abs=1e-3)


def test_em_uses_row_weights_and_keeps_fixed_dof(rng):
    x = sample_mixture(rng, MIXTURE, ROW_COUNT)
    initial = PERTURBED._replace(dof=np.asarray(FIXED_GAUSSIAN_DOF))
    mixture = fit_mixture(initial, x, np.where(x[:, 0] < 0, 7 / 3, 1), steps=100, floor=1e-9).mixture
    np.testing.assert_allclose(np.exp(mixture.log_weights), 0.5, atol=0.02)
    assert mixture.dof == FIXED_GAUSSIAN_DOF


def test_em_fits_separate_weights_for_two_samples(rng):
    swapped = MIXTURE._replace(log_weights=np.log(WEIGHTS[::-1]))
    x = np.concatenate([sample_mixture(rng, mixture, ROW_COUNT // 2) for mixture in (MIXTURE, swapped)])
    is_q = np.arange(ROW_COUNT) >= ROW_COUNT // 2
    mixture = fit_mixture(PERTURBED, x, np.ones(ROW_COUNT), steps=100, floor=1e-9, is_q=is_q).mixture
    np.testing.assert_allclose(np.exp(mixture.log_weights), [WEIGHTS, WEIGHTS[::-1]], atol=0.025)


def test_selection_finds_component_count(rng):
    x = sample_mixture(rng, MIXTURE, 2000)
    means = select_mixture(rng, x, np.ones(len(x)), capacity=5, floor=1e-9).means
    np.testing.assert_allclose(means[np.argsort(means[:, 0])], MEANS, atol=0.15)


def test_component_with_indefinite_scatter_keeps_its_parameters(rng):
    x = sample_mixture(rng, MIXTURE, ROW_COUNT)
    weight = np.where((x[:, 0] < 0) & (np.abs(x[:, 1]) > 2), -3.0, 1.0)
    initial = MIXTURE._replace(dof=np.asarray(FIXED_GAUSSIAN_DOF))
    whiteners = fit_mixture(initial, x, weight, steps=1, floor=1e-9).mixture.whiteners
    np.testing.assert_array_equal(whiteners[0], initial.whiteners[0])
    assert np.isfinite(whiteners).all() and not np.allclose(whiteners[1], initial.whiteners[1])
