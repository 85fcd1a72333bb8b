"""The additive discriminator, which suits real tables: few columns matter, and effects can be discontinuous.

Each round screens candidate terms against the residuals, keeps those that the marginal likelihood favours, and takes
a Newton step.
"""

from collections.abc import Iterable
from itertools import zip_longest
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from ddre_cli.density_ratio.datasets import EncodedRows
from ddre_cli.density_ratio.discriminators.additive.basis import evaluate_terms, pack_terms, stack_features
from ddre_cli.density_ratio.discriminators.additive.sparse_bayesian_learning import (
    MAX_PRIOR_VARIANCE,
    Regression,
    select_blocks,
)
from ddre_cli.density_ratio.discriminators.additive.term_screening import Block, TermDictionary
from ddre_cli.density_ratio.discriminators.base import Discriminator, Fitter, FoldFit, TrainingTask
from ddre_cli.density_ratio.encoding import Features
from ddre_cli.numerics.batching import split_into_blocks, sum_over_blocks
from ddre_cli.numerics.logistic_loss import LossDerivatives, compute_logistic_loss, compute_loss_derivatives
from ddre_cli.numerics.types import Array
from ddre_cli.runtime.compilation_cache import CachedJit
from ddre_cli.storage import format_v1
from ddre_cli.storage.records import stored_as

MAX_ROUNDS = 12
MAX_DESIGN_CELLS = 12_000_000  # rows × terms
RESERVED_CANDIDATE_TERMS = 40
STEP_LENGTHS = np.float32([1, 0.5, 0.25, 0.06])
LINE_SEARCH_TOLERANCE = 10  # nats; removing terms can raise the loss by this much
CONVERGENCE_TOLERANCE = 2  # nats in one round
NEGATIVE_WEIGHT_PENALTY_FACTOR = 3  # where weights cancel, scores vary more than the information implies


@stored_as(format_v1.ADDITIVE_KEYS)
class AdditiveParams(NamedTuple):
    """The selected terms and their coefficients."""

    terms: Float[Array, "capacity order 4"]  # from `pack_terms`
    coefficients: Float[Array, "capacity"]


@CachedJit
def _stack_feature_blocks(features: Features) -> Float[Array, "blocks features n"]:
    return split_into_blocks(stack_features(features))


@CachedJit
def _build_quadratic_model(
    features: Float[Array, "blocks features n"],
    packed: Float[Array, "terms order 4"],
    residual: Float[Array, "rows"],
    information: Float[Array, "rows"],
) -> tuple[Float[Array, "terms terms"], Float[Array, "terms"]]:
    def sum_block(features: Array, residual: Array, information: Array) -> tuple[Array, Array]:
        design = evaluate_terms(features, packed)
        return (design * information) @ design.T, design @ residual

    return sum_over_blocks(sum_block, features, split_into_blocks(residual), split_into_blocks(information))


@CachedJit
def _search_line(
    features: Float[Array, "blocks features size"],
    target: AdditiveParams,
    logits: Float[Array, "n"],
    is_q: Bool[Array, "n"],
    weight: Float[Array, "n"],
) -> tuple[Int[Array, ""], Float[Array, "n"], LossDerivatives]:
    """Take the longest step towards the model `target` whose loss is within the tolerance of the best."""
    target_logits = jax.lax.map(lambda block: target.coefficients @ evaluate_terms(block, target.terms), features)
    candidates = logits + STEP_LENGTHS[:, None] * (target_logits.ravel() - logits)
    losses = jax.vmap(compute_logistic_loss, (0, None, None))(candidates, is_q, weight)
    index = jnp.argmax(losses <= jnp.min(losses) + LINE_SEARCH_TOLERANCE)
    return index, candidates[index], compute_loss_derivatives(candidates[index], is_q, weight)


def _add_candidates(blocks: list[Block], proposals: Iterable[list[Block]], capacity: int) -> list[Block]:
    """Add proposals of each kind in rotation, up to `capacity` terms."""
    selected = {block.terms: block for block in blocks}
    term_count = sum(len(block.terms) for block in blocks)
    for candidates in zip_longest(*proposals):
        for block in candidates:
            if block and block.terms not in selected and term_count + len(block.terms) <= capacity:
                selected[block.terms] = block
                term_count += len(block.terms)
    return list(selected.values())


