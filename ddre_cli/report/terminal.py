"""Terminal output. Every cell is a `Text`, so that user strings are never parsed as Rich markup."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ddre_cli.report.summary_tables import Section
from ddre_cli.string_utils import escape_control_characters

MAX_TERMINAL_ROWS = 12


def _make_literal_text(text: object, style: str = "") -> Text:
    return Text(escape_control_characters(text), style)


def build_rich_table(section: Section) -> Table:
    """Return `section` as a Rich table, without its title."""
    caption = f"and {section.hidden_row_count} more" if section.hidden_row_count else None
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, caption=caption)
    for name in section.header:
        table.add_column(
            _make_literal_text(name),
            overflow="fold",
            style="dim" if name == "meaning" else None,
            no_wrap=name in ("metric", "value"),
        )
    for row in section.rows:
        table.add_row(*map(_make_literal_text, row))
    return table


def print_summary(answer: str, sections: Iterable[Section]) -> None:
    """Print the sentence `answer` and each of `sections` to standard output."""
    console = Console(highlight=False)
    console.print(_make_literal_text(answer, "bold"))
    for section in sections:
        console.print()
        console.print(build_rich_table(section))
    console.print()
