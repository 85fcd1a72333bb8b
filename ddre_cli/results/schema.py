"""The description of one kind of result, from which it is validated, displayed and loaded."""

from __future__ import annotations  # so that the field annotations do not trigger the lazy imports

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

lazy import polars as pl

from ddre_cli.results.metrics import (
    Breakdown,
    Display,
    Metrics,
    RowTable,
    Scalar,
    flatten_metrics,
    iter_declared_metrics,
)
lazy from ddre_cli.report.summary_tables import Section, build_fraction_section, build_frame_section
lazy from ddre_cli.storage.model_files import SavedModel
lazy from ddre_cli.tables.table import Table

ROW_TABLE_ROW_FACTOR = 4  # a ranking is the main output of its run, so it shows more rows than other tables


class TableSpec(NamedTuple):
    """A table that a run may have, which is saved as `<name>.csv`."""

    name: str
    title: str | None = None  # only a table with a title is displayed
    hidden_columns: tuple[str, ...] = ()  # saved, but not displayed
    has_row_metrics: bool = False  # whether each row has its own metrics, all of which must pass a `--check`
    label_column: str | None = None  # it is loaded as text, and names the rows that fail a `--check`


class SampleRequest(NamedTuple):
    """The arguments of `ddre sample`."""

    sample_count: int
    seed: int
    allow_code: bool  # whether the Python file that the model names may be executed


class ModelCodec(NamedTuple):
    """Decodes a command's saved model. None means that the model does not support that operation.

    Attributes:
        load_scorer: For `apply`: returns a function from a table to the new columns, with one row per input row.
        iter_samples: For `sample`: yields the samples in chunks of bounded size.
    """

    load_scorer: Callable[[SavedModel], Callable[[Table], pl.DataFrame]] | None
    iter_samples: Callable[[SavedModel, SampleRequest], Iterable[pl.DataFrame]] | None


class ResultSchema(NamedTuple):
    """What the results of one command contain.

    Attributes:
        metrics_types: The TypedDicts that declare the metrics. Each result matches one of them.
        format_answer: Returns a one-sentence summary of the metrics.
        tables: The tables that a result may have.
        model_codec: The decoder of the saved model, or None if the command saves no model.
        arrange_sections: Replaces the displayed tables. It takes those of `iter_sections`, and then its arguments.
    """

    metrics_types: tuple[Any, ...]
    format_answer: Callable[[Metrics], str]
    tables: tuple[TableSpec, ...]
    model_codec: ModelCodec | None
    arrange_sections: Callable[[list[Section], Metrics, Mapping[str, pl.DataFrame], int], list[Section]] | None = None

    def get_declared_metrics(self) -> dict[str, Display | None]:
        """Return the annotation of every declared metric, by dotted name."""
        return dict(item for metrics_type in self.metrics_types for item in iter_declared_metrics(metrics_type))

    def list_scalar_names(self) -> list[str]:
        """Return the name of each `Scalar` metric, followed by that of its standard error if it has one."""
        declared = self.get_declared_metrics()
        scalars = [name for name, display in declared.items() if isinstance(display, Scalar)]
        return [name for scalar in scalars for name in (scalar, f"{scalar}_se") if name in declared]

    def get_row_metrics_table(self) -> TableSpec | None:
        """Return the table whose rows have their own metrics, if there is one."""
        return next((table for table in self.tables if table.has_row_metrics), None)

    def validate_output(self, metric_names: Collection[str], table_names: Collection[str], *, has_model: bool) -> None:
        """Check a runner's output against this schema.

        Args:
            metric_names: The top-level keys of the runner's metrics.
            table_names: The names of its tables.
            has_model: Whether it returned a model.

        Raises:
            TypeError: If they disagree. That is a programming error, which would leave a saved run incomplete on load.
        """
        if not any(
            declared.__required_keys__ <= set(metric_names) <= declared.__required_keys__ | declared.__optional_keys__
            for declared in self.metrics_types
        ):
            raise TypeError(f"The metrics {sorted(metric_names)} match none of ResultSchema.metrics_types.")
        if undeclared := set(table_names) - {table.name for table in self.tables}:
            raise TypeError(f"The tables {sorted(undeclared)} are missing from ResultSchema.tables.")
        if has_model != (self.model_codec is not None):
            raise TypeError("A runner must return a model if and only if ResultSchema.model_codec is set.")

    def iter_sections(self, metrics: Metrics, tables: Mapping[str, pl.DataFrame], max_rows: int) -> Iterator[Section]:
        """Build the displayed tables of a result.

        Args:
            metrics: The result's metrics.
            tables: Its tables, by name.
            max_rows: The number of rows after which a table is truncated.

        Yields:
            The scalar metrics, then the breakdowns and row tables, then the titled `tables`.
        """
        declared = self.get_declared_metrics()
        for metrics_type in self.metrics_types:  # a metric's meaning may depend on the type
            if metrics_type.__required_keys__ <= metrics.keys():
                declared |= iter_declared_metrics(metrics_type)
        flat = flatten_metrics(metrics)
        if scalar_rows := [
            [name, display.format_metric(flat, name), display.meaning]
            for name, display in declared.items()
            if isinstance(display, Scalar) and name in flat
        ]:
            yield Section("Metrics", ["metric", "value", "meaning"], scalar_rows)
        for name, display in declared.items():
            if not (entries := metrics.get(name)):
                continue
            if isinstance(display, Breakdown):
                if section := build_fraction_section(display.title, display.label, entries, max_rows):
                    yield section
            elif isinstance(display, RowTable):
                frame = pl.DataFrame([{"name": key, **row} for key, row in entries.items()], infer_schema_length=None)
                yield build_frame_section(display.title, frame, ROW_TABLE_ROW_FACTOR * max_rows)
        for table in self.tables:
            if table.title and table.name in tables:
                yield build_frame_section(table.title, tables[table.name].drop(table.hidden_columns), max_rows)
