"""A run directory refers to its inputs by digest, and has no copy of their rows."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import ddre_cli
from ddre_cli import BadInput
from ddre_cli.commands.registry import resolve_config
from ddre_cli.density_ratio.discriminators.ulsif import CENTER_COUNT, choose_centers
from ddre_cli.sweeps.trials import Trial

ROWS = pd.DataFrame({"y": [1.53125, -0.40625, 0.71875]})
TARGET = {
    "type": "model",
    "parameters": {"m": "Normal(0, 1)", "k": "Bernoulli(0.5)"},
    "observed": {"y": "Normal(m + k, 1)"},
}
OPTIONS = {"family": "mean_field", "train": {"steps": 50}}
NUMPYRO_MODEL = """
import pathlib, numpyro, numpyro.distributions as dist
from priors import SCALE
OFFSET = float(pathlib.Path(__file__).with_name("offset.txt").read_text())
def model():
    numpyro.deterministic("shifted", OFFSET + numpyro.sample("m", dist.Normal(0, SCALE)))
"""


def assert_no_rows(run_directory):
    for path in run_directory.iterdir():
        assert b"0.40625" not in path.read_bytes() and np.float64(-0.40625).tobytes() not in path.read_bytes(), path


def assert_posterior_of_k(run):
    log_evidence = [stats.multivariate_normal(np.full(3, k), 1 + np.eye(3)).logpdf(ROWS.y) for k in (0, 1)]
    assert run.sample(4000)["k"].mean() == pytest.approx(special.softmax(log_evidence)[1], abs=0.05)


def test_data_file_is_referenced_and_verified(tmp_path):
    (tmp_path / "project").mkdir()
    ROWS.to_csv(tmp_path / "project" / "rows.csv", index=False)
    ddre_cli.elbo(TARGET, data=tmp_path / "project" / "rows.csv", **OPTIONS).save(
        tmp_path / "project" / "run", plots=False
    )
    project = (tmp_path / "project").rename(tmp_path / "moved")
    assert_no_rows(project / "run")
    assert_posterior_of_k(ddre_cli.load(project / "run"))
    (ROWS + 1).to_csv(project / "rows.csv", index=False)
    with pytest.raises(BadInput, match=r"rows\.csv.*has changed"):
        ddre_cli.load(project / "run").sample(1)
    (project / "rows.csv").unlink()
    with pytest.raises(BadInput, match=r"rows\.csv.*is missing"):
        ddre_cli.load(project / "run").sample(1)


def test_data_frame_is_not_saved_and_can_be_supplied_again(tmp_path):
    result = ddre_cli.elbo(TARGET, data=ROWS, **OPTIONS)
    assert_no_rows(result.save(tmp_path, plots=False))
    assert result.sample(5).equals(ddre_cli.load(tmp_path, data=ROWS).sample(5))
    assert_posterior_of_k(result)
    for data, message in ((None, "was not saved"), (ROWS + 1, "differs")):
        with pytest.raises(BadInput, match=message):
            ddre_cli.load(tmp_path, data=data).sample(1)


def test_inline_data_is_part_of_the_config(tmp_path):
    ddre_cli.elbo(TARGET | {"data": ROWS.to_dict("list")}, **OPTIONS).save(tmp_path, plots=False)
    assert_posterior_of_k(ddre_cli.load(tmp_path))


def test_changed_code_input_invalidates_the_trial_and_the_saved_model(tmp_path):
    sources = {"model.py": NUMPYRO_MODEL, "priors.py": "SCALE = 2\n", "offset.txt": "10\n"}
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    target = {"type": "numpyro", "function": f"{tmp_path / 'model.py'}:model"}
    trial = Trial("base", resolve_config({"target": target, **OPTIONS}, "test"))
    run_directory = ddre_cli.elbo(target, **OPTIONS).save(tmp_path / trial.directory_name, plots=False)
    for name, source in sources.items():
        assert trial.is_finished(tmp_path)
        (tmp_path / name).write_text(source + "\n")
        assert not trial.is_finished(tmp_path)
        with pytest.raises(BadInput, match=f"{name}.*has changed"):
            ddre_cli.load(run_directory, allow_code=True).sample(1)
        (tmp_path / name).write_text(source)
    samples = ddre_cli.load(run_directory, allow_code=True).sample(4000)["shifted"]
    assert (samples.mean(), samples.std()) == pytest.approx((10, 2), abs=0.15)


@pytest.mark.parametrize("row_count", [3, 40, 3000])
def test_ulsif_centers_are_not_input_rows(rng, row_count):
    rows = rng.normal(size=(row_count, 4)).astype(np.float32)
    centers = choose_centers(rng, rows)
    assert centers.shape == (CENTER_COUNT, 4)
    assert np.linalg.norm(centers[:, None] - rows, axis=2).min() > 0.01
