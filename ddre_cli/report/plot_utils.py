"""Style, layout and rendering of plots. Figures are created without pyplot, so no global state changes."""

import io
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

lazy import matplotlib
lazy from matplotlib.axes import Axes
lazy from matplotlib.figure import Figure

from ddre_cli.string_utils import escape_control_characters

type DrawFunction = Callable[[Figure], None]

Q_COLOR = "#d95f02"
P_COLOR = "#1f78b4"
FITTED_COLOR = "#1b7837"
REFERENCE_COLOR = "#333333"

# In inches.
PANEL_WIDTH = 3.7
PANEL_HEIGHT = 2.9
DEFAULT_LEFT_MARGIN = 0.7
LABELED_LEFT_MARGIN = 1.9  # fits a tick label of the default length of `format_label`

_STYLE: Any = {
    "text.parse_math": False,  # a column may be named $x$
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.loc": "upper right",
    "legend.fontsize": 8,
}


class Plot(NamedTuple):
    """A plot that has not been rendered."""

    name: str  # the stem of its PNG file
    caption: str
    draw: DrawFunction
    section: str | None = None  # the title of the report's table that it illustrates; by default, the first table


def format_label(text: object, max_length: int = 24) -> str:
    """Return `text` on one line, escaped, and truncated to `max_length` characters."""
    label = escape_control_characters(text).replace("\n", " ")
    return label if len(label) <= max_length else f"{label[: max_length - 1]}…"


def create_panels(
    figure: Figure,
    panel_count: int,
    max_columns: int = 3,
    left_margin: float = DEFAULT_LEFT_MARGIN,
    legend_height: float = 0.0,
) -> list[Axes]:
    """Resize a figure and add a grid of axes. Margins are fixed, because automatic layout draws everything twice.

    Args:
        figure: An empty figure.
        panel_count: The number of axes.
        max_columns: The number of axes in a full row.
        left_margin: In inches.
        legend_height: The space above the titles, in inches.

    Returns:
        The axes, in row-major order.
    """
    column_count = min(max_columns, panel_count)
    row_count = math.ceil(panel_count / column_count)
    width = PANEL_WIDTH * max(column_count, 1.4) + left_margin - DEFAULT_LEFT_MARGIN
    height = PANEL_HEIGHT * row_count + 0.3 + legend_height
    figure.set_size_inches(width, height)
    grid = figure.add_gridspec(
        row_count,
        column_count,
        left=left_margin / width,
        right=1 - 0.2 / width,
        bottom=0.55 / height,
        top=1 - (0.35 + legend_height) / height,
        wspace=0.3,
        hspace=0.45,
    )
    panels = [figure.add_subplot(grid[index]) for index in range(panel_count)]
    for axes in panels:
        axes.locator_params(nbins=4)
    return panels


def render_plot(plot: Plot) -> bytes:
    """Return `plot` as a PNG."""
    image = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):  # such as glyphs that the font lacks
        figure = Figure(dpi=100)
        plot.draw(figure)
        figure.savefig(image, format="png", pil_kwargs={"compress_level": 3})
    return image.getvalue()
