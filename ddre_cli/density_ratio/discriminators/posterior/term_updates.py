"""The compiled sweep, which redraws one factor of each term given the other terms.

A Metropolis test against the exact likelihood rejects the draws for which the expansion of `factor_draws` is too
optimistic.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from ddre_cli.density_ratio.discriminators.posterior.binning import BIN_COUNT
from ddre_cli.density_ratio.discriminators.posterior.factor_draws import Histograms, Proposals, draw_factor
from ddre_cli.density_ratio.discriminators.posterior.factors import (
    FactorDictionary,
)
from ddre_cli.numerics.logistic_loss import compute_loss_derivatives
from ddre_cli.numerics.types import Array
from ddre_cli.runtime.compilation_cache import CachedJit

MAX_COEFFICIENT_GROWTH = 2.0  # in one update; the expansion overshoots where one sample is rare
CERTAIN_GAIN = 10.0  # nats; a draw that improves the likelihood by this much is accepted, whatever was predicted


class BinnedRows(NamedTuple):
    """The training rows, in a fixed number of blocks, so that one compiled program serves every table."""

    bins: UInt8[Array, "variables blocks n"]
    is_q: Bool[Array, "blocks n"]
    weight: Float[Array, "blocks n"]
    block_count: Int[Array, ""] | np.int32  # the later blocks are padding, and are skipped


class Terms(NamedTuple):
    """Coefficients times products of factors. The first factor is the one that a sweep redraws."""

    variables: Int[Array, "*terms order"]
    kinds: Int[Array, "*terms order"]
    tables: Float[Array, "*terms order bins"]  # each factor's value in each bin
    coefficients: Float[Array, "*terms"]


class Sweep(NamedTuple):
    """The new terms, with the weighted regression that approximates the likelihood of their coefficients."""

    terms: Terms
    imputed_bins: Int[Array, "terms"]
    information: Float[Array, "blocks n"]
    weighted_response: Float[Array, "blocks n"]
    logits: Float[Array, "blocks n"]


class _Fit(NamedTuple):
    """The logits and the loss's derivatives at each row, and sums over each block."""

    logits: Float[Array, "*blocks n"]
    residual: Float[Array, "*blocks n"]
    information: Float[Array, "*blocks n"]
    loss: Float[Array, "*blocks"] | np.floating
    total_information: Float[Array, "*blocks"]
    predicted_gain: Float[Array, "*blocks"]  # over the previous fit, to second order


class _Workspace(NamedTuple):
    """The current fit, and buffers that each update overwrites."""

    fit: _Fit
    proposed: _Fit
    term_values: tuple[Array, Array]  # the product of the term's other factors, and the whole term


def _look_up(table: Float[Array, "bins"], bins: UInt8[Array, "n"]) -> Float[Array, "n"]:
    return table.at[bins.astype(jnp.int32)].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _add_by_bin(
    totals: Float[Array, "bins 4"], values: Float[Array, "n 4"], bins: UInt8[Array, "n"]
) -> Float[Array, "bins 4"]:
    return totals.at[bins.astype(jnp.int32)].add(values, mode="promise_in_bounds", wrap_negative_indices=False)


def _set_row[Tree](arrays: Tree, index: Int[Array, ""], values: Tree) -> Tree:
    return jax.tree.map(lambda array, row: jax.lax.dynamic_update_index_in_dim(array, row, index, 0), arrays, values)


def _evaluate_logits(
    logits: Float[Array, "n"], is_q: Bool[Array, "n"], weight: Float[Array, "n"], predicted_gains: Float[Array, "n"]
) -> _Fit:
    loss, residual, information = compute_loss_derivatives(logits, is_q, weight)
    return _Fit(logits, residual, information, loss, information.sum(), predicted_gains.sum())


