"""Detection of dependence along the row order, as in a time series.

Structure along the rows has three explanations, and only the first is dependence:

- Neighbouring rows are correlated at every position. A test inside windows of the table detects this.
- The table is sorted by a column. The order is then informative only among the ties of that column.
- The distribution changes during one sample. That is drift, and must not be absorbed into the standard error.
"""

import logging
from collections.abc import Iterator, Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Real

from ddre_cli.density_ratio import thresholds
from ddre_cli.density_ratio.datasets import Samples, SerialLayout
from ddre_cli.density_ratio.long_run_variance import estimate_long_run_variance

logger = logging.getLogger(__name__)


class RowOrder(NamedTuple):
    """What the source tables show about the order of their rows."""

    time_keys: Sequence[np.ndarray] = ()  # each [n]: a timestamp or a running counter
    is_date: Bool[np.ndarray, "columns"] | None = None  # a table sorted by a date is a time series
    has_sort_key: bool = False  # whether a column that is neither a feature nor a time sorts the tables


class SeriesDiagnostics(NamedTuple):
    """The dependence of one sample along one order of its rows."""

    rows: Int[np.ndarray, "m"]  # the row indices, in that order
    is_key: Bool[np.ndarray, "columns"]  # whether the column determines the order
    has_autocorrelation: Bool[np.ndarray, "columns"]  # inside the windows
    has_slow_variation: Bool[np.ndarray, "columns"]  # between the windows
    profile: Float[np.ndarray, "columns windows"]  # the window means of each column's first probe


