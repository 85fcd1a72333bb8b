import threading
import time

import pytest

from ddre_cli.runtime import threads


def get_thread_after_delay(item):
    time.sleep(threads.MIN_PARALLEL_SECONDS)
    return item, threading.current_thread()


def test_slow_items_after_the_first_run_in_threads_and_keep_their_order(monkeypatch):
    monkeypatch.setenv("DDRE_THREADS", "2")
    items, (first, *others) = zip(*threads.map_if_slow_in_threads(get_thread_after_delay, range(6)))
    assert items == tuple(range(6))
    assert first is threading.current_thread()
    assert first not in others


def test_worker_starts_no_threads_of_its_own(monkeypatch):
    monkeypatch.setenv("DDRE_THREADS", "2")
    (results,) = threads.map_in_threads(
        lambda items: threads.map_if_slow_in_threads(get_thread_after_delay, items), [range(6)]
    )
    assert len({thread for _, thread in results}) == 1


@pytest.mark.parametrize(
    ("plugins", "platforms", "expected"), [([], "", 16), (["cuda"], "cpu", 16), (["cuda"], "", threads.MAX_GPU_JOBS)]
)
def test_few_jobs_share_a_gpu(monkeypatch, plugins, platforms, expected):
    monkeypatch.setenv("DDRE_THREADS", "16")
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    monkeypatch.setattr(threads, "entry_points", lambda group: plugins)
    assert threads.get_default_job_count() == expected


def test_warm_up_does_not_block_the_caller(monkeypatch):
    monkeypatch.setenv("DDRE_THREADS", "2")
    barrier = threading.Barrier(2, timeout=30)
    threads.warm_up_in_background(barrier.wait)
    assert barrier.wait() in (0, 1)
