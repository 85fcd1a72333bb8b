import threading
import time

import jax
import numpy as np
from jax.tree_util import Partial

from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.runtime.precision import use_float64


@use_float64()
def test_callback_is_never_called_concurrently(monkeypatch, rng):
    monkeypatch.setenv("DDRE_THREADS", "4")
    lock = threading.Lock()

    def negate_exclusively(x):
        assert lock.acquire(blocking=False)
        time.sleep(0.01)
        lock.release()
        return -np.asarray(x)

    def compute_log_density(x, y):
        return jax.pure_callback(negate_exclusively, jax.ShapeDtypeStruct((), x.dtype), x[0], vmap_method="expand_dims")

    density = LogDensity.create(Partial(compute_log_density), Partial(lambda noise, y: noise), np.zeros(1, bool))
    x = rng.normal(size=(8 * density.batch_size, 1))
    np.testing.assert_allclose(density.log_prob(x), -x[:, 0], rtol=1e-6)
