"""The result of a sweep or a comparison: a row per trial, a ranking and Bayes factors."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NotRequired, TypedDict

import polars as pl

from ddre_cli.commands.registry import COMMANDS
from ddre_cli.commands.spec import CommandSpec
from ddre_cli.config.digests import hash_json
from ddre_cli.config.yaml_loader import read_config
from ddre_cli.errors import BadInput
from ddre_cli.report.trial_plots import build_trial_plots
from ddre_cli.results.metric_checks import Check
from ddre_cli.results.metrics import Metrics, RowTable, build_metrics, flatten_metrics
from ddre_cli.results.result import Result, read_tables
from ddre_cli.results.schema import ResultSchema, TableSpec
from ddre_cli.status import Status
from ddre_cli.storage import format_v1
from ddre_cli.storage.run_directory import read_metrics
from ddre_cli.string_utils import format_names
from ddre_cli.sweeps.bayes_factors import ModelRow, compute_bayes_factors
from ddre_cli.sweeps.ranking import RankingRow, rank_variants
from ddre_cli.sweeps.trials import format_setting

SUMMARY_COMMANDS = ("sweep", "compare")
MAX_SHOWN_PROBABILITY = 0.9999
MAX_TRIAL_WARNINGS = 20  # distinct messages
MAX_NAMED_TRIALS = 4  # in one warning


class SummaryMetrics(TypedDict):
    """The metrics of `ddre sweep` and `ddre compare`."""

    job: str  # the command that the trials ran
    verdict: str
    trials: int
    failed: int
    models: NotRequired[Annotated[dict[str, ModelRow], RowTable("Models, with equal prior odds")]]
    ranking: Annotated[dict[str, RankingRow], RowTable("Variants")]
    checks: NotRequired[dict[str, bool]]
    check_failures: NotRequired[dict[str, list[str]]]  # the labels of the trials that fail each check


SUMMARY_SCHEMA = ResultSchema(
    metrics_types=(SummaryMetrics,),
    format_answer=itemgetter("verdict"),
    tables=(TableSpec(format_v1.SUMMARY_TABLE),),
    model_codec=None,
)


class TrialOutcome(NamedTuple):
    """A trial that finished or failed."""

    name: str
    directory: Path
    settings: dict[str, Any]  # the flattened config
    metrics: Metrics  # empty if the trial failed
    error_message: str | None = None

    @property
    def status(self) -> Status:
        """The run's status, or FAILED."""
        return Status(self.metrics.get("status", Status.FAILED))

    @property
    def label(self) -> str:
        """The trial's name and seed."""
        return f"{self.name}, seed {self.settings.get('seed')}"

    def evaluate_check(self, check: Check, schema: ResultSchema) -> bool:
        """Return whether this trial, whose command has `schema`, passes `check`."""
        table = schema.get_row_metrics_table()
        row_metrics = read_tables(self.directory, [table]).get(table.name) if table and self.metrics else None
        return check.evaluate(self.metrics, row_metrics)


def _list_trial_warnings(outcomes: Sequence[TrialOutcome]) -> list[str]:
    """Return each distinct warning of `outcomes` once, after the labels of the trials that gave it."""
    labels_by_warning: dict[str, list[str]] = {}
    for outcome in outcomes:
        for warning in dict.fromkeys(outcome.metrics.get("warnings", ())):
            labels_by_warning.setdefault(warning, []).append(outcome.label)
    warnings = []
    for warning, labels in labels_by_warning.items():
        subject = f"Trial{'s' * (len(labels) > 1)} {format_names(labels, MAX_NAMED_TRIALS)}"
        warnings.append(f"{'Every trial' if len(labels) == len(outcomes) > 1 else subject}: {warning}")
    if (hidden_count := len(warnings) - MAX_TRIAL_WARNINGS) > 0:
        warnings[MAX_TRIAL_WARNINGS:] = [f"The trials gave {hidden_count} more warnings, which summary.csv lists."]
    return warnings


def _find_varying_settings(outcomes: Sequence[TrialOutcome]) -> list[str]:
    keys = dict.fromkeys(key for outcome in outcomes for key in outcome.settings if key != "seed")
    return [key for key in keys if len({format_setting(outcome.settings.get(key)) for outcome in outcomes}) > 1]


def _build_summary_table(
    outcomes: Sequence[TrialOutcome], setting_names: Sequence[str], schema: ResultSchema
) -> pl.DataFrame:
    columns: dict[str, Any] = {
        "name": [outcome.name for outcome in outcomes],
        "seed": [outcome.settings.get("seed") for outcome in outcomes],
    }
    for name in setting_names:
        values = [outcome.settings.get(name) for outcome in outcomes]
        if not all(value is None or type(value) in (int, float) for value in values):
            values = [None if value is None else format_setting(value) for value in values]
        columns[name] = pl.Series(values, strict=False)
    columns["out"] = [str(outcome.directory) for outcome in outcomes]
    columns["status"] = [outcome.status.value for outcome in outcomes]
    runs = [flatten_metrics(outcome.metrics) for outcome in outcomes]
    for name in (*schema.list_scalar_names(), "seconds"):
        if any(name in run for run in runs):
            columns[name] = pl.Series([run.get(name) for run in runs], dtype=pl.Float64)
    if any(warnings := [" ".join(outcome.metrics.get("warnings", ())) or None for outcome in outcomes]):
        columns["warnings"] = warnings
    return pl.DataFrame(columns)


