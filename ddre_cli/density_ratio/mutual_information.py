"""Mutual information: the KL of the joint rows from the same rows with x and y unpaired."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
lazy from scipy import special

from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.discriminators.base import NetworkSettings
from ddre_cli.density_ratio.estimator import RatioEstimate, estimate_ratio
from ddre_cli.density_ratio.folds import assign_folds
from ddre_cli.density_ratio.thresholds import MAX_UNPAIRED_COPIES, MAX_UNPAIRED_ROWS
from ddre_cli.numerics.statistics import Estimate
from ddre_cli.status import Status
from ddre_cli.storage.format_v1 import FOLD_COUNT


class InformationEstimate(NamedTuple):
    """A mutual information, with its test."""

    status: Status
    mi: Estimate | None  # None if the status is unreliable
    lower_bound: float
    p_value: float


def select_columns(samples: Samples, is_selected: Bool[np.ndarray, "columns"]) -> Samples:
    """Return the columns of `samples` for which `is_selected` is true."""
    return samples._replace(table=samples.table[:, is_selected], levels=samples.levels[is_selected])


def compute_normal_scores(values: Float[np.ndarray, "n"]) -> Float[np.ndarray, "n"]:
    """Return Φ⁻¹ of the mid-rank of each of `values`, signed so that any monotone transform gives the same result."""
    is_known = ~np.isnan(values)
    _, level, counts = np.unique(values[is_known], return_inverse=True, return_counts=True)
    scores = np.full(len(values), np.nan)
    scores[is_known] = special.ndtri((np.cumsum(counts) - counts / 2) / is_known.sum())[level]
    if (first_nonzero := scores[is_known & (np.abs(scores) > 1e-9)][:1]).size:
        scores *= np.sign(first_nonzero)
    return np.round(scores, 9)


def _compute_entropy(table: Float[np.ndarray, "n columns"]) -> float:
    """Return the entropy of the rows as categories, which bounds their mutual information with any variable."""
    frequencies = np.unique(np.nan_to_num(table, nan=np.inf), axis=0, return_counts=True)[1] / len(table)
    return float(-frequencies @ np.log(frequencies))


def _draw_partners(
    rng: np.random.Generator, fold: Int[np.ndarray, "n"], cluster: Int[np.ndarray, "n"]
) -> Int[np.ndarray, "n"]:
    """Return, for each row, a row of the same fold and, where possible, of another cluster."""
    partners = np.arange(len(fold))
    cluster_rank = rng.permutation(cluster.max() + 1)[cluster]
    for k in range(FOLD_COUNT):
        rows = rng.permutation(np.flatnonzero(fold == k))
        rows = rows[np.argsort(cluster_rank[rows], kind="stable")]
        partners[rows] = np.roll(rows, len(rows) // 2)
    return partners


def estimate_mutual_information(
    rng: np.random.Generator, joint: Samples, in_x: Bool[np.ndarray, "columns"], method: str, network: NetworkSettings
) -> RatioEstimate:
    """Estimate the mutual information between two sets of columns.

    Args:
        rng: The random source.
        joint: The paired rows, all marked as q.
        in_x: Whether each column is in x; the others are y.
        method: "auto", or the name of one discriminator.
        network: The user's settings for networks.

    Returns:
        An estimate whose `kl` is the mutual information, and whose first log ratios are those of the `joint` rows.
    """
    row_count = len(joint.table)
    columns = zip(joint.table.T, joint.levels)
    table = np.column_stack([values if levels else compute_normal_scores(values) for values, levels in columns])
    fold = assign_folds(rng, joint.cluster, joint.is_q)
    copy_count = int(np.clip(MAX_UNPAIRED_ROWS // row_count, 1, MAX_UNPAIRED_COPIES))
    unpaired = [np.where(in_x, table, table[_draw_partners(rng, fold, joint.cluster)]) for _ in range(copy_count)]
    rows = np.arange(row_count * (copy_count + 1))
    source_rows = rows % row_count
    samples = Samples(
        table=np.concatenate([table, *unpaired]),
        levels=joint.levels,
        is_q=rows < row_count,
        weight=np.ones(len(rows)),
        # Unpairings of independent rows are uncorrelated at the true ratio. Those of one group's rows are not.
        group=rows if joint.group.max() + 1 == row_count else joint.group[source_rows],
        serial=None if joint.serial is None else joint.serial.take(source_rows),
    )
    estimate = estimate_ratio(rng, samples, method, network, fold=fold[source_rows], in_x=in_x)

    encoding = estimate.model.encoding
    is_discrete = ~np.isin(np.arange(len(in_x)), encoding.numeric_columns[encoding.is_continuous])
    entropies = (_compute_entropy(table[:, side]) for side in (in_x, ~in_x) if is_discrete[side].all())
    upper_bound = min(entropies, default=np.inf)
    kl = estimate.kl and Estimate(min(estimate.kl.value, upper_bound), estimate.kl.se)
    return replace(estimate, kl=kl, kl_lower=min(estimate.kl_lower, upper_bound))
