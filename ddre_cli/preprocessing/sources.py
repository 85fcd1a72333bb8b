"""The rows of q or p, and their sampling from a user's function."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ddre_cli.errors import BadInput
from ddre_cli.tables.conversion import convert_to_table
from ddre_cli.tables.table import Table
from ddre_cli.user_code.loader import wrap_user_errors
from ddre_cli.user_code.random_sources import RandomSource, find_random_source


class SampleSource(NamedTuple):
    """The rows of q or of p.

    Attributes:
        table: The rows.
        weight: The name of the weight column, if there is one.
    """

    table: Table
    weight: str | None = None


def sample_table(rng: np.random.Generator, sampler: Callable[..., object], row_count: int, source: object) -> Table:
    """Call a user's sampling function and convert its result to a table.

    Args:
        rng: The source of the seed.
        sampler: A function of a random source and n that returns n rows.
        row_count: The value of n.
        source: The table's name in messages.

    Raises:
        BadInput: `sampler` fails, or does not return `row_count` rows.
    """
    seed = rng.integers(2**31)

    def call_sampler(random_source: RandomSource) -> Table:
        with wrap_user_errors(source):
            return convert_to_table(sampler(random_source.create(seed), row_count), source)

    _, table = find_random_source(sampler, call_sampler, first=RandomSource.KEY)
    if len(table) != row_count:
        raise BadInput(f"{source}: the function returned {len(table)} rows for n={row_count}. Return n rows.")
    return table
