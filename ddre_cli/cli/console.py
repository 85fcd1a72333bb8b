"""Output on standard error: messages, the progress bar and the `--verbose` log."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout

import typer
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from ddre_cli.progress import progress_listener, write_progress_lines
from ddre_cli.string_utils import escape_control_characters


def print_to_stderr(message: str, color: str | None = None) -> None:
    """Print `message` in `color`, with its control characters escaped."""
    typer.secho(escape_control_characters(message), err=True, fg=color)


class _ElapsedTimeHandler(logging.Handler):
    """Writes each record to standard error, after the time since the handler was created."""

    def __init__(self) -> None:
        super().__init__()
        self.start_time = time.perf_counter()

    def emit(self, record: logging.LogRecord) -> None:
        # sys.stderr is looked up on each call: a live display replaces it with a proxy that prints above the display.
        elapsed = time.perf_counter() - self.start_time
        sys.stderr.write(f"[{elapsed:6.1f} s] {escape_control_characters(self.format(record))}\n")


@contextmanager
def log_to_stderr(*, enabled: bool) -> Iterator[None]:
    """If `enabled`, show the INFO records of the `ddre_cli` logger on standard error."""
    if not enabled:
        yield
        return
    logger = logging.getLogger("ddre_cli")
    handler = _ElapsedTimeHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # user code may add a root handler, which would repeat each line
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
        logger.propagate = True


@contextmanager
def show_progress(*, quiet: bool) -> Iterator[None]:
    """Redirect what user code prints to standard error and, unless `quiet`, show a progress bar or lines."""
    with redirect_stdout(sys.stderr):
        if quiet or not sys.stderr.isatty():
            with nullcontext() if quiet else write_progress_lines(print_to_stderr):
                yield
            return
        columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True, highlight=False), transient=True) as bar:
            task = bar.add_task("Starting", total=1)
            with progress_listener.set(lambda stage, fraction: bar.update(task, description=stage, completed=fraction)):
                yield
