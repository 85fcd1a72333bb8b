"""Reading a file of any supported format, whole or in chunks."""

import io
import json
import logging
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import polars as pl

from ddre_cli import limits
from ddre_cli.errors import BadInput
from ddre_cli.limits import enforce_limit
from ddre_cli.paths import BufferedPipe, buffer_pipe, list_parquet_parts
from ddre_cli.tables.blank_records import extract_blank_records
from ddre_cli.tables.column_names import UNNAMED_PREFIX
from ddre_cli.tables.conversion import convert_to_table
from ddre_cli.tables.delimited_text import read_delimited_chunks
from ddre_cli.tables.options import FileOptions, suggest_key
from ddre_cli.tables.streams import count_lines, open_decompressed
from ddre_cli.tables.summary_rows import check_summary_row
from ddre_cli.tables.table import Table
from ddre_cli.tables.thresholds import HEAD_LINE_COUNT
from ddre_cli.tables.workbook import read_sheet

logger = logging.getLogger(__name__)

type FileFormat = Literal["delimited", "workbook", "parquet", "npy", "jsonl"]

CHUNK_CELLS = 1_000_000
_SUFFIXES: dict[FileFormat, tuple[str, ...]] = {
    "workbook": (".xlsx", ".xls", ".ods"),
    "parquet": (".parquet", ".pq"),
    "npy": (".npy",),
    "jsonl": (".jsonl", ".ndjson", ".jsonl.gz", ".ndjson.gz"),
    "delimited": (".csv", ".tsv"),
}
_SIGNATURES: dict[FileFormat, bytes] = {
    "workbook": b"PK\x03\x04",
    "parquet": b"PAR1",
    "npy": b"\x93NUMPY",
    "jsonl": b'{"',
}
# The groups are a JSON string, NaN, and an infinity. Matching strings protects their content from replacement.
_NON_FINITE_JSON_PATTERN = re.compile(r'("(?:[^"\\]|\\.)*")|(NaN)|(-?Infinity)')


def _load_npy(path: Path) -> np.ndarray:
    return np.atleast_1d(np.load(path.open()) if isinstance(path, BufferedPipe) else np.load(path, mmap_mode="r"))


