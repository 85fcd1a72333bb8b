"""Translation of targets of type `model` and `density` into NumPyro models."""

import graphlib
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist

from ddre_cli.config.targets import DensityTarget, ModelTarget, Parameter, Variable
from ddre_cli.errors import BadInput
from ddre_cli.expressions.allowlist import CONSTANTS, RECURSION_HINT
from ddre_cli.expressions.parser import Expression
from ddre_cli.numerics.types import Array
from ddre_cli.targets import thresholds
from ddre_cli.targets.constraints import build_interval, is_broadcastable
from ddre_cli.targets.custom_distributions import CountingMeasure, OrderStatistics
from ddre_cli.targets.model_data import ConditioningValues, ModelData
from ddre_cli.user_code.loader import wrap_user_errors
lazy from ddre_cli.targets.prior_samples import fit_sampled_variables
lazy from ddre_cli.targets.sampled_variables import SampledVariables

type Literals = Mapping[str, Array]  # the traceable literals of each expression

_LOG_DENSITY_KEY = "target.log_density"


@dataclass
class ModelScope:
    """The `Scope` of a model's expressions.

    Attributes:
        data: The data arrays.
        group_labels: The labels along the first axis of each parameter that has `by`.
        values: The parameters sampled so far and the conditioning values. They shadow arrays of the same name.
    """

    data: ModelData
    group_labels: dict[str, list[str]]
    values: dict[str, Array] = field(default_factory=dict)

    def list_names(self) -> Iterable[str]:
        """Return every defined name."""
        return [*self.values, *self.data.names]

    def _is_column(self, name: str) -> bool:
        """Columns match regardless of case, but only an exact match shadows a constant: `E` does not shadow `e`."""
        column = self.data.find_name(name)
        return name not in self.values and column is not None and (column == name or name not in CONSTANTS)

    def get_value(self, name: str) -> Array | float | None:
        """Return the value of `name`, or None if it is undefined. Scalar data is a Python number."""
        if not self._is_column(name):
            return self.values.get(name)
        if (numbers := self.data.get_complete_array(name).numbers) is None:
            raise BadInput(
                f"'{name}' holds text. List its 'levels', compare it with ==, or index a parameter that is 'by' it."
            )
        if numbers.ndim:
            return numbers
        return int(numbers) if numbers % 1 == 0 and abs(numbers) < thresholds.MAX_INTEGER_MAGNITUDE else float(numbers)

    def get_labels(self, name: str) -> np.ndarray | None:
        """Return the cells of the data array `name` as text, or None if `name` is not data."""
        return self.data.get_complete_array(name).labels if self._is_column(name) else None

    def get_group_labels(self, name: str) -> list[str] | None:
        """Return the labels along the first axis of the parameter `name`, or None if it has no `by`."""
        return self.group_labels.get(name)


