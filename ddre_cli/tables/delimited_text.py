"""Reading delimited text in chunks of bounded size."""

import io
import itertools
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
import polars as pl

from ddre_cli import limits
from ddre_cli.errors import BadInput
from ddre_cli.limits import enforce_limit
from ddre_cli.string_utils import detect_encoding
from ddre_cli.tables import thresholds
from ddre_cli.tables.column_names import assign_column_names
from ddre_cli.tables.csv_dialect import NO_SEPARATOR, Dialect, has_literal_quotes, infer_dialect, split_records
from ddre_cli.tables.header_detection import get_filled_indices
from ddre_cli.tables.options import FileOptions, suggest_key
from ddre_cli.tables.streams import open_decompressed, read_encoding_sample
from ddre_cli.tables.table import RecordKind, Table

logger = logging.getLogger(__name__)

CHUNK_CHARACTERS = 1 << 22
_MAX_ROW_EXCERPT_LENGTH = 60
_NUMERIC_LINES_PATTERN = re.compile(r"(?:[-+]?\d[-\d.,:/ ]*(?:\n|$))+")


def _read_line(file: IO[str], path: Path) -> str:
    line = file.readline(limits.MAX_LINE_CHARACTERS + 1)
    enforce_limit(len(line), limits.MAX_LINE_CHARACTERS, f"{path}: characters in a line", "Check that it is a table.")
    return line


def _complete_last_record(chunk: str, file: IO[str], path: Path) -> str:
    """Return `chunk` with further lines of `file`, up to a line end that is outside quotes."""
    chunk += _read_line(file, path)
    quote_count = chunk.count('"')
    max_length = CHUNK_CHARACTERS + thresholds.MAX_QUOTED_CHARACTERS
    while quote_count % 2 and len(chunk) < max_length and (line := _read_line(file, path)):
        chunk += line
        quote_count += line.count('"')
    return chunk


def _remove_blank_lines(chunk: str) -> str:
    if "\n\n" not in chunk and not chunk.startswith("\n"):
        return chunk
    segments = chunk.lstrip("\n").split('"')
    segments[::2] = [re.sub("\n\n+", "\n", segment) for segment in segments[::2]]  # odd segments are inside quotes
    return '"'.join(segments)


def _remove_footer(chunk: str, dialect: Dialect, path: Path) -> str:
    """Remove the notes below a table: final lines that have no separator and are not a number or a date."""
    end = chunk.find("\n", max(chunk.rfind(dialect.separator), chunk.rfind('"'), 0)) + 1
    if len(dialect.names) == 1 or not end:
        return chunk.rstrip("\n") + "\n" if chunk.strip("\n") else ""
    if short_records := _NUMERIC_LINES_PATTERN.match(chunk, end):
        end = short_records.end()
    if footer := chunk[end:].strip():
        logger.info("%s: skipped a footer of %d lines.", path, footer.count("\n") + 1)
    return chunk[:end]


def _is_standard_csv(chunk: str, separator: str) -> bool:
    """Return whether polars would split `chunk` into the same cells as `split_records`."""
    if separator == " " or not separator.isascii() or f'{separator} "' in chunk:
        return False
    return not (separator == "\t" and '"' in chunk and has_literal_quotes(chunk.split("\n"), separator))


def _parse_chunk(chunk: str, dialect: Dialect, path: Path) -> pl.DataFrame:
    """Return the records of `chunk` as String columns with positional names."""
    separator = dialect.separator
    width = len(dialect.names)
    schema = {str(index): pl.String for index in range(width)}
    keeps_blank_lines = width == 1  # in a one-column file, an empty line may be a missing value
    if _is_standard_csv(chunk, separator):
        placeholder_row = separator.join("-" * width)  # polars takes the width from the first row
        with suppress(pl.exceptions.PolarsError):
            content = f"{placeholder_row}\n{chunk if keeps_blank_lines else _remove_blank_lines(chunk)}".encode()
            return pl.read_csv(content, has_header=False, separator=separator, schema=schema)[1:]

    # The csv module is slower, but it accepts literal quotes and trailing separators, and it can name an invalid row.
    logger.info("Fallback: %s is not standard CSV, so %d characters are parsed by the csv module.", path, len(chunk))
    records = split_records(list(io.StringIO(chunk)), separator, is_data=True)
    rows = [row for row, _ in records if row or keeps_blank_lines]
    for row in rows:
        if get_filled_indices(row[width:]) or (separator == " " and 0 < len(row) < width):
            excerpt = separator.join(row)[:_MAX_ROW_EXCERPT_LENGTH]
            raise BadInput(
                f"{path}: the row '{excerpt}' has {len(row)} cells, but the header has {width}. "
                "Quote cells that contain the separator."
            )
    cells = [[cell or None for cell in (row + [""] * width)[:width]] for row in rows]
    return pl.DataFrame(cells, schema=schema, orient="row")


def _build_table(frame: pl.DataFrame, dialect: Dialect, path: Path) -> Table:
    """Return `frame` as a table with named columns, without the records that repeat the header."""
    record_kinds = None
    names = dialect.names[: thresholds.REPEATED_HEADER_COLUMN_COUNT]
    if any(name and not name.isdecimal() for name in names[1:]):  # otherwise a data row could equal the header
        matches = (pl.nth(index).fill_null("") == name for index, name in enumerate(names))
        if (is_header := frame.select(pl.all_horizontal(matches)).to_series()).any():
            logger.info("%s: skipped %d repeated headers.", path, is_header.sum())
            frame = frame.filter(~is_header)
            record_kinds = np.where(is_header.to_numpy(), RecordKind.LAYOUT, RecordKind.DATA)
    frame = assign_column_names(frame, dialect.names, path)
    return Table(str(path), frame, dialect.separator, record_kinds=record_kinds)


def read_delimited_chunks(path: Path, options: FileOptions | None) -> Iterator[Table]:
    """Yield the records of a delimited text file in order, in at least one table of String columns.

    Args:
        path: The file, which may be gzipped.
        options: Its `separator` and `encoding` replace the inferred ones.

    Raises:
        BadInput: The file is empty or not text, has no unique header, or has a row that does not fit the header.
    """
    encoding = (options and options.encoding) or detect_encoding(
        read_encoding_sample(path), path, suggest_key(options, "encoding", "shift_jis")
    )
    with open_decompressed(path) as stream, io.TextIOWrapper(stream, encoding) as file:
        head = list(itertools.islice(iter(lambda: _read_line(file, path), ""), thresholds.HEAD_LINE_COUNT))
        if not "".join(head).strip():
            raise BadInput(f"{path}: the file is empty.")
        dialect = infer_dialect(head, path, options)
        logger.info(
            "%s: encoding %s, separator %s, %d columns, header on line %d.",
            path,
            encoding,
            "none" if dialect.separator == NO_SEPARATOR else repr(dialect.separator),
            len(dialect.names),
            dialect.header_line_count,
        )
        chunk = "".join(head[dialect.header_line_count :]) + file.read(CHUNK_CHARACTERS)
        while True:
            chunk = _complete_last_record(chunk, file, path)
            next_chunk = file.read(CHUNK_CHARACTERS)
            if not next_chunk:
                break
            yield _build_table(_parse_chunk(chunk, dialect, path), dialect, path)
            chunk = next_chunk
        yield _build_table(_parse_chunk(_remove_footer(chunk, dialect, path), dialect, path), dialect, path)
