import numpy as np
import pytest

from ddre_cli.density_ratio.column_differences import count_shared_rows, find_joint_difference, summarize_column
from ddre_cli.density_ratio.datasets import Samples

LEVELS = np.array([0, 0, 0, 4])


def sample_rows(rng, row_count=1500):
    rows = np.column_stack([rng.normal(size=(row_count, 3)), rng.integers(4, size=row_count)])
    rows[:, 1] += rows[:, 0]
    return rows


def build_samples(q, p, levels=LEVELS):
    row_count = len(q) + len(p)
    return Samples(np.vstack([q, p]), levels, np.arange(row_count) < len(q), np.ones(row_count), np.arange(row_count))


def find_pair(q, p):
    return find_joint_difference(build_samples(q, p), np.zeros(4), np.ones(4))


def test_summary_matches_closed_forms():
    weights = tuple(np.array(each) for each in ([0.25, 0.25, 0.5, 0, 0], [0, 0, 0, 0.5, 0.5], [0, 0, 0, 0.0, 1]))
    number = summarize_column(np.array([1, 3, np.nan, 0, 2]), 0, None, weights)
    assert number[:6] == pytest.approx([2, 1, 0.5, 0, 1, 0])
    category = summarize_column(np.array([0.0, 1, 2, 0, 1]), 3, 0, weights)
    assert category.level == 2
    assert category[:5] == pytest.approx([0.5, 0, 0.25, 0.5, 0.5 / np.sqrt(0.125)])


def test_changed_correlation_is_a_pair(rng):
    q = sample_rows(rng)
    q[:, 1] = rng.permutation(q[:, 1])
    joint = find_pair(q, sample_rows(rng))
    assert ({joint.column, joint.other_column}, joint.other_level) == ({0, 1}, None)


def test_shift_within_one_level_is_a_subgroup(rng):
    q = sample_rows(rng)
    q[q[:, 3] == 2, 2] += 0.8
    assert find_pair(q, sample_rows(rng))[:3] == (2, 3, 2)


def test_monotone_change_of_one_column_is_no_pair(rng):
    q = sample_rows(rng)
    q[:, 0] = np.exp(q[:, 0])
    assert find_pair(q, sample_rows(rng)) is None


def test_copied_rows_are_told_from_chance(rng):
    q = sample_rows(rng)
    p = sample_rows(rng)
    p[::2, 0] = np.nan
    q[:150] = p[:150]
    assert count_shared_rows(build_samples(q, p)) == pytest.approx((150, 0.1, 0, 0.1))
    discrete = count_shared_rows(build_samples(*rng.integers(7, size=(2, 1500, 4)).astype(float)))
    assert discrete.fraction > 0.4 and discrete.excess_fraction == 0
