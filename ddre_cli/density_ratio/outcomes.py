"""The mean that p's outcome would have under q, by cross-fitted augmented inverse probability weighting.

The estimate is E_q[m] + Σ w (y - m) over p, where m is an out-of-fold regression of the outcome y. Its bias is the
product of the errors in m and in the weights w. Both models shrink small effects to zero, so w is also calibrated to
q's means of m and of the columns, which removes the bias from an effect that both omit.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ddre_cli.density_ratio.clustered_means import ClusteredWeights
from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.encoding import Encoding, encode_table
from ddre_cli.density_ratio.folds import assign_folds
from ddre_cli.numerics.statistics import Estimate, compute_effective_size
from ddre_cli.runtime.precision import use_job_settings
from ddre_cli.runtime.threads import map_in_threads
from ddre_cli.storage.format_v1 import FOLD_COUNT
lazy from ddre_cli.density_ratio import outcome_regression

MIN_OBSERVED_GROUPS = 2 * FOLD_COUNT  # with an outcome; fewer can't be cross-fitted
MAX_REGRESSION_ROWS = 20_000  # in one fold; beyond this the weights correct what the regression misses
MAX_REGRESSION_CELLS = 4_000_000  # encoded cells in one fold's training rows
CHUNK_CELLS = 1_000_000  # encoded cells, or kernel values, that are predicted at once
KERNEL_CELLS_PER_ROW = 400
MAX_CALIBRATION_CELLS = 25_000_000  # rows × calibrated statistics held in memory
MAX_CALIBRATED_STATISTICS = 200
# Ratios are truncated at this multiple of √n (Ionides 2008), whose bias vanishes faster than the standard error.
TRUNCATION_FACTOR = 0.5
MIN_TRUNCATION = 5.0  # for a small p, where the limit above would remove most of the adjustment
MIN_RESPONSE_PROBABILITY = 0.05  # relative to the mean; bounds the weight of a row whose outcome is rarely observed


class OutcomeEstimate(NamedTuple):
    """The result of `estimate_outcome`. The last two fields are None unless q has the outcome too."""

    under_q: Estimate  # the mean that p's outcome would have under q
    q_mean: float | None
    difference: Estimate | None  # `q_mean` minus `under_q`


class OutcomeFit(NamedTuple):
    """An outcome and its out-of-fold regressions on the rows of one sample."""

    values: Float[np.ndarray, "n"]  # NaN for a missing value, and in the other sample
    prediction: Float[np.ndarray, "n"]
    response_probability: Float[np.ndarray, "n"]  # that the outcome is not missing

    def take(self, rows: Int[np.ndarray, "m"]) -> OutcomeFit:
        """Return the fit at `rows`."""
        return OutcomeFit(*(array[rows] for array in self))


class _AugmentedMean(NamedTuple):
    """The estimate E_q[`prediction`] + Σ `weights` × `residuals`."""

    prediction: Float[np.ndarray, "n"]
    weights: Float[np.ndarray, "n"]  # sum to 1 over the rows whose outcome is used
    residuals: Float[np.ndarray, "n"]


def has_enough_outcomes(samples: Samples, values: Float[np.ndarray, "n"]) -> bool:
    """Return whether `values` is not NaN in at least `MIN_OBSERVED_GROUPS` clusters of `samples`."""
    clusters = samples.cluster[~np.isnan(values) & (samples.weight > 0)]
    return np.count_nonzero(np.bincount(clusters)) >= MIN_OBSERVED_GROUPS


def _order_by_cluster(rng: np.random.Generator, cluster: Int[np.ndarray, "n"]) -> Int[np.ndarray, "n"]:
    """Return a random order of the rows that starts with one of each cluster, so that a prefix is independent."""
    order = rng.permutation(len(cluster))
    is_repeat = np.ones(len(order), bool)
    is_repeat[np.unique(cluster[order], return_index=True)[1]] = False
    return order[np.argsort(is_repeat, kind="stable")]


def _predict_out_of_fold(
    rng: np.random.Generator, samples: Samples, encoding: Encoding, outcome: Float[np.ndarray, "n"]
) -> Float[np.ndarray, "n"]:
    """Return the regression of `outcome`, which is NaN where it is unused, at every row."""
    is_training = ~np.isnan(outcome) & (samples.weight > 0)
    # The strata are the clusters with and without an outcome, so that each fold leaves some for training.
    fold = assign_folds(rng, samples.cluster, np.isin(samples.cluster, samples.cluster[is_training]))
    candidates = np.flatnonzero(is_training)[_order_by_cluster(rng, samples.cluster[is_training])]
    max_row_count = min(MAX_REGRESSION_ROWS, MAX_REGRESSION_CELLS // encoding.width)
    chunk_size = CHUNK_CELLS // max(encoding.width, KERNEL_CELLS_PER_ROW) + 1
    prediction = np.empty(len(outcome))
    fit_outcome_model = outcome_regression.fit_outcome_model  # loads SciPy's BLAS, whose threads are limited below

    def predict_fold(held_out: int) -> None:
        rows = candidates[fold[candidates] != held_out][:max_row_count]
        features = encode_table(encoding, samples.table[rows])
        model = fit_outcome_model(encoding, features, outcome[rows], samples.weight[rows])
        held_out_rows = np.flatnonzero(fold == held_out)
        for start in range(0, len(held_out_rows), chunk_size):
            chunk = held_out_rows[start : start + chunk_size]
            prediction[chunk] = model.predict(encode_table(encoding, samples.table[chunk]))

    with use_job_settings():
        list(map_in_threads(predict_fold, range(FOLD_COUNT)))
    return prediction


def fit_outcome(
    rng: np.random.Generator,
    samples: Samples,
    encoding: Encoding,
    outcome: Float[np.ndarray, "n"],
    in_sample: Bool[np.ndarray, "n"],
) -> OutcomeFit:
    """Regress an outcome, and the indicator that it is observed, on the columns of one sample.

    Args:
        rng: The random source.
        samples: The rows of q and p.
        encoding: The encoding of `samples`.
        outcome: NaN marks a value that is missing at random given the columns.
        in_sample: The mask of q or of p.
    """
    values = np.where(in_sample & (samples.weight != 0), outcome, np.nan)
    is_observed = ~np.isnan(values)
    is_complete = is_observed[in_sample & (samples.weight != 0)].all()
    prediction = np.zeros(len(values))
    response_probability = np.ones(len(values))
    is_q_complete = is_complete and samples.is_q[in_sample].all()  # its mean then needs no regression
    if has_enough_outcomes(samples, values) and not is_q_complete:
        prediction = _predict_out_of_fold(rng, samples, encoding, values)
        if _is_binary(known := values[is_observed]):
            prediction = prediction.clip(known.min(), known.max())
        if not is_complete:
            response = _predict_out_of_fold(rng, samples, encoding, np.where(in_sample, is_observed, np.nan))
            response_probability = response.clip(MIN_RESPONSE_PROBABILITY * is_observed[in_sample].mean(), 1)
    return OutcomeFit(values, prediction, response_probability)


def _is_binary(values: Float[np.ndarray, "m"]) -> bool:
    return bool(np.isin(values, [values.min(), values.max()]).all())


def _build_calibration_statistics(samples: Samples, encoding: Encoding) -> Float[np.ndarray, "n statistics"]:
    """Return the indicators and the normal scores. Of too many, those that differ most between q and p are kept."""
    chunks = np.array_split(np.arange(len(samples.is_q)), len(samples.is_q) * encoding.width // CHUNK_CELLS + 1)

    def encode_chunk(rows: np.ndarray) -> np.ndarray:
        features = encode_table(encoding, samples.table[rows])
        return np.hstack([features.scores, features.indicators])

    count = min(MAX_CALIBRATED_STATISTICS, MAX_CALIBRATION_CELLS // len(samples.is_q))
    kept: np.ndarray | slice = slice(None)
    if len(encoding.numeric_columns) + len(encoding.indicator_columns) > count:
        weights = ClusteredWeights.from_samples(samples)
        differences = sum((weights.q - weights.p)[rows] @ encode_chunk(rows) for rows in chunks)
        variances = np.append(np.ones(len(encoding.numeric_columns)), encoding.indicator_means + 1e-3)
        kept = np.argsort(-np.square(differences) / variances)[:count]
    return np.concatenate([encode_chunk(rows)[:, kept] for rows in chunks])


def _calibrate_weights(
    weights: Float[np.ndarray, "n"], target: Float[np.ndarray, "n"], statistics: Float[np.ndarray, "n k"]
) -> Float[np.ndarray, "n"]:
    """Return `weights` with the ridge-regularized linear adjustment towards the means of `statistics` under `target`.

    The ridge is the number of statistics per effective row, so the adjustment is nearly exact if the rows suffice.
    """
    rows = np.flatnonzero(weights)
    magnitudes = np.abs(weights[rows]) / np.abs(weights).sum()
    centered = statistics[rows] - magnitudes @ statistics[rows]
    covariance = (centered.T * magnitudes) @ centered
    imbalance = (target - weights) @ statistics
    ridge = (np.diag(covariance) + imbalance**2) * len(imbalance) / compute_effective_size(magnitudes) + 1e-9
    calibrated = weights.copy()
    calibrated[rows] += magnitudes * (centered @ np.linalg.solve(covariance + np.diag(ridge), imbalance))
    return calibrated


def _build_augmented_mean(
    samples: Samples, encoding: Encoding, fit: OutcomeFit, weights: Float[np.ndarray, "n"]
) -> _AugmentedMean:
    """Estimate the mean under q from the sample of `fit`, which represents q under `weights`."""
    is_observed = ~np.isnan(fit.values)
    weights = is_observed * weights / fit.response_probability
    y = fit.values[is_observed]
    # Shrink a regression that overfits, by its out-of-fold slope.
    centered = fit.prediction - fit.prediction[is_observed].mean()
    slope = np.clip(centered[is_observed] @ (y - y.mean()) / (np.square(centered[is_observed]).sum() or 1), 0, 1)
    prediction = y.mean() + slope * centered
    standardized = centered / (centered.std() or 1)
    statistics = np.column_stack([standardized.astype(np.float32), _build_calibration_statistics(samples, encoding)])
    weights = _calibrate_weights(weights / weights.sum(), ClusteredWeights.from_samples(samples).q, statistics)
    return _AugmentedMean(prediction, weights, np.where(is_observed, fit.values - prediction, 0))


def _estimate_contrast(
    samples: Samples, q_values: Float[np.ndarray, "n"], fit: _AugmentedMean, added_variance: float
) -> Estimate:
    """Return E_q[`q_values`] minus the weighted mean of the residuals of `fit`, with its standard error."""
    weights = ClusteredWeights.from_samples(samples)._replace(p=fit.weights)
    value, se = weights.estimate_difference(q_values, fit.residuals)
    # The sandwich estimate is too small if the heaviest rows have small residuals by chance, as for a rare event.
    squared_residuals = np.square(fit.residuals - fit.weights @ fit.residuals)
    p_variance = np.square(fit.weights) @ squared_residuals
    pooled_variance = np.square(fit.weights).sum() * np.average(squared_residuals, weights=np.abs(fit.weights))
    variance = se**2 + max(pooled_variance - p_variance, 0)
    # Student's inflation, and the bias of centering, for a side whose weight is in few groups.
    q_size, p_size = (compute_effective_size(np.bincount(samples.group, side) ** 2) for side in weights[:2])
    q_variance = min(
        np.square(np.bincount(samples.group, weights.q * (q_values - weights.q @ q_values))).sum(), variance
    )
    variance += 3.5 * (q_variance / q_size + (variance - q_variance) / p_size)
    return Estimate(value, float(np.sqrt(variance + added_variance)))


def estimate_outcome(
    samples: Samples,
    encoding: Encoding,
    q_fit: OutcomeFit,
    p_fit: OutcomeFit,
    importance_weights: Float[np.ndarray, "n_p"],
    outside_fraction: float,
) -> OutcomeEstimate:
    """Estimate the mean that p's outcome would have under q and, if q has the outcome, the difference from q's own.

    Args:
        samples: The rows of q and p.
        encoding: The encoding of `samples`.
        q_fit: The outcome in q. It is not used unless `has_enough_outcomes`.
        p_fit: The outcome in p, which must satisfy `has_enough_outcomes`.
        importance_weights: Out of fold, for the rows of p, with the same total as their design weights.
        outside_fraction: The fraction of q where p has no rows. There the regression is assumed to be wrong by one
            standard deviation of the outcome.
    """
    design_weights = samples.weight[~samples.is_q]
    limit = np.abs(design_weights) * max(
        TRUNCATION_FACTOR * np.sqrt(compute_effective_size(design_weights)), MIN_TRUNCATION
    )
    weights = np.zeros(len(samples.is_q))
    weights[~samples.is_q] = importance_weights.clip(-limit, limit)
    mean = _build_augmented_mean(samples, encoding, p_fit, weights)
    p_values = p_fit.values[~np.isnan(p_fit.values)]
    added_variance = outside_fraction**2 * float(p_values.var())
    if np.isin(p_values, (0, 1)).all():  # Agresti and Coull's two pseudo-events, since p may have no event by chance
        added_variance += 2 * float(np.square(mean.weights).sum()) ** 2
    negated = _estimate_contrast(samples, -mean.prediction, mean, added_variance)
    under_q = Estimate(-negated.value, negated.se)
    if _is_binary(p_values):
        under_q = under_q._replace(value=float(np.clip(under_q.value, p_values.min(), p_values.max())))
    if not has_enough_outcomes(samples, q_fit.values):
        return OutcomeEstimate(under_q, None, None)

    q_weights = ClusteredWeights.from_samples(samples).q
    q_values = np.nan_to_num(q_fit.values)
    if np.isnan(q_fit.values[q_weights != 0]).any():
        own = _build_augmented_mean(samples, encoding, q_fit, q_weights)
        q_values = own.prediction + own.weights * own.residuals / np.where(q_weights, q_weights, 1)
    q_mean = float(q_weights @ q_values)
    difference = _estimate_contrast(samples, q_values - mean.prediction, mean, added_variance)
    return OutcomeEstimate(under_q, q_mean, Estimate(q_mean - under_q.value, difference.se))
