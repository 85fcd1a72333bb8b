"""The `ddre` program. A command's dependencies are imported when it runs, so help and config errors are fast."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any
lazy import json
lazy from importlib.metadata import version

import typer
from typer import Argument, Option

from ddre_cli.cli import options
from ddre_cli.cli.context import EXIT_FAILED, CommandContext, add_common_options
from ddre_cli.commands.registry import COMMANDS, build_json_schema
from ddre_cli.commands.spec import CommandSpec
from ddre_cli.errors import BadInput, DdreError, format_suggestion
from ddre_cli.results.schema import SampleRequest
from ddre_cli.runtime.process import evict_cache_entries, get_cache_directory, prepare_process
lazy from ddre_cli.cli.console import log_to_stderr, print_to_stderr
lazy from ddre_cli.cli.sweep_commands import build_comparison_plan, build_sweep_plan, compare_runs, run_trials
lazy from ddre_cli.commands.saved_models import apply_to_file, sample_to_file
lazy from ddre_cli.config.yaml_loader import list_examples

EXIT_INTERRUPTED = 130


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"ddre {version('ddre')}")
        raise typer.Exit


def _handle_global_options(
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")] = False,
) -> None:
    """Density ratios from samples, and normalizing constants from densities, with honest error bars.

    Exit status: 0 finished, 1 failed, 2 bad input, 3 a --check failed, 130 interrupted.
    """


def _build_callback(spec: CommandSpec) -> Callable[..., None]:
    """Return the function that Typer calls for the registered command `spec`."""

    def run_command(context: CommandContext, **values: Any) -> None:
        shortcut_values = {
            shortcut.key: options.convert_shortcut_value(shortcut, values[shortcut.parameter_name])
            for shortcut in spec.shortcuts
            if values[shortcut.parameter_name] not in (None, "", [])
        }
        context.run_command(spec, shortcut_values)

    return add_common_options(run_command, [options.build_shortcut_parameter(shortcut) for shortcut in spec.shortcuts])


@add_common_options
def compare(
    context: CommandContext,
    runs: Annotated[
        list[Path] | None, Argument(help="Directories of finished runs, in place of a config.", show_default=False)
    ] = None,
    job_count: options.JobCount = None,
    scheduler: options.Scheduler = None,
    dry_run: options.DryRun = False,
) -> None:
    """Rank variants or finished runs, and give Bayes factors for models.

    Example: ddre compare --config methods.yaml
    """
    if bool(runs) == bool(context.config):
        raise BadInput(
            "Give either a config or run directories: ddre compare --config methods.yaml, or ddre compare RUN RUN ..."
        )
    if runs:
        compare_runs(context, runs)
    else:
        run_trials(context, build_comparison_plan(context), job_count, scheduler, dry_run=dry_run)


@add_common_options
def sweep(
    context: CommandContext,
    grid: Annotated[list[str] | None, Option(metavar="KEY=A,B", help="Values to try for a key. Repeatable.")] = None,
    job_count: options.JobCount = None,
    scheduler: options.Scheduler = None,
    dry_run: options.DryRun = False,
) -> None:
    """Run a config over a grid of settings. Run it again to resume.

    Example: ddre sweep --config gauss.yaml --grid q.loc=0.5,1 --grid seed=0,1,2
    """
    run_trials(context, build_sweep_plan(context, grid or []), job_count, scheduler, dry_run=dry_run)


def apply(
    run_directory: options.RunDirectory,
    data_path: Annotated[Path, Option("--data", help="The rows to score.", show_default=False)],
    output_path: options.OutputFile,
    separator: options.Separator = None,
    encoding: options.Encoding = None,
    sheet: options.Sheet = None,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> None:
    """Score new rows with a saved ratio, conditional q or simulator.

    Example: ddre apply results/drift --data rows.csv --out scored.csv
    """
    with log_to_stderr(enabled=verbose):
        row_count = apply_to_file(
            run_directory, data_path, output_path, separator=separator, encoding=encoding, sheet=sheet
        )
    if not quiet:
        print_to_stderr(f"Wrote {row_count:,} rows to {output_path}")


def sample(
    run_directory: options.RunDirectory,
    output_path: options.OutputFile,
    sample_count: Annotated[
        int, Option("-n", min=1, help="The number of samples; per given row or observation.")
    ] = 1000,
    seed: Annotated[int, Option(min=0, help="The random seed.")] = 0,
    allow_code: Annotated[
        bool, Option("--allow-code", help="Execute the Python file that the run names, if sampling needs it.")
    ] = False,
    quiet: options.Quiet = False,
    verbose: options.Verbose = False,
) -> None:
    """Sample from a saved q or posterior.

    Example: ddre sample results/schools -n 1000 --out samples.csv
    """
    with log_to_stderr(enabled=verbose):
        row_count = sample_to_file(run_directory, SampleRequest(sample_count, seed, allow_code), output_path)
    if not quiet:
        print_to_stderr(f"Wrote {row_count:,} rows to {output_path}")


def examples(
    name: Annotated[
        str | None, Argument(help="An example's name, or a file that one uses.", show_default=False)
    ] = None,
) -> None:
    """List the bundled configs, or print one.

    Example: ddre examples gauss > mine.yaml
    """
    if name is None:
        for file_name, config_path in list_examples().items():
            first_line = config_path.read_text("utf-8").partition("\n")[0]
            print(f"{file_name:24}{first_line.removeprefix('# ')}")
        return
    paths = list_examples() | list_examples(".csv") | list_examples(".py")
    if not (path := paths.get(name) or paths.get(f"{name}.yaml")):
        raise BadInput(f"There is no example '{name}'. {format_suggestion(name, paths)}")
    print(path.read_text("utf-8"), end="")


def schema() -> None:
    """Print the JSON Schema of the configs, for editors.

    Example: ddre schema > ddre.schema.json
    """
    print(json.dumps(build_json_schema(), indent=1))


def build_app() -> typer.Typer:
    """Return the Typer application, with a subcommand for each registered command."""
    app = typer.Typer(
        callback=_handle_global_options,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    for spec in COMMANDS.values():
        app.command(spec.name, help=f"{spec.summary}\n\nExample: {spec.example}")(_build_callback(spec))
    for callback in (compare, sweep, apply, sample, examples, schema):
        app.command()(callback)
    return app


def _run_app() -> int:
    """Run the application, and return its exit status."""
    try:
        build_app()()
    except SystemExit as system_exit:
        return system_exit.code if isinstance(system_exit.code, int) else EXIT_FAILED
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except DdreError as error:
        print_to_stderr(f"Error: {error}", "red")
        return error.exit_status
    except (OSError, MemoryError) as error:
        print_to_stderr(f"Error: {str(error) or 'out of memory'}", "red")
    except Exception:
        traceback.print_exc()
    return EXIT_FAILED


def main() -> None:
    """The entry point of the `ddre` script. It does not return."""
    prepare_process()
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    start_time = time.time()
    exit_status = _run_app()
    evict_cache_entries(get_cache_directory("compiled"), start_time)
    if "jax" not in sys.modules:
        sys.exit(exit_status)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_status)  # a normal exit would wait for running XLA programs, and for JAX's slow teardown
