"""Detection of columns that identify rows or groups: running counters, timestamps, free text and group identifiers.

A difference between q and p is never sufficient to exclude a column, because that difference is the result.
"""

import itertools
import logging
import re
from collections.abc import Sequence

import numpy as np
import polars as pl
lazy from jaxtyping import Float

from ddre_cli.preprocessing import thresholds
from ddre_cli.tables.column_names import is_unnamed
from ddre_cli.tables.table import Column, Table

logger = logging.getLogger(__name__)

_DATE_NAME_PATTERN = re.compile(r"(?i)(^|[\W_])(date|day|datum|datetime|timestamp)($|[\W_])|_at$|(?-i:[a-z]Date$)")
_ENTITY_NAMES = "customer|client|user|subject|patient|participant|respondent|person|household|account|session"
_IDENTIFIER_NAME_PATTERN = re.compile(
    rf"(?i)(.*[\W_])?(id|uuid|guid)|.*(?-i:[a-z]I[dD])|({_ENTITY_NAMES})([\W_]?(id|no|nr|num|number|key|code|name))?"
)


def is_integer_valued(values: pl.Series) -> bool:
    """Return whether every non-null number in `values` is an integer."""
    return bool((values.head(thresholds.VALUE_PROBE_COUNT) % 1 == 0).all() and (values % 1 == 0).all())


def _is_mostly_distinct(values: pl.Series) -> bool:
    return values.n_unique() > thresholds.MAX_DISTINCT_FRACTION * len(values)


def _is_mostly_outside_range(values: pl.Series, reference: pl.Series) -> bool:
    inside_count = float(values.is_between(reference.min(), reference.max()).sum())
    return inside_count < thresholds.MAX_OVERLAP_FRACTION * len(values)


def _has_constant_step(samples: Sequence[pl.Series]) -> bool:
    """Return whether all of `samples` are arithmetic progressions with the same nonzero step."""
    step = samples[0][1] - samples[0][0]
    if not step or not np.isfinite(step):
        return False
    tolerance = thresholds.COUNTER_STEP_TOLERANCE * abs(step)
    parts = (part for values in samples for part in (values.head(thresholds.VALUE_PROBE_COUNT), values))
    return all((part.diff().drop_nulls() - step).abs().le(tolerance).all() for part in parts)


def _is_counter(name: str, samples: Sequence[pl.Series]) -> bool:
    """Return whether the non-null numbers in `samples`, one series per table, enumerate the rows."""
    if _has_constant_step(samples):
        return True
    if not all(is_integer_valued(values) and values.n_unique() == len(values) for values in samples):
        return False
    expected_repeat_count = sum(len(values) ** 2 / (2 * np.ptp(values.to_numpy())) for values in samples)
    if expected_repeat_count > thresholds.MAX_EXPECTED_REPEAT_COUNT or _IDENTIFIER_NAME_PATTERN.fullmatch(name):
        return True
    if len(samples) == 1 or not all(values.is_sorted() for values in samples):
        return False
    # A counter with gaps continues from one table into the other. A sorted measurement that shifted does not.
    earlier, later = sorted((values.to_numpy() for values in samples), key=lambda values: values[0])
    return bool(0 < later[0] - earlier[-1] <= thresholds.MAX_COUNTER_GAP_STEPS * np.median(np.diff(earlier)))


def _is_date(name: str, columns: Sequence[Column]) -> bool:
    kinds = {column.kind for column in columns}
    if kinds == {"number"} and _DATE_NAME_PATTERN.search(name):
        return all(column.values.ge(thresholds.MIN_NUMERIC_DATE).all() for column in columns)
    return kinds == {"date"}


def has_disjoint_dates(name: str, columns: Sequence[Column]) -> bool:
    """Return whether the column `name` holds dates whose ranges in `columns`, which are q's and p's, barely overlap."""
    if not _is_date(name, columns) or any(column.is_empty for column in columns):
        return False
    q_values, p_values = (column.values.drop_nulls() for column in columns)
    return _is_mostly_outside_range(q_values, p_values) or _is_mostly_outside_range(p_values, q_values)


