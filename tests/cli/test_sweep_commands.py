"""`ddre sweep` and `ddre compare`, run as subprocesses."""

import json
import re
import time

import distributed
import numpy as np
import pandas as pd
import psutil
import pytest
from scipy import stats

from ddre_cli.sweeps.runner import run_plan
from ddre_cli.sweeps.trials import plan_sweep
from ddre_cli.user_code import executors

SWEEP = "sweep", "--config", "small.yaml", "--no-plots", "--grid", "q.loc=0.5,1", "--grid", "seed=0,1,2"


def read_summary(ddre, name):
    return pd.read_csv(ddre.directory / name / "summary.csv").drop(columns=["out", "seconds"])


def list_finished_trials(ddre, name):
    return sorted((ddre.directory / name).glob("*/metrics.json"))


def wait_for_first_trial(ddre, run, name):
    while not list_finished_trials(ddre, name):
        assert run.poll() is None, run.stderr.read()
        time.sleep(0.02)


@pytest.fixture(scope="module")
def complete_sweep(module_ddre):
    """The log and the summary of an uninterrupted local sweep."""
    return module_ddre(*SWEEP, "--out", "complete", "--verbose").stderr, read_summary(module_ddre, "complete")


def test_killed_sweep_resumes_and_leaves_no_child_process(ddre, complete_sweep):
    log, expected_summary = complete_sweep
    assert len(re.findall(r"q\.loc=\S+, seed \d: \+[\d.]+ s Stage: Loading inputs", log)) == 6
    with ddre.start(*SWEEP, "--out", "interrupted", "--jobs", 1) as run:
        wait_for_first_trial(ddre, run, "interrupted")
        children = psutil.Process(run.pid).children()
        run.kill()
    alive = psutil.wait_procs(children, timeout=5)[1]
    assert children and all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    modification_times = {path: path.stat().st_mtime_ns for path in list_finished_trials(ddre, "interrupted")}
    assert ddre(*SWEEP, "--out", "interrupted", "--dry-run").stdout.count("to run") == 6 - len(modification_times) > 0
    ddre(*SWEEP, "--out", "interrupted")
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    pd.testing.assert_frame_equal(read_summary(ddre, "interrupted"), expected_summary)


def test_cluster_worker_loss_gives_same_summary(ddre, complete_sweep):
    _, expected_summary = complete_sweep
    settings = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
        "threads_per_worker": 1,
    }
    with (
        distributed.LocalCluster(n_workers=2, **settings) as cluster,
        ddre.start(*SWEEP, "--out", "cluster", "--scheduler", cluster.scheduler_address) as run,
    ):
        wait_for_first_trial(ddre, run, "cluster")
        psutil.Process(cluster.workers[0].pid).kill()
        assert len(list_finished_trials(ddre, "cluster")) < 6
        assert run.wait(200) == 0, run.stderr.read()
    pd.testing.assert_frame_equal(read_summary(ddre, "cluster"), expected_summary)


def test_trial_failure_is_isolated(ddre):
    (ddre.directory / "sim.py").write_text(
        "import os, jax\n\ndef good(key, n):\n    print('noise')\n    return jax.random.normal(key, (n,))\n\n"
        "def dies(key, n):\n    os._exit(9)\n\ndef raises(key, n):\n    return 1 / 0\n"
    )
    source = "--set", "q={type: python, n: 2000}", "--grid", "q.function=sim.py:dies,sim.py:raises,sim.py:good"
    metrics = ddre.run_json("sweep", "--config", "small.yaml", *source, "--jobs", 1, "--out", "s", status=1)
    assert list(read_summary(ddre, "s").status) == ["failed", "failed", "ok"]
    assert "status 9" in metrics["warnings"][0] and "line 11: ZeroDivisionError" in metrics["warnings"][1]


def test_all_trials_are_validated_before_any_runs(ddre):
    assert "train.steps=-1" in ddre(*SWEEP, "--grid", "train.steps=100,-1", status=2).stderr
    assert not (ddre.directory / "results").exists()


def test_compare_ranks_variants_with_special_characters_in_names(ddre):
    variants = {"=../<b>[red]good": {"method": "gaussian"}, "poor $x^$": {"train": {"steps": 1, "learning_rate": 1e-6}}}
    (ddre.directory / "c.yaml").write_text(json.dumps({"base": "small.yaml", "variants": variants, "seeds": [0, 1, 2]}))
    process = ddre("compare", "--config", "c.yaml", "--out", "c", "--check", "truth.log_ratio_mae < 0.15", status=3)
    assert "=../<b>[red]good is best" in process.stdout and "worse" in process.stdout
    assert read_summary(ddre, "c").name[0] == "'=../<b>[red]good" and len(list_finished_trials(ddre, "c")) == 6
    comparison = ddre.run_json("compare", *(path.parent for path in list_finished_trials(ddre, "c")))
    assert [row["verdict"] for row in comparison["ranking"].values()] == ["best", "worse"]


def test_bayes_factor_matches_closed_form(ddre):
    x = np.array([-1.0, 0, 1, 2])
    y = [-2.1, 0.3, 1.7, 4.4]
    base = {"type": "model", "data": {"x": list(x), "y": y}, "observed": {"y": "Normal(b * x, 1)"}}
    variants = {
        name: {"target": {"parameters": {"b": f"Normal(0, {scale})"}}} for name, scale in (("wide", 2), ("narrow", 0.5))
    }
    (ddre.directory / "c.yaml").write_text(json.dumps({"base": {"target": base}, "variants": variants}))
    models = ddre.run_json("compare", "--config", "c.yaml")["models"]
    wide, narrow = (stats.multivariate_normal(cov=s**2 * np.outer(x, x) + np.eye(4)).logpdf(y) for s in (2, 0.5))
    assert models["narrow"]["log_bayes_factor"] == pytest.approx(narrow - wide, abs=0.03)
    assert models["wide"]["probability"] == pytest.approx(1 / (1 + np.exp(narrow - wide)), abs=0.005)


def test_sweep_fails_its_trials_when_the_cluster_has_no_workers(tmp_path, monkeypatch):
    monkeypatch.setattr(executors, "WORKER_TIMEOUT_SECONDS", 0.5)
    plan = plan_sweep({"q": {"type": "normal"}, "p": {"type": "normal"}}, {"seed": [0, 1]}, "test")
    settings = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "processes": False}
    with distributed.LocalCluster(n_workers=1, worker_dashboard_address="127.0.0.1:0", **settings) as cluster:
        # The worker is stopped right after the sweep has connected and checked it.
        monkeypatch.setattr(executors, "_check_cluster", lambda *_: cluster.sync(cluster.workers[0].close))
        result = run_plan(plan, tmp_path, scheduler=cluster.scheduler_address)
    assert (result.status, result.failed) == ("failed", 2) and "no worker" in result.warnings[0]