class ExpressionTarget(ABC):
    """A NumPyro model that evaluates the expressions of a config.

    Args:
        data: The target's data.
        conditioning: The `given` key.
        variable_names: The names of the latent variables.
        expressions: The target's expressions, by name.
        derived: The source of each derived value, by name.

    Attributes:
        literals: The first argument of the model.
        group_labels: The labels along the first axis of each parameter that has `by`.
    """

    def __init__(
        self,
        data: ModelData,
        conditioning: ConditioningValues,
        variable_names: Collection[str],
        expressions: dict[str, Expression],
        derived: Mapping[str, str],
    ) -> None:
        if duplicate_names := set(derived) & {*expressions, *variable_names}:
            raise BadInput(f"target.derived: '{min(duplicate_names)}' is already defined in the target. Rename one.")
        expressions = expressions | {name: Expression(text, f"target.derived.{name}") for name, text in derived.items()}
        self.derived_names = list(derived)
        self.variable_derived_names: set[str] = set()  # those that depend on a latent variable
        self.data = data
        self.conditioning_indices = conditioning.get_column_indices()
        self.expressions = expressions
        self.group_labels: dict[str, list[str]] = {}
        self.literals = {name: expression.literals for name, expression in expressions.items()}
        for name in [*variable_names, *derived]:
            if name in self.conditioning_indices or name in data.names:
                other_use = "given" if name in self.conditioning_indices else "in the data"
                kind = "derived" if name in derived else "a latent variable"
                raise BadInput(f"target: '{name}' is both {kind} and {other_use}. Rename one.")

    def _check_conditioning_is_used(self, observed_names: Iterable[str] = ()) -> None:
        used_names = set(observed_names).union(*(each.referenced_names for each in self.expressions.values()))
        if unused_names := set(self.conditioning_indices) - used_names:
            raise BadInput(f"given: the target never uses '{min(unused_names)}'. Remove it, or check its spelling.")

    def _create_scope(self, y: Array) -> ModelScope:
        values = {name: y[np.asarray(indices)] for name, indices in self.conditioning_indices.items()}
        return ModelScope(self.data, self.group_labels, values)

    def _evaluate_derived(self, name: str, scope: ModelScope, literals: Literals) -> None:
        """Bind the derived value `name`, and report it if it depends on a variable and is not too large."""
        expression = self.expressions[name]
        value = expression.evaluate(scope, literals[name])
        if not (hasattr(value, "dtype") or isinstance(value, int | float)):
            raise BadInput(f"{expression.location}: this must be a number or an array, not {type(value).__name__}.")
        scope.values[name] = value
        grouped_names = sorted(expression.referenced_names & set(self.group_labels))
        label_sets = (self.group_labels[each] for each in grouped_names if not expression.subscripts_name(each))
        if labels := next((each for each in label_sets if np.shape(value)[:1] == (len(each),)), None):
            self.group_labels[name] = labels
        if name in self.variable_derived_names and np.size(value) <= thresholds.MAX_DERIVED_COLUMNS:
            numpyro.deterministic(name, jnp.asarray(value, float))

    def _sort_definitions(self, variable_names: Collection[str]) -> list[str]:
        """Return the variables and the derived values in evaluation order, and set `variable_derived_names`."""
        names = [*variable_names, *self.derived_names]
        dependencies = {
            name: self.expressions[name].referenced_names & set(names) if name in self.expressions else set()
            for name in names
        }
        order = _sort_by_dependencies(dependencies)
        for name in order:
            if name in self.derived_names and dependencies[name] & {*variable_names, *self.variable_derived_names}:
                self.variable_derived_names.add(name)
        return order

    @abstractmethod
    def __call__(self, literals: Literals, y: Array) -> None:
        """Run the model with the expressions' `literals` and the conditioning values `y` [c]."""


def _build_base_measure(name: str, variable: Variable) -> dist.Distribution:
    """Return the counting or Lebesgue measure on the domain of the `variable` called `name`."""
    if variable.values:
        return CountingMeasure(np.array(variable.values), variable.shape)
    lower = None if variable.lower is None else np.nan_to_num(np.array(variable.lower, float), nan=-np.inf)
    upper = None if variable.upper is None else np.nan_to_num(np.array(variable.upper, float), nan=np.inf)
    with wrap_user_errors(f"target.variables.{name}"):
        shape = variable.shape or np.broadcast_shapes(np.shape(lower), np.shape(upper))
        if any(np.broadcast_shapes(shape, np.shape(bound)) != shape for bound in (lower, upper)):
            raise ValueError("'lower' and 'upper' must broadcast to 'shape'")
        if lower is not None and upper is not None and not np.all(lower < upper):
            raise ValueError("'lower' must be less than 'upper'")
    return dist.ImproperUniform(build_interval(lower, upper), shape, ())


