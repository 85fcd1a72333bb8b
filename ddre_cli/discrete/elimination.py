"""Exact sums, marginals and samples by bucket elimination (Dechter 1999).

This is NumPy, because JAX would compile each shape of table again.
"""

import math
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
from jaxtyping import Float, Int

from ddre_cli.discrete import thresholds
from ddre_cli.discrete.factor_graph import Factor, FactorGraph
from ddre_cli.progress import report_progress

type Bucket = dict[frozenset[int], Factor]  # the factors of which one variable is the first to be eliminated


def align_table(factor: Factor, scope: Sequence[int]) -> Float[np.ndarray, "..."]:
    """Return a view of the table of `factor` that broadcasts over the axes `scope`."""
    axes = [factor.scope.index(variable) for variable in scope if variable in factor.scope]
    return factor.table.transpose(axes)[tuple(slice(None) if each in factor.scope else None for each in scope)]


def sum_out_first_axis(log_values: Float[np.ndarray, "k *rest"]) -> Float[np.ndarray, "*rest"]:
    """Return the log of the sum of exp(`log_values`) over the first axis."""
    maximum = log_values.max(axis=0)
    finite_maximum = np.maximum(maximum, np.finfo(log_values.dtype).min)
    if len(log_values) == 2:  # one exponential fewer
        return np.asarray(np.log(np.exp(log_values.min(axis=0) - finite_maximum) + 1) + maximum)
    shifted = log_values - finite_maximum
    return np.asarray(np.log(np.exp(shifted, out=shifted).sum(axis=0)) + maximum)


def sample_categories(rng: np.random.Generator, logits: Float[np.ndarray, "k *rest"]) -> Int[np.ndarray, "*rest"]:
    """Sample an index along the first axis of the unnormalized `logits`, using `rng`."""
    cumulative = np.exp(logits - logits.max(axis=0))
    for index in range(1, len(logits)):  # faster than `cumsum` along a leading axis
        cumulative[index] += cumulative[index - 1]
    levels = cumulative[-1] * rng.random(logits.shape[1:], logits.dtype)
    return (cumulative[:-1] <= levels).sum(axis=0)


def list_joint_scope(variable: int, factors: Sequence[Factor]) -> tuple[int, ...]:
    """Order the variables of `factors`, with `variable` first.

    Those that only the largest factor has come last and keep its order, so that NumPy's inner loops are long.
    """
    *smaller, largest = sorted(factors, key=lambda factor: factor.table.size)
    return tuple(dict.fromkeys([variable, *(each for factor in smaller for each in factor.scope), *largest.scope]))


def add_tables(tables: Sequence[np.ndarray]) -> Float[np.ndarray, "..."]:
    """Return the sum of aligned `tables`, in an order in which the partial sums grow along their leading axes."""
    return reduce(np.add, sorted(tables, key=lambda table: (table.size, table.shape)))


def _compute_message(variable: int, factors: Sequence[Factor]) -> Factor:
    """Multiply `factors` and sum out `variable`, one block of the result at a time."""
    scope = list_joint_scope(variable, factors)
    tables = [align_table(factor, scope) for factor in factors]
    shape = tuple(map(max, zip(*(table.shape for table in tables))))
    outer_count = 0
    while outer_count < len(shape) - 1 and shape[0] * math.prod(shape[1 + outer_count :]) > thresholds.BLOCK_ENTRIES:
        outer_count += 1
    if not outer_count:
        return Factor(scope[1:], sum_out_first_axis(add_tables(tables)))
    outer_shape = shape[1 : 1 + outer_count]
    invariant = [table[:, *[0] * outer_count] for table in tables if max(table.shape[1 : 1 + outer_count]) == 1]
    invariant = [add_tables(invariant)] if invariant else []
    varying = [
        np.broadcast_to(table, (shape[0], *outer_shape, *table.shape[1 + outer_count :]))
        for table in tables
        if max(table.shape[1 : 1 + outer_count]) > 1
    ]
    message = np.empty(shape[1:])
    for index in np.ndindex(outer_shape):
        blocks = [np.ascontiguousarray(table[:, *index]) for table in varying]
        message[index] = sum_out_first_axis(add_tables(blocks + invariant))
    return Factor(scope[1:], message)


