"""The roles of the columns of `mi`: x, y and the given columns."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from ddre_cli.config.mi import MiOptions
from ddre_cli.density_ratio.mutual_information import select_columns
from ddre_cli.density_ratio.serial_dependence import is_sort_key
from ddre_cli.errors import BadInput
from ddre_cli.preprocessing.column_detection import find_group, get_exclusion_reason
from ddre_cli.preprocessing.joint_sample import prepare_mutual_information
from ddre_cli.preprocessing.pooled_labels import has_large_pooled_level
from ddre_cli.preprocessing.prepared_samples import PreparedSamples
from ddre_cli.preprocessing.schema_inference import EncodedFeature
from ddre_cli.tables.table import Table
from ddre_cli.tables.vectors import expand_vectors

MAX_GIVEN_LEVELS = 1000  # over all given columns; the regression on them takes cubic time in this number


class MiInputs(NamedTuple):
    """The prepared rows of `mi`. The features that are neither in x nor given form y."""

    prepared: PreparedSamples
    is_x: Bool[np.ndarray, "features"]
    is_given: Bool[np.ndarray, "features"]

    def list_names(self, is_selected: Bool[np.ndarray, "features"]) -> list[str]:
        """Return the names of the features for which `is_selected` is true."""
        return [self.prepared.features[index].name for index in np.flatnonzero(is_selected)]

    def find_lossy_features(self) -> Bool[np.ndarray, "features"]:
        """Return whether pooling each feature's rare labels loses information."""
        columns = zip(self.prepared.features, self.prepared.samples.table.T)
        return np.array([has_large_pooled_level(EncodedFeature(*column)) for column in columns])

    def select_x_feature(self, index: int) -> MiInputs:
        """Return these inputs with only the feature `index` in x."""
        is_kept = ~self.is_x | (np.arange(len(self.is_x)) == index)
        prepared = replace(
            self.prepared,
            samples=select_columns(self.prepared.samples, is_kept),
            features=[self.prepared.features[kept] for kept in np.flatnonzero(is_kept)],
        )
        inputs = MiInputs(prepared, self.is_x[is_kept], self.is_given[is_kept])
        return inputs._replace(prepared=replace(prepared, is_lower_bound_only=inputs.find_lossy_features().any()))


def drop_unsorted_x_columns(table: Table, inputs: MiInputs) -> Table:
    """Return `table` without the features of x that don't sort it, so that each search for a sort key skips them."""
    samples = inputs.prepared.samples
    is_tied = np.ones(len(samples.table) - 1, bool)
    is_key = np.array(
        [is_sort_key(values, count > 0, is_tied) for values, count in zip(samples.table.T, samples.levels)]
    )
    return replace(table, frame=table.frame.drop(inputs.list_names(inputs.is_x & ~is_key), strict=False))


def _select_ranked_columns(table: Table, options: MiOptions) -> tuple[list[str], dict[str, str]]:
    """Return the columns to rank, and the reason for each one that is excluded because it identifies rows."""
    group = options.group if options.group != "none" else None
    reserved = set(map(table.require_name, (*options.y, *(options.given or ()), *(options.ignore or ()))))
    categorical = set(map(table.require_name, options.categorical or ()))
    names = [name for name in table.names if name not in reserved]
    if options.group is None:
        group = find_group([table], [name for name in names if name not in categorical])
    names = [name for name in names if name != (group and table.require_name(group))]
    (table,), scalar_names = expand_vectors([table], names)
    reasons = {
        name: reason
        for name in names
        if name in scalar_names and name not in categorical
        if (reason := get_exclusion_reason(name, [table.parse_column(name)] * 2))
    }
    return [name for name in names if name not in reasons], reasons


def prepare_mi_inputs(table: Table, options: MiOptions) -> MiInputs:
    """Assign each column its role, and convert the rows to samples.

    Args:
        table: The paired observations.
        options: Without `x`, every column that has no other role and does not identify rows is in x.

    Returns:
        The samples, whose features are those of x, then the given ones, then those of y.

    Raises:
        BadInput: A column is missing or has two roles, no column is left to rank, or `given` has too many labels.
    """
    x_names = list(options.x or ())
    exclusions: dict[str, str] = {}
    if options.x is None:
        x_names, exclusions = _select_ranked_columns(table, options)
        if not x_names:
            raise BadInput(f"{table.source}: no column remains to rank against y. Name the columns of x with --x.")
    given_names = list(dict.fromkeys(map(table.require_name, options.given or ())))
    other_roles = {table.find_name(name) for name in (*x_names, *options.y, options.group or "none")}
    if conflicts := [name for name in given_names if name in other_roles]:
        raise BadInput(f"given: column '{conflicts[0]}' is also in x, y or group. Give it one role.")

    prepared, is_x_or_given = prepare_mutual_information(table, options.model_copy(update={"x": x_names + given_names}))
    given_count = len(expand_vectors([table], given_names)[1])
    is_given = is_x_or_given & (np.arange(len(is_x_or_given)) >= is_x_or_given.sum() - given_count)
    warnings = [
        f"Column '{name}' is excluded: {reason}. Name it in 'x' to use it." for name, reason in exclusions.items()
    ]
    prepared = replace(prepared, excluded_columns=list(exclusions), warnings=warnings + prepared.warnings)
    inputs = MiInputs(prepared, is_x_or_given & ~is_given, is_given)
    if (is_lossy := is_given & inputs.find_lossy_features()).any():
        name = prepared.features[is_lossy.argmax()].name
        raise BadInput(f"given: column '{name}' has too many labels to condition on each. Merge its rare labels.")
    if (level_count := prepared.samples.levels[is_given].sum()) > MAX_GIVEN_LEVELS:
        raise BadInput(
            f"given: the columns have {level_count:,} labels in all, and the limit is {MAX_GIVEN_LEVELS:,}. "
            "Merge labels, or give fewer columns."
        )
    return inputs
