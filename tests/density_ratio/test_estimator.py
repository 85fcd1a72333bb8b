import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import ddre_cli
from ddre_cli import BadInput, RunFailed
from ddre_cli.plugins import METHOD_NAMES


def is_kl_close(result, expected):
    return result.status == "ok" and abs(result.kl - expected) < 3 * result.kl_se < 0.2


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_method_estimates_gaussian_ratio(shifted, method):
    result, rows = ddre_cli.ratio(shifted(1), shifted(0), method=method), shifted(0.5)
    assert result.kl == pytest.approx(0.5, abs=0.1)
    assert 0.3 < result.kl_lower < 0.55 and result.p_value < 1e-6
    assert result.auc == pytest.approx(stats.norm.cdf(0.5**0.5), abs=0.03)
    assert np.abs(result.apply(rows)["log_ratio"] - (rows.a.to_numpy() - 0.5)).mean() < (
        0.08 if method == "auto" else 0.25
    )
    assert result.importance["a"] > 0.85


def test_auto_stops_inferior_members(rng):
    p, q = rng.normal(size=(2, 2000, 1))
    result = ddre_cli.ratio(q + np.sin(4 * q) / 5, p)  # no Gaussian follows this
    assert "gaussian" not in result.contributions and result.kl_lower > 0.1


def test_mlp_does_not_overfit_small_high_dimensional_data(rng):
    q, p, rows = rng.normal(size=(3, 200, 15))
    q[:, 0] += 1
    result = ddre_cli.ratio(q, p, method="mlp")
    assert np.abs(result.apply(rows)["log_ratio"] - (rows[:, 0] - 0.5)).mean() < 0.5


def test_auto_adds_networks_for_radial_shift(rng):
    x = rng.normal(size=(6000, 2))
    logit = 3 * np.exp(-8 * (np.linalg.norm(x, axis=1) - 1.2) ** 2) - 1.2
    probability = special.expit(logit)
    in_q, expected = rng.random(len(x)) < probability, logit - special.logit(probability.mean())
    result = ddre_cli.ratio(x[in_q], x[~in_q])
    assert {"pruned", "deep"} <= result.contributions.keys()
    assert np.abs(result.apply(x)["log_ratio"] - expected).mean() < 0.15
    assert abs(result.kl - np.average(expected, weights=probability)) < 2 * result.kl_se


def test_train_settings_keep_the_additional_networks(rng):
    q, p = rng.normal(size=(2, 2000, 2))
    q[:, 1] = np.sin(3 * q[:, 0]) + 0.6 * q[:, 1]
    assert {"pruned", "deep"} <= ddre_cli.ratio(q, p, train={"batch_size": 256}).contributions.keys()


def test_unequal_sizes_are_corrected(shifted):
    p = shifted(0, 8000)
    result = ddre_cli.ratio(shifted(1, 400), p, method="mlp")
    weights = result.tables["weights"]
    assert np.median(weights["log_ratio"] - (p.a.to_numpy() - 0.5)) == pytest.approx(0, abs=0.15)
    assert weights["weight"].mean() == pytest.approx(1)
    assert np.average(p.a, weights=weights["weight"]) == pytest.approx(1, abs=0.2)


def test_truth_is_reported_for_built_ins():
    result = ddre_cli.ratio(
        {"type": "normal", "loc": [1, 0], "scale": 0.7, "n": 2000}, {"type": "normal", "dim": 2, "n": 2000}
    )
    expected = 0.5 + 2 * (0.49 / 2 - 0.5 - np.log(0.7))
    assert result.truth["kl"] == pytest.approx(expected) and is_kl_close(result, expected)


def test_kl_is_invariant_to_offsets_column_order_and_constants(shifted):
    q, p = (shifted(mean).assign(c=7.0) * 1e-3 + 1.7e9 for mean in (1, 0))
    q.loc[0, "b"], p.loc[0, "a"] = 1e15, -1e12
    assert is_kl_close(ddre_cli.ratio(q, p[["c", "b", "a"]].rename(columns=str.upper)), 0.5)


def test_identical_tables_have_zero_kl(shifted):
    result = ddre_cli.ratio(rows := shifted(0), rows)
    assert result.kl < 0.01 and result.kl_lower == 0 and result.p_value > 0.5


