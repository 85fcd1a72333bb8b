"""An unnormalized log density over unconstrained vectors, evaluated in batches of a fixed size.

The samplers run on the host and call three compiled programs: the log density, its gradient and the initializer. A new
target therefore compiles little else.
"""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.tree_util import Partial
from jaxtyping import Bool, Float, Real, Shaped

from ddre_cli.numerics.batching import map_in_batches
from ddre_cli.numerics.types import Array

MAX_BATCH_ELEMENTS = 4_000_000  # bounds a batch's intermediate arrays to about 32 MB
MIN_BATCH_SIZE = 32  # amortizes the dispatch of a call
MAX_MIN_BATCH_ELEMENTS = 128_000_000  # a smaller batch keeps those of a very costly density within 1 GB
MAX_PARALLEL_BATCH_ELEMENTS = 16_000_000  # keeps one batch for each thread within the same 1 GB
MAX_BATCH_SIZE = 512  # limits the padding of a call with few rows
# Above this cost a CPU is fastest on one point at a time, which keeps more in its cache, unless a batch would turn
# matrix-vector products into matrix products.
MIN_UNBATCHED_COST = 1_000_000
INITIAL_SCALES = np.array([1, 1, 1, 1, 0.3, 3, 3, 10, 30, 300])  # for coordinates without a prior or bounds


class DeadlineExceeded(Exception):
    """An evaluation was requested after the density's `deadline`."""


def _mask_nonfinite(log_prob: Float[Array, " n"]) -> Float[Array, " n"]:
    """Return `log_prob` with -inf in place of NaN and +inf."""
    xp = log_prob.__array_namespace__()
    return xp.where(xp.isfinite(log_prob), log_prob, -np.inf)


@jax.jit
def evaluate_rows(function: Partial, x: Real[Array, "n ..."], y: Real[Array, "n c"]) -> Shaped[Array, "n ..."]:
    """Apply a function to each row.

    Args:
        function: A function of one row of `x` and one row of `y`.
        x: The points, or other inputs such as random seeds.
        y: The conditioning values.

    Returns:
        The stacked results.
    """
    return jax.vmap(function)(x, y)


@jax.jit
def evaluate_rows_with_gradient(
    function: Partial, x: Float[Array, "n d"], y: Real[Array, "n c"]
) -> tuple[Float[Array, " n"], Float[Array, "n d"]]:
    """Evaluate a log density and its gradient at each row.

    Args:
        function: The log density of one point, given one row of conditioning values.
        x: The points.
        y: The conditioning values.

    Returns:
        The log densities, with -inf for non-finite values, and the gradients in `x`, with 0 for non-finite values.
    """
    log_prob, gradient = jax.vmap(jax.value_and_grad(function))(x, y)
    return _mask_nonfinite(log_prob), jnp.where(jnp.isfinite(gradient), gradient, 0)


def _iterate_output_sizes(jaxpr: Jaxpr) -> Iterator[int]:
    """Yield the number of array elements that each equation of `jaxpr` computes, counting every iteration of a scan."""
    for equation in jaxpr.eqns:
        yield max((math.prod(getattr(variable.aval, "shape", ())) for variable in equation.outvars), default=0)
        for inner in jaxprs_in_params(equation.params):
            yield equation.params.get("length", 1) * sum(_iterate_output_sizes(inner))


def _iterate_primitives(jaxpr: Jaxpr) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from _iterate_primitives(inner)


