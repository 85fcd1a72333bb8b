"""Detection of numeric columns whose values are arbitrary codes, such as store numbers."""

import numpy as np
from jaxtyping import Float, Int
lazy from scipy import special

from ddre_cli.density_ratio import thresholds
from ddre_cli.density_ratio.clustered_means import ClusteredWeights
from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.encoding import Encoding, Features
from ddre_cli.density_ratio.thresholds import MAX_CODE_COMPANIONS


def _test_roughness(
    level: Int[np.ndarray, "n"], terms: Float[np.ndarray, "terms n"], signed: Float[np.ndarray, "n"]
) -> Float[np.ndarray, "terms"]:
    """Return p-values of the hypothesis that q's excess over p changes smoothly from level to level.

    Args:
        level: The rank of each row's value among the column's distinct values.
        terms: Functions of other columns by which the excess is multiplied.
        signed: Each row's weight in q's mean less its weight in p's.
    """
    counts = np.bincount(level)
    excess = np.array([np.bincount(level, signed * term) for term in terms]) / counts
    observed = np.array([np.bincount(level, np.square(signed * term)) for term in terms]) / counts**2
    variance = np.maximum(observed, np.mean(np.square(signed * terms), axis=1, keepdims=True) / counts)
    z_squared = np.diff(excess, 2) ** 2 / (variance[:, :-2] + 4 * variance[:, 1:-1] + variance[:, 2:] + 1e-300)
    # Neighbouring second differences are correlated, which halves the degrees of freedom.
    return special.chdtrc(z_squared.shape[1] / 2, np.minimum(z_squared, thresholds.MAX_CODE_Z_SQUARED).sum(axis=1) / 2)


def find_code_columns(
    samples: Samples, rows: Int[np.ndarray, "m"], encoding: Encoding, features: Features
) -> dict[int, np.ndarray]:
    """Find the numeric columns in which neighbouring values have unrelated effects on the ratio.

    Args:
        samples: The table.
        rows: Indices of a random subsample, in random order.
        encoding: An encoding that has no codes yet.
        features: The encoded `rows`.

    Returns:
        The distinct values of each such column, by its index.
    """
    independent = np.unique(
        (2 * samples.group + samples.is_q)[rows[: thresholds.MAX_CODE_TEST_ROWS]], return_index=True
    )[1]
    rows = rows[independent]
    candidates = {}
    for column in encoding.numeric_columns:
        if len(np.unique(samples.table[rows[: 2 * thresholds.MAX_CODE_LEVELS], column])) <= thresholds.MAX_CODE_LEVELS:
            distinct, level = np.unique(samples.table[rows, column], return_inverse=True)
            if (
                thresholds.MIN_CODE_LEVELS
                <= len(distinct)
                <= min(thresholds.MAX_CODE_LEVELS, len(rows) / thresholds.MIN_ROWS_PER_CODE)
            ):
                candidates[column] = distinct[~np.isnan(distinct)], level
    if not candidates:
        return {}
    weights = ClusteredWeights.from_samples(samples, rows)
    scores, indicators = (view[independent, :MAX_CODE_COMPANIONS] for view in (features.scores, features.indicators))
    companions = np.hstack([np.tanh(scores), indicators])
    owners = np.append(encoding.numeric_columns[:MAX_CODE_COMPANIONS], encoding.indicator_columns[:MAX_CODE_COMPANIONS])
    companions = (companions - companions.mean(axis=0)).T
    codes = {}
    for column, (distinct, level) in candidates.items():
        terms = np.vstack([np.ones(len(rows)), companions[owners != column]])
        p_values = _test_roughness(level, terms, weights.q - weights.p)
        if p_values.min() * len(p_values) * len(candidates) < thresholds.CODE_SIGNIFICANCE_LEVEL:
            codes[int(column)] = distinct
    return codes
