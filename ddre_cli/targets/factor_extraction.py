"""The factors of a log density: the terms of its outermost sum, each with the discrete variables that it depends on.

The density is an affine function of its outermost nonlinear arrays, the leaves. So each element of a leaf, times the
derivative with respect to it, is one term. Terms with the same scope are added to make a factor.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from ddre_cli.discrete.log_values import encode_log_values
from ddre_cli.numerics.types import Array
from ddre_cli.targets import factor_thresholds as thresholds
from ddre_cli.targets import primitives
from ddre_cli.targets.computation_graph import GraphBuilder, Node, bind_equation, evaluate_nodes, is_linear, sort_nodes
from ddre_cli.targets.graph_rewrites import rewrite_node
from ddre_cli.targets.scopes import EMPTY_SCOPE

type JointLogDensity = Callable[[Array, Array, Array], Array]  # of u [d], y [c] and the discrete values [v]


class FactorKind(IntEnum):
    """What is known of a factor beyond its scope."""

    GENERAL = 0
    PAIRWISE = 1  # a sum of terms of at most two variables each
    LOG_SUM = 2  # a sum of terms logaddexp(a, b), where a and b are sums of terms of one variable each


def _classify_leaf(leaf: Node) -> FactorKind:
    if leaf.order <= 2:
        return FactorKind.PAIRWISE
    is_log_sum = leaf.operation == "logaddexp" and all(each.order <= 1 for each in leaf.inputs)
    return FactorKind.LOG_SUM if is_log_sum else FactorKind.GENERAL


def _list_operands(node: Node) -> range | list[int]:
    """Return the indices of the inputs of the linear `node` that are neither indices nor a condition."""
    if node.operation == "select_n":
        return range(1, len(node.inputs))
    if node.operation in primitives.SCATTERS:
        return [0, 2]
    return range(primitives.STRUCTURAL.get(node.operation) or len(node.inputs))


def _add_terms(arrays: list[Array], factor_indices: Int[np.ndarray, " terms"]) -> Float[Array, " f"]:
    """Sum the elements of the concatenated `arrays` by `factor_indices`, avoiding a scatter, which is slow."""
    index_arrays = np.split(factor_indices, np.cumsum([len(array) for array in arrays])[:-1])
    is_uniform = [len(set(indices.tolist())) == 1 for indices in index_arrays]
    terms = jnp.concat([array.sum(keepdims=True) if flag else array for array, flag in zip(arrays, is_uniform)])
    indices = np.concatenate([each[:1] if flag else each for each, flag in zip(index_arrays, is_uniform)])
    counts = np.bincount(indices)
    if counts.max() * len(counts) > thresholds.MAX_PADDING_RATIO * len(indices):
        return jax.ops.segment_sum(terms, indices, len(counts))
    order = np.argsort(indices, kind="stable")
    padded = np.full((counts.max(), len(counts)), len(indices))
    padded[np.arange(len(indices)) - np.repeat(np.cumsum(counts) - counts, counts), indices[order]] = order
    return jnp.append(terms, 0)[padded].sum(axis=0)


@dataclass(frozen=True, eq=False)
class Factorization:
    """A log density as a sum of factors. In each method, `u` and `y` are the density's other arguments.

    Attributes:
        domains: The values of each discrete variable, padded with its first. A state holds indices into them.
        cardinalities: The number of values of each.
        scopes: The variables of each factor. The first factor has none.
        kinds: The `FactorKind` of each factor.
    """

    domains: Float[np.ndarray, "v k"]
    cardinalities: Int[np.ndarray, " v"]
    scopes: list[tuple[int, ...]]
    kinds: Int[np.ndarray, " f"]
    _arguments: tuple[Node, Node, Node]
    _leaves: list[Node]
    _linear_nodes: list[Node]  # each after its inputs; the last is the output
    _replacements: dict[Node, Node]
    _factor_indices: Int[np.ndarray, " terms"]

    @cached_property
    def cost(self) -> float:
        """The number of array elements that `compute_factors` computes, with a matrix product counted by its work."""
        nodes = [node for node in sort_nodes(self._linear_nodes[-1:], lambda node: node.inputs) if node.value is None]
        products = [node for node in nodes if node.operation == "dot_general"]
        product_count = sum(
            math.sqrt(math.prod(math.prod(each.shape) for each in (node, *node.inputs))) for node in products
        )
        return 1 + sum(math.prod(node.shape) for node in nodes) + product_count / thresholds.PRODUCTS_PER_ELEMENT

    def get_values(self, state: Int[Array, " v"]) -> Float[Array, " v"]:
        """Return the values that `state` indexes."""
        first = self.domains[:, 0]
        step = self.domains[:, min(1, self.domains.shape[1] - 1)] - first
        indices = np.arange(self.domains.shape[1])
        is_regular = (first[:, None] + step[:, None] * indices == self.domains) | (
            indices >= self.cardinalities[:, None]
        )
        if is_regular.all() and np.all(self.domains % 1 == 0):  # exact, and faster than a gather
            return first + step * state
        return jnp.asarray(self.domains)[np.arange(len(first)), state]

    def _evaluate_affine_part(self, values: dict[Node, Any], leaf_values: list[Array]) -> Array:
        """Return the log density for any `leaf_values`, with the other nodes' `values`. Integers are cast to floats."""
        results = dict(zip(self._leaves, leaf_values))
        for node in self._linear_nodes:
            if node in results:
                continue
            if node in self._replacements:
                results[node] = results[self._replacements[node]]
            elif not node.is_dependent:
                results[node] = jnp.asarray(values[node], float)
            elif node.operation == "convert_element_type":
                results[node] = results[node.inputs[0]]
            else:
                indices = _list_operands(node)
                operands = [results[each] if i in indices else values[each] for i, each in enumerate(node.inputs)]
                overrides = {"preferred_element_type": np.dtype(float), "out_dtype": None}
                results[node] = bind_equation(node.equation, operands, **overrides)[node.output_index]
        return results[self._linear_nodes[-1]]

    def _linearize(self, u: Array, y: Array, state: Array) -> tuple[dict[Node, Any], Array, list[Array]]:
        """Return the values of the nodes, the constant term, and the coefficients of each leaf."""
        inputs = [each for node in self._linear_nodes if node not in self._replacements for each in node.inputs]
        roots = [*self._leaves, *(node for node in self._linear_nodes + inputs if not node.is_dependent)]
        values = evaluate_nodes(roots, dict(zip(self._arguments, (u, y, self.get_values(state)))))
        zeros = [jnp.zeros(leaf.shape) for leaf in self._leaves]
        constant, coefficients = jax.value_and_grad(self._evaluate_affine_part, argnums=1)(values, zeros)
        return values, constant, coefficients

    def compute_factors(self, u: Float[Array, " d"], y: Float[Array, " c"], state: Int[Array, " v"]) -> Array:
        """Return the log value of each factor at `state`, encoded by `encode_log_values`."""
        values, constant, coefficients = self._linearize(u, y, state)
        terms = [constant[None]]
        for leaf, coefficient in zip(self._leaves, coefficients):
            value = jnp.asarray(values[leaf], float)
            is_finite = jnp.isfinite(value)
            nonfinite = jnp.where(coefficient == 0, 0, jax.lax.stop_gradient(coefficient * value))
            terms.append(jnp.where(is_finite, coefficient * jnp.where(is_finite, value, 0), nonfinite).ravel())
        return _add_terms([encode_log_values(each) for each in terms], self._factor_indices)

    def compute_log_sum_parts(self, u: Array, y: Array, state: Array) -> Float[Array, "3 h"]:
        """Return the coefficient and the two operands of each term of the `LOG_SUM` factors, at `state`."""
        values, _, coefficients = self._linearize(u, y, state)
        parts = [jnp.zeros((3, 1))]
        for leaf, coefficient in zip(self._leaves, coefficients):
            operands = [values[each] for each in leaf.inputs] if _classify_leaf(leaf) is FactorKind.LOG_SUM else [0, 0]
            parts.append(jnp.stack(jnp.broadcast_arrays(coefficient, *operands)).reshape(3, -1))
        return jnp.concat(parts, axis=1)[:, self.kinds[self._factor_indices] == FactorKind.LOG_SUM]


