"""Fixtures for the tests of preprocessing."""

import pytest

from ddre_cli.config.commands import RatioOptions
from ddre_cli.preprocessing.sources import SampleSource
from ddre_cli.preprocessing.two_sample import prepare_ratio
from ddre_cli.tables.conversion import convert_to_table
from ddre_cli.tables.readers import read_table


@pytest.fixture
def prepare_samples():
    """Return `prepare_ratio` as a function of two paths or in-memory tables, and the options as keywords."""

    def prepare_tables(q, p, **options):
        tables = (read_table(rows) if hasattr(rows, "suffix") else convert_to_table(rows, "table") for rows in (q, p))
        return prepare_ratio(*map(SampleSource, tables), RatioOptions(**options))

    return prepare_tables
