"""Selection of the columns of `mi`, and conversion of its table to samples."""

import numpy as np
from jaxtyping import Bool

from ddre_cli.config.mi import MiOptions
from ddre_cli.errors import BadInput
from ddre_cli.preprocessing.column_detection import find_group, find_sequence_keys
from ddre_cli.preprocessing.pooled_labels import has_large_pooled_level
from ddre_cli.preprocessing.prepared_samples import (
    PreparedSamples,
    build_samples,
    format_group_warning,
    get_categorical_names,
)
from ddre_cli.preprocessing.schema_inference import (
    infer_categorical_feature,
    infer_feature,
    parse_columns,
)
from ddre_cli.tables.blank_records import resolve_blank_records
from ddre_cli.tables.table import Table
from ddre_cli.tables.vectors import expand_vectors


def prepare_mutual_information(
    table: Table, options: MiOptions
) -> tuple[PreparedSamples, Bool[np.ndarray, "features"]]:
    """Convert the columns x and y of a table to samples of their joint distribution.

    Args:
        table: The paired observations.
        options: Its `x`, `y`, `categorical` and `group` assign roles to columns.

    Returns:
        The samples, in file order, and a mask of the features that belong to x.

    Raises:
        BadInput: A column is missing, ambiguous or has two roles, or there are too few rows.
    """
    (table,), warnings = resolve_blank_records([table])
    categorical_names = get_categorical_names(table, options)
    x_names = list(dict.fromkeys(map(table.require_name, options.x or ())))
    y_names = list(dict.fromkeys(map(table.require_name, options.y)))
    group = table.require_name(options.group) if options.group not in (None, "none") else None
    if conflicts := [name for name in x_names + y_names if name == group or (name in x_names and name in y_names)]:
        raise BadInput(f"Column '{conflicts[0]}' is in more than one of x, y and group. Give it one role.")
    if options.group is None:
        group = find_group([table], [name for name in table.names if name not in x_names + y_names])

    sequence_keys = find_sequence_keys([table])
    tables, x_names = expand_vectors([table], x_names)
    tables, y_names = expand_vectors(tables, y_names)
    encoded_features = [
        infer_categorical_feature(name, tables)
        if name in categorical_names
        else infer_feature(name, tables, parse_columns(name, tables))
        for name in x_names + y_names
    ]
    samples = build_samples(encoded_features, tables, np.ones(len(table)), group)
    lossy_names = [encoded.feature.name for encoded in encoded_features if has_large_pooled_level(encoded)]
    warnings += [
        f"Column '{name}' has too many labels to model each, so only a lower bound holds. Merge its rare labels."
        for name in lossy_names
    ]
    if group and options.group is None:
        warnings.append(format_group_warning(group))
    prepared = PreparedSamples(
        samples=samples,
        features=[encoded.feature for encoded in encoded_features],
        constant_columns=[],
        excluded_columns=[],
        group=group,
        warnings=warnings,
        is_lower_bound_only=bool(lossy_names),
        sequence_keys=sequence_keys,
        record_kinds=table.record_kinds,
    )
    return prepared, np.arange(len(encoded_features)) < len(x_names)
