"""The Markov chain over sums of terms. The host draws the proposals, the coefficients and the prior's parameters."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int, Integer, Shaped

from ddre_cli.density_ratio.datasets import EncodedRows
from ddre_cli.density_ratio.discriminators.posterior.binning import BIN_COUNT
from ddre_cli.density_ratio.discriminators.posterior.factor_draws import Proposals
from ddre_cli.density_ratio.discriminators.posterior.factors import OPTION_KINDS, FactorDictionary, Kind
from ddre_cli.density_ratio.discriminators.posterior.prior import (
    TERM_CAPACITY,
    THIRD_FACTOR_ODDS,
    TYPICAL_COEFFICIENT,
    Prior,
    draw_prior,
)
from ddre_cli.density_ratio.discriminators.posterior.term_updates import BinnedRows, Terms, run_sweep
from ddre_cli.numerics.batching import MAX_BLOCK_SIZE, pad_rows, split_into_blocks
from ddre_cli.storage.format_v1 import POSTERIOR_MAX_ORDER as MAX_ORDER

MAX_ROWS = 24_576  # a sweep's time is proportional to the rows
VARIABLE_CAPACITY = 64  # a wider table is screened
BIRTH_COUNT = 4  # new terms proposed in each sweep
CANDIDATE_COUNT = 4  # variables tried in each update
PARENT_PROBABILITY = 0.5  # that a proposed term multiplies a factor of an existing one
EXTENSION_PROBABILITY = 0.8  # that an update which picks an unused factor keeps it, and so may raise the term's order
PRUNING_ODDS = 0.3  # of the removal with all coefficients integrated out, relative to the removal in a sweep
NOISE_POOL_SIZE = 1 << 17  # each sweep reads a random window, which is cheaper than new draws
MAX_NEWTON_STEP = 1.5
INTERCEPT_PRECISION = 0.01
INITIAL_PRIOR_POWER = 0.3  # the prior over structures is flattened during burn-in, so that weak terms are tried


class State(NamedTuple):
    """One draw of the log odds, on the host."""

    terms: Terms
    intercept: float
    coefficient_noise: Float[np.ndarray, "coefficients"]  # the coefficients and intercept, less their conditional mean
    imputed_bins: Int[np.ndarray, "variables"]
    coefficient_scale: float


def _create_unused_terms(count: int) -> Terms:
    return Terms(
        variables=np.zeros((count, MAX_ORDER), np.int32),
        kinds=np.full((count, MAX_ORDER), Kind.CONSTANT, np.int32),
        tables=np.ones((count, MAX_ORDER, BIN_COUNT), np.float32),
        coefficients=np.zeros(count, np.float32),
    )


def create_initial_state(dictionary: FactorDictionary, log_prior_odds: float) -> State:
    """Return the constant `log_prior_odds`, in which each variable of `dictionary` imputes its median."""
    medians = np.argmax(np.cumsum(dictionary.frequencies, axis=1) >= 0.5, axis=1).astype(np.int32)
    return State(_create_unused_terms(0), float(log_prior_odds), np.zeros(1), medians, TYPICAL_COEFFICIENT)


def _plan_terms(rng: np.random.Generator, terms: Terms) -> Terms:
    """Return `terms`, each with a random factor first, followed by terms to propose for birth."""
    count = len(terms.coefficients)
    is_used = terms.kinds < Kind.CONSTANT
    may_extend = rng.random((count, 1)) < EXTENSION_PROBABILITY
    order = np.argsort(rng.random(is_used.shape) + (~is_used & ~may_extend), axis=1)
    planned = _create_unused_terms(TERM_CAPACITY)
    for target, source in zip(planned[:-1], terms[:-1]):
        target[:count] = source[np.arange(count)[:, None], order]
    planned.coefficients[:count] = terms.coefficients
    factors = np.argwhere(is_used)
    for index in range(count, min(count + BIRTH_COUNT, TERM_CAPACITY)):
        if count and rng.random() < PARENT_PROBABILITY:
            parent = tuple(factors[rng.integers(len(factors))])
            is_complemented = terms.kinds[parent] == Kind.STEP and rng.random() < 0.5
            planned.variables[index, 1] = terms.variables[parent]
            planned.kinds[index, 1] = terms.kinds[parent]
            planned.tables[index, 1] = 1 - terms.tables[parent] if is_complemented else terms.tables[parent]
    return planned


def _draw_candidates(
    rng: np.random.Generator, terms: Terms, prior: Prior, selected_fraction: float
) -> tuple[Int[np.ndarray, "terms candidates"], Float[np.ndarray, "terms candidates kinds"]]:
    """Return the variables that each update tries, and the log prior of each kind, weighted for that selection."""
    probabilities = prior.variable_probabilities
    proposal = (probabilities + 1 / len(probabilities)) / 2
    candidates = np.searchsorted(np.cumsum(proposal)[:-1], rng.random((TERM_CAPACITY, CANDIDATE_COUNT))).astype(
        np.int32
    )
    is_used = terms.kinds < Kind.CONSTANT
    candidates[:, 0] = np.where(is_used[:, 0], terms.variables[:, 0], candidates[:, 0])
    other_count = is_used[:, 1:].sum(axis=1)
    presence = np.array([1, prior.interaction_probability, prior.interaction_probability * THIRD_FACTOR_ODDS])
    kinds = np.append(prior.kind_probabilities, 1 - prior.kind_probabilities[Kind.STEP])
    weights = np.empty((*candidates.shape, len(Kind)))
    variable_weights = selected_fraction * (probabilities / proposal)[candidates] * presence[other_count, None]
    weights[:, :, : Kind.CONSTANT] = variable_weights[:, :, None] * kinds
    weights[:, :, Kind.CONSTANT] = 1 - presence[other_count, None]
    weights[:, :, Kind.REMOVAL] = BIRTH_COUNT / prior.term_rate
    return candidates, np.log(weights / CANDIDATE_COUNT, where=weights > 0, out=np.full(weights.shape, -np.inf))


def _prune_terms(
    rng: np.random.Generator, precision: np.ndarray, moment: np.ndarray, scales: np.ndarray, term_rate: float
) -> Int[np.ndarray, "kept"]:
    """Remove terms with every coefficient integrated out, so that one which the others can replace does not persist."""
    covariance = np.linalg.inv(precision)
    mean = covariance @ moment
    is_kept = np.ones(len(scales), bool)
    thresholds = np.log(scales * BIRTH_COUNT / term_rate * PRUNING_ODDS) + rng.logistic(size=len(scales))
    for term in rng.permutation(len(scales)).tolist():
        variance = covariance[term, term]
        if (mean[term] ** 2 / variance + np.log(variance)) / 2 < thresholds[term]:
            is_kept[term] = False
            slopes = covariance[term] / variance
            mean = mean - slopes * mean[term]
            covariance = covariance - np.outer(slopes, covariance[term])
    return np.flatnonzero(is_kept)


def _draw_coefficients(
    rng: np.random.Generator, precision: np.ndarray, moment: np.ndarray, current: np.ndarray
) -> tuple[Float[np.ndarray, "coefficients"], Float[np.ndarray, "coefficients"]]:
    """Return the conditional mean of the coefficients and the intercept, and a deviation from it."""
    mean = np.linalg.solve(precision, moment)
    step = mean[:-1] - current
    if (length := np.abs(step).max(initial=0)) > MAX_NEWTON_STEP:
        mean[:-1] = current + step * MAX_NEWTON_STEP / length
        mean[-1] = (moment[-1] - precision[-1, :-1] @ mean[:-1]) / precision[-1, -1]
    return mean, np.linalg.solve(np.linalg.cholesky(precision).T, rng.standard_normal(len(mean)))


def evaluate_products(
    variables: Int[np.ndarray, "terms order"],
    tables: Float[np.ndarray, "terms order bins"],
    bins: Integer[np.ndarray, "v n"],
) -> Float[np.ndarray, "terms n"]:
    """Return the product of each term's `tables`, which are indexed by the `bins` of its `variables`."""
    values = np.ones((len(tables), bins.shape[1]), np.float32)
    for term, factor in np.argwhere((tables != 1).any(axis=2)).tolist():
        values[term] *= tables[term, factor].take(bins[variables[term, factor]], mode="clip")
    return values


