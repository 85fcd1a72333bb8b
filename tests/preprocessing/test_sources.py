"""Sampling functions as sources of q and p."""

import jax
import pytest

from ddre_cli.errors import BadInput
from ddre_cli.preprocessing.sources import sample_table


@pytest.mark.parametrize(
    "sampler", [lambda rng, n: rng.normal(3, 1, n), lambda rng, n: 3 + jax.random.normal(rng, (n,))]
)
def test_function_gets_the_random_source_that_it_accepts(rng, sampler):
    assert sample_table(rng, sampler, 1000, "q").frame["x[0]"].mean() == pytest.approx(3, abs=0.15)


def test_error_is_that_of_the_suggested_source(rng):
    with pytest.raises(BadInput, match="scale < 0"):
        sample_table(rng, lambda rng, n: rng.normal(0, -1, n), 10, "q")
