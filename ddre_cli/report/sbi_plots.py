"""The plot of a simulator's calibration."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float
lazy from matplotlib.figure import Figure

from ddre_cli.report.plot_utils import REFERENCE_COLOR, Plot, create_panels, format_label

MAX_LABELED_PARAMETERS = 5
KOLMOGOROV_95 = 1.36  # the 95% quantile of the largest error of an empirical CDF, times the root of its size


def build_calibration_plot(names: Sequence[str], ranks: Float[np.ndarray, "n statistics"]) -> Plot:
    """Plot the coverage of each parameter in `names`, from its column of `ranks`. The last column is the joint one."""
    levels = np.linspace(0, 1, 51)

    def draw_coverage(figure: Figure) -> None:
        central_axes, quantile_axes = create_panels(figure, 2)
        margin = KOLMOGOROV_95 / np.sqrt(len(ranks))
        central = np.column_stack([np.abs(2 * ranks[:, :-1] - 1), 1 - ranks[:, -1]])
        coverages, cdfs = (np.mean(each[:, :, None] <= levels, axis=0) for each in (central, ranks[:, :-1]))
        order = np.argsort(-np.abs(np.hstack([coverages[:-1] - levels, cdfs - levels])).max(axis=1))
        for position, index in enumerate(order):
            is_labeled = position < MAX_LABELED_PARAMETERS
            style: dict[str, Any] = {
                "color": f"C{position}" if is_labeled else "0.75",
                "lw": 1,
                "zorder": 2 + is_labeled,
            }
            central_axes.plot(levels, coverages[index], **style)
            quantile_axes.plot(levels, cdfs[index] - levels, **style)
        central_axes.plot(levels, coverages[-1], color=REFERENCE_COLOR, lw=1, ls="--")
        lines = central_axes.get_lines()
        labels = [format_label(names[index], 16) for index in order[:MAX_LABELED_PARAMETERS]]
        central_axes.legend([*lines[: len(labels)], lines[-1]], [*labels, "joint"], loc="upper left")
        central_axes.fill_between(levels, levels - margin, levels + margin, color="0.9", lw=0)
        central_axes.set(
            title="Credible intervals", xlabel="nominal probability", ylabel="coverage", xlim=(0, 1), ylim=(0, 1)
        )
        quantile_axes.axhspan(-margin, margin, color="0.9", lw=0)
        quantile_axes.set(title="Quantiles", xlabel="nominal probability", ylabel="observed minus nominal", xlim=(0, 1))

    caption = (
        f"Calibration on {len(ranks):,} held-out simulations. "
        "A calibrated curve stays in the grey band 95% of the time. "
        "Coverage below the band means that the posterior is too narrow."
    )
    return Plot("calibration", caption, draw_coverage)
