"""Output tables: atomic writes, and escaping of text that a spreadsheet would evaluate as a formula."""

import itertools
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from ddre_cli.errors import BadInput, make_write_error

_FORMULA_PATTERN = r"^([=@\t\r]|[-+][^0-9.]|[-+].*[^0-9.eE+-])"


def escape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with an apostrophe before each name and cell that a spreadsheet would evaluate as a formula."""
    frame = frame.with_columns(
        series.str.replace(_FORMULA_PATTERN, "'$1") for series in frame if series.dtype == pl.String
    )
    return frame.rename({name: f"'{name}" for name in frame.columns if re.match(_FORMULA_PATTERN, name)})


def encode_csv(frame: pl.DataFrame) -> bytes:
    """Return `frame` as UTF-8 CSV, with formulas escaped."""
    # Readers skip an empty line, so a null in a one-column table is written as an empty quoted cell.
    return escape_formulas(frame).write_csv(null_value='""' if frame.width == 1 else "").encode()


@contextmanager
def _wrap_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pl.exceptions.ComputeError) as error:  # polars reports a full disk as either
        cause = getattr(error, "strerror", None) or str(error).rpartition(": ")[2]
        raise make_write_error(path, cause) from None


def write_chunks(chunks: Iterable[pl.DataFrame], path: Path) -> int:
    """Write a table atomically: `path` is replaced only after the last chunk is written.

    Args:
        chunks: The table's rows in order, in at least one frame. All frames have the same schema.
        path: The output file. Its suffix selects CSV, TSV or Parquet.

    Returns:
        The number of rows written.

    Raises:
        BadInput: The suffix is unsupported, or the format cannot hold a nested column.
        RunFailed: The file cannot be written.
    """
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", ".parquet") or path.is_dir():
        raise BadInput(f"--out {path}: name a file that ends in .csv, .tsv or .parquet.")
    with _wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_directory = tempfile.TemporaryDirectory(prefix=".ddre-", dir=path.parent)
    row_count = 0
    with temporary_directory as staging_directory:
        staged_path = Path(staging_directory, "table")
        parquet_parts: list[Path] = []
        for index, chunk in enumerate(chunks):
            row_count += chunk.height
            if suffix != ".parquet" and any(dtype.is_nested() for dtype in chunk.dtypes):
                raise BadInput(f"--out {path}: a column holds lists, which CSV can't store. Write a .parquet file.")
            with _wrap_write_errors(path):
                if suffix == ".parquet":
                    parquet_parts.append(Path(staging_directory, str(index)))
                    chunk.write_parquet(parquet_parts[-1])
                else:
                    with staged_path.open("ab") as file:
                        chunk.write_csv(file, include_header=index == 0, separator="\t" if suffix == ".tsv" else ",")
        with _wrap_write_errors(path):
            if parquet_parts:
                pl.scan_parquet(parquet_parts, glob=False).sink_parquet(staged_path)
            staged_path.replace(path)
    return row_count


def append_columns(frame: pl.DataFrame, columns: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with `columns` appended. A name that `frame` already has gets the suffix _2, _3, ..."""
    for series in columns:
        candidates = itertools.chain([series.name], (f"{series.name}_{number}" for number in itertools.count(2)))
        frame = frame.with_columns(series.alias(next(name for name in candidates if name not in frame)))
    return frame
