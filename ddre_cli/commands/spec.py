"""The interface that a command implements.

`ddre --help` imports every command's module, so such a module imports anything heavy with `lazy`, and does not use
those names at the top level.
"""

from __future__ import annotations  # so that the field annotations do not trigger the lazy imports

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

lazy import numpy as np
lazy import polars as pl

from ddre_cli.results.schema import ResultSchema
lazy from ddre_cli.config.commands import CommandOptions
lazy from ddre_cli.report.plot_utils import Plot
lazy from ddre_cli.results.metric_checks import Check
lazy from ddre_cli.status import Status
lazy from ddre_cli.storage.input_references import Digests
lazy from ddre_cli.storage.model_files import SavedModel


class Shortcut(NamedTuple):
    """A CLI option that sets a config key. The Python API takes every key as a keyword, with or without a shortcut.

    Attributes:
        key: The config key, which may be dotted, as in "target.prior_samples".
        value_type: `bool` gives the flags `--<name>` and `--no-<name>`. `list` takes column names, and is repeatable
            and comma-separated. A tuple of strings lists the valid choices.
        help: The option's help text.
        convert: Converts the option's value to the key's.
        name: The option's name; by default, the last component of `key`. If several options that set one key are
            given, the last in `CommandSpec.shortcuts` applies.
    """

    key: str
    value_type: type[bool | str | int | float | Path | list] | tuple[str, ...]
    help: str
    convert: Callable[[Any], object] = lambda value: value
    name: str | None = None

    @property
    def parameter_name(self) -> str:
        """The option's name as a Python identifier."""
        return (self.name or self.key.rpartition(".")[2]).replace("-", "_")


FILE_SHORTCUTS = (
    Shortcut("separator", str, "A text file's separator: one character, 'tab' or 'space'."),
    Shortcut("encoding", str, "A text file's encoding, such as cp1250."),
    Shortcut("sheet", str, "The name of the workbook sheet to read."),
)


class RankingRule(NamedTuple):
    """How a sweep or a comparison summarizes and ranks the runs of a command.

    Attributes:
        primary_metric: The estimate that is reported for each variant.
        fit_metrics: The measures of fit, in order of preference. The first that every run has ranks the variants.
        is_higher_better: The direction of `fit_metrics`.
        has_sampling_error: Whether the error of `primary_metric` comes from the input rows, and so is not reduced by
            averaging over seeds.
    """

    primary_metric: str
    fit_metrics: tuple[str, ...]
    is_higher_better: bool
    has_sampling_error: bool


class RunContext(NamedTuple):
    """What `run_config` provides to a command.

    Attributes:
        input_rngs: Two generators for sampling inputs, separate from `rng` so that a seed gives every method the same
            rows.
        rng: The estimator's generator.
        checks: The user's checks, for a runner that can reject an invalid one before it trains.
        code_inputs: The digests of the files that user code has read so far.
        memory_digests: A loader of in-memory inputs appends a digest of each input here.
    """

    input_rngs: Sequence[np.random.Generator]
    rng: np.random.Generator
    checks: Sequence[Check]
    code_inputs: Digests
    memory_digests: list[str]


class CommandOutput(NamedTuple):
    """What a runner returns. It must match the command's `ResultSchema`."""

    status: Status
    metrics: Mapping[str, object]  # an instance of one of the schema's metrics types
    warnings: Sequence[str]
    tables: dict[str, pl.DataFrame]
    model: SavedModel | None
    build_plots: Callable[[], list[Plot]]  # called only if the run is saved with plots
    on_saved: Callable[[], None] | None = None  # called once the run directory is written


class CommandSpec[Inputs = Any](NamedTuple):
    """Everything that the CLI, the API, sweeps and storage know about a command. No field is optional.

    Attributes:
        name: The command's name, which equals `command` of its config type.
        summary: The first sentence of its help.
        example: A complete command line, for its help and for the error when no config is given.
        shortcuts: Its own CLI options.
        get_config_type: Returns the config type. It is a function so that `--help` need not import the config types.
        identifying_keys: Config keys that mark a config as this command's, since a sweep's config names no command.
        method_keys: Config keys that choose the method and not the problem. Runs that differ only in these are ranked.
        load_inputs: Reads or samples the inputs that a config names.
        run: Computes the output from the inputs, the options and the context.
        schema: The metrics, tables and model codec.
        ranking: How runs are ranked.
    """

    name: str
    summary: str
    example: str
    shortcuts: tuple[Shortcut, ...]
    get_config_type: Callable[[], type[CommandOptions]]
    identifying_keys: tuple[str, ...]
    method_keys: tuple[str, ...]
    load_inputs: Callable[[Any, RunContext], Inputs]
    run: Callable[[Inputs, Any, RunContext], CommandOutput]
    schema: ResultSchema
    ranking: RankingRule