def _update_term(
    rows: BinnedRows, dictionary: FactorDictionary, workspace: _Workspace, term: Terms, proposal: Proposals
) -> tuple[_Workspace, Terms, Int[Array, ""]]:
    """Return the workspace with the new fit, the new term, and the bin that imputes its missing values."""
    fit = workspace.fit

    def add_block(block: Int[Array, ""], carry: tuple) -> tuple:
        sums, term_values = carry
        factors = zip(term.tables, term.variables)
        own, *others = (_look_up(table, rows.bins[variable, block]) for table, variable in factors)
        parent = others[0] * others[1]
        old_values = term.coefficients * own * parent
        term_values = _set_row(term_values, block, (parent, old_values))
        parent, old_values = (array[block] for array in term_values)  # or XLA would repeat the lookups for each use
        information = fit.information[block]
        residual = fit.residual[block] + information * old_values
        values = jnp.stack([residual * parent, information * parent, information * parent**2, residual], axis=1)
        sums = [_add_by_bin(each, values, rows.bins[index, block]) for each, index in zip(sums, proposal.candidates)]
        return sums, term_values

    zeros = [jnp.zeros((BIN_COUNT, 4), np.float32)] * len(proposal.candidates)
    sums, term_values = jax.lax.fori_loop(np.int32(0), rows.block_count, add_block, (zeros, workspace.term_values))
    sums = jnp.stack(sums)
    total_information = fit.total_information.sum() + 1e-3
    shift = jnp.sum(sums[0, :, 3]) / total_information  # of the intercept, once the term is removed
    histograms = Histograms(sums[:, :, 0] - shift * sums[:, :, 1], sums[:, :, 1], sums[:, :, 2])
    candidate, kind, table, coefficient, imputed_bin = draw_factor(histograms, total_information, proposal, dictionary)
    variable = proposal.candidates[candidate]
    limit = jnp.abs(term.coefficients) + MAX_COEFFICIENT_GROWTH
    coefficient = jnp.clip(coefficient, -limit, limit)
    offset = shift - coefficient * jnp.sum(histograms.first[candidate] * table) / total_information

    def propose_block(block: Int[Array, ""], proposed: _Fit) -> _Fit:
        parent, old_values = (array[block] for array in term_values)
        change = coefficient * _look_up(table, rows.bins[variable, block]) * parent + offset - old_values
        change = jax.lax.optimization_barrier(change)
        predicted_gains = change * (fit.residual[block] - fit.information[block] * change / 2)
        values = _evaluate_logits(fit.logits[block] + change, rows.is_q[block], rows.weight[block], predicted_gains)
        return _set_row(proposed, block, values)

    proposed = jax.lax.fori_loop(np.int32(0), rows.block_count, propose_block, workspace.proposed)
    gain = jnp.sum(fit.loss - proposed.loss)
    is_accepted = (gain - proposed.predicted_gain.sum() > proposal.scalar_noise[1]) | (gain > CERTAIN_GAIN)
    drawn = Terms(
        term.variables.at[0].set(variable), term.kinds.at[0].set(kind), term.tables.at[0].set(table), coefficient
    )
    fit, term = jax.tree.map(lambda new, old: jnp.where(is_accepted, new, old), (proposed, drawn), (fit, term))
    return _Workspace(fit, proposed, term_values), term, imputed_bin


@CachedJit
def run_sweep(
    rows: BinnedRows,
    dictionary: FactorDictionary,
    logits: Float[Array, "blocks n"],
    terms: Terms,
    proposals: Proposals,
    term_count: Int[Array, ""] | np.int32,
) -> Sweep:
    """Redraw the first factor of each term.

    Args:
        rows: The training rows.
        dictionary: The options of each variable.
        logits: The sum of `terms` and the intercept, at each row.
        terms: The current terms, of which those with a coefficient of zero are proposed for birth.
        proposals: One for each term.
        term_count: The number of leading `terms` to update. The others must be unused.
    """

    def update_term(index: Int[Array, ""], carry: tuple) -> tuple:
        workspace, outputs = carry
        term, proposal = jax.tree.map(lambda array: array[index], (terms, proposals))
        workspace, term, imputed_bin = _update_term(rows, dictionary, workspace, term, proposal)
        return workspace, _set_row(outputs, index, (term, imputed_bin))

    zeros = jnp.zeros_like(logits)
    fit = jax.vmap(_evaluate_logits)(logits, rows.is_q, rows.weight, zeros)
    initial = _Workspace(fit, fit, (zeros, zeros)), (terms, proposals.imputed_bins[:, 0])
    (fit, _, _), (terms, imputed_bins) = jax.lax.fori_loop(np.int32(0), term_count, update_term, initial)
    return Sweep(terms, imputed_bins, fit.information, fit.residual + fit.information * fit.logits, fit.logits)
