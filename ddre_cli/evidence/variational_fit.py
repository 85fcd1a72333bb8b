"""Initializes q from the adapted proposals, trains it on the ELBO, and estimates that ELBO."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.evidence import thresholds
from ddre_cli.evidence.adaptation_state import AdaptationState
from ddre_cli.evidence.proposal_adaptation import fit_flow_proposal, fit_mixture_proposal
from ddre_cli.numerics.statistics import Estimate
from ddre_cli.numerics.student_t_mixture import StudentTMixture
from ddre_cli.progress import report_progress
from ddre_cli.sampling.importance_sampling import estimate_elbo
from ddre_cli.sampling.proposals import sample_log_weights
from ddre_cli.variational.base import Approximation, load_family
from ddre_cli.variational.objectives import TrainingSettings, fit_elbo_by_score, fit_elbo_pathwise

logger = logging.getLogger(__name__)


class VariationalFit(NamedTuple):
    """The result of `fit_family`."""

    q: Approximation
    elbo: Estimate | None
    elbo_curve: Float[np.ndarray, " chunks"]  # the ELBO during training; empty if q was not trained
    is_improved: bool  # False if training lowered the ELBO, so that q is its initial value
    state: AdaptationState  # with q among its proposals, if q fits the particles


class _AdaptedFits:
    """An `AdaptationState` as the `TargetFits` from which a family initializes q.

    Fitting a flow on demand produces a new state, which replaces `state`.
    """

    def __init__(self, state: AdaptationState) -> None:
        self.state = state

    @property
    def particles(self) -> Float[np.ndarray, "n d"]:
        return self.state.particles

    @property
    def single_component(self) -> StudentTMixture:
        return self.state.unimodal_fit.mixture

    @property
    def best_mixture(self) -> StudentTMixture:
        return self.state.mixture_fit.mixture

    def get_or_fit_mixture(self, rng: np.random.Generator) -> StudentTMixture:
        if len(self.best_mixture.means) > 1:
            return self.best_mixture
        return fit_mixture_proposal(rng, self.particles, thresholds.MIXTURE_CAPACITY).mixture

    def get_or_fit_flow(self, rng: np.random.Generator) -> Approximation:
        if self.state.flow is None:
            self.state = fit_flow_proposal(rng, self.state)
        assert self.state.flow is not None
        return self.state.flow


def _select_family(state: AdaptationState) -> str:
    """Return the name of the family whose initial value fits the particles of `state` best."""
    margin = thresholds.FLOW_PREFERENCE_PER_DIMENSION * state.density.dim
    if state.flow and state.score_fit(state.flow) > state.score_fit(state.mixture_fit) - margin:
        return "flow"
    return "mixture" if len(state.mixture_fit.mixture.means) > 1 else "full_rank"


def _add_trained_proposal(state: AdaptationState, q: Approximation) -> AdaptationState:
    """Return `state` with `q` among its proposals, unless `q` fits the particles far worse than they do."""
    gain = state.score_fit(q) - max(state.score_fit(fit) for fit in (state.mixture_fit, state.flow) if fit)
    if not gain > -thresholds.MAX_Q_SCORE_DEFICIT:
        logger.info("Fallback: q fits the particles %.1f nats worse than the proposals, so log Z does not use q", -gain)
        return state
    weight = thresholds.BEST_Q_WEIGHT if gain > thresholds.BEST_Q_MARGIN else thresholds.SECONDARY_Q_WEIGHT
    return replace(state, trained_proposals=(*state.trained_proposals, (weight, q)))


def fit_family(
    rng: np.random.Generator, state: AdaptationState, family_name: str, training: TrainingSettings
) -> VariationalFit:
    """Train the best of a family's initial values on the ELBO.

    Args:
        rng: The source of randomness.
        state: The target, with its particles and proposals.
        family_name: The name of a family with an explicit density, or "auto".
        training: The user's training settings.

    Returns:
        q, its ELBO from fresh samples, and the updated state.
    """
    report_progress("Training q on the ELBO", 0.55)
    density = state.density
    budget = state.budget
    family = load_family(_select_family(state) if family_name == "auto" else family_name)

    def estimate_pilot_elbo(q: Approximation) -> Estimate:
        log_weights = sample_log_weights(rng, density, q, budget.pilot_sample_count)
        return estimate_elbo(log_weights) or Estimate(-np.inf, np.inf)

    fits = _AdaptedFits(state)
    candidates = [(estimate_pilot_elbo(q), q) for q in family.initialize(rng, fits)]
    before, initial_q = max(candidates, key=lambda candidate: candidate[0])
    if not density.has_gradient:  # a Python function is too slow for the evaluations that training takes
        elbo = estimate_elbo(sample_log_weights(rng, density, initial_q, budget.sample_count))
        return VariationalFit(initial_q, elbo, np.zeros(0), True, fits.state)
    log_weight_variance = before.se**2 * budget.pilot_sample_count
    fit_elbo: Callable[..., tuple[Approximation, np.ndarray]] = fit_elbo_by_score
    default_schedule = thresholds.SCORE_FUNCTION_SCHEDULE
    if log_weight_variance < thresholds.NEARLY_EXACT_VARIANCE:
        default_schedule = thresholds.SHORT_SCHEDULE
    elif family.is_reparameterized and log_weight_variance > thresholds.MAX_SCORE_FUNCTION_VARIANCE:
        fit_elbo = fit_elbo_pathwise
        default_schedule = thresholds.PATHWISE_SCHEDULE
    schedule = training.build_schedule(*default_schedule)
    q, elbo_curve = fit_elbo(rng, initial_q, density, schedule, training.batch_size or budget.training_batch_size)

    after = estimate_pilot_elbo(q)
    logger.info("q: family %s, ELBO %.4f ± %.4f before %s, %.4f ± %.4f after", family.name, *before, schedule, *after)
    is_improved = bool(after.value >= before.value - thresholds.REGRESSION_Z_SCORE * before.se)
    if not is_improved:
        logger.info("Fallback: training lowered the ELBO, so q keeps its initial value")
        q = initial_q
    elbo = estimate_elbo(sample_log_weights(rng, density, q, budget.sample_count))
    return VariationalFit(q, elbo, elbo_curve, is_improved, _add_trained_proposal(fits.state, q))
