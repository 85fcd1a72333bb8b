"""Digests of in-memory inputs, from which a run of the Python API gets its `problem` digest."""

import hashlib
import re

import numpy as np
import polars as pl
lazy import jax

lazy from ddre_cli.numerics.log_density import LogDensity

PROBE_POINT_COUNT = 64


def hash_frame(frame: pl.DataFrame) -> str:
    """Return a digest of the schema and rows of `frame`.

    It uses polars' row hash, which is fast but may change between versions of polars. Runs from such versions are then
    treated as different problems.
    """
    digest = hashlib.sha256(repr(frame.schema).encode())
    if frame.width:
        digest.update(frame.hash_rows().to_numpy().tobytes())
    return digest.hexdigest()


def hash_log_density(density: LogDensity) -> str:
    """Return a digest of the traced computation of `density`, with its constants, and of its values at fixed points.

    The values cover the arrays that a nested `jax.jit` captures, which the trace does not expose.
    """
    points = density.sample_initial_points(np.random.default_rng(0), PROBE_POINT_COUNT)
    jaxpr = jax.make_jaxpr(density.log_density)(points[0], density.y)
    digest = hashlib.sha256(re.sub(r" at 0x[0-9a-f]+", "", str(jaxpr)).encode())
    for array in (*jaxpr.consts, density.log_prob(points)):
        if not jax.dtypes.issubdtype(getattr(array, "dtype", float), jax.dtypes.prng_key):
            digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()
