"""Formatted tables, which the terminal and the HTML report both display."""

from collections.abc import Mapping
from typing import Any, NamedTuple

lazy import polars as pl

from ddre_cli.report.formatting import format_metric, format_p_value

MIN_SHOWN_FRACTION = 0.005  # a smaller one would round to 0%


class Section(NamedTuple):
    """A titled table of formatted cells."""

    title: str
    header: list[str]
    rows: list[list[str]]
    hidden_row_count: int = 0


def _format_cell(row: Mapping[str, Any], name: str) -> str:
    if name == "p_value" and isinstance(row[name], float):
        return format_p_value(row[name])
    return format_metric(row, name)


def build_frame_section(title: str, frame: pl.DataFrame, max_rows: int) -> Section:
    """Format a data frame.

    Args:
        title: The section's title.
        frame: The table. A column `<name>_se` is merged into the column `<name>`.
        max_rows: The number of rows to show.

    Returns:
        The section.
    """
    names = [name for name in frame.columns if not (name.endswith("_se") and name.removesuffix("_se") in frame)]
    rows = [[_format_cell(row, name) for name in names] for row in frame.head(max_rows).rows(named=True)]
    return Section(title, names, rows, max(frame.height - max_rows, 0))


def build_fraction_section(title: str, label: str, fractions: Mapping[str, float], max_rows: int) -> Section | None:
    """Format named fractions as percentages, largest first.

    Args:
        title: The section's title.
        label: The header of the names.
        fractions: The fraction of each name.
        max_rows: The number of rows to show.

    Returns:
        The section, or None if there is only one name or every fraction is negligible.
    """
    shown = sorted(
        ((fraction, name) for name, fraction in fractions.items() if fraction >= MIN_SHOWN_FRACTION), reverse=True
    )
    if len(fractions) < 2 or not shown:
        return None
    rows = [[name, f"{fraction:.0%}"] for fraction, name in shown[:max_rows]]
    return Section(title, [label, "fraction"], rows, max(len(shown) - max_rows, 0))
