"""`log_prob` with NumPyro's support and argument checks applied at every level of a nested distribution.

NumPyro's own validation is unusable in a sampler: it skips traced arguments, and rejects observations on the boundary
of a support, such as 0 under an Exponential. A NaN passes every check here, so that it reaches the caller.
"""

import copy
import logging
import operator
from functools import partial, reduce
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import constraints

from ddre_cli.numerics.types import Array
from ddre_cli.targets.constraints import get_bounds, is_bounded, is_broadcastable, unwrap_constraint
from ddre_cli.targets.log_space import STABLE_LOG_PROBS
from ddre_cli.targets.nesting import SHAPE_WRAPPERS, ZERO_INFLATED, get_child_attributes, get_children

logger = logging.getLogger(__name__)

type Flags = Array | Literal[False]  # booleans, or False if none can be true

# The support of these types is that of their children, or does not describe their values.
_WITHOUT_OWN_SUPPORT = (
    *SHAPE_WRAPPERS,
    *ZERO_INFLATED,
    dist.MixtureSameFamily,
    dist.IntervalCensoredDistribution,
    dist.Unit,
)


def _simplify_flags(flags: Array) -> Flags:
    """Return False if `flags` is concrete and all false, so that a check that always passes compiles to nothing."""
    return flags if isinstance(flags, jax.core.Tracer) or np.any(flags) else False


def _combine_flags(flags: list[Flags]) -> Flags:
    """Return the elementwise logical or of `flags`."""
    arrays = [each for each in flags if each is not False]
    return reduce(operator.or_, arrays) if arrays else False


def _reduce_flags(flags: Flags, axis_count: int) -> Flags:
    """Return the logical or of `flags` over the last `axis_count` axes."""
    if flags is False or axis_count <= 0:
        return flags
    return jnp.any(flags, axis=tuple(range(-min(axis_count, jnp.ndim(flags)), 0)))


def _find_violations(constraint: constraints.Constraint, value: Array, *, is_closed: bool) -> Flags:
    """Flag where `value` violates an elementary `constraint`. `is_closed` admits the boundary of an open interval.

    Constraints on matrices are not checked, since that would cost a factorization.
    """
    value = value if isinstance(value, jax.Array) else np.asarray(value)
    if is_closed and is_bounded(constraint) and not constraint.is_discrete:
        lower, upper = get_bounds(constraint)
        return _simplify_flags((value < lower) | (value > upper))
    if not (
        is_bounded(constraint)
        or constraint.is_discrete
        or constraint is constraints.simplex
        or constraint is constraints.ordered_vector
    ):
        return False
    is_violated = ~constraint(value)
    event_axes = tuple(range(-constraint.event_dim, 0))
    if isinstance(constraint, constraints.multinomial):
        is_violated |= (value % 1 != 0).any(event_axes)
    is_defined = (value == value).all(event_axes)  # not NaN; `jnp.isnan` would trace a concrete `value`
    return _simplify_flags(is_violated & is_defined)


def find_invalid_arguments(distribution: dist.Distribution) -> Flags:
    """Flag where an argument of `distribution`, or of a distribution inside it, violates its constraint.

    Returns:
        False if no argument can be invalid, or else booleans that broadcast to `distribution.batch_shape`.
    """
    flags: list[Flags] = []
    for name, constraint in distribution.arg_constraints.items():
        # NegativeBinomial2 and BetaProportion keep their `mean` argument as a property.
        value = distribution.mean if name == "mean" else vars(distribution).get(name)
        is_numeric = isinstance(value, jax.Array | np.ndarray | np.number | int | float)
        if is_numeric and not constraints.is_dependent(constraint):
            element = unwrap_constraint(constraint)
            violations = _find_violations(element, value, is_closed=name == "mean")
            flags.append(_reduce_flags(violations, constraint.event_dim - element.event_dim))
    for child in get_children(distribution):
        if (invalid := find_invalid_arguments(child)) is not False:
            is_component = child is getattr(distribution, "component_distribution", None)
            axis_count = 1 if is_component else len(child.batch_shape) - len(distribution.batch_shape)
            flags.append(_reduce_flags(jnp.broadcast_to(invalid, child.batch_shape), axis_count))
    invalid = _combine_flags(
        [
            each if each is False or is_broadcastable(each.shape, distribution.batch_shape) else each.any()
            for each in flags
        ]
    )
    if isinstance(distribution, dist.MaskedDistribution) and invalid is not False:
        return invalid & distribution._mask
    return invalid


