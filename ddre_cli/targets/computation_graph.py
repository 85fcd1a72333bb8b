"""A JAX function as a graph that records which discrete variables each element of each array depends on.

The analysis is conservative: a primitive without a rule makes every output depend on every input.
"""

import graphlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from jaxtyping import Int

from ddre_cli.targets import factor_thresholds as thresholds
from ddre_cli.targets import primitives
from ddre_cli.targets.scopes import EMPTY_SCOPE, ScopeTable


@dataclass(eq=False)
class Node:
    """One array of a computation.

    Attributes:
        shape: Its shape.
        dtype: Its dtype.
        value: Its value, if no argument of the function affects it.
        scope_ids: The scope of each element, or None if no discrete variable affects it.
        order: An upper bound on the number of variables in a term, when an element is written as a sum of terms.
        is_nonnegative: Whether every element is known to be at least 0.
        operation: The name of its primitive; empty for an argument or a constant.
        equation: The equation that computes it from `inputs`, as its output number `output_index`.
    """

    shape: tuple[int, ...]
    dtype: Any
    value: np.ndarray | None = None
    scope_ids: Int[np.ndarray, "..."] | None = None
    order: int = 0
    is_nonnegative: bool = False
    operation: str = ""
    equation: JaxprEqn = None
    inputs: tuple[Node, ...] = field(default=(), repr=False)
    output_index: int = 0

    @classmethod
    def from_value(cls, value: Any, dtype: Any) -> Node:
        """Return the constant `value`, with `dtype`."""
        if jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
            return cls(value.shape, dtype, value)
        value = np.asarray(value, dtype)
        return cls(value.shape, dtype, value, is_nonnegative=bool(np.all(value >= 0)))

    @property
    def is_dependent(self) -> bool:
        """Whether a discrete variable may affect it."""
        return self.scope_ids is not None

    def get_scope_ids(self) -> Int[np.ndarray, "..."]:
        """Return the scope of each element, which is empty if the node is not dependent."""
        return np.broadcast_to(EMPTY_SCOPE, self.shape) if self.scope_ids is None else self.scope_ids

    def equals_constant(self, constant: float) -> bool:
        """Whether every element is known to equal `constant`."""
        return self.value is not None and bool(np.all(self.value == constant))


def bind_equation(equation: JaxprEqn, operands: Sequence[Any], **overrides: Any) -> list[Any]:
    """Apply the primitive of `equation` to `operands`, with those of `overrides` that are its parameters."""
    parameters = {name: overrides.get(name, value) for name, value in equation.params.items()}
    results = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(parameters))
    return list(results) if equation.primitive.multiple_results else [results]


def _apply_eagerly(equation: JaxprEqn, operands: Sequence[Any], **overrides: Any) -> list[Any]:
    function = primitives.NUMPY_IMPLEMENTATIONS.get(equation.primitive.name)
    if function and all(isinstance(operand, np.ndarray) for operand in operands):
        return [np.asarray(function(*operands, **equation.params))]
    return bind_equation(equation, operands, **overrides)


def sort_nodes(roots: Iterable[Node], get_inputs: Callable[[Node], Iterable[Node]]) -> list[Node]:
    """Return the nodes that `get_inputs` reaches from `roots`, each after its inputs."""
    inputs: dict[Node, list[Node]] = {}
    stack = list(roots)
    while stack:
        if (node := stack.pop()) not in inputs:
            inputs[node] = list(get_inputs(node))
            stack += inputs[node]
    return list(graphlib.TopologicalSorter(inputs).static_order())


def evaluate_nodes(roots: Iterable[Node], arguments: Mapping[Node, Any]) -> dict[Node, Any]:
    """Compute `roots` and all that they need in JAX, from the values of the function's `arguments`."""
    values = dict(arguments)
    outputs: dict[tuple[int, tuple[Node, ...]], list[Any]] = {}
    for node in sort_nodes(roots, lambda node: node.inputs):
        if node.value is not None:
            values[node] = node.value
        elif node not in values:
            if (key := (id(node.equation), node.inputs)) not in outputs:
                outputs[key] = bind_equation(node.equation, [values[each] for each in node.inputs])
            values[node] = outputs[key][node.output_index]
    return values


