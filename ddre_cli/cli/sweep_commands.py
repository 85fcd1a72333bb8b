"""The CLI side of `ddre sweep` and `ddre compare`: planning from options, and the live table of trials."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

lazy from rich.console import Console
lazy from rich.live import Live
lazy from rich.table import Table

from ddre_cli.cli.console import print_to_stderr
from ddre_cli.cli.context import CommandContext
from ddre_cli.config.commands import CompareConfig
from ddre_cli.config.overrides import apply_overrides, split_setting, split_values
from ddre_cli.errors import BadInput
from ddre_cli.report.formatting import format_metric
from ddre_cli.string_utils import escape_control_characters
from ddre_cli.sweeps.trials import Plan, plan_comparison, plan_sweep
lazy from ddre_cli.report.summary_tables import Section
lazy from ddre_cli.report.terminal import MAX_TERMINAL_ROWS, build_rich_table
lazy from ddre_cli.results.metrics import flatten_metrics
lazy from ddre_cli.sweeps.runner import run_plan
lazy from ddre_cli.sweeps.summary import TrialOutcome, compare_outcomes, read_outcomes


def build_sweep_plan(context: CommandContext, grid_settings: Sequence[str]) -> Plan:
    """Return the trials for the config of `context` and the values `grid_settings` of `--grid`."""
    if not context.config or not grid_settings:
        raise BadInput("A sweep needs a config and a grid, such as: ddre sweep --config gauss.yaml --grid seed=0,1,2")
    grid: dict[str, list[Any]] = {}
    for key, text in (split_setting(setting, "--grid") for setting in grid_settings):
        value_texts = split_values(text)
        if key in grid or not all(value_text.strip() for value_text in value_texts):
            raise BadInput(f"--grid {key}: give each key once, with non-empty values, such as {key}=1,2.")
        grid[key] = [context.parse_value(value_text, f"--grid {key}") for value_text in value_texts]
    return plan_sweep(apply_overrides(context.read_document(), context.overrides), grid, context.source)


def build_comparison_plan(context: CommandContext) -> Plan:
    """Return the trials for the config of `context`.

    An override of `base`, `variants` or `seeds` changes the comparison. Any other applies to every variant.
    """
    comparison_overrides = {
        key: value for key, value in context.overrides.items() if key.partition(".")[0] in CompareConfig.model_fields
    }
    variant_overrides = {key: value for key, value in context.overrides.items() if key not in comparison_overrides}
    document = context.read_document()
    if isinstance(document.get("base"), str):  # a path has no keys to override, so they are set in each variant
        for key in [key for key in comparison_overrides if key.startswith("base.")]:
            variant_overrides[key.removeprefix("base.")] = comparison_overrides.pop(key)
    if "seed" in variant_overrides:
        comparison_overrides["seeds"] = [variant_overrides["seed"]]
    return plan_comparison(
        apply_overrides(document, comparison_overrides),
        context.source,
        lambda variant: apply_overrides(variant, variant_overrides),
        allow_bundled=not context.check_texts,
    )


def _print_trials(context: CommandContext, plan: Plan, output_directory: Path) -> None:
    trials = [
        {
            "name": trial.name,
            "seed": trial.config.seed,
            "out": str(output_directory / trial.directory_name),
            "finished": trial.is_finished(output_directory),
        }
        for trial in plan.trials
    ]
    if context.as_json:
        print(json.dumps({"trials": trials, "out": str(output_directory), "overrides": context.overrides}, default=str))
        return
    for trial in trials:
        state = "finished" if trial["finished"] else "to run"
        print(escape_control_characters(f"{state:10}seed={trial['seed']} {trial['name']}"))


def run_trials(
    context: CommandContext, plan: Plan, job_count: int | None, scheduler: str | None, *, dry_run: bool
) -> None:
    """Run a plan, then save its summary and exit.

    Args:
        context: The common options.
        plan: The trials.
        job_count: The value of `--jobs`.
        scheduler: The value of `--scheduler`.
        dry_run: Whether only to list the trials.
    """
    if job_count and scheduler:
        raise BadInput("Give --jobs or --scheduler, not both. A cluster's workers set how many trials run at once.")
    output_directory = context.get_output_directory(plan.command, plan.identity)
    checks = context.parse_checks(plan.trial_spec)
    if dry_run:
        _print_trials(context, plan, output_directory)
        return
    metric = plan.trial_spec.ranking.primary_metric
    is_terminal = sys.stderr.isatty()
    rows: list[list[str]] = []

    def build_live_table() -> Table:
        table = build_rich_table(Section("", ["name", "seed", "status", metric], rows[-MAX_TERMINAL_ROWS:]))
        table.caption = f"{len(rows)} of {len(plan.trials)} trials done"
        return table

    def show_outcome(outcome: TrialOutcome) -> None:
        metrics = flatten_metrics(outcome.metrics)
        estimate = format_metric({metric: None} | metrics, metric)
        seed = str(outcome.settings["seed"])
        rows.append([outcome.name, seed, outcome.status, estimate])
        if not context.quiet and not is_terminal:
            print_to_stderr(
                f"[{len(rows)}/{len(plan.trials)}] {outcome.name}, seed {seed}: {outcome.status} {estimate}"
            )

    is_live = is_terminal and not context.quiet
    console = Console(stderr=True, quiet=not is_live, highlight=False)
    with Live(get_renderable=build_live_table, console=console, transient=True, redirect_stderr=is_live):
        result = run_plan(
            plan,
            output_directory,
            job_count=job_count,
            scheduler=scheduler,
            force=context.force,
            save_plots=not context.no_plots,
            checks=checks,
            on_outcome=show_outcome,
        )
    context.save_and_exit(result, output_directory)


def compare_runs(context: CommandContext, run_directories: Sequence[Path]) -> None:
    """Compare the finished runs in `run_directories` with the options of `context`, then save the summary and exit."""
    if context.overrides:
        raise BadInput("--set and --seed change a config, and finished runs can't be changed. Remove them.")
    spec, outcomes = read_outcomes(run_directories)
    result = compare_outcomes(spec, outcomes, context.parse_checks(spec))
    context.save_and_exit(result, context.get_output_directory("compare", str(result.identity)))