@dataclass(frozen=True)
class LogDensity:
    """A target, at fixed conditioning values."""

    log_density: Partial  # (x [d], y [c]) → []
    initializer: Partial  # (standard normal noise [d], y [c]) → a starting point [d]
    is_unscaled: Bool[np.ndarray, " d"]  # coordinates for which `initializer` knows no scale
    y: Float[np.ndarray, "*n c"]  # the conditioning values: one row, or one row per point
    cost: int  # array elements computed per evaluation
    batch_size: int  # rows per compiled call; it bounds memory, and does not set any sample count
    deadline: float = math.inf  # the `time.monotonic` after which an evaluation raises `DeadlineExceeded`
    has_callback: bool = False  # to the user's Python or native code, which may not be thread-safe
    has_gradient: ClassVar[bool] = True  # False if `log_prob_and_grad` uses finite differences

    @classmethod
    def create(
        cls,
        log_density: Partial,
        initializer: Partial,
        is_unscaled: Bool[np.ndarray, " d"],
        y: Real[np.ndarray, " c"] | None = None,
    ) -> LogDensity:
        """Trace a log density to measure its cost and choose its batch size.

        Args:
            log_density: The log density of one point, given one row of conditioning values.
            initializer: Maps standard normal noise and conditioning values to a starting point.
            is_unscaled: The coordinates whose noise is multiplied by a random scale first.
            y: The conditioning values, or None for an unconditional target.

        Returns:
            The target.
        """
        y = np.zeros(0) if y is None else y
        x = np.zeros(len(is_unscaled))
        jaxpr = jax.make_jaxpr(lambda function, x, y: function(x, y))(log_density, x, y).jaxpr
        cost = sum(_iterate_output_sizes(jaxpr)) + 1
        if cost > MAX_BATCH_ELEMENTS / MIN_BATCH_SIZE:  # leave out the work on constants, which a batch shares
            evaluate_batch = jax.vmap(lambda function, x, y: function(x, y), (None, 0, None))
            pair_jaxpr = jax.make_jaxpr(evaluate_batch)(log_density, np.array([x, x]), y).jaxpr
            cost = max(sum(_iterate_output_sizes(pair_jaxpr)) - cost, 1)
        primitives = set(_iterate_primitives(jaxpr))
        min_batch_size = np.clip(MAX_MIN_BATCH_ELEMENTS / cost, 1, MIN_BATCH_SIZE)
        batch_size = 1 << int(math.log2(np.clip(MAX_BATCH_ELEMENTS / cost, min_batch_size, MAX_BATCH_SIZE)))
        if cost > MIN_UNBATCHED_COST and jax.default_backend() == "cpu" and "dot_general" not in primitives:
            batch_size = 1
        has_callback = any(name.endswith(("callback", "ffi_call")) for name in primitives)
        return cls(log_density, initializer, is_unscaled, y, cost, batch_size, has_callback=has_callback)

    @property
    def dim(self) -> int:
        """The number of unconstrained coordinates."""
        return len(self.is_unscaled)

    def condition(self, y: Real[np.ndarray, "*n c"]) -> LogDensity:
        """Return the target at the conditioning values `y`: one row, or one row per point to be evaluated."""
        return replace(self, y=y)

    def limit_batch_size(self, max_size: int) -> LogDensity:
        """Return the target with batches of at most `max_size` rows, for a caller that evaluates no more at once."""
        return replace(self, batch_size=min(self.batch_size, max_size))

    def with_time_limit(self, seconds: float | None) -> LogDensity:
        """Return the target with a deadline in `seconds` from now, or with none for None."""
        return replace(self, deadline=math.inf if seconds is None else time.monotonic() + seconds)

    @property
    def is_past_deadline(self) -> bool:
        """Whether the deadline has passed."""
        return time.monotonic() > self.deadline

    def check_deadline(self) -> None:
        """Raise `DeadlineExceeded` if the deadline has passed."""
        if self.is_past_deadline:
            raise DeadlineExceeded

    def _map_rows[Output](
        self, program: Callable[..., Output], function: Partial, x: Float[np.ndarray, "n d"]
    ) -> Output:
        def evaluate_batch(x: np.ndarray, y: np.ndarray) -> Output:
            self.check_deadline()
            return program(function, x, y)

        y = np.broadcast_to(self.y, (len(x), self.y.shape[-1]))
        is_parallel = not self.has_callback and self.cost * self.batch_size <= MAX_PARALLEL_BATCH_ELEMENTS
        return map_in_batches(evaluate_batch, self.batch_size, x, y, is_parallel=is_parallel)

    def _evaluate_unmasked(self, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " n"]:
        return self._map_rows(evaluate_rows, self.log_density, x)

    def log_prob(self, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " n"]:
        """Return the log density at each row of `x`, with -inf for the values that `is_nan` and `is_infinite` find."""
        return _mask_nonfinite(self._evaluate_unmasked(x))

    def is_infinite(self, x: Float[np.ndarray, "n d"]) -> Bool[np.ndarray, " n"]:
        """Return whether the log density is +inf at each row of `x`."""
        return np.isposinf(self._evaluate_unmasked(x))

    def is_nan(self, x: Float[np.ndarray, "n d"]) -> Bool[np.ndarray, " n"]:
        """Return whether the log density is NaN at each row of `x`."""
        return np.isnan(self._evaluate_unmasked(x))

    def log_prob_and_grad(
        self, x: Float[np.ndarray, "n d"]
    ) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, "n d"]]:
        """Return the log density and its gradient at each row of `x`. Non-finite values become -inf and 0."""
        return self._map_rows(evaluate_rows_with_gradient, self.log_density, x)

    def sample_initial_points(self, rng: np.random.Generator, count: int) -> Float[np.ndarray, "count d"]:
        """Return `count` starting points for a search, using `rng`."""
        scales = np.where(self.is_unscaled, rng.choice(INITIAL_SCALES, (count, 1)), 1)
        return self._map_rows(evaluate_rows, self.initializer, scales * rng.standard_normal((count, self.dim)))

    def compute_prior_grid(self, count: int) -> Float[np.ndarray, "count d"]:
        """Return `count` increasing values of each coordinate, at about even quantiles of its initial points."""
        scores = np.array([statistics.NormalDist().inv_cdf((index + 0.5) / count) for index in range(count)])
        noise = np.repeat(scores[:, None], self.dim, axis=1)
        return np.sort(self._map_rows(evaluate_rows, self.initializer, noise), axis=0)
