"""Single runs of the `ddre` program, as subprocesses."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
import time
from functools import partial

import numpy as np
import pandas as pd
import pytest

SMALL_RATIO = "ratio", "--config", "small.yaml"


def test_run_directory_is_complete_and_reproducible(ddre):
    process = ddre("ratio", "--config", "gauss.yaml")
    (out,) = (ddre.directory / "results").iterdir()
    metrics = json.loads((out / "metrics.json").read_text())
    assert "bundled example" in process.stderr and "KL divergence" in process.stdout
    assert metrics["kl"] == pytest.approx(metrics["truth"]["kl"], abs=0.08)
    assert {"weights.csv", "model.safetensors", "report.html", "columns.png", "checks.png"} <= {
        path.name for path in out.iterdir()
    }
    assert ddre.run_json("ratio", "--config", out / "config.yaml", "--out", out)["kl"] == metrics["kl"]


def test_shortcuts_replace_config_and_apply_preserves_rows(ddre, shifted):
    for name, mean in (("q", 1), ("p", 0)):
        shifted(mean).assign(label=mean, ratio="007").to_csv(ddre.directory / f"{name}.csv", index=False)
    metrics = ddre.run_json(
        "ratio", "--q", "q.csv", "--p", "p.csv", "--ignore", "label", "--set", "method=gaussian", "--out", "run"
    )
    assert metrics["overrides"] == {"method": "gaussian"}
    ddre("apply", "run", "--data", "p.csv", "--out", "scored.csv")
    input_lines, scored = ((ddre.directory / name).read_text().splitlines() for name in ("p.csv", "scored.csv"))
    assert [line.rsplit(",", 5)[0] for line in scored] == input_lines
    assert scored[0].endswith("ratio,log_ratio,ratio_2,log_ratio_se,unseen_label,out_of_range")
    table = pd.read_csv(ddre.directory / "scored.csv")
    assert np.abs(table.log_ratio - table.a + 0.5).mean() < 0.1
    assert table.log_ratio_se.between(0, 1, "neither").all() and not (table.unseen_label | table.out_of_range).any()
    ddre("apply", "run", "--data", "p.csv", "--out", "p.csv", status=2)


def test_checks_set_the_exit_status(ddre):
    assert ddre.run_json(*SMALL_RATIO, "--check", "kl < 2", "--check", "kl_lower < 0.1", status=3)["checks"] == {
        "kl < 2": True,
        "kl_lower < 0.1": False,
    }
    assert ddre.run_json(*SMALL_RATIO, "--set", "q.loc=50", "--check", "kl > 0", status=3)["kl"] is None
    assert "Did you mean 'kl'" in ddre(*SMALL_RATIO, "--check", "k1 < 2", status=2).stderr
    assert "never used" in ddre("ratio", "--config", "gauss.yaml", "--check", "kl < 9", status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["--help"], 0), ([*SMALL_RATIO, "--set", "train.step=1"], 2), (["schema"], 0), (["examples"], 0)],
)
def test_help_and_config_errors_never_import_jax(ddre, arguments, status):
    process = ddre(*arguments, status=status, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert " typer" in process.stderr and " jax" not in process.stderr and " numpy" not in process.stderr
    assert not (ddre.directory / "results").exists()


def test_help_imports_neither_config_types_nor_polars(ddre):
    imported = ddre("ratio", "--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert " ddre_cli.commands.ratio" in imported and " ddre_cli.config" not in imported and " polars" not in imported


def test_sweep_parent_does_not_import_jax(ddre):
    script = (
        "import atexit, sys; from ddre_cli.cli.app import main; "
        "atexit.register(lambda: print('jax imported:', 'jax' in sys.modules)); main()"
    )
    arguments = "sweep", "--config", "small.yaml", "--set", "method=gaussian", "--grid", "seed=0", "--quiet"
    output = subprocess.check_output([sys.executable, "-c", script, *arguments], cwd=ddre.directory, text=True)
    assert output == "jax imported: False\n"


def test_verbose_logs_stages_to_stderr_only(ddre):
    process = ddre(*SMALL_RATIO, "--json", "--no-plots", "--verbose")
    assert json.loads(process.stdout)["status"] == "ok"
    stages = re.findall(r"^\[ *[\d.]+ s\] Stage: (.*)$", process.stderr, re.MULTILINE)
    assert (stages[0], stages[-1]) == ("Loading inputs", "Writing the run directory") and len(stages) > 2


def test_cache_is_reused_across_settings_and_survives_damage(ddre):
    env = os.environ | {"DDRE_CACHE": str(ddre.directory / "cache")}
    cache = ddre.directory / "cache" / "programs"

    def list_cache_entries():
        return {*cache.iterdir(), *cache.parent.glob("compiled/*-cache")}

    first = ddre.run_json(*SMALL_RATIO, env=env)
    entries = list_cache_entries()
    ddre.run_json(*SMALL_RATIO, "--seed", 1, "--set", "train.learning_rate=3e-3", "--set", "train.steps=120", env=env)
    assert entries and list_cache_entries() == entries and cache.stat().st_mode & 0o77 == 0
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:100])
    rerun = ddre(*SMALL_RATIO, "--json", "--no-plots", "--quiet", env=env)
    assert json.loads(rerun.stdout)["kl"] == first["kl"] and not rerun.stderr


def test_concurrent_identical_runs_write_one_directory(ddre):
    runs = [ddre.start(*SMALL_RATIO, "--no-plots", "--quiet", program=ddre.forked_program) for _ in range(3)]
    assert [(run.communicate()[1], run.returncode) for run in runs] == [("", 0)] * 3
    (out,) = (ddre.directory / "results").iterdir()
    assert (out / "metrics.json").exists()


def test_failed_write_preserves_existing_files(ddre):
    ddre.run_json(*SMALL_RATIO, "--out", "run")
    pd.DataFrame({"x[0]": np.linspace(0, 1, 5000)}).to_csv(ddre.directory / "rows.csv", index=False)
    (ddre.directory / "scored.csv").write_text("earlier")
    before = {path: path.read_bytes() for path in ddre.directory.rglob("*") if path.is_file()}
    limit_file_size = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (20_000, 20_000))
    for arguments in (
        (*SMALL_RATIO, "--seed", 1, "--no-plots", "--force", "--out", "run"),
        ("apply", "run", "--data", "rows.csv", "--out", "scored.csv"),
        ("apply", "run", "--data", "rows.csv", "--out", "scored.parquet"),
    ):
        assert f"{arguments[-1]}: can't be written" in ddre(*arguments, status=1, preexec_fn=limit_file_size).stderr
    assert before == {path: path.read_bytes() for path in ddre.directory.rglob("*") if path.is_file()}


def test_sigint_stops_training(ddre):
    (ddre.directory / "sim.py").write_text(
        "import jax\n\ndef draw(key, n):\n    print('drawn', flush=True)\n    return jax.random.normal(key, (n,))\n"
    )
    source = "q={type: python, function: 'sim.py:draw', n: 2000}"
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore it
    with ddre.start(*SMALL_RATIO, "--set", "train.steps=1000000", "--set", source, preexec_fn=restore_sigint) as run:
        assert run.stderr.readline() == "drawn\n"
        time.sleep(2)
        run.send_signal(signal.SIGINT)
        try:
            status = run.wait(30)
        finally:
            run.kill()
        assert status == 130 and not (ddre.directory / "results").exists()


def test_saved_model_code_requires_allow_code(ddre):
    (ddre.directory / "m.py").write_text(
        "import numpyro, numpyro.distributions as d\nopen('ran', 'w').close()\n\n"
        "def plain():\n    numpyro.sample('s', d.Gamma(9.0, 3.0))\n\n"
        "def derived():\n    numpyro.deterministic('twice', 2 * numpyro.sample('s', d.Gamma(9.0, 3.0)))\n"
    )
    for name in ("plain", "derived"):
        ddre.run_json("elbo", "--set", f"target={{type: numpyro, function: 'm.py:{name}'}}", "--out", name)
    (ddre.directory / "ran").unlink()
    ddre("sample", "plain", "--out", "s.csv")
    ddre("compare", "plain", "derived", "--no-plots")
    assert pd.read_csv(ddre.directory / "s.csv").s.mean() == pytest.approx(3, abs=0.15)
    assert (
        "--allow-code" in ddre("sample", "derived", "--out", "s.csv", status=2).stderr
        and not (ddre.directory / "ran").exists()
    )
    ddre("sample", "derived", "--out", "s.csv", "--allow-code")
    assert pd.read_csv(ddre.directory / "s.csv").twice.mean() == pytest.approx(6, abs=0.3)
