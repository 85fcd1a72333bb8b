"""Plots of a density ratio, and of mutual information."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import polars as pl
from jaxtyping import Bool, Float
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from ddre_cli.density_ratio.clustered_means import ClusteredWeights
from ddre_cli.density_ratio.estimator import RatioEstimate
from ddre_cli.density_ratio.thresholds import SIGNIFICANCE_LEVEL
from ddre_cli.numerics import logistic_loss
from ddre_cli.numerics.training import CHUNK_STEP_COUNT
from ddre_cli.preprocessing.feature_schema import Feature
from ddre_cli.report.plot_utils import (
    FITTED_COLOR,
    LABELED_LEFT_MARGIN,
    P_COLOR,
    Q_COLOR,
    REFERENCE_COLOR,
    Plot,
    create_panels,
    format_label,
)

MAX_PLOTTED_COLUMNS = 6
MAX_IMPORTANCE_BARS = 12
MAX_BALANCE_ROWS = 14
BALANCE_THRESHOLD = 0.1  # the customary limit of a negligible standardized mean difference
MAX_PLOTTED_LEVELS = 8
MAX_PLOTTED_POINTS = 3000
MAX_BIN_COUNT = 40
HISTOGRAM_QUANTILES = (0.003, 0.997)
INTEGER_TEST_ROW_COUNT = 5000  # the rows examined to decide whether a column gets one bin per integer
CALIBRATION_BIN_COUNT = 10
MIN_CALIBRATION_BIN_ROWS = 10
BAR_WIDTH = 0.27
LEGEND_HEIGHT = 0.3  # inches
SECONDS_PER_YEAR = 31_556_952

type RowValues = Float[np.ndarray, " n"]


def _compute_bin_edges(values: RowValues, bin_count: int = MAX_BIN_COUNT) -> Float[np.ndarray, " edges"]:
    finite = values[np.isfinite(values)]
    low, high = np.quantile(finite, HISTOGRAM_QUANTILES) if len(finite) else (0, 1)
    distinct = np.unique(finite[:INTEGER_TEST_ROW_COUNT].clip(low, high))
    if 0 < len(distinct) <= 2 * bin_count and np.all(distinct % 1 == 0) and high - low <= 2 * bin_count:
        return np.arange(distinct[0] - 0.5, distinct[-1] + 1)
    if high - low > 1e-12 * abs(high):
        return np.linspace(low, high, bin_count + 1)
    return np.array([low - 0.5 - abs(low), high + 0.5 + abs(high)])


def _format_levels(feature: Feature, codes: Sequence[int], max_length: int) -> list[str]:
    return [
        format_label((feature.levels[code] or "(empty)") if code < len(feature.levels) else "(others)", max_length)
        for code in codes
    ]


def _draw_marginal(axes: Axes, feature: Feature, values: RowValues, weights: Mapping[str, RowValues]) -> None:
    """Draw the distribution of `values` under each of `weights`, which are q's, p's and reweighted p's."""
    colors = dict(zip(weights, (Q_COLOR, P_COLOR, FITTED_COLOR)))
    alphas = {name: 0.4 if name == "q" else 1 for name in weights}
    if feature.kind == "text":
        fractions = {
            name: np.bincount(values.astype(int), weight, feature.level_count) for name, weight in weights.items()
        }
        codes = np.sort(np.argsort(-(fractions["q"] + fractions["p"]))[:MAX_PLOTTED_LEVELS])
        for offset, name in enumerate(fractions, start=-1):
            positions = np.arange(len(codes)) + BAR_WIDTH * offset
            axes.bar(positions, fractions[name][codes], BAR_WIDTH, color=colors[name], label=name, alpha=alphas[name])
        axes.set_xticks(range(len(codes)), _format_levels(feature, codes.tolist(), 44 // len(codes)), fontsize=8)
    else:
        values = 1970 + values / SECONDS_PER_YEAR if feature.kind == "date" else values
        edges = _compute_bin_edges(values, int(np.clip(np.sqrt(len(values)), 10, MAX_BIN_COUNT)))
        for name, weight in weights.items():
            heights = np.histogram(np.nan_to_num(values, nan=np.inf), edges, weights=weight)[0]
            axes.stairs(heights, edges, color=colors[name], label=name, fill=name == "q", alpha=alphas[name], lw=1.4)
    axes.set(title=format_label(feature.name, 36), ylim=(0, axes.get_ylim()[1]))


def _draw_marginals(
    figure: Figure,
    features: Sequence[Feature],
    estimate: RatioEstimate,
    importance_weights: RowValues,
    names: Sequence[str],
) -> None:
    samples = estimate.samples
    row_weights = ClusteredWeights.from_samples(samples)
    weights = {
        "q": row_weights.q,
        "p": row_weights.p,
        "p reweighted": np.append(np.zeros(samples.is_q.sum()), importance_weights / importance_weights.sum()),
    }
    columns = np.lexsort((-estimate.importance, estimate.column_p_values >= SIGNIFICANCE_LEVEL))[:MAX_PLOTTED_COLUMNS]
    panels = create_panels(figure, len(columns), legend_height=LEGEND_HEIGHT)
    for axes, column in zip(panels, columns):
        _draw_marginal(axes, features[column], samples.table[:, column], weights)
    panels[0].set_ylabel("fraction of rows")
    q_label, p_label = (format_label(name, 32) for name in names)
    handles, _ = panels[0].get_legend_handles_labels()
    figure.legend(handles, [q_label, p_label, "the same, weighted"], ncols=3, loc="upper center")


def _draw_balance(figure: Figure, columns: pl.DataFrame) -> None:
    magnitudes = columns.select("column", pl.col("smd_before", "smd_after").abs()).drop_nulls()
    shown = magnitudes.top_k(MAX_BALANCE_ROWS, by=pl.max_horizontal("smd_before", "smd_after")).sort("smd_before")
    before, after = shown["smd_before", "smd_after"].to_numpy().T
    positions = np.arange(shown.height)
    (axes,) = create_panels(figure, 1, left_margin=LABELED_LEFT_MARGIN)
    axes.axvspan(0, BALANCE_THRESHOLD, color=FITTED_COLOR, alpha=0.08, lw=0)
    axes.hlines(positions, before, after, color="#bbbbbb", lw=1)
    axes.plot(before, positions, "o", color=P_COLOR, label="before weighting", clip_on=False)
    axes.plot(after, positions, "D", color=FITTED_COLOR, ms=5, label="after", clip_on=False)
    axes.set_yticks(positions, [format_label(name) for name in shown["column"]])
    axes.set(xlabel="absolute standardized mean difference", xlim=(0, None), ylim=(-0.7, shown.height - 0.3))
    axes.legend(ncols=2, loc="lower left", bbox_to_anchor=(0, 1))


def _draw_calibration(axes: Axes, log_ratio: RowValues, row_weights: ClusteredWeights, q_label: str) -> None:
    pooled_weight = row_weights.q + row_weights.p
    probability = logistic_loss.sigmoid(log_ratio)
    bins = np.minimum((probability * CALIBRATION_BIN_COUNT).astype(int), CALIBRATION_BIN_COUNT - 1)
    mass = np.bincount(bins, pooled_weight, CALIBRATION_BIN_COUNT)
    row_counts = np.bincount(bins, minlength=CALIBRATION_BIN_COUNT)
    is_shown = (row_counts >= MIN_CALIBRATION_BIN_ROWS) & (mass > 0)
    predicted, observed = (
        np.bincount(bins, weight, CALIBRATION_BIN_COUNT)[is_shown] / mass[is_shown]
        for weight in (pooled_weight * probability, row_weights.q)
    )
    standard_error = np.sqrt(predicted * (1 - predicted) / row_counts[is_shown])
    axes.plot([0, 1], [0, 1], color=REFERENCE_COLOR, lw=0.8, ls=":")
    axes.errorbar(predicted, observed, standard_error, fmt="o", color=FITTED_COLOR, ms=4)
    axes.set(
        title="Calibration, on held-out rows", xlabel=f"predicted probability of {q_label}", ylabel="observed fraction"
    )


def _draw_diagnostics(
    figure: Figure, estimate: RatioEstimate, true_log_ratio: RowValues | None, labels: tuple[str, str]
) -> None:
    log_ratio = estimate.log_ratio
    row_weights = ClusteredWeights.from_samples(estimate.samples)
    panel_count = 2 + (estimate.learning_curves is not None) + (true_log_ratio is not None)
    panels = iter(create_panels(figure, panel_count, max_columns=2 if panel_count == 4 else 3))

    axes = next(panels)
    edges = _compute_bin_edges(log_ratio)
    handles = [
        axes.stairs(np.histogram(log_ratio, edges, weights=weight)[0], edges, color=color, fill=True, alpha=0.45)
        for weight, color in zip((row_weights.q, row_weights.p), (Q_COLOR, P_COLOR))
    ]
    axes.set(title="Distribution of the log ratio", xlabel="log ratio", ylabel="fraction of rows")
    axes.set_ylim(0, 1.2 * axes.get_ylim()[1])
    axes.legend(handles, labels)

    _draw_calibration(next(panels), log_ratio, row_weights, labels[0])

    if estimate.learning_curves is not None:
        axes = next(panels)
        steps = CHUNK_STEP_COUNT * np.arange(1, estimate.learning_curves.shape[1] + 1)
        training_loss, validation_loss = estimate.learning_curves.mean(axis=0).T
        axes.plot(steps, training_loss, color=P_COLOR, label="training, with penalties")
        axes.plot(steps, validation_loss, color=Q_COLOR, label="validation")
        axes.set(title="The network's learning curve", xlabel="step", ylabel="loss")
        axes.legend()

    if true_log_ratio is not None:
        axes = next(panels)
        rows = np.flatnonzero(np.isfinite(true_log_ratio))[:: max(len(log_ratio) // MAX_PLOTTED_POINTS, 1)]
        limits = _compute_bin_edges(true_log_ratio)[[0, -1]]
        axes.plot(limits, limits, color=REFERENCE_COLOR, lw=0.8, ls=":")
        axes.plot(true_log_ratio[rows], log_ratio[rows], ".", color=FITTED_COLOR, ms=2, alpha=0.4)
        axes.set(title="Estimated against true log ratio", xlabel="true", ylabel="estimated")


def _draw_importance(figure: Figure, features: Sequence[Feature], importance: Float[np.ndarray, " d"]) -> None:
    columns = np.argsort(-importance, kind="stable")[:MAX_IMPORTANCE_BARS][::-1]
    (axes,) = create_panels(figure, 1, left_margin=LABELED_LEFT_MARGIN)
    axes.barh(range(len(columns)), importance[columns], color=FITTED_COLOR)
    axes.set_yticks(range(len(columns)), [format_label(features[column].name) for column in columns])
    axes.set(title="Column importance", xlabel="fraction", xlim=(0, None))


def _draw_dependence(
    figure: Figure,
    features: Sequence[Feature],
    table: Float[np.ndarray, "n d"],
    is_x: Bool[np.ndarray, " d"],
    estimate: RatioEstimate,
) -> None:
    rng = np.random.default_rng(0)
    rows = np.arange(len(table))[:: max(len(table) // MAX_PLOTTED_POINTS, 1)]
    (axes,) = create_panels(figure, 1, left_margin=1.2)
    coordinates = []
    for axis, is_candidate in ((axes.xaxis, is_x), (axes.yaxis, ~is_x)):
        column = int(np.argmax(np.where(is_candidate, estimate.importance, -1)))
        feature = features[column]
        jitter = rng.uniform(-0.3, 0.3, len(rows)) if feature.kind == "text" else 0
        coordinates.append(table[rows, column] + jitter)
        axis.set_label_text(format_label(feature.name))
        if 0 < feature.level_count <= MAX_PLOTTED_LEVELS:
            axis.set_ticks(range(feature.level_count), _format_levels(feature, range(feature.level_count), 10))
    low, high = np.quantile(estimate.log_ratio[rows], [0.02, 0.98])
    x, y = coordinates
    points = axes.scatter(x, y, c=estimate.log_ratio[rows], s=8, vmin=low, vmax=high, lw=0)
    figure.colorbar(points, label="pointwise mutual information")


def _build_common_plots(
    features: Sequence[Feature], estimate: RatioEstimate, true_log_ratio: RowValues | None, labels: tuple[str, str]
) -> list[Plot]:
    importance = Plot(
        "importance",
        "Each column's fraction of the difference, from permuting it in held-out rows.",
        partial(_draw_importance, features=features, importance=estimate.importance),
        "Columns",
    )
    diagnostics = Plot(
        "checks",
        "The distribution of the log ratios, and their calibration on held-out rows.",
        partial(_draw_diagnostics, estimate=estimate, true_log_ratio=true_log_ratio, labels=labels),
        "Metrics",
    )
    return [importance, diagnostics] if len(features) > 1 and estimate.importance.any() else [diagnostics]


def build_ratio_plots(
    features: Sequence[Feature],
    estimate: RatioEstimate,
    importance_weights: Float[np.ndarray, " n_p"],
    columns: pl.DataFrame,
    names: tuple[str, str],
    true_log_ratio: RowValues | None,
) -> list[Plot]:
    """Build the plots of `ddre ratio`.

    Args:
        features: The schema of the samples' columns.
        estimate: The fitted ratio.
        importance_weights: The weight of each row of p.
        columns: The content of `columns.csv`.
        names: The names of q and p.
        true_log_ratio: At each row of q and p, if their densities are known.

    Returns:
        The plots, in display order.
    """
    q, p = (format_label(name) for name in names)
    draw = partial(
        _draw_marginals, features=features, estimate=estimate, importance_weights=importance_weights, names=names
    )
    plots = [Plot("columns", f"The columns that differ most. Once weighted, {p} should match {q}.", draw, "Columns")]
    if columns["smd_before"].count():
        caption = (
            "Balance. The standardized mean difference (SMD) is the difference of the means in standard deviations; "
            f"for a category, that of its worst label. Up to {BALANCE_THRESHOLD} (shaded) is usually negligible."
        )
        plots.append(Plot("balance", caption, partial(_draw_balance, columns=columns), "Columns"))
    return [*plots, *_build_common_plots(features, estimate, true_log_ratio, (q, p))]


def build_mi_plots(
    features: Sequence[Feature], table: Float[np.ndarray, "n d"], is_x: Bool[np.ndarray, " d"], estimate: RatioEstimate
) -> list[Plot]:
    """Build the plots of `ddre mi`.

    Args:
        features: The schema of the columns of `table`.
        table: The paired rows.
        is_x: Whether each column belongs to x, as opposed to y.
        estimate: The fitted ratio of the joint density to the product of its marginals.

    Returns:
        The plots, in display order.
    """
    dependence = Plot(
        "dependence",
        "The most important column of x against that of y. The colors average to the mutual information.",
        partial(_draw_dependence, features=features, table=table, is_x=is_x, estimate=estimate),
    )
    return [dependence, *_build_common_plots(features, estimate, None, ("paired", "unpaired"))]
