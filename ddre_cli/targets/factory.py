"""Construction of a `Problem`, a log density and its variables, from each type of target."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from ddre_cli.config import distributions as configs
from ddre_cli.config.targets import DensityTarget, ModelTarget, NumPyroTarget, PythonTarget, Target, UaiTarget
from ddre_cli.errors import BadInput
from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.numerics.types import Array, PyTree
from ddre_cli.targets import thresholds
from ddre_cli.targets.constraint_specs import IntervalSpec, VariableSpec
from ddre_cli.targets.distributions import BuiltIn, Uniform, build_distribution
from ddre_cli.targets.model_data import ConditioningValues, ModelData, read_conditioning_values
from ddre_cli.targets.observations import ComparisonMetrics
from ddre_cli.targets.python_function import build_function_density, scale_initial_noise
from ddre_cli.targets.variables import Variables, list_element_names
from ddre_cli.user_code.loader import load_function, wrap_user_errors
lazy from ddre_cli.targets.model_builder import build_model
lazy from ddre_cli.targets.numpyro_adapter import ModelSites
lazy from ddre_cli.targets.sampled_variables import SampledVariables
lazy from ddre_cli.targets.tracing import Model

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Problem:
    """A target, in the form that the estimators take.

    Attributes:
        density: The log density over unconstrained vectors.
        variables: The map from those vectors to the user's variables.
        true_log_z: Known for a built-in distribution. It is reported beside the estimate, and no estimator reads it.
        sites: The sample sites, for a target that is a NumPyro model.
        constants: The first argument of the methods of `sites`.
        comparison_metrics: The metrics that decide whether a Bayes factor between two runs is valid.
        sampled_variables: The variables whose prior was estimated from `prior_samples`. They come first.
    """

    density: LogDensity
    variables: Variables
    true_log_z: float | None = None
    sites: ModelSites | None = None
    constants: PyTree = ()
    comparison_metrics: ComparisonMetrics = field(default_factory=lambda: ComparisonMetrics())
    sampled_variables: SampledVariables | None = None


class BoundModel(NamedTuple):
    """A NumPyro model with its data bound."""

    function: Model
    constants: PyTree  # the first argument of `function`
    location: object  # the config key or function reference that error messages name
    group_labels: Mapping[str, list[str]] = frozendict()  # along the first axis of each parameter that has `by`


def _evaluate_builtin(distribution: BuiltIn, u: Array, y: Array) -> Array:
    return distribution.log_density(u)


def _constrain_to_box(box: Uniform, u: Array, y: Array, uniform: Array) -> Array:
    return box.low + (box.high - box.low) * jax.nn.sigmoid(u)


def _evaluate_logistic(u: Array, y: Array) -> Array:
    """Return the log density of any uniform distribution in unconstrained space."""
    return jnp.sum(jax.nn.log_sigmoid(u) + jax.nn.log_sigmoid(-u))


def _build_builtin_problem(config: configs.BuiltIn) -> Problem:
    distribution = build_distribution(config)
    dim = config.dimension
    names = list_element_names("x", [dim])
    initializer = Partial(scale_initial_noise)
    if isinstance(distribution, Uniform):
        specs = [VariableSpec((dim,), IntervalSpec(distribution.low, distribution.high))]
        density = LogDensity.create(Partial(_evaluate_logistic), initializer, np.zeros(dim, bool))
        return Problem(density, Variables(names, Partial(_constrain_to_box, distribution), specs), true_log_z=0.0)
    density = LogDensity.create(Partial(_evaluate_builtin, distribution), initializer, np.ones(dim, bool))
    return Problem(density, Variables(names, specs=[]), true_log_z=0.0)


def build_function_problem(
    function: Callable[[Array], Array], dim: int, location: object, box: IntervalSpec | None = None
) -> Problem:
    """Build the problem of a log density that is a Python function.

    Args:
        function: Maps a vector [dim] to one number.
        dim: The dimension.
        location: The function reference or parameter that error messages name.
        box: The finite bounds [dim] of the vector, or None for no bounds.

    Returns:
        A problem whose variables are the vector's elements.

    Raises:
        BadInput: If `function` raises, or does not return one number.
    """
    variables = Variables.from_specs(list_element_names("x", [dim]), [VariableSpec((dim,), box)] if box else [])
    return Problem(build_function_density(function, dim, box, location), variables)


def _build_model_problem(model: BoundModel, conditioning: ConditioningValues) -> Problem:
    y = conditioning.rows[0]
    constants = model.constants
    with wrap_user_errors(model.location):
        sites = ModelSites(model.function, constants, y)
        if not sites.shapes:
            raise BadInput(f"{model.location}: the model samples no unobserved variable.")
        log_density = Partial(jax.jit(sites.compute_log_density), constants)
        initializer = Partial(sites.compute_initial_point, constants)
        density = LogDensity.create(log_density, initializer, sites.find_unscaled_coordinates(), y)
    logger.info(
        "Model: %d continuous dimensions, %d discrete states, %d observed sites, %s prior",
        sites.continuous_size,
        len(sites.states),
        len(sites.observed),
        "proper" if sites.has_proper_prior else "improper",
    )
    names = [
        element_name
        for name, shape in sites.shapes.items()
        for element_name in list_element_names(name, shape, model.group_labels.get(name))
    ]
    constrain_point = Partial(sites.constrain_point, constants)
    variables = Variables(names, constrain_point, sites.describe_variables(), density.batch_size)
    metrics = ComparisonMetrics(
        proper_prior=sites.has_proper_prior, observations=sites.summarize_observations(constants, y)
    )
    is_comparable = sites.observed and not conditioning.columns
    return Problem(density, variables, None, sites, constants, metrics if is_comparable else {})


def _bind_arguments(function: Callable[..., object], arguments: Mapping[str, Any], location: object) -> BoundModel:
    return BoundModel(lambda constants, y: function(**arguments), (), location)


def build_numpyro_problem(function: Callable[..., object], arguments: Mapping[str, Any], location: object) -> Problem:
    """Build the problem of a NumPyro model.

    Args:
        function: The model.
        arguments: Its keyword arguments.
        location: The function reference or parameter that error messages name.

    Returns:
        A problem whose variables are the model's latent and deterministic sites.

    Raises:
        BadInput: If the model raises, or has a site that can be neither integrated nor summed.
    """
    return _build_model_problem(_bind_arguments(function, arguments, location), read_conditioning_values(None))


def _convert_to_arguments(data: ModelData) -> dict[str, Any]:
    """Return `data` as keyword arguments. Integral arrays get an integer dtype, since a model may index with them."""
    arguments = {}
    for name in data.names:
        numbers, labels = data.get_array(name, "data")
        if numbers is None:
            array = labels
        else:
            is_integer = np.all((numbers % 1 == 0) & (abs(numbers) < thresholds.MAX_INTEGER_MAGNITUDE))
            array = numbers.astype(int if is_integer else float)
        arguments[name] = array if array.ndim else array.item()
    return arguments


def bind_model(
    target: ModelTarget | DensityTarget | NumPyroTarget,
    conditioning: ConditioningValues,
    sampled: SampledVariables | None = None,
) -> BoundModel:
    """Return the NumPyro model of `target` and its `sampled` variables, which takes one row of `conditioning`."""
    if isinstance(target, NumPyroTarget):
        function = load_function(target.function)
        return _bind_arguments(function, _convert_to_arguments(ModelData(target.data)), target.function)
    model = build_model(target, conditioning, sampled)
    return BoundModel(model, model.literals, "target", model.group_labels)


def build_problem(target: Target, conditioning: ConditioningValues, sampled: SampledVariables | None = None) -> Problem:
    """Build the problem of a config's target.

    Args:
        target: The validated `target` key.
        conditioning: The rows of the `given` key, which only the types `model` and `density` use.
        sampled: The result of `fit_model_prior`, if the target has `prior_samples`.

    Returns:
        The problem, conditioned on the first row.

    Raises:
        BadInput: If the target, its data or its code is invalid.
    """
    match target:
        case ModelTarget() | DensityTarget():
            problem = _build_model_problem(bind_model(target, conditioning, sampled), conditioning)
            return replace(problem, sampled_variables=sampled)
        case NumPyroTarget():
            return _build_model_problem(bind_model(target, conditioning), read_conditioning_values(None))
        case PythonTarget():
            bounds = (np.broadcast_to(np.array(bound), target.dim) for bound in (target.lower, target.upper))
            box = None if target.lower is None else IntervalSpec(*bounds)
            return build_function_problem(load_function(target.function), target.dim, target.function, box)
        case UaiTarget():
            raise TypeError("A target of type uai has no continuous density; read it with targets.uai.read_uai.")
    return _build_builtin_problem(target)