class ExpressionDensity(ExpressionTarget):
    """A `target` of type `density`, which takes a row of `conditioning`: one factor over flat variables."""

    def __init__(self, target: DensityTarget, conditioning: ConditioningValues) -> None:
        expression = Expression(target.log_density, _LOG_DENSITY_KEY)
        expressions = {_LOG_DENSITY_KEY: expression}
        super().__init__(ModelData(target.data), conditioning, target.variables, expressions, target.derived or {})
        self.order = self._sort_definitions(target.variables)
        self.variables = target.variables
        self._check_conditioning_is_used()

    def __call__(self, literals: Literals, y: Array) -> None:
        scope = self._create_scope(y)
        for name in self.order:
            if name in self.variables:
                scope.values[name] = numpyro.sample(name, _build_base_measure(name, self.variables[name]))
            else:
                self._evaluate_derived(name, scope, literals)
        value = self.expressions[_LOG_DENSITY_KEY].evaluate(scope, literals[_LOG_DENSITY_KEY])
        if not (hasattr(value, "dtype") or isinstance(value, int | float)) or math.prod(np.shape(value)) != 1:
            actual = f"shape {list(value.shape)}" if hasattr(value, "dtype") else type(value).__name__
            raise BadInput(f"target.log_density: this must be one number, not {actual}. Add its terms with sum(...).")
        numpyro.factor(_LOG_DENSITY_KEY, jnp.sum(jnp.asarray(value, float)))


def _sort_by_dependencies(dependencies: Mapping[str, set[str]]) -> list[str]:
    """Return the names in config order, except that each follows its `dependencies`.

    Saved models depend on this order, since it is the layout of the unconstrained vector.
    """
    try:
        graphlib.TopologicalSorter(dependencies).prepare()
    except graphlib.CycleError as error:
        cycle = " → ".join(error.args[1])
        raise BadInput(f"target: these definitions depend on each other: {cycle}. {RECURSION_HINT}") from None
    order: list[str] = []
    while pending := [name for name in dependencies if name not in order]:
        order.append(next(name for name in pending if dependencies[name] <= set(order)))
    return order


