import numpy as np
import pandas as pd
import pytest
from scipy import signal

import ddre_cli
from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.encoding import fit_encoding
from ddre_cli.density_ratio.folds import assign_folds
from ddre_cli.density_ratio.long_run_variance import estimate_long_run_variance
from ddre_cli.density_ratio.serial_dependence import RowOrder, group_serial_rows
from ddre_cli.density_ratio.two_sample_test import run_two_sample_test

ROW_COUNT = 2000


def draw_ar1(rng, coefficient, row_count=ROW_COUNT, column_count=2):
    """Stationary AR(1) columns with N(0, 1) marginals."""
    noise = rng.normal(size=(row_count + 2000, column_count))
    return signal.lfilter([np.sqrt(1 - coefficient**2)], [1, -coefficient], noise, axis=0)[2000:]


def build_samples(q, p, order=RowOrder()):  # noqa: B008
    rows = np.arange(len(q) + len(p))
    samples = Samples(np.vstack([q, p]), np.zeros(q.shape[1], int), rows < len(q), np.ones(len(rows)), rows)
    return group_serial_rows(samples, order)


def compute_marginal_p_value(rng, samples):
    """The p-value with a classifier that has learned nothing."""
    encoding = fit_encoding(samples.table, samples.levels)
    rows = np.arange(len(samples.table))
    fold = assign_folds(rng, samples.cluster, samples.is_q)
    return run_two_sample_test(np.zeros(len(fold)), samples, fold, encoding, rows, None).p_value


def draw_sorted(rng, mean, key_is_kept):
    x = rng.multivariate_normal([mean, 0, 0], 0.3 * np.eye(3) + 0.7, ROW_COUNT)
    return x[np.argsort(x[:, 0])][:, int(not key_is_kept) :]


@pytest.mark.parametrize("coefficient", [0, 0.9])
def test_long_run_variance_matches_ar1(rng, coefficient):
    position = np.arange(ROW_COUNT) / ROW_COUNT
    series = draw_ar1(rng, coefficient, column_count=200).T
    estimates = [estimate_long_run_variance(each - each.mean(), position).value for each in series]
    assert np.mean(estimates) == pytest.approx(ROW_COUNT * (1 + coefficient) / (1 - coefficient), rel=0.15)


@pytest.mark.parametrize(("coefficient", "noise"), [(0.5, 0), (0.95, 0), (0.998, 0), (0.99, 3)])
def test_false_alarm_rate_on_stationary_series(rng, coefficient, noise):
    series = (draw_ar1(rng, coefficient, 2 * ROW_COUNT) + rng.normal(0, noise, (2 * ROW_COUNT, 2)) for _ in range(60))
    p_values = np.array([compute_marginal_p_value(rng, build_samples(*np.split(each, 2))) for each in series])
    assert np.mean(p_values < 0.05) <= 0.1 and p_values.min() > 1e-4


def test_shift_in_independent_column_is_detected_beside_slow_column(rng):
    q, p = (np.hstack([draw_ar1(rng, 0.999), rng.normal(mean, 1, (ROW_COUNT, 1))]) for mean in (0.5, 0))
    samples = build_samples(q, p)
    assert samples.serial is not None and compute_marginal_p_value(rng, samples) < 1e-6


@pytest.mark.parametrize("coefficient", [0, 0.7])
@pytest.mark.parametrize("changed_rows", [slice(1000, None), slice(700, 1200)])
def test_change_during_one_sample_is_drift(rng, coefficient, changed_rows):
    q, p = draw_ar1(rng, coefficient), draw_ar1(rng, coefficient)
    q[changed_rows, 0] += 3
    assert compute_marginal_p_value(rng, build_samples(q, p)) < 0.005


@pytest.mark.parametrize("key_is_kept", [True, False])
def test_sorted_rows_are_independent(rng, key_is_kept):
    assert build_samples(draw_sorted(rng, 0.5, key_is_kept), draw_sorted(rng, 0, key_is_kept)).serial is None


def test_time_key_restores_shuffled_series(rng):
    time = np.append(rng.permutation(ROW_COUNT), ROW_COUNT + rng.permutation(ROW_COUNT))
    q, p = np.split(draw_ar1(rng, 0.9, 2 * ROW_COUNT)[time], 2)
    assert build_samples(q, p).serial is None
    assert 10 < build_samples(q, p, RowOrder([time])).serial.autocorrelation_time < 60


def test_series_within_sorted_stations_is_detected(rng):
    q, p = (np.column_stack([np.arange(ROW_COUNT) // 400, draw_ar1(rng, 0.9)]) for _ in "qp")
    assert build_samples(q, p).serial is not None


def test_halves_of_stationary_series_have_zero_kl(rng):
    result = ddre_cli.ratio(*np.split(draw_ar1(rng, 0.95, 2 * ROW_COUNT), 2))
    assert result.p_value > 0.01 and result.kl_lower == 0 and result.kl < 2 * result.kl_se
    assert not any(result.importance.values()) and "time series" in result.warnings[0]


def test_independent_series_have_zero_mi(rng):
    result = ddre_cli.mi(*draw_ar1(rng, 0.98).T)
    assert result.p_value > 0.01 and result.mi_lower == 0 and result.mi < 2 * result.mi_se


def test_mi_is_unaffected_by_an_unused_sort_key(rng):
    rows = pd.DataFrame(draw_sorted(rng, 0, key_is_kept=True), columns=["key", "x", "y"])
    result = ddre_cli.mi("x", "y", data=rows)
    assert result.autocorrelation_time == 1
    assert result.mi == pytest.approx(-np.log(1 - 0.7**2) / 2, abs=0.05) and result.mi_se < 0.03


@pytest.mark.parametrize(("coefficient", "is_series"), [(0.6, False), (0.999, True)])
def test_class_effect_in_table_sorted_by_class_is_not_autocorrelation(rng, coefficient, is_series):
    rows = np.arange(ROW_COUNT)
    label = 3 * rows // ROW_COUNT
    table = np.column_stack([draw_ar1(rng, coefficient)[:, 0] + 3 * label, label])
    samples = Samples(table, np.array([0, 3]), np.ones(ROW_COUNT, bool), np.ones(ROW_COUNT), rows)
    grouped = group_serial_rows(samples, RowOrder(), np.array([True, False]))
    assert (grouped.serial is not None) == is_series
    assert is_series or 50 < grouped.group.max() < ROW_COUNT / 4
