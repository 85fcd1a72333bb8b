"""The estimators that follow from log ratios, given the true ones of N(1, 1) over N(0, 1)."""

import numpy as np
import pytest
from scipy import stats

from ddre_cli.density_ratio import divergences
from ddre_cli.density_ratio.clustered_means import ClusteredWeights
from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.parametric_extrapolation import passes_normality_test
from ddre_cli.density_ratio.support_overlap import measure_overlap

ROW_COUNT = 4000
NO_DISAGREEMENT = divergences.FitDiagnostics(np.ones(1), np.zeros((4, 1)), np.zeros(1), 0.0)


def build_samples(q, p):
    rows = np.arange(len(q) + len(p))
    return Samples(np.append(q, p)[:, None], np.zeros(1, int), rows < len(q), np.ones(len(rows)), rows)


def draw_log_ratios(rng):
    samples = build_samples(rng.normal(1, 1, ROW_COUNT), rng.normal(0, 1, ROW_COUNT))
    return samples.table[:, 0] - 0.5, ClusteredWeights.from_samples(samples)


def test_kl_is_unbiased_and_its_interval_covers(rng):
    estimates = [divergences.estimate_kl(*draw_log_ratios(rng), NO_DISAGREEMENT, 0.0) for _ in range(100)]
    values, errors = np.transpose(estimates)
    assert values.mean() == pytest.approx(0.5, abs=0.01)
    assert np.mean(np.abs(values - 0.5) < 2 * errors) >= 0.9 and errors.mean() < 2 * values.std()


def test_kl_is_corrected_for_the_variance_of_the_log_ratio(rng):
    log_ratios, weights = draw_log_ratios(rng)
    exact = divergences.estimate_kl(log_ratios, weights, NO_DISAGREEMENT, 0.0)
    noisy = log_ratios + rng.normal(0, 0.4, len(log_ratios))
    uncorrected = divergences.estimate_kl(noisy, weights, NO_DISAGREEMENT, 0.0)
    corrected = divergences.estimate_kl(noisy, weights, NO_DISAGREEMENT._replace(variance=np.array([0.16])), 0.0)
    assert uncorrected.value < exact.value - 0.05
    assert corrected.value == pytest.approx(exact.value, abs=0.03)


def test_kl_has_no_first_order_error_in_the_log_ratio(rng):
    log_ratios, weights = draw_log_ratios(rng)
    exact, shifted = (divergences.estimate_kl(log_ratios + shift, weights, NO_DISAGREEMENT, 0.0) for shift in (0, 0.1))
    assert shifted.value == pytest.approx(exact.value, abs=0.02)


@pytest.mark.parametrize(("scale", "minimum"), [(1, 0.4), (0.5, 0.3), (3, 0), (-1, 0)])
def test_lower_bound_holds_for_any_critic(rng, scale, minimum):
    log_ratios, weights = draw_log_ratios(rng)
    assert minimum <= divergences.compute_kl_lower_bound(scale * log_ratios, weights) <= 0.5


def test_js_and_auc_match_quadrature(rng):
    log_ratios, weights = draw_log_ratios(rng)
    expected_js = np.log(2) - stats.norm(0.5).expect(lambda f: np.logaddexp(0, -f))
    assert divergences.estimate_js_divergence(log_ratios, weights) == pytest.approx(expected_js, abs=0.015)
    assert divergences.compute_auc(log_ratios, weights) == pytest.approx(stats.norm.cdf(0.5**0.5), abs=0.015)


@pytest.mark.parametrize(("upper", "columns"), [(1, ()), (1.25, (0,))])
def test_overlap_measures_mass_beyond_the_boundary(rng, upper, columns):
    samples = build_samples(rng.uniform(0, upper, ROW_COUNT), rng.uniform(0, 1, ROW_COUNT))
    overlap = measure_overlap(rng, np.zeros(2 * ROW_COUNT), samples)
    assert overlap.outside_fraction == pytest.approx(1 - 1 / upper, abs=0.02)
    assert (overlap.is_separated, overlap.separating_columns) == (bool(columns), columns)


def test_normality_test_rejects_laplace_tails(rng):
    weight = np.ones(ROW_COUNT)
    assert passes_normality_test(rng.normal(size=(ROW_COUNT, 2)), weight, 0)
    assert not passes_normality_test(rng.laplace(0, 0.5**0.5, (ROW_COUNT, 2)), weight, 0)
