import pytest

from ddre_cli.runtime.precision import use_float64


@pytest.fixture(autouse=True)
def enable_float64():
    with use_float64():
        yield
