"""Running ddre and its peers as timed processes, and printing Markdown tables."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
DDRE = Path(sys.executable).with_name("ddre")
_TEMPORARY_ROOT = tempfile.TemporaryDirectory(prefix="ddre-bench-")


class ProcessResult(NamedTuple):
    """The standard output, wall time and peak resident memory of a finished process."""

    stdout: str
    seconds: float
    peak_megabytes: float


def make_temporary_directory():
    """Return a new empty directory, which is deleted when this process exits."""
    return Path(tempfile.mkdtemp(dir=_TEMPORARY_ROOT.name))


def use_empty_cache():
    """Return a context manager within which ddre's processes use one new compilation cache."""
    return mock.patch.dict(os.environ, DDRE_CACHE=str(make_temporary_directory()))


def run_process(*arguments):
    """Run the command line `arguments` and return its `ProcessResult`, or raise `RuntimeError` if it fails."""
    start_time = time.perf_counter()
    with subprocess.Popen(
        list(map(str, arguments)), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        stdout = process.stdout.read()
        _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        raise RuntimeError(f"{arguments} exited with status {os.waitstatus_to_exitcode(wait_status)}.")
    return ProcessResult(stdout, time.perf_counter() - start_time, usage.ru_maxrss / 1024)


def run_ddre(command, config):
    """Run the ddre `command` on the mapping `config` without plots, and return its metrics and its seconds."""
    directory = make_temporary_directory()
    config_path = directory / "config.yaml"
    config_path.write_text(json.dumps(config))
    process = run_process(DDRE, command, "-c", config_path, "--out", directory / "run", "--json", "--no-plots")
    return json.loads(process.stdout), process.seconds


def run_peer(name, argument):
    """Run the peer `name` of peers.py on `argument`, and return its result and its seconds."""
    interpreter = os.environ.get("PEER_PYTHON", sys.executable)
    process = run_process(interpreter, BENCHMARK_DIRECTORY / "peers.py", name, argument)
    return json.loads(process.stdout.splitlines()[-1]), process.seconds


def format_estimate(metrics, name):
    """Return the estimate `name` in `metrics` with its standard error, or "null" if it was withheld."""
    return "null" if metrics[name] is None else f"{metrics[name]:.3f} ± {metrics[f'{name}_se']:.3f}"


def print_row(*cells):
    """Print `cells` as a row of a Markdown table, with three decimals for a float."""
    print("|", " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def print_header(*names):
    """Start a Markdown table with the columns `names`."""
    print()
    print_row(*names)
    print("|---" * len(names) + "|")
