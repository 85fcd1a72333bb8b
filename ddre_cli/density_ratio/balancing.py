"""Entropy balancing (Hainmueller 2012): the weights nearest to given ones, in KL, that meet moment constraints."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
lazy from scipy import optimize, sparse

from ddre_cli.density_ratio.datasets import Samples

BALANCE_TOLERANCE = 1e-5  # in standard deviations; the solver reaches about 1e-8 on a feasible problem
CAP_MARGIN = 1e-6  # relative; keeps the weights within the cap after their total is rescaled exactly
MAX_NEWTON_STEPS = 200  # a solution on the boundary, where some weights vanish, takes about 40
MIN_INITIAL_FRACTION = 1e-30  # a row whose ratio underflowed can still get weight
MIN_RELATIVE_MULTIPLIER = 0.25  # a column is named as a conflict if its multiplier is this fraction of the largest


class InfeasibleBalance(Exception):
    """No weights meet the constraints.

    Attributes:
        columns: The indices of the columns responsible. It is empty if the cap alone is infeasible.
        level: The level of q that p lacks, if that is the cause. For a numeric column, 1 is a missing value.
    """

    def __init__(self, columns: Sequence[int], level: int | None = None) -> None:
        super().__init__(columns, level)
        self.columns = columns
        self.level = level


class _Constraints(NamedTuple):
    """The equations `design`ᵀ w = `targets` on the normalized weights w of p. The first is that they sum to 1."""

    design: sparse.csr_array  # [n_p, constraints]
    targets: Float[np.ndarray, "constraints"]
    owners: Int[np.ndarray, "constraints"]  # the column of each, and -1 for the first
    is_eligible: Bool[np.ndarray, "n_p"]  # false for a row that must have zero weight


def _build_constraints(samples: Samples, columns: Sequence[int]) -> _Constraints:
    is_q = samples.is_q
    q_weight = samples.weight[is_q] / samples.weight[is_q].sum()
    has_weight = samples.weight[~is_q] != 0
    row_count = len(has_weight)
    blocks = [sparse.csr_array(np.ones((row_count, 1)))]
    targets = [1.0]
    owners = [-1]
    is_eligible = has_weight.copy()
    for column in columns:
        values = samples.table[:, column]
        level_count = samples.levels[column]
        level = (np.nan_to_num(values, nan=level_count) if level_count else np.isnan(values)).astype(int)
        p_level = level[~is_q]
        frequencies = np.bincount(level[is_q], q_weight, level.max() + 1)
        if len(absent := np.setdiff1d(np.flatnonzero(frequencies), p_level[has_weight])):
            raise InfeasibleBalance([column], int(absent[0]))
        is_eligible &= frequencies[p_level] != 0
        if len(used := np.flatnonzero(frequencies)) > 1:
            scales = 1 / np.sqrt(np.abs(frequencies) + (frequencies == 0))
            cells = (scales[p_level], (np.arange(row_count), p_level))
            blocks.append(sparse.csr_array(cells, shape=(row_count, len(scales)))[:, used])
            targets += list((frequencies * scales)[used])
            owners += [column] * len(used)
        if not level_count and frequencies[0]:
            deviations = np.nan_to_num(values - q_weight @ np.nan_to_num(values[is_q]) / frequencies[0])
            scale = np.sqrt(np.abs(q_weight) @ deviations[is_q] ** 2) if np.ptp(deviations[is_q]) else deviations.std()
            if scale and np.nanmax(values) > np.nanmin(values):
                blocks.append(sparse.csr_array(deviations[~is_q, None] / scale))
                targets.append(0.0)
                owners.append(column)
    return _Constraints(sparse.hstack(blocks, "csr"), np.array(targets), np.array(owners), is_eligible)


def _solve_dual(
    constraints: _Constraints, log_initial: Float[np.ndarray, "n_p"], sign: Float[np.ndarray, "n_p"], cap: float
) -> tuple[Float[np.ndarray, "n_p"], Float[np.ndarray, "constraints"]]:
    """Return the weights sign × min(exp(`log_initial` + sign × design λ), `cap`), and the optimal multipliers λ."""
    design, targets, _, _ = constraints
    log_cap = np.log(cap)

    def compute_magnitudes(multipliers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        exponent = log_initial + sign * (design @ multipliers)
        return np.abs(sign) * np.exp(np.minimum(exponent, log_cap)), np.maximum(exponent - log_cap, 0)

    def compute_dual(multipliers: np.ndarray) -> tuple[float, np.ndarray]:
        magnitudes, excess = compute_magnitudes(multipliers)
        return magnitudes @ (1 + excess) - multipliers @ targets, (sign * magnitudes) @ design - targets

    def multiply_by_hessian(multipliers: np.ndarray, vector: np.ndarray) -> np.ndarray:
        magnitudes, excess = compute_magnitudes(multipliers)
        return (magnitudes * (excess == 0) * (design @ vector)) @ design

    def stop_if_unbounded(intermediate_result: optimize.OptimizeResult) -> None:
        # By weak duality, the dual of a feasible problem is at least minus the largest KL that any weights can have.
        if intermediate_result.fun < 2 * log_initial.min() * np.exp(log_initial).sum() - 10:
            raise StopIteration

    solution = optimize.minimize(
        compute_dual,
        np.zeros(len(targets)),
        method="trust-ncg",
        jac=True,
        hessp=multiply_by_hessian,
        callback=stop_if_unbounded,
        options={"gtol": 1e-9, "maxiter": MAX_NEWTON_STEPS},
    )
    return sign * compute_magnitudes(solution.x)[0], solution.x


def balance_weights(
    samples: Samples, initial: Float[np.ndarray, "n_p"], columns: Sequence[int], max_fraction: float | None = None
) -> Float[np.ndarray, "n_p"]:
    """Adjust the weights of p as little as possible, so that it matches q in `columns`.

    A category matches in the frequency of each level. A number matches in its fraction of missing values, and in the
    mean of the others. Each weight keeps its sign.

    Args:
        samples: The rows of q and p.
        initial: The importance weights of p's rows.
        columns: The indices of the columns to balance. With none, the weights are only capped.
        max_fraction: The largest magnitude of one weight, as a fraction of the total.

    Returns:
        The weights, which sum to 1.

    Raises:
        InfeasibleBalance: No such weights exist.
    """
    constraints = _build_constraints(samples, columns)
    sign = np.sign(samples.weight[~samples.is_q]) * constraints.is_eligible
    magnitudes = np.maximum(np.abs(initial) / (abs(initial.sum()) or 1), MIN_INITIAL_FRACTION)
    # No solution reaches the default cap, which only keeps the exponential finite during the search.
    cap = (1 - CAP_MARGIN) * max_fraction if max_fraction else 2 * max(magnitudes.sum(), 1)
    weights, multipliers = _solve_dual(constraints, np.log(magnitudes), sign, cap)
    if np.abs(weights @ constraints.design - constraints.targets).max() < BALANCE_TOLERANCE:
        return weights / weights.sum()
    if not columns or cap * np.count_nonzero(samples.weight[~samples.is_q] > 0) < 1:
        raise InfeasibleBalance([])
    # The multipliers diverge along a direction that separates q's means from p's rows.
    terms = {column: constraints.design @ (multipliers * (constraints.owners == column)) for column in columns}
    spreads = {column: term.std() for column, term in terms.items()}
    threshold = MIN_RELATIVE_MULTIPLIER * max(spreads.values())
    raise InfeasibleBalance([c for c in sorted(columns, key=lambda c: -spreads[c]) if spreads[c] >= threshold])
