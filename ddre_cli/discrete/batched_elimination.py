"""Variable elimination in JAX, for tables that depend on continuous variables.

Each round eliminates many variables that share no factor, so independent labels take one round and a chain takes a
logarithmic number. The program's size is then nearly independent of the number of variables.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from ddre_cli.discrete import thresholds
from ddre_cli.discrete.ordering import Neighbors, list_neighbors, remove_variable
from ddre_cli.numerics.types import Array


class _Table(NamedTuple):
    scope: tuple[int, ...]
    offset: int  # of its row-major entries in the vector of all tables and messages


class _Step(NamedTuple):
    """The buckets of one round that have the same shape and the same number of tables."""

    variables: Int[np.ndarray, " m"]
    separators: Int[np.ndarray, "m s"]  # the other variables of each bucket
    shape: tuple[int, ...]  # the cardinalities of the variable and of its separator
    indices: Int[np.ndarray, "tables k m entries"]  # the entries to add, for each value and state of the separator


def compute_strides(shape: Sequence[int]) -> list[int]:
    """Return the row-major stride of each axis of `shape`, in elements."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _select_round(neighbors: Neighbors, remaining: Sequence[int]) -> list[int]:
    """Return nonadjacent variables of nearly the least degree. Degree 2 is always admitted, which halves a chain."""
    max_degree = max(min(len(neighbors[variable]) for variable in remaining), 2)
    selected = []
    excluded: set[int] = set()
    for variable in sorted(remaining, key=lambda variable: len(neighbors[variable])):
        if variable not in excluded and len(neighbors[variable]) <= max_degree:
            selected.append(variable)
            excluded |= neighbors[variable]
    return selected


def _build_step(buckets: Sequence[tuple[tuple[int, ...], list[_Table]]], sizes: Sequence[int]) -> _Step:
    scopes = np.array([scope for scope, _ in buckets])
    shape = tuple(sizes[variable] for variable in scopes[0])
    strides = np.zeros((len(buckets[0][1]), *scopes.shape), int)
    offsets = np.zeros(strides.shape[:2], int)
    for row, (scope, tables) in enumerate(buckets):
        for index, table in enumerate(tables):
            offsets[index, row] = table.offset
            axes = [scope.index(variable) for variable in table.scope]
            strides[index, row, axes] = compute_strides([sizes[variable] for variable in table.scope])
    indices = offsets[..., None] + strides @ np.indices(shape).reshape(len(shape), -1)
    indices = indices.reshape(*offsets.shape, shape[0], -1).swapaxes(1, 2)
    return _Step(scopes[:, 0], scopes[:, 1:], shape, indices.astype(np.int32))


class BatchedElimination(NamedTuple):
    """A plan to sum a product of tables, whose finite log entries are concatenated in row-major order."""

    variable_count: int
    steps: list[_Step]

    def _compute_joints(self, entries: Float[Array, " entries"]) -> tuple[Float[Array, ""], list[Array]]:
        log_z = jnp.zeros(())
        joints = []
        for step in self.steps:
            joints.append(entries[step.indices].sum(axis=0))
            messages = jax.nn.logsumexp(joints[-1], axis=0)
            if step.separators.size:
                entries = jnp.concat([entries, messages.ravel()])
            else:
                log_z += messages.sum()
        return log_z, joints

    def compute_log_sum(self, entries: Float[Array, " entries"]) -> Float[Array, ""]:
        """Return the log of the sum over all states, for the tables `entries`."""
        return self._compute_joints(entries)[0]

    def sample_state(self, key: Array, entries: Float[Array, " entries"]) -> Int[Array, " v"]:
        """Return the value indices of one exact sample for the tables `entries`, from the random `key`."""
        state = jnp.zeros(self.variable_count, int)
        uniforms = jax.random.uniform(key, (self.variable_count,))
        for step, joint in reversed(list(zip(self.steps, self._compute_joints(entries)[1]))):
            columns = state[step.separators] @ np.array(compute_strides(step.shape[1:]), int)
            cumulative = jnp.cumsum(jax.nn.softmax(joint[:, np.arange(len(columns)), columns], axis=0), axis=0)
            state = state.at[step.variables].set((cumulative[:-1] <= uniforms[step.variables]).sum(axis=0))
        return state


def plan_batched_elimination(
    cardinalities: Int[np.ndarray, " v"], scopes: Sequence[tuple[int, ...]]
) -> BatchedElimination | None:
    """Plan the elimination of every variable.

    Args:
        cardinalities: The number of values of each variable.
        scopes: The variables of each table, in the order of the tables. Each variable must be in at least one.

    Returns:
        The plan, or None if its buckets would be too large.
    """
    sizes = cardinalities.tolist()
    neighbors = list_neighbors(len(sizes), scopes)
    tables_by_variable: dict[int, set[_Table]] = {variable: set() for variable in range(len(sizes))}
    entry_count = 0

    def add_table(scope: tuple[int, ...]) -> None:
        nonlocal entry_count
        for variable in scope:
            tables_by_variable[variable].add(_Table(scope, entry_count))
        entry_count += math.prod(sizes[variable] for variable in scope)

    for scope in scopes:
        add_table(scope)
    allowance = min(thresholds.MAX_BATCHED_ENTRY_RATIO * entry_count, thresholds.MAX_BATCHED_ENTRIES)
    steps = []
    while tables_by_variable:
        buckets_by_shape = defaultdict(list)
        for variable in _select_round(neighbors, list(tables_by_variable)):
            scope = (variable, *sorted(neighbors[variable]))
            shape = tuple(sizes[each] for each in scope)
            allowance -= math.prod(shape)
            if allowance < 0:
                return None
            tables = sorted(tables_by_variable.pop(variable))
            for other in scope[1:]:
                tables_by_variable[other].difference_update(tables)
            remove_variable(neighbors, variable)
            buckets_by_shape[shape, len(tables)].append((scope, tables))
        for buckets in buckets_by_shape.values():
            steps.append(_build_step(buckets, sizes))
            for scope, _ in buckets:
                if scope[1:]:
                    add_table(scope[1:])
    return BatchedElimination(len(sizes), steps)
