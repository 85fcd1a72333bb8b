"""The same commands on the CPU and on a GPU, and the transfers to the device that they make."""

import contextlib
import json
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import polars as pl
from harness import (
    DDRE,
    format_estimate,
    make_temporary_directory,
    print_header,
    print_row,
    run_process,
    use_empty_cache,
)

METRIC_BY_COMMAND = {
    "ratio --q q.csv --p p.csv": "kl",
    "ratio --config penguins.yaml": "kl",
    "ratio --config far_apart.yaml": "kl",
    "mi --config mi.yaml": "mi",
    "elbo --config eight_schools.yaml": "log_z",
    "elbo --config double_well.yaml": "log_z",
    "sbi --config epidemic.yaml": "log_z",
}


def _write_large_tables():
    """Return a directory with q.csv and p.csv: 500,000 rows each of Gaussians in 20 columns, whose KL is 0.225."""
    directory = make_temporary_directory()
    rng = np.random.default_rng(0)
    for name, shift in (("q", 0.15), ("p", 0)):
        pl.DataFrame(rng.normal(shift, 1, (500_000, 20))).write_csv(directory / f"{name}.csv", float_precision=6)
    return directory


def _run_cold_and_warm(command, metric, platforms):
    """Return two table cells: the estimate `metric`, and the seconds with an empty cache and with a full one."""
    with mock.patch.dict(os.environ, JAX_PLATFORMS=platforms), use_empty_cache():
        cold, warm = (
            run_process(DDRE, *command.split(), "--out", make_temporary_directory(), "--json", "--no-plots")
            for _ in range(2)
        )
    return format_estimate(json.loads(warm.stdout), metric), f"{cold.seconds:.1f} / {warm.seconds:.1f}"


def print_device_timings():
    """Print each command's estimate and time on the CPU and on the default GPU, if there is one."""
    if run_process(sys.executable, "-c", "import jax; print(jax.default_backend())").stdout.strip() == "cpu":
        print("\nJAX finds no GPU.")
        return
    print_header("command", "metric", "CPU", "CPU s", "GPU", "GPU s")
    with contextlib.chdir(_write_large_tables()):
        for command, metric in METRIC_BY_COMMAND.items():
            print_row(
                command, metric, *_run_cold_and_warm(command, metric, "cpu"), *_run_cold_and_warm(command, metric, "")
            )


def print_transfer_counts():
    """Print how many host-to-device transfers JAX logs for each command. It logs them on a CPU too."""
    print_header("command", "transfers")
    environment = os.environ | {"JAX_TRANSFER_GUARD": "log_explicit", "TF_CPP_MIN_LOG_LEVEL": "0"}
    with contextlib.chdir(_write_large_tables()):
        for command in METRIC_BY_COMMAND:
            arguments = [DDRE, *command.split(), "--out", make_temporary_directory(), "--no-plots"]
            log = subprocess.run(arguments, env=environment, capture_output=True, text=True, check=True).stderr
            print_row(command, f"{log.count('host-to-device transfer'):,}")
