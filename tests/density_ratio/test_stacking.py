import numpy as np
import pytest
from scipy import optimize, special

from ddre_cli.density_ratio.stacking import compute_weight_bounds, fit_stack, solve_nonnegative_qp
from ddre_cli.density_ratio.thresholds import MIN_WEIGHT_BOUND


def test_stack_limits_one_members_extrapolation(rng):
    truth = rng.normal(size=4000)
    estimates = truth[:, None] + rng.normal(0, 0.5, (4000, 3))
    stack = fit_stack(estimates, rng.random(4000) < special.expit(truth), np.ones(4000), np.zeros(3))
    assert stack.weights == pytest.approx(np.full(3, 1 / 3), abs=0.15)
    assert stack.predict(np.array([[0.0, 0.0, 100.0]]))[0] < 1.5


def test_stack_adds_complementary_members(rng):
    estimates = rng.normal(0, 6, (4000, 2))
    truth = estimates.mean(axis=1)
    stack = fit_stack(estimates, rng.random(4000) < special.expit(truth), np.ones(4000), np.zeros(2))
    assert np.abs(stack.predict(estimates) - truth).mean() < 0.3


@pytest.mark.parametrize(("row_count", "expected"), [(5000, [True, True, False]), (50, [True, True, True])])
def test_weight_bound_excludes_only_a_clearly_worse_estimate(rng, row_count, expected):
    truth = rng.normal(size=row_count)
    estimates = truth[:, None] + rng.normal(0, [0.05, 0.1, 1], (row_count, 3))
    rows = rng.random(row_count) < special.expit(truth), np.ones(row_count)
    bounds = compute_weight_bounds(estimates, fit_stack(estimates, *rows, np.zeros(3)), *rows)
    assert list(bounds >= MIN_WEIGHT_BOUND) == expected


def test_qp_matches_bounded_least_squares(rng):
    design = rng.normal(size=(30, 8))
    response = rng.normal(size=30)
    expected = optimize.lsq_linear(design, response, ([0] * 7 + [-np.inf], np.inf), method="bvls").x
    assert 0 < np.count_nonzero(expected) < 8
    assert solve_nonnegative_qp(design.T @ design, design.T @ response) == pytest.approx(expected, abs=1e-9)
