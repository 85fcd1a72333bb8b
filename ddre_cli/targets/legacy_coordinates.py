"""Decoding of a q that version 0.2.0 fitted, whose coordinates differ from those of `ModelSites`.

That version read only the outermost distribution of a site. A mixture had the support of its first component, a `Delta`
took a coordinate, and a discrete site with `obs_mask` was enumerated in every element. Discrete variables were sampled
from a conditional distribution that did not check nested supports. Saved draws depend on all of this, so it is frozen.
"""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from numpyro import distributions as dist
from numpyro.distributions import constraints

from ddre_cli import limits
from ddre_cli.config.targets import DensityTarget, ModelTarget, NumPyroTarget, Target
from ddre_cli.limits import enforce_limit
from ddre_cli.numerics.types import Array, PyTree
from ddre_cli.targets import thresholds
from ddre_cli.targets.constraints import get_bounds, is_bounded, unwrap_constraint
from ddre_cli.targets.custom_distributions import CountingMeasure
from ddre_cli.targets.enumeration import cast_discrete_value, list_integer_range, select_state
from ddre_cli.targets.factory import bind_model
from ddre_cli.targets.model_data import ConditioningValues
from ddre_cli.targets.nesting import SHAPE_WRAPPERS, unwrap_distribution
from ddre_cli.targets.tracing import Model, Site, disable_validation, is_factor, trace_model
from ddre_cli.targets.variables import Variables
from ddre_cli.user_code.loader import wrap_user_errors


def _is_in_support(support: constraints.Constraint, value: Array | float) -> Array | bool:
    """Whether `value` is in the closure of `support`. Constraints on matrices are not checked."""
    support = unwrap_constraint(support)
    if not is_bounded(support):
        is_checked = support.is_discrete or support is constraints.simplex or support is constraints.ordered_vector
        return support(value) if is_checked else True
    lower, upper = get_bounds(support)
    is_inside = (value >= lower) & (value <= upper)
    return is_inside & (value % 1 == 0) if support.is_discrete else is_inside


def _compute_log_probability(distribution: dist.Distribution, value: Array, *, is_value_checked: bool) -> Array:
    """Return `distribution.log_prob(value)`, with -inf where the outermost distribution's constraints are violated."""
    if isinstance(distribution, SHAPE_WRAPPERS):
        log_probs = _compute_log_probability(distribution.base_dist, value, is_value_checked=is_value_checked)
        if isinstance(distribution, dist.MaskedDistribution):
            return jnp.where(distribution._mask, log_probs, 0)
        if isinstance(distribution, dist.Independent):
            return log_probs.sum(tuple(range(-distribution.reinterpreted_batch_ndims, 0)))
        return jnp.broadcast_to(log_probs, np.broadcast_shapes(log_probs.shape, distribution.batch_shape))
    log_probs = jnp.asarray(distribution.log_prob(cast_discrete_value(distribution, jnp.asarray(value))))
    checks = [(constraint, vars(distribution).get(name)) for name, constraint in distribution.arg_constraints.items()]
    for constraint, operand in [*checks, (distribution.support, value if is_value_checked else None)]:
        if isinstance(operand, jax.Array | np.ndarray | int | float) and not constraints.is_dependent(constraint):
            is_valid = _is_in_support(constraint, operand)
            regrouped_axis_count = constraint.event_dim - unwrap_constraint(constraint).event_dim
            axis_count = min(max(regrouped_axis_count, jnp.ndim(is_valid) - log_probs.ndim), jnp.ndim(is_valid))
            log_probs = jnp.where(jnp.all(is_valid, axis=tuple(range(-axis_count, 0))), log_probs, -np.inf)
    return log_probs


