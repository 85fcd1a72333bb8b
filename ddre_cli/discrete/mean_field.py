"""Training of a `ProductMixture` on the ELBO, with one component for each mode of a purely discrete target."""

import logging

import numpy as np
from jaxtyping import Float

from ddre_cli.discrete import thresholds
from ddre_cli.discrete.densities import GibbsDensity, Positions
from ddre_cli.discrete.elimination import sample_categories, sum_out_first_axis
from ddre_cli.discrete.product_mixture import ProductMixture, normalize_logits

logger = logging.getLogger(__name__)

type LogProbs = Float[np.ndarray, "k v c"]  # of each value of each variable, for several mean-field distributions


def _maximize_elbo(rng: np.random.Generator, density: GibbsDensity, starts: Positions) -> LogProbs:
    """Run stochastic natural gradient ascent from each of `starts`, one block of variables at a time.

    The natural gradient for one variable's logits is the expectation of its conditional logits, minus the current ones.
    """
    cardinalities = density.cardinalities
    columns = np.array(starts.T, density.dtype, order="C")
    logits = np.zeros((cardinalities.max(), *columns.shape), density.dtype)
    warm_up_count = thresholds.TRAINING_STEP_COUNT // 2
    for step in range(thresholds.TRAINING_STEP_COUNT):
        step_size = 1 / (1 / thresholds.TRAINING_STEP_SIZE + max(step - warm_up_count, 0)) if step else 1
        for block, conditional_logits, _ in density.iter_conditionals(columns):
            current = logits[: cardinalities[block[0]], block]
            current[1:] += step_size * (conditional_logits - current[1:])
            logits[: len(current), block] = current
            columns[block] = sample_categories(rng, current)
    return normalize_logits(logits, cardinalities)


def _estimate_elbos(rng: np.random.Generator, density: GibbsDensity, log_probs: LogProbs, count: int) -> np.ndarray:
    """Estimate the ELBO of each distribution of `log_probs` from `count` samples."""
    component_count = log_probs.shape[2]
    indices = np.repeat(np.arange(component_count), count)
    log_weights = []
    for batch in np.array_split(indices, -(-len(indices) // density.batch_size)):
        selected = log_probs.astype(density.dtype).take(batch, axis=2)
        states = sample_categories(rng, selected)
        log_q = np.take_along_axis(selected, states[None], axis=0).sum(axis=(0, 1), dtype=float)
        log_weights.append(density.log_prob(states.astype(density.dtype).T) - log_q)
    return np.concatenate(log_weights).reshape(component_count, count).mean(axis=1)


def _cluster_optima(log_probs: LogProbs) -> list[np.ndarray]:
    """Return the indices of each set of nearly equal distributions. The first unassigned one starts the next set."""
    roots = np.exp(log_probs / 2)
    max_distance = thresholds.MAX_MODE_DISTANCE + thresholds.MODE_DISTANCE_NOISE * log_probs.shape[1]
    clusters: list[np.ndarray] = []
    remaining = np.arange(log_probs.shape[2])
    while len(remaining) and len(clusters) <= thresholds.MAX_CLUSTER_COUNT:
        distances = -np.log(np.einsum("kvc,kv->vc", roots[..., remaining], roots[..., remaining[0]])).sum(axis=0)
        clusters.append(remaining[distances <= max_distance])
        remaining = remaining[distances > max_distance]
    return clusters


def train_mixture(rng: np.random.Generator, density: GibbsDensity, starts: Positions) -> ProductMixture | None:
    """Maximize the ELBO from many starts, and mix the distinct optima in proportion to exp(ELBO).

    Args:
        rng: The source of randomness.
        density: The target, which has no continuous coordinate.
        starts: Independent states near its modes. The constant states are added, since an ordered phase can have most
            of the mass and a small basin.

    Returns:
        The mixture, or None if there are too many optima for it to cover.
    """
    cardinalities = density.cardinalities
    constant_states = np.arange(min(cardinalities.max(), thresholds.MAX_COMPONENT_COUNT))[:, None] % cardinalities
    starts = np.vstack([starts, constant_states, constant_states])
    batches = np.array_split(starts, -(-len(starts) // density.batch_size))
    optima = np.concatenate([_maximize_elbo(rng, density, batch) for batch in batches], axis=2)
    elbos = _estimate_elbos(rng, density, optima, thresholds.SCREENING_SAMPLE_COUNT)
    best_first = np.argsort(-elbos)[: np.sum(elbos >= elbos.max() - thresholds.MAX_ELBO_DEFICIT)]
    clusters = [best_first[indices] for indices in _cluster_optima(optima[..., best_first])]
    if not 0 < len(clusters) <= thresholds.MAX_CLUSTER_COUNT:
        logger.info("Fallback: the ELBO has too many optima, so q is a single component")
        return None
    averages = np.stack([np.log(np.exp(optima[..., cluster]).mean(axis=2)) for cluster in clusters], axis=2)
    log_probs = normalize_logits(averages.astype(float), cardinalities)
    sample_count = min(thresholds.COMPONENT_SAMPLE_COUNT, thresholds.ELBO_SAMPLE_COUNT // len(clusters))
    log_weights = _estimate_elbos(rng, density, log_probs, sample_count)
    log_weights -= sum_out_first_axis(log_weights)
    kept = np.argsort(-log_weights)[: thresholds.MAX_COMPONENT_COUNT]
    kept = kept[log_weights[kept] > -thresholds.MAX_ELBO_DEFICIT]
    unseen_mass = 1 - sum(np.exp(log_weights[index]) for index in kept if len(clusters[index]) > 1)
    logger.info("Mean field: %d optima, of which %d are kept; unseen mass %.3f", len(clusters), len(kept), unseen_mass)
    if unseen_mass > thresholds.MAX_UNSEEN_MASS:
        logger.info("Fallback: the optima of the ELBO were not all found, so q is a single component")
        return None
    log_weights = log_weights[kept] - sum_out_first_axis(log_weights[kept])
    return ProductMixture(log_weights, log_probs[..., kept], np.zeros(0), np.zeros(0), density.dtype)
