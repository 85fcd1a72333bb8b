"""Fixtures for the tests of tables."""

import pytest

from ddre_cli.tables.readers import read_table


@pytest.fixture
def read_content(tmp_path):
    """Return a function that writes text or bytes to a file and reads the file as a table."""

    def write_and_read(content, name="t.csv", options=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, options)

    return write_and_read
