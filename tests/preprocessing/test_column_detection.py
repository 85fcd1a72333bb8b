"""Counters, dates and identifiers are detected, and other columns remain features."""

import numpy as np
import pandas as pd
import pytest

from ddre_cli.config.mi import MiOptions
from ddre_cli.preprocessing.joint_sample import prepare_mutual_information
from ddre_cli.tables.conversion import convert_to_table


@pytest.mark.parametrize("name", ["customer_age", "air_time", "dest", "device"])
def test_differing_column_is_a_feature(prepare_samples, shifted, rng, name):
    q, p = (shifted(0, 300).assign(**{name: first + rng.integers(20, size=300)}) for first in (100, 0))
    prepared = prepare_samples(q, p)
    assert [feature.name for feature in prepared.features] == ["a", "b", name] and prepared.group is None
    assert f"--group '{name}'" in prepared.warnings[0]


def test_sorted_shifted_measurement_is_not_a_counter(prepare_samples, rng):
    q, p = ({"salary": np.sort(first + rng.choice(50_000, 40, replace=False))} for first in (200_000, 20_000))
    assert [feature.name for feature in prepare_samples(q, p).features] == ["salary"]


@pytest.mark.parametrize("name", ["customer", "patient_id", "deviceId", "Account No"])
def test_identifier_is_the_group_in_ratio_and_mi(prepare_samples, shifted, name):
    rows = shifted(0, 200).assign(**{name: np.arange(200) // 10})
    for prepared in (
        prepare_samples(rows[100:], rows[:100]),
        prepare_mutual_information(convert_to_table(rows, "t"), MiOptions(x="a", y="b"))[0],
    ):
        assert prepared.group == name and np.bincount(prepared.samples.group).tolist() == [10] * 20


def test_sequence_keys_give_the_order_of_shuffled_rows(prepare_samples, shifted):
    rows = shifted(0, 200).assign(**{"Unnamed: 0": range(200)}, at=pd.date_range("2026", periods=200, freq="h"))
    rows = rows.sample(frac=1, random_state=0)
    prepared = prepare_samples(rows[:100], rows[100:], ignore="at")
    assert [feature.name for feature in prepared.features] == ["a", "b"]
    assert [np.argsort(np.argsort(key)).tolist() for key in prepared.sequence_keys] == [rows.index.tolist()] * 2
