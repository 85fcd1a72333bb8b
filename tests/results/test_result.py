"""A `Result` in Python: pickling, display in a notebook, and the warning of an unreliable estimate."""

import pickle
import warnings

import numpy as np
import pytest

import ddre_cli
from ddre_cli.report.formatting import format_metric

HOSTILE_NAME = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def ratio_result():
    rng = np.random.default_rng(0)
    q, p = ({HOSTILE_NAME: rng.normal(mean, 1, 2000), "b": rng.normal(size=2000)} for mean in (1, 0))
    with warnings.catch_warnings(action="error", category=ddre_cli.UnreliableResultWarning):
        return ddre_cli.ratio(q, p, method="gaussian")


def copy_by_pickle(result):
    return pickle.loads(pickle.dumps(result))


def test_pickled_ratio_keeps_its_tables_model_and_plots(ratio_result, tmp_path):
    copied = copy_by_pickle(copy_by_pickle(ratio_result))
    rows = {HOSTILE_NAME: [0.0, 1.0], "b": [0.0, 0.0]}
    assert copied.metrics == ratio_result.metrics and copied.tables["weights"].equals(ratio_result.tables["weights"])
    assert copied.apply(rows).equals(ratio_result.apply(rows))
    assert (copied.save(tmp_path / "run") / "columns.png").read_bytes().startswith(b"\x89PNG")
    for result in (ddre_cli.load(tmp_path / "run"), ddre_cli.compare([tmp_path / "run"])):
        assert repr(copy_by_pickle(result)) == repr(result)


def test_pickled_elbo_gives_the_same_samples_and_saves_no_input_array(rng, tmp_path):
    result = ddre_cli.elbo({"type": "normal"}, initial_samples={"x[0]": rng.normal(size=500)})
    copied = copy_by_pickle(result)
    assert copied.sample(5).equals(result.sample(5))
    assert "initial_samples" not in (copied.save(tmp_path / "run") / "config.yaml").read_text()


def test_notebook_display_escapes_user_text(ratio_result):
    html = ratio_result._repr_html_()
    assert "<table>" in html and format_metric(ratio_result.metrics, "kl") in html
    assert "&lt;img src=x" in html and "<img" not in html


def test_unreliable_result_warns_at_the_call(shifted):
    with pytest.warns(ddre_cli.UnreliableResultWarning, match="at least") as caught:
        result = ddre_cli.ratio(shifted(50), shifted(0), method="gaussian")
    assert result.kl is None and [each.filename for each in caught] == [__file__]


@pytest.mark.parametrize(
    ("value", "standard_error", "lower_bound", "expected"),
    [
        (1.6, 1.3, 1.07, "1.60 (1.07 to 4.20)"),
        (0.5, 0.03, 0.44, "0.500 ± 0.030"),
        (0.001, 0.004, 0.0, "0.0010 ± 0.0040"),
        (-31.31, 0.02, -31.3429, "-31.310 ± 0.020"),
        (None, None, 2.0, "–"),
    ],
)
def test_estimate_never_reaches_below_its_bound(value, standard_error, lower_bound, expected):
    assert format_metric({"kl": value, "kl_se": standard_error, "kl_lower": lower_bound}, "kl") == expected


def test_answer_and_table_show_the_same_range(ratio_result):
    result = ddre_cli.Result(
        ratio_result.metrics | {"kl": 1.6, "kl_se": 1.3, "kl_lower": 1.07}, ratio_result.tables, ratio_result.schema
    )
    assert result._repr_html_().count("1.60 (1.07 to 4.20)") == 2 and "1.6 ± 1.3" not in result._repr_html_()