def _compute_probes(values: Float[np.ndarray, "n"], level_count: int) -> Float[np.ndarray, "3 n"]:
    """Return bounded functions of one column: its location, its spread, and whether it is missing."""
    is_missing = np.isnan(values)
    if level_count:
        effects = np.random.default_rng(0).uniform(-1, 1, (2, level_count + 1))
        return np.vstack([effects[:, np.where(is_missing, level_count, values).astype(int)], is_missing])
    known = values[~is_missing] if not is_missing.all() else np.zeros(1)
    low, median, high = np.quantile(known[:: len(known) // 2000 + 1], [0.1, 0.5, 0.9])
    scores = np.nan_to_num(np.tanh((values - median) / ((high - low) / 2 or np.ptp(known) or 1)))
    return np.vstack([scores, np.abs(scores), is_missing])


def is_sort_key(values: Float[np.ndarray, "n"], is_category: bool, is_tied: Bool[np.ndarray, "n-1"]) -> bool:
    """Return whether a column orders the rows that earlier sort keys leave tied.

    Args:
        values: Numbers or level codes, with NaN for a missing value.
        is_category: Whether the codes have no order, so that each level need only be contiguous.
        is_tied: Whether each row is tied with the next.
    """
    steps = np.diff(values)[is_tied]
    if len(steps) < thresholds.MIN_WINDOW_ROWS or not (np.abs(steps) > 0).any():
        return False
    if not is_category:
        return not ((steps > 0).any() and (steps < 0).any())
    starts = np.append(True, ~is_tied | (np.diff(values) != 0)) & ~np.isnan(values)
    runs = (np.append(0, np.cumsum(~is_tied)) * (np.nanmax(values) + 1) + values)[starts]
    return 2 * len(runs) < len(values) and len(np.unique(runs)) == len(runs)


def _find_sort_keys(
    table: Float[np.ndarray, "n columns"], levels: Int[np.ndarray, "columns"], is_date: Bool[np.ndarray, "columns"]
) -> tuple[np.ndarray, np.ndarray]:
    """Return which columns sort the rows [columns], and whether each row is tied with the next in all of them."""
    is_key = np.zeros(len(levels), bool)
    is_tied = np.ones(len(table) - 1, bool)
    while keys := [c for c in np.flatnonzero(~is_key) if is_sort_key(table[:, c], levels[c] > 0, is_tied)]:
        is_key[keys] = True
        for column in keys:
            if not is_date[column]:
                is_tied &= np.diff(np.nan_to_num(table[:, column], nan=-1e300)) == 0
    return is_key, is_tied


def _get_starts(*labels: np.ndarray) -> np.ndarray:
    """Return the indices at which any of the `labels` [n] changes, and 0."""
    return np.flatnonzero(np.append(True, np.any([np.diff(each) != 0 for each in labels], axis=0)))


def _subtract_means(
    values: Real[np.ndarray, "*batch n"], starts: Int[np.ndarray, "runs"]
) -> Float[np.ndarray, "*batch n"]:
    sizes = np.diff(starts, append=values.shape[-1])
    return values - np.repeat(np.add.reduceat(values, starts, axis=-1) / sizes, sizes, axis=-1)


def _score_batches(
    residuals: Float[np.ndarray, "probes n"],
    cell: Int[np.ndarray, "n"],
    batch: Int[np.ndarray, "n"],
    window: Int[np.ndarray, "n"],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum of products of distinct rows of one batch, less its expectation, and its variance.

    Both are [probes, windows], under permutation of the rows within each `cell`, where `residuals` sum to zero.
    """
    starts = _get_starts(cell, batch)
    cell_starts = _get_starts(cell)
    sizes = np.diff(starts, append=len(cell))
    cell_sizes = np.diff(cell_starts, append=len(cell))
    squared = np.square(residuals)
    sums, squares, fourths = (np.add.reduceat(each, starts, axis=1) for each in (residuals, squared, squared**2))
    covariance = -np.add.reduceat(squared, cell_starts, axis=1) / np.maximum(cell_sizes * (cell_sizes - 1), 1)
    owner = np.searchsorted(cell_starts, starts, "right") - 1
    excess = sums**2 - squares - sizes * (sizes - 1) * covariance[:, owner]
    window_starts = _get_starts(window[starts])
    excess, variance = (np.add.reduceat(each, window_starts, axis=1) for each in (excess, 2 * (squares**2 - fourths)))
    return excess, variance + 1e-12


def _test_autocorrelation(
    probes: Float[np.ndarray, "probes n"], stratum: Int[np.ndarray, "n"], window: Int[np.ndarray, "n"]
) -> Iterator[np.ndarray]:
    """Yield a z-score [probes] for each batch length, after removing each window's linear trend and strata means."""
    position = np.arange(len(window))
    window_starts = _get_starts(window)
    cell = stratum * thresholds.MAX_WINDOWS + window
    residuals, time = (_subtract_means(each, _get_starts(cell)) for each in (probes, position))
    slopes = np.add.reduceat(residuals * time, window_starts, axis=1) / (np.add.reduceat(time**2, window_starts) + 1)
    residuals -= slopes[:, window] * time
    batch_length = 3
    while batch_length == 3 or 4 * batch_length <= len(window) / len(window_starts):
        excess, variance = _score_batches(residuals, cell, position // batch_length, window)
        yield (
            np.clip(excess / np.sqrt(variance), -thresholds.MAX_WINDOW_Z, thresholds.MAX_WINDOW_Z).sum(axis=1)
            / len(window_starts) ** 0.5
        )
        batch_length *= 3


def _select_tested_rows(row_count: int, column_count: int) -> list[np.ndarray]:
    """Return all positions or, in a large table, evenly spaced ones and a contiguous stretch of each window."""
    limit = int(
        np.clip(
            thresholds.MAX_SERIAL_TEST_CELLS / column_count,
            thresholds.MAX_SERIAL_TEST_ROWS / 8,
            thresholds.MAX_SERIAL_TEST_ROWS,
        )
    )
    if row_count <= limit:
        return [np.arange(row_count)]
    stretches = np.arange(thresholds.MAX_WINDOWS)[:, None] * (row_count // thresholds.MAX_WINDOWS) + np.arange(
        limit // thresholds.MAX_WINDOWS
    )
    return [np.arange(limit) * row_count // limit, stretches.ravel()]


def _diagnose_series(
    samples: Samples, rows: Int[np.ndarray, "m"], is_date: Bool[np.ndarray, "columns"]
) -> SeriesDiagnostics:
    column_count = len(samples.levels)
    window_count = int(np.clip(len(rows) // thresholds.MIN_WINDOW_ROWS, 4, thresholds.MAX_WINDOWS))
    scores: list[np.ndarray] = []
    results = []
    for positions in _select_tested_rows(len(rows), column_count):
        table = samples.table[rows[positions]]
        is_key, is_tied = _find_sort_keys(table, samples.levels, is_date)
        probes = np.vstack([_compute_probes(*column) for column in zip(table.T, samples.levels)])
        probes *= np.repeat(~is_key, 3)[:, None]
        stratum = np.append(0, np.cumsum(~is_tied))
        window = np.arange(len(table)) * window_count // len(table)
        scores += _test_autocorrelation(probes, stratum, window)
        residuals = _subtract_means(probes, _get_starts(stratum))
        excess, variance = _score_batches(residuals, stratum, window, np.zeros_like(window))
        # The Wilson-Hilferty transform, since a sum over so few windows is chi-squared rather than normal.
        spread = np.sqrt(2 / window_count)
        slow_score = (np.cbrt(1 + spread * excess[:, 0] / np.sqrt(variance[:, 0])) - 1 + spread**2 / 9) * 3 / spread
        profile = np.add.reduceat(
            residuals[::3], np.arange(thresholds.MAX_WINDOWS) * len(table) // thresholds.MAX_WINDOWS, axis=1
        )
        results.append((is_key, slow_score, profile))
    is_key, slow_score, profile = results[0]  # these rows span the whole table

    def test_columns(z: np.ndarray) -> np.ndarray:
        threshold = -NormalDist().inv_cdf(thresholds.SERIAL_SIGNIFICANCE_LEVEL / z.size)
        return (z > threshold).reshape(-1, column_count, 3).any(axis=(0, 2))

    return SeriesDiagnostics(rows, is_key, test_columns(np.array(scores)), test_columns(slow_score), profile)


def _choose_order(samples: Samples, rows: Int[np.ndarray, "m"], order: RowOrder) -> SeriesDiagnostics:
    """Return the diagnostics of the order, the file's or a time key's, along which most columns are dependent."""
    candidates = [rows]
    for key in order.time_keys:
        by_time = rows[np.argsort(key[rows], kind="stable")]
        if not any(np.array_equal(by_time, other) for other in candidates):
            candidates.append(by_time)
    is_date = np.zeros(len(samples.levels), bool) if order.is_date is None else order.is_date
    diagnostics = [_diagnose_series(samples, each, is_date) for each in candidates]
    return max(diagnostics, key=lambda each: (each.has_autocorrelation.sum(), each.has_slow_variation.sum()))


def _estimate_autocorrelation_times(
    samples: Samples, series: SeriesDiagnostics, stratum_starts: Sequence[int] = (0,)
) -> np.ndarray:
    """Return each column's integrated autocorrelation time [columns], in rows: the largest among its probes.

    Each probe is centered within the strata that begin at the indices `stratum_starts`.
    """
    position = (np.arange(len(series.rows)) + 0.5) / len(series.rows)
    times = np.ones(len(samples.levels))
    for column in np.flatnonzero(series.has_autocorrelation | series.has_slow_variation):
        for probe in _compute_probes(samples.table[series.rows, column], samples.levels[column]):
            if np.ptp(residuals := _subtract_means(probe, np.array(stratum_starts))) > 1e-9:
                variance = estimate_long_run_variance(residuals, position).value
                times[column] = max(times[column], variance / (residuals @ residuals))
    return times


def _find_stratified_block_length(
    samples: Samples, series: SeriesDiagnostics, in_x: Bool[np.ndarray, "columns"]
) -> int | None:
    """Return the length of nearly independent blocks of a table that is sorted by x or by y, or None if there is none.

    The other side's variation between the strata of that sort key is the dependence to be measured, and a long-run
    variance would count it as noise. Only its autocorrelation within the strata is noise.
    """
    for side in (in_x, ~in_x):
        if series.is_key[side].all():
            starts = _get_starts(*np.nan_to_num(samples.table[series.rows][:, side], nan=-1e300).T)
            times = _estimate_autocorrelation_times(samples, series, starts.tolist())
            length = int(np.ceil(thresholds.AUTOCORRELATION_TIMES_PER_BLOCK * times.max()))
            if length <= len(series.rows) / max(thresholds.MIN_BLOCKS, len(starts)):
                return length
    return None


def _has_unshared_slow_variation(q: SeriesDiagnostics, p: SeriesDiagnostics) -> bool:
    """Return whether a column varies slowly in both samples, and not along one profile as a sort or a trend would."""
    norms = np.linalg.norm(q.profile, axis=1) * np.linalg.norm(p.profile, axis=1)
    is_slow = q.has_slow_variation & p.has_slow_variation
    return bool(
        is_slow.any()
        and np.sum((q.profile * p.profile)[is_slow]) < thresholds.MIN_PROFILE_CORRELATION * norms[is_slow].sum()
    )


def group_serial_rows(samples: Samples, order: RowOrder, in_x: Bool[np.ndarray, "columns"] | None = None) -> Samples:
    """Group consecutive rows of each sample that is a time series.

    Args:
        samples: The rows, in file order. Rows that already share a group count as one, at the first one's position.
        order: What the source tables show about that order.
        in_x: For mutual information, whether each column is in x. Dependence along the rows then matters
            only if both x and y have it.

    Returns:
        `samples` itself if its rows are independent. Otherwise each group spans one autocorrelation time, and `serial`
        holds each row's position and cross-validation block.
    """
    first = np.unique(samples.group, return_index=True)[1]
    sides = [np.sort(first[samples.is_q[first] == is_q]) for is_q in (True, False)]
    found = {
        index: _choose_order(samples, rows, order)
        for index, rows in enumerate(sides)
        if len(rows) >= thresholds.MIN_SERIES_ROWS
    }
    counts_slow = not order.has_sort_key and (
        in_x is not None or (len(found) == 2 and _has_unshared_slow_variation(*found.values()))
    )

    row_count = len(samples.group)
    group = np.arange(row_count)
    block = np.arange(row_count)
    layout = SerialLayout(np.full(row_count, -1), np.zeros(row_count), block, autocorrelation_time=1.0)
    for index, series in found.items():
        is_dependent = series.has_autocorrelation | (series.has_slow_variation & counts_slow)
        parts = [np.ones_like(is_dependent)] if in_x is None else [in_x, ~in_x]
        if not is_dependent.any() or not all((is_dependent | series.is_key)[part].any() for part in parts):
            continue
        rows = series.rows
        if in_x is not None and (length := _find_stratified_block_length(samples, series, in_x)):
            logger.info("Serial dependence within the strata of a sort key: groups of %d rows", length)
            group[rows] = np.arange(len(rows)) // length
            return samples._replace(group=group[first[samples.group]])
        longest = len(rows) / thresholds.MIN_BLOCKS
        times = _estimate_autocorrelation_times(samples, series)
        part_times = [times[part & ~series.is_key] for part in parts if (part & ~series.is_key).any()]
        typical, slowest = np.min(
            [np.quantile(each, [thresholds.DESIGN_EFFECT_QUANTILE, 1]) for each in part_times], axis=0
        )
        group_length = int(min(round(typical), longest))
        block_length = (
            int(min(thresholds.AUTOCORRELATION_TIMES_PER_BLOCK * slowest, longest)) // group_length * group_length
        )
        position = np.arange(len(rows))
        group[rows] = rows[position - position % group_length]
        block[rows] = rows[position - position % block_length]
        layout.series[rows] = index
        layout.position[rows] = (position + 0.5) / len(rows)
        layout = layout._replace(autocorrelation_time=max(layout.autocorrelation_time, float(slowest)))
    logger.info("Serial dependence: autocorrelation_time=%.1f rows", layout.autocorrelation_time)
    if (layout.series < 0).all():
        return samples
    source = first[samples.group]
    layout = layout.take(source)
    layout = layout._replace(block=np.unique(layout.block, return_inverse=True)[1])
    return samples._replace(group=np.unique(group[source], return_inverse=True)[1], serial=layout)
