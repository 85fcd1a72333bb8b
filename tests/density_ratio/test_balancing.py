import numpy as np
import pytest

from ddre_cli.density_ratio.balancing import InfeasibleBalance, balance_weights
from ddre_cli.density_ratio.datasets import Samples


def build_samples(q, p, levels, weight=None):
    row_count = len(q) + len(p)
    weight = np.ones(row_count) if weight is None else weight
    return Samples(np.vstack([q, p]), np.array(levels), np.arange(row_count) < len(q), weight, np.arange(row_count))


def test_weights_are_an_exponential_tilt_with_the_mean_of_q(rng):
    q = rng.normal(1e6 + 1, 1, (300, 1))
    p = rng.normal(1e6, 1, (500, 1))
    initial = rng.uniform(0.5, 2, 500)
    weights = balance_weights(build_samples(q, p, [0]), initial, [0])
    assert weights @ p == pytest.approx(q.mean(), abs=1e-6)
    assert np.corrcoef(np.log(weights / initial), p[:, 0])[0, 1] == pytest.approx(1)


def test_levels_missing_values_and_signed_weights_match_under_a_cap(rng):
    q = np.column_stack([rng.normal(0.5, 1, 400), rng.choice(3, 400, p=[0.6, 0.3, 0.1]), np.full(400, 0.1)])
    p = np.column_stack([rng.normal(0, 1, 800), rng.choice(4, 800), np.full(800, 0.1)])
    q[:80, 0] = p[:80, 0] = np.nan
    weight = np.where(rng.random(1200) < 0.05, -0.5, rng.uniform(0.5, 2, 1200))
    weights = balance_weights(build_samples(q, p, [0, 4, 0], weight), weight[400:], [0, 1, 2], 6 / 800)

    def compute_moments(rows):
        return np.column_stack([np.nan_to_num(rows[:, 0]), np.isnan(rows[:, 0]), rows[:, 1:2] == np.arange(4)])

    expected = np.average(compute_moments(q), axis=0, weights=weight[:400])
    assert weights @ compute_moments(p) == pytest.approx(expected, abs=1e-6)
    assert 5.99 / 800 < weights.max() <= 6 / 800
    assert (weights * weight[400:] >= 0).all()


def test_cap_alone_rescales_the_other_weights_equally():
    samples = build_samples(np.zeros((8, 1)), np.zeros((4, 1)), [0])
    weights = balance_weights(samples, np.array([1.0, 2, 3, 94]), [], 0.4)
    assert weights == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=1e-5)


def test_mean_on_the_boundary_is_feasible(rng):
    p = rng.integers(2, size=(200, 1)).astype(float)
    assert balance_weights(build_samples(np.ones((50, 1)), p, [0]), np.ones(200), [0]) @ p == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize(("cause", "expected"), [("range", {1}), ("joint", {0, 1}), ("level", {3}), ("cap", {1})])
def test_infeasible_balance_names_the_columns(rng, cause, expected):
    q, p = (np.column_stack([rng.normal(size=(300, 3)), rng.integers(2, size=300)]) for _ in "qp")
    if cause == "joint":
        p[:, 1] = p[:, 0]
    q[:, 1] += {"range": 10, "joint": 1, "cap": 1.5, "level": 0}[cause]
    q[0, 3] = 2 if cause == "level" else 0
    with pytest.raises(InfeasibleBalance) as error:
        balance_weights(build_samples(q, p, [0, 0, 0, 3]), np.ones(300), range(4), 2 / 300 if cause == "cap" else None)
    assert set(error.value.columns) == expected
    assert error.value.level == (2 if cause == "level" else None)
