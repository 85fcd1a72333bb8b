"""Column names: their normalization, their comparison, and placeholders for missing ones."""

import re
from collections import Counter
from collections.abc import Sequence

import polars as pl

from ddre_cli import limits
from ddre_cli.errors import BadInput
from ddre_cli.limits import enforce_limit
from ddre_cli.string_utils import normalize_name

UNNAMED_PREFIX = "unnamed column"


def is_unnamed(name: str) -> bool:
    """Return whether `name` is a placeholder that ddre or pandas gives to a column without a header."""
    return bool(re.fullmatch(rf"(?i){UNNAMED_PREFIX} \d+|unnamed: \d+(\.\d+)?|__index_level_\d+__", name))


def make_column_key(name: str) -> str:
    """Return the key by which `name` is compared. It ignores case and padding, and equates spaces and underscores."""
    return normalize_name(name).casefold().replace(" ", "_")


def assign_column_names(frame: pl.DataFrame, names: Sequence[str], source: object) -> pl.DataFrame:
    """Return `frame` with normalized column names.

    Args:
        frame: The rows, under any column names.
        names: One name per column. An empty one is replaced by a placeholder.
        source: The table's name in messages.

    Raises:
        BadInput: Two names are equal, or there are too many.
    """
    enforce_limit(len(names), limits.MAX_COLUMNS, f"{source}: columns", "Save fewer columns.")
    normalized = [normalize_name(name) or f"{UNNAMED_PREFIX} {number}" for number, name in enumerate(names, 1)]
    if duplicates := [name for name, count in Counter(normalized).items() if count > 1]:
        raise BadInput(f"{source}: two columns are named '{duplicates[0]}'. Rename one.")
    return frame.rename(dict(zip(frame.columns, normalized)))