class ExpressionModel(ExpressionTarget):
    """A `target` of type `model`, which takes a row of `conditioning`: priors and likelihoods."""

    def __init__(self, target: ModelTarget, conditioning: ConditioningValues, sampled: SampledVariables | None) -> None:
        expressions = {
            name: Expression(parameter.prior, f"target.parameters.{name}")
            for name, parameter in target.parameters.items()
        }
        expressions |= {name: Expression(text, f"target.observed.{name}") for name, text in target.observed.items()}
        if duplicate_names := set(target.parameters) & set(target.observed):
            raise BadInput(f"target: '{min(duplicate_names)}' is both a parameter and observed. Rename one.")
        data = ModelData(target.data, target.levels, target.drop_missing)
        if sampled is None and target.prior_samples is not None:
            raise TypeError("A target with prior_samples needs their fitted density, from fit_model_prior.")
        sampled_variables = sampled.variables if sampled else ()
        variable_names = [*(variable.name for variable in sampled_variables), *target.parameters]
        super().__init__(data, conditioning, variable_names, expressions, target.derived or {})
        self.target = target
        self.sampled = sampled
        self.group_labels |= {variable.name: list(variable.labels) for variable in sampled_variables if variable.labels}
        self._check_conditioning_is_used(target.observed)
        self.order = self._sort_definitions(variable_names)
        for name, parameter in target.parameters.items():
            if parameter.by:
                numbers, labels = data.get_complete_array(parameter.by, f"parameters.{name}.by")
                _, first_indices = np.unique(labels if numbers is None else numbers, return_index=True)
                self.group_labels[name] = labels.ravel()[first_indices].tolist()

    def _evaluate_distribution(self, name: str, scope: ModelScope, literals: Literals) -> dist.Distribution:
        expression = self.expressions[name]
        distribution = expression.evaluate(scope, literals[name])
        if not isinstance(distribution, dist.Distribution):
            raise BadInput(f"{expression.location}: this must be a distribution, such as Normal(0, 1).")
        return distribution

    def _expand_prior(self, name: str, parameter: Parameter, prior: dist.Distribution) -> dist.Distribution:
        """Apply the `shape`, `by` and `ordered` keys of the `parameter` called `name` to its `prior`."""
        location = self.expressions[name].location
        shape = parameter.shape
        if parameter.by:
            shape = (len(self.group_labels[name]), *(prior.event_shape if shape is None else shape))
        shape = prior.shape() if shape is None else shape
        if parameter.ordered:
            if prior.shape() or len(shape) != 1 or prior.support.is_discrete:
                raise BadInput(
                    f"{location}: 'ordered' requires one continuous prior for all elements, and a shape such as [3]."
                )
            return OrderStatistics(prior, shape[0])
        batch_shape = shape[: max(len(shape) - prior.event_dim, 0)]
        if (*batch_shape, *prior.event_shape) != shape or not is_broadcastable(prior.batch_shape, batch_shape):
            raise BadInput(
                f"{location}: the prior has shape {list(prior.shape())}, "
                f"which does not broadcast to the shape {list(shape)}."
            )
        return prior.expand(batch_shape)

    def _observe_values(self, name: str, likelihood: dist.Distribution, scope: ModelScope) -> None:
        """Add the observed site `name`, with its empty cells masked."""
        location = self.expressions[name].location
        is_conditioning = name in self.conditioning_indices
        values = scope.values[name] if is_conditioning else self.data.get_array(name, "observed").numbers
        if values is None:
            raise BadInput(f"{location}: '{name}' holds text. List its values in order under 'levels'.")
        if not is_broadcastable(likelihood.shape(), values.shape):
            raise BadInput(
                f"{location}: the distribution has shape {list(likelihood.shape())}, "
                f"which broadcasts beyond the data's {list(values.shape)}. Index or sum its vectors."
            )
        likelihood = likelihood.expand(values.shape[: values.ndim - likelihood.event_dim])
        if not is_conditioning and (is_empty := np.isnan(values)).any():
            if is_empty.all():
                raise BadInput(f"{location}: '{name}' has only empty cells.")
            if likelihood.event_dim:
                raise BadInput(f"{location}: '{name}' has empty cells, which a joint distribution cannot skip.")
            values = np.where(is_empty, values[~is_empty][0], values)
            likelihood = likelihood.mask(~is_empty)
        numpyro.sample(name, likelihood, obs=values)

    def __call__(self, literals: Literals, y: Array) -> None:
        scope = self._create_scope(y)
        if self.sampled:
            scope.values |= self.sampled.add_sites()
        for name in self.order:
            if name in self.target.parameters:
                prior = self._evaluate_distribution(name, scope, literals)
                scope.values[name] = numpyro.sample(name, self._expand_prior(name, self.target.parameters[name], prior))
            elif name in self.derived_names:
                self._evaluate_derived(name, scope, literals)
        for name in self.target.observed:
            self._observe_values(name, self._evaluate_distribution(name, scope, literals), scope)


def fit_model_prior(rng: np.random.Generator, target: ModelTarget) -> SampledVariables:
    """Estimate the density of the `prior_samples` of `target` with `rng`. See `fit_sampled_variables`."""
    derived = target.derived or {}
    texts = [*(each.prior for each in target.parameters.values()), *derived.values(), *target.observed.values()]
    used_names = set().union(*(Expression(text, "target").referenced_names for text in texts))
    return fit_sampled_variables(
        rng, target.prior_samples, used_names, {*derived, *target.parameters, *target.observed}
    )


def build_model(
    target: ModelTarget | DensityTarget, conditioning: ConditioningValues, sampled: SampledVariables | None = None
) -> ExpressionTarget:
    """Return the NumPyro model of `target` and its `sampled` variables, which takes one row of `conditioning`.

    Raises:
        BadInput: If an expression is invalid, or the names of the variables, data and conditioning values conflict.
    """
    if isinstance(target, ModelTarget):
        return ExpressionModel(target, conditioning, sampled)
    return ExpressionDensity(target, conditioning)
