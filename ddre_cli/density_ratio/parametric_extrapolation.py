"""The KL between samples that do not overlap, from a Gaussian mixture fitted to each.

A classifier cannot measure a gap that contains no rows. A parametric density can if it is well specified, so each fit
must pass a goodness-of-fit test. Unless q lies well inside p, p must also be one Gaussian or separated Gaussians: a
mixture of overlapping components can match any sample and still have the wrong tails.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ddre_cli.density_ratio import thresholds
from ddre_cli.density_ratio.clustered_means import ClusteredWeights
from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.discriminators.continuous_features import ContinuousColumns
from ddre_cli.density_ratio.discriminators.mixture import choose_component_count
from ddre_cli.density_ratio.discriminators.parametric_ratio import ParametricRatioParams
from ddre_cli.density_ratio.encoding import Encoding, encode_table
from ddre_cli.density_ratio.ensemble import Member, RatioModel, split_into_chunks
from ddre_cli.density_ratio.thresholds import MAX_NORMALITY_TEST_ROWS
from ddre_cli.numerics.batching import EVALUATION_BATCH_SIZE
from ddre_cli.numerics.mixture_fitting import fit_mixture, select_mixture
from ddre_cli.numerics.statistics import Estimate, compute_effective_size
from ddre_cli.numerics.student_t_mixture import (
    FIXED_GAUSSIAN_DOF,
    StudentTMixture,
    compute_component_log_probs,
    compute_mixture_log_prob,
    create_standard_mixture,
    normalize_components,
    sample_mixture,
)
from ddre_cli.runtime.threads import map_in_threads
from ddre_cli.storage.format_v1 import FOLD_COUNT

MAX_COMPONENTS = 12
MAX_SELECTION_ROWS = 10_000
VARIANCE_FLOOR = 1e-30


class ParametricKLEstimate(NamedTuple):
    """The result of `estimate_parametric_kl`."""

    model: RatioModel
    log_ratio: Float[np.ndarray, "n"]  # out of fold
    kl: Estimate


class _Sample(NamedTuple):
    """The rows of q or of p, in random order."""

    x: Float[np.ndarray, "n d"]
    weight: Float[np.ndarray, "n"]
    fold: Int[np.ndarray, "n"]


def _fit_gaussian(sample: _Sample, rows: Int[np.ndarray, "m"]) -> StudentTMixture | None:
    """Accumulate moments in batches, since EM would hold several copies of a wide table."""
    origin = np.median(sample.x[:EVALUATION_BATCH_SIZE], axis=0)
    total = sample.weight[rows].sum()
    first_moment = np.zeros(len(origin))
    second_moment = np.zeros((len(origin), len(origin)))
    for batch in np.array_split(rows, -(-len(rows) // EVALUATION_BATCH_SIZE)):
        offsets = sample.x[batch] - origin
        weight = (sample.weight[batch] / total).astype(np.float32)
        first_moment += weight @ offsets
        second_moment += (offsets.T * weight) @ offsets
    covariance = second_moment - np.outer(first_moment, first_moment)
    try:
        factor = np.linalg.cholesky(covariance + np.diag(np.diag(covariance)) * (1 / total + 1e-5))
    except np.linalg.LinAlgError:  # negative weights can make the covariance indefinite
        return None
    fields = [0], [origin + first_moment], [np.tril(np.linalg.inv(factor))], FIXED_GAUSSIAN_DOF
    return StudentTMixture(*(np.array(field, np.float32) for field in fields))


def _refit_density(sample: _Sample, initial: StudentTMixture, is_used: Bool[np.ndarray, "n"]) -> StudentTMixture:
    rows = np.flatnonzero(is_used)
    if len(initial.means) == 1:
        return _fit_gaussian(sample, rows) or initial
    return fit_mixture(initial, sample.x[rows], sample.weight[rows], steps=15, floor=VARIANCE_FLOOR).mixture


def _whiten_rows(
    rng: np.random.Generator, density: StudentTMixture, x: Float[np.ndarray, "n d"]
) -> tuple[Int[np.ndarray, "n"], Float[np.ndarray, "n d"]]:
    """Sample each row's component, and whiten the row by it. The result is standard normal if the fit is right."""
    log_probs = compute_component_log_probs(density, x).T
    component = np.argmax(log_probs + rng.gumbel(size=log_probs.shape), axis=1)
    z = np.empty_like(x)
    for index in np.unique(component):
        z[component == index] = (x[component == index] - density.means[index]) @ density.whiteners[index].T
    return component, z


