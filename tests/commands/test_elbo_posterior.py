"""What `ddre elbo` does before and after the fit: derived values, initial samples, predictions and plots."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import ddre_cli
from ddre_cli.commands.elbo import ELBO
from ddre_cli.commands.elbo_initial_samples import compare_initial_samples, read_initial_samples
from ddre_cli.commands.elbo_plot_data import select_corner_variables
from ddre_cli.commands.elbo_predictive import build_predictive_tables, to_arviz
from ddre_cli.commands.elbo_runner import load_elbo_inputs
from ddre_cli.commands.registry import resolve_config
from ddre_cli.errors import BadInput
from ddre_cli.runtime.precision import use_float64

MODEL = {
    "type": "model",
    "data": {"g": ["b", "a", "b"], "x": [1, 2, 6], "y": [0.5, None, 1.5]},
    "parameters": {"u": {"prior": "Normal(0, sd)", "by": "g"}, "variance": "Exponential(1)"},
    "derived": {"sd": "sqrt(variance)", "effect": "1 + u", "centered": "x - mean(x)"},
    "observed": {"y": "Normal(effect[g] + centered, 2)"},
}


def build_problem(**changes):
    return load_elbo_inputs(resolve_config({"target": MODEL | changes}, "test", "elbo")).problem


@pytest.fixture(scope="module")
def problem():
    with use_float64():
        yield build_problem()


@pytest.fixture
def samples(rng, problem):
    return problem.variables.constrain_points(rng, rng.normal(size=(400, 3)), problem.density.y)


def test_derived_values_that_depend_on_variables_are_columns(problem, samples):
    assert problem.variables.names == ["variance", "u[a]", "u[b]", "sd", "effect[a]", "effect[b]"]
    np.testing.assert_allclose(samples[:, 3:], np.column_stack([np.sqrt(samples[:, 0]), 1 + samples[:, 1:3]]))


@pytest.mark.parametrize(
    ("derived", "message"),
    [
        ({"sd": "sd + 1"}, "sd → sd.*type: numpyro"),
        ({"sd": "scan(variance)"}, "type: numpyro"),
        ({"sd": "[v for v in x]"}, "type: numpyro"),
        ({"sd": "Normal(0, 1)"}, "derived.sd: this must be a number"),
        ({"u": "1"}, "already defined"),
        ({"x": "1"}, "both derived and in the data"),
    ],
)
def test_invalid_derived_value_is_refused(derived, message):
    with use_float64(), pytest.raises(BadInput, match=message):
        build_problem(derived=MODEL["derived"] | derived)


def test_initial_samples_are_unconstrained_and_checked(rng, problem, samples):
    columns = {"variance": [-1.0, *samples[1:, 0]], "u[a]": samples[:, 1].tolist(), "u[b]": samples[:, 2].tolist()}
    initial = read_initial_samples(rng, columns, problem)
    np.testing.assert_allclose(initial.points[:, 0], np.log(initial.values[:, 0]))
    assert len(initial.points) == len(samples) - 1 and "zero density" in initial.warning
    assert compare_initial_samples(initial, problem, samples) is None
    assert "'u[b]'" in compare_initial_samples(initial, problem, samples + np.eye(6)[2])
    with pytest.raises(BadInput, match=r"no column 'u\[a\]'"):
        read_initial_samples(rng, {"variance": [1.0]}, problem)


def test_predictions_reach_arviz_without_empty_cells(rng, problem, samples):
    tables = build_predictive_tables(rng, problem, samples)
    means = samples[:, 5:] + np.array([-2, 3])
    assert tables["observed"].to_dicts() == [{"y[0]": 0.5, "y[2]": 1.5}]
    assert stats.kstest((tables["predictive"].to_numpy() - means).ravel() / 2, "norm").pvalue > 0.01
    tables["samples"] = pl.DataFrame(samples, schema=problem.variables.names)
    tree = to_arviz(ddre_cli.Result({}, tables, ELBO.schema))
    np.testing.assert_allclose(tree["log_likelihood"]["y"][0], stats.norm.logpdf([0.5, 1.5], means, 2))
    np.testing.assert_array_equal(tree["posterior"]["u"].sel(u_dim_0="b")[0], samples[:, 2])
    assert tree["observed_data"]["y"].sel(y_dim_0=2) == 1.5


def test_unreliable_run_has_no_posterior_tables():
    with pytest.warns(ddre_cli.UnreliableResultWarning, match="time_limit"):
        result = ddre_cli.elbo({"type": "normal", "dim": 2}, time_limit=1e-9, sample_count=7)
    assert (result.status, result.log_z) == ("unreliable", None)
    assert {name: table.height for name, table in result.tables.items()} == {"unreliable_samples": 7}
    with pytest.raises(BadInput, match="status 'ok'"):
        to_arviz(result)


def test_corner_plot_prefers_scalars_and_dependent_elements(rng):
    values = rng.normal(size=(2000, 13))
    values[:, 7] += 3 * values[:, 4]
    values[:, 12] = 1
    names = [*(f"u[{index}]" for index in range(10)), "mu", "tau", "constant"]
    assert select_corner_variables(names, values, values) == [4, 7, 10, 11]
