"""Plots of the trials of a sweep or a comparison."""

from collections.abc import Sequence
from functools import partial

import polars as pl
lazy from matplotlib.figure import Figure

from ddre_cli.report.plot_utils import LABELED_LEFT_MARGIN, P_COLOR, Q_COLOR, Plot, create_panels, format_label
from ddre_cli.string_utils import make_slug

MAX_PLOTTED_SETTINGS = 6
MAX_PLOTTED_LEVELS = 30


def _draw_metrics_by_setting(figure: Figure, summary: pl.DataFrame, setting: str, metrics: Sequence[str]) -> None:
    setting_values = summary[setting].cast(pl.String).fill_null("(default)")
    levels = setting_values.unique(maintain_order=True).to_list()[:MAX_PLOTTED_LEVELS]
    panels = create_panels(figure, len(metrics), left_margin=LABELED_LEFT_MARGIN)
    for axes, metric in zip(panels, metrics):
        for index, level in enumerate(levels):
            values = summary[metric].filter(setting_values == level).drop_nulls().to_numpy()
            if len(values):
                axes.plot(values, [index] * len(values), "o", color=P_COLOR, alpha=0.5, ms=5)
                axes.plot(values.mean(), index, "|", color=Q_COLOR, ms=16, mew=2)
        is_first = axes is panels[0]
        axes.set_yticks(range(len(levels)), [format_label(level) if is_first else "" for level in levels])
        axes.set(xlabel=metric, ylim=(len(levels) - 0.5, -0.5), title=format_label(setting, 36) if is_first else "")


def build_trial_plots(summary: pl.DataFrame, settings: Sequence[str], metrics: Sequence[str]) -> list[Plot]:
    """Plot metrics against settings.

    Args:
        summary: One row per trial.
        settings: The columns of `summary` that each get a plot.
        metrics: Up to three columns that each get a panel. One that is absent or null is skipped.

    Returns:
        The plots.
    """
    metrics = [metric for metric in metrics if metric in summary and summary[metric].count()]
    return [
        Plot(
            f"by-{make_slug(setting)}",
            f"Each metric against {setting}. A dot is a trial, and a bar is the mean of its trials.",
            partial(_draw_metrics_by_setting, summary=summary, setting=setting, metrics=metrics),
        )
        for setting in settings[:MAX_PLOTTED_SETTINGS]
        if metrics
    ]
