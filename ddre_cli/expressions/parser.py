"""Parsing and validation of expressions: Python's syntax for arithmetic on arrays, and nothing else of Python."""

import ast

import numpy as np

from ddre_cli import limits
from ddre_cli.errors import BadInput
from ddre_cli.expressions.allowlist import RECURSION_HINT
from ddre_cli.expressions.interpreter import (
    ALLOWED_NODE_TYPES,
    MAX_QUOTED_LENGTH,
    Interpreter,
    Scope,
    Value,
    find_referenced_names,
    get_referenced_name,
)
from ddre_cli.limits import enforce_limit
from ddre_cli.numerics.types import Array
from ddre_cli.user_code.loader import wrap_user_errors

_HINTS: dict[type, str] = {
    ast.Attribute: "Attribute access is not allowed: write sum(x) for x.sum(), and col('a.b') for a column.",
    ast.BitXor: "Write powers as x ** 2.",
    **dict.fromkeys((ast.ListComp, ast.GeneratorExp, ast.Lambda, ast.NamedExpr), RECURSION_HINT),
}
# Distributions whose every argument may be traced, so that a literal one can change without a new compiled program.
_TRACEABLE_DISTRIBUTIONS = (
    "Normal",
    "HalfNormal",
    "LogNormal",
    "Cauchy",
    "HalfCauchy",
    "Laplace",
    "Logistic",
    "StudentT",
    "Exponential",
    "Gamma",
    "InverseGamma",
    "Beta",
)
_MAX_TRACEABLE_LITERAL = 1e300  # a larger integer may overflow float64


def _compute_depth(tree: ast.AST) -> int:
    """Return the nesting depth of `tree`. A left-associative chain is one level, since it is evaluated iteratively."""
    max_depth = 0
    stack = [(tree, 1)]
    while stack:
        node, depth = stack.pop()
        max_depth = max(max_depth, depth)
        for child in ast.iter_child_nodes(node):
            continues_chain = child is getattr(node, "left", None) and isinstance(child, ast.BinOp)
            stack.append((child, depth if continues_chain else depth + 1))
    return max_depth


def _has_ambiguous_logic(node: ast.AST) -> bool:
    """Whether `node` compares an unparenthesized `&` or `|`, which Python binds first."""
    if not isinstance(node, ast.Compare):
        return False
    first, *operands, last = node.left, *node.comparators
    # The tree has no parentheses, but they make the comparison's source range extend beyond the operand's.
    if (first.lineno, first.col_offset) == (node.lineno, node.col_offset):
        operands.append(first)
    if (last.end_lineno, last.end_col_offset) == (node.end_lineno, node.end_col_offset):
        operands.append(last)
    return any(isinstance(each, ast.BinOp) and isinstance(each.op, ast.BitAnd | ast.BitOr) for each in operands)


def _parse_text(text: str, location: str) -> ast.expr:
    """Return the validated syntax tree of `text`. Error messages start with `location`."""
    enforce_limit(
        len(text), limits.MAX_EXPRESSION_CHARACTERS, f"{location}: characters", "Use a target of type python."
    )
    try:
        tree = ast.parse(f"({text}\n)", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = getattr(error, "msg", "too complex")
        raise BadInput(f"{location}: '{text[:MAX_QUOTED_LENGTH]}' is not an expression ({cause}).") from None
    enforce_limit(_compute_depth(tree), limits.MAX_EXPRESSION_DEPTH, f"{location}: levels of nesting", "Simplify it.")
    for node in ast.walk(tree):
        is_unsupported_literal = isinstance(node, ast.Constant) and isinstance(node.value, bytes | complex)
        if is_unsupported_literal or not isinstance(node, ALLOWED_NODE_TYPES):
            hint = _HINTS.get(type(node), "")
            raise BadInput(f"{location}: {type(node).__name__} is not part of the expression language. {hint}")
        if _has_ambiguous_logic(node):
            raise BadInput(
                f"{location}: & and | bind more tightly than comparisons. "
                "Write (x > 0) & (x < 1), or use 'and' and 'or'."
            )
    return tree


def _is_traceable_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < _MAX_TRACEABLE_LITERAL


def _find_traceable_literals(tree: ast.AST) -> list[ast.Constant]:
    """Return the numeric literals in `tree` that are arguments of one of `_TRACEABLE_DISTRIBUTIONS`."""
    return [
        argument
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and get_referenced_name(node.func) in _TRACEABLE_DISTRIBUTIONS
        for argument in (*node.args, *(keyword.value for keyword in node.keywords))
        if isinstance(argument, ast.Constant) and _is_traceable_number(argument.value)
    ]


class Expression:
    """A parsed expression.

    Args:
        text: Its source.
        location: Its key in the config, with which error messages start.

    Attributes:
        referenced_names: The names of the variables, data and constants that it uses.
        literals: The numeric literals that `evaluate` can replace with traced values, with shape [literal count].

    Raises:
        BadInput: If `text` is not in the expression language, or exceeds a limit.
    """

    def __init__(self, text: str, location: str) -> None:
        self.location = location
        self._tree = _parse_text(text, location)
        self._literal_nodes = _find_traceable_literals(self._tree)
        self.referenced_names = set(find_referenced_names(self._tree))
        self.literals = np.array([node.value for node in self._literal_nodes], float)

    def subscripts_name(self, name: str) -> bool:
        """Return whether the expression indexes `name` directly, as in `name[group]`."""
        subscripts = (node for node in ast.walk(self._tree) if isinstance(node, ast.Subscript))
        return any(get_referenced_name(node.value) == name for node in subscripts)

    def evaluate(self, scope: Scope, literals: Array | None = None) -> Value:
        """Evaluate the expression.

        Args:
            scope: The bindings of its names.
            literals: Replacements for `self.literals`, with the same shape.

        Returns:
            Its value, which is concrete unless it depends on a traced value.

        Raises:
            BadInput: If the evaluation raises any exception.
        """
        replacements: dict[ast.AST, Value] = {}
        if literals is not None:
            replacements = {node: literals[index] for index, node in enumerate(self._literal_nodes)}
        with wrap_user_errors(self.location):
            try:
                return Interpreter(scope, replacements).evaluate(self._tree)
            except BadInput as error:
                raise BadInput(f"{self.location}: {error}") from None
