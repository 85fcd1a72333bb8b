"""Format 1 runs of each discriminator and variational family, with the outputs of the release that saved them.

The tolerances allow only float32 rounding, so a change to a constant that the saved arrays depend on fails here.
`copula` has no fixture because only `mi` fits it, and `mi` saves no model.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import ddre_cli

DISCRIMINATOR_RUNS = Path(__file__).with_name("format1") / "discriminators"
FAMILY_RUNS = Path(__file__).with_name("format1") / "families"
EXPECTED_RATIOS = json.loads((DISCRIMINATOR_RUNS / "expected.json").read_text())
EXPECTED_SAMPLES = json.loads((FAMILY_RUNS / "expected.json").read_text())


@pytest.mark.parametrize("name", EXPECTED_RATIOS)
def test_stored_discriminator_reproduces_log_ratios(name):
    run = ddre_cli.load(DISCRIMINATOR_RUNS / name)
    expected = EXPECTED_RATIOS[name]
    assert run.contributions[name.removesuffix("_ranked")] > 0.5
    assert sorted(run.tables) == expected["tables"]
    np.testing.assert_allclose(run.apply(expected["rows"])["log_ratio"], expected["values"], rtol=2e-5, atol=1e-4)


@pytest.mark.parametrize("name", EXPECTED_SAMPLES)
def test_stored_family_reproduces_seeded_samples(name):
    run = ddre_cli.load(FAMILY_RUNS / name)
    expected = EXPECTED_SAMPLES[name]
    assert sorted(run.tables) == expected["tables"]
    samples = run.sample(expected["count"], seed=0)
    assert samples.columns == list(expected["draws"])
    np.testing.assert_allclose(samples.to_numpy().T, list(expected["draws"].values()), rtol=2e-5, atol=1e-4)


def test_stored_conditional_flow_reproduces_log_z():
    """log Z is a Monte Carlo estimate, so its tolerance is statistical. The last row is outside the fitted range."""
    expected = EXPECTED_SAMPLES["conditional"]
    log_z = ddre_cli.load(FAMILY_RUNS / "conditional").apply(expected["rows"])["log_z"]
    assert log_z.to_list() == pytest.approx(expected["values"], abs=0.02)


def test_stored_simulator_reproduces_inferences():
    """It has a sampled prior, failures, a count and a censored output. Resampling amplifies rounding a little."""
    directory = Path(__file__).with_name("format1") / "simulators"
    expected = json.loads((directory / "expected.json").read_text())
    run = ddre_cli.load(directory / "sbi")
    assert sorted(run.tables) == expected["tables"]
    scored = run.apply(expected["rows"])
    for name, values in expected["values"].items():
        assert scored[name].to_list() == pytest.approx(values, abs=0.003)
