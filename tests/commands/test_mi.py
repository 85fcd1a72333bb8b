"""The ranking and the conditional form of `mi`."""

import numpy as np
import polars as pl
import pytest

import ddre_cli
from ddre_cli import BadInput

ROW_COUNT = 1000


@pytest.fixture
def rows(rng):
    a, b, c, noise = rng.normal(size=(4, ROW_COUNT))
    return pl.DataFrame({"row": np.arange(ROW_COUNT), "007": c, "b": b, "a": a, "y": a**2 + 0.6 * b + noise})


def test_ranking_is_sorted_adjusted_and_saved(rows, tmp_path):
    result = ddre_cli.mi(y="y", data=rows.with_columns(constant=1, skipped="y"), ignore="skipped")
    ranking = result.tables["ranking"]
    assert ranking["column"].to_list()[:2] == ["a", "b"] and set(ranking["column"][2:]) == {"007", "constant"}
    assert (ranking["p_value"] < 0.01).to_list() == [True, True, False, False]
    assert (result.top_column, result.dependent_count, result.columns_left_out) == ("a", 2, ["row"])
    assert result.format_answer() == "2 of 4 columns have information about 'y'. 'a' has the most."
    loaded = ddre_cli.load(result.save(tmp_path / "run"))
    assert loaded.tables["ranking"].equals(ranking) and (tmp_path / "run" / "ranking.png").exists()


def test_ranking_of_noise_shows_no_dependence(rng):
    result = ddre_cli.mi(y="x[0]", data=rng.normal(size=(300, 21)))
    assert (result.top_column, result.ranked_count, result.tables["ranking"]["mi_lower"].max()) == (None, 20, 0)


def test_ranking_uses_an_identifier_as_the_group(rng):
    patient = np.repeat(np.arange(30), 20)
    x, y = rng.normal(size=(2, 30))[:, patient] + rng.normal(0, 0.05, (2, 600))
    result = ddre_cli.mi(y="y", data={"patient_id": patient, "x": x, "y": y})
    assert (result.group, result.ranked_count, result.dependent_count) == ("patient_id", 1, 0)


def test_ranking_gives_a_bound_for_a_function_of_y(rng):
    y = rng.normal(size=2000)
    result = ddre_cli.mi(y="y", data={"noise": rng.normal(size=2000), "leak": 2 * y, "y": y})
    best = result.tables["ranking"].row(0, named=True)
    assert (best["column"], best["status"], best["mi"]) == ("leak", "unreliable", None) and best["mi_lower"] > 2
    assert "function of 'leak'" in result.warnings[0]


@pytest.mark.parametrize("direct_effect", [0, 1])
def test_conditional_information_matches_closed_form(rng, direct_effect):
    z, x_noise, y_noise = rng.normal(size=(3, 2000))
    result = ddre_cli.mi(z**2 + x_noise, np.abs(2 * z) + direct_effect * x_noise + y_noise, given=z, method="additive")
    expected = np.log1p(direct_effect**2) / 2
    assert abs(result.mi - expected) < 2.5 * result.mi_se < 0.12 and expected / 2 <= result.mi_lower <= expected
    assert (result.p_value < 0.01) == bool(direct_effect)
    assert "conditionally independent" in result._repr_html_()


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"x": "a", "given": "A"}, "given: column 'a' is also in x"),
        ({"given": "y"}, "given: column 'y' is also in x, y"),
        ({"x": "a", "given": "z"}, "no column 'z'"),
        ({"x": "a", "given": "row", "categorical": "row"}, "too many labels to condition on"),
        ({"x": "a", "ignore": "b"}, "'ignore' excludes columns from a ranking"),
        ({"ignore": ["007", "a", "b"]}, "no column remains to rank"),
    ],
)
def test_conflicting_roles_are_bad_input(rows, options, pattern):
    with pytest.raises(BadInput, match=pattern):
        ddre_cli.mi(y="y", data=rows, **options)