def _pad_into_blocks(values: Shaped[np.ndarray, "n"]) -> Shaped[np.ndarray, "blocks size"]:
    return split_into_blocks(pad_rows(values, MAX_ROWS))


def iterate_chain(
    rng: np.random.Generator,
    rows: EncodedRows,
    bins: Integer[np.ndarray, "variables n"],
    dictionary: FactorDictionary,
    state: State,
    total_variable_count: int,
    burn_in_count: int,
) -> Iterator[State]:
    """Yield the state after each sweep, without end.

    Args:
        rng: The random source.
        rows: The training rows, at most `MAX_ROWS`.
        bins: Their bins in at most `VARIABLE_CAPACITY` variables.
        dictionary: The options of each variable, padded to that capacity.
        state: The initial state.
        total_variable_count: The number of variables from which those of `bins` were selected.
        burn_in_count: The number of sweeps over which the prior reaches its full strength.
    """
    variable_count, row_count = bins.shape
    binned = BinnedRows(
        bins=pad_rows(np.array([_pad_into_blocks(each) for each in bins]), VARIABLE_CAPACITY),
        is_q=_pad_into_blocks(rows.is_q),
        weight=_pad_into_blocks(rows.weight),
        block_count=np.int32(-(-row_count // MAX_BLOCK_SIZE)),
    )
    constants = jax.device_put((binned, dictionary))
    bins = bins.astype(np.intp)
    logits = (
        state.terms.coefficients @ evaluate_products(state.terms.variables, state.terms.tables, bins) + state.intercept
    )
    pools = np.float32([draw(size=NOISE_POOL_SIZE) for draw in (rng.gumbel, rng.logistic, rng.normal)])

    def read_noise(pool: int | slice, *shape: int) -> np.ndarray:
        size = TERM_CAPACITY * int(np.prod(shape))
        start = rng.integers(NOISE_POOL_SIZE - size)
        return pools[pool, start : start + size].reshape(-1, TERM_CAPACITY, *shape)

    for sweep_index in itertools.count():
        prior = draw_prior(rng, state.terms, state.coefficient_scale, variable_count)
        terms = _plan_terms(rng, state.terms)
        candidates, log_priors = _draw_candidates(rng, terms, prior, variable_count / total_variable_count)
        log_priors *= np.interp(sweep_index, [-1, burn_in_count], [INITIAL_PRIOR_POWER, 1])
        proposals = Proposals(
            candidates=candidates,
            imputed_bins=state.imputed_bins[candidates],
            log_priors=log_priors.astype(np.float32),
            scale=prior.term_scales,
            option_noise=read_noise(0, CANDIDATE_COUNT, len(OPTION_KINDS))[0],
            bin_noise=read_noise(slice(None), BIN_COUNT).swapaxes(0, 1),
            scalar_noise=np.float32([rng.normal(size=TERM_CAPACITY), -rng.exponential(size=TERM_CAPACITY)]).T,
        )
        update_count = np.int32(min(len(state.terms.tables) + BIRTH_COUNT, TERM_CAPACITY))
        sweep = run_sweep(*constants, _pad_into_blocks(logits), terms, proposals, update_count)
        terms = Terms(*map(np.asarray, sweep.terms))
        kept = np.flatnonzero(terms.coefficients)
        terms = Terms(*(array[kept] for array in terms))
        imputed_bins = state.imputed_bins.copy()
        is_redrawn = terms.kinds[:, 0] < Kind.LEVEL_EFFECTS
        imputed_bins[terms.variables[is_redrawn, 0]] = np.asarray(sweep.imputed_bins)[kept][is_redrawn]

        information, response, logits = (np.asarray(array).ravel()[:row_count] for array in sweep[2:])
        design = np.vstack([evaluate_products(terms.variables, terms.tables, bins), np.ones_like(logits)])
        gram = ((design * information) @ design.T).astype(float)
        moment = design @ response
        scales = prior.term_scales[kept]
        # The last part keeps the float32 sums positive definite.
        precision = gram + np.diag(np.append(scales.astype(float) ** -2, INTERCEPT_PRECISION) + 3e-6 * np.diag(gram))
        kept = _prune_terms(rng, precision, moment, scales, prior.term_rate)
        active = np.append(kept, len(scales))
        precision = precision[np.ix_(active, active)]
        design = design[active]
        current = np.linalg.solve(precision, design @ (information * logits))
        terms = Terms(*(array[kept] for array in terms))
        mean, noise = _draw_coefficients(rng, precision, moment[active], current[:-1])
        coefficients = (mean + noise).astype(np.float32)
        logits = coefficients @ design
        state = State(
            terms._replace(coefficients=coefficients[:-1]),
            float(coefficients[-1]),
            noise,
            imputed_bins,
            prior.coefficient_scale,
        )
        yield state
