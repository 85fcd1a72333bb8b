import numpy as np
import pytest

import ddre_cli


def test_gaussian_mi_is_invariant_to_monotone_transforms(rng):
    x = rng.normal(size=2000)
    y = 0.8 * x + 0.6 * rng.normal(size=2000)
    result = ddre_cli.mi(x, y)
    assert abs(result.mi + np.log(0.6)) < 3 * result.mi_se < 0.12 and result.mi_lower < -np.log(0.6)
    assert ddre_cli.mi(np.exp(3 * x), -(y**3)).mi == pytest.approx(result.mi, abs=1e-6)


def test_mi_is_bounded_by_label_entropy(rng):
    x = rng.normal(size=2000)
    result = ddre_cli.mi(x, {"sign": np.where(x > 0, "up", "down")})
    assert np.log(2) - 0.05 < result.mi <= np.log(2)


def test_independent_groups_are_not_significant(rng):
    group = np.repeat(np.arange(100), 20)
    x, y = rng.normal(size=(2, 100))[:, group] + rng.normal(0, 0.05, (2, 2000))
    x[::7] = np.nan
    result = ddre_cli.mi("x", "y", data={"x": x, "y": y, "g": group}, group="g")
    assert result.p_value > 0.05 and result.mi < 0.1 and result.mi_lower == 0


def test_mi_deterministic_relation_returns_lower_bound(rng):
    result = ddre_cli.mi(x := rng.normal(size=2000), 2 * x)
    assert (result.status, result.mi) == ("unreliable", None) and result.mi_lower > 2


@pytest.mark.parametrize("decimals", [1, 12])
def test_redundant_column_leaves_mi_unchanged(rng, decimals):
    minutes = rng.normal(180, 50, 2000).round(decimals)
    x = {"minutes": minutes, "charge": (0.17 * minutes).round(decimals + 1)}
    result = ddre_cli.mi(x, minutes + rng.normal(0, 50, 2000))
    assert result.mi == pytest.approx(np.log(2) / 2, abs=0.06) and result.mi_se < 0.04


def test_integer_codes_retain_information(rng):
    store = rng.integers(60, size=2000)
    result = ddre_cli.mi(store, (rng.permutation(60) % 2)[store] * 20 + rng.normal(size=2000))
    assert result.mi == pytest.approx(np.log(2), abs=0.06)


def test_integer_bijection_has_mi_equal_to_entropy(rng):
    x = rng.integers(30, size=2000)
    result = ddre_cli.mi(x, 2 * x)
    assert abs(result.mi - np.log(30)) < 2 * result.mi_se < 0.1


def test_weak_association_with_many_levels_is_significant(rng):
    level = rng.integers(50, size=2000)
    probabilities = 0.5 + 0.1 * (-1) ** np.arange(50)
    result = ddre_cli.mi({"state": [f"s{each}" for each in level]}, rng.random(2000) < probabilities[level])
    expected = np.log(2) + 0.6 * np.log(0.6) + 0.4 * np.log(0.4)
    assert result.p_value < 0.01 and abs(result.mi - expected) < 2.5 * result.mi_se
