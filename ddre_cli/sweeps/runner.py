"""`ddre sweep` and `ddre compare`: run the trials that are not yet finished."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ddre_cli.config.commands import CommandOptions
from ddre_cli.config.yaml_writer import dump_yaml
from ddre_cli.errors import BadInput
from ddre_cli.progress import report_progress
from ddre_cli.results.metric_checks import Check
from ddre_cli.results.metrics import flatten_metrics
from ddre_cli.results.result import Result
from ddre_cli.runtime.threads import get_core_count, get_default_job_count
from ddre_cli.storage import format_v1
from ddre_cli.storage.run_directory import check_output_directory, read_metrics, write_run
from ddre_cli.sweeps.summary import TrialOutcome, summarize_trials
from ddre_cli.sweeps.trials import Plan, Trial
from ddre_cli.user_code.child_process import ChildReply, ChildRequest
from ddre_cli.user_code.executors import iter_replies, open_pool
lazy from ddre_cli.commands.execution import run_config

logger = logging.getLogger(__name__)


def _run_trial(config: CommandOptions, output_directory: Path, *, force: bool, save_plots: bool) -> None:
    result = run_config(config)
    if config.compute_identity() != config.identity:
        raise BadInput("an input file changed after the sweep started. Run the sweep again.")
    result.save(output_directory, force=force, plots=save_plots)


def run_plan(
    plan: Plan,
    output_directory: Path,
    *,
    job_count: int | None = None,
    scheduler: str | None = None,
    force: bool = False,
    save_plots: bool = True,
    checks: Sequence[Check] = (),
    on_outcome: Callable[[TrialOutcome], None] = lambda outcome: None,
) -> Result:
    """Run the unfinished trials of a plan, and summarize all of them.

    Args:
        plan: The trials.
        output_directory: The parent of each trial's run directory.
        job_count: The number of local trials that run concurrently; by default, `get_default_job_count()`.
        scheduler: The address of a Dask scheduler, to run the trials there.
        force: Whether to accept an `output_directory` that has another run or user files.
        save_plots: Whether the trials render their plots.
        checks: The checks that every trial must pass.
        on_outcome: Called for each trial when it finishes or fails, or is found to be finished.

    Returns:
        The summary, which is not yet saved.

    Raises:
        BadInput: If `output_directory` is refused, or the cluster is unusable.
    """
    start_time = time.perf_counter()
    check_output_directory(output_directory, plan.identity, force=force)
    trial_names = [trial.directory_name for trial in plan.trials]
    outcomes: dict[str, TrialOutcome] = {}

    def record_outcome(trial: Trial, reply: ChildReply) -> None:
        for line in reply.log_lines:
            logger.info("%s, seed %d: %s", trial.name, trial.config.seed, line)
        directory = output_directory / trial.directory_name
        settings = flatten_metrics(trial.config.to_document(output_directory))
        metrics = {} if reply.error_message else read_metrics(directory)
        outcomes[trial.directory_name] = TrialOutcome(trial.name, directory, settings, metrics, reply.error_message)
        on_outcome(outcomes[trial.directory_name])

    pending = []
    for trial in plan.trials:
        if trial.is_finished(output_directory):
            record_outcome(trial, ChildReply(log_lines=["Reusing the finished run"]))
        else:
            pending.append(trial)
    if pending:
        report_progress(f"Running {len(pending)} of {len(plan.trials)} trials", 0.0)
        job_count = min(job_count or get_default_job_count(), len(pending))
        thread_count = 1 if scheduler else max(get_core_count() // job_count, 1)
        with open_pool(job_count, scheduler, output_directory.absolute()) as pool:

            def build_request(trial: Trial) -> ChildRequest:
                directory = (output_directory / trial.directory_name).absolute()
                function = partial(_run_trial, trial.config, directory, force=force, save_plots=save_plots)
                return ChildRequest(function, thread_count, pool.pool_id, logger.isEnabledFor(logging.INFO))

            files = {format_v1.CONFIG_FILE: dump_yaml(plan.to_document(output_directory)).encode()}
            write_run(output_directory, plan.identity, files, force=force, trial_names=trial_names)
            for trial, reply in iter_replies(pool, zip(pending, map(build_request, pending))):
                record_outcome(trial, reply)
    result = summarize_trials(
        plan.command, plan.trial_spec, [outcomes[name] for name in trial_names], checks, start_time
    )
    return replace(result, build_config=plan.to_document, identity=plan.identity, trial_names=trial_names)
