"""The result of a run, and its conversion to and from a run directory."""

import json
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from ddre_cli.config.commands import FileKeys
from ddre_cli.config.digests import hash_json
from ddre_cli.config.validation import validate_config
from ddre_cli.config.yaml_loader import Document, read_config
from ddre_cli.config.yaml_writer import dump_yaml
from ddre_cli.progress import report_progress
from ddre_cli.report.plot_utils import Plot, render_plot
from ddre_cli.report.summary_tables import Section
from ddre_cli.results.metric_checks import Check
from ddre_cli.results.metrics import Metrics
from ddre_cli.results.model_operations import build_scorer, iter_sample_chunks
from ddre_cli.results.schema import ResultSchema, SampleRequest, TableSpec
from ddre_cli.status import Status
from ddre_cli.storage import format_v1
from ddre_cli.storage.input_references import Digests
from ddre_cli.storage.model_files import SavedModel, encode_model_files, read_model
from ddre_cli.storage.run_directory import write_run
lazy from ddre_cli.report.html import MAX_REPORT_ROWS, render_html
lazy from ddre_cli.report.notebook import MAX_NOTEBOOK_ROWS, render_fragment
lazy from ddre_cli.tables.conversion import convert_to_table
lazy from ddre_cli.tables.options import merge_file_options
lazy from ddre_cli.tables.readers import read_table
lazy from ddre_cli.tables.writers import encode_csv


class UnreliableResultWarning(UserWarning):
    """A result's status is "unreliable": its estimate is None, and only bounds are given."""


def _get_empty_config(directory: Path) -> Document:
    return {}


def _get_fixed_config(config: Document, directory: Path) -> Document:
    return config


def _skip_drawing(figure: object) -> None:
    """Stand in for the draw function of a plot that is already rendered."""


