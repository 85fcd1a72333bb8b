"""The execution path of every run, whether from the CLI, the Python API or a sweep."""

import logging
import time
from collections.abc import Callable, Sequence
from contextvars import copy_context

import numpy as np

from ddre_cli.commands.registry import COMMANDS, validate_spec
from ddre_cli.commands.spec import RunContext
from ddre_cli.config.commands import CommandOptions
from ddre_cli.config.digests import hash_json
from ddre_cli.config.validation import iter_functions
from ddre_cli.progress import report_progress
from ddre_cli.results.metric_checks import Check
from ddre_cli.results.metrics import build_metrics
from ddre_cli.results.result import Result
from ddre_cli.runtime.precision import use_job_settings
from ddre_cli.user_code.loader import track_user_code

logger = logging.getLogger(__name__)

PROBLEM_DIGEST_LENGTH = 16


def _hash_problem(config: CommandOptions, method_keys: Sequence[str], context: RunContext) -> str:
    """Return a digest that is equal for runs of the same problem, whose fits can therefore be ranked."""
    problem = {key: value for key, value in config.fingerprint.items() if key not in ("seed", *method_keys)}
    named_files = {function.file for function in iter_functions(config)}  # already in the fingerprint
    code_digests = sorted(str(digest) for path, digest in context.code_inputs.items() if path not in named_files)
    if digests := context.memory_digests + code_digests:
        problem["inputs"] = digests
    return hash_json(problem)[:PROBLEM_DIGEST_LENGTH]


def run_config(
    config: CommandOptions,
    checks: Sequence[Check] = (),
    load_from_memory: Callable[[RunContext], object] | None = None,
) -> Result:
    """Run the command that `config` belongs to.

    Args:
        config: The command's config or, with `load_from_memory`, only its options.
        checks: The checks to evaluate on the metrics.
        load_from_memory: Replaces the command's `load_inputs`. It must append to the context's `memory_digests`.

    Returns:
        The unsaved result.

    Raises:
        BadInput: If an input is invalid.
        RunFailed: If the run can't finish.
    """
    # In a copy of the context, the progress stage at which one run fails does not carry over to the next.
    return copy_context().run(_execute_config, config, checks, load_from_memory)


def _execute_config(
    config: CommandOptions, checks: Sequence[Check], load_from_memory: Callable[[RunContext], object] | None
) -> Result:
    spec = COMMANDS[config.command]
    validate_spec(spec)
    report_progress("Loading inputs", 0.02)
    identity = None if load_from_memory else config.identity  # computed before user code can modify a file
    *input_rngs, rng = np.random.default_rng(config.seed).spawn(3)
    with use_job_settings(), track_user_code() as code_inputs:
        context = RunContext(input_rngs, rng, checks, code_inputs, memory_digests=[])
        # The list passes the only reference to the runner, which can then free a large table before it trains.
        inputs = [load_from_memory(context) if load_from_memory else spec.load_inputs(config, context)]
        if load_from_memory and not context.memory_digests:
            raise TypeError("load_from_memory must append a digest of its inputs to RunContext.memory_digests.")
        start_time = time.perf_counter()
        output = spec.run(inputs.pop(), config, context)
    spec.schema.validate_output(output.metrics, output.tables, has_model=output.model is not None)
    metrics = build_metrics(
        spec.name, output.status, output.metrics, warnings=output.warnings, seed=config.seed, start_time=start_time
    )
    metrics["problem"] = _hash_problem(config, spec.method_keys, context)
    logger.info("Finished %s in %.1f s with status %s", spec.name, metrics["seconds"], output.status)
    result = Result(
        metrics,
        output.tables,
        spec.schema,
        output.model,
        build_plots=output.build_plots,
        build_config=config.to_document,
        identity=identity,
        on_saved=output.on_saved,
        code_inputs=code_inputs,
    )
    return result.evaluate_checks(checks)
