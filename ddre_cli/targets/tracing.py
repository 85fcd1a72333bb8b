"""Execution of a NumPyro model with substituted latent values, and properties of the sites in its trace."""

import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro import handlers

from ddre_cli.numerics.types import Array, PyTree
from ddre_cli.targets.log_probability import compute_log_probability
from ddre_cli.targets.nesting import get_mask, unwrap_distribution

type Model = Callable[[PyTree, Array], object]  # takes constants, and one row of conditioning values
type Site = Mapping[str, Any]  # an entry of a NumPyro trace
type Trace = dict[str, Site]

_NUMPYRO_LOCK = threading.RLock()
_SCAN_INDEX_KEY = "_scan_current_index"


@contextmanager
def disable_validation() -> Iterator[None]:
    """Turn NumPyro's validation off, in one thread at a time: that flag and the handler stack are process-global."""
    with _NUMPYRO_LOCK, numpyro.validation_enabled(False):
        yield


def trace_model(
    model: Model, constants: PyTree, y: Array, get_value: Callable[[Site, dist.Distribution], Array]
) -> Trace:
    """Run a model and record its sites.

    Args:
        model: The model.
        constants: Its first argument.
        y: Its conditioning values, with shape [c].
        get_value: Returns the value of a latent site, from the site and its prior.

    Returns:
        The sites by name, in model order.
    """

    def substitute_value(site: Site) -> Array | None:
        return get_value(site, get_prior(site)) if site["type"] == "sample" and not site["is_observed"] else None

    return handlers.trace(handlers.substitute(model, substitute_fn=substitute_value)).get_trace(constants, y)


def get_prior(site: Site) -> dist.Distribution:
    """Return the distribution of the whole value of the sample `site`, including its `sample_shape`."""
    return site["fn"].expand_by(site["kwargs"].get("sample_shape", ()))


def is_factor(site: Site) -> bool:
    """Whether `numpyro.factor` created the sample `site`."""
    return isinstance(unwrap_distribution(site["fn"]), dist.Unit)


def is_imputed_site(name: str, trace: Trace) -> bool:
    """Whether the site `name` of `trace` is the latent half of a site with `obs_mask`."""
    return name.endswith("_unobserved") and f"{name.removesuffix('_unobserved')}_observed" in trace


def select_scan_step(site: Site, stacked: Array) -> Array:
    """Return the current step's slice of `stacked` if `site` is inside `scan`, and otherwise all of `stacked`."""
    step = site["infer"].get(_SCAN_INDEX_KEY)
    return stacked if step is None else jnp.asarray(stacked)[step]


def derive_site_key(key: Array, site: Site) -> Array:
    """Return a random key, derived from `key`, that is unique to `site` and to its step of a `scan`."""
    site_key = jax.random.fold_in(key, zlib.crc32(site["name"].encode()))
    return jax.random.fold_in(site_key, site["infer"].get(_SCAN_INDEX_KEY, 0))


def get_site_weights(site: Site) -> Array | None:
    """Find the factor that the masks and `scale` of `site` put on each element's log probability.

    Returns:
        None for a site with neither, or else an array with the broadcast shape of its value and distribution.
    """
    mask = get_mask(site["fn"])
    if mask is True and site["scale"] is None:
        return None
    scale = jnp.expand_dims(1.0 if site["scale"] is None else site["scale"], range(-site["fn"].event_dim, 0))
    shape = np.broadcast_shapes(jnp.shape(site["value"]), site["fn"].shape(), scale.shape)
    return jnp.broadcast_to(mask * scale, shape)


def compute_site_log_probability(site: Site) -> Array:
    """Return the log probabilities of the value of the sample `site`, times its `scale`, with its batch shape."""
    log_probs = compute_log_probability(site["fn"], site["value"])
    return log_probs if site["scale"] is None else jnp.where(site["scale"] == 0, 0, site["scale"] * log_probs)
