"""Parsing of the outcome columns of `ratio`."""

import numpy as np
from jaxtyping import Float

from ddre_cli.errors import BadInput
from ddre_cli.preprocessing.schema_inference import find_common_boolean_labels, infer_feature, parse_columns
from ddre_cli.tables.table import MAX_EXCERPT_LENGTH, Table


def parse_outcome(name: str, q: Table, p: Table) -> Float[np.ndarray, "rows"]:
    """Return the outcome `name` over the rows of `q` and then `p`. Booleans are 0 and 1.

    An empty cell is NaN, and so is every row of `q` if it lacks the column.

    Raises:
        BadInput: `p` lacks the column, or it holds anything but finite numbers or booleans.
    """
    p.require_name(name)
    tables = [q, p] if q.find_name(name) else [p]
    columns = [column.require_valid() for column in parse_columns(name, tables)]
    has_labels = any(column.kind != "number" and not column.is_empty for column in columns)
    if has_labels and not find_common_boolean_labels(name, tables, columns):
        table = next(table for table, column in zip(tables, columns) if column.kind != "number")
        labels = table.parse_labels(name).drop_nulls()
        excerpt = labels[int(labels.cast(float, strict=False).is_null().arg_max() or 0)][:MAX_EXCERPT_LENGTH]
        raise BadInput(
            f"{table.source}: the outcome '{name}' must hold numbers, or yes and no, but has '{excerpt}'. "
            "For the frequency of one label, add a column that is 1 for that label and 0 otherwise."
        )
    feature, values = infer_feature(name, tables, columns)
    if feature.boolean_labels and feature.kind == "text":
        codes = dict(zip(feature.boolean_labels, (0.0, 1.0)))
        values = np.array([codes.get(level, np.nan) for level in feature.levels])[values.astype(int)]
    return np.concatenate([np.full(len(q) + len(p) - len(values), np.nan), values])
