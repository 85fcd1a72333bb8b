"""The posterior and log Z of one observation, by adaptive importance sampling from the learned posterior."""

import hashlib
import logging
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.numerics.mixture_fitting import select_mixture
from ddre_cli.numerics.statistics import Estimate
from ddre_cli.sampling.importance_sampling import (
    compute_ess_fraction,
    compute_relative_weights,
    estimate_log_z_importance,
    resample_systematic,
)
from ddre_cli.sampling.proposals import StudentTMixtureProposal
from ddre_cli.simulation import thresholds
from ddre_cli.simulation.learned_density import average_members
from ddre_cli.simulation.posterior import Prior, SimulatorModel

logger = logging.getLogger(__name__)


class Failure(Enum):
    """Why an observation's posterior is unreliable."""

    OUTLIER = auto()
    SAMPLING = auto()
    MISCALIBRATED = auto()


class ObservationResult(NamedTuple):
    """The inference for one observation."""

    points: Float[np.ndarray, "n p"]  # equally weighted
    log_z: Estimate | None  # None if there is a failure, or the likelihood is too poor
    model_variance: float  # the part of the squared error of `log_z` that is due to the networks
    failure: Failure | None


class _WeightedPoints(NamedTuple):
    points: Float[np.ndarray, "p n"]
    log_weights: Float[np.ndarray, " n"]  # for the posterior
    member_log_weights: Float[np.ndarray, "members n"]  # for each likelihood network's log Z


def _draw_weighted_points(
    rng: np.random.Generator,
    model: SimulatorModel,
    prior: Prior,
    outputs: Float[np.ndarray, "1 d"],
    adapted: StudentTMixtureProposal | None,
) -> _WeightedPoints:
    """Sample q or, with `adapted`, their defensive mixture."""
    count = thresholds.IMPORTANCE_BATCH_SIZE
    q_fraction = thresholds.DEFENSIVE_FRACTION if adapted else 1.0
    points = model.sample_proposal(rng, np.repeat(outputs, round(q_fraction * count), axis=0))
    if adapted:
        points = np.concat([points, adapted.sample(rng, count - len(points))])
    _, terms = model.evaluate_terms(prior, points, outputs)
    log_proposal = terms.proposal
    if adapted:
        log_proposal = np.logaddexp(np.log(q_fraction) + log_proposal, np.log1p(-q_fraction) + adapted.log_prob(points))
    log_targets = terms.combine(model.weights), terms.prior + terms.likelihoods
    return _WeightedPoints(
        points.T,
        *(np.nan_to_num(each - log_proposal, nan=-np.inf, posinf=-np.inf, neginf=-np.inf) for each in log_targets),
    )


def _fit_proposal(rng: np.random.Generator, weighted: _WeightedPoints) -> StudentTMixtureProposal:
    """Fit a mixture to the points. Their largest weights are truncated, so that enough points count."""
    points = np.ascontiguousarray(np.nan_to_num(weighted.points.T, posinf=0, neginf=0))
    cap = np.sort(weighted.log_weights)[-thresholds.MIN_ADAPTATION_POINTS * (1 + points.shape[1])]
    weights = compute_relative_weights(np.minimum(weighted.log_weights, max(cap, -1e300)))
    weights *= weights.sum() / (weights @ weights)
    floor = thresholds.ADAPTATION_VARIANCE_FLOOR * points[weights > 0].var(axis=0).min()
    mixture = select_mixture(rng, points, weights, capacity=thresholds.ADAPTATION_CAPACITY, floor=floor)
    return StudentTMixtureProposal(mixture).with_tails(thresholds.ADAPTATION_DOF)


def infer_observation(
    model: SimulatorModel, prior: Prior, outputs: Float[np.ndarray, " d"], sample_count: int, seed: int
) -> ObservationResult:
    """Sample one observation's posterior and estimate its log Z, independently of any other observation.

    Args:
        model: The learned densities.
        prior: The prior.
        outputs: The finite observation.
        sample_count: The number of points to return.
        seed: Is combined with `outputs`.

    Returns:
        The points, with the estimate or the reason why there is none.
    """
    rng = np.random.default_rng([seed, *hashlib.sha256((outputs + 0.0).tobytes()).digest()[:8]])
    row = outputs[None]
    adapted = None
    batch = _draw_weighted_points(rng, model, prior, row, adapted)
    for _ in range(thresholds.MAX_ADAPTATION_ROUNDS):
        if not 0 < compute_ess_fraction(batch.log_weights) < thresholds.MIN_ESS_FRACTION:
            break
        adapted = _fit_proposal(rng, batch)
        batch = _draw_weighted_points(rng, model, prior, row, adapted)
    ess_fraction = max(compute_ess_fraction(batch.log_weights), thresholds.MIN_PLANNED_ESS_FRACTION)
    extra_count = int(thresholds.ESS_PER_SAMPLE * sample_count / ess_fraction // len(batch.log_weights))
    batches = [batch, *(_draw_weighted_points(rng, model, prior, row, adapted) for _ in range(extra_count))]
    points, log_weights, member_log_weights = (np.concat(each, axis=-1) for each in zip(*batches))
    samples = points.T[rng.permutation(resample_systematic(rng, log_weights, sample_count))]

    informative_log_zs = average_members(member_log_weights.T)
    uninformative_log_probs = model.likelihood.compute_uninformative_log_probs(row)[:, 0]
    sampling = estimate_log_z_importance(average_members(member_log_weights + uninformative_log_probs[:, None]))
    variance = float(np.var(informative_log_zs + uninformative_log_probs, ddof=1) + model.shared_variance)
    variance += (variance / 2) ** 2  # a learned log density is low on average, by its KL
    effective_size = compute_ess_fraction(log_weights) * len(log_weights)
    logger.info(
        "Observation: %d points, effective size %.0f, log Z %.3f, model variance %.3g",
        len(log_weights),
        effective_size,
        sampling.value,
        variance,
    )

    typicality = model.compute_typicality(row, average_members(informative_log_zs[:, None]))[0]
    is_possible = np.all((model.output_bounds[0] <= outputs) & (outputs <= model.output_bounds[1]))
    if not (is_possible and typicality >= model.min_typicality):
        return ObservationResult(samples, None, variance, Failure.OUTLIER)
    if not effective_size >= thresholds.MIN_EFFECTIVE_SIZE:
        return ObservationResult(samples, None, variance, Failure.SAMPLING)
    log_z = Estimate(sampling.value, float(np.sqrt(sampling.se**2 + variance)))
    is_usable = log_z.se < thresholds.MAX_STANDARD_ERROR and model.likelihood.misfit_kl < thresholds.MAX_MISFIT_KL
    return ObservationResult(samples, log_z if is_usable else None, variance, None)
