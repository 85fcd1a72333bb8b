"""The models in docs/evidence.md that are too slow to fit in the manual's own test."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
import yaml

from ddre_cli.commands.elbo_runner import load_elbo_inputs
from ddre_cli.commands.registry import resolve_config
from ddre_cli.expressions.allowlist import FUNCTIONS
from ddre_cli.runtime.precision import use_float64
from ddre_cli.targets.factory import build_numpyro_problem

PAGE = (Path(__file__).parents[2] / "docs" / "evidence.md").read_text()


def assert_finite_density(problem):
    density = problem.density
    assert np.isfinite(jax.jit(density.log_density)(np.zeros(density.dim), density.y))


@pytest.mark.parametrize("index", range(PAGE.count("```yaml")))
def test_config_has_finite_density(index):
    document = yaml.safe_load(re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[index])
    with use_float64():
        assert_finite_density(load_elbo_inputs(resolve_config(document, "manual", "elbo")).problem)


def test_numpyro_model_has_finite_density():
    namespace = {}
    exec(re.search(r"```py\n(import jax\n.*?)```", PAGE, re.DOTALL)[1], namespace)
    with use_float64():
        assert_finite_density(build_numpyro_problem(namespace["model"], {"y": np.array([0.3, -1.0])}, "manual"))


def test_every_expression_function_is_listed():
    assert [name for name in FUNCTIONS if f"`{name}`" not in PAGE] == []
