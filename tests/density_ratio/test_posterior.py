"""The posterior discriminator by itself, on ratios that are known."""

import numpy as np
import pytest
from scipy import special

from ddre_cli.density_ratio.datasets import EncodedRows
from ddre_cli.density_ratio.discriminators.base import NetworkSettings, TrainingTask
from ddre_cli.density_ratio.discriminators.low_rank import LOW_RANK
from ddre_cli.density_ratio.discriminators.posterior.model import POSTERIOR
from ddre_cli.density_ratio.encoding import encode_table, find_novel_rows, fit_encoding
from ddre_cli.density_ratio.thresholds import MAX_LEVEL_INDICATORS
from ddre_cli.runtime.precision import use_job_settings

ROW_COUNT = 3072


def fit_planted_shift(rng, table, levels, logit, discriminator=POSTERIOR, weight=1.0):
    """Assign each row to q with probability σ(logit). Return the parameters, the features and the true log ratio."""
    probability = special.expit(logit)
    with use_job_settings():
        encoding = fit_encoding(table, np.array(levels))
        is_q = rng.random(len(table)) < probability
        rows = EncodedRows(encode_table(encoding, table), is_q, np.full(len(table), weight, np.float32))
        fit = discriminator.prepare(rng, TrainingTask(encoding, rows, NetworkSettings(), None))(rng, rows)
    return fit.params, rows.features, logit - special.logit(probability.mean())


def test_rule_over_levels_and_missing_values_is_recovered(rng):
    table = rng.normal(size=(ROW_COUNT, 4))
    table[:, 1] = rng.integers(8, size=ROW_COUNT)
    table[rng.random(ROW_COUNT) < 0.2, 0] = np.nan
    logit = 2.5 * (~(table[:, 0] < 0.3) & np.isin(table[:, 1], [0, 3, 4, 6])) - 0.5
    params, features, expected = fit_planted_shift(rng, table, [0, 8, 0, 0], logit)
    assert np.abs(POSTERIOR.predict(params, features)[:, 0] - expected).mean() < 0.12  # a constant has 0.9


def test_draws_cover_a_smooth_interaction(rng):
    table = rng.normal(size=(ROW_COUNT, 5))
    logit = 0.7 * table[:, 0] + np.tanh(table[:, 0]) * table[:, 1]
    params, features, expected = fit_planted_shift(rng, table, [0] * 5, logit)
    draws = POSTERIOR.predict_draws(params, features)
    errors = np.abs(draws.mean(axis=0) - expected)
    assert errors.mean() < 0.15 and draws.std(axis=0).mean() < 0.2
    assert np.mean(errors < 2 * draws.std(axis=0)) > 0.75


def test_smaller_weights_widen_the_posterior(rng):
    table = rng.normal(size=(ROW_COUNT, 2))
    fits = (fit_planted_shift(rng, table, [0, 0], table[:, 0], weight=weight) for weight in (1, 0.1))
    narrow, wide = (POSTERIOR.predict_draws(params, features).std(axis=0).mean() for params, features, _ in fits)
    assert wide > 1.8 * narrow


def test_equal_samples_give_a_flat_ratio(rng):
    params, features, _ = fit_planted_shift(rng, rng.normal(size=(ROW_COUNT, 6)), [0] * 6, np.zeros(ROW_COUNT))
    assert np.abs(POSTERIOR.predict(params, features)).mean() < 0.05


def test_screening_finds_one_column_and_one_large_category_among_many(rng):
    table = np.hstack([rng.normal(size=(ROW_COUNT, 100)), rng.integers(200, size=(ROW_COUNT, 4))])
    logit = table[:, 70] + 3 * (table[:, 103] % 2) - 1.5
    levels = [0] * 100 + [200] * 4
    params, features, expected = fit_planted_shift(rng, table, levels, logit)
    assert features.indicators.shape[1] <= MAX_LEVEL_INDICATORS
    assert np.corrcoef(POSTERIOR.predict(params, features)[:, 0], expected)[0, 1] > 0.9


@pytest.mark.parametrize("factor_strength", [0, 1])
def test_low_rank_finds_a_shift_spread_over_all_columns(rng, factor_strength):
    factor = rng.normal(size=ROW_COUNT)
    table = rng.normal(size=(ROW_COUNT, 100)) + factor_strength * np.outer(factor, rng.normal(size=100))
    logit = factor if factor_strength else table.sum(axis=1) / 10
    params, features, expected = fit_planted_shift(rng, table, [0] * 100, logit, LOW_RANK)
    assert np.abs(LOW_RANK.predict(params, features)[:, 0] - expected).mean() < 0.45  # a constant has 0.8


def test_novel_rows_are_flagged():
    encoding = fit_encoding(np.array([[0, 1, 0], [5, np.nan, 1], [2, 3, 0]]), np.array([0, 0, 2]))
    rows = np.array([[5, np.nan, 1], [5.1, 2, 0], [np.nan, 2, 0], [1, 2, np.nan]])
    has_unseen_label, is_out_of_range = find_novel_rows(encoding, rows)
    assert has_unseen_label.tolist() == [False, False, False, True]
    assert is_out_of_range.tolist() == [False, True, True, False]
