"""The numerical settings under which ddre computes."""

from collections.abc import Iterator
from contextlib import contextmanager

lazy import jax
lazy import numpy as np
lazy import threadpoolctl


@contextmanager
def use_float64() -> Iterator[None]:
    """Enable float64 and full-precision matrix products in the calling thread.

    NumPy's floating-point warnings are disabled, because samplers routinely evaluate a density outside its support.
    """
    with jax.enable_x64(True), jax.default_matmul_precision("highest"), np.errstate(all="ignore"):
        yield


@contextmanager
def use_job_settings() -> Iterator[None]:
    """Apply `use_float64`, and limit BLAS to one thread: its idle threads busy-wait, and would starve XLA's."""
    with use_float64(), threadpoolctl.threadpool_limits(1, user_api="blas"):
        yield
