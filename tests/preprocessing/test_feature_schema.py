"""One schema for q, p and `apply`, and its stored representation."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pytest

from ddre_cli import BadInput
from ddre_cli.preprocessing.feature_schema import Feature, build_feature_matrix, decode_feature, encode_feature
from ddre_cli.tables.conversion import convert_to_table
from ddre_cli.tables.table import CellFormat


def apply_saved_schema(prepared, rows):
    saved = json.loads(json.dumps([encode_feature(feature) for feature in prepared.features]))
    return build_feature_matrix([decode_feature(fields) for fields in saved], convert_to_table(rows, "rows"))


@pytest.mark.parametrize(
    ("q_values", "p_values"),
    [
        (["t", "f"], ["True", "False"]),
        ([True, False], ["yes", "no"]),
        (["Y", "N"], [1, 0]),
        (np.float32([0.1, 1 / 3]).astype(float), [0.1, 1 / 3]),
        ([0.33333334, 0.1], [1 / 3, 0.1]),
        ([0.1 + 0.2, 2.9999999999999996], [0.3, 3.0]),
        (["01/02/2026", "03/02/2026"], ["01/02/2026", "03/02/2026", "25/02/2026"]),
        (["1:30 PM", "12:05 am"], ["13:30:00", "00:05:00"]),
        (["0 days 01:30:00", "2 days 00:00:01"], pd.to_timedelta([5400, 172801], unit="s").to_numpy()),
        (["70 kg", "80 kg"], ["70KG", "80KG"]),
        (["NA", "NA"], ["NA", "NA", "DE"]),
        (["[0.5, 1]", "[2 3e0]"], [np.array([0.5, 1]), np.array([2, 3])]),
    ],
)
def test_equal_values_match_in_q_p_and_apply(prepare_samples, q_values, p_values):
    q, p = (pd.DataFrame({"v": list(values) * 5}) for values in (q_values, p_values))
    prepared = prepare_samples(q, p)
    table = prepared.samples.table
    assert np.isfinite(table).all() and len(np.unique(table, axis=0)) >= 2
    np.testing.assert_array_equal(table[:2], table[len(q) :][:2])
    np.testing.assert_array_equal(apply_saved_schema(prepared, q), table[: len(q)])


def test_boolean_model_accepts_other_spellings(prepare_samples):
    rows = {"v": [True, False] * 5}
    assert apply_saved_schema(prepare_samples(rows, rows), {"v": ["no", "yes"]}).tolist() == [[0], [1]]


@pytest.mark.parametrize("step", [1, 0.001])
def test_large_offset_preserves_precision(prepare_samples, rng, step):
    values = 1.7e9 + step * rng.integers(0, 50, 400)
    prepared = prepare_samples({"v": values[:200]}, {"v": values[200:]})
    np.testing.assert_allclose(prepared.samples.table[:, 0], values, rtol=1e-15)


def test_format1_feature_defaults_preserve_encoding():
    rows = pl.DataFrame({"v": [1 / 3], "c": ["t"], "at": pl.Series([10**9]).cast(pl.Time)})
    features = [Feature("v", "number"), Feature("c", "text", ["no", "yes"]), Feature("at", "number")]
    np.testing.assert_array_equal(
        build_feature_matrix(features, convert_to_table(rows, "rows")), [[1 / 3, np.nan, 1e9]]
    )


@pytest.mark.parametrize("templates", [("{} lb", "{} kg"), ("${}", "€{}")])
def test_different_units_are_refused(prepare_samples, templates):
    q, p = ({"v": [template.format(value) for value in [1.5, 7, 3] * 4]} for template in templates)
    with pytest.raises(BadInput, match="'v' has the unit"):
        prepare_samples(q, p)
    with pytest.raises(BadInput, match="the model was fitted to"):
        apply_saved_schema(prepare_samples(p, p), q)


def test_codes_are_categories(prepare_samples):
    codes = [str(code) for code in range(85100, 85140)] * 3
    assert prepare_samples({"v": [*codes, "85123A"]}, {"v": codes}).features[0].level_count == 41
    numbers = {"v": list(map(int, codes))}
    assert prepare_samples(numbers, numbers, categorical="V").features[0].level_count == 40
    with pytest.raises(BadInput, match=r"'12kg'.*--categorical"):
        prepare_samples({"v": [*codes, "12kg"]}, {"v": codes})


@pytest.mark.parametrize("values", [[1.5, 2.5], ["x", "y"], ["2026-03-01", "2026-03-02"]])
def test_column_empty_in_one_table_is_a_feature(prepare_samples, values):
    table = prepare_samples({"v": [np.nan] * 30}, {"v": values * 15}).samples.table
    assert [len(np.unique(rows)) for rows in (table[:30], table[30:], table)] == [1, 2, 3]


def test_feature_codec_uses_format1_keys():
    feature = Feature("v", "text", ["n", "y"], True, False, CellFormat("kg", ",", ";", "%d/%m/%Y"), ["n", "y"], 7)
    entry = {
        "name": "v",
        "kind": "text",
        "levels": ["n", "y"],
        "keeps_case": True,
        "pooled": False,
        "cell_format": ["kg", ",", ";", "%d/%m/%Y"],
        "boolean_labels": ["n", "y"],
        "significant_digits": 7,
    }
    assert encode_feature(feature) == entry
    assert decode_feature(entry) == feature
    assert decode_feature({"name": "v", "kind": "date"}) == Feature("v", "date")
    with pytest.raises(KeyError, match="unknown_key"):
        decode_feature(entry | {"unknown_key": 1})