def align_dot_operands(operands: Sequence[Any], dimension_numbers: Any) -> list[Any]:
    """Reshape the two `operands` of `dot_general` to [batch, free, contracted], as its `dimension_numbers` say."""
    aligned = []
    for operand, contracted, batch in zip(operands, *dimension_numbers):
        free = [axis for axis in range(operand.ndim) if axis not in (*contracted, *batch)]
        shape = [math.prod(operand.shape[axis] for axis in axes) for axes in (batch, free, contracted)]
        aligned.append(operand.transpose([*batch, *free, *contracted]).reshape(shape))
    return aligned


def is_linear(node: Node) -> bool:
    """Whether `node` is an affine function of its dependent inputs."""
    is_dependent = [each.is_dependent for each in node.inputs]
    if node.operation in primitives.STRUCTURAL:
        return node.dtype != bool and not any(is_dependent[primitives.STRUCTURAL[node.operation] or len(node.inputs) :])
    match node.operation:
        case "add" | "add_any" | "sub" | "neg" | "copy" | "reduce_sum" | "cumsum":
            return True
        case "mul" | "dot_general":
            return not all(is_dependent)
        case "div":
            return node.dtype.kind == "f" and not is_dependent[1]
        case "scatter" | "scatter-add" | "scatter-sub":
            return not is_dependent[1]
        case "select_n":
            return node.dtype != bool and not is_dependent[0]
        case "convert_element_type":
            return node.inputs[0].dtype.kind + node.dtype.kind in ("ff", "if", "ii")
    return False