def _find_outside_support(distribution: dist.Distribution, value: Array) -> Flags:
    """Flag where `value` is outside the support of `distribution`. The flags broadcast to the log probability."""
    flags = []
    if type(distribution) is dist.TransformedDistribution:
        event_dim = distribution.event_dim
        for transform in reversed(distribution.transforms):
            codomain = unwrap_constraint(transform.codomain)
            violations = _find_violations(codomain, value, is_closed=False)
            flags.append(_reduce_flags(violations, event_dim - codomain.event_dim))
            event_dim += transform.domain.event_dim - transform.codomain.event_dim
            value = transform.inv(value)
        return _combine_flags(flags)
    if isinstance(distribution, _WITHOUT_OWN_SUPPORT) or (
        isinstance(distribution, dist.MixtureGeneral) and distribution._support is None
    ):
        return False
    support = unwrap_constraint(distribution.support)
    # These take log(value), which makes NaN of the boundary. Their density tends to 0 there.
    is_open = isinstance(distribution, dist.LogNormal | dist.InverseGamma | dist.Levy)
    violations = _find_violations(support, value, is_closed=not is_open)
    return _reduce_flags(violations, distribution.event_dim - support.event_dim)


def _get_feasible_value(distribution: dist.Distribution, value: Array) -> Array:
    """Return a value in the support, to evaluate instead of `value` so that no NaN enters a mixture's gradient."""
    try:
        if type(distribution) is dist.TransformedDistribution:
            base = distribution.base_dist
            feasible = base.support.feasible_like(jnp.zeros(base.shape()))
            return jax.lax.stop_gradient(reduce(lambda x, transform: transform(x), distribution.transforms, feasible))
        shape = np.broadcast_shapes(np.shape(value), distribution.shape())
        return jax.lax.stop_gradient(distribution.support.feasible_like(jnp.zeros(shape)))
    except NotImplementedError:
        logger.info("Fallback: %s has no feasible value, so its gradient may be NaN", type(distribution).__name__)
        return value


def _evaluate_on_support(
    distribution: dist.Distribution, is_nested: bool, value: Array, intermediates: object = None
) -> Array:
    """Return the log probability of `value`, or -inf off the support. `is_nested` also keeps its gradient finite."""
    outside = _find_outside_support(distribution, value)
    if is_nested and outside is not False:
        is_replaced = jnp.expand_dims(outside, range(-distribution.event_dim, 0))
        value = jnp.where(is_replaced, _get_feasible_value(distribution, value), value)
    if formula := STABLE_LOG_PROBS.get(type(distribution)):
        log_probs = formula(distribution, jnp.asarray(value, float))
    else:
        is_index = not get_children(distribution) and distribution.support.is_discrete
        log_probs = distribution.log_prob(jnp.asarray(value).astype(int) if is_index else value)
    return log_probs if outside is False else jnp.where(outside, -np.inf, log_probs)


def _restrict_to_support(distribution: dist.Distribution, *, is_nested: bool) -> dist.Distribution:
    """Copy `distribution` so that its `log_prob`, and that of each distribution inside it, is -inf off its support."""
    parent = copy.copy(distribution)
    parent._validate_args = False
    restrict_child = partial(_restrict_to_support, is_nested=is_nested or not isinstance(distribution, SHAPE_WRAPPERS))
    for name, child in get_child_attributes(distribution).items():
        setattr(parent, name, list(map(restrict_child, child)) if isinstance(child, list) else restrict_child(child))
    restricted = copy.copy(parent)
    restricted.log_prob = partial(_evaluate_on_support, parent, is_nested)
    return restricted


def reject_invalid_arguments(distribution: dist.Distribution, log_probs: Array) -> Array:
    """Return the `log_probs` of `distribution`, with -inf wherever an argument is invalid."""
    invalid = find_invalid_arguments(distribution)
    return log_probs if invalid is False else jnp.where(invalid, -np.inf, log_probs)


def compute_log_probability(distribution: dist.Distribution, value: Array) -> Array:
    """Evaluate `distribution.log_prob(value)`, with -inf for a value outside the support or an invalid argument.

    Args:
        distribution: Any NumPyro distribution.
        value: Broadcastable with `distribution.shape()`.

    Returns:
        The log probabilities, with the broadcast batch shape. Masked elements are 0.
    """
    log_probs = jnp.asarray(_restrict_to_support(distribution, is_nested=False).log_prob(value))
    return reject_invalid_arguments(distribution, log_probs)