def _pack_blocks(blocks: list[Block], capacity: int) -> Float[np.ndarray, "capacity order 4"]:
    return pack_terms([term for block in blocks for term in block.terms], capacity)


def _fit_params(
    rng: np.random.Generator, rows: EncodedRows, dictionary: TermDictionary, capacity: int
) -> AdditiveParams:
    features = _stack_feature_blocks(rows.features)
    bins = jax.device_put(dictionary.assign_bins(rows.features.scores))
    is_q, weight = jax.device_put((rows.is_q, rows.weight))
    blocks = [Block(((),), 0.0)]
    variances = np.array([MAX_PRIOR_VARIANCE])
    beta = np.array([rows.log_prior_odds], float)
    strongest: list[Block] = []
    logits = np.full(len(rows.weight), rows.log_prior_odds)
    derivatives = compute_loss_derivatives(logits, rows.is_q, rows.weight)
    converged_round_count = 0
    for round_index in range(MAX_ROUNDS):
        proposals = dictionary.propose_blocks(rng, strongest, features, bins, derivatives)
        blocks = _add_candidates(blocks, proposals if round_index < MAX_ROUNDS - 1 else [], capacity)
        sizes = np.array([len(block.terms) for block in blocks])
        penalties = np.array([block.penalty for block in blocks])
        penalties *= NEGATIVE_WEIGHT_PENALTY_FACTOR if rows.has_negative_weights else 1
        term_count = int(sizes.sum())
        packed = _pack_blocks(blocks, capacity)
        gram, gradient = _build_quadratic_model(features, packed, derivatives.residual, derivatives.information)
        gram = np.asarray(gram, float)[:term_count, :term_count]
        gram = (gram + gram.T) / 2 + np.diag(3e-6 * np.diag(gram))  # float32 sums can leave it indefinite
        beta = np.pad(beta, (0, term_count - len(beta)))
        previous_variances = np.pad(variances, (0, len(blocks) - len(variances)))
        moment = np.asarray(gradient)[:term_count] + gram @ beta
        problem = Regression(gram, moment, sizes, penalties, capacity - RESERVED_CANDIDATE_TERMS)
        selection = select_blocks(problem, previous_variances)

        previous_loss = float(derivatives.loss)
        target = np.pad(selection.coefficients, (0, capacity - term_count)).astype(np.float32)
        step_index, logits, derivatives = _search_line(features, AdditiveParams(packed, target), logits, is_q, weight)
        beta += STEP_LENGTHS[int(step_index)] * (selection.coefficients - beta)
        variances = selection.prior_variances
        if int(step_index):  # after a partial step, the removed blocks still have coefficients
            variances = np.where(variances > 0, variances, previous_variances)
        is_kept = variances > 0
        strongest = [blocks[index] for index in np.argsort(-selection.log_bayes_factors) if is_kept[index] and index]
        blocks = [block for block, keep in zip(blocks, is_kept) if keep]
        beta = beta[np.repeat(is_kept, sizes)]
        variances = variances[is_kept]
        is_converged = abs(previous_loss - float(derivatives.loss)) < CONVERGENCE_TOLERANCE
        converged_round_count = converged_round_count + 1 if is_converged else 0
        if converged_round_count == (2 if len(blocks) > 3 else 1):
            break
    beta[0] -= rows.log_prior_odds
    return AdditiveParams(_pack_blocks(blocks, capacity), np.pad(beta, (0, capacity - len(beta))).astype(np.float32))


def _prepare_fitter(rng: np.random.Generator, task: TrainingTask) -> Fitter[AdditiveParams]:
    dictionary = TermDictionary(task)
    capacity = int(np.clip((96 + task.encoding.width // 2) // 32 * 32, 96, 192))
    max_rows = MAX_DESIGN_CELLS / max(capacity, task.encoding.width)
    return lambda rng, rows: FoldFit(_fit_params(rng, rows.limit_rows(max_rows), dictionary, capacity))


@CachedJit
def _predict_log_ratios(params: AdditiveParams, features: Features) -> Float[Array, "n 1"]:
    return (params.coefficients @ evaluate_terms(stack_features(features), params.terms))[:, None]


ADDITIVE = Discriminator(AdditiveParams, _prepare_fitter, _predict_log_ratios, stacking_penalty=1.0)
