"""Long-lived child processes that run trials and simulations.

Each thread of an executor owns one child, so a call that kills its process affects no other call and no Dask worker.
The parent writes pickled requests to the child's stdin. The child answers each with its log lines and then a reply.
"""

import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any, NamedTuple

from ddre_cli.errors import BadInput, DdreError
from ddre_cli.runtime.process import prepare_process

_thread_state = threading.local()
_pool_ids_by_child: dict[subprocess.Popen[bytes], str] = {}


class ChildRequest(NamedTuple):
    """One call."""

    function: Callable[[], Any]  # it must be picklable
    thread_count: int
    pool_id: str  # a child serves only one pool
    capture_logs: bool = False


class ChildReply(NamedTuple):
    """How a call ended."""

    value: Any = None
    error_message: str | None = None
    log_lines: Sequence[str] = ()  # each begins with the time since the call started
    has_died: bool = False  # whether the call killed its process
    is_bad_input: bool = False  # whether it raised BadInput


def _get_or_start_child(request: ChildRequest) -> subprocess.Popen[bytes]:
    child = getattr(_thread_state, "child", None)
    if child is None or child.poll() is not None or _pool_ids_by_child.get(child) != request.pool_id:
        thread_limits = dict.fromkeys(("DDRE_THREADS", "PJRT_NPROC"), str(request.thread_count))  # ddre's, and XLA's
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve_requests; serve_requests()"]
        child = _thread_state.child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | thread_limits, process_group=0
        )
        _pool_ids_by_child[child] = request.pool_id
    return child


def run_in_child(request: ChildRequest) -> ChildReply:
    """Run `request` in this thread's child."""
    child = _get_or_start_child(request)
    assert child.stdin and child.stdout
    start_time = time.perf_counter()
    log_lines: list[str] = []
    try:
        pickle.dump(request, child.stdin)
        child.stdin.flush()
        while isinstance(message := pickle.load(child.stdout), str):
            log_lines.append(f"+{time.perf_counter() - start_time:.1f} s {message}")
        return message._replace(log_lines=log_lines)
    except EOFError, OSError, ValueError, pickle.UnpicklingError:
        child.kill()
        return ChildReply(None, f"its process died with status {child.wait()}", log_lines, has_died=True)


def stop_children(pool_id: str) -> None:
    """Kill the children of this process that serve `pool_id`."""
    for child in [child for child, served_id in list(_pool_ids_by_child.items()) if served_id == pool_id]:
        del _pool_ids_by_child[child]
        child.kill()
        child.wait()
        with suppress(OSError), child:  # closes its pipes
            pass


class _ParentChannel(logging.Handler):
    """Sends log lines and replies to the parent, from any thread."""

    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__()
        self.stream = stream

    def send_message(self, message: str | ChildReply) -> None:
        assert self.lock
        with self.lock:
            pickle.dump(message, self.stream)
            self.stream.flush()

    def emit(self, record: logging.LogRecord) -> None:
        self.send_message(self.format(record))


def _call_function(function: Callable[[], Any]) -> ChildReply:
    try:
        return ChildReply(function())
    except Exception as error:
        message = str(error) if isinstance(error, DdreError) else f"{type(error).__name__}: {error}"
        return ChildReply(None, message, is_bad_input=isinstance(error, BadInput))


def serve_requests() -> None:
    """The child's main loop: run each request from stdin, and exit immediately when the parent closes the pipe."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    request_stream = os.fdopen(os.dup(0), "rb")
    channel = _ParentChannel(os.fdopen(os.dup(1), "wb"))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that a program that user code starts can't read a request
    os.dup2(2, 1)  # so that output from user code is not read as a reply
    prepare_process()
    package_logger = logging.getLogger("ddre_cli")
    package_logger.addHandler(channel)
    package_logger.propagate = False
    requests = queue.SimpleQueue[ChildRequest]()

    def read_requests() -> None:
        try:
            while True:
                requests.put(pickle.load(request_stream))
        finally:
            os._exit(0)

    threading.Thread(target=read_requests, daemon=True).start()
    while request := requests.get():
        package_logger.setLevel(logging.INFO if request.capture_logs else logging.WARNING)
        channel.send_message(_call_function(request.function))
