"""Digests of a model's observations, by which a comparison tells whether two evidences are of the same data."""

import hashlib
from collections.abc import Sequence
from typing import TypedDict

import numpy as np

DIGEST_LENGTH = 16  # hexadecimal digits


class ObservationSummary(TypedDict):
    """The `observations` metric. Neither digest depends on the names or the order of the observed columns."""

    count: int
    digest: str  # of the sorted values
    sequence_digest: str  # of the values and weights in row order; it separates two columns with the same histogram


class ComparisonMetrics(TypedDict, total=False):
    """The metrics that decide whether a Bayes factor is valid. A target without observations has neither."""

    proper_prior: bool
    observations: ObservationSummary


def _hash_array(array: np.ndarray) -> str:
    return hashlib.sha256((array + 0.0).tobytes()).hexdigest()[:DIGEST_LENGTH]  # + 0.0 turns -0.0 into 0.0


def summarize_observations(observations: Sequence[tuple[np.ndarray, np.ndarray]]) -> ObservationSummary:
    """Count and hash the observed values that contribute to the likelihood.

    Args:
        observations: The flat values and weights of each observed site, in model order. A masked value has weight 0.

    Returns:
        The summary of the values that are neither masked nor NaN.
    """
    columns = [
        np.column_stack([values, weights])[(weights != 0) & ~np.isnan(values)] for values, weights in observations
    ]
    scalars = [column for column, (values, _) in zip(columns, observations) if values.size == 1]  # a loop over rows
    vectors = [column for column, (values, _) in zip(columns, observations) if values.size != 1]
    merged_scalars = np.concatenate([np.zeros((0, 2)), *scalars])
    rows = np.concatenate(sorted([merged_scalars, *vectors], key=_hash_array))
    return {"count": len(rows), "digest": _hash_array(np.sort(rows[:, 0])), "sequence_digest": _hash_array(rows)}
