import jax.numpy as jnp
import numpy as np
import pytest

from ddre_cli.numerics.training import CHUNK_STEP_COUNT, WARMUP_FRACTION, Schedule, iterate_training, minimize_loss


def compute_squared_error(params, scale, batch):
    return scale * jnp.mean(jnp.square(params - batch))


def compute_loss_with_nan_gradient(params, constants, batch):
    return jnp.sqrt(jnp.square(params[0])) + jnp.square(params[1] - 1)


def record_learning_rate(rates, constants, batch, learning_rate):
    return jnp.append(rates[1:], learning_rate), learning_rate


def test_adam_finds_mean_of_batches(rng):
    def sample_batches(count):
        return rng.normal([2, -1], 1, (count, 64, 2))

    params, losses = minimize_loss(
        compute_squared_error, np.zeros(2, np.float32), 3.0, sample_batches, Schedule(300, 0.1)
    )
    assert params.dtype == np.float32
    assert params == pytest.approx([2, -1], abs=0.05)
    assert len(losses) == 300 // CHUNK_STEP_COUNT
    assert losses[-1] == pytest.approx(3, abs=0.15)


def test_nan_gradient_leaves_its_parameter_unchanged():
    params, _ = minimize_loss(compute_loss_with_nan_gradient, np.zeros(2, np.float32), (), np.zeros, Schedule(200, 0.1))
    assert params[0] == 0
    assert params[1] == pytest.approx(1, abs=0.01)


def test_learning_rate_warms_up_decays_and_is_zero_after_last_step():
    initial = np.zeros(2 * CHUNK_STEP_COUNT, np.float32)
    *_, (rates, _) = iterate_training(record_learning_rate, initial, (), np.zeros, Schedule(80, 0.5))
    progress = (np.arange(80) + 0.5) / 80
    expected = 0.5 * np.minimum(progress / WARMUP_FRACTION, 1) * np.cos(np.pi * progress / 2) ** 2
    np.testing.assert_allclose(rates[:80], expected, atol=1e-6)
    assert not np.any(rates[80:])
