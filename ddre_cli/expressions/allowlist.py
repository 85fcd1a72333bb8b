"""The names that an expression may use. They are listed one by one, since jax.numpy also has `load` and `save`."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy import special
lazy from numpyro import distributions as numpyro_distributions

CONSTANTS = frozendict(pi=math.pi, e=math.e, inf=math.inf)
RECURSION_HINT = "For a recursion or a loop, as in an autoregression or an ODE, use a target of type: numpyro."
LOOP_FUNCTION_NAMES = ("scan", "fori_loop", "while_loop", "odeint", "solve_ivp", "reduce", "accumulate", "lfilter")

_NUMPY_NAMES = """
abs absolute add all amax amin any append arange arccos arccosh arcsin arcsinh arctan arctan2 arctanh acos acosh asin
asinh atan atan2 atanh argmax argmin array asarray average cbrt ceil clip column_stack concatenate copysign cos cosh
cross cumprod cumsum deg2rad degrees diag diagonal diff divide dot einsum equal exp exp2 expand_dims expm1 eye flip
floor floor_divide fmod full full_like greater greater_equal heaviside hstack hypot i0 inner interp isfinite isinf
isnan kron less less_equal linspace log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor
matmul max maximum mean median min minimum mod multiply negative not_equal ones ones_like outer polyval pow power prod
ptp rad2deg radians ravel reciprocal remainder repeat reshape roll round sign sin sinc sinh sort sqrt square squeeze
stack std subtract sum tan tanh tensordot tile trace transpose trapezoid tril triu trunc var vdot vstack where zeros
zeros_like
"""
_SPECIAL_NAMES = """
beta betainc betaln digamma entr erf erfc erfinv exp1 expi expit expn factorial gamma gammainc gammaincc gammaln
hyp1f1 hyp2f1 i0e i1 i1e kl_div log_ndtr log_softmax logit logsumexp multigammaln ndtr ndtri poch polygamma rel_entr
softmax spence xlog1py xlogy zeta
"""
_LINEAR_ALGEBRA_NAMES = "cholesky det inv norm solve"
_ACTIVATION_NAMES = "log_sigmoid relu sigmoid softplus"
_TRANSFORM_NAMES = """
AffineTransform ComposeTransform CorrCholeskyTransform ExpTransform LowerCholeskyAffine OrderedTransform PowerTransform
SigmoidTransform SimplexToOrderedTransform SoftplusTransform StickBreakingTransform
"""

FUNCTIONS: frozendict[str, Callable[..., Any]] = frozendict(
    (name, getattr(module, name))
    for module, names in (
        (jnp, _NUMPY_NAMES),
        (special, _SPECIAL_NAMES),
        (jnp.linalg, _LINEAR_ALGEBRA_NAMES),
        (jax.nn, _ACTIVATION_NAMES),
    )
    for name in names.split()
)


@cache
def get_distributions() -> dict[str, Callable[..., Any]]:
    """Return NumPyro's distributions and transforms by name, with `Flat` for the improper uniform on the real line."""
    module = numpyro_distributions
    class_names = [name for name in module.__all__ if name[0].isupper() and name != "Distribution"]
    constructors = {name: getattr(module, name) for name in class_names}
    constructors |= {name: getattr(module.transforms, name) for name in _TRANSFORM_NAMES.split()}
    return constructors | {"Flat": lambda: module.ImproperUniform(module.constraints.real, (), ())}
