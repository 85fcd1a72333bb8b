import numpy as np
import pytest
from scipy import signal, stats

from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.pairwise_information import estimate_pairwise_information
from ddre_cli.density_ratio.serial_dependence import RowOrder, group_serial_rows
from ddre_cli.numerics.multiple_testing import adjust_by_holm

ROW_COUNT = 2000


def build_pair(x, y, levels=(0, 0), group=None):
    group = np.arange(len(x)) if group is None else group
    return Samples(
        np.column_stack([x, y]).astype(float), np.array(levels), np.ones(len(x), bool), np.ones(len(x)), group
    )


def compute_additive_noise_information(function, scale):
    """I(x; function(x) + scale × noise) for standard normal x and noise, by quadrature."""
    means = function(stats.norm.ppf((np.arange(1000) + 0.5) / 1000))
    grid, step = np.linspace(means.min() - 6 * scale, means.max() + 6 * scale, 500, retstep=True)
    density = stats.norm.pdf(grid[:, None], means, scale).mean(axis=1)
    return -density @ np.log(density) * step - stats.norm(0, scale).entropy()


def draw_case(rng, name):
    x, noise = rng.normal(size=(2, ROW_COUNT))
    code = rng.integers(50, size=ROW_COUNT)
    match name:
        case "gaussian":
            return build_pair(np.exp(x), 0.8 * x + 0.6 * noise), -np.log(0.6)
        case "square":
            return build_pair(x, x**2 + noise), compute_additive_noise_information(np.square, 1)
        case "sine":
            return build_pair(x, np.sin(4 * x) + noise / 2), compute_additive_noise_information(
                lambda x: np.sin(4 * x), 0.5
            )
        case "codes":
            label = rng.random(ROW_COUNT) < 0.5 + 0.2 * (-1) ** code
            return build_pair(code, label, (0, 2)), np.log(2) - stats.bernoulli(0.7).entropy()
        case "missing":
            return build_pair(np.where(noise > 0, np.nan, x), noise > 0, (0, 2)), np.log(2)


@pytest.mark.parametrize("name", ["gaussian", "square", "sine", "codes", "missing"])
def test_estimate_matches_the_true_information(rng, name):
    pair, expected = draw_case(rng, name)
    estimate = estimate_pairwise_information(rng, pair)
    assert abs(estimate.mi.value - expected) < 2.5 * estimate.mi.se < 0.1
    assert expected / 2 < estimate.lower_bound < expected and estimate.p_value < 1e-6


def test_dependence_finer_than_the_grid_has_no_estimate(rng):
    x = rng.normal(size=ROW_COUNT)
    assert estimate_pairwise_information(rng, build_pair(x, x**2)) is None


def test_independent_columns_are_rarely_significant(rng):
    group = np.arange(300) // 10
    pairs = []
    for _ in range(8):
        x, y = rng.normal(size=(2, 300))
        series = build_pair(*signal.lfilter([1], [1, -0.9], [x, y]))
        pairs += [
            build_pair(x, y),
            build_pair(x > 1.8, y > 1.8, (2, 2)),
            build_pair(rng.integers(40, size=300), y, (40, 0)),
            build_pair(x[group], y[group] + x / 10, group=group),
            group_serial_rows(series, RowOrder(), np.array([True, False])),
        ]
    estimates = [estimate_pairwise_information(rng, pair) for pair in pairs]
    assert sum(estimate.p_value < 0.05 for estimate in estimates) <= 4  # of 40
    assert all(estimate.mi.value < 2 * estimate.mi.se and estimate.lower_bound == 0 for estimate in estimates)


@pytest.mark.parametrize("value", [1.0, np.nan])
def test_constant_column_has_no_information(rng, value):
    estimate = estimate_pairwise_information(rng, build_pair(np.full(50, value), rng.normal(size=50)))
    assert (estimate.mi.value, estimate.lower_bound, estimate.p_value) == pytest.approx((0, 0, 1))


def test_holm_adjustment_is_monotone_and_skips_nan():
    adjusted = adjust_by_holm(np.array([0.04, np.nan, 0.01, 0.03, 0.9]))
    np.testing.assert_allclose(adjusted, [0.09, np.nan, 0.04, 0.09, 0.9])
