"""Plots of a ranking of columns, and of conditional mutual information."""

from functools import partial

import numpy as np
import polars as pl
from jaxtyping import Float
lazy from matplotlib.figure import Figure

from ddre_cli.preprocessing.mi_columns import MiInputs
from ddre_cli.report.plot_utils import LABELED_LEFT_MARGIN, P_COLOR, REFERENCE_COLOR, Plot, create_panels, format_label

MAX_PLOTTED_COLUMNS = 25
MAX_PLOTTED_POINTS = 3000
MAX_LABELED_LEVELS = 8
BAR_HEIGHT = 0.24  # in inches
NOT_SIGNIFICANT_COLOR = "#bbbbbb"


def _draw_ranking(figure: Figure, ranking: pl.DataFrame, significance_level: float) -> None:
    height = BAR_HEIGHT * len(ranking) + 0.8
    figure.set_size_inches(7, height)
    axes = figure.add_axes((LABELED_LEFT_MARGIN / 7, 0.55 / height, 0.95 - LABELED_LEFT_MARGIN / 7, 1 - 0.65 / height))
    for index, row in enumerate(ranking.iter_rows(named=True)):
        color = P_COLOR if row["p_value"] < significance_level else NOT_SIGNIFICANT_COLOR
        if row["mi"] is None:
            axes.barh(index, row["mi_lower"], color=color)
            axes.plot(row["mi_lower"], index, ">", color=REFERENCE_COLOR)
        else:
            axes.barh(index, row["mi"], color=color)
            axes.hlines(index, row["mi_lower"], row["mi"] + 2 * row["mi_se"], color=REFERENCE_COLOR, lw=1)
    axes.set_yticks(range(len(ranking)), [format_label(name) for name in ranking["column"]])
    axes.set(xlabel="mutual information, in nats", xlim=(0, None), ylim=(len(ranking) - 0.4, -0.6))


def build_ranking_plots(ranking: pl.DataFrame, significance_level: float) -> list[Plot]:
    """Return a bar chart of the first rows of `ranking`, in grey where `p_value` is at least `significance_level`."""
    caption = (
        "Each column's information about y; grey if no dependence is shown. A line runs from the lower bound to two "
        "standard errors above the estimate."
    )
    shown = ranking.head(MAX_PLOTTED_COLUMNS)
    caption += " An arrow marks a bar that is only a lower bound." * shown["mi"].has_nulls()
    return [Plot("ranking", caption, partial(_draw_ranking, ranking=shown, significance_level=significance_level))]


def _draw_residuals(
    figure: Figure, inputs: MiInputs, residuals: Float[np.ndarray, "n columns"], log_ratio: Float[np.ndarray, "n"]
) -> None:
    rng = np.random.default_rng(0)
    rows = np.arange(len(residuals))[:: len(residuals) // MAX_PLOTTED_POINTS + 1]
    (axes,) = create_panels(figure, 1, left_margin=1.2)
    coordinates = []
    for axis, in_side in ((axes.xaxis, inputs.is_x), (axes.yaxis, ~inputs.is_x & ~inputs.is_given)):
        column = int(in_side.argmax())
        feature = inputs.prepared.features[column]
        is_unchanged = np.array_equal(residuals[:, column], inputs.prepared.samples.table[:, column], equal_nan=True)
        axis.set_label_text(format_label(feature.name) + ("" if is_unchanged else ", scaled residual"))
        coordinates.append(residuals[rows, column] + rng.uniform(-0.3, 0.3, len(rows)) * (feature.kind == "text"))
        if 0 < len(feature.levels) <= MAX_LABELED_LEVELS:
            axis.set_ticks(
                range(len(feature.levels)), [format_label(level or "(empty)", 10) for level in feature.levels]
            )
    low, high = np.quantile(log_ratio[rows], [0.02, 0.98])
    points = axes.scatter(coordinates[0], coordinates[1], c=log_ratio[rows], s=8, vmin=low, vmax=high, lw=0)
    figure.colorbar(points, label="pointwise information")


def build_conditional_plots(
    inputs: MiInputs, residuals: Float[np.ndarray, "n columns"], log_ratio: Float[np.ndarray, "n"]
) -> list[Plot]:
    """Plot the first column of x against that of y.

    Args:
        inputs: The features and their roles.
        residuals: The rows, less the fitted effect of the given columns on each continuous one.
        log_ratio: Each row's pointwise conditional mutual information.

    Returns:
        The plots.
    """
    caption = (
        "The first column of x against that of y. A continuous column is shown less the effect of the given columns. "
        "The colors average to about the conditional mutual information."
    )
    draw = partial(_draw_residuals, inputs=inputs, residuals=residuals, log_ratio=log_ratio)
    return [Plot("dependence", caption, draw)]
