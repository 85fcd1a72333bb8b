"""A fixed autoregressive bijection that maps funnels, bananas and hierarchies to roughly standard normal noise.

    z[j] = (x[j] - mean[j]) / exp(log_scale[j])

The mean and the log scale of a variable are regressions on the *regressors*: a constant, the context features and the
standardized variables that precede it. `preconditioner_fitting` finds the coefficients.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from ddre_cli.numerics.types import Array
from ddre_cli.runtime.compilation_cache import CachedJit
from ddre_cli.storage import format_v1
from ddre_cli.storage.format_v1 import PRECONDITIONER_MAX_LOG_SCALE
from ddre_cli.storage.records import stored_as
from ddre_cli.variational.thresholds import MIN_SCALE_SLOPE

# The first axis of the coefficients: the mean's linear, quadratic and gated terms, then the log scale's linear and
# pseudo-Huber terms.
TERM_COUNT = 5
MEAN_TERMS = slice(0, 3)
LOG_SCALE_TERMS = slice(3, 5)
LINEAR_LOG_SCALE_TERM = 3


def compute_pseudo_huber(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return a smooth |x|. With a linear term, it fits a log scale that follows a hyperparameter and then saturates."""
    return x.__array_namespace__().sqrt(1 + x * x) - 1


def compute_variance_gate(log_scale: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the variance at `log_scale`, saturating. In a hierarchy, data shift a group's mean in proportion to it."""
    xp = log_scale.__array_namespace__()
    return 1 / (xp.exp(-2 * log_scale) + format_v1.PRECONDITIONER_GATE_PRECISION)


def _combine_terms(
    mean: Float[Array, "*shape"], gated: Float[Array, "*shape"], log_scale: Float[Array, "*shape"]
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
    log_scale = log_scale.clip(-PRECONDITIONER_MAX_LOG_SCALE, PRECONDITIONER_MAX_LOG_SCALE)
    return mean + compute_variance_gate(log_scale) * gated, log_scale


def predict_mean_and_log_scale(
    coefficients: Float[Array, "terms regressors *d"], regressors: Float[Array, "n regressors"]
) -> tuple[Float[Array, "n *d"], Float[Array, "n *d"]]:
    """Return the conditional mean and log scale at `regressors`, for the `coefficients` of one variable or of all."""
    linear, quadratic, gated, scale_linear, scale_huber = coefficients
    mean = regressors @ linear + (regressors * regressors) @ quadratic
    log_scale = regressors @ scale_linear + compute_pseudo_huber(regressors) @ scale_huber
    return _combine_terms(mean, regressors @ gated, log_scale)


type InverseState = tuple[Array, Array, Array]  # the regressors, their squares and their pseudo-Huber values, as rows


def _expand_regressors(regressors: Float[Array, "*rows n"]) -> InverseState:
    return regressors, regressors * regressors, compute_pseudo_huber(regressors)


class InverseStep(NamedTuple):
    """The part of the inverse that computes one variable. It expands only that variable, so the steps cost one pass."""

    row: Int[Array, "*d"]  # among the regressors, counted from the end
    coefficients: Float[Array, "*d terms regressors"]

    def apply(self, state: InverseState, z: Float[Array, "n"]) -> InverseState:
        """Return `state` with this variable computed from its noise `z`. Earlier variables must be set."""
        linear, quadratic, gated, scale_linear, scale_huber = self.coefficients
        regressors, squares, hubers = state
        mean, log_scale = _combine_terms(
            linear @ regressors + quadratic @ squares,
            gated @ regressors,
            scale_linear @ regressors + scale_huber @ hubers,
        )
        values = _expand_regressors(mean + jnp.exp(log_scale) * z)
        return jax.tree.map(
            lambda rows, row: jax.lax.dynamic_update_index_in_dim(rows, row, self.row, 0), state, values
        )


@stored_as(format_v1.PRECONDITIONER_KEYS)
class Preconditioner(NamedTuple):
    """The bijection from points x to noise z. The columns of z, and the other fields, are in the order `order`."""

    order: Int[Array, "d"]
    center: Float[Array, "d"]
    scale: Float[Array, "d"]
    coefficients: Float[Array, "terms regressors d"]

    def build_regressors(self, x: Float[Array, "n d"], context: Float[Array, "n f"]) -> Float[Array, "n 1+f+d"]:
        """Return a column of ones, `context`, and the standardized columns of `x` in autoregressive order."""
        xp = x.__array_namespace__()
        return xp.concat([xp.ones_like(x[:, :1]), context, (x[:, self.order] - self.center) / self.scale], axis=1)

    def forward_and_log_det(
        self, x: Float[Array, "n d"], context: Float[Array, "n f"]
    ) -> tuple[Float[Array, "n d"], Float[Array, "n"]]:
        """Return the noise z and log |det dz/dx| at each row of `x` and `context`, in NumPy or JAX as `x` is."""
        xp = x.__array_namespace__()
        regressors = self.build_regressors(x, context)
        mean, log_scale = predict_mean_and_log_scale(self.coefficients, regressors)
        z = (regressors[:, -x.shape[1] :] - mean) * xp.exp(-log_scale)
        return z, -log_scale.sum(axis=1) - xp.log(self.scale).sum()

    def inverse(self, z: Float[Array, "n d"], context: Float[Array, "n f"]) -> Float[Array, "n d"]:
        """Return the point x at each row of the noise `z` and `context`. This is compiled once per shape."""
        return _invert_noise(self, z, context)

    def find_scale_variables(self) -> Int[np.ndarray, "m"]:
        """Return the columns of z whose variables determine the scale of others."""
        slopes = self.coefficients[LINEAR_LOG_SCALE_TERM, -len(self.order) :]
        return np.flatnonzero(np.abs(slopes).max(axis=1) > MIN_SCALE_SLOPE)

    # The inverse in steps, for a sampler that generates z one column at a time.

    def start_inverse(self, context: Float[Array, "n f"]) -> InverseState:
        """Return the state for `context`, with every variable still zero."""
        count = len(context)
        return _expand_regressors(jnp.concat([jnp.ones((1, count)), context.T, jnp.zeros((len(self.order), count))]))

    def get_inverse_steps(self) -> InverseStep:
        """Return the step of each variable, stacked on the first axis for `jax.lax.scan`."""
        return InverseStep(np.arange(-len(self.order), 0), jnp.moveaxis(self.coefficients, -1, 0))

    def finish_inverse(self, state: InverseState) -> Float[Array, "n d"]:
        """Return the points x, from a `state` in which every variable is set."""
        standardized = state[0][-len(self.order) :].T
        return jnp.zeros_like(standardized).at[:, self.order].set(self.center + self.scale * standardized)


@CachedJit
def _invert_noise(
    preconditioner: Preconditioner, z: Float[Array, "n d"], context: Float[Array, "n f"]
) -> Float[Array, "n d"]:
    def apply_step(state: InverseState, inputs: tuple[InverseStep, Array]) -> tuple[InverseState, None]:
        step, noise = inputs
        return step.apply(state, noise), None

    steps = preconditioner.get_inverse_steps()
    state, _ = jax.lax.scan(apply_step, preconditioner.start_inverse(context), (steps, z.T))
    return preconditioner.finish_inverse(state)
