"""The numbers of threads and processes, and an ordered, interruptible parallel map."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
lazy from importlib.metadata import entry_points

from ddre_cli.runtime.precision import use_float64

POLL_SECONDS = 0.2  # polars makes system calls restart after SIGINT, so a wait without a timeout is uninterruptible
MAX_THREADS = 8  # each holds one fold's working memory
MAX_GPU_JOBS = 4  # each process has a context of its own in the GPU's memory, and they take turns to compute
MIN_PARALLEL_SECONDS = 0.004  # less work does not repay the start of a thread pool
THREAD_NAME_PREFIX = "ddre-worker"


def get_core_count() -> int:
    """Return the number of cores that this process may use, which DDRE_THREADS overrides."""
    return int(os.environ.get("DDRE_THREADS") or os.process_cpu_count() or 1)


def get_default_job_count() -> int:
    """Return the number of processes that may run JAX at once: one for each core, or fewer if they share a GPU."""
    may_use_gpu = os.environ.get("JAX_PLATFORMS") != "cpu" and entry_points(group="jax_plugins")
    return min(get_core_count(), MAX_GPU_JOBS) if may_use_gpu else get_core_count()


def _has_idle_cores() -> bool:
    return get_core_count() > 1 and not threading.current_thread().name.startswith(THREAD_NAME_PREFIX)


def warm_up_in_background(function: Callable[[], object]) -> None:
    """Call `function` on an idle core, if there is one, to compile its programs. A later call reports any error."""
    if _has_idle_cores():
        pool = ThreadPoolExecutor(1, THREAD_NAME_PREFIX)
        pool.submit(use_float64()(function))
        pool.shutdown(wait=False)


def map_in_threads[Item, Output](function: Callable[[Item], Output], items: Iterable[Item]) -> Iterator[Output]:
    """Yield `function` of each of `items` in order, computed in a thread pool. Compiled programs release the GIL."""

    def call_in_float64(item: Item) -> Output:
        with use_float64():
            return function(item)

    pool = ThreadPoolExecutor(min(get_core_count(), MAX_THREADS), THREAD_NAME_PREFIX)
    try:
        futures = deque(pool.submit(call_in_float64, item) for item in items)
        while futures:
            if wait([futures[0]], POLL_SECONDS).done:
                yield futures.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def map_if_slow_in_threads[Item, Output](function: Callable[[Item], Output], items: Sequence[Item]) -> list[Output]:
    """Return `function` of each of `items`, which cost the same. The first is timed, to decide on threads for the rest.

    The first is also where a program is traced, which NumPyro can do in only one thread at a time.
    """
    start_time = time.perf_counter()
    first = function(items[0])
    is_slow = (time.perf_counter() - start_time) * (len(items) - 2) > MIN_PARALLEL_SECONDS
    return [first, *(map_in_threads if is_slow and _has_idle_cores() else map)(function, items[1:])]
