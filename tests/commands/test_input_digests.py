"""Runs of the Python API have the same `problem` digest only if they have the same inputs."""

import datetime
import decimal

import jax.numpy as jnp
import numpy as np
import numpyro
import polars as pl
import pytest
from numpyro import distributions

import ddre_cli
from ddre_cli.commands.input_digests import hash_frame, hash_log_density
from ddre_cli.runtime.precision import use_float64
from ddre_cli.tables.conversion import convert_to_table
from ddre_cli.targets.factory import build_function_problem, build_numpyro_problem


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1.0, None], pl.Float64),
        (["a", "b"], pl.String),
        (["a", "b"], pl.Categorical),
        ([[1.0, 2.0], [3.0, 4.0]], pl.List(pl.Float64)),
        ([[1.0, 2.0], [3.0, 4.0]], pl.Array(pl.Float64, 2)),
        ([["a"], ["b"]], pl.List(pl.String)),
        ([{"a": 1}, {"a": 2}], pl.Struct({"a": pl.Int64})),
        ([decimal.Decimal("1.5"), decimal.Decimal("2.5")], pl.Decimal(4, 1)),
        ([datetime.date(2026, 1, 1), None], pl.Date),
        ([frozenset("a"), frozenset("b")], pl.Object),
    ],
)
def test_frame_digest_depends_on_values_order_and_names(values, dtype):
    def compute_digest(name, cells):
        return hash_frame(convert_to_table(pl.Series(name, cells, dtype).to_frame(), "test").frame)

    assert compute_digest("a", values) == compute_digest("a", list(values))
    assert len({compute_digest("a", values), compute_digest("a", values[::-1]), compute_digest("b", values)}) == 3


def test_function_digest_detects_a_distant_mode():
    def compute_digest(location):
        def log_density(x):
            return jnp.logaddexp(-jnp.sum(x**2), -1e6 * jnp.sum((x - location) ** 2))

        with use_float64():
            return hash_log_density(build_function_problem(log_density, 2, "test").density)

    assert compute_digest(np.full(2, 1e4)) == compute_digest(np.full(2, 1e4)) != compute_digest(np.full(2, 2e4))


def test_numpyro_digest_depends_on_data():
    def model(y):
        numpyro.sample("y", distributions.Normal(numpyro.sample("mean", distributions.Normal())), obs=y)

    def compute_digest(*y):
        with use_float64():
            return hash_log_density(build_numpyro_problem(model, {"y": np.array(y)}, "test").density)

    assert compute_digest(1.0, 2.0) == compute_digest(1.0, 2.0) != compute_digest(1.0, 3.0)


def test_ratio_problem_digest_covers_rows_and_weights_but_not_seed(shifted):
    def compute_digest(q, **options):
        return ddre_cli.ratio(q, p, method="gaussian", **options).problem

    q = shifted(1, 200)
    p = shifted(0, 200)
    digest = compute_digest(q)
    assert digest == compute_digest(q.copy(), seed=1)
    assert len({digest, compute_digest(q + 0.1), compute_digest(q, p_weight=np.linspace(1, 2, 200))}) == 3
