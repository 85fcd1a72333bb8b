"""Invalid expressions, whose error messages must name the cause."""

import pytest

import ddre_cli
from ddre_cli import BadInput
from ddre_cli.expressions.parser import Expression


@pytest.mark.parametrize(
    ("log_density", "message"),
    [
        ("-sigmaa ** 2", "sigmaa.*Did you mean 'sigma'"),
        ("sigma.__class__", "log_density.*Attribute"),
        ("load('f.npy')", "unknown function"),
        ("sigma + 9 ** 9 ** 9", "constant power"),
        ("sigma + sum(zeros(10000000000))", "elements"),
    ],
)
def test_invalid_expression_error_names_the_cause(log_density, message):
    with pytest.raises(BadInput, match=message):
        ddre_cli.elbo({"type": "density", "variables": {"sigma": {}}, "log_density": log_density})


@pytest.mark.parametrize("condition", ["x > 0 & x < 1", "(x > 0) & x < 1", "x > 0 | (x < 1)"])
def test_unparenthesized_bitwise_operand_is_refused(condition):
    with pytest.raises(BadInput, match=r"\(x > 0\) & \(x < 1\)"):
        Expression(f"where({condition}, 0, -inf)", "target.log_density")
