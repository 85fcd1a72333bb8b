"""Evaluation of the syntax tree of an expression.

NumPy computes every value that depends only on data, so an index is checked before JAX would clamp it.
"""

import ast
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ddre_cli import limits
from ddre_cli.errors import BadInput, format_suggestion
from ddre_cli.expressions.allowlist import CONSTANTS, FUNCTIONS, LOOP_FUNCTION_NAMES, RECURSION_HINT, get_distributions
from ddre_cli.limits import enforce_limit

type Value = Any  # a number, array, string, tuple, list, distribution or transform

MAX_QUOTED_LENGTH = 60  # characters of an expression that an error message repeats

_ARITHMETIC_OPERATORS: dict[type, Callable[..., Value]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.MatMult: operator.matmul,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_COMPARISON_OPERATORS: dict[type, Callable[..., Value]] = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_LOGICAL_FUNCTIONS = {ast.And: "logical_and", ast.BitAnd: "logical_and", ast.Or: "logical_or", ast.BitOr: "logical_or"}
ALLOWED_NODE_TYPES = (
    *(ast.Name, ast.Load, ast.Constant, ast.List, ast.Tuple, ast.Subscript, ast.Slice, ast.Call, ast.keyword),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.Not, ast.Invert),
    *_ARITHMETIC_OPERATORS,
    *_COMPARISON_OPERATORS,
    *_LOGICAL_FUNCTIONS,
)


class Scope(Protocol):
    """The bindings of the names in an expression."""

    def list_names(self) -> Iterable[str]:
        """Return every defined name."""

    def get_value(self, name: str) -> Value:
        """Return the value of `name`, or None if it is undefined."""

    def get_labels(self, name: str) -> np.ndarray | None:
        """Return the cells of the data array `name` as text, or None if `name` is not data."""

    def get_group_labels(self, name: str) -> list[str] | None:
        """Return the labels along the first axis of the parameter `name`, or None if it has no `by`."""


def _is_concrete(*values: Value) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def _check_size(value: Value) -> Value:
    """Return `value`, unless an array or abstract array in it exceeds `limits.MAX_ARRAY_ELEMENTS`."""
    for leaf in jax.tree.leaves(value):
        element_count = math.prod(getattr(leaf, "shape", ()))
        enforce_limit(element_count, limits.MAX_ARRAY_ELEMENTS, "elements in one array", "Check the shapes.")
    return value


def _call_function(name: str, *arguments: Value, **keywords: Value) -> Value:
    """Call the allowlisted function `name`. With concrete arguments, the result's size is checked before allocation."""
    if not _is_concrete(arguments, keywords):
        return FUNCTIONS[name](*arguments, **keywords)
    _check_size(jax.eval_shape(lambda: FUNCTIONS[name](*arguments, **keywords)))
    with jax.ensure_compile_time_eval():
        return np.asarray(getattr(np, name, FUNCTIONS[name])(*arguments, **keywords))


def _convert_to_numeric(value: Value) -> Value:
    """Return `value` as an arithmetic operand. Boolean and integer arrays become floats, and text is refused."""
    if isinstance(value, str | tuple) or not (hasattr(value, "dtype") or isinstance(value, int | float)):
        raise BadInput(f"{'text' if isinstance(value, str) else type(value).__name__} cannot be used in arithmetic.")
    return value.astype(float) if hasattr(value, "dtype") and value.dtype.kind in "bi" else value


def _apply_arithmetic(operator_type: type, left: Value, right: Value) -> Value:
    left = _convert_to_numeric(left)
    right = _convert_to_numeric(right)
    if operator_type is ast.Pow and isinstance(right, int | float):
        enforce_limit(abs(right), limits.MAX_CONSTANT_POWER, "a constant power", "Compute it in log space.")
        left = np.float64(left) if isinstance(left, int | float) else left
    if _is_concrete(left, right) and (np.ndim(left) or np.ndim(right)):
        _check_size(jax.eval_shape(_ARITHMETIC_OPERATORS[operator_type], left, right))
    return _ARITHMETIC_OPERATORS[operator_type](left, right)


def get_referenced_name(node: ast.AST) -> str | None:
    """Return the name that `node` refers to, as `name` or `col('name')`, or None for any other node."""
    match node:
        case ast.Name(name) | ast.Call(ast.Name("col"), [ast.Constant(str(name))]):
            return name
    return None