class GraphBuilder:
    """Builds the nodes of functions of `variable_count` discrete variables.

    Attributes:
        table: The scopes that the nodes refer to.
    """

    def __init__(self, variable_count: int) -> None:
        self.table = ScopeTable(variable_count)

    def apply_function(self, function: Callable[..., Any], *inputs: Node) -> Node:
        """Trace `function`, which returns one array, and return the node of its result for `inputs`."""
        jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(node.shape, node.dtype) for node in inputs))
        return self._inline_jaxpr(jaxpr, inputs)[0]

    def _inline_jaxpr(self, jaxpr: Jaxpr, inputs: Sequence[Node]) -> list[Node]:
        constants = [Node.from_value(value, each.aval.dtype) for each, value in zip(jaxpr.constvars, jaxpr.consts)]
        nodes = dict(zip(jaxpr.all_invars, [*constants, *inputs], strict=True))

        def get_node(atom: Any) -> Node:
            return Node.from_value(atom.val, atom.aval.dtype) if isinstance(atom, Literal) else nodes[atom]

        for equation in jaxpr.eqns:
            nodes |= zip(equation.outvars, self._apply_equation(equation, tuple(map(get_node, equation.invars))))
        return list(map(get_node, jaxpr.outvars))

    def _apply_equation(self, equation: JaxprEqn, inputs: tuple[Node, ...]) -> list[Node]:
        operation = equation.primitive.name
        if operation in primitives.CALLS:
            return self._inline_jaxpr(next(jaxprs_in_params(equation.params)), inputs)
        avals = [variable.aval for variable in equation.outvars]
        if not avals:
            return []
        if all(node.value is not None for node in inputs):
            values = _apply_eagerly(equation, [node.value for node in inputs])
            return [Node.from_value(value, aval.dtype) for value, aval in zip(values, avals)]
        if operation == "custom_jvp_call" and equation.params["call_jaxpr"].debug_info.func_name == "logaddexp":
            operation = "logaddexp"
        nodes = [
            Node(aval.shape, aval.dtype, operation=operation, equation=equation, inputs=inputs, output_index=index)
            for index, aval in enumerate(avals)
        ]
        if any(node.is_dependent for node in inputs):
            for node, scope_ids in zip(nodes, self._propagate_scopes(nodes), strict=True):
                node.scope_ids = np.asarray(scope_ids)
                node.order = self._compute_order(node)
        for node in nodes:
            node.is_nonnegative = _is_nonnegative(node)
        return nodes

    def _compute_order(self, node: Node) -> int:
        orders = [each.order for each in node.inputs]
        if is_linear(node):
            return max(orders)
        order = self.table.get_max_size(node.get_scope_ids())
        match node.operation:
            case "mul" | "dot_general":
                return min(order, sum(orders))
            case "square":
                return min(order, 2 * orders[0])
            case "integer_pow" if node.equation.params["y"] >= 0:
                return min(order, node.equation.params["y"] * orders[0])
            case "pow" if node.inputs[1].equals_constant(2):
                return min(order, 2 * orders[0])
            case "select_n" if node.inputs[0].dtype == bool:
                return min(order, orders[0] + max(orders[1:]))
        return order

    def _propagate_scopes(self, outputs: Sequence[Node]) -> Sequence[np.ndarray]:
        """Return the scopes of each of `outputs`, which one equation computes."""
        node = outputs[0]
        operation = node.operation
        parameters = node.equation.params
        dependent = [each.scope_ids for each in node.inputs if each.scope_ids is not None]
        if operation == "select_n" and (which := node.inputs[0].value) is not None:
            return [np.choose(which.astype(int), [each.get_scope_ids() for each in node.inputs[1:]], mode="clip")]
        if operation in primitives.ELEMENTWISE:
            scope_ids = self.table.unite_arrays(dependent, node.shape)
            factors = [each.value for each in node.inputs if operation == "mul" and each.value is not None]
            return [np.where(factors[0] == 0, EMPTY_SCOPE, scope_ids) if factors else scope_ids]
        if operation in primitives.REDUCTIONS:
            return [self.table.unite_axes(dependent[0], parameters["axes"])]
        if operation in primitives.CUMULATIVE or operation == "sort":
            axes = [parameters["dimension" if operation == "sort" else "axis"]]
            scope_ids = self.table.unite_axes(self.table.unite_arrays(dependent, node.shape), axes)
            return [np.broadcast_to(np.expand_dims(scope_ids, axes), node.shape)] * len(outputs)
        if operation in primitives.CUSTOM_DERIVATIVE_CALLS:  # not inlined, which would lose the derivative
            return [each.get_scope_ids() for each in self._inline_jaxpr(parameters["call_jaxpr"], node.inputs)]
        if operation in primitives.STRUCTURAL:
            operand_count = primitives.STRUCTURAL[operation] or len(node.inputs)
            if all(each.value is not None for each in node.inputs[operand_count:]):
                operands = [each.get_scope_ids() for each in node.inputs[:operand_count]]
                indices = [each.value for each in node.inputs[operand_count:]]
                return _apply_eagerly(node.equation, operands + indices, fill_value=EMPTY_SCOPE)
        if operation in primitives.SCATTERS and node.inputs[1].value is not None:
            return [self._propagate_scatter(node)]
        if operation == "gather":
            return [self._propagate_dynamic_gather(node)]
        if operation == "dot_general":
            return [self._propagate_dot(node)]
        if operation == "scan":
            return self._propagate_scan(outputs)
        union = self.table.unite_axes(np.concatenate([ids.ravel() for ids in dependent]), [0])
        return [np.broadcast_to(union, each.shape) for each in outputs]

    def _propagate_dynamic_gather(self, node: Node) -> np.ndarray:
        """An element depends on its index, and on every element of the operand that some index would select."""
        operand, indices = node.inputs
        dimensions = node.equation.params["dimension_numbers"]
        index_ids = self.table.unite_axes(indices.get_scope_ids(), [len(indices.shape) - 1])
        parts = [np.expand_dims(index_ids, dimensions.offset_dims)]
        if operand.scope_ids is not None:
            axes = dimensions.start_index_map
            united = np.broadcast_to(
                np.expand_dims(self.table.unite_axes(operand.scope_ids, axes), axes), operand.shape
            )
            zeros = np.zeros(indices.shape, indices.dtype)
            parts.append(np.asarray(bind_equation(node.equation, [united, zeros], fill_value=EMPTY_SCOPE)[0]))
        return self.table.unite_arrays(parts, node.shape)

    def _propagate_scatter(self, node: Node) -> np.ndarray:
        """An element depends on the operand's, and on each update whose destination it is."""
        operand, indices, updates = node.inputs
        size = math.prod(node.shape)

        def add_updates(values: Any) -> Any:
            dimensions = node.equation.params["dimension_numbers"]
            mode = node.equation.params["mode"]
            return jax.lax.scatter_add(np.zeros(node.shape), indices.value, values, dimensions, mode=mode)

        (destinations,) = jax.vjp(add_updates, np.zeros(updates.shape))[1](np.arange(1.0, size + 1).reshape(node.shape))
        segments = np.asarray(destinations).astype(int).ravel() - 1
        update_ids = self.table.unite_segments(updates.get_scope_ids().ravel(), segments, size)
        return self.table.unite_arrays([operand.get_scope_ids(), update_ids.reshape(node.shape)], node.shape)

    def _propagate_dot(self, node: Node) -> np.ndarray:
        """An element depends on its row and its column, except where a constant operand is zero."""
        dimension_numbers = node.equation.params["dimension_numbers"]
        left, right = align_dot_operands([each.get_scope_ids() for each in node.inputs], dimension_numbers)
        shape = (len(left), left.shape[1], right.shape[1])
        masks = [np.ones(each.shape, bool) if each.value is None else each.value != 0 for each in node.inputs]
        left_mask, right_mask = align_dot_operands(masks, dimension_numbers)
        if not all(map(np.all, masks)) and math.prod(shape) * left.shape[2] <= thresholds.MAX_ANALYZED_PRODUCTS:
            products = left[:, :, None] * right_mask[:, None] + left_mask[:, :, None] * right[:, None]
            return self.table.unite_axes(products, [3]).reshape(node.shape)  # the constant's scopes are all 0
        parts = [self.table.unite_axes(left, [2])[:, :, None], self.table.unite_axes(right, [2])[:, None]]
        return self.table.unite_arrays(parts, shape).reshape(node.shape)

    def _propagate_scan(self, outputs: Sequence[Node]) -> list[np.ndarray]:
        """Analyze the body once for each step."""
        parameters = outputs[0].equation.params
        constants, carry, sequences = map(list, parameters["ft_in"].update(outputs[0].inputs).unpack())
        stacked = [np.zeros(node.shape, int) for node in outputs[len(carry) :]]
        for step in range(parameters["length"])[:: -1 if parameters["reverse"] else 1]:
            slices = [_copy_analysis(node, step) for node in sequences]
            results = self._inline_jaxpr(parameters["jaxpr"], [*constants, *carry, *slices])
            carry = [_copy_analysis(node, ...) for node in results[: len(carry)]]
            for scope_ids, node in zip(stacked, results[len(carry) :], strict=True):
                scope_ids[step] = node.get_scope_ids()
        return [*(node.get_scope_ids() for node in carry), *stacked]


def _copy_analysis(node: Node, index: Any) -> Node:
    """Return what is known of `node[index]`, as a node without inputs."""
    shape = node.shape if index is ... else node.shape[1:]
    value = None if node.value is None else node.value[index, ...] if index is not ... else node.value
    return Node(shape, node.dtype, value, np.asarray(node.scope_ids[index]) if node.scope_ids is not None else None)


def _is_nonnegative(node: Node) -> bool:
    if node.dtype == bool or node.operation in ("abs", "exp", "square"):
        return True
    if node.operation == "integer_pow":
        return node.equation.params["y"] % 2 == 0 or node.inputs[0].is_nonnegative
    if node.operation == "max":
        return any(each.is_nonnegative for each in node.inputs)
    if node.operation == "select_n":
        return all(each.is_nonnegative for each in node.inputs[1:])
    if node.operation in primitives.STRUCTURAL:
        return all(each.is_nonnegative for each in node.inputs[: primitives.STRUCTURAL[node.operation]])
    is_monotone = node.operation in ("add", "mul", "dot_general", "reduce_sum", "convert_element_type")
    return is_monotone and all(each.is_nonnegative for each in node.inputs)
