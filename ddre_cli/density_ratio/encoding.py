"""The encoding of a table's columns as the discriminators' inputs. It is fitted on the pooled rows, without labels."""

from collections.abc import Mapping
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from ddre_cli.density_ratio.thresholds import (
    MAX_ENCODING_ROWS,
    MAX_LEVEL_INDICATORS,
    MAX_TIED_FRACTION,
    MIN_CONTINUOUS_VALUES,
)
from ddre_cli.numerics.types import Array
from ddre_cli.storage import format_v1
from ddre_cli.storage.records import stored_as

type RowIndex = Shaped[np.ndarray, "_"] | slice  # row indices, a mask or a slice

KNOT_COUNT = 49
NORMAL_QUANTILE_RANGE = 4.1  # between the 2nd and 98th percentiles, in standard deviations


class Features(NamedTuple):
    """Three monotone transforms of each numeric column, which leave the ratio unchanged, and indicators."""

    linear: Float[Array, "n numbers"]  # standardized
    logged: Float[Array, "n numbers"]  # the standardized log, or asinh where values can be negative
    scores: Float[Array, "n numbers"]  # normal scores
    indicators: Float[Array, "n indicators"]  # one for each common level, and one for each column with missing values
    values: Float[Array, "n columns"]  # the table itself, which gives every level and every missing value

    def take(self, rows: RowIndex) -> Features:
        """Return the features of `rows`."""
        return Features(*(view[rows] for view in self))


@stored_as(format_v1.ENCODING_KEYS)
class Encoding(NamedTuple):
    """The fitted parameters of `encode_table`."""

    numeric_columns: Int[np.ndarray, "numbers"]  # indices in the table
    linear: Float[np.ndarray, "numbers 2"]  # location and scale
    logged: Float[np.ndarray, "numbers 4"]  # origin and unit of the asinh, then location and scale
    knots: Float[np.ndarray, "numbers 2 knots"]  # logged values and their normal scores, padded with NaN
    prefers_log: Bool[np.ndarray, "numbers"]  # whether the logged view is much closer to normal
    is_continuous: Bool[np.ndarray, "numbers"]  # whether a density can be fitted to the column
    indicator_columns: Int[np.ndarray, "indicators"]  # indices in the table
    indicator_levels: Float[np.ndarray, "indicators"]  # NaN for the indicator of a missing value
    indicator_means: Float[np.ndarray, "indicators"]  # imputed for an unknown level
    ranges: Float[np.ndarray, "numbers 2"] | None = None  # the smallest and largest value; format 1 may lack them

    @property
    def width(self) -> int:
        """The number of encoded values in one row."""
        return 3 * len(self.numeric_columns) + len(self.indicator_columns)


class _NumericFit(NamedTuple):
    linear: tuple[float, float]
    logged: tuple[float, float, float, float]
    knots: Float[np.ndarray, "2 knots"]
    prefers_log: bool
    is_continuous: bool


def _estimate_location_and_scale(ordered: Float[np.ndarray, "n"]) -> tuple[float, float]:
    low, median, high = (ordered[round(level * (len(ordered) - 1))] for level in (0.02, 0.5, 0.98))
    return median, ((high - low) or (ordered[-1] - ordered[0])) / NORMAL_QUANTILE_RANGE or 1.0