def find_referenced_names(tree: ast.AST) -> Iterator[str]:
    """Yield each name that `tree` refers to, except those of the functions that it calls."""
    callees = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
    return (name for node in ast.walk(tree) if node not in callees and (name := get_referenced_name(node)))


@dataclass
class Interpreter:
    """A tree-walking evaluator.

    Attributes:
        scope: The bindings of names.
        literals: Values that replace constant nodes.
    """

    scope: Scope
    literals: Mapping[ast.AST, Value] = field(default_factory=dict)

    def evaluate(self, node: ast.AST) -> Value:
        """Return the value of `node`.

        Raises:
            BadInput: If a name, operand or index is invalid, or an array exceeds the size limit.
        """
        return self.literals[node] if node in self.literals else _check_size(self._dispatch_node(node))

    def _dispatch_node(self, node: ast.AST) -> Value:
        if name := get_referenced_name(node):
            return self._resolve_name(name)
        match node:
            case ast.Constant(value):
                return value
            case ast.Tuple(items):
                return tuple(map(self.evaluate, items))
            case ast.List(items):
                values = [self.evaluate(item) for item in items]
                is_numeric = not any(map(callable, values))  # distributions and transforms are callable
                return _call_function("array", values) if is_numeric else values
            case ast.BinOp(left, op, right) if type(op) in _LOGICAL_FUNCTIONS:
                return _call_function(_LOGICAL_FUNCTIONS[type(op)], self.evaluate(left), self.evaluate(right))
            case ast.BinOp():
                return self._evaluate_arithmetic(node)
            case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
                return _call_function("logical_not", self.evaluate(operand))
            case ast.UnaryOp(op, operand):
                return _ARITHMETIC_OPERATORS[type(op)](_convert_to_numeric(self.evaluate(operand)))
            case ast.BoolOp(op, operands):
                return reduce(partial(_call_function, _LOGICAL_FUNCTIONS[type(op)]), map(self.evaluate, operands))
            case ast.Compare(left, ops, comparators):
                return reduce(operator.and_, map(self._evaluate_comparison, ops, [left, *comparators], comparators))
            case ast.IfExp(condition, if_true, if_false):
                return _call_function("where", *map(self.evaluate, (condition, if_true, if_false)))
            case ast.Subscript(base, index):
                return self._evaluate_subscript(base, index)
            case ast.Call(ast.Name(name), arguments, keywords):
                return self._evaluate_call(name, arguments, keywords)
        raise BadInput(f"'{ast.unparse(node)[:MAX_QUOTED_LENGTH]}' is not part of the expression language.")

    def _resolve_name(self, name: str) -> Value:
        if (value := self.scope.get_value(name)) is not None:
            return value
        if name not in CONSTANTS:
            raise BadInput(f"unknown name '{name}'. {format_suggestion(name, [*self.scope.list_names(), *CONSTANTS])}")
        return CONSTANTS[name]

    def _evaluate_arithmetic(self, node: ast.expr) -> Value:
        """Evaluate the left-associative chain at `node` iteratively, since a long sum would overflow the stack."""
        operations = []
        while isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC_OPERATORS:
            operations.append(node)
            node = node.left
        result = self.evaluate(node)
        for operation in reversed(operations):
            result = _apply_arithmetic(type(operation.op), result, self.evaluate(operation.right))
        return result

    def _evaluate_call(self, name: str, argument_nodes: list[ast.expr], keyword_nodes: list[ast.keyword]) -> Value:
        if name in LOOP_FUNCTION_NAMES:
            raise BadInput(f"unknown function '{name}'. {RECURSION_HINT}")
        arguments = [self.evaluate(node) for node in argument_nodes]
        keywords = {str(node.arg): self.evaluate(node.value) for node in keyword_nodes}
        if name in FUNCTIONS:
            return _call_function(name, *arguments, **keywords)
        if name in get_distributions():
            return get_distributions()[name](*arguments, **keywords)
        raise BadInput(f"unknown function '{name}'. {format_suggestion(name, [*FUNCTIONS, *get_distributions()])}")

    def _get_labels(self, node: ast.AST) -> np.ndarray | None:
        return self.scope.get_labels(name) if (name := get_referenced_name(node)) else None

    def _evaluate_comparison(self, op: ast.cmpop, left: ast.AST, right: ast.AST) -> Value:
        for column, literal in ((left, right), (right, left)):
            if isinstance(literal, ast.Constant) and isinstance(literal.value, str):
                return self._compare_labels(op, column, literal.value)
        operands = [_convert_to_numeric(self.evaluate(node)) for node in (left, right)]
        _check_size(jax.eval_shape(jnp.subtract, *operands))
        return _COMPARISON_OPERATORS[type(op)](*operands)

    def _compare_labels(self, op: ast.cmpop, column: ast.AST, label: str) -> np.ndarray:
        if (labels := self._get_labels(column)) is None or not isinstance(op, ast.Eq | ast.NotEq):
            raise BadInput("text can only be compared with a column, by == or !=.")
        if not (is_equal := labels == label).any():
            suggestion = format_suggestion(label, np.unique(labels))
            raise BadInput(f"'{get_referenced_name(column)}' is never '{label}'. {suggestion}")
        return is_equal if isinstance(op, ast.Eq) else ~is_equal

    def _find_group_indices(self, node: ast.AST, group_labels: list[str]) -> np.ndarray | None:
        """Return the indices in `group_labels` of the constant or column `node`, or None for any other node."""
        labels = np.asarray(str(node.value)) if isinstance(node, ast.Constant) else self._get_labels(node)
        if labels is None:
            return None
        group_indices = {label: index for index, label in enumerate(group_labels)}
        if unknown_labels := set(labels.flat) - set(group_indices):
            label = min(unknown_labels)
            raise BadInput(
                f"the index {ast.unparse(node)} has '{label}', which is not a group. "
                f"{format_suggestion(label, group_labels)}"
            )
        return np.vectorize(group_indices.__getitem__, otypes=[int])(labels)

    def _evaluate_index(self, node: ast.AST, axis_length: int) -> Value:
        """Return the slice, mask or integer indices that `node` denotes. Concrete indices are bounds-checked."""
        if isinstance(node, ast.Slice):
            bounds = (None if part is None else self.evaluate(part) for part in (node.lower, node.upper, node.step))
            start, stop, step = (None if bound is None else int(bound) for bound in bounds)
            return slice(start, stop, step)
        index = self.evaluate(node)
        if not _is_concrete(index):
            return index.astype(int)
        if np.asarray(index).dtype == bool and np.shape(index) == (axis_length,):
            return index
        indices = np.asarray(_convert_to_numeric(index), float)
        min_index = -axis_length if isinstance(index, int) else 0
        is_invalid = (indices % 1 != 0) | (indices >= axis_length) | (indices < min_index)
        if is_invalid.any():
            raise BadInput(
                f"the index {ast.unparse(node)} has {indices[is_invalid].flat[0]:g}, but indices run from 0 to "
                f"{axis_length - 1}. To look groups up by value, give the parameter 'by'."
            )
        return indices.astype(int)

    def _find_group_labels(self, base: ast.AST) -> list[str] | None:
        """Return the labels of the first parameter in `base` that has `by` and is not already subscripted."""
        subscripts = (node for node in ast.walk(base) if isinstance(node, ast.Subscript))
        subscripted_names = {name for node in subscripts for name in find_referenced_names(node)}
        names = (name for name in find_referenced_names(base) if name not in subscripted_names)
        return next(filter(None, map(self.scope.get_group_labels, names)), None)

    def _evaluate_subscript(self, base: ast.AST, index: ast.AST) -> Value:
        array = _convert_to_numeric(self.evaluate(base))
        index_nodes = index.elts if isinstance(index, ast.Tuple) else [index]
        group_labels = self._find_group_labels(base)
        indices: list[Value] = []
        axis = 0
        for position, node in enumerate(index_nodes):
            if isinstance(node, ast.Constant) and node.value in (None, ...):
                indices.append(node.value)
                if node.value is ...:
                    axis = np.ndim(array) - (len(index_nodes) - position - 1)
                continue
            if axis >= np.ndim(array):
                raise BadInput(
                    f"{ast.unparse(base)} has shape {list(np.shape(array))}, "
                    f"so it cannot take the index {ast.unparse(node)}. Give it 'shape' or 'by'."
                )
            axis_length = array.shape[axis]
            group_indices = None
            if group_labels and axis == 0 and axis_length == len(group_labels):
                group_indices = self._find_group_indices(node, group_labels)
            indices.append(self._evaluate_index(node, axis_length) if group_indices is None else group_indices)
            axis += 1
        if _is_concrete(array, indices):
            _check_size(jax.eval_shape(lambda: jnp.asarray(array)[tuple(indices)]))
            return array[tuple(indices)]
        return jnp.asarray(array).at[tuple(indices)].get(mode="fill", fill_value=np.nan)
