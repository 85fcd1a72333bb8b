"""A log density that is evaluated on the host by a function that JAX cannot trace."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Self

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Bool, Float

from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.numerics.types import Array
from ddre_cli.runtime.threads import get_core_count

NOMINAL_COST = 100_000  # array elements that JAX computes in the time of a typical call to SciPy
BATCH_SIZE_PER_CORE = 128  # the deadline is checked between batches
MAX_CACHE_SIZE = 50_000  # points; each kernel evaluates the chains' positions again
DIFFERENCE_STEP = 1e-7  # about the square root of the rounding error, relative to 1 + |x|


@dataclass(frozen=True, kw_only=True)
class GradientFreeDensity(LogDensity):
    """A target whose every evaluation is a call to Python, so none is repeated or spent on padding."""

    evaluate: Callable[[np.ndarray], np.ndarray]  # points [n, d] → log densities [n]
    cache: dict[bytes, float] = field(default_factory=dict)
    has_gradient: ClassVar[bool] = False

    @classmethod
    def wrap_function(
        cls, evaluate: Callable[[np.ndarray], np.ndarray], initializer: Partial, is_unscaled: Bool[np.ndarray, " d"]
    ) -> Self:
        """Return the target of `evaluate`. The other arguments are those of `LogDensity.create`."""

        def call_from_jax(x: Array, y: Array) -> Array:
            result = jax.ShapeDtypeStruct((1,), x.dtype)
            return jax.pure_callback(evaluate, result, x[None], vmap_method="sequential")[0]

        batch_size = BATCH_SIZE_PER_CORE * get_core_count()
        return cls(
            Partial(call_from_jax), initializer, is_unscaled, np.zeros(0), NOMINAL_COST, batch_size, evaluate=evaluate
        )

    def _evaluate_unmasked(self, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " n"]:
        if len(self.cache) > MAX_CACHE_SIZE:
            self.cache.clear()
        keys = [row.tobytes() for row in x]
        new_rows = list({key: index for index, key in enumerate(keys) if key not in self.cache}.values())
        for start in range(0, len(new_rows), self.batch_size):
            self.check_deadline()
            rows = new_rows[start : start + self.batch_size]
            self.cache.update(zip((keys[row] for row in rows), self.evaluate(x[rows]).tolist()))
        return np.array([self.cache[key] for key in keys], float)

    def log_prob_and_grad(
        self, x: Float[np.ndarray, "n d"]
    ) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, "n d"]]:
        """Return the log density and its forward differences at each row of `x`, for the mode search alone."""
        log_prob = self.log_prob(x)
        is_finite = np.isfinite(log_prob)
        steps = DIFFERENCE_STEP * (1 + np.abs(x[is_finite]))
        stencil = x[is_finite, None] + steps[:, None] * np.eye(self.dim)
        shifted_log_prob = self.log_prob(stencil.reshape(-1, self.dim)).reshape(steps.shape)
        gradient = np.zeros(x.shape)
        gradient[is_finite] = (shifted_log_prob - log_prob[is_finite, None]) / steps
        return log_prob, np.where(np.isfinite(gradient), gradient, 0)
