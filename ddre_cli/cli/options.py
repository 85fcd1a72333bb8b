"""The options that several commands have. They are plain aliases: Typer ignores an option in a `type` statement."""

from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from ddre_cli.commands.spec import FILE_SHORTCUTS, Shortcut
lazy from ddre_cli.config.overrides import split_values

ConfigPath = Annotated[
    Path | None, Option("--config", "-c", help="A YAML config, or the name of a bundled example.", show_default=False)
]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a key of the config. Repeatable.")
]
Seed = Annotated[int | None, Option(help="Override the config's seed.")]
OutputDirectory = Annotated[Path | None, Option("--out", help="The run directory. The default is results/NAME-HASH.")]
Force = Annotated[bool, Option("--force", help="Replace what ddre wrote in --out. Other files are kept.")]
Json = Annotated[bool, Option("--json", help="Print the metrics as one line of JSON, and nothing else.")]
NoPlots = Annotated[bool, Option("--no-plots", help="Skip the plots.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Print only warnings and errors.")]
Verbose = Annotated[
    bool, Option("--verbose", "-v", help="Log each stage, its diagnostics and any fallback to standard error.")
]
Checks = Annotated[
    list[str] | None,
    Option("--check", metavar="TEST", help="Exit with status 3 unless this holds, such as 'kl < 0.1'. Repeatable."),
]
JobCount = Annotated[
    int | None, Option("--jobs", "-j", min=1, help="The number of concurrent trials. The default is one per core.")
]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="Run the trials on this Dask scheduler.")]
DryRun = Annotated[bool, Option("--dry-run", help="Validate and list the trials without running them.")]
RunDirectory = Annotated[Path, Argument(metavar="RUN", help="A finished run's directory.", show_default=False)]
OutputFile = Annotated[Path, Option("--out", help="A .csv, .tsv or .parquet file to write.", show_default=False)]

_FILE_HELP = {shortcut.key: shortcut.help for shortcut in FILE_SHORTCUTS}
Separator = Annotated[str | None, Option(help=_FILE_HELP["separator"])]
Encoding = Annotated[str | None, Option(help=_FILE_HELP["encoding"])]
Sheet = Annotated[str | None, Option(help=_FILE_HELP["sheet"])]


def build_shortcut_parameter(shortcut: Shortcut) -> Parameter:
    """Return the function parameter that Typer turns into the option of `shortcut`."""
    is_list = shortcut.value_type is list
    value_type: Any = list[str] if is_list else shortcut.value_type
    if isinstance(value_type, tuple):
        value_type = Literal[value_type]
    name = shortcut.parameter_name.replace("_", "-")
    flags = f"--{name}/--no-{name}" if value_type is bool else f"--{name}"
    option = Option(flags, metavar="COLUMNS" if is_list else None, help=shortcut.help, show_default=False)
    annotation = Annotated[value_type | None, option]
    return Parameter(shortcut.parameter_name, Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=annotation)


def convert_shortcut_value(shortcut: Shortcut, value: Any) -> object:
    """Return the config value for the `value` that Typer parsed for `shortcut`."""
    if shortcut.value_type is list:
        value = [name.strip("\"' ") for text in value for name in split_values(text)]
    return shortcut.convert(value)
