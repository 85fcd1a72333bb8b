"""Properties of a NumPyro distribution that depend on the distributions nested inside it."""

from collections.abc import Iterator
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import constraints

from ddre_cli.numerics.types import Array
from ddre_cli.targets.constraints import Increasing, get_bounds, is_broadcastable, unwrap_constraint
from ddre_cli.targets.custom_distributions import OrderStatistics

SHAPE_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)
ZERO_INFLATED = (dist.ZeroInflatedProbs, dist.HurdleProbs)
_COMPONENT_ATTRIBUTES = ("_mixing_distribution", "_component_distribution", "_component_distributions")


def unwrap_distribution(distribution: dist.Distribution) -> dist.Distribution:
    """Return `distribution` without the wrappers that expand, mask or regroup its axes."""
    while isinstance(distribution, SHAPE_WRAPPERS):
        distribution = distribution.base_dist
    return distribution


def get_child_attributes(distribution: dist.Distribution) -> dict[str, dist.Distribution | list[dist.Distribution]]:
    """Return the attributes of `distribution` that hold distributions, except private helpers such as `Beta`'s."""
    return {
        name: value
        for name, value in vars(distribution).items()
        if (name in _COMPONENT_ATTRIBUTES or not name.startswith("_"))
        and isinstance(value[0] if isinstance(value, list) and value else value, dist.Distribution)
    }


def get_children(distribution: dist.Distribution) -> list[dist.Distribution]:
    """Return the distributions directly inside `distribution`."""
    values = get_child_attributes(distribution).values()
    return [child for value in values for child in (value if isinstance(value, list) else [value])]


def walk_distributions(distribution: dist.Distribution) -> Iterator[dist.Distribution]:
    """Yield `distribution` and every distribution inside it, at any depth."""
    yield distribution
    for child in get_children(distribution):
        yield from walk_distributions(child)


def get_mask(distribution: dist.Distribution) -> Array | bool:
    """Find the elements of `distribution` that contribute to its log probability.

    Returns:
        True if nothing inside `distribution` is masked, or else booleans that broadcast to `distribution.shape()`.
    """
    masks = []
    if isinstance(distribution, dist.MaskedDistribution):
        masks.append(jnp.expand_dims(distribution._mask, range(-distribution.event_dim, 0)))
    for child in get_children(distribution):
        if (child_mask := get_mask(child)) is True:
            continue
        mask = jnp.broadcast_to(child_mask, child.shape())
        if isinstance(distribution, dist.MixtureSameFamily):
            mask = mask.all(distribution.mixture_dim)
        masks.append(mask if is_broadcastable(mask.shape, distribution.shape()) else mask.all())
    return reduce(jnp.logical_and, masks) if masks else True


def has_point_mass(distribution: dist.Distribution) -> bool:
    """Whether a single value can have positive probability under `distribution`."""
    if isinstance(distribution, (dist.Delta, *ZERO_INFLATED)) or distribution.support.is_discrete:
        return True
    mixing = getattr(distribution, "mixing_distribution", None)
    return any(has_point_mass(child) for child in get_children(distribution) if child is not mixing)


def is_discrete(distribution: dist.Distribution) -> bool:
    """Whether every component of `distribution` is discrete. NumPyro checks only the first component of a mixture."""
    base = unwrap_distribution(distribution)
    if isinstance(base, dist.MixtureGeneral) and not all(map(is_discrete, base.component_distributions)):
        return False
    return base.support.is_discrete


def get_support(distribution: dist.Distribution) -> constraints.Constraint:
    """Return the support of one element of `distribution`, or of one vector or matrix if it is constrained jointly.

    NumPyro reports the support of a mixture's first component, and omits 0 from that of a zero-inflated distribution.
    This returns the smallest interval that contains every component.
    """
    base = unwrap_distribution(distribution)
    support = unwrap_constraint(base.support)
    if isinstance(base, OrderStatistics):
        return Increasing(get_support(base.element))
    if isinstance(base, dist.MixtureGeneral) and base._support is None:
        component_supports = [get_support(component) for component in base.component_distributions]
    elif isinstance(base, ZERO_INFLATED) and support.is_discrete:
        component_supports = [get_support(base.base_dist), constraints.integer_interval(0, 0)]
    else:
        return support
    if support.event_dim or all(each is support for each in component_supports):
        return support
    lower_bounds, upper_bounds = zip(*map(get_bounds, component_supports))
    xp = jnp if any(isinstance(bound, jax.Array) for bound in (*lower_bounds, *upper_bounds)) else np
    lower = reduce(xp.minimum, lower_bounds)
    if not support.is_discrete and not any(hasattr(each, "upper_bound") for each in component_supports):
        return constraints.greater_than(lower)
    interval_type = constraints.integer_interval if support.is_discrete else constraints.interval
    return interval_type(lower, reduce(xp.maximum, upper_bounds))
