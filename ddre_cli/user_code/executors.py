"""Executors for calls in child processes: a local thread pool, or a Dask cluster."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from ddre_cli.errors import BadInput
from ddre_cli.runtime.threads import POLL_SECONDS
from ddre_cli.user_code.child_process import ChildReply, ChildRequest, run_in_child, stop_children

CONNECTION_TIMEOUT_SECONDS = 10
WORKER_TIMEOUT_SECONDS = 30  # long enough for Dask to restart a worker that died


class Pool(NamedTuple):
    """An executor for `run_in_child`, with a liveness check to poll while waiting for its futures."""

    executor: Executor
    pool_id: str  # for its requests
    has_workers: Callable[[], bool] = lambda: True


def _check_cluster(client: Any, directory: Path | None) -> None:
    def inspect_worker(path: str) -> tuple[str | None, bool]:  # serialized by value, since the worker may not have ddre
        import os
        from importlib import metadata

        versions = (package.version for package in metadata.distributions(name="ddre"))
        return next(versions, None), os.access(path, os.W_OK)

    for worker, (installed_version, is_writable) in client.run(inspect_worker, str(directory)).items():
        if installed_version != version("ddre"):
            raise BadInput(
                f"The Dask worker {worker} has {f'ddre {installed_version}' if installed_version else 'no ddre'}. "
                f"Install ddre {version('ddre')} on every worker."
            )
        if directory and not is_writable:
            raise BadInput(
                f"The Dask worker {worker} can't write to {directory}. "
                "Put --out and the input files in a directory that all machines share."
            )


def _watch_workers(client: Any) -> Callable[[], bool]:
    """Return a function that tells whether the Dask `client` has seen a worker within WORKER_TIMEOUT_SECONDS."""
    last_seen = time.monotonic()

    def has_workers() -> bool:
        nonlocal last_seen
        with suppress(OSError):  # an unreachable scheduler counts as no workers
            if client.status == "running" and client.nthreads():
                last_seen = time.monotonic()
        return time.monotonic() - last_seen < WORKER_TIMEOUT_SECONDS

    return has_workers


@contextmanager
def _connect_to_cluster(scheduler: str, directory: Path | None, pool_id: str) -> Iterator[Pool]:
    try:
        import distributed
    except ImportError:
        raise BadInput(
            "--scheduler requires Dask. Install ddre with its 'cluster' extra: pip install '.[cluster]'."
        ) from None
    with ExitStack() as stack:
        try:
            client = stack.enter_context(
                distributed.Client(scheduler, timeout=CONNECTION_TIMEOUT_SECONDS, set_as_default=False)
            )
            client.wait_for_workers(1, timeout=CONNECTION_TIMEOUT_SECONDS)
        except (OSError, ValueError, distributed.TimeoutError) as error:
            raise BadInput(
                f"--scheduler {scheduler}: no scheduler with a worker responded ({error}). "
                "Start `dask scheduler` and `dask worker`."
            ) from None
        _check_cluster(client, directory and next(path for path in (directory, *directory.parents) if path.exists()))
        try:
            yield Pool(client.get_executor(pure=False), pool_id, _watch_workers(client))
        finally:
            with suppress(OSError):
                client.run(stop_children, pool_id, on_error="ignore")


@contextmanager
def open_pool(job_count: int, scheduler: str | None, directory: Path | None = None) -> Iterator[Pool]:
    """Open an executor for `run_in_child`, and stop its child processes on exit.

    Args:
        job_count: The number of local threads.
        scheduler: The address of a Dask scheduler to use instead.
        directory: An absolute output directory, which each Dask worker must be able to write.

    Yields:
        The pool.

    Raises:
        BadInput: If Dask is not installed, or the cluster is unreachable or unusable.
    """
    pool_id = uuid.uuid4().hex
    if scheduler:
        with _connect_to_cluster(scheduler, directory, pool_id) as cluster:
            yield cluster
        return
    executor = ThreadPoolExecutor(job_count)
    try:
        yield Pool(executor, pool_id)
    finally:
        executor.shutdown(wait=False, cancel_futures=True)
        stop_children(pool_id)


def iter_replies[Tag](pool: Pool, requests: Iterable[tuple[Tag, ChildRequest]]) -> Iterator[tuple[Tag, ChildReply]]:
    """Submit the tagged `requests` to `pool`, and yield a reply for each in order of completion."""
    finished = SimpleQueue[Future]()
    tags = {pool.executor.submit(run_in_child, request): tag for tag, request in requests}
    for future in tags:
        future.add_done_callback(finished.put)
    while tags and pool.has_workers():
        with suppress(Empty):
            future = finished.get(timeout=POLL_SECONDS)
            error = "cancelled" if future.cancelled() else future.exception()
            yield tags.pop(future), ChildReply(None, f"the executor lost it ({error!r})") if error else future.result()
    for future, tag in tags.items():
        future.cancel()
        yield (
            tag,
            ChildReply(None, f"the Dask cluster had no worker for {WORKER_TIMEOUT_SECONDS} s. Start one and rerun."),
        )
