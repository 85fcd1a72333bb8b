"""Problems built from a config: their log Z by quadrature, their variables, and their error messages."""

import json

import numpy as np
import pytest
from scipy import stats

import ddre_cli
from ddre_cli import BadInput
from ddre_cli.config.elbo import ElboConfig
from ddre_cli.config.validation import validate_config
from ddre_cli.targets.constraint_specs import decode_variable_specs, encode_variable_specs
from ddre_cli.targets.factory import build_problem
from ddre_cli.targets.model_data import read_conditioning_values
from ddre_cli.targets.variables import Variables


def make_model_config(parameters, observed=None, **keys):
    return {"type": "model", "parameters": parameters, "observed": observed or {}, **keys}


def make_density_config(log_density, **variables):
    return {"type": "density", "variables": variables, "log_density": log_density}


def build_from_config(target):
    return build_problem(validate_config(ElboConfig, {"target": target}, "test").target, read_conditioning_values(None))


def integrate_density(problem):
    dim = problem.density.dim
    axis = np.linspace(-16, 16, 4001 if dim == 1 else 481)
    grid = np.stack(np.meshgrid(*[axis] * dim), axis=-1).reshape(-1, dim)
    return np.logaddexp.reduce(problem.density.log_prob(grid)) + dim * np.log(axis[1] - axis[0])


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (make_model_config({"t": "Gamma(3, 2)"}), 0),
        (make_model_config({"t": "Uniform(-1, 4)"}), 0),
        (make_model_config({"t": "Dirichlet([2, 3, 1])"}), 0),
        (make_model_config({"t": "LKJCholesky(2, 2)"}), 0),
        (make_model_config({"low": "Uniform(0, top)", "top": "Gamma(3, 1)"}), 0),
        (make_model_config({"t": {"prior": "Normal(0, 1)", "shape": 2, "ordered": True}}), 0),
        (make_model_config({"t": {"prior": "Gamma(3, 1)", "shape": 2, "ordered": True}}), 0),
        (make_density_config("x", x={"upper": 2}), 2),
        (make_density_config("-x", x={"lower": 1}), -1),
        (make_model_config({"t": "Uniform(0, 1)"}, {"k": "Binomial(14, t)"}, data={"k": 3}), -np.log(15)),
        (make_model_config({"r": "Exponential(1)"}, {"y": "Exponential(r)"}, data={"y": [0, None, 1]}), np.log(2 / 8)),
        (
            make_model_config({"k": "Bernoulli(0.25)"}, {"y": "Normal([0, 2][k], 1)"}, data={"y": 1}),
            stats.norm.logpdf(1),
        ),
        (
            make_model_config(
                {"p": "Beta(1, 1)"},
                {"y": "Bernoulli(p)"},
                data={"y": ["no", "Yes", "yes"]},
                levels={"y": ["no", "yes"]},
            ),
            -np.log(12),
        ),
    ],
)
def test_log_density_includes_constants_and_jacobians(target, expected):
    assert integrate_density(build_from_config(target)) == pytest.approx(expected, abs=1e-3)


def test_groups_are_indexed_by_label(tmp_path):
    (tmp_path / "t.csv").write_text("plot no,x,y\n230,1,3\n9,1,-1\n230,,5\n230,1,2\n9,1,\n")
    u = {"prior": "Normal(0, 2)", "by": "plot no"}
    problem = build_from_config(
        make_model_config(
            {"u": u}, {"y": "Normal(x * u[col('plot no')], 1)"}, data=str(tmp_path / "t.csv"), drop_missing="x"
        )
    )
    assert problem.variables.names == ["u[9]", "u[230]"]
    plot = np.array([230, 9, 230])
    assert integrate_density(problem) == pytest.approx(
        stats.multivariate_normal(cov=4 * (plot[:, None] == plot) + np.eye(3)).logpdf([3, -1, 2])
    )


def test_variable_specs_round_trip(rng):
    priors = {
        "a": "HalfNormal(1)",
        "b": "Dirichlet(ones(3))",
        "c": {"prior": "Beta(2, 2)", "shape": 3, "ordered": True},
    }
    variables = build_from_config(make_model_config(priors)).variables
    specs = decode_variable_specs(json.loads(json.dumps(encode_variable_specs(variables.specs))))
    decoded = Variables.from_specs(variables.names, specs)
    u = rng.normal(size=(5, 6))
    y = np.zeros(0)
    np.testing.assert_allclose(decoded.constrain_points(rng, u, y), variables.constrain_points(rng, u, y))


VECTOR_PARAMETER = {"u": {"prior": "Normal(0, 1)", "shape": 3}}


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (
            make_model_config(VECTOR_PARAMETER, {"y": "Normal(u[herd], 1)"}, data={"herd": [1, 2, 3], "y": [0, 0, 0]}),
            "herd has 3",
        ),
        (
            make_model_config(
                VECTOR_PARAMETER | {"k": "DiscreteUniform(1, 3)"}, {"y": "Normal(u[k], 1)"}, data={"y": 0}
            ),
            "k has 3",
        ),
        (make_model_config(VECTOR_PARAMETER, {"y": "Normal(u, 1)"}, data={"y": 0}), "broadcasts beyond"),
        (
            make_model_config({"r": "Exponential(1)"}, {"y": "Poisson(r)"}, data={"y": [1, 2.5]}),
            "'y'.*cannot produce.*row 2",
        ),
        (make_model_config({"r": "Exponential(1)"}, {"y": "Exponential(r)"}, data={"y": [-1]}), "'y'.*cannot produce"),
        (
            make_model_config({"a": "Normal(0, 1)"}, {"y": "Normal(a * x, 1)"}, data={"x": [1, None], "y": [1, 2]}),
            "drop_missing",
        ),
        (make_model_config({"a": "Normal(0, 1)"}, {"y": "Bernoulli(logits=a)"}, data={"y": ["u", "v"]}), "levels"),
        (make_model_config({"a": "Normal(b, 1)", "b": "Normal(a, 1)"}), "depend on each other"),
        (make_model_config({"a": "Nromal(0, 1)"}), "Did you mean 'Normal'"),
        (make_model_config({"a": "Poisson(3)"}), "finite"),
        (make_model_config({"a": {"prior": "Bernoulli(0.5)", "shape": 10**5}}), "discrete variables"),
        (make_model_config({"a": {"prior": "Normal(0, 1)", "shape": 10**6}}), "dimensions"),
        (make_density_config("-x ** 2", x={"shape": 2}), "one number"),
        (make_density_config("log(-1 - x ** 2)", x={}), "NaN"),
    ],
)
def test_invalid_target_error_names_the_cause(target, message):
    with pytest.raises(BadInput, match=message):
        ddre_cli.elbo(target)
