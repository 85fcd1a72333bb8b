import numpy as np

from ddre_cli.numerics.stepwise_regression import MAX_TERM_COUNT, fit_stepwise_regression


def fit_with_intercept(x, y):
    design = np.column_stack([np.ones(len(x)), x])
    penalties = np.append(-np.inf, np.full(x.shape[1], 20.0))
    return fit_stepwise_regression(design.T @ design, design.T @ y, penalties)


def test_selects_true_terms_with_least_squares_coefficients(rng):
    x = rng.normal(size=(500, 10))
    y = 2 * x[:, 2] - x[:, 6] + rng.normal(size=500)
    expected = np.zeros(11)
    expected[[0, 3, 7]] = np.linalg.lstsq(np.column_stack([np.ones(500), x[:, [2, 6]]]), y)[0]
    np.testing.assert_allclose(fit_with_intercept(x, y), expected)


def test_eliminates_proxy_that_is_selected_first(rng):
    causes = rng.normal(size=(5000, 2))
    proxy = causes.sum(axis=1) + 0.5 * rng.normal(size=5000)
    coefficients = fit_with_intercept(np.column_stack([proxy, causes]), causes.sum(axis=1) + rng.normal(size=5000))
    assert np.flatnonzero(coefficients).tolist() == [0, 2, 3]


def test_selects_one_of_duplicate_terms(rng):
    x = np.repeat(rng.normal(size=(500, 1)), 2, axis=1)
    coefficients = fit_with_intercept(x, 3 * x[:, 0])
    np.testing.assert_allclose(sorted(coefficients[1:]), [0, 3])


def test_term_count_is_limited(rng):
    x = rng.normal(size=(500, 2 * MAX_TERM_COUNT))
    assert np.count_nonzero(fit_with_intercept(x, 10 * x.sum(axis=1))) == MAX_TERM_COUNT
