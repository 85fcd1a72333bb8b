import numpy as np
import pytest

from ddre_cli.density_ratio.conditional_information import remove_given_effects, run_test_on_subsample
from ddre_cli.density_ratio.datasets import Samples

ROW_COUNT = 600


def compute_p_value(rng, x, y, z, levels=(0, 0), group=None):
    table = np.column_stack([x, y, z]).astype(float)
    index = np.arange(table.shape[1])
    group = np.arange(len(table)) if group is None else group
    joint = Samples(table, np.pad(levels, (0, len(index) - 2)), np.ones(len(table), bool), np.ones(len(table)), group)
    return run_test_on_subsample(rng, remove_given_effects(rng, joint, index > 1), index == 0, index > 1).p_value


CONFOUNDERS = {
    "tight": lambda z: 100 * z.sum(axis=1),
    "interaction": lambda z: 2 * z[:, 0] * z[:, 1],
    "step": lambda z: 3 * (z[:, 0] > 0.3),
    "ridge": lambda z: 2 * np.sin(z.sum(axis=1)),
}


@pytest.mark.parametrize("name", CONFOUNDERS)
def test_common_cause_is_not_significant(rng, name):
    z = rng.normal(size=(ROW_COUNT, 3))
    x, y = CONFOUNDERS[name](z) + rng.normal(size=(2, ROW_COUNT))
    assert compute_p_value(rng, x, y, z) > 0.01


def test_common_scale_codes_and_groups_are_not_significant(rng):
    z, a, b = rng.normal(size=(3, ROW_COUNT))
    code = rng.integers(60, size=ROW_COUNT)
    effect = 2 * rng.normal(size=60)[code]
    group = np.arange(ROW_COUNT) // 10
    assert compute_p_value(rng, np.exp(z) * a, np.exp(z) * b, z) > 0.01
    assert compute_p_value(rng, effect + a > 0, effect + b > 0, code, (2, 2)) > 0.01
    assert compute_p_value(rng, (z + a)[group] + b / 9, (z + b)[group] + a / 9, z[group], group=group) > 0.01


def test_function_of_z_is_conditionally_independent(rng):
    z, noise = rng.normal(size=(2, ROW_COUNT))
    assert compute_p_value(rng, 2 * z, z + noise, z) == 1


def test_linear_nonlinear_and_interacting_effects_are_significant(rng):
    z, x, noise = rng.normal(size=(3, ROW_COUNT))
    assert compute_p_value(rng, z**2 + x, np.abs(z) + 0.4 * x + noise, z) < 1e-4
    assert compute_p_value(rng, x, np.sin(5 * x) + z + noise / 2, z) < 1e-4
    assert compute_p_value(rng, x > 0, (x * z > 0) ^ (noise > 1), z, (2, 2)) < 1e-4
