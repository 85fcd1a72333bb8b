"""The Hessian of a log density as a dense block and a banded one, from a few Hessian-vector products."""

import logging
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Bool, Float, Int, Real
lazy from scipy import linalg, sparse
lazy from scipy.sparse import csgraph

from ddre_cli.numerics.batching import map_in_batches
from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.numerics.types import Array
from ddre_cli.sampling import defaults

logger = logging.getLogger(__name__)


class Sparsity(NamedTuple):
    """A partition of some coordinates. Two banded ones interact only if they are within `width` of each other."""

    dense: Int[np.ndarray, " k"]
    banded: Int[np.ndarray, " m"]
    width: int
    color_count: int  # banded coordinates this far apart share a probe

    @property
    def indices(self) -> Int[np.ndarray, " n"]:
        """The dense coordinates, then the banded ones."""
        return np.concatenate([self.dense, self.banded])

    @property
    def probe_count(self) -> int:
        """The number of Hessian-vector products that determine the Hessian."""
        return len(self.dense) + self.color_count


class Precision(NamedTuple):
    """A negated Hessian, in the blocks of a `Sparsity`."""

    dense: Float[np.ndarray, "k k"]
    cross: Float[np.ndarray, "k m"]
    band: Float[np.ndarray, "diagonals m"]  # the diagonal and the subdiagonals, as LAPACK stores them

    @property
    def diagonal(self) -> Float[np.ndarray, " n"]:
        """The diagonal of both blocks."""
        return np.concatenate([np.diag(self.dense), self.band[0]])


class PrecisionFactor(NamedTuple):
    """The Cholesky factorization of a `Precision`, with the banded block eliminated first."""

    dense: Float[np.ndarray, "k k"]  # the lower factor of the Schur complement
    coupling: Float[np.ndarray, "k m"]  # the regression of the banded coordinates on the dense ones
    band: Float[np.ndarray, "diagonals m"]  # the lower factor of the banded block
    is_damped: bool  # whether the diagonal had to be increased, because the precision is not positive definite
    diagonal: Float[np.ndarray, " n"]  # the magnitudes of the precision's diagonal

    @property
    def log_scales(self) -> Float[np.ndarray, " n"]:
        """The logs of the conditional standard deviations, whose sum is half the covariance's log-determinant."""
        return -np.log(np.concatenate([np.diag(self.dense), self.band[0]]))

    def solve(self, vector: Float[np.ndarray, " n"]) -> Float[np.ndarray, " n"]:
        """Return the covariance times `vector`."""
        dense, banded = np.split(vector, [len(self.dense)])
        dense = linalg.cho_solve((self.dense, True), dense + self.coupling @ banded, check_finite=False)
        banded = linalg.cho_solve_banded((self.band, True), banded, check_finite=False)
        return np.concatenate([dense, banded + dense @ self.coupling])


@jax.jit
def _multiply_hessian(
    function: Partial, x: Float[Array, " d"], y: Real[Array, " c"], vectors: Float[Array, "n d"]
) -> Float[Array, "n d"]:
    """Reverse mode twice, because a function with a custom gradient, such as `odeint`, has no forward mode."""
    _, pullback = jax.vjp(lambda point: jax.grad(function)(point, y), x)
    products = jax.vmap(pullback)(vectors)[0]
    return jnp.where(jnp.isfinite(products), products, 0)


def multiply_hessian(
    density: LogDensity, x: Float[np.ndarray, " d"], vectors: Float[np.ndarray, "n d"]
) -> Float[np.ndarray, "n d"]:
    """Return the Hessian of `density` at `x` times each row of `vectors`, with 0 for non-finite elements."""
    density.check_deadline()
    batch_size = min(1 << (len(vectors) - 1).bit_length(), density.batch_size, defaults.SPARSITY_CLASS_COUNT)
    return map_in_batches(partial(_multiply_hessian, density.log_density, x, density.y), batch_size, vectors)


def _probe_classes(
    rng: np.random.Generator, density: LogDensity, x: Float[np.ndarray, " d"], indices: Int[np.ndarray, " m"]
) -> tuple[Int[np.ndarray, " m"], Bool[np.ndarray, "m classes"]]:
    """Divide `indices` into random classes. Return each one's class, and the classes that it interacts with."""
    classes = rng.permutation(len(indices)) % defaults.SPARSITY_CLASS_COUNT
    vectors = np.zeros((defaults.SPARSITY_CLASS_COUNT, density.dim))
    vectors[classes, indices] = rng.uniform(1, 2, len(indices))
    magnitudes = np.abs(multiply_hessian(density, x, vectors)[:, indices].T)
    return classes, magnitudes > defaults.MIN_RELATIVE_INTERACTION * magnitudes.max(axis=1, keepdims=True)


