"""The interface of a variational family, and `Approximation`, one member of a family."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple, Protocol, Self

import jax
import numpy as np
from jaxtyping import Float

from ddre_cli import plugins
from ddre_cli.numerics.batching import EVALUATION_BATCH_SIZE, compute_values_and_gradients, map_in_batches
from ddre_cli.numerics.student_t_mixture import StudentTMixture
from ddre_cli.numerics.types import Array, NamedArrays, PyTree
from ddre_cli.runtime.compilation_cache import CachedJit
from ddre_cli.storage.format_v1 import FIXED_PREFIX, TRAINABLE_PREFIX
from ddre_cli.storage.records import add_prefix, decode_record, encode_record, select_by_prefix


class Noise(NamedTuple):
    """The random input that a family transforms into samples."""

    normal: Float[Array, "*batch d"]
    uniform: Float[Array, "*batch d"]  # for choosing among components

    @classmethod
    def sample(cls, rng: np.random.Generator, *shape: int) -> Noise:
        """Return float32 noise of `shape`, drawn from `rng`."""
        return cls(rng.standard_normal(shape, np.float32), rng.random(shape, np.float32))


class TargetFits(Protocol):
    """What proposal adaptation found about a target, from which a family initializes q."""

    @property
    def particles(self) -> Float[np.ndarray, "n d"]:
        """Equally weighted samples from the target."""

    @property
    def single_component(self) -> StudentTMixture:
        """The best fit with one component."""

    @property
    def best_mixture(self) -> StudentTMixture:
        """The best fit with any number of components, which may be one."""

    def get_or_fit_mixture(self, rng: np.random.Generator) -> StudentTMixture:
        """Return `best_mixture` if it has several components, or else a new mixture fitted with `rng`."""

    def get_or_fit_flow(self, rng: np.random.Generator) -> Approximation:
        """Return the flow that adaptation fitted, or else a new one fitted with `rng`."""


class Family[Params, Fixed](NamedTuple):
    """A variational family: pure JAX functions of trainable and fixed parameters.

    The fixed parameters precondition the space, so that an optimizer step means the same for a target of any scale.
    Below, `y` [n, c] holds the conditioning values; c is 0 for an unconditional target.

    Attributes:
        name: The key in `plugins.FAMILIES`, which is stored in saved models.
        params_type: The `stored_as` record of the trainable parameters.
        fixed_type: The `stored_as` record of the fixed parameters.
        sample: (params, fixed, noise, y) → x [n, d].
        log_prob: (params, fixed, x, y) → [n]. None if the family has no density.
        initialize: (rng, fits) → candidate starting points, of which the one with the highest ELBO is trained.
        is_reparameterized: Whether `sample` is differentiable in `params`.
    """

    name: str
    params_type: type[Params]
    fixed_type: type[Fixed]
    sample: Callable[[Params, Fixed, Noise, Array], Array]
    log_prob: Callable[[Params, Fixed, Array, Array], Array] | None
    initialize: Callable[[np.random.Generator, TargetFits], list[Approximation]]
    is_reparameterized: bool = False


def load_family(name: str) -> Family:
    """Import the family that is registered as `name`.

    Raises:
        KeyError: If `name` is not in `plugins.FAMILIES`.
    """
    return pkgutil.resolve_name(plugins.FAMILIES[name])


@partial(CachedJit, static=1)
def _transform_noise(
    family: Family, params: PyTree, fixed: PyTree, noise: Noise, y: Float[Array, "n c"]
) -> Float[Array, "n d"]:
    return family.sample(params, fixed, noise, y)


@partial(CachedJit, static=1)
def compute_log_prob(
    family: Family, params: PyTree, fixed: PyTree, x: Float[Array, "n d"], y: Float[Array, "n c"]
) -> Float[Array, "n"]:
    """Return log q(x; y) for each row.

    Args:
        family: The family of q.
        params: Its trainable parameters.
        fixed: Its fixed parameters.
        x: The points.
        y: The conditioning values.

    Raises:
        TypeError: If `family` has no density.
    """
    if family.log_prob is None:
        raise TypeError(f"family={family.name!r} has no log_prob; it can only be sampled.")
    return family.log_prob(params, fixed, x, y)


@partial(CachedJit, static=1)
def _compute_log_prob_and_grad(
    family: Family, params: PyTree, fixed: PyTree, x: Float[Array, "n d"], y: Float[Array, "n c"]
) -> tuple[Float[Array, "n"], Float[Array, "n d"]]:
    return compute_values_and_gradients(lambda x: compute_log_prob(family, params, fixed, x, y), x)


@dataclass(frozen=True)
class Approximation[Params, Fixed]:
    """A member q of a family, with methods that take and return NumPy arrays of any number of rows.

    Attributes:
        family: The family.
        params: The trainable parameters.
        fixed: The fixed parameters.
        dim: The dimension d of a sample.
        y: The conditioning values: [c] for all points, or [n, c] with one row per point.
    """

    family: Family[Params, Fixed]
    params: Params
    fixed: Fixed
    dim: int
    y: Float[np.ndarray, "*n c"] = field(default_factory=lambda: np.zeros(0))

    def condition(self, y: Float[np.ndarray, "*n c"]) -> Self:
        """Return this q at the conditioning values `y`."""
        return replace(self, y=y)

    def to_arrays(self) -> NamedArrays:
        """Return the parameters by their stored names."""
        trainable = add_prefix(TRAINABLE_PREFIX, encode_record(self.params))
        return trainable | add_prefix(FIXED_PREFIX, encode_record(self.fixed))

    @classmethod
    def from_arrays(cls, family: Family[Params, Fixed], arrays: NamedArrays, dim: int) -> Self:
        """Return the member of `family`, of dimension `dim`, whose `to_arrays` gave `arrays`."""
        params = decode_record(family.params_type, select_by_prefix(TRAINABLE_PREFIX, arrays))
        fixed = decode_record(family.fixed_type, select_by_prefix(FIXED_PREFIX, arrays))
        return cls(family, params, fixed, dim)

    def _map_rows(self, program: CachedJit, rows: PyTree, row_count: int) -> PyTree:
        bound_program = partial(program, self.family, *jax.device_put((self.params, self.fixed)))
        y = np.broadcast_to(self.y, (row_count, self.y.shape[-1]))
        return map_in_batches(bound_program, EVALUATION_BATCH_SIZE, rows, y, is_parallel=True)

    def transform(self, noise: Noise) -> Float[np.ndarray, "n d"]:
        """Return the sample that each row of `noise` determines."""
        return self._map_rows(_transform_noise, noise, len(noise.normal))

    def sample(self, rng: np.random.Generator, count: int) -> Float[np.ndarray, "n d"]:
        """Return `count` samples, drawn with `rng`."""
        return self.transform(Noise.sample(rng, count, self.dim))

    def log_prob(self, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n"]:
        """Return log q at each row of `x`, with -inf in place of NaN."""
        return np.nan_to_num(self._map_rows(compute_log_prob, x, len(x)), nan=-np.inf, neginf=-np.inf)

    def log_prob_and_grad(self, x: Float[np.ndarray, "n d"]) -> tuple[Float[np.ndarray, "n"], Float[np.ndarray, "n d"]]:
        """Return `log_prob` at each row of `x` and its gradient, with 0 in place of non-finite derivatives."""
        log_probs, gradients = self._map_rows(_compute_log_prob_and_grad, x, len(x))
        return np.nan_to_num(log_probs, nan=-np.inf, neginf=-np.inf), np.nan_to_num(gradients, posinf=0, neginf=0)
