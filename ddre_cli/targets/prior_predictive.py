"""Samples from a model's prior and joint distribution, for the contrasts of an implicit q."""

import logging
from collections.abc import Mapping
from functools import partial

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Bool, Float
lazy from scipy import spatial

from ddre_cli.errors import BadInput
from ddre_cli.numerics.batching import map_in_batches
from ddre_cli.numerics.types import Array
from ddre_cli.targets import thresholds
from ddre_cli.targets.factory import Problem
from ddre_cli.targets.model_data import ConditioningValues
from ddre_cli.variational.adversarial_training import Reference
from ddre_cli.variational.context import compute_context_knots, encode_context
from ddre_cli.variational.objectives import ConditioningSampler
from ddre_cli.variational.thresholds import REFERENCE_SAMPLE_COUNT

logger = logging.getLogger(__name__)

_SIMULATED_CONTRASTS = ("prior", "joint")


def check_contrast(problem: Problem, conditioning: ConditioningValues, contrast: str | None) -> None:
    """Check that the target can supply the reference samples of a contrast.

    Args:
        problem: The target.
        conditioning: The `given` key.
        contrast: The `contrast` key.

    Raises:
        BadInput: If it cannot.
    """
    if contrast not in _SIMULATED_CONTRASTS:
        return
    sites = problem.sites
    if not sites or not sites.latents or not sites.has_proper_prior:
        raise BadInput(
            f"contrast: {contrast} samples the prior, so every prior must be proper. Use contrast: adaptive."
        )
    if contrast == "joint" and (not sites.observed or set(sites.observed) - set(conditioning.get_column_indices())):
        raise BadInput(
            "contrast: joint requires every observed variable to be listed under 'given'. "
            "Use contrast: prior or adaptive."
        )


def find_integer_columns(problem: Problem, conditioning: ConditioningValues) -> Bool[np.ndarray, "c"]:
    """Return which columns of `conditioning` are discrete observations of `problem`, and so take only integers."""
    is_integer = np.zeros(len(conditioning.columns), bool)
    for name, indices in conditioning.get_column_indices().items():
        is_integer[indices] = bool(problem.sites and problem.sites.observed.get(name))
    return is_integer


def _select_nearest_rows(
    rng: np.random.Generator,
    y: Float[np.ndarray, "n c"],
    conditioning: ConditioningValues,
    sampler: ConditioningSampler,
) -> np.ndarray:
    """Return the indices of the rows of `y` that are nearest to samples from `sampler`.

    The selection depends only on y, so it leaves p(x | y) unchanged.
    """
    knots = compute_context_knots(conditioning.rows)
    contexts = encode_context(knots, y)
    queries = sampler(2 * REFERENCE_SAMPLE_COUNT)
    jitter = thresholds.TIE_BREAKING_SCALE * rng.standard_normal(contexts.shape)
    tree = spatial.KDTree(contexts + jitter, balanced_tree=False)
    noise = thresholds.QUERY_NOISE_FRACTION * np.ptp(conditioning.rows, axis=0) * rng.standard_normal(queries.shape)
    _, nearest = tree.query(encode_context(knots, queries), eps=1)
    _, nearest_to_noisy = tree.query(encode_context(knots, queries + noise), eps=1)
    is_overused = np.bincount(nearest)[nearest] > thresholds.MAX_NEIGHBOR_REUSE_COUNT
    logger.info("Joint contrast: %d simulations, %.0f%% of queries in sparse regions", len(y), 100 * is_overused.mean())
    # Every query beyond the edge of the simulations selects the same few rows, on which the critic would overfit.
    counts = np.bincount(np.where(is_overused, nearest_to_noisy, nearest))
    return np.repeat(np.arange(len(counts)), np.minimum(counts, thresholds.MAX_NEIGHBOR_REUSE_COUNT))


def build_reference(
    rng: np.random.Generator,
    problem: Problem,
    conditioning: ConditioningValues,
    sampler: ConditioningSampler,
    contrast: str | None,
) -> Reference | None:
    """Simulate the samples with which a discriminator contrasts those of q.

    Args:
        rng: The source of the simulations.
        problem: The target, which has passed `check_contrast`.
        conditioning: The `given` key.
        sampler: Samples conditioning values in the range of `conditioning`.
        contrast: The `contrast` key.

    Returns:
        The reference; or None for the adaptive contrast, which does not simulate the model.
    """
    if contrast not in _SIMULATED_CONTRASTS or (sites := problem.sites) is None:
        return None

    @jax.jit
    def simulate_batch(seeds: Array, y: Array) -> tuple[Array, Mapping[str, Array]]:
        x, observed = jax.vmap(partial(sites.sample_joint, problem.constants))(jax.vmap(jax.random.key)(seeds), y)
        return x, observed if contrast == "joint" else {}

    def compute_log_prior(x: Array, y: Array) -> Array:
        return jax.vmap(partial(sites.compute_log_density, problem.constants, prior_only=True))(x, y)

    count = max(REFERENCE_SAMPLE_COUNT, thresholds.SIMULATED_ELEMENT_COUNT // (sites.dim + len(conditioning.columns)))
    y = sampler(count)
    x, observed = map_in_batches(simulate_batch, thresholds.SIMULATION_BATCH_SIZE, rng.integers(2**62, size=len(y)), y)
    if contrast == "prior":
        return Reference(x, y, Partial(compute_log_prior))
    for name, values in observed.items():
        y[:, conditioning.get_column_indices()[name]] = values
    finite_indices = np.flatnonzero(np.isfinite(y).all(axis=1))
    indices = finite_indices[_select_nearest_rows(rng, y[finite_indices], conditioning, sampler)]
    return Reference(x[indices], y[indices], None)
