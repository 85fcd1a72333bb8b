"""Runs of version 0.2.0 whose priors have since changed their transform, dimension or discrete states."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import ddre_cli

RUNS = Path(__file__).with_name("format1") / "coordinates"
EXPECTED_SAMPLES = json.loads((RUNS / "expected.json").read_text())
SAMPLE_COUNT = 20


@pytest.mark.parametrize("name", EXPECTED_SAMPLES)
def test_legacy_coordinates_reproduce_seeded_samples(name):
    samples = ddre_cli.load(RUNS / name).sample(SAMPLE_COUNT, seed=0)
    assert samples.columns == list(EXPECTED_SAMPLES[name])
    np.testing.assert_allclose(samples.to_numpy().T, list(EXPECTED_SAMPLES[name].values()), rtol=2e-5, atol=1e-4)


def test_later_version_decodes_onto_every_mixture_component(tmp_path):
    """The coordinate that version 0.2.0 maps onto the first component's [4, 6] maps onto [0, 10]."""
    run = shutil.copytree(RUNS / "mixture", tmp_path / "run")
    metrics_path = run / "metrics.json"
    metrics_path.write_text(metrics_path.read_text().replace('"0.2.0"', '"0.3.0"'))
    expected = 5 * (np.array(EXPECTED_SAMPLES["mixture"]["m"]) - 4)
    np.testing.assert_allclose(ddre_cli.load(run).sample(SAMPLE_COUNT, seed=0)["m"], expected, atol=1e-3)
