"""Plots of `segments.csv`."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import polars as pl
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from ddre_cli.density_ratio.thresholds import SIGNIFICANCE_LEVEL
from ddre_cli.report.plot_utils import FITTED_COLOR, P_COLOR, Q_COLOR, REFERENCE_COLOR, Plot, format_label

MAX_TICK_COUNT = 26
MAX_PLOTTED_OUTCOMES = 3
MAX_ANNOTATED_SEGMENTS = 6
WITHHELD_COLOR = "#b2182b"
FIGURE_WIDTH = 9.6  # inches
PANEL_HEIGHT = 2.6


def _create_rows(figure: Figure, labels: pl.Series, row_count: int) -> list[Axes]:
    """Add `row_count` full-width axes, whose x positions are the indices of `labels`."""
    ticks = range(0, len(labels), -(-len(labels) // MAX_TICK_COUNT))
    texts = [format_label(labels[index], 16) for index in ticks]
    is_crowded = len(texts) * max(map(len, texts)) > 100
    bottom = 0.9 if is_crowded else 0.35
    height = PANEL_HEIGHT * row_count + 0.4 + bottom
    figure.set_size_inches(FIGURE_WIDTH, height)
    grid = figure.add_gridspec(row_count, 1, left=0.09, right=0.98, bottom=bottom / height, top=1 - 0.4 / height)
    panels = list(grid.subplots(sharex=True, squeeze=False)[:, 0])
    panels[-1].set_xticks(ticks, texts, rotation=40 * is_crowded, ha="right" if is_crowded else "center")
    panels[-1].set_xlim(-0.6, len(labels) - 0.4)
    return panels


def _draw_divergences(figure: Figure, segments: pl.DataFrame, kl_limits: Sequence[float]) -> None:
    (axes,) = _create_rows(figure, segments["segment"], 1)
    kl, se, lower_bound, p_value = segments["kl", "kl_se", "kl_lower", "p_value"].to_numpy().T
    positions = np.arange(segments.height)
    is_withheld = np.isnan(kl)
    is_significant = p_value < SIGNIFICANCE_LEVEL
    top = 1.15 * np.nanmax([*(kl + 2 * se), *kl_limits, 0.01])
    for is_drawn, label, color in (
        (~is_significant, "no difference shown", P_COLOR),
        (is_significant, "differs", Q_COLOR),
    ):
        if len(shown := positions[is_drawn & ~is_withheld]):
            axes.bar(shown, kl[shown], 0.7, label=label, color=color, ec=color, lw=min(2, 40 / len(kl)), zorder=3)
    if is_withheld.any():
        label = "no KL: may be the worst"
        axes.bar(positions[is_withheld], top, 0.7, label=label, fill=False, edgecolor=WITHHELD_COLOR, hatch="//")
    axes.vlines(positions, lower_bound, kl + 2 * se, color=REFERENCE_COLOR, lw=min(1, 40 / len(kl)), zorder=4)
    for index, limit in enumerate(kl_limits):
        axes.axhline(limit, color=REFERENCE_COLOR, lw=0.8, ls="--", label=None if index else "limit of the check")
    heights = np.where(is_withheld, top, kl + 2 * se)
    annotated: list[int] = []
    for index in np.argsort(-heights, kind="stable").tolist():
        has_space = all(abs(index - other) > len(kl) / 13 for other in annotated)
        if (name := segments["top_column"][index]) and has_space and len(annotated) < MAX_ANNOTATED_SEGMENTS:
            axes.text(index, heights[index] + 0.01 * top, format_label(name, 12), ha="center", va="bottom", fontsize=8)
            annotated.append(index)
    axes.set(ylabel="KL, in nats", ylim=(0, 1.1 * top))
    axes.legend(ncols=4, loc="lower left", bbox_to_anchor=(0, 1))


def _draw_outcomes(figure: Figure, segments: pl.DataFrame, outcomes: Sequence[str]) -> None:
    positions = np.arange(segments.height)
    panels = _create_rows(figure, segments["segment"], len(outcomes))
    for axes, name in zip(panels, outcomes):
        estimate, se = (segments[f"outcomes.{name}.{key}"].to_numpy() for key in ("estimate", "se"))
        axes.errorbar(positions, estimate, 2 * se, fmt="o", color=FITTED_COLOR, ms=4, label="expected")
        if (key := f"outcomes.{name}.q_mean") in segments:
            axes.plot(positions, segments[key].to_numpy(), "x", color=Q_COLOR, label="observed")
        axes.set_ylabel(format_label(name))
    panels[0].legend(ncols=2, loc="lower left", bbox_to_anchor=(0, 1))


def build_segment_plots(segments: pl.DataFrame, outcomes: Sequence[str], kl_limits: Sequence[float]) -> list[Plot]:
    """Build the timeline of the KL, and that of the outcomes if there are any.

    Args:
        segments: The content of `segments.csv`.
        outcomes: The names of the outcomes.
        kl_limits: The operands of the checks on `kl`.
    """
    caption = (
        "The KL of each segment, with the column that differs most. "
        "A line runs from its lower bound to 2 standard errors above it."
    )
    plots = [Plot("timeline", caption, partial(_draw_divergences, segments=segments, kl_limits=kl_limits))]
    if shown := [name for name in outcomes if f"outcomes.{name}.estimate" in segments][:MAX_PLOTTED_OUTCOMES]:
        caption = "The mean outcome that each segment's columns predict, ± 2 standard errors."
        plots.append(Plot("outcomes", caption, partial(_draw_outcomes, segments=segments, outcomes=shown), "Outcomes"))
    return plots
