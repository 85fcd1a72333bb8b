"""For mutual information between discrete variables: their contingency table, shrunk towards independence.

The joint probabilities have a Dirichlet prior centered on the product of the marginals, whose concentration maximizes
the marginal likelihood. Each distinct row of x is one value, and so is each of y, whether they are numbers or labels.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, UInt32
lazy from scipy import special

from ddre_cli.density_ratio.datasets import EncodedRows
from ddre_cli.density_ratio.discriminators.base import Discriminator, Fitter, FoldFit, TrainingTask
from ddre_cli.density_ratio.encoding import Features
from ddre_cli.numerics.types import Array
from ddre_cli.runtime.compilation_cache import CachedJit

MAX_VALUES = 1024  # on each side
MIN_ROWS_PER_VALUE = 10  # on average; with fewer, the marginals are too noisy
CONCENTRATION_GRID = np.geomspace(0.1, 1e8, 46)


class Variable(NamedTuple):
    """The distinct values of x or of y, identified by a hash of their columns."""

    multipliers: UInt32[Array, "columns"]  # zero for the other variable's columns
    hashes: UInt32[Array, "values"]  # sorted


class ContingencyParams(NamedTuple):
    """The pointwise mutual information of each cell. `mi` saves no model, so these have no stored names."""

    x: Variable
    y: Variable
    log_ratios: Float[Array, "x_values y_values"]


def _hash_rows(features: Features, multipliers: UInt32[Array, "columns"]) -> UInt32[Array, "n"]:
    xp = features.scores.__array_namespace__()
    bits = features.values.view(np.uint32)
    return xp.sum((bits ^ (bits >> 16)) * multipliers, axis=1, dtype=np.uint32)


def _find_values(variable: Variable, features: Features) -> Int[Array, "n"]:
    xp = features.scores.__array_namespace__()
    return xp.searchsorted(variable.hashes, _hash_rows(features, variable.multipliers))


def _fit_fold(x: Variable, y: Variable, rows: EncodedRows) -> FoldFit[ContingencyParams]:
    joint = rows.take(rows.is_q)
    counts = np.zeros((len(x.hashes), len(y.hashes)))
    np.add.at(counts, (_find_values(x, joint.features), _find_values(y, joint.features)), joint.weight)
    total = counts.sum()
    independent = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / total**2

    def compute_log_evidence(concentration: float) -> float:
        prior = concentration * independent[counts > 0]
        per_cell = special.gammaln(prior + counts[counts > 0]) - special.gammaln(prior)
        return per_cell.sum() + special.gammaln(concentration) - special.gammaln(concentration + total)

    concentration = max(CONCENTRATION_GRID, key=compute_log_evidence)
    is_observed = independent > 0
    ratios = (counts / np.where(is_observed, independent, 1) + concentration) / (total + concentration)
    return FoldFit(ContingencyParams(x, y, np.where(is_observed, np.log(ratios), 0).astype(np.float32)))


def _prepare_fitter(rng: np.random.Generator, task: TrainingTask) -> Fitter[ContingencyParams] | None:
    if task.in_x is None:
        return None
    in_x = task.in_x
    multipliers = rng.integers(2**32, size=len(in_x), dtype=np.uint32) | np.uint32(1)
    x, y = (
        Variable(multipliers * side, np.unique(_hash_rows(task.rows.features, multipliers * side)))
        for side in (in_x, ~in_x)
    )
    joint_row_count = np.count_nonzero(task.rows.is_q)  # the count alone reveals no row's label
    if max(len(x.hashes), len(y.hashes)) > min(MAX_VALUES, joint_row_count / MIN_ROWS_PER_VALUE):
        return None
    return lambda rng, rows: _fit_fold(x, y, rows)


@CachedJit
def _predict_log_ratios(params: ContingencyParams, features: Features) -> Float[Array, "n 1"]:
    return jnp.asarray(params.log_ratios)[_find_values(params.x, features), _find_values(params.y, features)][:, None]


CONTINGENCY = Discriminator(ContingencyParams, _prepare_fitter, _predict_log_ratios)
