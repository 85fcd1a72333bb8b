"""The mutual information of one column with another, from their smoothed contingency table. Nothing is compiled.

Each candidate is a log ratio on a grid, fitted without one fold: a kernel-smoothed table of counts, or a Gaussian
copula. Forward selection stacks a few of them by their held-out conditional likelihood.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
lazy from scipy import special

from ddre_cli.density_ratio.covariance_tests import (
    CROSS_FITTING_VARIANCE,
    MeanTest,
    build_probes,
    combine_families,
    iter_covariance_families,
)
from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.folds import assign_folds
from ddre_cli.density_ratio.mutual_information import InformationEstimate, compute_normal_scores, select_columns
from ddre_cli.density_ratio.thresholds import SIGNIFICANCE_LEVEL
from ddre_cli.numerics.statistics import Estimate
from ddre_cli.status import Status
from ddre_cli.storage.format_v1 import FOLD_COUNT

BIN_COUNT = 64  # of equal width in normal scores
MAX_BINNED_SCORE = 3.0
MAX_CODE_COUNT = 400  # integers that repeat may be codes, so up to this many values get a bin each
MIN_ROWS_PER_CODE = 5
BANDWIDTHS = (0.12, 0.25, 0.5, 1.0)  # in normal scores; the unsmoothed table is a candidate too
PSEUDO_COUNTS = (0.1, 1.0)  # added to a cell's observed and expected counts; the smaller suits sparse tails
MAX_STACKED_CANDIDATES = 5
MIN_CANDIDATE_CHI_SQUARED = 4.0  # plus twice the log of its degrees of freedom, since a flexible candidate is noisier
NEWTON_STEPS = 12
MAX_BINNING_LOSS = 0.06  # nats lost by merging adjacent bins; with more, the grid is too coarse for the dependence


class _Axis(NamedTuple):
    """One column's bins."""

    bin_index: Int[np.ndarray, "n"]
    frequencies: Float[np.ndarray, "bins"]
    scores: Float[np.ndarray, "bins"]  # the mean normal score; NaN for a label or a missing value
    merged_indices: Int[np.ndarray, "2 bins"]  # at half the resolution, if values were binned, for both alignments

    def build_kernels(self) -> Float[np.ndarray, "kernels bins bins"]:
        """Return the identity, and a Gaussian kernel for each bandwidth if the bins are ordered."""
        identity = np.eye(len(self.scores))
        distances = np.nan_to_num(np.abs(self.scores[:, None] - self.scores), nan=np.inf)
        bandwidths = BANDWIDTHS if np.isfinite(self.scores).sum() > 2 else ()
        kernels = np.array([identity, *(np.exp(-((distances / h) ** 2) / 2) for h in bandwidths)])
        return np.maximum(kernels.round(12), identity)  # subnormal numbers would slow the matrix products