def _find_interactions(
    rng: np.random.Generator, density: LogDensity, x: Float[np.ndarray, " d"], indices: Int[np.ndarray, " m"]
) -> tuple[Int[np.ndarray, " edges"], Int[np.ndarray, " edges"]]:
    """Return the pairs of positions in `indices` that interact, by group testing. No interaction is missed."""
    classes, interacts = _probe_classes(rng, density, x, indices)
    membership = sparse.csr_array(classes == np.arange(defaults.SPARSITY_CLASS_COUNT)[:, None])
    rows, columns = (sparse.csr_array(interacts) @ membership).nonzero()
    for _ in range(defaults.SPARSITY_ROUND_COUNT):
        is_possible = interacts[rows, classes[columns]] & interacts[columns, classes[rows]]
        rows = rows[is_possible]
        columns = columns[is_possible]
        if np.all(rows == columns):
            break
        classes, interacts = _probe_classes(rng, density, x, indices)
    return rows, columns


def find_sparsity(rng: np.random.Generator, density: LogDensity, x: Float[np.ndarray, " d"]) -> Sparsity:
    """Separate the coordinates that interact with many others, and order the rest into a narrow band.

    Args:
        rng: The source of the probes.
        density: The target.
        x: A point at which no interaction vanishes by coincidence.

    Returns:
        A partition of all the coordinates. If the Hessian is too large to store in any such form, its diagonal stands
        in for it.
    """
    coordinates = np.arange(density.dim)
    all_dense = Sparsity(coordinates, coordinates[:0], 0, 0)
    banded = coordinates
    for _ in range(defaults.SPARSITY_ROUND_COUNT):
        if len(banded) <= defaults.SPARSITY_CLASS_COUNT:
            break
        degrees = _probe_classes(rng, density, x, banded)[1].mean(axis=1)
        if degrees.max() <= defaults.MAX_BANDED_DEGREE_FRACTION:
            rows, columns = _find_interactions(rng, density, x, banded)
            graph = sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=(len(banded),) * 2)
            orders = [np.arange(len(banded)), csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True)]
            widths = [int(np.abs(rank[rows] - rank[columns]).max(initial=0)) for rank in map(np.argsort, orders)]
            width = min(widths)
            dense = np.setdiff1d(coordinates, banded)
            if width * len(banded) <= defaults.MAX_BAND_ELEMENTS and len(dense) <= defaults.MAX_DENSE_DIMENSION:
                return Sparsity(dense, banded[orders[widths.index(width)]], width, 2 * width + 1)
            break
        banded = banded[degrees < defaults.HUB_DEGREE_RATIO * degrees.max()]
    if density.dim <= defaults.MAX_DENSE_DIMENSION:
        return all_dense
    logger.info("Fallback: the Hessian is dense in %d dimensions, so only its diagonal is estimated", density.dim)
    return Sparsity(coordinates[:0], coordinates, 0, defaults.SPARSITY_CLASS_COUNT)


def compute_precision(density: LogDensity, x: Float[np.ndarray, " d"], sparsity: Sparsity) -> Precision:
    """Return the negated Hessian of `density` at `x`, for the coordinates of `sparsity`."""
    dense, banded, width, color_count = sparsity
    positions = np.arange(len(banded))
    probe_indices = len(dense) + positions % max(color_count, 1)
    signs = np.random.default_rng(0).choice([-1.0, 1.0], len(banded))  # interactions outside the band tend to cancel
    vectors = np.zeros((sparsity.probe_count, density.dim))
    vectors[np.arange(len(dense)), dense] = 1
    vectors[probe_indices, banded] = signs
    products = -multiply_hessian(density, x, vectors)
    neighbors = positions + np.arange(width + 1)[:, None]
    band = signs * products[probe_indices, banded[neighbors.clip(max=len(banded) - 1)]] * (neighbors < len(banded))
    return Precision(products[: len(dense), dense], products[: len(dense), banded], band)


def factor_precision(precision: Precision) -> PrecisionFactor | None:
    """Factor `precision`, with the least damping that makes it positive definite. Return None if none does."""
    magnitudes = np.abs(precision.diagonal)
    magnitudes += 1e-12 * np.median(magnitudes) + 1e-300
    for damping in defaults.DAMPING_FACTORS:
        dense_damping, band_damping = np.split(damping * magnitudes, [len(precision.dense)])
        try:
            band = linalg.cholesky_banded(np.vstack([precision.band[0] + band_damping, precision.band[1:]]), lower=True)
            coupling = -linalg.cho_solve_banded((band, True), precision.cross.T).T
            schur_complement = precision.dense + np.diag(dense_damping) + coupling @ precision.cross.T
            return PrecisionFactor(
                linalg.cholesky(schur_complement, lower=True), coupling, band, damping > 0, magnitudes
            )
        except ValueError:  # not positive definite, or not finite
            continue
    return None
