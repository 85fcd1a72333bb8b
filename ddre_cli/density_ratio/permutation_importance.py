"""Attribution of the difference between q and p to columns, by permutation in held-out rows."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ddre_cli.density_ratio import thresholds
from ddre_cli.density_ratio.datasets import EncodedRows
from ddre_cli.density_ratio.encoding import Encoding, Features
from ddre_cli.density_ratio.ensemble import RatioModel
from ddre_cli.density_ratio.two_sample_test import Significance
from ddre_cli.numerics.batching import EVALUATION_BATCH_SIZE
from ddre_cli.runtime.threads import map_in_threads
from ddre_cli.storage.format_v1 import FOLD_COUNT


class PermutationEffects(NamedTuple):
    """The decrease in E_q[f] - E_p[f] when one column is permuted over the pooled rows.

    A column that f uses only to adjust for another has the same distribution in q and p, so its effect is zero.
    """

    mean: Float[np.ndarray, "columns"]
    standard_error: Float[np.ndarray, "columns"]
    sensitivity: Float[np.ndarray, "columns"]  # the mean squared change in f, whether or not f is right to change


def _screen_columns(log_ratio: Float[np.ndarray, "n"], features: Features, encoding: Encoding) -> Int[np.ndarray, "m"]:
    """Return the columns to permute: all of them, or those most correlated with `log_ratio` or its square."""
    column_count = features.values.shape[1]
    if column_count <= thresholds.MAX_PERMUTED_COLUMNS:
        return np.arange(column_count)
    responses = np.array([log_ratio, np.square(log_ratio - log_ratio.mean())])
    responses = (responses - responses.mean(axis=1, keepdims=True)) / (responses.std(axis=1, keepdims=True) + 1e-9)
    strengths = np.zeros(column_count)
    views = features.scores, np.square(features.scores), features.indicators
    for view, owners in zip(views, (encoding.numeric_columns, encoding.numeric_columns, encoding.indicator_columns)):
        np.maximum.at(
            strengths, owners, np.abs(responses.astype(np.float32) @ view).max(axis=0) / (view.std(axis=0) + 1e-6)
        )
    return np.sort(np.argsort(-strengths)[: thresholds.MAX_PERMUTED_COLUMNS])


def measure_permutation_effects(
    rng: np.random.Generator,
    model: RatioModel,
    rows: EncodedRows,
    fold: Int[np.ndarray, "n"],
    log_ratio: Float[np.ndarray, "n"],
) -> PermutationEffects:
    """Permute each column in turn, and measure the effect on held-out rows.

    Args:
        rng: The random source.
        model: The fitted log ratio.
        rows: Encoded rows in random order, of which a prefix is used.
        fold: Each row's fold, whose model scores it.
        log_ratio: Each row's, out of fold.
    """
    column_count = rows.features.values.shape[1]
    permuted_columns = _screen_columns(log_ratio, rows.features, model.encoding)
    row_count = int(
        np.clip(
            thresholds.MAX_IMPORTANCE_CELLS / len(permuted_columns),
            EVALUATION_BATCH_SIZE / 4,
            FOLD_COUNT * EVALUATION_BATCH_SIZE,
        )
    )
    rows = rows.take(slice(row_count))
    fold = fold[:row_count]
    donors = rows.features.take(rng.permutation(len(fold)))
    owners = (*[model.encoding.numeric_columns] * 3, model.encoding.indicator_columns, np.arange(column_count))

    def score_columns(job: tuple[int, np.ndarray]) -> np.ndarray:
        index, columns = job
        views = zip(owners, rows.features.take(fold == index), donors.take(fold == index))
        permuted = (np.concatenate(np.where(owner == columns[:, None, None], new, old)) for owner, old, new in views)
        return model.predict_fold(index, Features(*permuted)).reshape(len(columns), -1)

    columns = np.append(-1, permuted_columns)  # -1 permutes nothing
    chunks = np.array_split(columns, -(-len(columns) * len(fold) // (4 * FOLD_COUNT * EVALUATION_BATCH_SIZE)))
    scores = np.empty((column_count + 1, len(fold)))
    jobs = [(index, chunk) for index in np.unique(fold) for chunk in chunks]
    for (index, chunk), values in zip(jobs, map_in_threads(score_columns, jobs)):
        scores[np.ix_(chunk + 1, fold == index)] = values
    decrease = np.zeros((column_count, len(fold)))
    decrease[permuted_columns] = scores[0] - scores[permuted_columns + 1]

    mean, variance = np.zeros((2, column_count))
    for sign, side in ((1, rows.is_q), (-1, ~rows.is_q)):
        weight = rows.weight * side / (rows.weight[side].sum() or 1)
        mean += sign * decrease @ weight
        variance += np.square(decrease - (decrease @ weight)[:, None]) @ np.square(weight)
    return PermutationEffects(mean, np.sqrt(variance), np.square(decrease).mean(axis=1))


def compute_importance(effects: PermutationEffects, significance: Significance) -> Float[np.ndarray, "columns"]:
    """Return each column's fraction of the difference. All are zero if no difference is shown.

    The fractions follow the `effects`. A difference that is too small for the classifier is attributed by the tests of
    single columns in `significance`.
    """
    if significance.p_value >= thresholds.SIGNIFICANCE_LEVEL:
        return np.zeros(len(effects.mean))
    by_model = effects.mean - thresholds.IMPORTANCE_NOISE_Z * effects.standard_error
    by_test = np.log(thresholds.SIGNIFICANCE_LEVEL / np.maximum(significance.column_p_values, 1e-300))
    has_evidence = (by_model > thresholds.IMPORTANCE_NOISE_Z * effects.standard_error) | (
        (by_model > 0) & (by_test > 0)
    )
    candidates = (by_model * has_evidence.any(), by_test, by_model, effects.mean)
    scores = next((each for each in candidates if each.max() > 0), np.zeros(len(by_model))).clip(0)
    return scores / (scores.sum() or 1)
