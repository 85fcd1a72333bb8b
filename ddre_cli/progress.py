"""Progress reporting, decoupled from its display."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

logger = logging.getLogger(__name__)

LINE_INTERVAL_SECONDS = 30  # a shorter run writes no line

progress_listener: ContextVar[Callable[[str, float], None]] = ContextVar(
    "progress_listener", default=lambda stage, fraction: None
)
_current_stage: ContextVar[str | None] = ContextVar("current_stage", default=None)


def report_progress(stage: str, fraction: float) -> None:
    """Notify the listener that `stage` is running and `fraction` of the run is complete. A new stage is also logged."""
    if stage != _current_stage.get():
        _current_stage.set(stage)
        logger.info("Stage: %s", stage)
    progress_listener.get()(stage, fraction)


@contextmanager
def write_progress_lines(write: Callable[[str], None], interval: float = LINE_INTERVAL_SECONDS) -> Iterator[None]:
    """Call `write` every `interval` seconds with a line that has the current stage, for output that is no terminal."""
    start_time = time.monotonic()
    is_finished = threading.Event()
    status = "Starting"

    def update_status(stage: str, fraction: float) -> None:
        nonlocal status
        status = f"{stage} ({fraction:.0%})"

    def write_lines() -> None:
        while not is_finished.wait(interval):
            write(f"[{time.monotonic() - start_time:6.0f} s] {status}")

    thread = threading.Thread(target=write_lines, daemon=True)
    thread.start()
    try:
        with progress_listener.set(update_status):
            yield
    finally:
        is_finished.set()
        thread.join()