def summarize_trials(
    command: str, spec: CommandSpec, outcomes: Sequence[TrialOutcome], checks: Sequence[Check], start_time: float
) -> Result:
    """Combine trials into one result.

    Args:
        command: One of SUMMARY_COMMANDS.
        spec: The command that the trials ran.
        outcomes: The trials.
        checks: The checks that every trial must pass.
        start_time: The value of `time.perf_counter` when the sweep began.

    Returns:
        The unsaved result, without a config or an identity.
    """
    variants: dict[str, list[Metrics]] = {outcome.name: [] for outcome in outcomes}
    for outcome in outcomes:
        if outcome.metrics:
            variants[outcome.name].append(flatten_metrics(outcome.metrics))
    ranking, verdict = rank_variants(variants, spec.ranking)
    models, model_warnings = compute_bayes_factors(variants)
    if models and len({outcome.metrics.get("problem") for outcome in outcomes}) > 1:
        best_model = next(iter(models))
        if probability := models[best_model]["probability"]:
            qualifier = " or more" if probability > MAX_SHOWN_PROBABILITY else ""
            percentage = f"{min(probability, MAX_SHOWN_PROBABILITY):.2%}{qualifier}"
            verdict = f"{best_model} is the most probable model, at {percentage}."
            ranking = {}
    failures = [
        f"Trial '{outcome.name}', seed {outcome.settings.get('seed')}, failed: {outcome.error_message}"
        for outcome in outcomes
        if outcome.error_message
    ]
    summary_metrics = SummaryMetrics(
        job=spec.name, verdict=verdict, trials=len(outcomes), failed=len(failures), ranking=ranking
    )
    if models:
        summary_metrics["models"] = models
    if checks:
        failing_labels = {
            check.text: [outcome.label for outcome in outcomes if not outcome.evaluate_check(check, spec.schema)]
            for check in checks
        }
        summary_metrics["checks"] = {text: not labels for text, labels in failing_labels.items()}
        summary_metrics["check_failures"] = {text: labels for text, labels in failing_labels.items() if labels}
    status = Status.FAILED if failures else Status.OK
    warnings = [*failures, *model_warnings, *_list_trial_warnings(outcomes)]
    metrics = build_metrics(command, status, summary_metrics, warnings=warnings, seed=None, start_time=start_time)

    varying_settings = _find_varying_settings(outcomes)
    table = _build_summary_table(outcomes, varying_settings, spec.schema)
    plotted_settings = varying_settings if command == "sweep" and varying_settings else ["name"]
    fit_metrics = [name for name in spec.ranking.fit_metrics if name in table]
    plotted_metrics = [spec.ranking.primary_metric, *fit_metrics[:1], "seconds"]
    return Result(
        metrics,
        {format_v1.SUMMARY_TABLE: table},
        SUMMARY_SCHEMA,
        build_plots=lambda: build_trial_plots(table, plotted_settings, plotted_metrics),
    )


def read_outcomes(run_directories: Sequence[Path]) -> tuple[CommandSpec, list[TrialOutcome]]:
    """Read finished runs for a comparison.

    Args:
        run_directories: The runs. Those that differ only in their seed get the same name.

    Returns:
        Their command, and their outcomes.

    Raises:
        BadInput: If a directory is not a single finished run, or the runs are of different commands.
    """
    outcomes = []
    names_by_variant: dict[str, str] = {}
    for directory in dict.fromkeys(run_directories):
        metrics = read_metrics(directory)
        command = str(metrics.get("command"))
        if command in SUMMARY_COMMANDS:
            raise BadInput(f"{directory}: this directory contains several runs. Name its trials: {directory}/*/.")
        if command not in COMMANDS or not isinstance(metrics.get("seed"), int) or metrics.get("status") not in Status:
            raise BadInput(
                f"{directory / format_v1.METRICS_FILE}: the file is damaged. Rerun the command that wrote it."
            )
        settings = flatten_metrics(read_config(directory / format_v1.CONFIG_FILE))
        method_keys = COMMANDS[command].method_keys
        method = {key: value for key, value in settings.items() if key.partition(".")[0] in method_keys}
        variant_digest = hash_json([metrics.get("problem", str(directory)), method])
        base_name = directory.resolve().name
        unique_name = str(directory) if base_name in names_by_variant.values() else base_name
        name = names_by_variant.setdefault(variant_digest, unique_name)
        outcomes.append(TrialOutcome(name, directory, settings, metrics))
    if len(commands := {outcome.metrics["command"] for outcome in outcomes}) > 1:
        raise BadInput(f"The directories mix {' and '.join(sorted(commands))}. Compare one command at a time.")
    if not commands:
        raise BadInput("There are no runs to compare. Name at least one run directory.")
    return COMMANDS[commands.pop()], outcomes


def _build_runs_config(run_directories: Sequence[Path], base_directory: Path) -> dict[str, list[str]]:
    return {"runs": [os.path.relpath(directory, base_directory) for directory in run_directories]}


def compare_outcomes(spec: CommandSpec, outcomes: Sequence[TrialOutcome], checks: Sequence[Check] = ()) -> Result:
    """Compare finished runs.

    Args:
        spec: Their command.
        outcomes: The runs, from `read_outcomes`.
        checks: The checks that every run must pass.

    Returns:
        The unsaved result.

    Raises:
        BadInput: If a run's metrics are malformed.
    """
    try:
        result = summarize_trials("compare", spec, outcomes, checks, time.perf_counter())
    except (TypeError, KeyError) as error:
        raise BadInput(
            f"The {format_v1.METRICS_FILE} of one of the runs is damaged ({error}). Rerun the command that wrote it."
        ) from None
    return replace(
        result,
        identity=hash_json([{**outcome.metrics, "seconds": None} for outcome in outcomes]),
        build_config=partial(_build_runs_config, [outcome.directory for outcome in outcomes]),
    )