def get_exclusion_reason(name: str, columns: Sequence[Column]) -> str | None:
    """Return why a column is not a feature by default, or None if it is one.

    Args:
        name: The column's name.
        columns: The column in q and in p.
    """
    if is_unnamed(name):
        return "it has no name, so it is treated as a row index"
    samples = [column.values.drop_nulls() for column in columns]
    if min(map(len, samples)) < thresholds.MIN_DETECTION_ROW_COUNT:
        return None
    kinds = {column.kind for column in columns}
    if kinds == {"number"} and _is_counter(name, samples):
        return "it is a running counter"
    if has_disjoint_dates(name, columns):
        return "its date ranges in q and in p barely overlap"
    is_valid = not any(column.error_message for column in columns)
    if kinds == {"text"} and is_valid and all(map(_is_mostly_distinct, samples)):
        return "nearly all of its text values are distinct"
    return None


def _may_be_sequence_key(name: str, table: Table) -> bool:
    """Test the first rows only, so that other columns are not parsed in full."""
    column = table.get_head(thresholds.ROW_PROBE_COUNT).parse_column(name)
    values = column.values.drop_nulls()
    if column.kind == "text" or len(values) < 2:
        return False
    if _is_date(name, [column]):
        return True
    return values.n_unique() == len(values) and (is_integer_valued(values) or _is_counter(name, [values]))


def find_sequence_keys(tables: Sequence[Table]) -> list[Float[np.ndarray, "rows"]]:
    """Return the columns that may order the rows in time: dates first, then running counters.

    Args:
        tables: q and p, or the one table of `mi`. Every column is considered, whether or not it is a feature.

    Returns:
        At most `MAX_SEQUENCE_KEY_COUNT` arrays over the concatenated tables. An empty cell is NaN, and so are the
        rows of a table that lacks the column.
    """
    dates: list[np.ndarray] = []
    counters: list[np.ndarray] = []
    for name in dict.fromkeys(tables[-1].find_name(name) or name for table in tables for name in table.names):
        tables_by_index = {index: table for index, table in enumerate(tables) if table.find_name(name)}
        if not all(_may_be_sequence_key(name, table) for table in tables_by_index.values()):
            continue
        columns = {index: table.parse_column(name) for index, table in tables_by_index.items()}
        samples = [column.values.drop_nulls() for column in columns.values()]
        has_text = any(column.kind == "text" for column in columns.values())
        if has_text or min(map(len, samples)) < thresholds.MIN_DETECTION_ROW_COUNT:
            continue
        is_date = _is_date(name, list(columns.values()))
        if is_date or is_unnamed(name) or _is_counter(name, samples):
            logger.info("Column %r is a %s, which may order the rows.", name, "date" if is_date else "running counter")
            parts = [
                columns[index].values.to_numpy() if index in columns else np.full(len(table), np.nan)
                for index, table in enumerate(tables)
            ]
            (dates if is_date else counters).append(np.concatenate(parts))
    return (dates + counters)[: thresholds.MAX_SEQUENCE_KEY_COUNT]


def count_groups(columns: Sequence[Column]) -> int:
    """Return the number of groups that a column would define, or 0 if its values are not group labels.

    Group labels are text or integers that repeat within each table and rarely occur in both tables.

    Args:
        columns: The column in each table.
    """
    samples = [column.values.drop_nulls() for column in columns]
    kinds = {column.kind for column in columns}
    if kinds != {"text"} and not (kinds == {"number"} and all(map(is_integer_valued, samples))):
        return 0
    distinct_counts = [values.n_unique() for values in samples]
    if min(distinct_counts) < thresholds.MIN_GROUP_COUNT:
        return 0
    if sum(distinct_counts) > thresholds.MAX_DISTINCT_FRACTION * sum(map(len, samples)):
        return 0
    for values, other_values in itertools.permutations(samples, 2):
        common_count = float(values.is_in(other_values.unique().implode()).sum())
        if common_count > thresholds.MAX_OVERLAP_FRACTION * len(values):
            return 0
    return sum(distinct_counts)


def find_group(tables: Sequence[Table], names: Sequence[str]) -> str | None:
    """Return the group column among `names`, or None. Only a column named as an identifier qualifies.

    Args:
        tables: q and p, or the one table of `mi`.
        names: Candidate columns, present in every table.

    Returns:
        The qualifying column with the fewest groups, whose groups contain those of any nested identifier.
    """
    group_counts = {
        name: count_groups([table.parse_column(name) for table in tables])
        for name in names
        if _IDENTIFIER_NAME_PATTERN.fullmatch(name)
    }
    group = min((name for name, count in group_counts.items() if count), key=group_counts.__getitem__, default=None)
    if group:
        logger.info("Detected the group column %r, with %d groups.", group, group_counts[group])
    return group