def extract_factors(
    log_density: JointLogDensity, domains: Sequence[np.ndarray], dim: int, column_count: int
) -> Factorization:
    """Find the factors of a log density from its computation.

    Args:
        log_density: Maps the continuous variables, the conditioning values and the discrete values to a scalar.
        domains: The values of each discrete variable.
        dim: The number of continuous variables.
        column_count: The number of conditioning values.

    Returns:
        The factors. A density without any structure that the analysis knows has one, over all the variables.
    """
    cardinalities = np.array([len(domain) for domain in domains])
    padded = np.array([np.pad(each, (0, cardinalities.max() - len(each)), constant_values=each[0]) for each in domains])
    builder = GraphBuilder(len(domains))
    is_variable: Bool[np.ndarray, " v"] = cardinalities > 1
    scope_ids = np.where(is_variable, [builder.table.intern_scope(frozenset([i])) for i in range(len(domains))], 0)
    dtype = np.dtype(float)
    state = Node((len(domains),), dtype, scope_ids=scope_ids, order=1, is_nonnegative=bool(padded.min() >= 0))
    arguments = (Node((dim,), dtype), Node((column_count,), dtype), state)
    leaves = []
    replacements = {}

    def get_linear_inputs(node: Node) -> list[Node]:
        if not node.is_dependent:
            return []
        if is_linear(node):
            return [node.inputs[index] for index in _list_operands(node)]
        if replacement := rewrite_node(builder, node):
            replacements[node] = replacement
            return [replacement]
        leaves.append(node)
        return []

    with np.errstate(all="ignore"):
        linear_nodes = sort_nodes([builder.apply_function(log_density, *arguments)], get_linear_inputs)
    term_scopes = np.concatenate([[EMPTY_SCOPE], *(leaf.get_scope_ids().ravel() for leaf in leaves)])
    term_kinds = np.concatenate([[0], *(np.full(leaf.shape, _classify_leaf(leaf)).ravel() for leaf in leaves)])
    is_wide = np.array([len(scope) > 2 for scope in builder.table.scopes])[term_scopes]
    keys = np.column_stack([term_scopes, np.where(is_wide, term_kinds, FactorKind.GENERAL)])
    keys, factor_indices = np.unique(keys, axis=0, return_inverse=True)
    scopes = [
        tuple(sorted(variable for variable in builder.table.scopes[scope_id] if is_variable[variable]))
        for scope_id in keys[:, 0]
    ]
    return Factorization(
        padded, cardinalities, scopes, keys[:, 1], arguments, leaves, linear_nodes, replacements, factor_indices.ravel()
    )