def test_duplicate_rows_are_not_drift(shifted):
    q, p = (pd.concat([shifted(0, 200)] * 10) for _ in "qp")
    assert (result := ddre_cli.ratio(q, p)).p_value > 0.05 and result.kl < 0.05


def test_kl_of_categorical_table(rng):
    q, p = (
        {"c": rng.choice(list("xyz"), 2000, p=probabilities)} for probabilities in ([0.6, 0.3, 0.1], [0.2, 0.3, 0.5])
    )
    assert is_kl_close(ddre_cli.ratio(q, p), stats.entropy([0.6, 0.3, 0.1], [0.2, 0.3, 0.5]))


def test_negative_weights_subtract_a_background(shifted):
    q = pd.concat([shifted(1, 1400).assign(w=1), shifted(-1, 300).assign(w=1), shifted(-1, 300).assign(w=-1)])
    result = ddre_cli.ratio(q, shifted(0), q_weight="w", p_weight=np.full(2000, 3.0))
    assert result.kl == pytest.approx(0.5, abs=0.15) and "w" not in result.importance
    assert result.tables["weights"]["weight"].sum() == pytest.approx(6000) and result.ess_share > 0.2


def test_identifier_column_defines_groups(rng):
    def draw_customers(first):
        rows = np.repeat(rng.normal(size=(200, 2)), 10, axis=0) + rng.normal(0, 0.02, (2000, 2))
        return {"a": rows[:, 0], "b": rows[:, 1], "customer": np.repeat(first + rng.permutation(200), 10)}

    result = ddre_cli.ratio(draw_customers(0), draw_customers(200))
    assert result.group == "customer" and result.p_value > 0.01 and result.kl < 0.1


def test_counters_dates_and_free_text_are_excluded(shifted, rng):
    rows = shifted(0, 4000).assign(
        n=range(4000), at=pd.date_range("2026", periods=4000, freq="h"), note=[f"n{v}" for v in rng.random(4000)]
    )
    result = ddre_cli.ratio(rows[2000:], rows[:2000])
    assert result.columns_left_out == ["n", "at", "note"] and result.kl < 0.02


def test_spreadsheet_serial_numbers_are_dates(shifted, rng):
    q, p = (shifted(0).assign(order_date=first + rng.integers(30, size=2000)) for first in (46_030, 46_000))
    result = ddre_cli.ratio(q, p)
    assert result.columns_left_out == ["order_date"] and result.kl < 0.02


def test_shifted_count_is_drift_not_group(shifted, rng):
    result = ddre_cli.ratio(shifted(0).assign(n=rng.poisson(200, 2000)), shifted(0).assign(n=rng.poisson(40, 2000)))
    assert result.group is None and result.p_value < 1e-6 and result.kl_lower > 3


def test_unseen_labels_and_missing_values_are_scored_per_row(shifted, rng):
    result = ddre_cli.ratio(*(shifted(mean).assign(c=rng.choice(["red", "blue"], 2000)) for mean in (1, 0)))
    rows = pd.DataFrame({"a": [0.5, np.nan, 1.5, 1e30], "b": 0.0, "c": ["new", None, " RED", "red"]})
    log_ratios = result.apply(rows)["log_ratio"]
    assert log_ratios[:3].to_list() == pytest.approx([0, 0, 1], abs=0.25) and log_ratios.is_finite().all()
    assert result.apply(rows[2:3])["log_ratio"][0] == pytest.approx(log_ratios[2], abs=1e-5)


@pytest.mark.parametrize("kind", ["edge", "label", "laplace"])
def test_q_outside_support_returns_lower_bound(rng, kind):
    q, p = {
        "edge": (rng.uniform(0, 1.05, 2000), rng.uniform(0, 1, 2000)),
        "label": ({"c": rng.choice(list("xyz"), 2000)}, {"c": rng.choice(list("xy"), 2000)}),
        "laplace": (rng.laplace(30, 1, 2000), rng.laplace(0, 1, 2000)),
    }[kind]
    result = ddre_cli.ratio(q, p)
    assert (result.status, result.kl) == ("unreliable", None) and result.warnings
    assert result.q_outside_p == pytest.approx({"edge": 0.05, "label": 1 / 3, "laplace": 1}[kind], abs=0.03)
    assert 0 < result.kl_lower < 29


