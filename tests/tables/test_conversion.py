"""Arrays and data frames as tables and as the data of a model."""

from datetime import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats

from ddre_cli.api import convert_to_config_value
from ddre_cli.commands.registry import resolve_config
from ddre_cli.runtime.precision import use_float64
from ddre_cli.tables.conversion import convert_to_table
from ddre_cli.targets.factory import build_problem
from ddre_cli.targets.model_data import read_conditioning_values


def test_in_memory_types_are_converted():
    masked = np.ma.masked_equal([[1, -999], [3, 4]], -999)
    np.testing.assert_array_equal(convert_to_table(masked, "q").parse_column("x[1]").to_numpy(), [np.nan, 4])
    np.testing.assert_array_equal(convert_to_table({"a": masked[0]}, "q").parse_column("a").to_numpy(), [1, np.nan])
    assert convert_to_table(pl.LazyFrame({"a": [1, 2]}), "q").frame.rows() == [(1,), (2,)]
    assert convert_to_table(pd.Series(["up", None, "down"]), "y").parse_labels("x[0]").to_list() == ["up", None, "down"]


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame, pl.LazyFrame])
def test_model_ignores_unused_date_column(frame_type):
    frame = frame_type({"y": [1.5, 2.5], "at": [datetime(2026, 3, 1), None], "label": ["a", None]})
    target = {"type": "model", "data": frame, "parameters": {"m": "Normal(0, 1)"}, "observed": {"y": "Normal(m, 1)"}}
    config = resolve_config(convert_to_config_value({"target": target}), "elbo")
    assert config.target.data == {"y": [1.5, 2.5], "at": ["2026-03-01 00:00:00.000000", None], "label": ["a", None]}
    means = np.array([[-1.0], [0.5]])
    with use_float64():
        log_prob = build_problem(config.target, read_conditioning_values(None)).density.log_prob(means)
    expected = stats.norm.logpdf(means[:, 0]) + stats.norm.logpdf([1.5, 2.5], means).sum(axis=1)
    np.testing.assert_allclose(log_prob, expected, rtol=1e-12)
