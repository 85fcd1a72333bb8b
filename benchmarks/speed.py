"""The tables of time and memory."""

import contextlib
import json
import os
import sys
from unittest import mock

import numpy as np
import pandas as pd
from harness import DDRE, make_temporary_directory, print_header, print_row, run_peer, run_process, use_empty_cache

import ddre_cli
from ddre_cli.storage.format_v1 import FOLD_COUNT

ROW_COUNTS = (10_000, 100_000)
COMMANDS = (
    "ratio --config pair.yaml",
    "mi --data q.csv --x x0,x1 --y x9",
    "elbo --config linear_model.yaml",
    "sbi --config simulations.yaml",
    "compare --config methods.yaml",
    "sweep --config pair.yaml --set method=mlp --grid seed=0,1",
)
API_CALLS = {
    "ratio": "fit = ddre_cli.ratio(q, p)",
    "apply": "fit.apply(q)",
    "save": "fit.save('run', force=True)",
    "load": "ddre_cli.load('run')",
    "mi": "ddre_cli.mi(['x0', 'x1'], ['x9'], data=q)",
    "elbo": "fit = ddre_cli.elbo(json.load(open('linear_model.yaml'))['target'])",
    "sample": "fit.sample(len(q))",
    "sbi": "ddre_cli.sbi(**json.load(open('simulations.yaml')))",
    "compare": "ddre_cli.compare('methods.yaml')",
}
# Its arguments are a repeat count and the calls. It prints one line of seconds per call.
API_TIMING_SCRIPT = """
import json, sys, timeit, pandas, ddre_cli
q, p = (pandas.read_csv(f"{side}.csv") for side in "qp")
for call in sys.argv[2:]:
    print(*timeit.repeat(lambda: exec(call, globals()), number=1, repeat=int(sys.argv[1])))
"""


def _time_command(*arguments):
    """Return the seconds that ddre takes for the command line `arguments`, with a new output directory."""
    return run_process(DDRE, *arguments, "--out", make_temporary_directory()).seconds


def print_sweep_timings():
    """Print the time of `ddre sweep`, and of a shell loop over the same trials."""
    print_header("24 trials of gauss.yaml with mlp", "shell loop s", "ddre sweep s", "gain")
    learning_rates = ["1e-3", "3e-3", "1e-2"]
    seeds = [str(seed) for seed in range(8)]
    common_options = ["-c", "gauss.yaml", "--set", "method=mlp", "-q"]
    grid_options = ["--grid", f"train.learning_rate={','.join(learning_rates)}", "--grid", f"seed={','.join(seeds)}"]
    _time_command("ratio", *common_options)  # fills the compilation cache
    for name, plot_options in (("--no-plots", ["--no-plots"]), ("with plots", [])):
        options = common_options + plot_options
        loop_seconds = sum(
            _time_command("ratio", *options, "--set", f"train.learning_rate={learning_rate}", "--seed", seed)
            for learning_rate in learning_rates
            for seed in seeds
        )
        sweep_seconds = _time_command("sweep", *options, *grid_options)
        print_row(name, f"{loop_seconds:.1f}", f"{sweep_seconds:.1f}", f"{loop_seconds / sweep_seconds:.1f}x")


def print_training_step_timings():
    """Print the time of one training step in ddre and in PyTorch.

    It is the slope of time against the step count, which excludes start-up and scoring on both sides.
    """
    print_header("µs a step", "ddre", "PyTorch", "gain")
    step_counts = (1000, 6000)
    q, p = np.random.default_rng(0).normal(size=(2, 10_000, 5))

    def time_ddre(step_count):
        return ddre_cli.ratio(q + 0.3, p, method="mlp", train={"steps": step_count}).seconds

    def time_torch(step_count):
        training_seconds, _ = run_peer("torch_seconds", step_count)
        return training_seconds

    def measure_step_seconds(time_training):
        short_seconds, long_seconds = map(time_training, step_counts)
        return (long_seconds - short_seconds) / (step_counts[1] - step_counts[0])

    with mock.patch.dict(os.environ, DDRE_THREADS="1"):  # one fold at a time, as PyTorch trains one network
        time_ddre(100)  # compiles the training step
        ddre_seconds = measure_step_seconds(time_ddre) / FOLD_COUNT
    torch_seconds = measure_step_seconds(time_torch)
    print_row(
        "48 × 48, batch 256",
        f"{ddre_seconds * 1e6:.0f}",
        f"{torch_seconds * 1e6:.0f}",
        f"{torch_seconds / ddre_seconds:.1f}x",
    )


