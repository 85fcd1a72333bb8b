"""The samples of q and p, before and after encoding."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ddre_cli.density_ratio.encoding import Features, RowIndex
from ddre_cli.numerics.batching import pad_rows, round_up_length
from ddre_cli.numerics.logistic_loss import compute_log_prior_odds


class SerialLayout(NamedTuple):
    """Where each row lies in a time series."""

    series: Int[np.ndarray, "n"]  # the index of the row's series, or -1 for an independent row
    position: Float[np.ndarray, "n"]  # in [0, 1)
    block: Int[np.ndarray, "n"]  # numbered from 0; a block is whole groups of consecutive rows, and shares a fold
    autocorrelation_time: float  # in rows, of the slowest column

    def take(self, rows: RowIndex) -> SerialLayout:
        """Return the layout of `rows`."""
        return SerialLayout(self.series[rows], self.position[rows], self.block[rows], self.autocorrelation_time)


def get_clusters(group: Int[np.ndarray, "n"], serial: SerialLayout | None) -> Int[np.ndarray, "n"]:
    """Return each row's block if `serial` is set, and otherwise its `group`."""
    return group if serial is None else serial.block


class Samples(NamedTuple):
    """The rows of q and p in one table."""

    table: Float[np.ndarray, "n columns"]  # a category is its level's index; NaN is a missing value or unknown level
    levels: Int[np.ndarray, "columns"]  # each category's number of levels, and 0 for a numeric column
    is_q: Bool[np.ndarray, "n"]
    weight: Float[np.ndarray, "n"]
    group: Int[np.ndarray, "n"]  # numbered from 0; rows of one group may depend on each other
    serial: SerialLayout | None = None  # set if neighbouring groups depend on each other too

    @property
    def cluster(self) -> Int[np.ndarray, "n"]:
        """The sets of rows that are nearly independent of each other, numbered from 0."""
        return get_clusters(self.group, self.serial)


class EncodedRows(NamedTuple):
    """Encoded rows, ordered so that every prefix is a random subsample that favours the smaller side.

    The weights sum to each side's effective number of independent rows, so a weighted loss is a log likelihood.
    """

    features: Features
    is_q: Bool[np.ndarray, "n"]
    weight: Float[np.ndarray, "n"]  # float32; zero marks padding

    @property
    def log_prior_odds(self) -> np.float32:
        """log(n_q/n_p), which a classifier's logit adds to the log ratio."""
        return np.float32(compute_log_prior_odds(self.is_q, self.weight))

    @property
    def has_negative_weights(self) -> bool:
        """Whether any row has a negative weight."""
        return bool((self.weight < 0).any())

    def take(self, rows: RowIndex) -> EncodedRows:
        """Return the selected `rows`."""
        return EncodedRows(self.features.take(rows), self.is_q[rows], self.weight[rows])

    def take_padded(self, rows: Int[np.ndarray, "selected"], length: int) -> EncodedRows:
        """Return the selected `rows`, followed by rows of zeros up to `length`, in one copy."""
        selected = self.take(pad_rows(rows, length))
        for array in (*selected.features, selected.is_q, selected.weight):
            array[len(rows) :] = 0
        return selected

    def limit_rows(self, row_count: float) -> EncodedRows:
        """Return about the first `row_count` rows, padded to a length that shares compiled programs."""
        length = min(round_up_length(int(row_count)), round_up_length(len(self.weight)))
        features, is_q, weight = self.take(slice(length))
        features = Features(*(pad_rows(view, length) for view in features))
        return EncodedRows(features, pad_rows(is_q, length), pad_rows(weight, length))