class _LegacyDecoder:
    """The layout that version 0.2.0 gave the latent sites of `model`, when called with `constants` and `y`."""

    def __init__(self, model: Model, constants: PyTree, y: np.ndarray) -> None:
        self.model = model
        self.coordinate_slices: dict[str, slice] = {}
        self.state_slices: dict[str, slice] = {}
        self.continuous_size = 0
        self.domains: list[np.ndarray] = []
        jax.eval_shape(self._discover_sites, constants, y)
        state_count = math.prod(map(len, self.domains))
        enforce_limit(
            state_count, limits.MAX_DISCRETE_STATES, "the saved model's discrete states", "Run the job again."
        )
        self.states = np.array(list(itertools.product(*self.domains)), float)

    @disable_validation()
    def _discover_sites(self, constants: PyTree, y: Array) -> None:
        def add_site(site: Site, prior: dist.Distribution) -> Array:
            name = site["name"]
            base = unwrap_distribution(prior)
            if isinstance(base, CountingMeasure):
                domain = base.values
            elif prior.support.is_discrete:
                domain = list_integer_range(name, *get_bounds(unwrap_constraint(prior.support)))
            else:
                transform = dist.biject_to(prior.support)
                shape = transform.inverse_shape(prior.shape())
                self.coordinate_slices[name] = slice(self.continuous_size, self.continuous_size + math.prod(shape))
                self.continuous_size += math.prod(shape)
                return transform(jnp.zeros(shape))
            element_count = math.prod(prior.shape())
            self.state_slices[name] = slice(len(self.domains), len(self.domains) + element_count)
            self.domains += [domain] * element_count
            return cast_discrete_value(prior, np.full(prior.shape(), domain[0], float))

        trace_model(self.model, constants, y, add_site)

    @disable_validation()
    def _evaluate_state(self, constants: PyTree, u: Array, y: Array, state: Array) -> tuple[Array, Array]:
        """Return the log density and the flattened variables."""
        terms = []
        values = []

        def get_value(site: Site, prior: dist.Distribution) -> Array:
            if site["name"] in self.state_slices:
                value = cast_discrete_value(prior, state[self.state_slices[site["name"]]].reshape(prior.shape()))
            else:
                transform = dist.biject_to(prior.support)
                coordinates = u[self.coordinate_slices[site["name"]]].reshape(transform.inverse_shape(prior.shape()))
                value = transform(coordinates)
                terms.append(transform.log_abs_det_jacobian(coordinates, value))
            values.append(value)
            return value

        for name, site in trace_model(self.model, constants, y, get_value).items():
            if site["type"] == "deterministic":
                values.append(site["value"])
            elif site["type"] == "sample":
                is_value_checked = name not in self.coordinate_slices and not is_factor(site)
                log_probs = _compute_log_probability(site["fn"], site["value"], is_value_checked=is_value_checked)
                terms.append(log_probs if site["scale"] is None else site["scale"] * log_probs)
        log_density = sum(map(jnp.sum, terms), jnp.zeros(()))
        return log_density, jnp.concat([jnp.ravel(value).astype(float) for value in values])

    def constrain_point(self, constants: PyTree, u: Array, y: Array, uniform: Array) -> Array:
        """Return the variables for `constants`, `u`, `y` and `uniform`, as `ModelSites.constrain_point` does."""
        log_densities, values = jax.vmap(lambda state: self._evaluate_state(constants, u, y, state))(self.states)
        return values[select_state(log_densities, uniform)]


def build_legacy_variables(target: Target, conditioning: ConditioningValues, names: list[str]) -> Variables:
    """Rebuild the variables of a saved model in the coordinates of version 0.2.0.

    Args:
        target: The saved target.
        conditioning: The saved `given` rows.
        names: The saved name of each scalar.

    Returns:
        The variables, which have no specs.

    Raises:
        BadInput: If the model raises.
        TypeError: If `target` is not a model, which only a damaged file has.
    """
    if not isinstance(target, ModelTarget | DensityTarget | NumPyroTarget):
        raise TypeError(f"a target of type {target.type} has no sites")
    model = bind_model(target, conditioning)
    with wrap_user_errors(model.location):
        decoder = _LegacyDecoder(model.function, model.constants, conditioning.rows[0])
    return Variables(names, Partial(decoder.constrain_point, model.constants), None, thresholds.LEGACY_BATCH_SIZE)