def _write_inputs(row_count):
    """Return a directory with two tables of `row_count` rows and 10 columns, and configs that use them."""
    directory = make_temporary_directory()
    rng = np.random.default_rng(0)
    for name, shift in (("q", 0.2), ("p", 0)):
        table = pd.DataFrame(rng.normal(shift, 1, (row_count, 10))).add_prefix("x")
        table["x9"] += table.x0
        table.to_csv(directory / f"{name}.csv", index=False)
    table[: row_count // 20].to_csv(directory / "subset.csv", index=False)
    target = {
        "type": "model",
        "data": "subset.csv",
        "parameters": {"a": "Normal(0, 5)", "b": "Normal(0, 5)", "s": "HalfNormal(5)"},
        "observed": {"x9": "Normal(a + b * x0, s)"},
    }
    simulations = pd.DataFrame(rng.normal(size=(row_count // 10, 4)), columns=["a", "b", "u", "v"])
    simulations = simulations.eval("u = a * b + u / 4").eval("v = a + b + v / 4")
    simulations.to_csv(directory / "simulations.csv", index=False)
    simulated = {
        "parameters": dict.fromkeys("ab", "Normal(0, 1)"),
        "simulations": "simulations.csv",
        "observations": {"u": [0.3], "v": [1.5]},
    }
    pair = {side: {"type": "file", "path": f"{side}.csv"} for side in "qp"}
    methods = {"base": pair, "variants": {method: {"method": method} for method in ("gaussian", "mlp")}}
    configs = {"linear_model": {"target": target}, "simulations": simulated, "pair": pair, "methods": methods}
    for name, config in configs.items():
        (directory / f"{name}.yaml").write_text(json.dumps(config))
    return directory


def _run_command(command, output_directory, *options):
    return run_process(DDRE, *command.split(), "--out", output_directory, "--json", *options)


def _compute_overhead_seconds(process):
    """Return the seconds that the ddre `process` spent outside the estimator."""
    return process.seconds - json.loads(process.stdout)["seconds"]


def print_command_timings():
    """Print each command's time and its parts, what plots and an empty cache add, and its peak memory."""
    print_header("command", "rows", "total s", "start-up and files", "computing", "plots", "compiling", "peak MB")
    for row_count in ROW_COUNTS:
        with contextlib.chdir(_write_inputs(row_count)):
            for command in COMMANDS:
                name = command.split()[0]
                with use_empty_cache():
                    cold = _run_command(command, make_temporary_directory())
                    warm = _run_command(command, name, "--no-plots")  # `apply` and `sample` read this run
                overhead_seconds = _compute_overhead_seconds(warm)
                computing_seconds = warm.seconds - overhead_seconds
                plot_seconds = _compute_overhead_seconds(cold) - overhead_seconds
                compiling_seconds = json.loads(cold.stdout)["seconds"] - computing_seconds
                parts = warm.seconds, overhead_seconds, computing_seconds, plot_seconds, compiling_seconds
                timings = (f"{seconds:.1f}" for seconds in parts)
                print_row(name, f"{row_count:,}", *timings, f"{warm.peak_megabytes:.0f}")
            for command in ("apply ratio --data q.csv --out a.csv", f"sample elbo -n {row_count} --out s.csv"):
                with use_empty_cache():
                    cold, warm = (run_process(DDRE, *command.split()) for _ in range(2))
                timings = (f"{warm.seconds:.1f}", "", "", "", f"{cold.seconds - warm.seconds:.1f}")
                print_row(command.split()[0], f"{row_count:,}", *timings, f"{warm.peak_megabytes:.0f}")


def print_api_timings():
    """Print the time of each API function: twice in a process with an empty cache, then once in a second process."""
    print_header("function", "rows", "first call s", "second call s", "first call, full cache s")
    for row_count in ROW_COUNTS:
        with contextlib.chdir(_write_inputs(row_count)), use_empty_cache():
            cold_lines, warm_lines = (
                run_process(sys.executable, "-c", API_TIMING_SCRIPT, repeats, *API_CALLS.values()).stdout.splitlines()
                for repeats in (2, 1)
            )
        for name, cold_line, warm_line in zip(API_CALLS, cold_lines, warm_lines):
            timings = (f"{float(seconds):.2f}" for seconds in cold_line.split() + warm_line.split())
            print_row(name, f"{row_count:,}", *timings)
