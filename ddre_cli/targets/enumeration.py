"""The joint states of a model's discrete variables, over which its density is summed."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from ddre_cli import limits
from ddre_cli.errors import BadInput
from ddre_cli.limits import enforce_limit
from ddre_cli.numerics.types import Array
from ddre_cli.targets import thresholds
from ddre_cli.targets.constraints import Bound, get_bounds
from ddre_cli.targets.custom_distributions import CountingMeasure
from ddre_cli.targets.nesting import get_support, is_discrete, unwrap_distribution


def is_enumerated(prior: dist.Distribution) -> bool:
    """Whether a variable with this `prior` is summed over."""
    return is_discrete(prior) or isinstance(unwrap_distribution(prior), CountingMeasure)


def cast_discrete_value(prior: dist.Distribution, value: Array) -> Array:
    """Return `value` with an integer dtype if the support of `prior` is a set of integers."""
    return value.astype(int) if prior.support.is_discrete else value


def select_state(log_densities: Array, uniform: Array) -> Array:
    """Return the index of the state at the quantile `uniform` of the unnormalized `log_densities`. NaN has no mass."""
    probabilities = jax.nn.softmax(jnp.where(jnp.isnan(log_densities), -np.inf, log_densities))
    return jnp.sum(jnp.cumsum(probabilities)[:-1] < uniform)


def list_integer_range(name: str, lower: Bound, upper: Bound) -> np.ndarray:
    """List the values of a discrete variable.

    Args:
        name: The variable's name, for the error message.
        lower: The lower bound of each element.
        upper: The upper bound of each element.

    Returns:
        The integers from the least of `lower` to the greatest of `upper`, truncated above the limit on values.

    Raises:
        BadInput: If the range is infinite or empty.
    """
    first = np.ceil(np.min(lower))
    last = np.floor(np.max(upper))
    if not -np.inf < first <= last < np.inf:
        raise BadInput(
            f"target: '{name}' is discrete with no fixed, finite set of values, "
            "so it cannot be summed. Bound it, as with DiscreteUniform."
        )
    return np.arange(first, min(last, first + thresholds.MAX_RANGE_LENGTH) + 1.0)


class StateSpace:
    """The values that each element of each discrete variable can take. A state has one value for each element.

    Attributes:
        slices: The indices of each variable in a state.
        domains: The values of each element, or None until `set_domain` supplies them.
    """

    def __init__(self) -> None:
        self.slices: dict[str, slice] = {}
        self.domains: list[np.ndarray | None] = []

    def add_variable(self, name: str, prior: dist.Distribution, element_count: int) -> None:
        """Append a variable to the state.

        Args:
            name: Its name.
            prior: Its prior. If a bound is traced, the domain remains unknown.
            element_count: Its size.
        """
        support = get_support(prior)
        bounds = (-np.inf, np.inf) if support.event_dim else get_bounds(support)
        domain: np.ndarray | None
        if isinstance(base := unwrap_distribution(prior), CountingMeasure):
            domain = base.values
        elif any(isinstance(bound, jax.core.Tracer) for bound in bounds):
            domain = None
        else:
            domain = list_integer_range(name, *bounds)
        enforce_limit(
            len(self.domains) + element_count,
            limits.MAX_DISCRETE_VARIABLES,
            f"target: discrete variables, with '{name}'",
            "Marginalize the labels analytically, as MixtureSameFamily does.",
        )
        self.slices[name] = slice(len(self.domains), len(self.domains) + element_count)
        self.domains += [domain] * element_count

    def has_domain(self, name: str) -> bool:
        """Whether the values of the variable `name` are known."""
        return all(domain is not None for domain in self.domains[self.slices[name]])

    def set_domain(self, name: str, domain: np.ndarray) -> None:
        """Give every element of the variable `name` the values in `domain`."""
        indices = self.slices[name]
        self.domains[indices] = [domain] * (indices.stop - indices.start)

    def fix_elements(self, name: str, is_fixed: np.ndarray) -> None:
        """Restrict the elements of the variable `name` that `is_fixed` marks to their first value."""
        for index in self.slices[name].start + np.flatnonzero(is_fixed):
            self.domains[index] = np.asarray(self.domains[index])[:1]

    def list_domains(self) -> list[np.ndarray]:
        """Return the values of each element, or only 0 if they are unknown. Raises BadInput if there are too many."""
        domains = [np.zeros(1) if domain is None else domain for domain in self.domains]
        enforce_limit(
            len(domains) * max(map(len, domains), default=0),
            limits.MAX_DISCRETE_VALUES,
            "target: discrete variables times the largest number of values of one",
            "Narrow the widest range, or make that variable continuous.",
        )
        return domains

    def count_states(self) -> int:
        """Return the number of joint states."""
        return math.prod(map(len, self.list_domains()))

    def list_states(self) -> np.ndarray:
        """Return every joint state, with shape [state count, element count]. Without variables, one is empty."""
        return np.array(list(itertools.product(*self.list_domains())), float)

    def list_preceding_states(self, name: str) -> np.ndarray:
        """Return every joint state of the variables before `name`, padded with zeros, or raise BadInput if too many."""
        domains = self.list_domains()[: self.slices[name].start]
        enforce_limit(
            math.prod(map(len, domains)),
            limits.MAX_DISCRETE_STATES,
            f"target: joint states of the discrete variables before '{name}', whose range depends on them",
            "Give it a fixed range, or declare it earlier.",
        )
        states = np.array(list(itertools.product(*domains)), float)
        return np.pad(states, ((0, 0), (0, len(self.domains) - len(domains))))

    def list_extreme_states(self) -> np.ndarray:
        """Return the two states in which every element has its first value, and its last."""
        return np.array([[domain[index] for domain in self.list_domains()] for index in (0, -1)], float)
