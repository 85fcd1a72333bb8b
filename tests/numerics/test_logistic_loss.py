import numpy as np
import pytest
from scipy import optimize, special

from ddre_cli.numerics.logistic_loss import (
    MAX_NEGATIVE_WEIGHT_LOSS,
    compute_logistic_loss,
    compute_loss_derivatives,
    compute_row_losses,
    sigmoid,
)

LOGITS = np.array([-800.0, -7.0, -0.3, 0.0, 2.0, 9.0, 800.0])


def test_row_losses_and_sigmoid_match_scipy():
    np.testing.assert_allclose(compute_row_losses(LOGITS, np.array(True)), -special.log_expit(LOGITS))
    np.testing.assert_allclose(compute_row_losses(LOGITS, np.array(False)), -special.log_expit(-LOGITS))
    np.testing.assert_allclose(sigmoid(LOGITS), special.expit(LOGITS), atol=1e-15)


def test_loss_is_minimized_at_log_weight_ratio():
    def compute_loss(logit):
        return compute_logistic_loss(np.full(2, logit), np.array([True, False]), np.array([3.0, 0.5]))

    assert optimize.minimize_scalar(compute_loss, bounds=(-5, 5)).x == pytest.approx(np.log(6), abs=1e-4)


def test_loss_broadcasts_labels_and_weights():
    logits = LOGITS[1:].reshape(2, 3)
    weight = np.array([1.0, 2.0, 3.0])
    assert compute_logistic_loss(logits, True, weight) == pytest.approx(-np.sum(weight * special.log_expit(logits)))


def test_loss_of_negative_weight_is_capped():
    assert compute_logistic_loss(np.array([-50.0]), True, np.array([-2.0])) == -2 * MAX_NEGATIVE_WEIGHT_LOSS


@pytest.mark.parametrize("is_q", [True, False])
@pytest.mark.parametrize("weight", [2.0, -0.5])
def test_derivatives_match_finite_differences(is_q, weight):
    def compute_losses(logits):
        return np.array([compute_logistic_loss(logit, is_q, np.array(weight)) for logit in logits[:, None]])

    step = 1e-3
    below, center, above = (compute_losses(LOGITS + offset) for offset in (-step, 0, step))
    derivatives = compute_loss_derivatives(LOGITS, np.array(is_q), np.array(weight))
    is_uncapped = center != weight * MAX_NEGATIVE_WEIGHT_LOSS
    curvature = np.abs(above - 2 * center + below) / step**2
    assert derivatives.loss == pytest.approx(center.sum())
    np.testing.assert_allclose(derivatives.residual, (below - above) / (2 * step), atol=1e-6)
    np.testing.assert_allclose(derivatives.information[is_uncapped], curvature[is_uncapped], atol=1e-6)
