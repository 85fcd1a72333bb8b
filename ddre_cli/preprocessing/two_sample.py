"""Selection of the columns of `ratio`, and conversion of its tables to samples."""

import logging
from collections.abc import Sequence

import numpy as np

from ddre_cli.config.commands import RatioOptions
from ddre_cli.errors import BadInput, format_suggestion
from ddre_cli.preprocessing.column_detection import count_groups, find_group, find_sequence_keys, get_exclusion_reason
from ddre_cli.preprocessing.pooled_labels import has_pooled_label_shift
from ddre_cli.preprocessing.prepared_samples import (
    PreparedSamples,
    build_samples,
    format_group_warning,
    get_categorical_names,
)
from ddre_cli.preprocessing.schema_inference import (
    EncodedFeature,
    infer_categorical_feature,
    infer_feature,
    parse_columns,
)
from ddre_cli.preprocessing.sources import SampleSource
from ddre_cli.preprocessing.weights_and_groups import parse_weights
from ddre_cli.runtime.threads import map_in_threads
from ddre_cli.tables.blank_records import resolve_blank_records
from ddre_cli.tables.column_names import is_unnamed
from ddre_cli.tables.table import Table
from ddre_cli.tables.vectors import expand_vectors

logger = logging.getLogger(__name__)

_MAX_LISTED_NAME_COUNT = 20


def _select_candidate_names(q: Table, p: Table, options: RatioOptions, reserved_names: Sequence[str]) -> list[str]:
    """Return the columns to compare, in p's spelling and order, without the ignored ones and `reserved_names`."""
    for name in options.ignore:
        if not (q.find_name(name) or p.find_name(name)):
            raise BadInput(f"ignore: neither table has a column '{name}'. {format_suggestion(name, q.names + p.names)}")

    def list_available_names(table: Table) -> list[str]:
        unavailable = {table.find_name(name) for name in (*reserved_names, *options.ignore) if name}
        return [name for name in table.names if name not in unavailable]

    p_names = list_available_names(p)
    if options.columns:
        requested = {p.require_name(name) for name in options.columns if q.require_name(name)}
        if conflicts := requested - set(p_names):
            raise BadInput(
                f"columns: '{min(conflicts)}' is also a weight, the group, an outcome, the date of 'by' or ignored. "
                "Give it one role."
            )
        return [name for name in p_names if name in requested]
    for table, other in ((q, p), (p, q)):
        for name in list_available_names(table):
            if not other.find_name(name) and not is_unnamed(name):
                raise BadInput(
                    f"{other.source}: there is no column '{name}', which {table.source} has. Rename it, or exclude it "
                    f"with --ignore. The columns here are: {', '.join(other.names[:_MAX_LISTED_NAME_COUNT])}."
                )
    return [name for name in p_names if q.find_name(name)]


def _infer_ratio_features(
    tables: Sequence[Table], names: Sequence[str], categorical_names: set[str], *, may_exclude: bool, may_group: bool
) -> tuple[list[EncodedFeature], list[str], list[str]]:
    """Encode the columns `names` of q and p.

    Args:
        tables: q and p.
        names: The candidate columns.
        categorical_names: The columns that the user declared categorical.
        may_exclude: Whether to exclude the columns that identify rows.
        may_group: Whether to suggest --group for a column that could identify groups.

    Returns:
        The features, the names of the excluded columns, and warnings.
    """
    encoded_features: list[EncodedFeature] = []
    excluded_columns: list[str] = []
    warnings: list[str] = []
    parsed = map_in_threads(lambda name: None if name in categorical_names else parse_columns(name, tables), names)
    for name, columns in zip(names, parsed):
        if columns is None:
            encoded_features.append(infer_categorical_feature(name, tables))
            continue
        if may_exclude and (reason := get_exclusion_reason(name, columns)):
            logger.info("Excluded column %r: %s.", name, reason)
            excluded_columns.append(name)
            warnings.append(f"Column '{name}' is excluded: {reason}. Name it in 'columns' to use it.")
            continue
        if may_group and count_groups(columns):
            warnings.append(
                f"Column '{name}' has few values that occur in both q and p, which counts as a difference. "
                f"If it identifies groups of rows, such as customers, pass --group '{name}'."
            )
        encoded_features.append(infer_feature(name, tables, columns))
    return encoded_features, excluded_columns, warnings


def resolve_ratio_tables(q: SampleSource, p: SampleSource) -> tuple[list[Table], list[str]]:
    """Return the tables of `q` and `p` with one row for each observation, and warnings about their blank records."""
    tables = [q.table, p.table]
    # A blank record has no weight, so it is never an observation of a weighted table.
    return (tables, []) if q.weight or p.weight else resolve_blank_records(tables)


def prepare_ratio(q: SampleSource, p: SampleSource, options: RatioOptions) -> PreparedSamples:
    """Infer one schema for q and p, and convert their rows to samples.

    Args:
        q: The numerator's rows.
        p: The denominator's rows.
        options: Its `columns`, `ignore`, `categorical`, `group`, `outcome` and `by` assign roles to columns.

    Returns:
        The samples, in file order with q first.

    Raises:
        BadInput: The tables don't match, a column is ambiguous, or there are too few rows or columns.
    """
    tables, warnings = resolve_ratio_tables(q, p)
    q_table, p_table = tables
    categorical_names = get_categorical_names(p_table, options)
    reserved_names = [*filter(None, (q.weight, p.weight)), *(options.outcome or ())]
    if options.by and options.period:
        reserved_names.append(options.by)
    elif options.by:
        categorical_names.add(p_table.require_name(options.by))
    group = None if options.group == "none" else options.group
    names = _select_candidate_names(q_table, p_table, options, [*reserved_names, group] if group else reserved_names)
    if options.group is None:
        ineligible = {table.find_name(name) for table in tables for name in reserved_names}
        ineligible |= set(names) if options.columns or len(names) == 1 else categorical_names
        group = find_group(
            tables, [name for name in p_table.names if q_table.find_name(name) and name not in ineligible]
        )
        if group:
            names = [name for name in names if name != group]
            warnings.append(format_group_warning(group))

    sequence_keys = find_sequence_keys(tables)
    tables, names = expand_vectors(tables, names)
    candidates, excluded_columns, column_warnings = _infer_ratio_features(
        tables, names, categorical_names, may_exclude=not options.columns, may_group=options.group is None and not group
    )
    warnings += column_warnings
    if not candidates:
        raise BadInput(f"{p_table.source}: no column remains to compare. {' '.join(warnings)}")
    encoded_features = [encoded for encoded in candidates if not encoded.is_constant] or candidates[:1]
    features = [encoded.feature for encoded in encoded_features]
    constant_columns = [encoded.feature.name for encoded in candidates if encoded.feature not in features]
    if constant_columns:
        logger.info("Dropped the constant columns %r.", constant_columns)

    weights = np.concatenate([parse_weights(q_table, q.weight), parse_weights(p_table, p.weight)])
    samples = build_samples(encoded_features, tables, weights, group)
    lossy_names = [feature.name for feature in features if has_pooled_label_shift(feature, tables)]
    warnings += [
        f"Column '{name}' has too many labels to model each, and the rare ones differ between q and p, "
        "so only a lower bound holds. Merge its labels, or pass it to --ignore."
        for name in lossy_names
    ]
    return PreparedSamples(
        samples=samples,
        features=features,
        constant_columns=constant_columns,
        excluded_columns=excluded_columns,
        group=group,
        warnings=warnings,
        is_lower_bound_only=bool(lossy_names),
        sequence_keys=sequence_keys,
        record_kinds=p_table.record_kinds,
    )
