"""A table of raw cells, whose columns are found by name and parsed on demand."""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
lazy from jaxtyping import Bool, Float, Int

from ddre_cli.errors import BadInput, format_suggestion
from ddre_cli.tables import thresholds
from ddre_cli.tables.column_names import make_column_key
from ddre_cli.tables.value_parsing import (
    DecimalMark,
    find_decimal_marks,
    find_units,
    is_code_column,
    normalize_cells,
    parse_dates,
    parse_numbers,
    parse_times,
    strip_number_formatting,
)

type ColumnKind = Literal["number", "date", "text"]

MAX_EXCERPT_LENGTH = 40  # characters of a cell that a message quotes


class CellFormat(NamedTuple):
    """The notation that a column's text proves. It resolves an ambiguous column of the same name in another table."""

    unit: str | None = None
    decimal_mark: DecimalMark | None = None
    separator: str | None = None  # of the file that proved `decimal_mark`
    date_format: str | None = None


class RecordKind(IntEnum):
    """The role of one record of an input."""

    DATA = 0
    BLANK = 1  # either a spacer or a row of missing values
    LAYOUT = 2  # a repeated header, or a blank record after the last row


def insert_null_rows(frame: pl.DataFrame, is_present: Bool[np.ndarray, "records"]) -> pl.DataFrame:
    """Return a frame with the rows of `frame` where `is_present` is true, and null rows elsewhere."""
    if is_present.all():
        return frame
    indices = pl.Series(np.maximum(np.cumsum(is_present) - 1, 0)).set(pl.Series(~is_present), None)
    return frame.select(pl.all().gather(indices))


class Column(NamedTuple):
    """A parsed column.

    Attributes:
        kind: The inferred type.
        values: Float64 for numbers and dates, and String for text. An empty cell is null.
        error_message: Why the values are invalid, if they are. It is raised only if the column is used.
        cell_format: The notation that the column's text proves.
    """

    kind: ColumnKind
    values: pl.Series
    error_message: str | None = None
    cell_format: CellFormat = CellFormat()

    @property
    def is_empty(self) -> bool:
        """Whether every cell is empty."""
        return self.values.null_count() == len(self.values)

    def require_valid(self) -> Column:
        """Return this column, or raise `BadInput` if it has an `error_message`."""
        if self.error_message:
            raise BadInput(self.error_message)
        return self

    def to_numpy(self) -> Float[np.ndarray, "rows"]:
        """Return the numbers or dates, with NaN for an empty cell, or raise `BadInput` if they are invalid."""
        return self.require_valid().values.to_numpy()


