"""The common options of the commands that write a run directory, and the steps that depend on them."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, NoReturn
lazy import json

import typer

from ddre_cli.cli import options
from ddre_cli.commands.spec import CommandSpec
from ddre_cli.errors import BadInput
from ddre_cli.status import Status
lazy from ddre_cli.cli.console import log_to_stderr, print_to_stderr, show_progress
lazy from ddre_cli.commands.execution import run_config
lazy from ddre_cli.commands.registry import resolve_config
lazy from ddre_cli.config.overrides import apply_overrides, split_setting
lazy from ddre_cli.config.yaml_loader import Document, find_config, list_examples, parse_yaml, read_config
lazy from ddre_cli.report.terminal import MAX_TERMINAL_ROWS, print_summary
lazy from ddre_cli.results.metric_checks import Check, parse_check
lazy from ddre_cli.results.result import Result
lazy from ddre_cli.storage.run_directory import check_output_directory, get_default_directory
lazy from ddre_cli.string_utils import escape_control_characters, format_names

EXIT_FAILED = 1
EXIT_CHECK_FAILED = 3


@dataclass
class CommandContext:
    """One invocation of a command. Its fields are the common options."""

    config: options.ConfigPath = None
    settings: options.Settings = None
    seed: options.Seed = None
    output_directory: options.OutputDirectory = None
    force: options.Force = False
    as_json: options.Json = False
    no_plots: options.NoPlots = False
    quiet: options.Quiet = False
    verbose: options.Verbose = False
    check_texts: options.Checks = None

    @cached_property
    def config_path(self) -> Path | None:
        """The file that `--config` resolves to."""
        path = self.config and find_config(self.config, allow_bundled=not self.check_texts)
        if path and path != self.config and not self.quiet:
            is_bundled = path in list_examples().values()
            print_to_stderr(f"Using the bundled example {path.name}" if is_bundled else f"Using {path}")
        return path

    @property
    def source(self) -> object:
        """The config's name in an error message."""
        return self.config_path or "the options"

    @cached_property
    def overrides(self) -> dict[str, Any]:
        """The values of `--set` and `--seed`, by dotted key."""
        pairs = (split_setting(setting, "--set") for setting in self.settings or ())
        overrides = {key: self.parse_value(text, f"--set {key}") for key, text in pairs}
        return overrides if self.seed is None else overrides | {"seed": self.seed}

    def parse_value(self, text: str, option: str) -> Any:
        """Parse the YAML `text` of `option`. A path is resolved against the working directory, then the config's."""
        config_directories = [self.config_path.absolute().parent] if self.config_path else []
        return parse_yaml(text, option, Path.cwd(), *config_directories)

    def read_document(self) -> Document:
        """Return the content of `--config`, without overrides."""
        return read_config(self.config_path) if self.config_path else {}

    def parse_checks(self, spec: CommandSpec) -> list[Check]:
        """Return the values of `--check`, validated against the metrics of `spec`."""
        return [parse_check(text, spec.name, spec.schema) for text in self.check_texts or ()]

    def get_output_directory(self, command: str, identity: str) -> Path:
        """Return `--out`, or else the default directory for a run of `command` with `identity`."""
        name = self.config_path.stem if self.config_path else command
        return self.output_directory or get_default_directory(name, identity)

    def run_command(self, spec: CommandSpec, shortcut_values: Mapping[str, object]) -> NoReturn:
        """Run the command `spec`, with the config keys `shortcut_values` from its own options, then save and exit."""
        if not (self.config or shortcut_values or self.settings):
            raise BadInput(f"Nothing to run: there is no --config and no input. Try: {spec.example}")
        document = apply_overrides(apply_overrides(self.read_document(), shortcut_values), self.overrides)
        config = resolve_config(document, self.source, spec.name)
        checks = self.parse_checks(spec)
        output_directory = self.get_output_directory(spec.name, config.identity)
        check_output_directory(output_directory, config.identity, force=self.force)
        with show_progress(quiet=self.quiet):
            result = run_config(config, checks)
        self.save_and_exit(result, output_directory)

    def save_and_exit(self, result: Result, output_directory: Path) -> NoReturn:
        """Save `result` in `output_directory`, print it, and exit with the status that it implies."""
        with show_progress(quiet=self.quiet):
            result.save(output_directory, force=self.force, plots=not self.no_plots)
        metrics = result.metrics
        if self.as_json:
            print(json.dumps(metrics | {"out": str(output_directory), "overrides": self.overrides}, default=str))
        elif not self.quiet:
            print_summary(result.format_answer(), result.build_sections(MAX_TERMINAL_ROWS))
            print(escape_control_characters(f"Saved in {output_directory}"))
        sys.stdout.flush()
        for warning in metrics["warnings"]:
            print_to_stderr(f"Warning: {warning}", "yellow")
        failed_checks = [text for text, passed in metrics.get("checks", {}).items() if not passed]
        for text in failed_checks:
            names = metrics.get("check_failures", {}).get(text)
            print_to_stderr(f"Check failed: {text}{f', for {format_names(names)}' if names else ''}", "red")
        if metrics["status"] == Status.FAILED:
            raise typer.Exit(EXIT_FAILED)
        raise typer.Exit(EXIT_CHECK_FAILED if failed_checks else 0)


def add_common_options(
    callback: Callable[..., None], own_parameters: list[inspect.Parameter] | None = None
) -> Callable[..., None]:
    """Extend a command with the fields of `CommandContext`.

    Args:
        callback: Takes a `CommandContext`, and then its own options as keywords.
        own_parameters: Those options. By default, they are read from the signature of `callback`.

    Returns:
        A function for Typer, whose signature has both sets of options.
    """
    common = inspect.signature(CommandContext).parameters
    if own_parameters is None:
        _, *own_parameters = inspect.signature(callback).parameters.values()
    parameters = [*own_parameters, *common.values()]

    @wraps(callback)
    def invoke_callback(**values: Any) -> None:
        context = CommandContext(**{name: values.pop(name) for name in common})
        with log_to_stderr(enabled=context.verbose):
            callback(context, **values)

    invoke_callback.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    invoke_callback.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return invoke_callback
