"""Plots of discrete variables: marginal probabilities, samples of a lattice, and the likeliest sets of indicators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
lazy import matplotlib
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from ddre_cli.report.plot_utils import LABELED_LEFT_MARGIN, P_COLOR, Plot, create_panels, format_label

MAX_PLOTTED_VARIABLES = 4
MAX_LABELED_ELEMENTS = 40
MAX_LABELED_VALUES = 12
MAX_HISTOGRAMS = 9
HISTOGRAM_BIN_COUNT = 36
MIN_LATTICE_SIDE = 3
LATTICE_SAMPLE_COUNT = 6
SUBSET_COUNT = 10


class DiscreteVariable(NamedTuple):
    """An array of discrete scalars."""

    name: str
    shape: tuple[int, ...]
    element_names: Sequence[str]
    values: Float[np.ndarray, " k"]  # increasing
    probabilities: Float[np.ndarray, "elements k"]
    samples: Float[np.ndarray, "n elements"]

    @property
    def is_lattice(self) -> bool:
        """Whether it is drawn as an image."""
        return len(self.shape) == 2 and min(self.shape) >= MIN_LATTICE_SIDE

    @property
    def is_indicator_set(self) -> bool:
        """Whether it is a short vector of zeros and ones."""
        is_short = 1 < len(self.element_names) <= MAX_LABELED_ELEMENTS
        return is_short and not self.is_lattice and self.values.tolist() == [0, 1]


def _draw_image(axes: Axes, image: np.ndarray, label: str, **options: Any) -> None:
    mappable = axes.imshow(image, interpolation="nearest", **options)
    axes.figure.colorbar(mappable, ax=axes, label=label)
    axes.locator_params(integer=True)


def _draw_marginals(axes: Axes, variable: DiscreteVariable) -> None:
    values = variable.values
    probabilities = variable.probabilities
    name = format_label(variable.name)
    binary_label = f"P({name} = {values[-1]:g})"
    axes.set_title(name)
    if variable.is_lattice and len(values) == 2:
        _draw_image(axes, probabilities[:, 1].reshape(variable.shape), binary_label, vmin=0, vmax=1, cmap="RdBu_r")
    elif variable.is_lattice:
        image = probabilities.max(axis=1).reshape(variable.shape)
        _draw_image(axes, image, "probability of the likeliest value", vmin=0, vmax=1, cmap="Blues")
    elif len(probabilities) == 1:
        axes.bar(values, probabilities[0], 0.8 * np.diff(values).min(initial=1), color=P_COLOR)
        axes.set(xlabel="value", ylabel="probability")
    elif len(values) == 2:
        axes.bar(
            np.arange(len(probabilities)), probabilities[:, 1], 0.8 if variable.is_indicator_set else 1, color=P_COLOR
        )
        axes.set(xlabel="index", ylabel=binary_label, ylim=(0, 1))
        axes.locator_params(axis="x", integer=True, nbins=8)
    else:
        _draw_image(axes, probabilities.T, "probability", vmin=0, vmax=1, cmap="Blues", aspect="auto", origin="lower")
        ticks = np.unique(np.linspace(0, len(values) - 1, MAX_LABELED_VALUES).round().astype(int))
        axes.set_yticks(ticks, [f"{value:g}" for value in values[ticks]])
        axes.set(xlabel="index", ylabel="value")


def _build_marginals_plot(variables: Sequence[DiscreteVariable]) -> Plot:
    def draw_panels(figure: Figure) -> None:
        for axes, variable in zip(create_panels(figure, len(variables), max_columns=2), variables):
            _draw_marginals(axes, variable)

    return Plot("probabilities", "The marginal probabilities of the discrete variables.", draw_panels)


def _build_lattice_plot(variable: DiscreteVariable) -> Plot:
    def draw_samples(figure: Figure) -> None:
        samples = variable.samples[:LATTICE_SAMPLE_COUNT]
        count = len(variable.values)
        colors = matplotlib.colormaps["viridis"].resampled(count)
        panels = create_panels(figure, len(samples))
        for index, (axes, sample) in enumerate(zip(panels, samples)):
            image = np.searchsorted(variable.values, sample).reshape(variable.shape)
            mappable = axes.imshow(image, colors, vmin=-0.5, vmax=count - 0.5, interpolation="nearest")
            axes.set_title(f"sample {index}")
            axes.locator_params(integer=True)
        ticks = np.unique(np.linspace(0, count - 1, MAX_LABELED_VALUES).round().astype(int))
        colorbar = figure.colorbar(mappable, ax=panels, label=format_label(variable.name), fraction=0.05, shrink=0.5)
        colorbar.set_ticks(ticks, labels=[f"{value:g}" for value in variable.values[ticks]])

    return Plot("lattice", f"Samples of {variable.name}.", draw_samples)


def _build_subsets_plot(variable: DiscreteVariable) -> Plot:
    def draw_subsets(figure: Figure) -> None:
        subsets, counts = np.unique(variable.samples, axis=0, return_counts=True)
        order = np.argsort(-counts, kind="stable")[:SUBSET_COUNT]
        (axes,) = create_panels(figure, 1, left_margin=LABELED_LEFT_MARGIN)
        figure.set_figheight(max(figure.get_figheight(), 0.2 * len(variable.element_names) + 1))
        axes.pcolormesh(subsets[order].T, cmap="Blues", vmin=-0.1, vmax=1.3, edgecolors="white")
        axes.set_xticks(np.arange(len(order)) + 0.5, [f"{count / counts.sum():.2f}" for count in counts[order]])
        axes.set_yticks(np.arange(subsets.shape[1]) + 0.5, list(map(format_label, variable.element_names)))
        axes.set(title="The likeliest subsets", xlabel="probability of the subset")
        axes.invert_yaxis()

    return Plot("subsets", f"Each column is one value of {variable.name}; a dark cell is 1.", draw_subsets)


def build_discrete_plots(variables: Sequence[DiscreteVariable]) -> list[Plot]:
    """Return the marginals of the first few `variables`, and a plot of the first lattice and the first indicators."""
    plots = [_build_marginals_plot(variables[:MAX_PLOTTED_VARIABLES])]
    plots += [_build_lattice_plot(variable) for variable in variables if variable.is_lattice][:1]
    return plots + [_build_subsets_plot(variable) for variable in variables if variable.is_indicator_set][:1]


def build_histograms_plot(names: Sequence[str], samples: Float[np.ndarray, "n v"]) -> Plot:
    """Return the plot "posterior", with a histogram of the column of `samples` for each of the first few `names`."""

    def draw_histograms(figure: Figure) -> None:
        for axes, name, values in zip(create_panels(figure, min(len(names), MAX_HISTOGRAMS)), names, samples.T):
            axes.hist(values[np.isfinite(values)], HISTOGRAM_BIN_COUNT, color=P_COLOR)
            axes.set(title=format_label(name), yticks=[])

    return Plot("posterior", "Samples of the other variables.", draw_histograms)
