"""Input paths and their digests: regular files, pipes, which can be read only once, and Parquet directories."""

import hashlib
import io
import os
import stat
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

from ddre_cli import limits
from ddre_cli.limits import enforce_limit

PIPE_READ_BYTES = 1 << 22


class BufferedPipe(Path):
    """The path of a pipe together with its content. It can be opened repeatedly, and pickled for a worker."""

    content: bytes = b""

    def open(self, *arguments: Any, **options: Any) -> IO[bytes]:  # type: ignore[override]
        """Return a new binary stream over the content."""
        return io.BytesIO(self.content)

    def __reduce__(self) -> tuple[Any, ...]:
        return BufferedPipe, (str(self),), (None, {"content": self.content})


def is_pipe(path: Path) -> bool:
    """Return whether `path` is a FIFO, or a descriptor of a deleted file, as a shell's here-document is."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError, ValueError:
        return False
    return stat.S_ISFIFO(status.st_mode) or (stat.S_ISREG(status.st_mode) and not status.st_nlink)


def buffer_pipe(path: Path) -> Path:
    """Return a `BufferedPipe` if `path` is a pipe that has not been read, and otherwise `path`.

    Raises:
        BadInput: If the pipe delivers more than `limits.MAX_PIPE_BYTES`.
    """
    if isinstance(path, BufferedPipe) or not is_pipe(path):
        return path
    buffer = io.BytesIO()
    with path.open("rb") as file:
        while block := file.read(PIPE_READ_BYTES):
            buffer.write(block)
            enforce_limit(
                buffer.tell(), limits.MAX_PIPE_BYTES, f"{path}: bytes from a pipe", "Save the table to a file."
            )
    pipe = BufferedPipe(path.absolute())
    pipe.content = buffer.getvalue()
    return pipe


def list_parquet_parts(directory: Path) -> list[Path]:
    """Return the Parquet files under `directory` in path order, without hidden files and metadata."""
    return sorted(
        path
        for path in directory.rglob("*")
        if path.suffix.lower() in (".parquet", ".pq")
        and path.is_file()
        and not any(part.startswith(("_", ".")) for part in path.relative_to(directory).parts)
    )


@lru_cache(1024)
def _hash_file(path: Path, stat_key: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_digest(path: Path) -> str | None:
    """Return the SHA-256 of a regular file, a `BufferedPipe` or a Parquet directory, and None for any other `path`."""
    if isinstance(path, BufferedPipe):
        return hashlib.sha256(path.content).hexdigest()
    try:
        status = path.stat()
        if path.is_file():
            return _hash_file(path, (status.st_ino, status.st_size, status.st_ctime_ns))
        # The relative paths hold the partition values.
        parts = [(part.relative_to(path).as_posix(), compute_digest(part)) for part in list_parquet_parts(path)]
    except OSError:
        return None
    return hashlib.sha256(repr(parts).encode()).hexdigest() if parts else None
