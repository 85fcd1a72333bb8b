"""Process-wide settings: garbage collection, environment variables and the cache directory."""

import gc
import os
import re
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
lazy import logging

lazy import platformdirs

from ddre_cli.runtime.permissions import is_private_directory

CACHE_BYTES = 2**26  # for each part of the cache
GC_THRESHOLD = 1_000_000  # importing and tracing allocate many objects, and create little garbage


@cache
def _create_private_directory(root: str, name: str) -> Path | None:
    with suppress(OSError):  # without a cache a run is only slower
        (directory := Path(root, name).absolute()).mkdir(mode=0o700, parents=True, exist_ok=True)
        if is_private_directory(directory):
            return directory
        logging.getLogger(__name__).info("Fallback: not caching, because another user can write to %s", directory)
    return None


@cache
def _get_default_cache_root() -> str:
    return platformdirs.user_cache_dir("ddre")


def get_cache_directory(name: str, *, is_opt_in: bool = False) -> Path | None:
    """Return the cache's subdirectory `name`, which is private, since its contents are executed.

    With `is_opt_in`, there is none unless DDRE_CACHE is set, as it always is in a process that ddre owns.
    """
    root = os.environ.get("DDRE_CACHE") or (None if is_opt_in else _get_default_cache_root())
    return _create_private_directory(root, name) if root else None


def evict_cache_entries(directory: Path | None, modified_after: float = 0.0) -> None:
    """Delete the least recently used files in `directory` that exceed `CACHE_BYTES`.

    Nothing is scanned unless a file was added after the timestamp `modified_after`.
    """
    with suppress(OSError):  # another process may be deleting them too
        if directory is None or directory.stat().st_mtime < modified_after:
            return
        statuses = {entry: entry.stat() for entry in directory.iterdir()}
        total_bytes = 0
        for entry, status in sorted(statuses.items(), key=lambda item: -max(item[1].st_atime, item[1].st_mtime)):
            total_bytes += status.st_size
            if total_bytes > CACHE_BYTES:
                entry.unlink()


def prepare_process() -> None:
    """Configure a process that ddre owns: the CLI, or a sweep's worker. Call this before JAX is imported."""
    gc.set_threshold(GC_THRESHOLD)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("JAX_CPU_ENABLE_ASYNC_DISPATCH", "0")  # each thread waits for its own results anyway
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ["DDRE_CACHE"] = os.environ.get("DDRE_CACHE") or _get_default_cache_root()
    if directory := get_cache_directory("compiled"):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
        # With a limit, JAX would read every entry whenever it adds one. `evict_cache_entries` enforces it once.
        os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = "-1"
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        _install_damaged_entry_handler(directory)


def _install_damaged_entry_handler(directory: Path) -> None:
    """Delete a truncated cache entry when JAX warns about it: JAX would warn on every run, and never replace it."""
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
        if match := re.match(r"Error \w+ persistent compilation cache entry for '([\w<>.]+)'", str(message)):
            with suppress(OSError):
                for entry in directory.glob(f"{match[1]}-*"):
                    entry.unlink()
        else:
            show_warning(message, *args, **kwargs)  # type: ignore[arg-type]

    warnings.showwarning = handle_warning