class Buckets:
    """The factors that remain during elimination, each filed under the first of its variables in `order`.

    Attributes:
        log_constant: The sum of the factors that have no variable left.
    """

    def __init__(self, graph: FactorGraph, order: Sequence[int]) -> None:
        self._ranks = {variable: rank for rank, variable in enumerate(order)}
        self._cardinalities = graph.cardinalities
        self.pending: dict[int, Bucket] = {}
        self.log_constant = graph.log_constant
        for factor in graph.iter_factors():
            self.add_factor(factor)

    def find_owner(self, scope: Sequence[int]) -> int:
        """Return the variable of `scope` that is eliminated first."""
        return min(scope, key=self._ranks.__getitem__)

    def add_factor(self, factor: Factor) -> None:
        """File `factor`, merged with any other over the same variables. No existing table is modified."""
        if not factor.scope:
            self.log_constant += float(factor.table)
            return
        bucket = self.pending.setdefault(self.find_owner(factor.scope), {})
        if (previous := bucket.get(key := frozenset(factor.scope))) is not None:
            factor = Factor(factor.scope, factor.table + align_table(previous, factor.scope))
        bucket[key] = factor

    def pop_factors(self, variable: int) -> list[Factor]:
        """Remove and return the factors of `variable`, which are a table of zeros if it has none."""
        bucket = self.pending.pop(variable, None)
        return list(bucket.values()) if bucket else [Factor((variable,), np.zeros(self._cardinalities[variable]))]


class ExactSum:
    """The distribution of `graph`, summed by eliminating its variables in `order`.

    Attributes:
        log_z: The log of the sum.
    """

    def __init__(self, graph: FactorGraph, order: Sequence[int]) -> None:
        self._cardinalities = graph.cardinalities
        self._order = order
        self._buckets = Buckets(graph, order)
        self._checkpoints: list[tuple[int, dict[int, Bucket]]] = []  # at the start of each segment of `order`
        self._last_segment: dict[int, list[Factor]] = {}
        stored_entries = math.inf
        for rank, variable in enumerate(order):
            if stored_entries > thresholds.MAX_STORED_ENTRIES:
                report_progress("Summing exactly", 0.2 + 0.4 * rank / len(order))
                self._checkpoints.append((rank, {key: dict(each) for key, each in self._buckets.pending.items()}))
                self._last_segment = {}
                stored_entries = 0
            self._last_segment[variable] = factors = self._eliminate_variable(variable)
            stored_entries += sum(factor.table.size for factor in factors)
        self.log_z = self._buckets.log_constant

    def _eliminate_variable(self, variable: int) -> list[Factor]:
        factors = self._buckets.pop_factors(variable)
        self._buckets.add_factor(_compute_message(variable, factors))
        return factors

    def _iter_buckets_backward(self) -> Iterator[tuple[int, list[Factor]]]:
        """Yield each variable with its factors, last first. Earlier segments are recomputed from their checkpoints."""
        yield from reversed(self._last_segment.items())
        for (start, pending), (stop, _) in reversed(list(zip(self._checkpoints, self._checkpoints[1:]))):
            report_progress("Sampling", 1 - 0.4 * stop / len(self._order))
            self._buckets.pending = {key: dict(bucket) for key, bucket in pending.items()}
            yield from reversed([(each, self._eliminate_variable(each)) for each in self._order[start:stop]])

    def sample(self, rng: np.random.Generator, count: int) -> Int[np.ndarray, "count v"]:
        """Return `count` independent states, using `rng`."""
        states = np.zeros((len(self._cardinalities), count), np.int32)
        for variable, factors in self._iter_buckets_backward():
            values = np.arange(self._cardinalities[variable])[:, None]
            logits = np.zeros((len(values), count))
            for scope, table in factors:
                logits += table[tuple(values if each == variable else states[each] for each in scope)]
            states[variable] = sample_categories(rng, logits)
        return states.T

    def compute_marginals(self) -> Float[np.ndarray, "v k"] | None:
        """Return each value's probability, padded with zeros, or None if the messages were too large to keep."""
        if len(self._checkpoints) > 1:
            return None
        scopes = {variable: list_joint_scope(variable, factors) for variable, factors in self._last_segment.items()}
        requested: dict[int, set[frozenset[int]]] = {variable: set() for variable in scopes}
        for _, *others in scopes.values():
            if others:
                requested[self._buckets.find_owner(others)].add(frozenset(others))
        marginals = np.zeros((len(scopes), self._cardinalities.max()))
        separator_marginals: dict[frozenset[int], Factor] = {frozenset(): Factor((), np.ones(()))}
        for variable, factors in self._iter_buckets_backward():
            scope = scopes[variable]
            joint = add_tables([align_table(factor, scope) for factor in factors])
            belief = joint - np.maximum(joint.max(axis=0), thresholds.ZERO_LOG_VALUE)
            np.exp(belief, out=belief)
            belief *= align_table(separator_marginals[frozenset(scope[1:])], scope) / np.maximum(belief.sum(axis=0), 1)
            marginals[variable, : len(belief)] = belief.reshape(len(belief), -1).sum(axis=1)
            for separator in requested[variable]:
                summed_axes = tuple(axis for axis, each in enumerate(scope) if each not in separator)
                kept = tuple(each for each in scope if each in separator)
                separator_marginals[separator] = Factor(kept, belief.sum(axis=summed_axes))
        return marginals
