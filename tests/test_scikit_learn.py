import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, parametrize_with_checks

from ddre_cli import UnreliableResultWarning
from ddre_cli.scikit_learn import ImportanceWeighter


@pytest.mark.filterwarnings("ignore::ddre_cli.UnreliableResultWarning")  # the checks' classes are tiny or separable
@parametrize_with_checks([ImportanceWeighter("additive")])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore::ddre_cli.UnreliableResultWarning")
def test_column_names_are_checked():
    check_dataframe_column_names_consistency("ImportanceWeighter", ImportanceWeighter("additive"))


def test_weights_match_the_true_ratio(shifted):
    source = shifted(0, 3000)
    rows = pd.concat([source, shifted(1, 1000)]).assign(log_ratio="a label")
    weighter = ImportanceWeighter("gaussian").fit(rows, ["source"] * 3000 + ["target"] * 1000)
    assert np.average(source.a, weights=weighter.weights_) == pytest.approx(1, abs=0.12)
    assert weighter.weights_.mean() == pytest.approx(1)
    assert np.abs(np.log(weighter.predict_weights(rows)) - rows.a + 0.5).mean() < 0.1
    assert weighter.predict_proba(rows)[:, 1].mean() == pytest.approx(0.25, abs=0.02)


def test_too_few_rows_give_uniform_weights_and_a_warning(shifted):
    with pytest.warns(UnreliableResultWarning, match="has 3 rows"):
        weighter = ImportanceWeighter().fit(shifted(0, 23), np.arange(23) < 3)
    assert weighter.result_ is None and weighter.weights_.tolist() == [1] * 20