@dataclass(frozen=True)
class Table:
    """The rows of a file, of one chunk of a file, or of in-memory data.

    Attributes:
        source: The table's name in messages.
        frame: The raw cells of the records of kind DATA.
        separator: The file's field separator, which is evidence of its decimal mark.
        first_row_number: The number of the first row within the file, counted from 1.
        record_kinds: The `RecordKind` [records] of each record of the input. None means that all are DATA.
    """

    source: str
    frame: pl.DataFrame
    separator: str = ","
    first_row_number: int = 1
    record_kinds: np.ndarray | None = None

    def __len__(self) -> int:
        return self.frame.height

    @property
    def names(self) -> list[str]:
        """The column names, in order."""
        return self.frame.columns

    def get_head(self, row_count: int) -> Table:
        """Return the first `row_count` rows."""
        return replace(self, frame=self.frame.head(row_count), record_kinds=None)

    def get_record_kinds(self) -> Int[np.ndarray, "records"]:
        """Return the `RecordKind` of each record of the input, in file order."""
        return np.zeros(len(self), np.int8) if self.record_kinds is None else self.record_kinds

    def get_all_records(self) -> Table:
        """Return a table with one row per record of the input. Records that are not data are null rows."""
        frame = insert_null_rows(self.frame, self.get_record_kinds() == RecordKind.DATA)
        return replace(self, frame=frame, record_kinds=None)

    def find_name(self, name: str) -> str | None:
        """Return this table's spelling of the column `name`, or None if no single column matches it."""
        if name in self.frame:
            return name
        key = make_column_key(name)
        matches = [candidate for candidate in self.names if make_column_key(candidate) == key]
        return matches[0] if len(matches) == 1 else None

    def require_name(self, name: str) -> str:
        """Return this table's spelling of the column `name`, or raise `BadInput` if no single column matches it."""
        if (match := self.find_name(name)) is None:
            raise BadInput(f"{self.source}: there is no column '{name}'. {format_suggestion(name, self.names)}")
        return match

    def get_series(self, name: str) -> pl.Series:
        """Return the raw cells of the column `name`, unnamed, because polars treats a name such as ^x$ as a pattern."""
        return self.frame[self.require_name(name)].alias("")

    def parse_labels(self, name: str, *, has_na_code: bool = False) -> pl.Series:
        """Parse a column as labels. 308.0 and 308 are one label, and long identifiers keep every digit.

        Args:
            name: The column's name, in any letter case.
            has_na_code: Whether "NA" is known to be a label rather than a missing value.

        Returns:
            A String series [rows], with null for an empty cell.

        Raises:
            BadInput: There is no such column.
        """
        series = self.get_series(name)
        text = normalize_cells(series.fill_nan(None) if series.dtype.is_float() else series, has_na_code=has_na_code)
        return text.str.replace(r"^(-?\d+)[.,]0{1,2}$", "$1")

    def parse_column(self, name: str, known_format: CellFormat | None = None) -> Column:
        """Infer a column's type and parse its cells.

        Args:
            name: The column's name, in any letter case.
            known_format: The column's notation in another table. It is used only where this table is ambiguous.

        Returns:
            The column. Dates are in seconds since 1970; clock times and durations are in seconds.

        Raises:
            BadInput: There is no such column.
        """
        name = self.require_name(name)
        series = self.get_series(name)
        if series.dtype.is_nested() or series.dtype in (pl.Binary, pl.Object):
            return Column(
                "text",
                pl.Series([None] * len(series), dtype=pl.String),
                f"{self.source}: column '{name}' holds {series.dtype}, not numbers or text. Ignore or flatten it.",
            )
        if series.dtype in (pl.Date, pl.Datetime):
            return Column("date", series.cast(pl.Datetime("us")).dt.epoch("us") / 1e6)
        if series.dtype == pl.Time:
            series = series.cast(pl.Int64).cast(pl.Duration("ns"))
        if series.dtype == pl.Duration:
            series = series.dt.total_microseconds() / 1e6
        if series.dtype.is_numeric() or series.dtype in (pl.Boolean, pl.Null):
            return Column("number", series.cast(pl.Float64).fill_nan(None))

        series = series.cast(pl.String)
        numbers = series.cast(pl.Float64, strict=False)
        # With another separator, a point may be a thousands separator.
        if numbers.null_count() == series.null_count() and self.separator == ",":
            return Column("number", numbers.fill_nan(None))
        text = normalize_cells(series)
        known_format = known_format or CellFormat()
        if dates_by_format := parse_dates(text):
            return self._select_date_format(name, text, dates_by_format, known_format)
        if (seconds := parse_times(text)) is not None:
            return Column("number", seconds)
        return self._parse_numbers_or_text(name, text, known_format)

    def _format_first_cell(self, name: str, text: pl.Series, mask: pl.Series) -> str:
        """Return the start of a message that quotes and locates the first cell of `text` where `mask` is true."""
        index = int(mask.arg_true()[0])
        excerpt = text[index][:MAX_EXCERPT_LENGTH]
        return f"{self.source}: column '{name}' has '{excerpt}' in data row {self.first_row_number + index}"

    def _select_date_format(
        self, name: str, text: pl.Series, dates_by_format: dict[str, pl.Series], known_format: CellFormat
    ) -> Column:
        dates, *alternatives = dates_by_format.values()
        if not alternatives:
            return Column("date", dates, cell_format=CellFormat(date_format=next(iter(dates_by_format))))
        if known_format.date_format in dates_by_format:
            return Column("date", dates_by_format[known_format.date_format])
        if dates.equals(alternatives[-1]):
            return Column("date", dates)
        location = self._format_first_cell(name, text, dates != alternatives[-1])
        return Column(
            "date", dates, f"{location}, where the order of day and month is ambiguous. Write dates as 2026-03-01."
        )

    @cached_property
    def _proven_decimal_mark(self) -> DecimalMark | None:
        """The decimal mark that the table's numeric columns prove, if they agree on one."""
        proven_marks = set()
        for series in self.frame.head(thresholds.DECIMAL_MARK_PROBE_COUNT).select(pl.col(pl.String)):
            numerals = strip_number_formatting(normalize_cells(series.alias("")))
            marks = find_decimal_marks(numerals)
            if len(marks) == 1 and parse_numbers(numerals, marks[0]).null_count() == numerals.null_count():
                proven_marks.add(marks[0])
        return proven_marks.pop() if len(proven_marks) == 1 else None

    def _resolve_decimal_mark(self, numerals: pl.Series, known_format: CellFormat) -> DecimalMark | None:
        """Return the decimal mark of ambiguous `numerals`, such as 1,234, or None if nothing determines it."""
        if self._proven_decimal_mark:
            return self._proven_decimal_mark
        if self.separator != ";" and not numerals.str.contains(",").any():
            return "."
        return known_format.decimal_mark if known_format.separator == self.separator else None

    def _parse_numbers_or_text(self, name: str, text: pl.Series, known_format: CellFormat) -> Column:
        numerals = strip_number_formatting(text)
        marks = find_decimal_marks(numerals)
        proven_mark = marks[0] if len(marks) == 1 else None
        resolved_mark = None
        error_message = None
        if not proven_mark and (has_mark := numerals.str.contains("[.,]").fill_null(False)).any():
            resolved_mark = self._resolve_decimal_mark(numerals, known_format)
            if not resolved_mark:
                error_message = (
                    f"{self._format_first_cell(name, text, has_mark)}, where the mark could be a decimal or a "
                    "thousands separator. Save it without thousands separators, and with a decimal point."
                )
        numbers = parse_numbers(numerals, proven_mark or resolved_mark or ".")
        is_unparsed = numbers.is_null() & numerals.is_not_null()
        if not is_unparsed.any() and (numbers.count() or not text.count()):
            units = find_units(text)
            if len(units) > 1:
                error_message = (
                    f"{self.source}: column '{name}' mixes the units {' and '.join(units)}. Convert it to one unit."
                )
            unit = units[0] if units else None
            return Column("number", numbers, error_message, CellFormat(unit, proven_mark, self.separator))
        if numbers.count() and is_code_column(text):
            return Column("text", text)

        max_label_count = min(thresholds.MAX_NUMERIC_LABEL_COUNT, numbers.count() // 2 + 1)
        if numbers.count() > is_unparsed.sum() and numbers.n_unique() > max_label_count:
            location = self._format_first_cell(name, text, is_unparsed)
            return Column("number", numbers, f"{location}, among numbers. Correct or empty that cell.")
        if (
            text.n_unique() > thresholds.MAX_NUMERIC_LABEL_COUNT
            and text.drop_nulls().str.contains(r"^[-+]?[\d.,]*\d \S+$").all()
        ):
            location = self._format_first_cell(name, text, is_unparsed)
            return Column("text", text, f"{location}. Write one number per cell, all in the same unit.")
        return Column("text", text)
