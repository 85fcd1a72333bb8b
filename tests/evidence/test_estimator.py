import logging
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from ddre_cli.evidence import thresholds
from ddre_cli.evidence.diagnostics import (
    EvidenceDiagnostics,
    FailureReason,
    compare_bridge_and_importance,
    compute_nested_r_hat,
    describe_failure,
)
from ddre_cli.evidence.estimator import estimate_evidence
from ddre_cli.evidence.pipeline import FitSettings, fit_target
from ddre_cli.evidence.proposal_adaptation import adapt_proposals
from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.numerics.statistics import Estimate
from ddre_cli.runtime.precision import use_float64

PASSING = EvidenceDiagnostics(Estimate(1.0, 0.01), Estimate(1.5, 0.01), 500.0, do_estimators_agree=True)


def compute_gaussian_log_prob(x, y):
    return -y[0] * jnp.sum(x**2) / 2


@pytest.fixture(scope="module")
def state():
    """Adapted to a standard normal in two dimensions, whose precision is the conditioning value."""
    with use_float64():
        density = LogDensity.create(
            Partial(compute_gaussian_log_prob), Partial(lambda z, y: z), np.ones(2, bool), np.ones(1)
        )
        yield adapt_proposals(np.random.default_rng(0), density)


def test_estimator_returns_log_z_without_modifying_state(state, caplog):
    caplog.set_level(logging.INFO, "ddre_cli.evidence")
    first, second = (estimate_evidence(np.random.default_rng(1), state) for _ in range(2))
    assert first.log_z.value == pytest.approx(np.log(2 * np.pi), abs=0.02)
    assert (first.failure_reason, first.failure_message, first.diagnostics.temperature_count) == (None, None, 0)
    assert first.diagnostics == second.diagnostics
    assert "bridge sampling" in caplog.text
    assert "Fallback:" not in caplog.text


def test_escalation_ends_with_ais_and_is_logged(rng, state, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "ddre_cli.evidence")
    monkeypatch.setattr(thresholds, "MAX_ACCEPTED_STANDARD_ERROR", 0)
    monkeypatch.setattr(thresholds, "AIS_TEMPERATURE_COUNTS", (2, 4))
    evidence = estimate_evidence(rng, state)
    assert evidence.diagnostics.temperature_count == thresholds.AIS_TEMPERATURE_COUNTS[-1]
    assert evidence.log_z.value == pytest.approx(np.log(2 * np.pi), abs=0.02)
    assert caplog.text.count("Fallback: HIGH_STANDARD_ERROR") == 4
    assert caplog.text.count("Confirming log Z with a second, independent run") == 1


def test_flat_density_is_reported_as_improper(rng, state):
    evidence = estimate_evidence(rng, replace(state, density=state.density.condition(np.zeros(1))))
    assert (evidence.log_z, evidence.failure_reason) == (None, FailureReason.IMPROPER_DENSITY)
    assert "proper prior" in evidence.failure_message


def test_estimators_disagree_if_proposal_misses_a_mode():
    half_missed = np.tile([0.0, 50.0], (2, 256))
    assert compare_bridge_and_importance(np.zeros(4096), np.zeros((2, 512))).do_estimators_agree
    assert not compare_bridge_and_importance(np.zeros(4096), half_missed).do_estimators_agree


@pytest.mark.parametrize(
    ("changes", "expected_reason", "expected_text"),
    [
        ({"is_spreading": True}, FailureReason.PARTICLES_NOT_CONVERGED, "range grew"),
        ({"effective_sample_size": 7.0}, FailureReason.LOW_EFFECTIVE_SAMPLE_SIZE, "is 7,"),
        ({"do_estimators_agree": False}, FailureReason.ESTIMATORS_DISAGREE, "by 0.5 nats"),
        ({"bridge": Estimate(1.0, 0.4)}, FailureReason.HIGH_STANDARD_ERROR, "is 0.4,"),
        ({"bridge": Estimate(1.0, np.nan)}, FailureReason.HIGH_STANDARD_ERROR, "standard error"),
    ],
)
def test_failure_reason_and_message_follow_diagnostics(changes, expected_reason, expected_text):
    diagnostics = PASSING._replace(**changes)
    assert PASSING.find_failure_reason(0.25) is None
    assert diagnostics.find_failure_reason(0.25) is expected_reason
    assert expected_text in describe_failure(expected_reason, diagnostics)


def test_r_hat_detects_repeats_that_have_not_mixed(rng):
    draws = rng.normal(size=(2, 512, 3))
    assert compute_nested_r_hat(draws) < 1.03
    draws[:, :256, 1] += 2
    assert compute_nested_r_hat(draws) > 1.3


def test_identical_repeats_do_not_shrink_standard_error(rng):
    proposal_log_weights = np.tile(rng.normal(-0.5, 1, 256), thresholds.REPEAT_COUNT)
    target_log_weights = np.tile(rng.normal(0.5, 1, (1, 256)), thresholds.REPEAT_COUNT)
    assert compare_bridge_and_importance(proposal_log_weights, target_log_weights).bridge.se > 0.01


def test_target_se_and_sample_count_set_the_effort(rng, state):
    budget = state.budget.require_standard_error(0.001)._replace(posterior_sample_count=5000)
    evidence = estimate_evidence(rng, replace(state, budget=budget))
    assert evidence.log_z.se < 0.001
    assert evidence.log_z.value == pytest.approx(np.log(2 * np.pi), abs=0.003)
    assert evidence.samples.shape == (5000, 2)


def test_incomplete_mode_search_withholds_log_z(rng, state):
    evidence = estimate_evidence(rng, replace(state, modes=state.modes._replace(has_missed_modes=True)))
    assert (evidence.log_z, evidence.failure_reason) == (None, FailureReason.INCOMPLETE_MODE_SEARCH)
    assert "initial_samples" in evidence.failure_message


def test_passed_deadline_gives_only_valid_bounds(rng, state):
    fit = fit_target(rng, state.density.with_time_limit(-1), FitSettings(state.budget))
    assert (fit.evidence.log_z, fit.evidence.failure_reason) == (None, FailureReason.TIME_LIMIT)
    assert "time_limit" in fit.evidence.failure_message
    assert np.log(2 * np.pi) - 1 < fit.elbo.value < np.log(2 * np.pi) + 3 * fit.elbo.se
    assert fit.evidence.log_z_lower < np.log(2 * np.pi)
