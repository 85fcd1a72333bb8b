"""Functions of rows of samples.csv: their unconstrained coordinates, and the observations that they predict."""

import logging
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float
from numpyro import distributions as dist

from ddre_cli.numerics.batching import map_in_batches
from ddre_cli.numerics.types import Array
from ddre_cli.targets import thresholds
from ddre_cli.targets.constraints import build_constraint
from ddre_cli.targets.enumeration import cast_discrete_value, is_enumerated
from ddre_cli.targets.factory import Problem
from ddre_cli.targets.latents import unconstrain_sample
from ddre_cli.targets.nesting import unwrap_distribution
from ddre_cli.targets.tracing import (
    Site,
    Trace,
    compute_site_log_probability,
    derive_site_key,
    disable_validation,
    get_site_weights,
    select_scan_step,
    trace_model,
)
from ddre_cli.targets.variables import list_element_names

logger = logging.getLogger(__name__)


class SitePrediction(NamedTuple):
    """One observed site, without its masked elements. An observation of a joint distribution has several elements."""

    name: str
    element_names: list[str]
    observed: Float[np.ndarray, " elements"]
    predicted: Float[np.ndarray, "n elements"] | None  # None if the distribution has no sampler
    observation_names: list[str]
    log_likelihoods: Float[np.ndarray, "n observations"]


def _trace_values(problem: Problem, row: Float[Array, " v"]) -> Trace:
    """Run the model with its variables set to `row`."""
    assert problem.sites
    shapes = problem.sites.shapes
    chunks = dict(zip(shapes, jnp.split(row, np.cumsum([math.prod(shape) for shape in shapes.values()])[:-1])))

    def get_value(site: Site, prior: dist.Distribution) -> Array:
        if isinstance(base := unwrap_distribution(prior), dist.Delta):
            return jnp.broadcast_to(base.v, prior.shape())
        value = select_scan_step(site, chunks[site["name"]].reshape(shapes[site["name"]])).reshape(prior.shape())
        return cast_discrete_value(prior, value) if is_enumerated(prior) else value

    return trace_model(problem.sites.model, problem.constants, problem.density.y, get_value)


def find_continuous_columns(problem: Problem) -> Bool[np.ndarray, " v"]:
    """Return which of the variables of `problem` are continuous latent ones, and so determine its coordinates."""
    if not (sites := problem.sites):
        return np.ones(len(problem.variables.names), bool)
    return np.concatenate([np.full(math.prod(shape), name in sites.latents) for name, shape in sites.shapes.items()])


def unconstrain_rows(problem: Problem, rows: Float[np.ndarray, "n v"]) -> Float[np.ndarray, "n d"]:
    """Invert `problem.variables.constrain_points`. A row outside the support gives NaN or infinite coordinates."""
    if not (sites := problem.sites):
        if not problem.variables.specs:
            return rows
        (spec,) = problem.variables.specs
        return np.asarray(dist.biject_to(build_constraint(spec.support)).inv(rows))

    @disable_validation()
    def unconstrain_row(row: Array) -> Array:
        trace = _trace_values(problem, row)
        key = jax.random.key(0)
        return jnp.concat([unconstrain_sample(key, trace[name], each).ravel() for name, each in sites.latents.items()])

    return map_in_batches(jax.jit(jax.vmap(unconstrain_row)), problem.density.batch_size, rows)


def _predict_site(key: Array, site: Site) -> tuple[Array, Array, Array | None, Array]:
    """Return the site's value, whether each element is unmasked, a sample and the log likelihoods."""
    distribution = site["fn"]
    log_likelihoods = compute_site_log_probability(site)
    shape = np.broadcast_shapes(jnp.shape(site["value"]), distribution.shape())
    batch_shape = shape[: len(shape) - distribution.event_dim]
    try:
        sample = distribution.expand(batch_shape).sample(derive_site_key(key, site)).astype(float)
    except NotImplementedError:
        logger.info("Fallback: the distribution of '%s' has no sampler, so it has no predictive samples", site["name"])
        sample = None
    is_used = True if (weights := get_site_weights(site)) is None else weights != 0
    value = jnp.broadcast_to(site["value"], shape).astype(float)
    return value, jnp.broadcast_to(is_used, shape), sample, jnp.broadcast_to(log_likelihoods, batch_shape)


def predict_observations(
    rng: np.random.Generator, problem: Problem, rows: Float[np.ndarray, "n v"]
) -> list[SitePrediction]:
    """Sample each observed site, and evaluate its pointwise log likelihood, at each of some posterior samples.

    Args:
        rng: The source of the predictive samples.
        problem: A model without conditioning values.
        rows: Samples of its variables.

    Returns:
        The observed sites, in model order.
    """
    assert problem.sites
    names = list(problem.sites.observed)

    @disable_validation()
    def predict_row(row: Array, seed: Array) -> list[tuple[Array, Array, Array | None, Array]]:
        trace = _trace_values(problem, row)
        return [_predict_site(jax.random.key(seed), trace[name]) for name in names]

    batch_size = min(problem.density.batch_size, thresholds.PREDICTION_BATCH_SIZE)
    results = map_in_batches(jax.jit(jax.vmap(predict_row)), batch_size, rows, rng.integers(2**62, size=len(rows)))
    predictions = []
    for name, (values, is_used, samples, log_likelihoods) in zip(names, results):
        is_element_used = is_used[0].ravel()
        is_observation_used = is_element_used.reshape(log_likelihoods[0].size, -1).any(axis=1)
        predictions.append(
            SitePrediction(
                name,
                _select_names(name, values.shape[1:], is_element_used),
                values[0].ravel()[is_element_used],
                None if samples is None else samples.reshape(len(rows), -1)[:, is_element_used],
                _select_names(name, log_likelihoods.shape[1:], is_observation_used),
                log_likelihoods.reshape(len(rows), -1)[:, is_observation_used],
            )
        )
    return predictions


def _select_names(name: str, shape: tuple[int, ...], is_selected: Bool[np.ndarray, " n"]) -> list[str]:
    return [each for each, is_kept in zip(list_element_names(name, shape), is_selected) if is_kept]
