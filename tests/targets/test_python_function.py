import math
import os

import numpy as np
import pytest
from scipy import stats

from ddre_cli.config.validation import FunctionReference
from ddre_cli.errors import BadInput
from ddre_cli.evidence.pipeline import FitSettings, fit_target
from ddre_cli.runtime.precision import use_float64
from ddre_cli.sampling.budget import plan_budget
from ddre_cli.targets.constraint_specs import IntervalSpec
from ddre_cli.targets.factory import build_function_problem
from ddre_cli.targets.site_values import unconstrain_rows
from ddre_cli.user_code import parallel_evaluation
from ddre_cli.user_code.loader import load_function, track_user_code


@pytest.fixture(autouse=True)
def float64():
    with use_float64():
        yield


def test_log_z_without_gradient_in_box(rng):
    box = IntervalSpec(np.array([100.0, 0]), np.array([120.0, 50]))
    problem = build_function_problem(lambda x: -((x[0] - 110) ** 2) / 2 + 9 * math.log(x[1]) - x[1], 2, "test", box)
    evidence = fit_target(rng, problem.density, FitSettings(plan_budget(problem.density))).evidence
    samples = problem.variables.constrain_points(rng, evidence.samples, problem.density.y)
    assert not problem.density.has_gradient
    assert evidence.log_z.value == pytest.approx(np.log(2 * np.pi) / 2 + math.lgamma(10), abs=0.02)
    assert samples.mean(axis=0) == pytest.approx([110, 10], abs=0.2)
    np.testing.assert_allclose(unconstrain_rows(problem, samples), evidence.samples, atol=1e-8)


def test_domain_error_is_nan():
    density = build_function_problem(lambda x: math.log(x[0]), 1, "test").density
    assert density.is_nan(np.array([[-1.0], [1.0]])).tolist() == [True, False]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (stats.norm.logpdf, r"one number, but it returns shape \[2\]"),
        (lambda x: None, "returns NoneType"),
        (lambda x: np.asarray(x) @ np.ones(3), "ValueError"),
        (lambda x: np.asarray(x)[2], "IndexError"),
    ],
)
def test_invalid_function_is_refused(function, message):
    with pytest.raises(BadInput, match=message):
        build_function_problem(function, 2, "test")


def test_workers_share_the_points_and_stop_with_the_job(tmp_path, monkeypatch):
    monkeypatch.setenv("DDRE_THREADS", "2")
    monkeypatch.setattr(parallel_evaluation, "MAX_SERIAL_SECONDS", 0)
    monkeypatch.setattr(parallel_evaluation, "MIN_CHUNK_SECONDS", 1e-12)
    (tmp_path / "density.py").write_text("import os\ndef evaluate(x):\n    return os.getpid() + x[0]\n")
    reference = FunctionReference(tmp_path / "density.py", "evaluate")
    points = np.arange(4)[:, None] / 4
    with track_user_code():
        evaluator = parallel_evaluation.ParallelEvaluator(load_function(reference), reference)
        evaluator(points)
        evaluator(points)
        worker_id = evaluator._startup.result(timeout=60)
        assert (evaluator(points) - points[:, 0]).tolist() == [os.getpid()] * 2 + [worker_id] * 2
    with pytest.raises(ProcessLookupError):
        os.kill(worker_id, 0)
