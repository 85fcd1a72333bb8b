"""Trains an implicit q, audits it with an independently trained critic, and restarts training after a collapse."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.evidence import thresholds
from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.progress import report_progress
from ddre_cli.sampling.importance_sampling import estimate_elbo
from ddre_cli.sampling.proposals import sample_log_weights
from ddre_cli.variational.adversarial_training import AdversarialTrainer, Reference
from ddre_cli.variational.base import Approximation
from ddre_cli.variational.objectives import ConditioningSampler, TrainingSettings
from ddre_cli.variational.thresholds import REFERENCE_SAMPLE_COUNT

logger = logging.getLogger(__name__)


class ImplicitFit(NamedTuple):
    """The result of `fit_implicit`."""

    q: Approximation
    elbo_curve: Float[np.ndarray, " chunks"]  # the estimated ELBO during training
    estimate_elbo: Callable[[np.ndarray], float]  # at one row of conditioning values
    restart_count: int
    warning: str | None


class _Audit(NamedTuple):
    q: Approximation
    elbo_curve: Float[np.ndarray, " chunks"]
    mean_elbo: float  # over the range of conditioning values
    estimate_row_elbo: Callable[[np.ndarray], float]


def _compute_mean_elbo(log_weights: Float[np.ndarray, " n"]) -> float:
    return estimate.value if (estimate := estimate_elbo(log_weights)) else -np.inf


def fit_implicit(
    rng: np.random.Generator,
    density: LogDensity,
    explicit_flow: Approximation,
    sampler: ConditioningSampler,
    reference: Reference | None,
    training: TrainingSettings,
) -> ImplicitFit:
    """Train a generator adversarially, from a random start.

    Args:
        rng: The source of randomness.
        density: The target.
        explicit_flow: A flow fitted to the same target. The generator shares only its preconditioner.
        sampler: The sampler of conditioning values.
        reference: The distribution that the critic contrasts q with, or None for adaptive contrast.
        training: The user's settings for adversarial training.

    Returns:
        The best attempt's generator, with a warning if its ELBO is well below the flow's.
    """
    report_progress("Training the implicit q", 0.6)
    adaptive_reference = Reference(None, sampler(REFERENCE_SAMPLE_COUNT))
    auditor = AdversarialTrainer(explicit_flow, density, adaptive_reference, training)
    trainer = replace(auditor, reference=reference) if reference else auditor
    y = sampler(thresholds.AUDIT_SAMPLE_COUNT)
    audit_seed = rng.integers(2**63)  # common random numbers reduce the variance of differences between audits
    flow_log_weights = sample_log_weights(rng, density.condition(y), explicit_flow.condition(y), len(y))
    flow_elbo = _compute_mean_elbo(flow_log_weights)
    max_deficit = thresholds.MAX_SIMULATED_CONTRAST_DEFICIT if reference else thresholds.MAX_ADAPTIVE_DEFICIT
    max_elbo = flow_log_weights.max() + max_deficit  # Z is the mean weight, so a higher ELBO shows a diverged critic

    def audit_generator(q: Approximation, elbo_curve: np.ndarray) -> _Audit:
        critic = auditor.train_critic(rng, q)

        def estimate_mean_elbo(rows: np.ndarray) -> float:
            return _compute_mean_elbo(auditor.sample_elbo_terms(np.random.default_rng(audit_seed), q, critic, rows))

        mean_elbo = estimate_mean_elbo(y)
        return _Audit(
            q,
            elbo_curve,
            mean_elbo if mean_elbo <= max_elbo else -np.inf,
            lambda row: estimate_mean_elbo(np.tile(row, (len(y) // 4, 1))),
        )

    audits = []
    for restart_count in range(thresholds.ADVERSARIAL_ATTEMPT_COUNT):
        divisor = thresholds.LEARNING_RATE_BACKOFF**restart_count
        q = trainer.initialize_q(rng)
        if not (reference or restart_count) and q.dim <= thresholds.MAX_STANDARDIZED_DIMENSION:
            preconditioner = q.fixed.preconditioner._replace(coefficients=0 * q.fixed.preconditioner.coefficients)
            q = replace(q, fixed=q.fixed._replace(preconditioner=preconditioner))
        audits.append(audit_generator(*trainer.train_generator(rng, q, divisor)))
        logger.info("Implicit q: audited ELBO %.3f, against the flow's %.3f", audits[-1].mean_elbo, flow_elbo)
        if audits[-1].mean_elbo > flow_elbo - max_deficit:
            break
        logger.info("Fallback: attempt %d of adversarial training ended well below the flow", restart_count + 1)
        report_progress("Restarting the implicit q", 0.65)
    best = max(audits, key=lambda audit: audit.mean_elbo)
    warning = None
    if not (deficit := flow_elbo - best.mean_elbo) < max_deficit:
        warning = (
            f"After {len(audits)} attempts, the implicit q's ELBO is about {deficit:.2g} nats below a flow's. "
            f"Use {'contrast: adaptive' if reference else 'family: flow'}."
        )
    return ImplicitFit(best.q, best.elbo_curve, best.estimate_row_elbo, restart_count, warning)
