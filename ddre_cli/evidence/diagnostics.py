"""An estimate of log Z with its diagnostics, and the reasons for which it may be withheld."""

import logging
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.evidence import thresholds
from ddre_cli.numerics.statistics import Estimate
from ddre_cli.sampling.bridge_sampling import compute_bridge_standard_error, estimate_log_z_bridge
from ddre_cli.sampling.budget import SamplingBudget
from ddre_cli.sampling.importance_sampling import compute_ess_fraction, estimate_log_z_importance, estimate_pareto_k

logger = logging.getLogger(__name__)


class FailureReason(Enum):
    """Why log Z is withheld."""

    IMPROPER_DENSITY = auto()
    PARTICLES_NOT_CONVERGED = auto()
    LOW_EFFECTIVE_SAMPLE_SIZE = auto()
    ESTIMATORS_DISAGREE = auto()
    HIGH_STANDARD_ERROR = auto()
    INCOMPLETE_MODE_SEARCH = auto()
    NO_REGULAR_MODE = auto()
    TIME_LIMIT = auto()


class EvidenceDiagnostics(NamedTuple):
    """The results of one attempt to estimate log Z."""

    bridge: Estimate  # its standard error includes half its difference from `importance`
    importance: Estimate
    effective_sample_size: float
    do_estimators_agree: bool
    temperature_count: int = 0  # of AIS; 0 for plain importance sampling
    is_spreading: bool = False  # whether the particles' range was still growing
    r_hat: float = np.nan  # of the chains on the target

    def find_failure_reason(self, max_standard_error: float) -> FailureReason | None:
        """Return the first check that fails, with `max_standard_error` as the limit for `bridge`, or None."""
        if self.is_spreading:
            return FailureReason.PARTICLES_NOT_CONVERGED
        if not self.effective_sample_size >= thresholds.MIN_EFFECTIVE_SAMPLE_SIZE:
            return FailureReason.LOW_EFFECTIVE_SAMPLE_SIZE
        if not self.do_estimators_agree:
            return FailureReason.ESTIMATORS_DISAGREE
        return None if self.bridge.se <= max_standard_error else FailureReason.HIGH_STANDARD_ERROR


_REPARAMETERIZATION_ADVICE = (
    "The proposals do not fit the posterior's shape. Write a hierarchy in non-centered form, as scale * z with a "
    "Normal(0, 1) prior on z, and remove parameters that the data do not identify."
)


def describe_failure(reason: FailureReason, diagnostics: EvidenceDiagnostics | None) -> str:
    """Return a message for the user with the cause of `reason`, its values in `diagnostics`, and the fix."""
    match reason, diagnostics:
        case FailureReason.IMPROPER_DENSITY, _:
            return (
                "The density is improper: it is infinite in a region, or does not decay in some direction, so its "
                "integral is infinite or too dispersed to estimate. Give every variable a proper prior or bounds."
            )
        case FailureReason.INCOMPLETE_MODE_SEARCH, _:
            return (
                "The mode search is incomplete: it reached a significant mode only rarely, or the density has more "
                "modes than it can resolve. Narrow the prior of the variable that locates them, such as a period, "
                "remove symmetries with 'ordered', or give samples from every mode in 'initial_samples'."
            )
        case FailureReason.NO_REGULAR_MODE, _:
            return (
                "The density has no smooth mode, even with its scale parameters marginalized, and has too many "
                "dimensions to estimate without one. Give every variable a proper, smooth prior, and write local "
                "scales in non-centered form."
            )
        case FailureReason.PARTICLES_NOT_CONVERGED, _:
            return (
                f"The samples' range grew by a factor above {thresholds.MAX_SPREAD_GROWTH} in the last attempt, so "
                "the posterior's tails are too heavy to explore. Use tighter priors, or bounds on the variables."
            )
        case FailureReason.LOW_EFFECTIVE_SAMPLE_SIZE, EvidenceDiagnostics(effective_sample_size=size):
            return (
                f"The effective sample size of importance sampling is {size:.0f}, below the minimum of "
                f"{thresholds.MIN_EFFECTIVE_SAMPLE_SIZE}. {_REPARAMETERIZATION_ADVICE}"
            )
        case FailureReason.ESTIMATORS_DISAGREE, EvidenceDiagnostics(bridge, importance):
            return (
                f"Importance sampling and bridge sampling disagree by {abs(importance.value - bridge.value):.3g} nats, "
                "so the proposals and the chains cover different modes or tails. Give samples from another sampler in "
                "'initial_samples', remove symmetries with 'ordered', or write a hierarchy in non-centered form."
            )
        case FailureReason.HIGH_STANDARD_ERROR, EvidenceDiagnostics(bridge):
            return (
                f"The standard error of log Z is {bridge.se:.3g}, above the maximum of "
                f"{thresholds.MAX_USABLE_STANDARD_ERROR}. {_REPARAMETERIZATION_ADVICE}"
            )
    return "'time_limit' passed before an estimate of log Z was complete. Increase it, or remove it."