@dataclass(frozen=True, repr=False)
class Result:
    """A finished run. Its metrics are also attributes: `result.kl`, `result.log_z`, `result.status`.

    It can be pickled. That renders its plots, so that the pickle has their images and not the rows behind them.

    Attributes:
        metrics: The content of metrics.json.
        tables: The tables, by the stem of their CSV file, such as "weights" or "samples".
    """

    metrics: dict[str, Any]
    tables: dict[str, pl.DataFrame]
    schema: ResultSchema
    model: SavedModel | None = None
    build_plots: Callable[[], list[Plot]] = list
    images: Sequence[tuple[Plot, bytes]] = ()  # the plots that are already rendered, as PNG
    build_config: Callable[[Path], Document] = _get_empty_config  # with paths relative to the directory
    identity: str | None = None  # None if the inputs were in memory
    trial_names: Collection[str] = ()  # the subdirectories of a sweep
    code_inputs: Digests = frozendict()  # the modules and other files that user code read
    allow_code: bool = True  # whether the Python file that the model names may be executed
    on_saved: Callable[[], None] | None = None

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("metrics", ()):
            return self.metrics[name]
        raise AttributeError(f"This result has no attribute or metric '{name}'.")

    def __repr__(self) -> str:
        return f"<ddre {self.metrics['command']}: {self.format_answer()}>"

    def __getstate__(self) -> dict[str, Any]:
        images = [(plot._replace(draw=_skip_drawing), image) for plot, image in self._render_plots()]
        return vars(self) | {"build_plots": list, "images": images}

    def _repr_html_(self) -> str:
        return render_fragment(self.format_answer(), self.metrics["warnings"], self.build_sections(MAX_NOTEBOOK_ROWS))

    def _render_plots(self) -> list[tuple[Plot, bytes]]:
        return [*self.images, *((plot, render_plot(plot)) for plot in self.build_plots())]

    def warn_if_unreliable(self) -> Result:
        """Return this result, after an `UnreliableResultWarning` at the user's call if its status is "unreliable"."""
        if self.metrics.get("status") == Status.UNRELIABLE:
            message = " ".join([self.format_answer(), *self.metrics["warnings"]])
            warnings.warn(
                message, UnreliableResultWarning, skip_file_prefixes=(f"{Path(__file__).parents[1]}{os.sep}",)
            )
        return self

    def format_answer(self) -> str:
        """Return a one-sentence summary of the metrics."""
        return self.schema.format_answer(self.metrics)

    def build_sections(self, max_rows: int) -> list[Section]:
        """Return the tables to display, truncated to `max_rows`."""
        sections = list(self.schema.iter_sections(self.metrics, self.tables, max_rows))
        arrange_sections = self.schema.arrange_sections
        return arrange_sections(sections, self.metrics, self.tables, max_rows) if arrange_sections else sections

    def evaluate_checks(self, checks: Sequence[Check]) -> Result:
        """Return this result with the outcome of each of `checks`, and the labels of the rows that fail it."""
        if not checks:
            return self
        table = self.schema.get_row_metrics_table()
        rows = self.tables.get(table.name) if table else None
        metrics = self.metrics | {"checks": {check.text: check.evaluate(self.metrics, rows) for check in checks}}
        if table and table.label_column and rows is not None:
            labels = rows[table.label_column].cast(pl.String).fill_null("")
            metrics["check_failures"] = {
                check.text: labels.gather(indices).to_list()
                for check in checks
                if (indices := check.find_failing_rows(rows))
            }
        return replace(self, metrics=metrics)

    def apply(self, rows: Any, **file_options: str | None) -> pl.DataFrame:
        """Score new rows with the fitted model.

        Args:
            rows: An array, a data frame, a mapping of columns, or the path of a table.
            **file_options: For a path: `separator`, `encoding` and `sheet`.

        Returns:
            `rows` with the model's outputs as additional columns.

        Raises:
            BadInput: If the run has no such model, or `rows` lacks a column that it needs.
        """
        options = merge_file_options(validate_config(FileKeys, file_options, "apply"))
        table = read_table(Path(rows), options) if isinstance(rows, str | Path) else convert_to_table(rows, "rows")
        return build_scorer(self.schema.model_codec, self.model)(table)

    def sample(self, n: int, *, seed: int = 0) -> pl.DataFrame:
        """Return `n` samples of the fitted q, drawn with `seed`. A conditional q gives `n` for each `given` row."""
        request = SampleRequest(n, seed, self.allow_code)
        return pl.concat(iter_sample_chunks(self.schema.model_codec, self.model, request))

    def save(self, out: str | Path, *, force: bool = False, plots: bool = True) -> Path:
        """Write the run directory.

        Args:
            out: The directory, which is created if necessary.
            force: Whether to accept a directory that has another run or user files. User files are kept.
            plots: Whether to render the plots.

        Returns:
            `out` as a path.

        Raises:
            BadInput: If `out` is refused.
            RunFailed: If writing fails.
        """
        directory = Path(out)
        report_progress("Writing the run directory", 0.96)
        config_text = dump_yaml(self.build_config(directory))
        images = self._render_plots() if plots else []
        files = {format_v1.TABLE_FILE.format(name): encode_csv(table) for name, table in self.tables.items()}
        files |= {format_v1.PLOT_FILE.format(plot.name): image for plot, image in images}
        if self.model:
            files |= encode_model_files(self.model, directory)
        files[format_v1.CONFIG_FILE] = config_text.encode()
        sections = self.build_sections(MAX_REPORT_ROWS)
        files[format_v1.REPORT_FILE] = render_html(self.metrics, self.format_answer(), sections, images, config_text)
        files[format_v1.METRICS_FILE] = json.dumps(self.metrics, indent=1, allow_nan=False).encode() + b"\n"
        identity = self.identity or hash_json({**self.metrics, "seconds": None})
        write_run(directory, identity, files, force=force, trial_names=self.trial_names, inputs=self.code_inputs)
        if self.on_saved:
            self.on_saved()
        return directory


def read_tables(run_directory: Path, specs: Iterable[TableSpec]) -> dict[str, pl.DataFrame]:
    """Return the tables among `specs` that `run_directory` has, by name."""
    tables = {}
    for spec in specs:
        if (path := run_directory / format_v1.TABLE_FILE.format(spec.name)).exists():
            dtypes = {spec.label_column: pl.String} if spec.label_column else None
            tables[spec.name] = pl.read_csv(path, glob=False, infer_schema_length=None, schema_overrides=dtypes)
    return tables


def read_result(run_directory: Path, metrics: Metrics, schema: ResultSchema) -> Result:
    """Load a saved run.

    Args:
        run_directory: The directory.
        metrics: Its metrics, which name the command.
        schema: That command's schema.

    Returns:
        The result, without plots.

    Raises:
        BadInput: If the config or the model is missing or damaged.
    """
    tables = read_tables(run_directory, schema.tables)
    config = read_config(run_directory / format_v1.CONFIG_FILE)
    model = read_model(run_directory) if schema.model_codec else None
    return Result(dict(metrics), tables, schema, model, build_config=partial(_get_fixed_config, config))
