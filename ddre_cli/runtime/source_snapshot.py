"""The state of ddre's source files when the package was first imported, which `ddre_cli/__init__.py` triggers.

While every file is unchanged since then, the code on disk is the code that this process has imported or will import.
"""

import os
from contextlib import suppress
from functools import cache
from importlib.util import cache_from_source
from pathlib import Path
lazy import hashlib

PACKAGE_DIRECTORY = Path(__file__).parents[1]
NANOSECONDS_PER_SECOND = 10**9


def _get_file_state(path: Path) -> tuple[int, ...] | None:
    """Return what changes when `path` is edited or replaced. Unlike the mtime, the ctime cannot be restored."""
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None


_STATES_AT_IMPORT = frozendict((path, _get_file_state(path)) for path in PACKAGE_DIRECTORY.rglob("*.py"))


def _read_possibly_stale_bytecode(source: Path) -> bytes:
    """Return the bytecode of `source` if it predates an edit in the same second, which Python may not detect."""
    with suppress(OSError):
        bytecode = Path(cache_from_source(os.fspath(source)))
        edit_time = source.stat().st_mtime_ns
        if edit_time - edit_time % NANOSECONDS_PER_SECOND <= bytecode.stat().st_mtime_ns < edit_time:
            return bytecode.read_bytes()
    return b""


@cache
def _hash_sources() -> str:
    digest = hashlib.sha256()
    for path in sorted(_STATES_AT_IMPORT):
        content = path.read_bytes() + _read_possibly_stale_bytecode(path)
        digest.update(f"{path.relative_to(PACKAGE_DIRECTORY)}:{len(content)}:".encode() + content)
    return digest.hexdigest()


def get_source_digest() -> str | None:
    """Return the SHA-256 of ddre's source as imported, or None if it is unreadable or has changed since the import."""
    with suppress(OSError):
        digest = _hash_sources()  # before the comparison, which then also detects an edit during hashing
        if _STATES_AT_IMPORT and all(_get_file_state(path) == state for path, state in _STATES_AT_IMPORT.items()):
            return digest
    return None
