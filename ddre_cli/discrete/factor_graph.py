"""A product of tables over discrete variables, and the simplifications that leave its sum unchanged."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ddre_cli.discrete import thresholds


class Factor(NamedTuple):
    """A table of log values, with one axis for each variable of `scope`."""

    scope: tuple[int, ...]
    table: Float[np.ndarray, "..."]


class FactorGroup(NamedTuple):
    """Factors whose tables have the same shape."""

    scopes: Int[np.ndarray, "m arity"]
    tables: Float[np.ndarray, "m ..."]

    def look_up_values(self, states: Int[np.ndarray, "n v"]) -> Float[np.ndarray, "n m"]:
        """Return each factor's log value at each row of `states`."""
        return self.tables[(np.arange(len(self.tables)), *(states[:, column] for column in self.scopes.T))]


def stack_factors(factors: Iterable[Factor]) -> list[FactorGroup]:
    """Return `factors`, grouped by the shape of their tables."""
    by_shape = defaultdict(list)
    for factor in factors:
        by_shape[factor.table.shape].append(factor)
    return [
        FactorGroup(np.array([each.scope for each in group], int), np.array([each.table for each in group]))
        for group in by_shape.values()
    ]


@dataclass(frozen=True)
class FactorGraph:
    """An unnormalized distribution over states, which hold the index of each variable's value.

    Attributes:
        cardinalities: The number of values of each variable.
        groups: The factors. Each scope is nonempty, and no two factors have the same one in the same order.
        log_constant: The log of the factor that depends on no variable.
    """

    cardinalities: Int[np.ndarray, " v"]
    groups: list[FactorGroup]
    log_constant: float

    @classmethod
    def create(
        cls, cardinalities: Int[np.ndarray, " v"], groups: Iterable[FactorGroup], log_constant: float = 0.0
    ) -> FactorGraph:
        """Return the product of `groups` and exp(`log_constant`), without the axes that have only one value."""
        by_shape = defaultdict(list)
        for scopes, tables in groups:
            is_variable = np.array(tables.shape[1:], int) > 1
            if not is_variable.any():
                log_constant += float(tables.sum())
            elif len(tables):
                shape = tuple(size for size in tables.shape[1:] if size > 1)
                by_shape[shape].append((scopes[:, is_variable], tables.reshape(-1, *shape)))
        merged = []
        for shape, parts in by_shape.items():
            scopes, tables = map(np.concatenate, zip(*parts))
            unique_scopes, indices = np.unique(scopes, axis=0, return_inverse=True)
            sums = np.zeros((len(unique_scopes), *shape))
            np.add.at(sums, indices.ravel(), tables)
            merged.append(FactorGroup(unique_scopes, sums))
        return cls(cardinalities, merged, log_constant)

    def iter_factors(self) -> Iterator[Factor]:
        """Yield each factor."""
        for scopes, tables in self.groups:
            yield from map(Factor, map(tuple, scopes.tolist()), tables)

    def list_scopes(self) -> list[list[int]]:
        """Return the scope of each factor."""
        return [scope for group in self.groups for scope in group.scopes.tolist()]

    def compute_log_prob(self, states: Int[np.ndarray, "n v"]) -> Float[np.ndarray, " n"]:
        """Return the unnormalized log probability of each row of `states`."""
        terms = (group.look_up_values(states).sum(axis=1) for group in self.groups)
        return sum(terms, np.full(len(states), self.log_constant))


def _split_group(group: FactorGroup) -> Iterator[FactorGroup]:
    """Yield the Möbius expansion of each finite table that lacks a full interaction, and the others unchanged."""
    scopes, tables = group
    arity = scopes.shape[1]
    axes = tuple(range(1, arity + 1))
    coefficients = np.nan_to_num(tables, neginf=0)
    tolerances = thresholds.INTERACTION_TOLERANCE * np.abs(coefficients).max(axis=axes, keepdims=True)
    for axis in axes:
        view = np.moveaxis(coefficients, axis, 0)
        view[1:] -= view[0]
    is_nonzero = np.abs(coefficients) > tolerances
    is_split = np.isfinite(tables).all(axis=axes) & ~is_nonzero[:, *[slice(1, None)] * arity].any(axis=axes)
    yield FactorGroup(scopes[~is_split], tables[~is_split])
    if not is_split.any():
        return
    for is_included in itertools.product((False, True), repeat=arity):
        index = (slice(None), *(slice(1, None) if each else slice(1) for each in is_included))
        rows = is_split & is_nonzero[index].any(axis=axes)
        padding = [(0, 0), *((int(each), 0) for each in is_included)]
        yield FactorGroup(scopes[rows], np.pad(coefficients[index][rows], padding))


def split_factors(graph: FactorGraph) -> FactorGraph:
    """Return `graph` with each table that is a sum of tables over fewer variables replaced by those."""
    groups = [
        part
        for group in graph.groups
        for part in (_split_group(group) if 1 < group.scopes.shape[1] <= thresholds.MAX_SPLIT_ARITY else [group])
    ]
    return FactorGraph.create(graph.cardinalities, groups, graph.log_constant)


def _find_possible_values(graph: FactorGraph) -> Bool[np.ndarray, "v k"]:
    """Return which values remain after enforcing arc consistency."""
    is_possible = np.arange(graph.cardinalities.max(initial=1)) < graph.cardinalities[:, None]
    constraints = [(scopes, ~np.isneginf(tables)) for scopes, tables in graph.groups if np.isneginf(tables).any()]
    for _ in range(thresholds.MAX_PRUNING_PASSES):
        previous_count = is_possible.sum()
        for scopes, is_allowed in constraints:
            axes = range(1, is_allowed.ndim)
            other_axes = [tuple(other for other in axes if other != axis) for axis in axes]
            for variables, size, others in zip(scopes.T, is_allowed.shape[1:], other_axes):
                is_allowed &= np.expand_dims(is_possible[variables, :size], others)
            for variables, others in zip(scopes.T, other_axes):
                rows, values = np.nonzero(~is_allowed.any(axis=others))
                is_possible[variables[rows], values] = False
        if is_possible.sum() == previous_count:
            break
    return is_possible


def prune_values(graph: FactorGraph) -> tuple[FactorGraph, Int[np.ndarray, "v k"]]:
    """Remove the values that the zeros of the tables rule out.

    Args:
        graph: The distribution.

    Returns:
        A graph with the same sum, and for each variable the original index of each of its values, padded to the
        largest original cardinality. If a variable has no possible value, the graph's `log_constant` is -inf.
    """
    is_possible = _find_possible_values(graph)
    original_indices = np.argsort(~is_possible, axis=1, kind="stable")
    cardinalities = is_possible.sum(axis=1)
    if not cardinalities.all():
        return FactorGraph(graph.cardinalities, [], -np.inf), original_indices
    if np.array_equal(cardinalities, graph.cardinalities):
        return graph, original_indices
    factors = [
        Factor(scope, table[np.ix_(*(original_indices[variable, : cardinalities[variable]] for variable in scope))])
        for scope, table in graph.iter_factors()
    ]
    return FactorGraph.create(cardinalities, stack_factors(factors), graph.log_constant), original_indices
