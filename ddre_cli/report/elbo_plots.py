"""Plots of a fitted q against its target."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
lazy from matplotlib.figure import Figure

from ddre_cli.numerics.training import CHUNK_STEP_COUNT
from ddre_cli.report.plot_utils import (
    FITTED_COLOR,
    P_COLOR,
    Q_COLOR,
    REFERENCE_COLOR,
    Plot,
    create_panels,
    format_label,
)

MAX_CORNER_VARIABLES = 4
MAX_PLOTTED_POINTS = 1200
HISTOGRAM_BIN_COUNT = 36
AXIS_QUANTILES = (0.003, 0.997)
CONTOUR_MASS_FRACTIONS = (0.99, 0.9, 0.5)


class DensityPanel(NamedTuple):
    """A two-dimensional target and its q. The log densities are of the unconstrained variables."""

    grid: Float[np.ndarray, "m m 2"]  # a regular unconstrained grid, mapped to the user's variables
    target_log_prob: Float[np.ndarray, "m m"]
    q_log_prob: Float[np.ndarray, "m m"] | None  # None to show q by its samples
    q_samples: Float[np.ndarray, "n 2"]


def _compute_axis_limits(values: Float[np.ndarray, " n"]) -> tuple[float, float]:
    low, high = np.nanquantile(np.where(np.isfinite(values), values, np.nan), AXIS_QUANTILES)
    margin = 0.08 * (high - low) or 0.5
    return (low - margin, high + margin) if np.isfinite(margin) else (0, 1)


def build_training_plot(elbo_curve: Float[np.ndarray, " chunks"], log_z: float | None, label: str) -> Plot:
    """Plot the training objective.

    Args:
        elbo_curve: Its value for each chunk of steps.
        log_z: The estimate of log Z, for a reference line.
        label: The curve's label.

    Returns:
        The plot "elbo".
    """

    def draw_curve(figure: Figure) -> None:
        (axes,) = create_panels(figure, 1, left_margin=1.0)
        axes.plot(CHUNK_STEP_COUNT * np.arange(1, len(elbo_curve) + 1), elbo_curve, ".-", color=Q_COLOR, label=label)
        if log_z is not None:
            axes.axhline(log_z, color=REFERENCE_COLOR, ls="--", lw=1, label="log Z")
        axes.set(title="Training q", xlabel="step", ylabel="nats")
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.legend(loc="best")

    caption = (
        f"The objective during training, every {CHUNK_STEP_COUNT} steps. "
        "The gap to log Z is the KL of q from the target."
    )
    return Plot("elbo", caption, draw_curve)


def build_corner_plot(
    names: Sequence[str],
    target_samples: Float[np.ndarray, "n d"],
    q_samples: Float[np.ndarray, "m d"],
    variable_count: int | None = None,
    *,
    is_reliable: bool = True,
    labels: tuple[str, str] = ("target", "q"),
) -> Plot:
    """Plot the one- and two-dimensional marginals of the first MAX_CORNER_VARIABLES variables.

    Args:
        names: The name of each variable.
        target_samples: Samples of the target.
        q_samples: Samples of q.
        variable_count: The number of variables from which `names` were selected.
        is_reliable: Whether `target_samples` passed the diagnostics.
        labels: The names of the two distributions.

    Returns:
        The plot "corner".
    """
    size = min(len(names), MAX_CORNER_VARIABLES)
    target_name, q_label = labels
    target_label = target_name if is_reliable else "unreliable samples"

    def draw_marginals(figure: Figure) -> None:
        side = max(1.9 * size, 3.6)
        figure.set_size_inches(side + 0.9, side + 0.6)
        grid = figure.add_gridspec(
            size,
            size,
            left=0.85 / (side + 0.9),
            bottom=0.55 / (side + 0.6),
            right=0.98,
            top=0.98,
            wspace=0.08,
            hspace=0.08,
        )
        limits = [_compute_axis_limits(target_samples[:, index]) for index in range(size)]
        for row, column in ((i, j) for i in range(size) for j in range(i + 1)):
            axes = figure.add_subplot(grid[row, column], xlim=limits[column])
            for samples, label, color in ((target_samples, target_label, P_COLOR), (q_samples, q_label, Q_COLOR)):
                if row == column:
                    counts, edges = np.histogram(np.nan_to_num(samples[:, row]), HISTOGRAM_BIN_COUNT, limits[row])
                    is_filled = label == target_label
                    alpha = 0.4 if is_filled else 1
                    axes.stairs(counts / len(samples), edges, color=color, fill=is_filled, alpha=alpha, label=label)
                else:
                    axes.plot(*samples[:MAX_PLOTTED_POINTS, [column, row]].T, ".", ms=1.6, color=color, alpha=0.45)
                    axes.set_ylim(limits[row])
            axes.locator_params(nbins=3)
            axes.tick_params(labelbottom=row == size - 1, labelleft=column == 0 < row, left=row != column)
            axes.set_xlabel(format_label(names[column]) if row == size - 1 else "")
            axes.set_ylabel(format_label(names[row]) if column == 0 < row else "")
        figure.legend(*figure.axes[0].get_legend_handles_labels(), fontsize=10)

    source = (
        f"the {target_name}"
        if is_reliable
        else f"a run that failed its diagnostics, which may not follow the {target_name},"
    )
    total = variable_count or len(names)
    qualifier = f", for {size} of the {total:,} variables" if size < total else ""
    return Plot(
        "corner", f"Samples from {source} and from {'the ' * (q_label != 'q')}{q_label}{qualifier}.", draw_marginals
    )


def _compute_contour_levels(
    mass: Float[np.ndarray, "m m"], density: Float[np.ndarray, "m m"]
) -> Float[np.ndarray, " levels"]:
    """Return the values of `density` whose superlevel sets hold CONTOUR_MASS_FRACTIONS of `mass`."""
    order = np.argsort(-density.ravel())
    enclosed_fraction = np.cumsum(mass.ravel()[order]) / mass.sum()
    indices = np.searchsorted(enclosed_fraction, CONTOUR_MASS_FRACTIONS).clip(max=len(order) - 1)
    return np.unique(density.ravel()[order][indices])


def _compute_cell_areas(grid: Float[np.ndarray, "m m 2"]) -> Float[np.ndarray, "m m"]:
    jacobians = np.stack(np.gradient(grid, axis=(0, 1)), axis=-1)
    return np.abs(np.linalg.det(jacobians)) + 1e-300


def build_density_plot(names: Sequence[str], panels: Mapping[str, DensityPanel]) -> Plot:
    """Return the plot "posterior" of the two variables `names`, with each of `panels` under its title."""

    def draw_densities(figure: Figure) -> None:
        for axes, (title, panel) in zip(create_panels(figure, len(panels)), panels.items()):
            x, y = np.moveaxis(panel.grid, -1, 0)
            area = _compute_cell_areas(panel.grid)
            density = np.exp(panel.target_log_prob - panel.target_log_prob.max()) / area
            axes.contourf(x, y, density, 12, cmap="Blues", vmin=density.max() / 24)
            if panel.q_log_prob is None:
                axes.plot(*panel.q_samples[:MAX_PLOTTED_POINTS].T, ".", ms=1.5, color=Q_COLOR, alpha=0.6)
            else:
                q_mass = np.exp(panel.q_log_prob - panel.q_log_prob.max())
                levels = _compute_contour_levels(q_mass, q_mass / area)
                axes.contour(x, y, q_mass / area, levels, colors=Q_COLOR, linewidths=1)
            axes.set(
                title=format_label(title, 40),
                xlabel=format_label(names[0]),
                ylabel=format_label(names[1]),
                xlim=(x.min(), x.max()),
                ylim=(y.min(), y.max()),
            )

    return Plot(
        "posterior",
        "The target's density in blue. q is in orange: as samples, or as contours that hold 50%, 90% and 99% of it.",
        draw_densities,
    )


def build_log_z_plot(
    name: str,
    y: Float[np.ndarray, " n"],
    log_z: Float[np.ndarray, " n"],
    elbo: Float[np.ndarray, " n"],
    is_given: Bool[np.ndarray, " n"],
    *,
    connect_points: bool,
) -> Plot:
    """Plot log Z and the ELBO against one conditioning variable.

    Args:
        name: The variable's name.
        y: Its values.
        log_z: The estimate of log Z at each value, or NaN.
        elbo: The ELBO at each value, or NaN.
        is_given: Whether each value is from the config, as opposed to interpolated.
        connect_points: Whether to draw lines, which is meaningful only with one conditioning variable.

    Returns:
        The plot "along".
    """

    def draw_estimates(figure: Figure) -> None:
        value_axes, gap_axes = create_panels(figure, 2)
        order = np.argsort(y)
        value_axes.plot(y[order], log_z[order], "-" if connect_points else ".", color=P_COLOR, label="log Z")
        value_axes.plot(y[order], elbo[order], "--" if connect_points else "x", color=Q_COLOR, label="ELBO")
        if connect_points:
            value_axes.plot(y[is_given], log_z[is_given], "o", color=P_COLOR, ms=4, label="given rows")
        value_axes.set(title="log Z and the ELBO", xlabel=format_label(name), ylabel="nats")
        value_axes.legend(loc="best")
        gap_axes.plot(y[order], (log_z - elbo)[order], ".", color=FITTED_COLOR)
        gap_axes.axhline(0, color=REFERENCE_COLOR, lw=0.8, ls=":")
        gap_axes.set(title="log Z minus the ELBO", xlabel=format_label(name))

    return Plot("along", "log Z and the ELBO over the range of the given rows.", draw_estimates)
