"""The draw of one factor of a term, given the other factors and terms.

To second order in the logits, the likelihood of every option follows from three histograms of a variable. The term's
coefficient and the intercept are integrated out.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from ddre_cli.density_ratio.discriminators.posterior.binning import BIN_COUNT, OTHER_BIN
from ddre_cli.density_ratio.discriminators.posterior.factors import (
    LEVEL_SCALES,
    OPTION_KINDS,
    SHAPE_SCALE,
    STEPS,
    FactorDictionary,
    Kind,
)
from ddre_cli.numerics.types import Array


class Proposals(NamedTuple):
    """The candidates, priors and noise of each term's update. They are drawn on the host."""

    candidates: Int[Array, "*terms candidates"]  # variables; the first is the factor's own
    imputed_bins: Int[Array, "*terms candidates"]  # whose value a missing number takes
    log_priors: Float[Array, "*terms candidates kinds"]
    scale: Float[Array, "*terms"]  # the prior standard deviation of the coefficient
    option_noise: Float[Array, "*terms candidates options"]  # Gumbel
    bin_noise: Float[Array, "*terms 3 bins"]  # Gumbel, logistic and normal
    scalar_noise: Float[Array, "*terms 2"]  # normal, and the log of a uniform


class Histograms(NamedTuple):
    """Sums over each bin, for a term whose other factors have the product u."""

    score: Float[Array, "*candidates bins"]  # of the residual times u
    first: Float[Array, "*candidates bins"]  # of the information times u
    second: Float[Array, "*candidates bins"]  # of the information times u²


def _find_maximum(values: Float[Array, "k"]) -> Int[Array, ""]:
    """Return the index of the largest of `values`. On a CPU, two plain reductions are faster than `jnp.argmax`."""
    return jnp.max(jnp.where(values == jnp.max(values), np.arange(len(values), dtype=np.float32), 0)).astype(jnp.int32)


def _compute_log_evidence(score: Float[Array, "*#shape"], precision: Float[Array, "*#shape"]) -> Float[Array, "*shape"]:
    """Integrate exp(`score`·β - (`precision` - 1)·β²/2) over a standard normal β, and return the log."""
    return (score**2 / precision - jnp.log(precision)) / 2


def draw_factor(
    histograms: Histograms,
    total_information: Float[Array, ""],
    proposal: Proposals,
    dictionary: FactorDictionary,
) -> tuple[Int[Array, ""], Int[Array, ""], Float[Array, "bins"], Float[Array, ""], Int[Array, ""]]:
    """Draw the factor's candidate, kind, table and coefficient, and the bin that imputes missing values.

    Args:
        histograms: Those of each candidate variable.
        total_information: The sum of the information over the rows.
        proposal: The candidates, priors and noise of this update.
        dictionary: The options of each variable.
    """
    scale = proposal.scale
    bin_indices = np.arange(BIN_COUNT, dtype=np.int32)
    stacked = jnp.stack(histograms, axis=1)
    imputed = stacked + stacked[:, :, OTHER_BIN:] * (bin_indices == proposal.imputed_bins[:, None, None])
    imputed *= bin_indices < OTHER_BIN
    shapes = dictionary.shapes[proposal.candidates]
    by_shape = jnp.concat([imputed[:, :2] @ shapes.mT, imputed[:, 2:] @ jnp.square(shapes).mT], axis=1)
    steps = STEPS.astype(np.float32)
    sums = jnp.concat([imputed @ steps.T, by_shape, stacked.sum(axis=2, keepdims=True)], axis=2)
    scores = scale * sums[:, 0]
    precisions = 1 + scale**2 * jnp.maximum(sums[:, 2] - sums[:, 1] ** 2 / total_information, 0)
    ordered_evidence = _compute_log_evidence(scores, precisions)

    level_coefficients = scale * np.concat([LEVEL_SCALES, -LEVEL_SCALES, LEVEL_SCALES * np.float32(SHAPE_SCALE)])
    level_scores = level_coefficients[:, None] * histograms.score[:, None]
    level_information = level_coefficients[:, None] ** 2 * histograms.second[:, None]
    inclusion_log_odds = level_scores - level_information / 2
    subset_count = 2 * len(LEVEL_SCALES)
    subset_evidence = jnp.maximum(inclusion_log_odds, 0) + jnp.log((1 + jnp.exp(-jnp.abs(inclusion_log_odds))) / 2)
    effect_evidence = _compute_log_evidence(level_scores, 1 + level_information)[:, subset_count:]
    parts = (
        ordered_evidence[:, :-1],
        subset_evidence[:, :subset_count].sum(axis=2),
        effect_evidence.sum(axis=2),
        ordered_evidence[:, -1:],
    )
    evidence = jnp.pad(jnp.concat(parts, axis=1), ((0, 0), (0, 1)))
    log_priors = dictionary.log_priors[proposal.candidates] + proposal.log_priors[:, OPTION_KINDS]
    choice = _find_maximum((evidence + log_priors + proposal.option_noise).ravel())
    candidate, option = jnp.divmod(choice, len(OPTION_KINDS))
    variable = proposal.candidates[candidate]
    kind = jnp.asarray(OPTION_KINDS)[option]
    gumbel, logistic, normal = proposal.bin_noise

    ordered_count = scores.shape[1] - 1
    index = jnp.minimum(option, ordered_count)
    precision = precisions[candidate, index]
    coefficient = scale * (scores[candidate, index] / precision + proposal.scalar_noise[0] / jnp.sqrt(precision))
    table = jnp.where(
        option < len(steps),
        jnp.asarray(steps)[jnp.minimum(option, len(steps) - 1)],
        shapes[candidate, jnp.clip(option - len(steps), 0, shapes.shape[1] - 1)],
    )
    score, first, second = stacked[candidate, :, OTHER_BIN]
    known_mean = (sums[candidate, 1, index] - first * table[proposal.imputed_bins[candidate]]) / total_information
    effects = coefficient * table
    gains = (
        effects * (score + coefficient * known_mean * first) - effects**2 * (second - first**2 / total_information) / 2
    )
    imputed_bin = _find_maximum(gains + jnp.log(dictionary.frequencies[variable]) / 2 + gumbel)
    table = jnp.where(bin_indices == OTHER_BIN, table[imputed_bin], table)

    index = jnp.clip(option - ordered_count, 0, len(level_coefficients) - 1)
    level_precision = 1 + level_information[candidate, index]
    level_effects = level_scores[candidate, index] / level_precision + normal / jnp.sqrt(level_precision)
    level_table = jnp.where(
        kind == Kind.STEP, logistic < inclusion_log_odds[candidate, index], SHAPE_SCALE * level_effects
    )
    level_coefficient = level_coefficients[index] / jnp.where(kind == Kind.STEP, np.float32(1), np.float32(SHAPE_SCALE))
    has_levels = (option >= ordered_count) & (kind < Kind.CONSTANT)
    table = jnp.where(has_levels, level_table, jnp.where(kind < Kind.CONSTANT, table, 1))
    coefficient = jnp.where(has_levels, level_coefficient, coefficient * (kind != Kind.REMOVAL))
    return candidate, kind, table, coefficient, imputed_bin
