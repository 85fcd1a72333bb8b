"""Running a user's simulator."""

import importlib.util
import os
import sys
from functools import partial

import jax
import numpy as np
import pytest
from distributed import LocalCluster

from ddre_cli.config.validation import FunctionReference
from ddre_cli.errors import BadInput
from ddre_cli.runtime.precision import use_float64
from ddre_cli.user_code import simulation_runner
from ddre_cli.user_code.loader import load_function
from ddre_cli.user_code.random_sources import RandomSource
from ddre_cli.user_code.simulation_runner import SimulationTable, run_simulations
from ddre_cli.user_code.simulator import Simulator

SEEDS = np.arange(40)
ROWS = np.linspace(0, 1, 40)[:, None]
UNRELIABLE_SOURCE = """
import os
def simulate(rng, a):
    print("noise")
    if a > 0.99:
        os._exit(7)
    if a > 0.9:
        raise RuntimeError("diverged")
    return None if a < 0.05 else {"y": [a, rng.normal()]}
"""


def simulate_all(function, location="simulate", directory=None, scheduler=None):
    with use_float64():
        simulator, index = Simulator(function, location, {"a": ()}).probe(SEEDS, ROWS)
        table = SimulationTable(SEEDS, ROWS, np.full((len(ROWS), simulator.output_count), np.nan), directory)
        run_simulations(simulator, table, index, scheduler)
    return simulator, table


@pytest.mark.parametrize("use_cluster", [False, True])
def test_failures_and_crashes_affect_only_their_rows(tmp_path, use_cluster):
    reference = FunctionReference(tmp_path / "unreliable.py", "simulate")
    reference.file.write_text(UNRELIABLE_SOURCE)
    if use_cluster:
        with LocalCluster(
            n_workers=1, processes=False, host="127.0.0.1", protocol="tcp", dashboard_address=None
        ) as cluster:
            _, table = simulate_all(load_function(reference), reference, scheduler=cluster.scheduler_address)
    else:
        _, table = simulate_all(load_function(reference), reference)
    expected = np.column_stack([ROWS, [np.random.default_rng(seed).normal() for seed in SEEDS]])
    np.testing.assert_array_equal(table.outputs, np.where((ROWS < 0.05) | (ROWS > 0.9), np.nan, expected))
    assert "diverged" in table.error_message


def simulate_process_id(rng, a, scale=1):
    return [scale * a, os.getpid()]


@pytest.mark.parametrize("module_name", ["loaded_from_path", "colorsys"])  # the second shadows an importable module
def test_function_of_unimportable_module_runs_in_child_processes(tmp_path, monkeypatch, module_name):
    (path := tmp_path / "model.py").write_text("def get_scale():\n    return 3\n")
    spec = importlib.util.spec_from_file_location(module_name, path)
    monkeypatch.setitem(sys.modules, module_name, module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    monkeypatch.setattr(simulation_runner, "MAX_SERIAL_SECONDS", 0)
    _, table = simulate_all(lambda rng, a: partial(simulate_process_id, scale=module.get_scale())(rng, a))
    np.testing.assert_array_equal(table.outputs[:, :1], 3 * ROWS)
    assert (table.outputs[:, 1] == os.getpid()).sum() == 1  # the probe


def test_checkpoint_keeps_finished_simulations(tmp_path, monkeypatch):
    monkeypatch.setattr(simulation_runner, "MAX_SERIAL_SECONDS", np.inf)
    calls = []

    def simulate(rng, a):
        calls.append(a)
        return a + rng.normal()

    _, first = simulate_all(simulate, directory=tmp_path / "checkpoint")
    calls.clear()
    _, second = simulate_all(simulate, directory=tmp_path / "checkpoint")
    assert len(calls) == 1  # the probe
    np.testing.assert_array_equal(first.outputs, second.outputs)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda rng, a: a + jax.random.normal(rng), RandomSource.KEY),
        (lambda source, a: a + source.normal(), RandomSource.GENERATOR),
        (lambda seed, a: a + np.random.RandomState(seed).normal(), RandomSource.SEED),
    ],
)
def test_random_source_is_detected(function, expected):
    simulator, table = simulate_all(function)
    assert simulator.source is expected
    assert 0.6 < (table.outputs - ROWS).std() < 1.4


def test_numpy_noise_is_not_frozen_by_compilation():
    rng = np.random.default_rng(0)
    _, table = simulate_all(lambda key, a: a + rng.normal())
    assert (table.outputs - ROWS).std() > 0.6


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rng, b: b, "unexpected keyword argument 'a'"),
        (lambda rng, a: np.zeros(1 + (a > 0.5)), "fixed size"),
        (lambda rng, a: np.nan, "no simulation returned finite outputs"),
    ],
)
@pytest.mark.parametrize("max_serial_seconds", [0, np.inf])
def test_broken_simulator_is_bad_input(monkeypatch, function, message, max_serial_seconds):
    monkeypatch.setattr(simulation_runner, "MAX_SERIAL_SECONDS", max_serial_seconds)
    with pytest.raises(BadInput, match=message):
        simulate_all(function)
