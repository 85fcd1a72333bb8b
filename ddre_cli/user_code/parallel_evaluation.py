"""Evaluation of a user's Python function at many points, in worker processes once that is worth their startup."""

import logging
import math
import os
import pickle
import time
import warnings
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, wait
from typing import Any

import numpy as np
from jaxtyping import Float
lazy from joblib.externals import loky

from ddre_cli.config.validation import FunctionReference
from ddre_cli.errors import RunFailed
from ddre_cli.runtime.threads import POLL_SECONDS, get_core_count
from ddre_cli.user_code.loader import load_function, register_cleanup, track_user_code, wrap_user_errors

logger = logging.getLogger(__name__)

type PointFunction = Callable[[np.ndarray], Any]

MAX_SERIAL_SECONDS = 0.5  # of evaluation before workers start, which takes about as long
MIN_CHUNK_SECONDS = 0.002  # several times the cost of sending a chunk to a worker
WORKER_IDLE_SECONDS = 60  # after which a worker exits, as it must if its parent was killed
WORKER_ENVIRONMENT = frozendict(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", JAX_ENABLE_X64="1", JAX_PLATFORMS="cpu")

_worker_state: dict[str, Any] = {}


def _evaluate_serially(function: PointFunction, location: object, points: Float[np.ndarray, "n d"]) -> np.ndarray:
    """Return `function` at each of `points`, with NaN where it raises a numerical error, as `math.log(-1)` does."""
    values = np.full(len(points), np.nan)
    with wrap_user_errors(location), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        for index, point in enumerate(points):
            try:
                value = function(point.copy())
            except ArithmeticError, ValueError:
                continue
            values[index] = np.asarray(value, float).item()
    return values


def _initialize_worker(source: FunctionReference | PointFunction) -> None:
    os.dup2(2, 1)  # what the function prints must not reach the parent's standard output
    _worker_state["tracking"] = tracking = track_user_code()
    tracking.__enter__()  # for the life of the process
    _worker_state["function"] = load_function(source) if isinstance(source, FunctionReference) else source


def _evaluate_in_worker(location: str, points: Float[np.ndarray, "n d"]) -> np.ndarray:
    return _evaluate_serially(_worker_state["function"], location, points)


class ParallelEvaluator:
    """Evaluates a function at each row of an array. The results do not depend on the number of processes.

    Workers run only inside a `track_user_code` block, at whose end they are stopped.

    Args:
        function: Maps a vector to one number.
        location: The function's reference, from which a worker loads it; or its name, in which case it is pickled.
    """

    def __init__(self, function: PointFunction, location: object) -> None:
        self._function = function
        self._location = location
        self._worker_count = get_core_count() - 1  # this process takes a share too
        self._executor: Any = None
        self._startup: Future | None = None
        self._seconds = 0.0
        self._point_count = 0

    def _evaluate_locally(self, points: Float[np.ndarray, "n d"]) -> np.ndarray:
        start_time = time.perf_counter()
        values = _evaluate_serially(self._function, self._location, points)
        self._seconds += time.perf_counter() - start_time
        self._point_count += len(points)
        return values

    def _stop_workers(self) -> None:
        if self._executor:
            self._executor.shutdown(kill_workers=True)
        self._executor = self._startup = None

    def _start_workers(self) -> None:
        if not register_cleanup(self._stop_workers):
            return
        source = self._location if isinstance(self._location, FunctionReference) else self._function
        logger.info("Starting %d worker processes for %s", self._worker_count, self._location)
        self._executor = loky.ProcessPoolExecutor(
            self._worker_count,
            timeout=WORKER_IDLE_SECONDS,
            initializer=_initialize_worker,
            initargs=(source,),
            env=dict(WORKER_ENVIRONMENT),
        )
        try:
            self._startup = self._executor.submit(os.getpid)
        except (pickle.PicklingError, TypeError) as error:
            logger.info("Fallback: %s runs in one process, because it cannot be pickled: %s", self._location, error)

    def _count_chunks(self, point_count: int) -> int:
        """Return the number of processes to use. Workers are left out while they start, or if they failed to."""
        if self._executor is None and self._worker_count and self._seconds > MAX_SERIAL_SECONDS:
            self._start_workers()
        if not (self._startup and self._startup.done()):
            return 1
        if error := self._startup.exception():
            logger.info("Fallback: %s runs in one process, because a worker failed to start: %s", self._location, error)
            self._startup = None
            return 1
        seconds = point_count * self._seconds / self._point_count
        return max(min(math.ceil(seconds / MIN_CHUNK_SECONDS), self._worker_count + 1, point_count), 1)

    def __call__(self, points: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " n"]:
        """Return the function's value at each of `points`, with NaN where it raises a numerical error.

        Raises:
            BadInput: If it raises another exception.
            RunFailed: If a worker process dies.
        """
        local_chunk, *chunks = np.array_split(points, self._count_chunks(len(points)))
        try:
            futures = [self._executor.submit(_evaluate_in_worker, str(self._location), chunk) for chunk in chunks]
            local_values = self._evaluate_locally(local_chunk)
            while wait(futures, POLL_SECONDS).not_done:
                pass
            return np.concatenate([local_values, *(future.result() for future in futures)])
        except BrokenExecutor:
            raise RunFailed(
                f"{self._location}: a worker process died while evaluating the function. "
                "Set DDRE_THREADS=1 to run it in one process."
            ) from None
