"""Identities that expose the terms of a log density, by writing an operation as a sum."""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient

from ddre_cli.discrete.thresholds import ZERO_LOG_VALUE
from ddre_cli.numerics.types import Array
from ddre_cli.targets import factor_thresholds as thresholds
from ddre_cli.targets.computation_graph import GraphBuilder, Node, align_dot_operands

type Exponential = tuple[np.ndarray | float, int, Node]  # scale × exp(sign × exponent)

_ZERO = Node.from_value(0.0, np.dtype(float))
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_RESHAPES = ("broadcast_in_dim", "reshape", "squeeze")


def _expand_dot(builder: GraphBuilder, node: Node) -> Node | None:
    """Write a contraction of two dependent arrays as the sum of their products."""
    dimension_numbers = node.equation.params["dimension_numbers"]
    contracted_size = math.prod(node.inputs[0].shape[axis] for axis in dimension_numbers[0][0])
    if math.prod(node.shape) * contracted_size > thresholds.MAX_EXPANDED_PRODUCTS:
        return None

    def sum_products(*operands: Array) -> Array:
        left, right = align_dot_operands([operand.astype(node.dtype) for operand in operands], dimension_numbers)
        return (left[:, :, None] * right[:, None]).sum(axis=3).reshape(node.shape)

    return builder.apply_function(sum_products, *node.inputs)


def _grade_violation(is_true_forbidden: bool, comparison: Array, left: Array, right: Array) -> Array:
    """Return a stand-in for -inf that grows with the distance from `left` to `right`, which annealing can reduce."""
    distance = jnp.fmin(jnp.abs(left.astype(float) - right.astype(float)), thresholds.MAX_VIOLATION_DISTANCE)
    return jnp.where(comparison == is_true_forbidden, ZERO_LOG_VALUE * (1 + stop_gradient(distance)), 0.0).sum()


def _sum_penalties(builder: GraphBuilder, node: Node, is_true_forbidden: bool, depth: int = 0) -> Node:
    """Return a scalar that is -inf if any element of `node` has the forbidden truth value, as a sum of many terms."""
    operation = node.operation if node.is_dependent and depth < thresholds.MAX_REWRITE_DEPTH else ""
    inputs = node.inputs
    recurse = partial(_sum_penalties, builder, depth=depth + 1)
    disjunctions = ("or", "reduce_or") if is_true_forbidden else ("and", "reduce_and")
    are_counts = is_true_forbidden and all(each.is_nonnegative for each in inputs)  # their sum is 0 only if each is
    is_lossless_cast = operation == "convert_element_type" and inputs[0].dtype.kind + node.dtype.kind != "fi"
    if operation == "not" and node.dtype == bool:
        return recurse(inputs[0], not is_true_forbidden)
    if (
        (operation in disjunctions and node.dtype == bool)
        or (operation in ("add", "reduce_sum", "reduce_max") and are_counts)
        or (operation in _RESHAPES and math.prod(node.shape))
        or is_lossless_cast
    ):
        penalties = [recurse(each, is_true_forbidden) for each in inputs]
        return builder.apply_function(jnp.add, *penalties) if len(penalties) > 1 else penalties[0]
    if operation in ("gt", "ne", "eq", "le") and inputs[0].is_nonnegative and inputs[1].equals_constant(0):
        return recurse(inputs[0], is_true_forbidden == (operation in ("gt", "ne")))
    is_quadratic_count = operation == "dot_general" and are_counts and all(each.is_dependent for each in inputs)
    if is_quadratic_count and (expanded := _expand_dot(builder, node)):
        return recurse(expanded, is_true_forbidden)
    if operation in _COMPARISONS and math.prod(node.shape) == 1:
        return builder.apply_function(partial(_grade_violation, is_true_forbidden), node, *inputs)
    # A logarithm, since `where` would be rewritten again.
    return builder.apply_function(lambda x: jnp.log(((x != 0) != is_true_forbidden).astype(float)).sum(), node)


def _expand_constraint(builder: GraphBuilder, node: Node) -> Node | None:
    """Write `where(any(violations), -inf, value)` as `value` plus one penalty for each violation."""
    condition, *cases = node.inputs
    if condition.dtype != bool or math.prod(node.shape) != 1:
        return None
    for is_true_forbidden in (False, True):
        if cases[is_true_forbidden].equals_constant(-np.inf):
            penalty = _sum_penalties(builder, condition, is_true_forbidden)
            return builder.apply_function(jnp.add, cases[not is_true_forbidden], penalty)
    return None


def _list_exponentials(node: Node, depth: int = 0) -> list[Exponential] | None:
    """Return `node` as a sum of exponentials with positive constant scales, or None if it has no such form."""
    if node.value is not None:
        return [(node.value, 1, _ZERO)] if np.all(node.value > 0) else None
    if node.operation == "exp":
        return [(1.0, 1, node.inputs[0])]
    if node.operation == "cosh":
        return [(0.5, sign, node.inputs[0]) for sign in (1, -1)]
    if node.operation not in ("add", "mul") or depth == thresholds.MAX_REWRITE_DEPTH:
        return None
    first, second = sorted(node.inputs, key=lambda each: each.value is None)
    if not (left := _list_exponentials(first, depth + 1)) or not (right := _list_exponentials(second, depth + 1)):
        return None
    if node.operation == "add":
        return left + right if len(left + right) <= 2 else None
    return None if first.value is None else [(first.value * scale, sign, exponent) for scale, sign, exponent in right]


def _expand_logarithm(builder: GraphBuilder, node: Node) -> Node | None:
    """Write the log of a sum of two exponentials, such as log(1 + exp(x)) or log(cosh(x)), as `logaddexp`."""
    exponentials = _list_exponentials(node.inputs[0]) or []
    if exponentials and node.operation == "log1p":
        exponentials.append((1.0, 1, _ZERO))
    if len(exponentials) != 2:
        return None

    def add_exponentials(*exponents: Array) -> Array:
        return jnp.logaddexp(*(np.log(scale) + sign * x for (scale, sign, _), x in zip(exponentials, exponents)))

    return builder.apply_function(add_exponentials, *(exponent for _, _, exponent in exponentials))


def rewrite_node(builder: GraphBuilder, node: Node) -> Node | None:
    """Return a node of `builder` that equals the nonlinear `node` and has more structure, or None if there is none."""
    match node.operation:
        case "dot_general":
            return _expand_dot(builder, node)
        case "select_n":
            return _expand_constraint(builder, node)
        case "log" | "log1p":
            return _expand_logarithm(builder, node)
    return None
