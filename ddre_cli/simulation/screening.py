"""Finds the outputs that carry information about the parameters, by rank tests of first and second moments."""

import numpy as np
from jaxtyping import Bool, Float
lazy from scipy import special, stats

from ddre_cli.simulation import thresholds


def _standardize(values: Float[np.ndarray, "n k"]) -> Float[np.ndarray, "n k"]:
    centered = values - values.mean(axis=0)
    return (centered / (centered.std(axis=0) + 1e-9)).astype(np.float32)


def find_informative_outputs(
    parameters: Float[np.ndarray, "n p"], outputs: Float[np.ndarray, "n d"]
) -> Bool[np.ndarray, " d"]:
    """Return which `outputs` depend on `parameters`, alone or in pairs, or depend on an output that does.

    Every output is kept if there are few, or if none shows dependence.
    """
    row_count, dim = outputs.shape
    if dim <= thresholds.MAX_UNSCREENED_OUTPUTS:
        return np.ones(dim, bool)
    parameter_ranks, ranks = (_standardize(stats.rankdata(each, axis=0)) for each in (parameters, outputs))
    first, second = np.triu_indices(parameters.shape[1])
    features = _standardize(np.hstack([parameter_ranks, parameter_ranks[:, first] * parameter_ranks[:, second]]))
    moments = np.hstack([ranks, _standardize(np.square(ranks))])
    pair_features = features[:, : parameters.shape[1]], _standardize(np.square(parameter_ranks))
    test_count = 2 * dim * features.shape[1] + dim**2 * (parameters.shape[1] + 2)
    threshold = -special.ndtri(thresholds.SCREENING_LEVEL / test_count / 2) * np.sqrt(row_count)

    is_kept = (np.abs(features.T @ moments) > threshold).reshape(-1, dim).any(axis=0)
    product_scales = np.sqrt(np.square(ranks).T @ np.square(ranks) / row_count) + 1e-9
    for feature in np.hstack(pair_features).T:
        is_kept |= (np.abs((ranks.T * feature) @ ranks) > threshold * product_scales).any(axis=0)
    is_linked = (np.abs(moments.T @ moments) > threshold).reshape(2, dim, 2, dim).any(axis=(0, 2))
    while (is_added := is_linked[is_kept].any(axis=0) & ~is_kept).any():
        is_kept |= is_added
    return is_kept | ~is_kept.any()
