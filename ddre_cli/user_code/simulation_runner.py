"""Runs many simulations: compiled if JAX can trace them, and otherwise in child processes, with a checkpoint."""

import logging
import math
import os
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from ddre_cli.config.validation import FunctionReference
from ddre_cli.errors import BadInput, RunFailed
from ddre_cli.progress import report_progress
from ddre_cli.runtime.threads import get_core_count
from ddre_cli.user_code.child_process import ChildRequest
from ddre_cli.user_code.executors import Pool, iter_replies, open_pool
from ddre_cli.user_code.loader import load_function
from ddre_cli.user_code.pickling import PickledFunction, pickle_function
from ddre_cli.user_code.random_sources import RandomSource
from ddre_cli.user_code.simulator import Simulations, Simulator

logger = logging.getLogger(__name__)

MAX_SERIAL_SECONDS = 2.0  # for a function in memory; child processes take about half as long to start
CHUNK_SECONDS = 0.5  # of simulation in one request, which is also the most that a crash loses on each core
MIN_CHUNK_COUNT = 16  # in case the timed simulation was unusually quick
COMPILED_BATCH_SIZE = 256
MAX_CRASH_COUNT = 100  # each costs the start of a process


@dataclass
class SimulationTable:
    """The simulations of one run. Those that are finished are also kept in `directory`, if there is one."""

    seeds: np.ndarray  # [n]
    rows: np.ndarray  # [n, v]
    outputs: np.ndarray  # [n, d]
    directory: Path | None
    is_finished: np.ndarray = field(init=False)  # [n]
    error_message: str | None = None  # of one failed simulation

    def __post_init__(self) -> None:
        self.is_finished = np.zeros(len(self.rows), bool)
        for path in self.directory.glob("*.npz") if self.directory else ():
            with suppress(OSError, ValueError, EOFError), np.load(path) as chunk:
                self.outputs[chunk["indices"]] = chunk["outputs"]
                self.is_finished[chunk["indices"]] = True
        logger.info("%d of %d simulations are in the checkpoint", self.is_finished.sum(), len(self.rows))

    def record_chunk(self, indices: np.ndarray, simulations: Simulations) -> None:
        """Store `simulations` as the rows at `indices`."""
        self.outputs[indices] = simulations.outputs
        self.is_finished[indices] = True
        self.error_message = self.error_message or simulations.error_message
        report_progress("Simulating", 0.05 + 0.25 * self.is_finished.mean())
        if self.directory:
            with suppress(OSError):  # without a checkpoint a run only can't resume
                self.directory.mkdir(exist_ok=True)
                with (path := self.directory / uuid.uuid4().hex).open("wb") as file:
                    np.savez(file, indices=indices, outputs=simulations.outputs)
                path.replace(path.with_suffix(".npz"))

    def split_pending(self, chunk_size: int) -> list[np.ndarray]:
        """Return the indices of the unfinished rows, in chunks of at most `chunk_size`."""
        pending = np.flatnonzero(~self.is_finished)
        return [pending[start : start + chunk_size] for start in range(0, len(pending), chunk_size)]


def delete_checkpoint(directory: Path | None) -> None:
    """Delete `directory`, once its simulations are saved elsewhere."""
    if directory:
        shutil.rmtree(directory, ignore_errors=True)


@cache
def _load_simulator_function(source: FunctionReference | PickledFunction) -> Callable[..., Any]:
    os.environ.update(JAX_ENABLE_X64="1", JAX_PLATFORMS="cpu")
    return load_function(source) if isinstance(source, FunctionReference) else source.load_function()


def _simulate_in_child(
    source: FunctionReference | PickledFunction, simulator: Simulator, seeds: np.ndarray, rows: np.ndarray
) -> Simulations:
    return replace(simulator, function=_load_simulator_function(source)).simulate_rows(seeds, rows)


