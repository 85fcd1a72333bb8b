"""Each discriminator by itself: no stack, limit or fallback stands between its training and the assertion."""

import numpy as np
import pytest

from ddre_cli.density_ratio.datasets import EncodedRows
from ddre_cli.density_ratio.discriminators.base import NetworkSettings, TrainingTask, load_discriminator
from ddre_cli.density_ratio.encoding import encode_table, fit_encoding
from ddre_cli.numerics.batching import EVALUATION_BATCH_SIZE
from ddre_cli.plugins import DISCRIMINATORS
from ddre_cli.runtime.precision import use_job_settings
from ddre_cli.storage.records import decode_record, encode_record

ROW_COUNT = 3072
CORRELATION = 0.6


def fit_and_predict(rng, name, table, in_x=None):
    """Train on alternating rows of q and p, and return the parameters and the estimates at the first rows."""
    discriminator = load_discriminator(name)
    with use_job_settings():
        encoding = fit_encoding(table, np.zeros(2, int))
        is_q = np.arange(ROW_COUNT) % 2 == 0
        rows = EncodedRows(encode_table(encoding, table), is_q, np.ones(ROW_COUNT, np.float32))
        params = discriminator.prepare(rng, TrainingTask(encoding, rows, NetworkSettings(), in_x))(rng, rows).params
        return params, np.asarray(discriminator.predict(params, rows.features.take(slice(EVALUATION_BATCH_SIZE))))


# `densities` is fitted by the parametric extrapolation, `low_rank` only to wide tables, and the others only for mi.
@pytest.mark.parametrize("name", sorted(DISCRIMINATORS.keys() - {"densities", "copula", "contingency", "low_rank"}))
def test_discriminator_estimates_gaussian_log_ratio(rng, name):
    table = rng.normal(size=(ROW_COUNT, 2))
    table[::2, 0] += 1
    params, estimates = fit_and_predict(rng, name, table)
    expected = table[:EVALUATION_BATCH_SIZE, :1] - 0.5
    assert np.abs(estimates - expected).mean(axis=0).min() < 0.3  # a constant estimate has an error of 0.9
    np.testing.assert_equal(decode_record(type(params), encode_record(params)), params)


def test_copula_estimates_gaussian_pointwise_information(rng):
    table = rng.normal(size=(ROW_COUNT, 2))
    table[::2, 1] = CORRELATION * table[::2, 0] + np.sqrt(1 - CORRELATION**2) * table[::2, 1]
    estimates = fit_and_predict(rng, "copula", table, in_x=np.array([True, False]))[1]
    assert estimates[::2].mean(axis=0) == pytest.approx([-np.log(1 - CORRELATION**2) / 2] * 2, abs=0.06)


def test_contingency_estimates_discrete_pointwise_information(rng):
    table = rng.integers(8, size=(ROW_COUNT, 2)).astype(float)
    table[::2, 1] = (table[::2, 0] + rng.integers(2, size=ROW_COUNT // 2)) % 8
    estimates = fit_and_predict(rng, "contingency", table, in_x=np.array([True, False]))[1]
    assert estimates[::2].mean() == pytest.approx(np.log(4), abs=0.02)


def test_swapped_arguments_fail_the_shape_check():
    with pytest.raises(AssertionError, match="fit_encoding: table must be"):
        fit_encoding(np.zeros(2, int), np.zeros((10, 2)))