def _read_npy_chunks(path: Path, options: FileOptions | None) -> Iterator[Table]:
    row_count, *row_shape = _load_npy(path).shape
    chunk_length = max(row_count if isinstance(path, BufferedPipe) else CHUNK_CELLS // max(math.prod(row_shape), 1), 1)
    for start in range(0, max(row_count, 1), chunk_length):
        # The file is mapped again for each chunk, which releases the pages that were already read.
        yield convert_to_table(_load_npy(path)[start : start + chunk_length], path)


def _scan_parquet_directory(directory: Path) -> pl.LazyFrame:
    if not (parts := list_parquet_parts(directory)):
        raise BadInput(f"{directory}: this directory contains no .parquet files.")
    # polars also parses `key=value` in the dataset's own path, which names no partition of it.
    outer_keys = {component.partition("=")[0] for component in directory.parts if "=" in component}
    outer_keys -= {component.partition("=")[0] for component in parts[0].relative_to(directory).parts}
    outer_keys -= set(pl.scan_parquet(parts[0], glob=False, hive_partitioning=False).collect_schema())
    return pl.scan_parquet(parts, glob=False, hive_partitioning=True).drop(outer_keys, strict=False)


def _scan_parquet(path: Path) -> pl.LazyFrame:
    if path.is_dir():
        return _scan_parquet_directory(path)
    scan = pl.scan_parquet(path.content if isinstance(path, BufferedPipe) else path, glob=False)
    with path.open("rb") as file:
        pandas_metadata = json.loads(pl.read_parquet_metadata(file).get("pandas", "{}"))
    for index in pandas_metadata.get("index_columns", ()):
        # pandas stores a RangeIndex in the metadata only. The default one, from 0, is just the row's position.
        if isinstance(index, dict) and (index["name"], index["start"], index["step"]) != (None, 0, 1):
            name = "__index_level_0__" if index["name"] is None else str(index["name"])
            if name not in scan.collect_schema():
                scan = scan.with_columns((index["start"] + index["step"] * pl.int_range(pl.len())).alias(name))
    return scan


def _read_parquet_chunks(path: Path, options: FileOptions | None) -> Iterator[Table]:
    scan = _scan_parquet(path)
    chunk_length = max(CHUNK_CELLS // max(len(scan.collect_schema()), 1), 1)
    row_count = scan.select(pl.len()).collect().item()
    for start in range(0, max(row_count, 1), chunk_length):
        yield convert_to_table(scan.slice(start, chunk_length).collect(), path)


def _read_jsonl_chunks(path: Path, options: FileOptions | None) -> Iterator[Table]:
    _check_table_size(path, count_lines(path, limits.MAX_ROWS), column_count=1)
    with open_decompressed(path) as file:
        text = io.TextIOWrapper(file, (options and options.encoding) or "utf_8_sig").read()
    if "NaN" in text or "Infinity" in text:  # Python's json module writes these, although JSON has neither
        text = _NON_FINITE_JSON_PATTERN.sub(lambda match: match[1] or ("null" if match[2] else f'"{match[3]}"'), text)
    frame = pl.read_ndjson(text.encode(), infer_schema_length=None)
    while struct_names := [name for name, dtype in frame.schema.items() if dtype == pl.Struct]:
        frame = frame.unnest(struct_names, separator=".")
    yield convert_to_table(frame, path)


def _read_workbook_chunks(path: Path, options: FileOptions | None) -> Iterator[Table]:
    yield read_sheet(path, options)


_CHUNK_READERS = frozendict(
    delimited=read_delimited_chunks,
    workbook=_read_workbook_chunks,
    parquet=_read_parquet_chunks,
    npy=_read_npy_chunks,
    jsonl=_read_jsonl_chunks,
)


def _detect_format(path: Path) -> FileFormat:
    """Return the format that the suffix of `path` names or, as for a pipe, that its first bytes show."""
    if path.is_dir():
        return "parquet"
    for file_format, suffixes in _SUFFIXES.items():
        if path.name.lower().endswith(suffixes):
            return file_format
    with open_decompressed(path) as file:
        head = file.read(max(map(len, _SIGNATURES.values())))
    return next((name for name, signature in _SIGNATURES.items() if head.startswith(signature)), "delimited")


def _estimate_row_count(path: Path, file_format: FileFormat, max_count: int) -> int:
    """Return a low estimate of a file's row count without parsing it. Counting may stop past `max_count`."""
    match file_format:
        case "npy":
            return len(_load_npy(path))
        case "parquet":
            return _scan_parquet(path).select(pl.len()).collect().item()
        case "delimited":
            return count_lines(path, max_count + HEAD_LINE_COUNT) - HEAD_LINE_COUNT
        case _:
            return 0


def _check_table_size(path: Path, row_count: int, column_count: int) -> None:
    enforce_limit(row_count, limits.MAX_ROWS, f"{path}: rows", "Use a random sample of the rows.")
    enforce_limit(row_count * column_count, limits.MAX_CELLS, f"{path}: cells", "Use a random sample of the rows.")


def read_chunks(path: Path, options: FileOptions | None = None, *, limit_size: bool = False) -> Iterator[Table]:
    """Yield a file's records in order, in at least one chunk. Text, Parquet and .npy chunks have a bounded size.

    Args:
        path: A file, a pipe, or a directory of Parquet files.
        options: The file options; None if the caller accepts none, so that no message names them.
        limit_size: Whether to refuse a file that is too large to hold in memory.

    Raises:
        BadInput: The file is unreadable, ambiguous or too large.
    """
    read_count = 0
    try:
        path = buffer_pipe(path)
        file_format = _detect_format(path)
        logger.info("%s: reading the format %r.", path, file_format)
        for chunk in _CHUNK_READERS[file_format](path, options):
            if limit_size:
                column_count = max(len(chunk.names), 1)
                max_count = min(limits.MAX_ROWS, limits.MAX_CELLS // column_count)
                estimated_count = 0 if read_count else _estimate_row_count(path, file_format, max_count)
                _check_table_size(path, max(estimated_count, read_count + len(chunk)), column_count)
            yield replace(chunk, first_row_number=read_count + 1)
            read_count += len(chunk)
    except BadInput, MemoryError:
        raise
    except UnicodeError as error:
        advice = suggest_key(options, "encoding", "cp1252")
        raise BadInput(f"{path}: can't be decoded ({error}). Save it as UTF-8.{advice}") from None
    except (Exception, pl.exceptions.PanicException) as error:  # a parser may raise any type for a corrupt file
        cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
        raise BadInput(
            f"{path}: can't be read as a table ({cause}). Check the file, or save it again as CSV."
        ) from None


def read_table(path: Path, options: FileOptions | None = None) -> Table:
    """Read a whole table.

    Args:
        path: A file, a pipe, or a directory of Parquet files.
        options: The file options; None if the caller accepts none, so that no message names them.

    Returns:
        The rows in file order, without empty columns that have no name. The blank records of a text file or sheet
        are not in `frame`; `record_kinds` keeps their positions.

    Raises:
        BadInput: The file is unreadable, ambiguous, too large or empty, or ends in a summary row.
    """
    path = buffer_pipe(path)
    chunks = list(read_chunks(path, options, limit_size=True))
    frame = pl.concat([chunk.frame for chunk in chunks], rechunk=False)
    frame = frame.drop(series.name for series in frame if series.name.startswith(UNNAMED_PREFIX) and not series.count())
    record_kinds = np.concatenate([chunk.get_record_kinds() for chunk in chunks])
    table = Table(str(path), frame, chunks[0].separator, record_kinds=record_kinds if record_kinds.any() else None)
    has_free_layout = _detect_format(path) in ("delimited", "workbook")
    if has_free_layout and not frame.is_empty():
        table = extract_blank_records(table)
    if table.frame.is_empty():
        raise BadInput(f"{path}: there are no rows under the header.")
    check_summary_row(table, may_have_notes=has_free_layout)
    logger.info("%s: read %d rows and %d columns.", path, *table.frame.shape)
    return table
