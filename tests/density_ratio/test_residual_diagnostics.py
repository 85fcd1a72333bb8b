import numpy as np
import pytest
from scipy import special

from ddre_cli.density_ratio.datasets import EncodedRows
from ddre_cli.density_ratio.encoding import Features
from ddre_cli.density_ratio.residual_diagnostics import estimate_neighbor_residual_kl, estimate_residual_kl

ROW_COUNT = 8000


def build_rows(x, is_q):
    return EncodedRows(Features(x, x, x, np.zeros((len(x), 0)), x), is_q, np.ones(len(x)))


def test_neighbor_residuals_detect_pattern_missed_by_score_test(rng):
    x = rng.normal(size=(ROW_COUNT, 2))
    fold = np.arange(ROW_COUNT) % 4
    true_log_ratio = np.sin(5 * x[:, 0]) * np.sin(5 * x[:, 1]) * 1.5
    rows = build_rows(x, rng.random(ROW_COUNT) < special.expit(true_log_ratio))
    kl = true_log_ratio[rows.is_q].mean()
    assert estimate_residual_kl(np.zeros(ROW_COUNT), rows) == 0
    assert kl / 2 < estimate_neighbor_residual_kl(np.zeros(ROW_COUNT), rows, fold, np.ones(2)) < 2 * kl
    assert estimate_neighbor_residual_kl(true_log_ratio, rows, fold, np.ones(2)) == 0


@pytest.mark.parametrize("decimals", [0, 6])
def test_tied_and_duplicate_rows_have_no_residual_kl(rng, decimals):
    source = np.repeat(np.arange(ROW_COUNT // 2), 2)
    rows = build_rows(rng.normal(size=(ROW_COUNT, 2)).round(decimals)[source], (rng.random(ROW_COUNT) < 0.5)[source])
    assert estimate_neighbor_residual_kl(np.zeros(ROW_COUNT), rows, source % 4, np.ones(2)) == 0


def test_score_test_reads_every_column(rng):
    x = rng.normal(size=(ROW_COUNT, 70))
    rows = build_rows(x, rng.random(ROW_COUNT) < special.expit(0.6 * x[:, -1]))
    assert 0.05 < estimate_residual_kl(np.zeros(ROW_COUNT), rows) < 0.25