def _bin_column(values: Float[np.ndarray, "n"], level_count: int) -> _Axis:
    scores = np.full(len(values), np.nan) if level_count else compute_normal_scores(values)
    distinct = np.unique(values[~np.isnan(values)])
    is_code = len(distinct) <= min(MAX_CODE_COUNT, len(values) / MIN_ROWS_PER_CODE) and not np.any(distinct % 1)
    is_binned = not (level_count or is_code or len(distinct) <= BIN_COUNT)
    if is_binned:
        values = np.floor(scores * BIN_COUNT / (2 * MAX_BINNED_SCORE)).clip(-BIN_COUNT // 2, BIN_COUNT // 2 - 1)
    bins, index, counts = np.unique(values, return_inverse=True, return_counts=True)
    merged = [np.unique((bins + offset) // 2 if is_binned else bins, return_inverse=True)[1] for offset in (0, 1)]
    return _Axis(index, counts / len(values), np.bincount(index, scores) / counts, np.array(merged))


def _fit_candidates(
    counts: Float[np.ndarray, "folds x y"], x: _Axis, y: _Axis
) -> Float[np.ndarray, "candidates folds x y"]:
    """Return the log ratios that each fold's training `counts` give."""
    totals = counts.sum(axis=(1, 2), keepdims=True).clip(1)
    x_kernels, y_kernels = (axis.build_kernels()[:, None] for axis in (x, y))
    observed = (x_kernels @ counts)[:, None] @ y_kernels
    x_counts = x_kernels @ counts.sum(axis=2, keepdims=True)
    expected = x_counts[:, None] * (counts.sum(axis=1, keepdims=True) / totals @ y_kernels)
    smoothed = [np.log((observed + each) / (expected + each)).reshape(-1, *counts.shape) for each in PSEUDO_COUNTS]
    a = np.nan_to_num(x.scores)[:, None]
    b = np.nan_to_num(y.scores)
    product, a_squared, b_squared = ((counts * each).sum(axis=(1, 2), keepdims=True) for each in (a * b, a**2, b**2))
    rho = (product / np.sqrt(a_squared * b_squared + 1e-12)).clip(-0.999, 0.999)
    copula = (2 * rho * a * b - rho**2 * (a**2 + b**2)) / (2 * (1 - rho**2))
    return np.concatenate([copula[None], *smoothed])


def _normalize_log_ratios(log_ratios: Float[np.ndarray, "folds x y"], y: _Axis) -> Float[np.ndarray, "folds x y"]:
    """Shift `log_ratios` so that, times the frequencies of `y`, each is a conditional distribution given x."""
    shifted = log_ratios - log_ratios.max(axis=2, keepdims=True)
    return shifted - np.log(np.exp(shifted) @ y.frequencies)[..., None]


def _stack_candidates(
    candidates: Float[np.ndarray, "candidates folds x y"],
    counts: Float[np.ndarray, "folds x y"],
    y: _Axis,
    effective_size: float,
    min_member_count: int,
) -> Float[np.ndarray, "folds x y"]:
    """Return the normalized combination of `candidates` that best predicts y from x in the held-out `counts`."""
    held_out = counts / counts.sum()
    training = (held_out.sum(axis=0) - held_out) / (FOLD_COUNT - 1)
    dof = effective_size * np.tensordot(candidates, training - held_out, 3).clip(0)
    thresholds = MIN_CANDIDATE_CHI_SQUARED + 2 * np.log1p(dof)
    x_frequencies = held_out.sum(axis=2, keepdims=True)
    ridge = 0.1 / effective_size  # keeps the weights finite if x determines y

    def combine_candidates(members: list[int], weights: np.ndarray) -> tuple[np.ndarray, float]:
        log_ratios = _normalize_log_ratios(np.tensordot(weights, candidates[members], 1), y)
        return log_ratios, float(np.sum(held_out * log_ratios) - ridge * weights @ weights / 2)

    def compute_derivatives(terms: np.ndarray, log_ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        conditional = y.frequencies * np.exp(log_ratios)
        centered = terms - np.einsum("kfxy,fxy->kfx", terms, conditional)[..., None]
        scaled = (centered * np.sqrt(x_frequencies * conditional)).reshape(len(terms), -1)
        return np.tensordot(centered, held_out, 3), scaled @ scaled.T + ridge * np.eye(len(terms))

    members: list[int] = []
    weights = np.zeros(0)
    log_ratios, objective = combine_candidates(members, weights)
    while len(members) < MAX_STACKED_CANDIDATES:
        gradient, hessian = compute_derivatives(candidates, log_ratios)
        explained = hessian[members] * np.linalg.solve(hessian[np.ix_(members, members)], hessian[members])
        chi_squared = effective_size * gradient.clip(0) ** 2 / (np.diag(hessian) - explained.sum(axis=0) + ridge)
        chi_squared[members] = -np.inf
        best = int(np.argmax(chi_squared - thresholds))
        if chi_squared[best] <= (thresholds[best] if len(members) >= min_member_count else 0):
            break
        members.append(best)
        weights = np.append(weights, 0)
        for _ in range(NEWTON_STEPS):
            gradient, hessian = compute_derivatives(candidates[members], log_ratios)
            gradient -= ridge * weights
            step = np.linalg.solve(hessian, gradient)
            if effective_size * gradient @ step < 0.1:
                break
            while (trial := combine_candidates(members, weights + step))[1] < objective - 1e-12:
                step /= 2
            weights = weights + step
            log_ratios, objective = trial
    return log_ratios


def _test_candidate(
    test: MeanTest, candidate: Float[np.ndarray, "folds x y"], cells: tuple[np.ndarray, ...], x: _Axis, y: _Axis
) -> float:
    """Return the p-value of the mean of `candidate` over the held-out `cells`, less its means over x and over y."""
    centered = candidate - (candidate @ y.frequencies)[..., None]
    centered -= (x.frequencies @ centered)[:, None]
    terms = centered[cells]
    null_variance = float(np.mean(x.frequencies @ centered**2 @ y.frequencies))
    return test.compute_tail(terms.mean(), [terms], null_variance, CROSS_FITTING_VARIANCE)


def _measure_binning_loss(joint: Float[np.ndarray, "x y"], x: _Axis, y: _Axis) -> float:
    """Return the mutual information that the probabilities `joint` lose at half the resolution."""

    def compute_information(table: np.ndarray) -> float:
        return float(special.rel_entr(table, np.outer(table.sum(axis=1), table.sum(axis=0))).sum())

    merged = np.zeros((2, *joint.shape))
    for table, x_index, y_index in zip(merged, x.merged_indices, y.merged_indices):
        np.add.at(table, np.ix_(x_index, y_index), joint)
    return compute_information(joint) - min(map(compute_information, merged))


def estimate_pairwise_information(rng: np.random.Generator, pair: Samples) -> InformationEstimate | None:
    """Estimate the mutual information between two columns, and test their independence.

    A fit's held-out log likelihood is too low by about as much as its training log likelihood is too high. So the
    estimate is their mean, and half of that correction enters the standard error. The same holds for the loss to
    binning, which is between a third of the loss at half the resolution and all of it.

    Args:
        rng: The random source.
        pair: The paired rows of two columns, all marked as q.

    Returns:
        The estimate, or None if the dependence is finer than the grid.
    """
    x, y = (_bin_column(*column) for column in zip(pair.table.T, pair.levels))
    fold = assign_folds(rng, pair.cluster, pair.is_q)
    cells = fold, x.bin_index, y.bin_index
    shape = FOLD_COUNT, len(x.frequencies), len(y.frequencies)
    counts = np.bincount(np.ravel_multi_index(cells, shape), minlength=np.prod(shape)).reshape(shape).astype(float)
    training_counts = counts.sum(axis=0) - counts
    candidates = _fit_candidates(training_counts, x, y)
    test = MeanTest(pair)
    x_probes, y_probes = (build_probes(select_columns(pair, np.arange(2) == index)) for index in range(2))
    learned_p_values = [_test_candidate(test, candidate, cells, x, y) for candidate in candidates]
    p_value = combine_families([*iter_covariance_families(test, x_probes, y_probes), learned_p_values])

    effective_size = test.dof + 1
    log_ratios = _stack_candidates(candidates, counts, y, effective_size, int(p_value < SIGNIFICANCE_LEVEL))
    joint = np.outer(x.frequencies, y.frequencies) * np.exp(log_ratios).mean(axis=0)
    if (binning_loss := _measure_binning_loss(joint, x, y)) > MAX_BINNING_LOSS:
        return None

    held_out = log_ratios[cells]
    optimism = max(np.sum(training_counts * log_ratios) / training_counts.sum() - held_out.mean(), 0)
    sampling_error = test.compute_standard_error(held_out)
    resolution = np.log(effective_size) / effective_size  # the effect of a region that the sample has missed
    entropy, bin_count = min((special.entr(axis.frequencies).sum(), len(axis.frequencies)) for axis in (x, y))
    value = np.clip(round(held_out.mean() + (optimism + binning_loss) / 2, 12), 0, entropy) + 0.0  # never -0
    entropy_bias = (bin_count - 1) / (2 * effective_size) * value / (entropy or 1)  # Miller and Madow's
    standard_error = np.linalg.norm([sampling_error, optimism / 4, binning_loss / 2, resolution, entropy_bias])
    lower_bound = held_out.mean() - 2 * sampling_error - resolution
    if p_value >= SIGNIFICANCE_LEVEL:  # the stack may have selected noise
        standard_error = max(standard_error, value)
        lower_bound = 0
    return InformationEstimate(
        Status.OK, Estimate(float(value), float(standard_error)), float(np.clip(lower_bound, 0, value)), p_value
    )
