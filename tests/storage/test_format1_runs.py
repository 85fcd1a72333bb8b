"""The run directories in format1/ are from the first release. They must give these values in every later one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ddre_cli
from ddre_cli import BadInput

FIXTURES = Path(__file__).with_name("format1")
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED)
def test_stored_run_reproduces_values(name):
    run = ddre_cli.load(FIXTURES / name)
    expected = EXPECTED[name]
    assert repr(run) == expected["answer"] and sorted(run.tables) == expected["tables"]
    if "rows" in expected:
        np.testing.assert_allclose(
            run.apply(expected["rows"])[expected["column"]], expected["values"], atol=expected["tolerance"]
        )
    if "means" in expected:
        np.testing.assert_allclose(run.sample(20_000).mean().row(0), expected["means"], atol=0.05)


@pytest.mark.parametrize(
    ("file", "corrupt", "pattern"),
    [
        ("model.safetensors", lambda data: data[:-9], "damaged"),
        ("model.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "damaged"),
        ("model.json", lambda data: data[:20], r"model\.json.*damaged"),
        ("model.json", lambda data: data.replace(b'"format": 1', b'"format": 2'), "newer ddre"),
    ],
)
def test_damaged_or_newer_model_is_rejected(tmp_path, file, corrupt, pattern):
    run = shutil.copytree(FIXTURES / "ratio", tmp_path / "run")
    (run / file).write_bytes(corrupt((run / file).read_bytes()))
    with pytest.raises(BadInput, match=pattern):
        ddre_cli.load(run)
