"""The reduction of each column to a few bins, so that any function of a column is a lookup table."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from ddre_cli.density_ratio.encoding import Encoding, Features
from ddre_cli.storage import format_v1
from ddre_cli.storage.format_v1 import POSTERIOR_BIN_COUNT as BIN_COUNT
from ddre_cli.storage.format_v1 import POSTERIOR_SCORE_RANGE
from ddre_cli.storage.records import stored_as

OTHER_BIN = BIN_COUNT - 1  # a missing number, or a level that the variable does not list


@stored_as(format_v1.BINNING_KEYS)
class Binning(NamedTuple):
    """The variables of the model. A column with more levels than bins is several variables, and so is a code."""

    columns: Int[np.ndarray, "variables"]  # indices in the table
    numeric_indices: Int[np.ndarray, "variables"]  # among the numeric columns, or -1 for a variable of levels
    levels: Float[np.ndarray, "variables levels"]  # the value of each bin, ascending and padded with infinity

    @property
    def is_ordered(self) -> Bool[np.ndarray, "variables"]:
        """Whether each variable's bins have an order, as those of a number or of two levels do."""
        return np.isfinite(self.levels).sum(axis=1) <= np.where(self.numeric_indices < 0, 2, 0)

    def take(self, variables: Int[np.ndarray, "selected"]) -> Binning:
        """Return the binning of the selected `variables`."""
        return Binning(*(array[variables] for array in self))

    def assign_bins(self, features: Features) -> UInt8[np.ndarray, "variables n"]:
        """Return the bin of each row of `features` in each variable. A number's bins are even in its normal score."""
        bins = np.empty((len(self.columns), len(features.values)), np.uint8)
        for variable, (column, numeric_index, levels) in enumerate(zip(*self)):
            values = features.values[:, column]
            if numeric_index >= 0:
                position = (features.scores[:, numeric_index] / POSTERIOR_SCORE_RANGE + 1) * (OTHER_BIN / 2)
                bins[variable] = np.where(np.isnan(values), OTHER_BIN, position.clip(0, OTHER_BIN - 1))
            else:
                index = np.minimum(np.searchsorted(levels, values), OTHER_BIN - 1)
                bins[variable] = np.where(levels[index] == values, index, OTHER_BIN)
        return bins


def fit_binning(encoding: Encoding, features: Features) -> Binning:
    """Return a variable for each number of `encoding`, and for each set of levels or codes among `features`."""
    variables = [(column, index, np.empty(0)) for index, column in enumerate(encoding.numeric_columns)]
    code_columns = encoding.indicator_columns[~np.isnan(encoding.indicator_levels)]
    for column, values in enumerate(features.values.T):
        if column in code_columns or column not in encoding.numeric_columns:
            levels = np.unique(values[~np.isnan(values)])
            variables += [(column, -1, part) for part in np.array_split(levels, len(levels) // OTHER_BIN + 1)]
    columns, numeric_indices, level_sets = zip(*variables)
    padded = [np.pad(levels, (0, OTHER_BIN - len(levels)), constant_values=np.inf) for levels in level_sets]
    return Binning(np.array(columns), np.array(numeric_indices), np.array(padded, np.float32))
