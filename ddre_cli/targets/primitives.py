"""Classes of JAX primitives, and NumPy versions of the common ones, which need no compilation."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

# Each output element depends only on the input elements at the same index. "logaddexp" is a `custom_jvp_call`.
ELEMENTWISE = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt igamma igammac
    integer_pow is_finite le lgamma log log1p log2 logaddexp logistic lt max min mul ne neg nextafter not or polygamma
    pow regularized_incomplete_beta rem round rsqrt select_n sign sin sinh sqrt square stop_gradient sub tan tanh xor
    zeta
    """.split()  # noqa: SIM905
)
# Each output element is a copy of one element of an operand. The value is the number of leading inputs that are
# operands, or None for all; the other inputs are indices.
STRUCTURAL: frozendict[str, int | None] = frozendict(
    dict.fromkeys(("broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "slice", "split", "squeeze")),
    stack=None,
    tile=None,
    transpose=None,
    unstack=None,
    gather=1,
    dynamic_slice=1,
    dynamic_update_slice=2,
)
REDUCTIONS = frozenset(
    ("argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum")
)
CUMULATIVE = frozenset(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"))
SCATTERS = frozenset(("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"))
CALLS = frozenset(("jit", "closed_call", "call", "checkpoint", "remat2"))
CUSTOM_DERIVATIVE_CALLS = frozenset(("custom_jvp_call", "custom_vjp_call"))


def _broadcast_in_dim(x: np.ndarray, shape: Sequence[int], broadcast_dimensions: Sequence[int], **_: Any) -> np.ndarray:
    new_axes = [axis for axis in range(len(shape)) if axis not in broadcast_dimensions]
    return np.broadcast_to(np.expand_dims(x, new_axes), shape)


def _slice_dynamically(x: np.ndarray, *starts: np.ndarray, slice_sizes: Sequence[int]) -> np.ndarray:
    clamped = [min(max(int(start), 0), length - size) for start, length, size in zip(starts, x.shape, slice_sizes)]
    return x[tuple(slice(start, start + size) for start, size in zip(clamped, slice_sizes))]


def _ignore_parameters(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands, **_: function(*operands)


# Each takes the primitive's inputs and parameters. The caller casts the result to the primitive's dtype.
NUMPY_IMPLEMENTATIONS: frozendict[str, Callable[..., Any]] = frozendict(
    {
        **{
            name: _ignore_parameters(getattr(operator, name))
            for name in ("add", "sub", "mul", "neg", "eq", "ne", "lt", "le", "gt", "ge")
        },
        **{name: _ignore_parameters(getattr(np, name)) for name in ("log", "log1p", "exp", "sqrt", "abs")},
        "and": operator.and_,
        "or": operator.or_,
        "not": operator.invert,
        "max": np.maximum,
        "min": np.minimum,
        "convert_element_type": _ignore_parameters(np.asarray),
        "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
        "reduce_and": lambda x, axes, **_: x.all(axis=tuple(axes)),
        "reduce_or": lambda x, axes, **_: x.any(axis=tuple(axes)),
        "reduce_sum": lambda x, axes, **_: x.sum(axis=tuple(axes)),
        "broadcast_in_dim": _broadcast_in_dim,
        "concatenate": lambda *operands, dimension: np.concatenate(operands, dimension),
        "dynamic_slice": _slice_dynamically,
        "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(new_sizes),
        "slice": lambda x, start_indices, limit_indices, strides: x[
            tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
        ],
        "squeeze": lambda x, dimensions: x.squeeze(tuple(dimensions)),
        "stack": lambda *operands, axis: np.stack(operands, axis),
        "transpose": lambda x, permutation: x.transpose(permutation),
    }
)
