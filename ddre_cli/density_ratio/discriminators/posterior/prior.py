"""The hierarchical prior over sums of terms."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.density_ratio.discriminators.posterior.factors import Kind
from ddre_cli.density_ratio.discriminators.posterior.term_updates import Terms

TERM_CAPACITY = 32

# Each of these sets a hyperprior, whose parameter is drawn with the rest.
MEAN_TERM_COUNT = 10.0  # the number of terms is geometric
TYPICAL_COEFFICIENT = 0.7
COEFFICIENT_DOF = 3  # heavy tails keep many small terms from shrinking a large one
MAX_COEFFICIENT_SCALE = 5.0  # keeps the coefficients finite when the samples are separable
VARIABLE_CONCENTRATION = 4.0  # of a Dirichlet over the variables, which favours about this many
KIND_CONCENTRATION = 0.2
UNIFORM_FRACTION = 0.04  # of each Dirichlet draw, so that an unused variable or kind can still enter
THIRD_FACTOR_ODDS = 0.5  # relative to a second factor


class Prior(NamedTuple):
    """The parameters of the prior over terms."""

    variable_probabilities: Float[np.ndarray, "variables"]
    kind_probabilities: Float[np.ndarray, "kinds"]  # of the kinds up to WAVE
    term_rate: float  # the mean of a Poisson number of terms
    interaction_probability: float  # that a term has a second factor
    coefficient_scale: float  # of a Student-t
    term_scales: Float[np.ndarray, "capacity"]  # each coefficient's standard deviation, given its mixing variable


def _draw_probabilities(rng: np.random.Generator, concentrations: Float[np.ndarray, "k"]) -> Float[np.ndarray, "k"]:
    draws = rng.gamma(concentrations) + 1e-9
    return (1 - UNIFORM_FRACTION) * draws / draws.sum() + UNIFORM_FRACTION / len(draws)


def draw_prior(rng: np.random.Generator, terms: Terms, coefficient_scale: float, variable_count: int) -> Prior:
    """Draw the prior's parameters from their conditional distribution.

    Args:
        rng: The random source.
        terms: The current terms.
        coefficient_scale: That of the previous draw.
        variable_count: The number of variables that a factor can use.
    """
    is_used = terms.kinds < Kind.CONSTANT
    term_count = len(is_used)
    interaction_count = np.count_nonzero(is_used.sum(axis=1) > 1)
    variable_counts = np.bincount(terms.variables[is_used], minlength=variable_count)
    kind_counts = np.bincount(terms.kinds[is_used], minlength=Kind.CONSTANT)
    kind_counts[Kind.LINEAR] += kind_counts[Kind.LEVEL_EFFECTS]
    squares = np.zeros(TERM_CAPACITY)
    squares[:term_count] = np.square(terms.coefficients)
    dofs = COEFFICIENT_DOF + (squares > 0)
    mixing_variances = (COEFFICIENT_DOF + squares / coefficient_scale**2) / rng.chisquare(dofs)
    scale = np.sqrt((2 * TYPICAL_COEFFICIENT**2 + np.sum(squares / mixing_variances)) / rng.chisquare(3 + term_count))
    return Prior(
        variable_probabilities=_draw_probabilities(rng, VARIABLE_CONCENTRATION / variable_count + variable_counts),
        kind_probabilities=_draw_probabilities(rng, KIND_CONCENTRATION + kind_counts[: Kind.LEVEL_EFFECTS]),
        term_rate=rng.gamma(1 + term_count) / (1 + 1 / MEAN_TERM_COUNT) + 1e-9,
        interaction_probability=0.01 + 0.9 * rng.beta(1 + interaction_count, 1 + term_count - interaction_count),
        coefficient_scale=float(scale),
        term_scales=np.minimum(scale * np.sqrt(mixing_variances), MAX_COEFFICIENT_SCALE).astype(np.float32),
    )
