"""An ensemble of networks that each estimate the density of a table's rows, given a context."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from ddre_cli.numerics.batching import EVALUATION_BATCH_SIZE, map_in_batches
from ddre_cli.numerics.types import Array, PyTree
from ddre_cli.runtime.compilation_cache import CachedJit
from ddre_cli.simulation import autoregressive
from ddre_cli.simulation.autoregressive import NetworkParams, Regression
from ddre_cli.simulation.scaling import Scaling
from ddre_cli.storage import format_v1
from ddre_cli.storage.records import stored_as
from ddre_cli.variational.base import Noise

_compute_log_probs = CachedJit(autoregressive.compute_log_probs)


def stack_members(members: Sequence[NetworkParams]) -> NetworkParams:
    """Return `members` as one record, whose arrays have a leading axis over them."""
    return jax.tree.map(lambda *arrays: np.stack(arrays), *members)


def evaluate_network(
    params: NetworkParams, regression: Regression, rows: PyTree, context: Float[np.ndarray, "n c"]
) -> Float[np.ndarray, " n"]:
    """Return `autoregressive.compute_log_probs` for any number of `rows`, with -inf in place of NaN."""
    program = partial(_compute_log_probs, *jax.device_put((params, regression)))
    log_probs = map_in_batches(program, EVALUATION_BATCH_SIZE, rows, context)
    return np.nan_to_num(log_probs.astype(float), nan=-np.inf, neginf=-np.inf)


@stored_as(format_v1.LEARNED_DENSITY_KEYS)
class LearnedDensity(NamedTuple):
    """The members' estimates of p(x | context). In each method, `x` or `context` may be one row that serves for all."""

    scaling: Scaling
    context_scaling: Scaling
    regression: Regression
    members: NetworkParams  # each array has a leading axis over the members
    # The mean excess of a row's log density under the members that were trained on it. It estimates the mean squared
    # error of the log density that is due to the noise in the training rows, which the members share.
    optimism: Float[Array, ""]

    @property
    def member_count(self) -> int:
        """The number of networks."""
        return len(self.members.skip_kernel)

    def get_member(self, index: int) -> NetworkParams:
        """Return the network at `index`."""
        return jax.tree.map(lambda array: array[index], self.members)

    def _scale_inputs(self, x: Float[np.ndarray, "#n d"], context: Float[np.ndarray, "#n c"]) -> PyTree:
        row_count = len(x) if len(context) == 1 else len(context)
        inputs = self.scaling.scale_rows(x), self.context_scaling.standardize(context).astype(np.float32)
        return jax.tree.map(lambda array: np.broadcast_to(array, (row_count, array.shape[1])), inputs)

    def compute_member_log_probs(
        self, x: Float[np.ndarray, "#n d"], context: Float[np.ndarray, "#n c"]
    ) -> Float[np.ndarray, "members n"]:
        """Return each member's log density at each row of `x` given `context`."""
        inputs = self._scale_inputs(x, context)
        members = map(self.get_member, range(self.member_count))
        log_probs = np.array([evaluate_network(member, self.regression, *inputs) for member in members])
        return log_probs + self.scaling.compute_log_jacobian(x)

    def compute_normal_scores(
        self, rng: np.random.Generator, x: Float[np.ndarray, "n d"], context: Float[np.ndarray, "n c"], member: int
    ) -> Float[np.ndarray, "n d"]:
        """Transform `x` so that it is standard normal if it follows `member` given `context`. `rng` breaks ties."""
        program = partial(autoregressive.compute_normal_scores, self.get_member(member), self.regression)
        uniform = rng.random(x.shape, np.float32)
        return map_in_batches(program, EVALUATION_BATCH_SIZE, *self._scale_inputs(x, context), uniform)

    def sample(self, rng: np.random.Generator, context: Float[np.ndarray, "n c"]) -> Float[np.ndarray, "n d"]:
        """Return a sample, drawn with `rng` from a random member, for each row of `context`. All must be continuous."""
        scaled_context = self.context_scaling.standardize(context).astype(np.float32)
        member_indices = rng.integers(self.member_count, size=len(context))
        values = np.empty((len(context), len(self.regression.scales)))
        for index in range(self.member_count):
            rows = np.flatnonzero(member_indices == index)
            program = partial(
                autoregressive.transform_noise, *jax.device_put((self.get_member(index), self.regression))
            )
            noise = Noise.sample(rng, len(rows), values.shape[1])
            values[rows] = map_in_batches(program, EVALUATION_BATCH_SIZE, noise, scaled_context[rows])
        return self.scaling.unstandardize(values)


def average_members(log_probs: Float[np.ndarray, "members *n"]) -> Float[np.ndarray, "*n"]:
    """Return the log density of the equal mixture of the members whose `log_probs` these are."""
    return np.logaddexp.reduce(log_probs, axis=0) - np.log(len(log_probs))
