"""Supports of variables, and the transforms onto them from unconstrained space."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to, constraints, transforms

from ddre_cli.numerics.types import Array
from ddre_cli.storage import format_v1
from ddre_cli.targets.constraint_specs import ConstraintSpec, IncreasingSpec, IntervalSpec, NamedSpec
from ddre_cli.targets.log_space import compute_log_simplex

type Bound = Array | float

_BOUND_ATTRIBUTES = ("lower_bound", "upper_bound")


class Increasing(constraints.Constraint):
    """Increasing vectors whose elements satisfy the constraint `element`."""

    def __init__(self, element: constraints.Constraint) -> None:
        self.element = element

    @property
    def event_dim(self) -> int:
        return 1

    def __call__(self, x: Array) -> Array:
        return jnp.all(jnp.diff(x) >= 0, axis=-1) & jnp.all(self.element(x), axis=-1)

    def tree_flatten(self) -> tuple:
        return (self.element,), (("element",), {})


@biject_to.register(Increasing)
def _build_increasing_transform(support: Increasing) -> transforms.Transform:
    element = _drop_infinite_bounds(support.element)
    steps = [transforms.OrderedTransform()]
    if hasattr(element, "upper_bound") and not hasattr(element, "lower_bound"):  # its transform is decreasing
        steps.append(transforms.IndependentTransform(transforms.AffineTransform(0.0, -1.0), 1))
    return transforms.ComposeTransform([*steps, transforms.IndependentTransform(build_transform(element), 1)])


def build_interval(lower: Bound | None, upper: Bound | None) -> constraints.Constraint:
    """Return the constraint to values between `lower` and `upper`. None is no bound."""
    if lower is None:
        return constraints.real if upper is None else constraints.less_than(upper)
    return constraints.greater_than(lower) if upper is None else constraints.interval(lower, upper)


def unwrap_constraint(support: constraints.Constraint) -> constraints.Constraint:
    """Return the elementary constraint of `support`, without the `independent` wrappers that regroup its axes."""
    return unwrap_constraint(support.base_constraint) if hasattr(support, "base_constraint") else support


def is_broadcastable(shape: tuple[int, ...], target_shape: tuple[int, ...]) -> bool:
    """Whether an array of `shape` broadcasts to `target_shape` without enlarging it."""
    size_pairs = zip(shape[::-1], target_shape[::-1])
    return len(shape) <= len(target_shape) and all(size in (1, target_size) for size, target_size in size_pairs)


def is_bounded(support: constraints.Constraint) -> bool:
    """Whether an elementary `support` declares a lower or an upper bound."""
    return any(hasattr(support, name) for name in _BOUND_ATTRIBUTES)


def get_bounds(support: constraints.Constraint) -> tuple[Bound, Bound]:
    """Return the lower and upper bound of an elementary `support`, each infinite if it has none."""
    if support is constraints.boolean:
        return 0, 1
    return getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)


def _drop_infinite_bounds(support: constraints.Constraint) -> constraints.Constraint:
    """Remove each bound of `support` that is concrete and infinite in every element."""
    bounds = [getattr(support, name, None) for name in _BOUND_ATTRIBUTES]
    is_infinite = [not isinstance(bound, jax.core.Tracer | None) and np.isinf(bound).all() for bound in bounds]
    if not any(is_infinite):
        return support
    return build_interval(*(None if is_dropped else bound for bound, is_dropped in zip(bounds, is_infinite)))


def _has_finite_bounds(support: constraints.Constraint) -> bool:
    """Whether every bound that `support` declares is concrete and finite."""
    bounds = [getattr(support, name, 0) for name in _BOUND_ATTRIBUTES]
    return all(not isinstance(bound, jax.core.Tracer) and np.isfinite(bound).all() for bound in bounds)


class _IntervalTransform(transforms.Transform):
    """Elementwise, NumPyro's transform for an interval, a half-line or the real line, whichever the bounds describe."""

    def __init__(self, lower: Bound, upper: Bound) -> None:
        self.lower = lower
        self.upper = upper

    def _evaluate_by_case(self, evaluate: Callable[[transforms.Transform], Array]) -> Array:
        has_lower = ~jnp.isneginf(self.lower)
        has_upper = ~jnp.isposinf(self.upper)
        lower = jnp.where(has_lower, self.lower, 0.0)
        upper = jnp.where(has_upper, self.upper, lower + 1.0)
        cases = (
            (has_lower & has_upper, build_interval(lower, upper)),
            (has_lower & ~has_upper, build_interval(lower, None)),
            (~has_lower & has_upper, build_interval(None, upper)),
            (~has_lower & ~has_upper, constraints.real),
        )
        terms = (jnp.where(is_case, evaluate(biject_to(support)), 0) for is_case, support in cases)
        return reduce(jnp.add, terms)

    def __call__(self, x: Array) -> Array:
        return self._evaluate_by_case(lambda transform: transform(x))

    def _inverse(self, y: Array) -> Array:
        return self._evaluate_by_case(lambda transform: transform.inv(y))

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: Any = None) -> Array:
        return self._evaluate_by_case(lambda transform: transform.log_abs_det_jacobian(x, y))

    def tree_flatten(self) -> tuple:
        return (self.lower, self.upper), (("lower", "upper"), {})


class _SimplexTransform(transforms.StickBreakingTransform):
    """Stick breaking in log space. NumPyro's product of `1 - z` loses the coordinates that follow a large one."""

    def __call__(self, x: Array) -> Array:
        return jnp.exp(compute_log_simplex(x))

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: Any = None) -> Array:
        return jnp.sum(compute_log_simplex(x), axis=-1)


def build_transform(support: constraints.Constraint) -> transforms.Transform:
    """Return `biject_to(support)` for an elementary `support`, extended to infinite bounds."""
    if support is constraints.simplex:
        return _SimplexTransform()
    support = _drop_infinite_bounds(support)
    return biject_to(support) if _has_finite_bounds(support) else _IntervalTransform(*get_bounds(support))


def describe_constraint(support: constraints.Constraint) -> ConstraintSpec | None:
    """Return the spec of `support`, or None if it depends on another variable or has no stored form."""
    support = _drop_infinite_bounds(unwrap_constraint(support))
    if isinstance(support, Increasing):
        element = describe_constraint(support.element)
        return None if element is None else IncreasingSpec(element)
    for name in format_v1.CONSTRAINT_NAMES:
        if support is getattr(constraints, name):
            return NamedSpec(name)
    if not (is_bounded(support) and _has_finite_bounds(support)):
        return None
    bounds = (getattr(support, name, None) for name in _BOUND_ATTRIBUTES)
    return IntervalSpec(*(None if bound is None else np.asarray(bound, float) for bound in bounds))


def build_constraint(spec: ConstraintSpec) -> constraints.Constraint:
    """Return the constraint that `spec` describes. This inverts `describe_constraint`."""
    match spec:
        case IncreasingSpec(element):
            return Increasing(build_constraint(element))
        case NamedSpec(name):
            return getattr(constraints, name)
        case IntervalSpec(lower, upper):
            return build_interval(lower, upper)
