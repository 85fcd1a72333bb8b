"""The tests that need no classifier: their size under the null, and their power."""

import numpy as np
import pytest

from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.encoding import fit_encoding
from ddre_cli.density_ratio.two_sample_test import run_two_sample_test

CENTERS = 20 * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
LABEL_PROBABILITIES = np.arange(1, 61) ** -1.5 / np.sum(np.arange(1, 61) ** -1.5)


def run_test(rng, q, p, levels=None, weight=None, group_size=1):
    rows = np.arange(len(q) + len(p))
    levels = np.zeros(q.shape[1], int) if levels is None else np.array(levels)
    weight = np.ones(len(rows)) if weight is None else weight
    samples = Samples(np.vstack([q, p]), levels, rows < len(q), weight, rows // group_size)
    encoding = fit_encoding(samples.table, levels)
    return run_two_sample_test(np.zeros(len(rows)), samples, samples.group % 4, encoding, rng.permutation(rows), None)


def draw_mixed_table(rng, row_count):
    return np.column_stack(
        [
            rng.lognormal(4, 1, row_count).round(),
            rng.standard_t(2, row_count),
            rng.choice(60, row_count, p=LABEL_PROBABILITIES),
        ]
    )


def draw_null_case(rng, kind):
    """Return the arguments of `run_test` for two samples of one distribution."""
    levels = [0, 0, 60]
    if kind == "unbalanced":
        return draw_mixed_table(rng, 120), draw_mixed_table(rng, 2000), levels
    if kind == "groups":
        q, p = (
            np.repeat(draw_mixed_table(rng, 150), 4, axis=0) + rng.normal(size=(600, 3)) * [0, 0.3, 0] for _ in "qp"
        )
        return q, p, levels, None, 4
    q, p = draw_mixed_table(rng, 600), draw_mixed_table(rng, 600)
    if kind == "weights":  # q is sampled from a shifted distribution, and its weights undo the shift
        q[:, 1], p[:, 1] = rng.normal([[0.5], [0]], 1, (2, 600))
        return q, p, levels, np.append(np.exp(-0.5 * q[:, 1]), np.ones(600))
    return q, p, levels


@pytest.mark.parametrize("kind", ["independent", "unbalanced", "groups", "weights"])
def test_false_alarm_rate(rng, kind):
    p_values = np.array([run_test(rng, *draw_null_case(rng, kind)).p_value for _ in range(60)])
    assert np.mean(p_values < 0.05) <= 0.1 and p_values.min() > 1e-4


def test_power_for_variance_change_in_one_cluster(rng):
    def draw_rows(scale):
        cluster = rng.integers(4, size=1000)
        return rng.normal(CENTERS[cluster], np.where(cluster == 0, scale, 1)[:, None])

    assert np.mean([run_test(rng, draw_rows(1.3), draw_rows(1)).p_value < 0.05 for _ in range(20)]) >= 0.8


def test_power_for_change_of_correlation(rng):
    q, p = (rng.multivariate_normal([0, 0], [[1, rho], [rho, 1]], 500) for rho in (0.2, -0.2))
    assert run_test(rng, q, p).p_value < 0.01


@pytest.mark.parametrize(("decimals", "is_detected"), [(-1, True), (2, False)])
def test_coarse_rounding_is_detected_in_its_column(rng, decimals, is_detected):
    q, p = rng.normal(1000, 300, (2, 500, 2))
    q[:, 1] = q[:, 1].round(decimals)
    assert list(run_test(rng, q, p).column_p_values < 1e-4) == [False, is_detected]


def test_new_rare_label_is_detected(rng):
    q, p = rng.integers(3, size=(2, 2000, 1)).astype(float)
    q[:14] = 3
    assert run_test(rng, q, p, [4]).p_value < 0.001
