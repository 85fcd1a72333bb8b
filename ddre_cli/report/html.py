"""The self-contained HTML report."""

import base64
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

import jinja2

from ddre_cli.report.plot_utils import Plot
from ddre_cli.report.summary_tables import Section

MAX_REPORT_ROWS = 100


def render_html(
    metrics: Mapping[str, Any],
    answer: str,
    sections: Sequence[Section],
    images: Sequence[tuple[Plot, bytes]],
    config_text: str,
) -> bytes:
    """Render a run's report. Every string is escaped.

    Args:
        metrics: The run's metrics.
        answer: The heading.
        sections: The tables. Each is followed by its plots.
        images: Each plot with its PNG.
        config_text: The resolved config, as YAML.

    Returns:
        The page, in UTF-8.
    """
    template = jinja2.Template(resources.read_text("ddre_cli.report", "page.html"), autoescape=True, trim_blocks=True)
    titles = [section.title for section in sections]
    figures: list[list[tuple[str, str]]] = [[] for _ in range(max(len(sections), 1))]
    for plot, image in images:
        index = titles.index(plot.section) if plot.section in titles else 0
        figures[index].append((plot.caption, base64.b64encode(image).decode()))
    page = template.render(metrics=metrics, answer=answer, sections=sections, figures=figures, config=config_text)
    return page.encode(errors="replace")