def test_overlap_warning_names_the_separating_column(shifted):
    q, p = shifted(1), shifted(0)
    q.loc[:200, "b"] = -999
    (warning,) = ddre_cli.ratio(q, p).warnings
    assert "column 'b'" in warning


def test_outlier_gets_no_large_weight(shifted):
    p = shifted(0)
    p.loc[:2, "a"] = 9999
    weights = ddre_cli.ratio(shifted(1), p).tables["weights"]["weight"].to_numpy()
    assert weights[:3].max() < 2
    assert np.average(p.a[3:], weights=weights[3:]) == pytest.approx(1, abs=0.15)


def test_importance_ignores_a_correlated_column_that_did_not_change(rng):
    q, p = (rng.multivariate_normal([mean, 0], [[1, 0.8], [0.8, 1]], 2000) for mean in (0.5, 0))
    assert ddre_cli.ratio(q, p).importance["x[0]"] > 0.95


def test_importance_is_zero_without_a_difference(shifted):
    assert ddre_cli.ratio(shifted(0), shifted(0)).importance == {"a": 0, "b": 0}


def test_integer_codes_match_labels(rng):
    probabilities = np.where(rng.permutation(60) % 2, 3, 1) / 120
    q, p = rng.choice(60, 2000, p=probabilities), rng.integers(60, size=2000)
    assert is_kl_close(ddre_cli.ratio(q, p), stats.entropy(probabilities, np.full(60, 1 / 60)))


def test_separated_gaussians_are_extrapolated(shifted):
    result = ddre_cli.ratio(shifted(10), shifted(0))
    assert result.status == "extrapolated" and abs(result.kl - 50) < 3 * result.kl_se < 7
    assert result.apply({"a": [10.0], "b": [0.0]})["log_ratio"][0] == pytest.approx(50, rel=0.15)


def test_small_sample_has_large_standard_error(shifted):
    result = ddre_cli.ratio(shifted(0, 9), shifted(0, 12))
    assert result.kl_se > 0.3 and result.kl_lower == 0


def test_small_separated_samples_return_lower_bound(shifted):
    result = ddre_cli.ratio(shifted(6, 9), shifted(0, 12))
    assert result.kl is None and result.p_value < 0.01


def test_kl_is_invariant_to_weight_scale(shifted):
    weights = {"q_weight": np.full(2000, 1e300), "p_weight": np.full(2000, 1e-300)}
    assert is_kl_close(ddre_cli.ratio(shifted(1), shifted(0), **weights), 0.5)


@pytest.mark.parametrize(("method", "train"), [("mlp", {"steps": 1}), ("telescoping", {"learning_rate": 1e9})])
def test_standard_error_covers_underfitting(shifted, method, train):
    result = ddre_cli.ratio(shifted(1), shifted(0), method=method, train=train)
    assert abs(result.kl - 0.5) < 2 * result.kl_se


@pytest.mark.parametrize(
    ("change", "options", "pattern"),
    [
        (lambda t: t.rename(columns={"b": "height"}), {}, "height"),
        (lambda t: t.assign(b=np.inf), {}, "infinite"),
        (lambda t: t.assign(b="x"), {}, "'b' holds text"),
        (lambda t: t[:3], {}, "3 rows"),
        (lambda t: t.assign(w=[1, -1] * 1000), {"q_weight": "w"}, "sums to zero"),
        (lambda t: t.assign(w=[1e9] + [1] * 1999), {"q_weight": "w"}, "effective rows"),
        (lambda t: t, {"ignore": "aa"}, "Did you mean 'a'"),
    ],
)
def test_invalid_table_error_names_cause(shifted, change, options, pattern):
    with pytest.raises(BadInput, match=pattern):
        ddre_cli.ratio(change(shifted(0)), shifted(0), **options)


def test_divergent_training_raises(shifted):
    with pytest.raises(RunFailed, match="learning_rate"):
        ddre_cli.ratio(shifted(1), shifted(0), method="mlp", train={"learning_rate": 1e12})