def passes_normality_test(z: Float[np.ndarray, "n d"], weight: Float[np.ndarray, "n"], tolerance: float) -> bool:
    """Test the Hermite moments up to order four, of single coordinates, of pairs and of the radius.

    Args:
        z: Rows that should be standard normal.
        weight: Their weights.
        tolerance: A standardized moment that is accepted even if it is significant.
    """
    dim = z.shape[1]
    fractions = (weight / weight.sum()).astype(z.dtype)
    quadratic = (z * z - 1) / np.sqrt(np.float32(2))
    radius = np.sum(z * z, axis=1)
    off_diagonal = ~np.eye(dim, dtype=bool)
    moments = np.concatenate([
        fractions @ quadratic,
        fractions @ (z**3 - 3 * z) / np.sqrt(6),
        fractions @ (z**4 - 6 * z * z + 3) / np.sqrt(24),
        ((quadratic.T * fractions) @ z)[off_diagonal],
        ((quadratic.T * fractions) @ quadratic)[off_diagonal],
        [fractions @ (radius**2 - 2 * (dim + 2) * radius + dim * (dim + 2)) / np.sqrt(8 * dim * (dim + 2))],
    ])  # fmt: skip
    critical_z_squared = 2 * np.log(len(moments) / thresholds.NORMALITY_SIGNIFICANCE_LEVEL)
    return np.abs(moments).max() < max(np.sqrt(critical_z_squared / compute_effective_size(weight)), tolerance)


def _fit_candidates(rng: np.random.Generator, sample: _Sample) -> Iterator[StudentTMixture]:
    """Yield one Gaussian, and then a mixture if the rows allow one."""
    row_count, dim = sample.x.shape
    all_rows = np.ones(row_count, bool)
    yield _refit_density(sample, create_standard_mixture(dim, FIXED_GAUSSIAN_DOF), all_rows)
    if (count := choose_component_count(dim, row_count, MAX_COMPONENTS)) > 1:
        x, weight = sample.x[:MAX_SELECTION_ROWS], sample.weight[:MAX_SELECTION_ROWS]
        selected = select_mixture(rng, x, weight, capacity=count, floor=VARIANCE_FLOOR, dof=FIXED_GAUSSIAN_DOF)
        yield _refit_density(sample, selected, all_rows)


def _passes_fit_test(rng: np.random.Generator, density: StudentTMixture, sample: _Sample, tolerance: float) -> bool:
    z = _whiten_rows(rng, density, sample.x[:MAX_NORMALITY_TEST_ROWS])[1]
    return passes_normality_test(z, sample.weight[:MAX_NORMALITY_TEST_ROWS], tolerance)


def _has_separated_components(density: StudentTMixture, x: Float[np.ndarray, "n d"]) -> bool:
    _, responsibilities = normalize_components(compute_component_log_probs(density, x[:MAX_NORMALITY_TEST_ROWS]))
    purity = responsibilities.max(axis=0).mean()
    return bool(purity > thresholds.MIN_COMPONENT_PURITY)


def _passes_truncation_test(rng: np.random.Generator, density: StudentTMixture, x: Float[np.ndarray, "n d"]) -> bool:
    """Test that the rows extend as far in each column as the density's samples. Moments miss a truncated tail."""
    samples = sample_mixture(rng, density, len(x))
    exceedances = np.sum([samples < x.min(axis=0), samples > x.max(axis=0)], axis=1)
    return bool(exceedances.max() <= np.log2(exceedances.size / 1e-3))  # without truncation, each count is geometric


def _fit_q(rng: np.random.Generator, q: _Sample) -> StudentTMixture | None:
    candidates = _fit_candidates(rng, q)
    return next((each for each in candidates if _passes_fit_test(rng, each, q, thresholds.MOMENT_TOLERANCE)), None)


def _fit_p(rng: np.random.Generator, p: _Sample, q: _Sample, *, uses_scores: bool) -> StudentTMixture | None:
    x = p.x[:MAX_NORMALITY_TEST_ROWS]
    for density in _fit_candidates(rng, p):
        p_log_probs = compute_mixture_log_prob(density, x)
        q_log_probs = compute_mixture_log_prob(density, q.x[:MAX_NORMALITY_TEST_ROWS])
        tail_kl = np.mean(np.maximum(np.quantile(p_log_probs, 0.001) - q_log_probs, 0))
        is_in_tails = tail_kl > thresholds.TAIL_KL_THRESHOLD
        is_interior = np.mean(q_log_probs < np.quantile(p_log_probs, 0.02)) < 0.005
        if (
            _passes_fit_test(rng, density, p, 0 if is_in_tails else thresholds.MOMENT_TOLERANCE)
            and _passes_truncation_test(rng, density, x)
            and (is_interior or (_has_separated_components(density, x) and not (uses_scores and is_in_tails)))
        ):
            return density
    return None


def _estimate_parameter_variance(rng: np.random.Generator, p_density: StudentTMixture, q: _Sample, n_p: float) -> float:
    """Return the variance of E_q[log p] that is due to p's estimated parameters, by the delta method."""
    component, z = _whiten_rows(rng, p_density, q.x[:MAX_NORMALITY_TEST_ROWS])
    total = 0.0
    for index in np.unique(component):
        rows = z[component == index].astype(float)
        covariance_term = np.square(rows.T @ rows / len(rows) - np.eye(z.shape[1])).sum() / 2
        moments = covariance_term + np.square(rows.mean(axis=0)).sum()
        total += np.mean(component == index) ** 2 * (moments + 1) / (np.exp(p_density.log_weights[index]) * n_p)
    return total