def _run_compiled(simulator: Simulator, table: SimulationTable, probe_index: int) -> None:
    """Simulate in compiled batches, unless tracing fails or changes a result, as it does to NumPy's random numbers."""
    program = simulator.compile_batch()

    def simulate_batch(indices: np.ndarray) -> np.ndarray:
        padded = np.resize(indices, COMPILED_BATCH_SIZE)
        return np.asarray(program(table.seeds[padded], table.rows[padded]))[: len(indices)]

    probed = np.array([probe_index])
    try:
        expected = simulator.simulate_rows(table.seeds[probed], table.rows[probed]).outputs
        np.testing.assert_allclose(simulate_batch(probed), expected, rtol=1e-4, atol=1e-8)
    except Exception as error:
        logger.info("Fallback: %s is not compiled: %s", simulator.location, type(error).__name__)
        return
    for indices in table.split_pending(COMPILED_BATCH_SIZE):
        table.record_chunk(indices, Simulations(simulate_batch(indices)))


def _run_in_pool(pool: Pool, call: Callable[..., Simulations], table: SimulationTable, chunk_size: int) -> None:
    """Simulate every pending row. A chunk that kills its process is repeated row by row, to find the failed rows."""
    crash_count = 0
    for size in dict.fromkeys([chunk_size, 1]):
        requests = [
            (indices, ChildRequest(partial(call, table.seeds[indices], table.rows[indices]), 1, pool.pool_id))
            for indices in table.split_pending(size)
        ]
        for indices, reply in iter_replies(pool, requests):
            crash_count += reply.has_died
            if reply.error_message is None:
                table.record_chunk(indices, reply.value)
            elif reply.is_bad_input:
                raise BadInput(reply.error_message)
            elif not reply.has_died or crash_count > MAX_CRASH_COUNT:
                raise RunFailed(f"A simulation could not be run: {reply.error_message}")
            elif size == 1:
                table.record_chunk(indices, Simulations(table.outputs[indices] * np.nan, reply.error_message))


def run_simulations(simulator: Simulator, table: SimulationTable, probe_index: int, scheduler: str | None) -> None:
    """Finish every simulation of a table. The results do not depend on where they run.

    Args:
        simulator: The probed simulator.
        table: The seeds and parameters, and the outputs to fill.
        probe_index: A row that is known to succeed.
        scheduler: The address of a Dask scheduler, or None to use this machine's cores.

    Raises:
        BadInput: If the outputs vary in shape, or the cluster is unusable.
        RunFailed: If the cluster loses its workers, or many simulations kill their processes.
    """
    if simulator.source is RandomSource.KEY and not scheduler:
        _run_compiled(simulator, table, probe_index)
    if table.is_finished.all():
        return
    start_time = time.perf_counter()
    probed = np.array([probe_index])
    simulations = simulator.simulate_rows(table.seeds[probed], table.rows[probed])
    seconds = time.perf_counter() - start_time
    table.record_chunk(probed, simulations)
    chunk_size = math.ceil(min(CHUNK_SECONDS / seconds, len(table.rows) / MIN_CHUNK_COUNT))
    source: FunctionReference | PickledFunction | None = None
    if isinstance(simulator.location, FunctionReference):
        source = simulator.location
    elif scheduler or seconds * len(table.rows) > MAX_SERIAL_SECONDS:
        try:
            source = pickle_function(simulator.function)
        except Exception as error:
            if scheduler:
                raise BadInput(f"{simulator.location} can't be sent to a Dask worker: {error}") from None
            logger.info("Fallback: %s runs in one process, because it cannot be pickled: %s", simulator.location, error)
    if source is None:
        for indices in table.split_pending(chunk_size):
            table.record_chunk(indices, simulator.simulate_rows(table.seeds[indices], table.rows[indices]))
        return
    with open_pool(get_core_count(), scheduler) as pool:
        _run_in_pool(pool, partial(_simulate_in_child, source, replace(simulator, function=object)), table, chunk_size)
