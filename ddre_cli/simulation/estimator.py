"""From simulations to a `SimulatorModel`: the networks, then the discriminator and the checks on held-out rows."""

import logging
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.progress import report_progress
from ddre_cli.runtime.threads import map_in_threads
from ddre_cli.simulation import thresholds
from ddre_cli.simulation.calibration import Calibration, measure_calibration
from ddre_cli.simulation.density_training import fit_density
from ddre_cli.simulation.learned_density import average_members
from ddre_cli.simulation.likelihood import fit_likelihood
from ddre_cli.simulation.posterior import (
    LogTerms,
    Prior,
    SimulatorModel,
    compute_candidate_log_probs,
    fit_discriminator,
)
from ddre_cli.simulation.scaling import find_edges

logger = logging.getLogger(__name__)


class SimulatorFit(NamedTuple):
    """The result of `fit_simulator_model`."""

    model: SimulatorModel
    calibration: Calibration
    log_posterior: float  # q's mean log density at held-out true points, less the prior's: the information that it has


def _draw_candidates(
    rng: np.random.Generator,
    model: SimulatorModel,
    prior: Prior,
    simulations: tuple[Float[np.ndarray, "n p"], Float[np.ndarray, "n d"]],
    count: int,
) -> tuple[Float[np.ndarray, "n k v"], LogTerms]:
    """Return the parameters and the terms of `count` candidates for each simulation, with its true point first."""
    points, outputs = simulations

    def evaluate_chunk(job: tuple[np.ndarray, np.random.Generator]) -> list[np.ndarray]:
        rows, generator = job
        repeated = np.repeat(outputs[rows], count, axis=0)
        candidates = model.sample_proposal(generator, repeated)
        candidates[::count] = points[rows]
        values, terms = model.evaluate_terms(prior, candidates, repeated)
        return [values.T, *terms]

    chunks = np.array_split(np.arange(len(points)), -(-len(points) * count // thresholds.CANDIDATE_CHUNK_SIZE))
    results = zip(*map_in_threads(evaluate_chunk, zip(chunks, rng.spawn(len(chunks)))))
    values, *terms = (np.concat(each, axis=-1).reshape(*each[0].shape[:-1], -1, count) for each in results)
    return np.moveaxis(values, 0, -1), LogTerms(*terms)


def _find_min_typicality(typicalities: Float[np.ndarray, " n"]) -> float:
    """Extrapolate the exponential lower tail of `typicalities` to the level at which an observation is an outlier."""
    typicalities = typicalities[np.isfinite(typicalities)]
    threshold = np.quantile(typicalities, thresholds.TYPICALITY_TAIL_FRACTION)
    scale = max(np.mean(threshold - typicalities[typicalities <= threshold]), 1.0)
    return float(threshold + scale * np.log(thresholds.OUTLIER_LEVEL / thresholds.TYPICALITY_TAIL_FRACTION))


def fit_simulator_model(
    rng: np.random.Generator, prior: Prior, points: Float[np.ndarray, "n p"], outputs: Float[np.ndarray, "n d"]
) -> SimulatorFit:
    """Learn the posterior and the likelihood of a simulator.

    Args:
        rng: The random source.
        prior: The distribution of `points`.
        points: The unconstrained parameters of each simulation.
        outputs: Its outputs, which are not finite if it failed.

    Returns:
        The model, and its calibration on simulations that no network was trained on.
    """
    held_out_count = min(int(thresholds.HOLDOUT_FRACTION * len(points)), thresholds.MAX_HOLDOUT_COUNT)
    held_out, training = np.split(rng.permutation(len(points)), [max(held_out_count, thresholds.MIN_HOLDOUT_COUNT)])
    report_progress("Learning the likelihood", 0.3)
    likelihood = fit_likelihood(rng, prior.constrain(points[training]), outputs[training])
    report_progress("Learning the posterior", 0.6)
    is_success = np.isfinite(outputs).all(axis=1)
    held_out, training = (rows[is_success[rows]] for rows in (held_out, training))
    context = outputs[training][:, likelihood.is_informative]
    posterior = fit_density(rng, points[training], context, thresholds.POSTERIOR_MEMBER_COUNT, is_continuous=True)
    unset = np.zeros(())
    bounds = find_edges(outputs[training])  # the networks would take any value beyond an edge for the edge
    model = SimulatorModel(posterior, likelihood, np.zeros(0), unset, unset, bounds)

    report_progress("Training the discriminator", 0.75)
    for candidate_count in thresholds.CANDIDATE_COUNTS:
        values, terms = _draw_candidates(rng, model, prior, (points[held_out], outputs[held_out]), candidate_count)
        discriminator = fit_discriminator(terms)
        probabilities = np.exp(compute_candidate_log_probs(terms, discriminator.weights))
        logger.info(
            "%s: the true one of %d candidates has probability %.2f",
            discriminator,
            candidate_count,
            probabilities[:, 0].mean(),
        )
        if probabilities[:, 0].mean() < thresholds.MAX_TRUE_CANDIDATE_PROBABILITY:
            break
    calibration = measure_calibration(rng, np.dstack([values, terms.combine(discriminator.weights)]), probabilities)

    log_weights = np.nan_to_num(terms.prior + terms.likelihoods - terms.proposal, nan=-np.inf)
    member_log_zs = average_members(np.moveaxis(log_weights, 2, 0))
    typicalities = model.compute_typicality(outputs[held_out], average_members(member_log_zs))
    optimism = sum(factor.optimism for factor in likelihood.factors)
    # A log density whose KL is small has a mean squared error of twice that KL. Marginalizing can only reduce the KL.
    shared_variance = optimism + 2 * max(float(likelihood.misfit_kl), discriminator.likelihood_kl)
    logger.info("Likelihood: optimism %.4f, misfit KL %.4f", optimism, likelihood.misfit_kl)
    model = model._replace(
        weights=discriminator.weights,
        shared_variance=np.asarray(shared_variance),
        min_typicality=np.asarray(_find_min_typicality(typicalities)),
    )
    return SimulatorFit(model, calibration, float(np.mean(terms.proposal[:, 0] - terms.prior[:, 0])))
