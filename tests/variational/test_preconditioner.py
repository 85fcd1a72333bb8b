import jax
import numpy as np
import pytest

from ddre_cli.runtime.precision import use_float64
from ddre_cli.variational.preconditioner import TERM_COUNT, Preconditioner
from ddre_cli.variational.preconditioner_fitting import fit_preconditioner


@pytest.fixture(autouse=True)
def float64():
    with use_float64():
        yield


@pytest.fixture
def preconditioner(rng):
    """Three variables and two context features, with every autoregressive coefficient nonzero."""
    is_earlier = np.arange(-3, 3)[:, None] < np.arange(3)
    coefficients = rng.normal(0, 0.3, (TERM_COUNT, 6, 3)) * is_earlier
    return Preconditioner(np.array([2, 0, 1]), rng.normal(size=3), rng.uniform(0.5, 2, 3), coefficients)


def test_log_det_matches_autodiff(rng, preconditioner):
    def transform_row(x, context):
        return preconditioner.forward_and_log_det(x[None], context[None])[0][0]

    x = rng.normal(size=(8, 3))
    context = rng.normal(size=(8, 2))
    jacobians = jax.jit(jax.vmap(jax.jacfwd(transform_row)))(x, context)
    np.testing.assert_allclose(preconditioner.forward_and_log_det(x, context)[1], np.linalg.slogdet(jacobians)[1])


def test_inverse_recovers_points(rng, preconditioner):
    x = rng.normal(size=(8, 3))
    context = rng.normal(size=(8, 2))
    z, _ = preconditioner.forward_and_log_det(x, context)
    np.testing.assert_allclose(preconditioner.inverse(z, context), x, atol=1e-10)


def test_fit_recovers_funnel_whose_scale_variable_is_last(rng):
    noise = rng.normal(size=(4000, 3))
    x = np.column_stack([noise[:, 1:] * np.exp(1.5 * noise[:, :1]), 3 * noise[:, 0]])
    context = np.zeros((len(x), 0))
    fitted = fit_preconditioner(x, context)
    assert fitted.order[fitted.find_scale_variables()].tolist() == [2]
    np.testing.assert_allclose(np.std(fitted.forward_and_log_det(x, context)[0] - noise, axis=0), 0, atol=0.08)


def test_fit_recovers_banana_with_context(rng):
    noise = rng.normal(size=(4000, 2))
    context = rng.normal(size=(4000, 1))
    first = 2 * context[:, 0] + noise[:, 0]
    x = np.column_stack([first, (first - 1) ** 2 + 0.1 * noise[:, 1]])
    fitted = fit_preconditioner(x, context)
    assert fitted.find_scale_variables().size == 0
    np.testing.assert_allclose(np.std(fitted.forward_and_log_det(x, context)[0] - noise, axis=0), 0, atol=0.08)


def test_fit_keeps_small_linear_term_beside_strong_quadratic_term(rng):
    noise = rng.normal(size=(4000, 3))
    x = np.column_stack([noise[:, :2], 10 * noise[:, 0] ** 2 + 0.2 * noise[:, 1] + 0.05 * noise[:, 2]])
    context = np.zeros((len(x), 0))
    z, _ = fit_preconditioner(x, context, np.arange(3)).forward_and_log_det(x, context)
    assert np.std(z[:, 2] - noise[:, 2]) < 0.08
