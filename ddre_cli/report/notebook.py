"""The HTML fragment that a notebook displays for a result."""

from collections.abc import Sequence

import jinja2

from ddre_cli.report.summary_tables import Section

# MathJax would typeset the text between two dollar signs in users' labels, unless an ancestor has one of these classes.
_TEMPLATE = """\
<div class="tex2jax_ignore mathjax_ignore">
<p><strong>{{ answer }}</strong></p>
{% for warning in warnings %}
<p style="border-left: 4px solid #d95f02; padding-left: 0.6em">{{ warning }}</p>
{% endfor %}
{% for section in sections %}
<table>
<caption style="caption-side: top; text-align: left">{{ section.title }}</caption>
<thead><tr>{% for name in section.header %}<th style="text-align: left">{{ name }}</th>{% endfor %}</tr></thead>
<tbody>
{% for row in section.rows %}
<tr>{% for cell in row %}<td style="text-align: left">{{ cell }}</td>{% endfor %}</tr>
{% endfor %}
</tbody>
</table>
{% if section.hidden_row_count %}<p>and {{ section.hidden_row_count }} more</p>{% endif %}
{% endfor %}
</div>"""

MAX_NOTEBOOK_ROWS = 12


def render_fragment(answer: str, warnings: Sequence[str], sections: Sequence[Section]) -> str:
    """Return the sentence `answer`, the `warnings` and the tables `sections` as HTML. Every string is escaped."""
    template = jinja2.Template(_TEMPLATE, autoescape=True, trim_blocks=True)
    return template.render(answer=answer, warnings=warnings, sections=sections)
