"""The log density of a user's function of one vector, in JAX or in any other Python."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from ddre_cli.errors import BadInput
from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.numerics.types import Array
from ddre_cli.targets import thresholds
from ddre_cli.targets.constraint_specs import IntervalSpec
from ddre_cli.user_code.loader import wrap_user_errors
lazy from ddre_cli.numerics.gradient_free_density import GradientFreeDensity
lazy from ddre_cli.user_code.parallel_evaluation import ParallelEvaluator

logger = logging.getLogger(__name__)


def scale_initial_noise(noise: Array, y: Array) -> Array:
    """Return the initial point for `noise`, for a target that has no prior and does not use `y`."""
    return thresholds.UNINFORMED_INITIAL_SCALE * noise


def _evaluate_in_box(function: Callable[[Array], Array], box: IntervalSpec, u: Array) -> Array:
    """Return the log density of the logits `u` [..., d] of a point in `box`, in NumPy or JAX as `u` is."""
    xp = u.__array_namespace__()
    lower = np.asarray(box.lower)
    width = np.asarray(box.upper) - lower
    log_fractions = -xp.logaddexp(0, -u)
    log_jacobian = xp.sum(np.log(width) + 2 * log_fractions - u, axis=-1)
    return function(lower + width * xp.exp(log_fractions)) + log_jacobian


def _require_one_number(result: Any, location: object) -> None:
    dtype = getattr(result, "dtype", np.dtype(float if isinstance(result, int | float) else object))
    if math.prod(getattr(result, "shape", ())) != 1 or dtype.kind not in "fiub":
        actual = f"shape {list(result.shape)}" if getattr(result, "shape", ()) else type(result).__name__
        raise BadInput(f"{location}: the function must return one number, but it returns {actual}.")


def _check_on_host(function: Callable[[np.ndarray], Any], dim: int, box: IntervalSpec | None, location: object) -> None:
    """Check the result of `function` at the first of a few points at which it raises no numerical error."""
    fractions = np.random.default_rng(0).random((thresholds.FUNCTION_PROBE_COUNT, dim))
    if box:
        points = np.asarray(box.lower) * (1 - fractions) + np.asarray(box.upper) * fractions
    else:  # each point has one sign, because a function's domain is often an orthant
        points = thresholds.UNINFORMED_INITIAL_SCALE * fractions * np.resize([1, -1], (len(fractions), 1))
    with wrap_user_errors(location):
        for point in points[:-1]:
            try:
                return _require_one_number(function(point), location)
            except (ArithmeticError, ValueError) as error:
                if isinstance(error, BadInput):
                    raise
        _require_one_number(function(points[-1]), location)


def build_function_density(
    function: Callable[..., Any], dim: int, box: IntervalSpec | None, location: object
) -> LogDensity:
    """Wrap a function, which is compiled if JAX can differentiate it, and is otherwise called at each point.

    Args:
        function: Maps a vector [dim] to one number.
        dim: The dimension.
        box: The finite bounds [dim] of the vector, or None for no bounds.
        location: The function reference or parameter that error messages name.

    Returns:
        The density of the vector or, with `box`, of its logits.

    Raises:
        BadInput: If `function` raises, or does not return one number.
    """

    def evaluate_point(x: Array) -> Array:
        return jnp.sum(function(x)).astype(float)

    initializer = Partial(scale_initial_noise)
    is_unscaled = np.full(dim, box is None)
    try:
        result = jax.eval_shape(function, np.zeros(dim))
        if getattr(result, "size", None) == 1:
            jax.eval_shape(jax.grad(evaluate_point), np.zeros(dim))
    except Exception, SystemExit:  # a library may raise anything for a traced argument; a real error recurs below
        _check_on_host(function, dim, box, location)
        logger.info("Fallback: JAX cannot differentiate %s, so it is called at each point", location)
        evaluator = ParallelEvaluator(function, location)
        evaluate = partial(_evaluate_in_box, evaluator, box) if box else evaluator
        return GradientFreeDensity.wrap_function(evaluate, initializer, is_unscaled)
    _require_one_number(result, location)
    log_density = partial(_evaluate_in_box, evaluate_point, box) if box else evaluate_point
    return LogDensity.create(Partial(lambda u, y: log_density(u)), initializer, is_unscaled)
