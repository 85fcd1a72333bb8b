import numpy as np
import pytest
from scipy import special

from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.encoding import encode_table, fit_encoding
from ddre_cli.density_ratio.outcome_regression import fit_outcome_model
from ddre_cli.density_ratio.outcomes import OutcomeFit, estimate_outcome, fit_outcome


def sample_shifted(rng, row_count, group_size=1):
    """q is N((0.6, 0), I) and p is N(0, I). Returns the samples, their encoding and the true ratios of p's rows."""
    is_q = np.arange(2 * row_count) < row_count
    table = rng.normal(size=(2 * row_count, 2)) + np.outer(is_q, [0.6, 0])
    samples = Samples(table, np.zeros(2, int), is_q, np.ones(len(table)), np.arange(len(table)) // group_size)
    return samples, fit_encoding(table, samples.levels), np.exp(0.6 * table[~is_q, 0] - 0.18)


def fit_both_samples(rng, samples, encoding, outcome):
    return [fit_outcome(rng, samples, encoding, outcome, side) for side in (samples.is_q, ~samples.is_q)]


def test_regression_learns_a_product_and_label_effects_among_noise_columns(rng):
    table = np.column_stack([rng.normal(size=(900, 6)), rng.integers(5, size=900)])
    expected = table[:, 0] * table[:, 1] + np.array([0, 2, -1, 1, 0])[table[:, 6].astype(int)]
    encoding = fit_encoding(table, np.array([0] * 6 + [5]))
    outcome = expected[:400] + rng.normal(0, 0.3, 400)
    model = fit_outcome_model(encoding, encode_table(encoding, table[:400]), outcome, np.ones(400))
    assert np.std(model.predict(encode_table(encoding, table[400:])) - expected[400:]) < 0.3


def test_regression_corrects_wrong_weights(rng):
    samples, encoding, _ = sample_shifted(rng, 400)
    outcome = samples.table[:, 0] ** 2 + 2 * samples.is_q + rng.normal(0, 0.2, 800)
    fits = fit_both_samples(rng, samples, encoding, outcome)
    under_q, q_mean, difference = estimate_outcome(samples, encoding, *fits, np.ones(400), 0.0)
    assert under_q.value == pytest.approx(1.36, abs=3 * under_q.se)
    assert q_mean == pytest.approx(outcome[:400].mean())
    assert difference.value == pytest.approx(2, abs=0.07) and difference.se < 0.05 < under_q.se


@pytest.mark.parametrize("group_size", [1, 20])
def test_weights_correct_a_wrong_regression_and_intervals_cover(rng, group_size):
    z_scores = []
    for _ in range(150):
        samples, encoding, ratios = sample_shifted(rng, 400, group_size)
        outcome = samples.table[:, 0] ** 2 + rng.normal(size=800)[samples.group]
        q_fit, p_fit = (
            OutcomeFit(np.where(side, outcome, np.nan), np.zeros(800), np.ones(800))
            for side in (samples.is_q, ~samples.is_q)
        )
        under_q, _, difference = estimate_outcome(samples, encoding, q_fit, p_fit, ratios, 0.0)
        z_scores.append([(under_q.value - 1.36) / under_q.se, difference.value / difference.se])
    assert (np.mean(np.abs(z_scores) < 2, axis=0) > 0.9).all()
    assert (np.std(z_scores, axis=0) > 0.65).all()


def test_binary_outcome_without_events_has_the_rule_of_three(rng):
    samples, encoding, _ = sample_shifted(rng, 100)
    samples.table[:100, 0] -= 0.6
    fits = fit_both_samples(rng, samples, encoding, np.ones(200))
    under_q, _, _ = estimate_outcome(samples, encoding, *fits, np.ones(100), 0.0)
    assert (under_q.value, 2 * under_q.se) == pytest.approx((1, 3 / 100), abs=0.005)


def test_outcomes_that_are_missing_at_random_leave_no_bias(rng):
    samples, encoding, ratios = sample_shifted(rng, 300)
    x = samples.table[:, 1]
    outcome = np.where(rng.random(600) < special.expit(1 + 2 * x), x + rng.normal(0, 0.2, 600), np.nan)
    assert np.nanmean(outcome) - x.mean() > 0.3
    fits = fit_both_samples(rng, samples, encoding, outcome)
    under_q, q_mean, _ = estimate_outcome(samples, encoding, *fits, ratios, 0.0)
    assert [under_q.value, q_mean] == pytest.approx([x[:300].mean()] * 2, abs=0.08)