def _fit_numeric_column(values: Float[np.ndarray, "n"]) -> _NumericFit:
    ordered = np.sort(values[~np.isnan(values)]) if not np.isnan(values).all() else np.zeros(1)
    count = len(ordered)
    location, scale = _estimate_location_and_scale(ordered)
    positive = ordered[ordered > 0]
    if len(positive) and ordered[0] >= 0:  # far above its unit asinh is a log, and it stays finite at and below zero
        origin = 0.0
        unit = positive[0] / 10 if ordered[0] > 0 else positive[len(positive) // 20]
    else:
        origin = location
        unit = (ordered[3 * count // 4] - ordered[count // 4]) / 2 or scale
    logged = np.arcsinh((ordered - origin) / unit)
    log_location, log_scale = _estimate_location_and_scale(logged)
    logged = (logged - log_location) / log_scale

    normal = NormalDist()
    max_score = -normal.inv_cdf(min(2.5 / count, 0.2))
    knot_values = np.unique(
        logged[[int(normal.cdf(z) * count) for z in np.linspace(-max_score, max_score, KNOT_COUNT)]]
    )
    tie_starts = np.searchsorted(logged, knot_values)
    tie_ends = np.searchsorted(logged, knot_values, "right")
    scores = np.array([normal.inv_cdf(rank) for rank in (tie_starts + tie_ends) / (2 * count)])
    knots = np.full((2, KNOT_COUNT), np.nan)
    knots[:, : len(knot_values)] = knot_values, scores

    is_central = np.abs(scores) < 2.5
    log_errors = (knot_values - scores)[is_central]
    linear_errors = ((ordered[tie_starts] - location) / scale - scores)[is_central]
    prefers_log = origin == 0 and is_central.any() and np.std(log_errors) + 0.05 < np.std(linear_errors) / 2
    tied_fraction = max((tie_ends - tie_starts).max(), len(values) - count) / len(values)
    is_continuous = np.count_nonzero(np.diff(ordered)) >= MIN_CONTINUOUS_VALUES and tied_fraction < MAX_TIED_FRACTION
    return _NumericFit((location, scale), (origin, unit, log_location, log_scale), knots, prefers_log, is_continuous)


def _select_levels(rows: Float[np.ndarray, "n columns"], levels: Int[np.ndarray, "columns"]) -> list[tuple[int, float]]:
    """Return the column and index of each level. If there are too many, the largest categories lose their rarest."""
    quotas = np.arange(2, max(levels.max(initial=0), 2) + 1)
    quota = quotas[np.minimum(levels, quotas[:, None]).sum(axis=1) <= MAX_LEVEL_INDICATORS].max(initial=2)
    selected = []
    for column in np.flatnonzero(levels).tolist():
        counts = np.bincount(np.nan_to_num(rows[:, column], nan=levels[column]).astype(int), minlength=levels[column])
        most_frequent = np.argsort(-counts[: levels[column]], kind="stable")[:quota]
        selected += [(column, float(level)) for level in np.sort(most_frequent)]
    return selected


def fit_encoding(
    table: Float[np.ndarray, "n columns"],
    levels: Int[np.ndarray, "columns"],
    codes: Mapping[int, np.ndarray] = frozendict(),
) -> Encoding:
    """Fit the encoding of each column.

    Args:
        table: Numbers and level indices, with NaN for a missing value.
        levels: Each category's number of levels, and 0 for a numeric column.
        codes: By numeric column, the values that also get an indicator each.
    """
    rows = table[:: -(-len(table) // MAX_ENCODING_ROWS)]
    numeric_columns = np.flatnonzero(levels == 0)
    fits = [_fit_numeric_column(np.ascontiguousarray(rows[:, column])) for column in numeric_columns]
    indicators = _select_levels(rows, levels)
    indicators += [(column, value) for column, values in codes.items() for value in values]
    indicators += [(column, np.nan) for column in numeric_columns[np.isnan(table).any(axis=0)[numeric_columns]]]
    return Encoding(
        numeric_columns=numeric_columns,
        linear=np.reshape([fit.linear for fit in fits], (-1, 2)),
        logged=np.reshape([fit.logged for fit in fits], (-1, 4)),
        knots=np.reshape([fit.knots for fit in fits], (-1, 2, KNOT_COUNT)),
        prefers_log=np.array([fit.prefers_log for fit in fits], bool),
        is_continuous=np.array([fit.is_continuous for fit in fits], bool) & ~np.isin(numeric_columns, list(codes)),
        indicator_columns=np.array([column for column, _ in indicators], int),
        indicator_levels=np.array([level for _, level in indicators], float),
        indicator_means=np.array([np.mean(rows[:, column] == level) for column, level in indicators], float),
        ranges=np.column_stack([np.fmin.reduce(table), np.fmax.reduce(table)])[numeric_columns],
    )


def find_novel_rows(
    encoding: Encoding, table: Float[np.ndarray, "n columns"]
) -> tuple[Bool[np.ndarray, "n"], Bool[np.ndarray, "n"] | None]:
    """Compare each row of `table` with the rows to which `encoding` was fitted.

    Returns:
        Whether it has an unseen label, and whether it has a number that is out of range or is missing where none was.
        The second is None if `encoding` has no ranges.
    """
    has_unseen_label = np.isnan(np.delete(table, encoding.numeric_columns, axis=1)).any(axis=1)
    if encoding.ranges is None:
        return has_unseen_label, None
    values = table[:, encoding.numeric_columns]
    may_be_missing = np.isin(encoding.numeric_columns, encoding.indicator_columns[np.isnan(encoding.indicator_levels)])
    low, high = encoding.ranges.T
    return has_unseen_label, ~np.where(np.isnan(values), may_be_missing, (low <= values) & (values <= high)).all(axis=1)


def _interpolate_scores(logged: Float[np.ndarray, "n"], knots: Float[np.ndarray, "2 knots"]) -> Float[np.ndarray, "n"]:
    """Interpolate between the knots. Beyond them, extrapolate at the last slope and compress with asinh."""
    values, scores = knots[:, ~np.isnan(knots[0])]
    span = min(format_v1.EXTRAPOLATION_KNOT_COUNT, len(values) - 1)
    left_slope, right_slope = (
        (scores[a] - scores[b]) / (values[a] - values[b]) if span else 1.0 for a, b in ((span, 0), (-1, -1 - span))
    )
    result = np.interp(logged, values, scores)
    tails = (logged < values[0], values[0], left_slope), (logged > values[-1], values[-1], right_slope)
    for is_outside, boundary, slope in tails:
        result[is_outside] += np.arcsinh(slope * (logged[is_outside] - boundary))
    return result


def encode_table(encoding: Encoding, table: Float[np.ndarray, "n columns"]) -> Features:
    """Return the features of each row of `table` under `encoding`. A missing number is imputed by the median."""
    location, scale = encoding.linear.T[:, :, None]
    origin, unit, log_location, log_scale = encoding.logged.T[:, :, None]
    values = np.ascontiguousarray(table.T[encoding.numeric_columns])
    values = np.where(np.isnan(values), location, values)
    logged = (np.arcsinh((values - origin) / unit) - log_location) / log_scale
    scores = np.reshape([_interpolate_scores(*pair) for pair in zip(logged, encoding.knots)], logged.shape)
    cells = table[:, encoding.indicator_columns]
    imputed = np.where(np.isnan(encoding.indicator_levels), 1, encoding.indicator_means)
    indicators = np.where(np.isnan(cells), imputed, cells == encoding.indicator_levels)
    limit = format_v1.MAX_STANDARDIZED_VALUE
    views = (np.clip(view, -limit, limit).T for view in ((values - location) / scale, logged, scores))
    return Features(*(np.ascontiguousarray(view, np.float32) for view in (*views, indicators, table.clip(-1e38, 1e38))))