@dataclass(frozen=True)
class Evidence:
    """The result of an estimator."""

    log_z: Estimate | None  # None if there is a `failure_reason`
    log_z_lower: float  # a 95% lower confidence bound, which holds in either case
    pareto_k: float
    samples: Float[np.ndarray, "n d"]  # equally weighted; from the target, unless there is a `failure_reason`
    failure_reason: FailureReason | None
    diagnostics: EvidenceDiagnostics | None  # of the last attempt, if there was one

    @property
    def failure_message(self) -> str | None:
        """The explanation of `failure_reason` for the user."""
        return describe_failure(self.failure_reason, self.diagnostics) if self.failure_reason else None

    @classmethod
    def create(
        cls,
        diagnostics: EvidenceDiagnostics | None,
        reason: FailureReason | None,
        log_weights: Float[np.ndarray, " m"],
        samples: Float[np.ndarray, "n d"],
    ) -> Evidence:
        """Return the estimate in `diagnostics` or, if there is a `reason`, the bound that `log_weights` give."""
        pareto_k = estimate_pareto_k(log_weights)
        if diagnostics and not reason:
            return cls(diagnostics.bridge, diagnostics.bridge.lower, pareto_k, samples, None, diagnostics)
        assert reason
        logger.info("Fallback: %s, so log Z is withheld and only a lower bound is reported", reason.name)
        lower_bound = estimate_log_z_importance(log_weights).value - thresholds.MARKOV_BOUND_95
        return cls(None, lower_bound, pareto_k, samples, reason, diagnostics)


def compute_nested_r_hat(draws: Float[np.ndarray, "draws chains v"]) -> float:
    """Return the largest nested R-hat (Margossian et al. 2024) of the ranks of the v quantities in `draws`.

    It compares the repeats, which are blocks of adjacent chains, so it suits many short chains.
    """
    by_chain = draws.transpose(1, 0, 2).reshape(-1, draws.shape[2])
    blocks = np.array_split(by_chain.argsort(axis=0).argsort(axis=0), thresholds.REPEAT_COUNT)
    between = np.var([block.mean(axis=0) for block in blocks], axis=0, ddof=1)
    within = np.mean([block.var(axis=0, ddof=1) for block in blocks], axis=0)
    return float(np.sqrt(1 + (between / within).max()))


def count_required_samples(log_weights: Float[np.ndarray, " n"], budget: SamplingBudget) -> float:
    """Return the number of samples like those of `log_weights` that give the standard error of `budget`."""
    planned_se = budget.target_se / (thresholds.USER_TARGET_MARGIN if budget.has_user_target else 1)
    return float(np.nan_to_num(len(log_weights) * (estimate_log_z_importance(log_weights).se / planned_se) ** 2))


def compare_bridge_and_importance(
    proposal_log_weights: Float[np.ndarray, " n"],
    target_log_weights: Float[np.ndarray, "sweeps chains"],
    draws: Float[np.ndarray, "draws chains v"] | None = None,
) -> EvidenceDiagnostics:
    """Estimate log Z by importance sampling and by bridge sampling, which also uses samples from the target.

    The standard error of bridge sampling comes from repeats, each with its own proposal samples and its own chains.
    It is at least that of independent samples, so repeats that agree by chance do not shrink it.

    Args:
        proposal_log_weights: log p̃ - log q at samples from the proposal q.
        target_log_weights: log p̃ - log q along Markov chains on the target.
        draws: Quantities along those chains, for R-hat.

    Returns:
        Both estimates, and whether they agree.
    """
    importance = estimate_log_z_importance(proposal_log_weights)
    log_z = estimate_log_z_bridge(proposal_log_weights, target_log_weights.ravel())
    repeats = [
        estimate_log_z_bridge(from_proposal, from_target.ravel())
        for from_proposal, from_target in zip(
            np.array_split(proposal_log_weights, thresholds.REPEAT_COUNT),
            np.array_split(target_log_weights, thresholds.REPEAT_COUNT, axis=1),
        )
    ]
    repeat_error = float(np.std(repeats, ddof=1) / np.sqrt(thresholds.REPEAT_COUNT))
    independent_error = compute_bridge_standard_error(proposal_log_weights, target_log_weights.ravel(), log_z)
    difference = abs(importance.value - log_z)
    tolerance = thresholds.AGREEMENT_Z_SCORE * np.hypot(importance.se, repeat_error) + thresholds.AGREEMENT_TOLERANCE
    sampling_error = max(thresholds.STANDARD_ERROR_INFLATION * repeat_error, independent_error)
    error_terms = [sampling_error, difference / 2, thresholds.MIN_STANDARD_ERROR]
    return EvidenceDiagnostics(
        bridge=Estimate(log_z, float(np.linalg.norm(error_terms))),
        importance=importance,
        effective_sample_size=compute_ess_fraction(proposal_log_weights) * len(proposal_log_weights),
        do_estimators_agree=bool(difference <= tolerance),
        r_hat=np.nan if draws is None else compute_nested_r_hat(draws),
    )


def log_diagnostics(diagnostics: EvidenceDiagnostics, sample_count: int) -> None:
    """Log the `diagnostics` of an attempt with `sample_count` importance samples."""
    logger.info(
        "log Z: bridge sampling %.4f ± %.4f, importance sampling %.4f ± %.4f, ESS %.0f of %d, R-hat %.3f",
        *diagnostics.bridge,
        *diagnostics.importance,
        diagnostics.effective_sample_size,
        sample_count,
        diagnostics.r_hat,
    )
