import numpy as np
import pandas as pd
import pytest

import ddre_cli
from ddre_cli.commands.ratio import RATIO
from ddre_cli.errors import BadInput
from ddre_cli.results.metric_checks import parse_check


def run_ratio(q, p, **options):
    return ddre_cli.ratio(q, p, method="gaussian", **options)


def test_columns_table_and_findings_keep_names_and_labels_as_typed(shifted, rng, tmp_path):
    q = shifted(0.5).assign(city=rng.choice(["New York", "Oslo", "=Rome"], 2000, p=[0.79, 0.2, 0.01]))
    q.loc[rng.permutation(2000)[:20], "b"] = np.nan
    p = shifted(0).assign(city=rng.choice(["New York", "Oslo"], 2000))
    q.to_csv(tmp_path / "new.csv", index=False)
    p.to_csv(tmp_path / "old.csv", index=False)
    result = run_ratio(tmp_path / "new.csv", tmp_path / "old.csv")
    a, b, city = result.tables["columns"].rows(named=True)
    assert (a["q_mean"], a["p_mean"]) == pytest.approx((q.a.mean(), p.a.mean()))
    assert a["smd_before"] == pytest.approx(0.5, abs=0.1) and abs(a["smd_after"]) < 0.05 and a["p_value"] < 1e-9
    assert (b["q_missing"], b["p_missing"]) == pytest.approx((0.01, 0))
    assert (city["type"], city["level"], city["new_levels"], city["new_labels"]) == ("category", "Oslo", 1, "=Rome")
    findings = " ".join(result.findings)
    assert "a label that old.csv lacks: '=Rome'" in findings and "'b' is empty in 1% of new.csv" in findings
    assert result.format_answer().startswith("new.csv differs from old.csv")
    directory = result.save(tmp_path / "run", plots=False)
    assert "'=Rome" in (directory / "columns.csv").read_text()
    assert ddre_cli.load(directory).build_sections(12) == result.build_sections(12)


def test_outcome_is_no_feature_and_balance_changes_only_the_weights(shifted, rng):
    q = shifted(0.5)
    p = shifted(0)
    p["won"] = np.where(p.a > 0.5, "Yes", "No")
    plain = run_ratio(q, p, ignore="won").tables["weights"]
    result = run_ratio(q, p, outcome="won", balance="A", max_weight=3)
    weights = result.tables["weights"]
    assert weights["log_ratio"].equals(plain["log_ratio"])
    assert np.average(p.a, weights=weights["weight"]) == pytest.approx(q.a.mean(), abs=1e-6)
    assert weights["weight"].mean() == pytest.approx(1) and weights["weight"].max() <= 3 < plain["weight"].max()
    outcome = result.outcomes["won"]
    assert outcome["estimate"] == pytest.approx((q.a > 0.5).mean(), abs=0.015)
    assert outcome["unweighted"] == pytest.approx((p.a > 0.5).mean()) and "q_mean" not in outcome


@pytest.mark.filterwarnings("ignore:.*lies where")
def test_outcome_is_withheld_without_overlap(shifted):
    outcome = run_ratio(shifted(20, 100), shifted(0, 100).assign(y=1.0), outcome="y").outcomes["y"]
    assert outcome == {"estimate": None, "se": None, "unweighted": pytest.approx(1)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outcome": "label"}, "outcome 'label' must hold numbers, or yes and no, but has 'cat'"),
        ({"outcome": "sparse", "ignore": "label"}, "outcome 'sparse' must have a value in at least 8"),
        ({"outcome": "a", "columns": ["a", "b"]}, "'a' is also"),
        ({"balance": ["c"]}, "'c' is not among the compared columns"),
        ({"balance": {"a": 1}}, "true, false or a list"),
        ({"balance": True}, "column 'label' has the label 'cat' in q but not in p"),
        ({"max_weight": 0.5}, "max_weight"),
        ({"period": "month"}, "requires 'by'"),
    ],
)
def test_invalid_options_name_their_cause(shifted, options, message):
    q, p = (shifted(0).assign(label="dog", sparse=np.where(np.arange(2000) < 3, 1, np.nan)) for _ in "qp")
    q.loc[0, "label"] = "cat"
    with pytest.raises(BadInput, match=message):
        run_ratio(q, p, **options)


def test_each_month_is_judged_by_itself(shifted, tmp_path):
    months = {"01": shifted(0), "02": shifted(0.8), "03": shifted(0, 3), "04": shifted(20)}
    q = pd.concat([rows.assign(date=f"2026-{month}-15") for month, rows in months.items()])
    p = shifted(0).assign(y=lambda rows: 2 * rows.a)
    result = run_ratio(q, p, by="date", period="month", outcome="y")
    january, february, march, april = result.tables["segments"].rows(named=True)
    assert january["p_value"] > 0.05 and january["top_column"] is None
    assert february["kl"] == pytest.approx(0.32, abs=0.08) and february["top_column"] == "a"
    assert february["finding"].startswith(f"'a' has a mean of {months['02'].a.mean():.2f} in q")
    assert february["outcomes.y.estimate"] == pytest.approx(2 * months["02"].a.mean(), abs=0.01)
    assert (march["rows"], march["status"], march["kl"]) == (3, "unreliable", None) and "3 rows" in march["warning"]
    assert april["kl"] is None and april["kl_lower"] > 3 and april["outcomes.y.estimate"] is None
    assert result.segments["differing"] == ["2026-04", "2026-02"]
    checked = result.evaluate_checks([parse_check("kl < 0.1", "ratio", RATIO.schema)])
    assert checked.check_failures == {"kl < 0.1": ["2026-02", "2026-03", "2026-04"]}
    assert {"timeline.png", "outcomes.png", "balance.png"} <= {path.name for path in checked.save(tmp_path).iterdir()}


def test_run_without_any_judged_segment_loads(shifted, tmp_path):
    q = shifted(0).head(20).assign(date=pd.date_range("2026-01-05", periods=20))
    result = run_ratio(q, shifted(0), by="date", period="week")
    assert result.segments["without_kl"] == ["2026-W02", "2026-W03", "2026-W04"]
    assert ddre_cli.load(result.save(tmp_path, plots=False)).build_sections(12) == result.build_sections(12)


def test_infeasible_balance_of_one_segment_leaves_the_others_balanced(shifted):
    q = pd.concat([shifted(0.5, 1500).assign(store=1), shifted(20, 500).assign(store=2)])
    p = pd.concat([shifted(0, 1000).assign(store=store) for store in (1, 2)])
    result = run_ratio(q, p, by="store", balance=True)
    first = result.tables["weights"].head(1000)["weight"]
    assert np.average(p.a[:1000], weights=first) == pytest.approx(q.a[:1500].mean(), abs=1e-6)
    assert first.sum() == pytest.approx(1500)
    assert any("Segment '2': balance: no weights make p match q in 'a'" in warning for warning in result.warnings)
    assert result.tables["segments"]["status"].to_list() == ["ok", "unreliable"]
