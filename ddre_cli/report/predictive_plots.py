"""The plot of observations against their posterior predictive samples."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from ddre_cli.report.plot_utils import P_COLOR, REFERENCE_COLOR, Plot, create_panels, format_label

INTERVAL_QUANTILES = (0.05, 0.5, 0.95)
RANGE_QUANTILES = (0.005, 0.995)
MAX_BIN_COUNT = 30
MAX_PLOTTED_OBSERVATIONS = 120


class PredictivePanel(NamedTuple):
    """One observed variable."""

    name: str
    observed: Float[np.ndarray, " m"]
    predicted: Float[np.ndarray, "n m"]


def _draw_histograms(axes: Axes, panel: PredictivePanel) -> None:
    """Draw the histogram of the observations, and the interval of each bin's count over the replicated data sets."""
    low, high = np.ravel([np.nanquantile(each, RANGE_QUANTILES) for each in panel[1:]]).reshape(2, 2).T
    low, high = low.min(), high.max()
    bin_count = int(np.clip(2 * np.sqrt(len(panel.observed)), 8, MAX_BIN_COUNT))
    if np.all(panel.predicted % 1 == 0):
        width = np.ceil((high - low + 1) / MAX_BIN_COUNT)
        edges = np.arange(np.floor(low) - 0.5, high + width + 0.5, width)
    else:
        edges = np.histogram_bin_edges([low, high], bin_count)
    counts = np.array([np.histogram(row, edges)[0] for row in panel.predicted])
    lower, _, upper = np.quantile(counts, INTERVAL_QUANTILES, axis=0)
    axes.stairs(upper, edges, baseline=lower, fill=True, color=P_COLOR, alpha=0.3, label="predicted, 90%")
    axes.stairs(counts.mean(axis=0), edges, color=P_COLOR)
    axes.stairs(np.histogram(panel.observed, edges)[0], edges, color=REFERENCE_COLOR, lw=1.5, label="observed")
    axes.set(title=f"Distribution of {format_label(panel.name)}", xlabel=format_label(panel.name), ylabel="count")
    axes.margins(y=0.25)
    axes.legend(loc="upper right", ncols=2)


def _draw_intervals(axes: Axes, panel: PredictivePanel) -> None:
    """Draw evenly spaced observations, in order of their predictive mean, with their predictive intervals."""
    order = np.argsort(panel.predicted.mean(axis=0))
    ranks = np.unique(np.linspace(0, len(order) - 1, MAX_PLOTTED_OBSERVATIONS).round().astype(int))
    lower, median, upper = np.quantile(panel.predicted[:, order[ranks]], INTERVAL_QUANTILES, axis=0)
    axes.vlines(ranks, lower, upper, color=P_COLOR, alpha=0.3, lw=float(np.clip(150 / len(ranks), 1.5, 8)))
    axes.plot(ranks, median, "_", color=P_COLOR, ms=4)
    axes.plot(ranks, panel.observed[order[ranks]], ".", color=REFERENCE_COLOR, ms=4)
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.set(title="Each observation", xlabel="rank of its predictive mean", ylabel=format_label(panel.name))


def build_predictive_plot(panels: Sequence[PredictivePanel]) -> Plot:
    """Return the plot "predictive", with a row for each of `panels`."""

    def draw_predictions(figure: Figure) -> None:
        all_axes = create_panels(figure, 2 * len(panels), max_columns=2)
        for histogram_axes, interval_axes, panel in zip(all_axes[::2], all_axes[1::2], panels):
            _draw_histograms(histogram_axes, panel)
            _draw_intervals(interval_axes, panel)

    caption = "The observations in black, and their posterior predictive samples in blue, with 90% intervals."
    return Plot("predictive", caption, draw_predictions)
