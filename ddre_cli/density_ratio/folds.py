"""Cross-validation folds, and the groups of dependent rows that must share one."""

import numpy as np
from jaxtyping import Bool, Float, Int
lazy from scipy import spatial

from ddre_cli.density_ratio.thresholds import (
    DESIGN_EFFECT_QUANTILE,
    MAX_EXPECTED_COLLISIONS,
    MAX_NEAR_DUPLICATE_FRACTION,
    MIN_CONTINUOUS_VALUES,
)
from ddre_cli.storage.format_v1 import FOLD_COUNT


def assign_folds(
    rng: np.random.Generator, group: Int[np.ndarray, "n"], is_q: Bool[np.ndarray, "n"]
) -> Int[np.ndarray, "n"]:
    """Return each row's fold. Whole groups are assigned in rotation, stratified by sample and by size.

    Args:
        rng: The random source.
        group: Each row's group, numbered from 0.
        is_q: Whether each row is from q.
    """
    sizes = np.bincount(group)
    majority_side = np.sign(np.bincount(group, is_q) / np.maximum(sizes, 1) - 0.5)
    stratum = majority_side * 64 + np.log2(sizes + 1).astype(int)
    order = rng.permutation(len(sizes))
    order = order[np.argsort(stratum[order].astype(np.int16), kind="stable")]
    fold = np.empty(len(sizes), int)
    fold[order] = np.arange(len(sizes)) % FOLD_COUNT
    return fold[group]


def _estimate_collision_probability(values: Float[np.ndarray, "n"]) -> float:
    """Estimate the probability that two independent rows are equal in a numeric column, from its resolution."""
    distinct = np.unique(values[~np.isnan(values)])
    if len(distinct) < MIN_CONTINUOUS_VALUES:
        return 1.0
    low, high = np.quantile(distinct, [0.25, 0.75])
    return float(np.diff(distinct[(distinct >= low) & (distinct <= high)]).min() / (2 * (high - low)))


def _measure_near_duplicate_fraction(rows: Float[np.ndarray, "n columns"]) -> float:
    """Return the fraction of distinct `rows` that have another within two ranks in every column."""
    ranks = np.column_stack([np.unique(column, return_inverse=True)[1] for column in rows.T])
    tree = spatial.KDTree(ranks, balanced_tree=False)
    return float(np.mean(tree.query(ranks[:: len(ranks) // 2000 + 1], 2, p=np.inf)[0][:, 1] <= 2))


def group_duplicate_rows(
    table: Float[np.ndarray, "n columns"], levels: Int[np.ndarray, "columns"]
) -> Int[np.ndarray, "n"]:
    """Return a group for each row, shared by identical rows unless chance explains them.

    A very frequent row, such as all zeros, is a point mass of the distribution and is not grouped.

    Args:
        table: Numbers and level indices.
        levels: Each category's number of levels, and 0 for a numeric column.
    """
    ungrouped = np.arange(len(table))
    digest = np.zeros(len(table), np.uint64)
    for column in table.T:
        digest = (digest ^ (digest >> np.uint64(29)) ^ (column + 0.0).view(np.uint64)) * np.uint64(0x9E3779B97F4A7C15)
    _, first_rows, inverse, counts = np.unique(digest, return_index=True, return_inverse=True, return_counts=True)
    if len(counts) == len(table):
        return ungrouped
    finest = sorted((_estimate_collision_probability(table[first_rows, c]), c) for c in np.flatnonzero(levels == 0))[:3]
    expected_collisions = len(table) * np.cumprod([1, *(probability for probability, _ in finest)])
    if expected_collisions[-1] > MAX_EXPECTED_COLLISIONS:
        return ungrouped
    # That product assumes independent columns. Where one determines another, near duplicates are frequent too.
    if expected_collisions[1] > MAX_EXPECTED_COLLISIONS:
        distinct_rows = table[np.ix_(first_rows, [column for _, column in finest])]
        if _measure_near_duplicate_fraction(distinct_rows) > MAX_NEAR_DUPLICATE_FRACTION:
            return ungrouped
    is_point_mass = counts[inverse] > max(20, 10 * np.median(counts), len(table) / 200)
    return np.unique(np.where(is_point_mass, ungrouped, first_rows[inverse]), return_inverse=True)[1]


def estimate_design_effect(
    values: Float[np.ndarray, "n m"], is_q: Bool[np.ndarray, "n"], group: Int[np.ndarray, "n"]
) -> float:
    """Return the number of rows that carry the information of one independent row.

    Args:
        values: Features whose variance within and between groups is compared.
        is_q: Whether each row is from q.
        group: Each row's group.
    """
    inflations = [1.0]
    unit = np.unique(2 * group + is_q, return_inverse=True)[1]
    if unit.max() + 1 < len(unit):
        for column in values.T:
            centered = column - np.where(is_q, column[is_q].mean(), column[~is_q].mean())
            if centered.any():
                inflations.append(np.square(np.bincount(unit, centered)).sum() / np.square(centered).sum())
    return max(1.0, float(np.quantile(inflations, DESIGN_EFFECT_QUANTILE)))
