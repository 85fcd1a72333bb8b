"""The posterior discriminator: its chains, its stored draws and their predictions."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, UInt8

from ddre_cli.density_ratio.datasets import EncodedRows
from ddre_cli.density_ratio.discriminators.base import Discriminator, Fitter, FoldFit, TrainingTask
from ddre_cli.density_ratio.discriminators.posterior.binning import BIN_COUNT, OTHER_BIN, Binning, fit_binning
from ddre_cli.density_ratio.discriminators.posterior.factors import FactorDictionary, Kind, build_dictionary
from ddre_cli.density_ratio.discriminators.posterior.sampler import (
    BIRTH_COUNT,
    MAX_ROWS,
    VARIABLE_CAPACITY,
    State,
    create_initial_state,
    evaluate_products,
    iterate_chain,
)
from ddre_cli.density_ratio.encoding import Features
from ddre_cli.numerics.batching import pad_rows
from ddre_cli.numerics.logistic_loss import compute_loss_derivatives
from ddre_cli.storage import format_v1
from ddre_cli.storage.format_v1 import POSTERIOR_MAX_ORDER as MAX_ORDER
from ddre_cli.storage.records import stored_as

SCREENING_BIN_WIDTH = 16
MAX_DRAWS = 24  # stored for each chain
TYPICAL_UPDATES_PER_SWEEP = 14  # a chain with more terms runs fewer sweeps, which bounds its time


class ChainLength(NamedTuple):
    """The numbers of sweeps of a chain."""

    burn_in: int
    sampling: int


FOLD_CHAIN = ChainLength(45, 65)
FINAL_CHAIN = ChainLength(10, 45)  # on all the rows, from the last state of a fold's chain


@stored_as(format_v1.POSTERIOR_KEYS)
class PosteriorParams(NamedTuple):
    """Draws of the log ratio, over the distinct terms of all of them."""

    binning: Binning
    variables: Int[np.ndarray, "terms order"]
    tables: Float[np.ndarray, "terms order bins"]  # float16
    coefficients: Float[np.ndarray, "draws terms"]
    intercepts: Float[np.ndarray, "draws"]


def _screen_variables(binning: Binning, bins: UInt8[np.ndarray, "variables n"], rows: EncodedRows) -> np.ndarray:
    """Return the indices of the variables whose coarse histograms differ most between q and p."""
    if len(bins) <= VARIABLE_CAPACITY:
        return np.arange(len(bins))
    derivatives = compute_loss_derivatives(np.full(len(rows.weight), rows.log_prior_odds), rows.is_q, rows.weight)
    z_scores = []
    for row_bins, is_ordered in zip(bins, binning.is_ordered):
        coarse = np.where(row_bins == OTHER_BIN, BIN_COUNT, row_bins) // (SCREENING_BIN_WIDTH if is_ordered else 1)
        score, information = (np.bincount(coarse, each) for each in (derivatives.residual, derivatives.information))
        dof = np.sum(information / (information + 1)) + 1e-9
        z_scores.append((np.sum(score**2 / (information + 1)) - dof) / np.sqrt(dof))
    return np.argsort(z_scores)[-VARIABLE_CAPACITY:]


def _run_sweeps(chain: Iterator[State], sweep_count: int) -> list[State]:
    states: list[State] = []
    update_count = 0
    while len(states) < sweep_count and update_count < sweep_count * TYPICAL_UPDATES_PER_SWEEP:
        states.append(next(chain))
        update_count += len(states[-1].terms.tables) + BIRTH_COUNT
    return states


def _pack_draws(binning: Binning, states: Sequence[State], log_prior_odds: float) -> PosteriorParams:
    """Store each state with its coefficients reflected about their conditional mean too, which cancels their noise."""
    term_indices: dict[tuple[tuple[int, bytes], ...], int] = {}  # a term often persists from one state to the next
    state_terms = []
    for state in states:
        variables = np.where(state.terms.kinds < Kind.CONSTANT, state.terms.variables, 0).tolist()
        factors = (
            zip(row, map(bytes, tables)) for row, tables in zip(variables, state.terms.tables.astype(np.float16))
        )
        state_terms.append([term_indices.setdefault(tuple(sorted(each)), len(term_indices)) for each in factors])
    draws = np.zeros((len(states), 2, len(term_indices) + 1), np.float32)  # the intercept is last
    for pair, state, indices in zip(draws, states, state_terms):
        values = np.append(state.terms.coefficients.astype(float), state.intercept - log_prior_odds)
        np.add.at(pair.T, [*indices, -1], np.column_stack([values, values - 2 * state.coefficient_noise]))
    draws = draws.reshape(2 * len(states), -1)
    used, positions = np.unique(
        np.array([variable for term in term_indices for variable, _ in term], int), return_inverse=True
    )
    tables = np.frombuffer(b"".join(table for term in term_indices for _, table in term), np.float16)
    return PosteriorParams(
        binning=binning.take(used),
        variables=positions.reshape(-1, MAX_ORDER),
        tables=tables.reshape(-1, MAX_ORDER, BIN_COUNT),
        coefficients=draws[:, :-1],
        intercepts=draws[:, -1],
    )


def _prepare_fitter(rng: np.random.Generator, task: TrainingTask) -> Fitter[PosteriorParams] | None:
    if task.in_x is not None:  # a term enters through a main effect, and mutual information has none
        return None
    all_rows = task.rows.take(slice(MAX_ROWS))
    all_binning = fit_binning(task.encoding, all_rows.features)
    all_bins = all_binning.assign_bins(all_rows.features)
    all_dictionary = build_dictionary(all_binning, all_bins, all_rows.features)

    def fit_fold(rng: np.random.Generator, fold_rows: EncodedRows) -> FoldFit[PosteriorParams]:
        fold_rows = fold_rows.take(slice(min(MAX_ROWS, len(np.trim_zeros(fold_rows.weight, "b")) or 1)))
        fold_bins = all_binning.assign_bins(fold_rows.features)
        selected = _screen_variables(all_binning, fold_bins, fold_rows)
        dictionary = FactorDictionary(*(pad_rows(array[selected], VARIABLE_CAPACITY) for array in all_dictionary))

        def run_chain(
            rows: EncodedRows, bins: np.ndarray, initial: State, length: ChainLength
        ) -> tuple[PosteriorParams, State]:
            chain = iterate_chain(rng, rows, bins[selected], dictionary, initial, len(bins), length.burn_in // 2)
            _run_sweeps(chain, length.burn_in)
            states = _run_sweeps(chain, length.sampling)
            thinned = states[:: -(-len(states) // MAX_DRAWS)]
            return _pack_draws(all_binning.take(selected), thinned, float(rows.log_prior_odds)), states[-1]

        initial = create_initial_state(dictionary, float(fold_rows.log_prior_odds))
        params, last = run_chain(fold_rows, fold_bins, initial, FOLD_CHAIN)
        resumed = last._replace(intercept=float(last.intercept - fold_rows.log_prior_odds + all_rows.log_prior_odds))
        has_more_rows = len(fold_rows.weight) < MAX_ROWS
        return FoldFit(
            params, refit=(lambda: run_chain(all_rows, all_bins, resumed, FINAL_CHAIN)[0]) if has_more_rows else None
        )

    return fit_fold


def _evaluate_terms(params: PosteriorParams, features: Features) -> Float[np.ndarray, "terms n"]:
    bins = params.binning.assign_bins(features).astype(np.intp)
    return evaluate_products(params.variables, params.tables.astype(np.float32), bins)


def _predict_log_ratios(params: PosteriorParams, features: Features) -> Float[np.ndarray, "n 1"]:
    return (params.coefficients.mean(axis=0) @ _evaluate_terms(params, features) + params.intercepts.mean())[:, None]


def _predict_draws(params: PosteriorParams, features: Features) -> Float[np.ndarray, "draws n"]:
    return params.coefficients @ _evaluate_terms(params, features) + params.intercepts[:, None]


POSTERIOR = Discriminator(
    PosteriorParams,
    _prepare_fitter,
    _predict_log_ratios,
    requirements="two samples, and is not available for mi",
    predict_draws=_predict_draws,
    is_compiled=False,
)