def _encode_view(
    encoding: Encoding, samples: Samples, columns: ContinuousColumns, uses_scores: bool, rows: Int[np.ndarray, "m"]
) -> Float[np.ndarray, "m d"]:
    def encode_chunk(chunk: Int[np.ndarray, "c"]) -> Float[np.ndarray, "c d"]:
        features = encode_table(encoding, samples.table[chunk])
        return columns.select_scores(features) if uses_scores else columns.select_values(features)

    return np.concatenate(list(map_in_threads(encode_chunk, split_into_chunks(rows, encoding))))


def _cross_fit_densities(
    rng: np.random.Generator,
    sides: list[_Sample],
    densities: list[StudentTMixture],
    weights: ClusteredWeights,
    order: Int[np.ndarray, "n"],
) -> tuple[tuple[list[StudentTMixture], ...], Float[np.ndarray, "n"], Estimate]:
    """Return each fold's densities, the out-of-fold log ratios and the KL.

    The bias is proportional to 1/rows, so fits to one fold in place of three measure it.
    """

    def fit_fold(fold: int) -> tuple[list[StudentTMixture], np.ndarray, np.ndarray]:
        held_out = np.concatenate([side.x[side.fold == fold] for side in sides])
        pairs = list(zip(sides, densities))
        full = [_refit_density(side, initial, side.fold != fold) for side, initial in pairs]
        reduced = [_refit_density(side, initial, side.fold == (fold + 1) % FOLD_COUNT) for side, initial in pairs]
        ratios = [
            compute_mixture_log_prob(q, held_out) - compute_mixture_log_prob(p, held_out) for q, p in (full, reduced)
        ]
        return full, ratios[0], ratios[1]

    fold_densities, *ratios = zip(*map_in_threads(fit_fold, range(FOLD_COUNT)))
    inverse_order = np.argsort(order[np.argsort(np.concatenate([side.fold for side in sides]), kind="stable")])
    log_ratio, reduced_log_ratio = (np.concatenate(chunks)[inverse_order] for chunks in ratios)
    value, sampling_error = weights.estimate_difference(log_ratio, np.zeros_like(log_ratio))
    bias = (weights.q @ reduced_log_ratio - value) / (FOLD_COUNT - 2)
    parameter_variance = _estimate_parameter_variance(rng, densities[1], sides[0], weights.compute_effective_sizes()[1])
    variance = sampling_error**2 + (bias / 2) ** 2 + parameter_variance
    variance += sum(
        thresholds.MISSPECIFICATION_SE_PER_DIMENSION**2 * side.x.shape[1]
        for side, density in zip(sides, densities)
        if not _has_separated_components(density, side.x)
    )
    return fold_densities, log_ratio, Estimate(float(value - bias), float(np.sqrt(variance)))


def estimate_parametric_kl(
    rng: np.random.Generator, samples: Samples, fold: Int[np.ndarray, "n"], encoding: Encoding
) -> ParametricKLEstimate | None:
    """Estimate the KL from densities fitted to the columns, their logs or their normal scores.

    Args:
        rng: The random source.
        samples: The rows of q and p.
        fold: Each row's fold.
        encoding: The encoding of `samples`.

    Returns:
        None unless every column is continuous and, in some view, both samples pass the goodness-of-fit test.
    """
    weights = ClusteredWeights.from_samples(samples)
    dim = samples.table.shape[1]
    is_continuous = len(encoding.indicator_columns) == 0 and encoding.is_continuous.all()
    min_rows = max(thresholds.MIN_EXTRAPOLATION_ROWS, thresholds.MIN_EXTRAPOLATION_ROWS_PER_COLUMN * dim)
    if not is_continuous or min(weights.compute_effective_sizes()) < min_rows:
        return None
    orders = [rng.permutation(np.flatnonzero(side)) for side in (samples.is_q, ~samples.is_q)]
    is_positive = np.nanmin(samples.table, axis=0) > 0
    log_choices = np.unique([np.zeros(dim, bool), encoding.prefers_log, is_positive], axis=0)
    for uses_log, uses_scores in [*((choice, False) for choice in log_choices), (log_choices[0], True)]:
        columns = ContinuousColumns.from_encoding(encoding)._replace(uses_log=uses_log)
        encode_view = partial(_encode_view, encoding, samples, columns, uses_scores)
        q, p = (_Sample(encode_view(r), samples.weight[r] / samples.weight[r].mean(), fold[r]) for r in orders)
        if (q_density := _fit_q(rng, q)) is None or (p_density := _fit_p(rng, p, q, uses_scores=uses_scores)) is None:
            continue
        densities, log_ratio, kl = _cross_fit_densities(
            rng, [q, p], [q_density, p_density], weights, np.concatenate(orders)
        )
        fold_params = tuple(ParametricRatioParams(columns, np.asarray(uses_scores), *pair) for pair in densities)
        member = Member("densities", fold_params, np.ones(1), np.array([[-np.inf], [np.inf]]))
        return ParametricKLEstimate(RatioModel(encoding, (member,), np.zeros(())), log_ratio, kl)
    return None
