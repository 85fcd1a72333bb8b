"""Byte streams of files that may be gzipped."""

import gzip
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, cast

_GZIP_SIGNATURE = b"\x1f\x8b"
_COUNT_BLOCK_BYTES = 1 << 22
_SAMPLE_BLOCK_BYTES = 1 << 16


@contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Open `path` as a binary stream, decompressing gzip."""
    with path.open("rb") as file:
        is_gzip = file.read(len(_GZIP_SIGNATURE)) == _GZIP_SIGNATURE
        file.seek(0)
        yield cast(IO[bytes], gzip.GzipFile(fileobj=file)) if is_gzip else file


def count_lines(path: Path, max_count: int) -> int:
    """Return the number of line feeds in `path`. Counting stops soon after it exceeds `max_count`."""
    line_count = 0
    with open_decompressed(path) as file:
        while line_count <= max_count and (block := file.read(_COUNT_BLOCK_BYTES)):
            line_count += block.count(b"\n")
    return line_count


def read_encoding_sample(path: Path) -> bytes:
    """Return the first block of `path` that has a NUL or non-ASCII byte, or an ASCII placeholder if none has."""
    with open_decompressed(path) as file:
        while block := file.read(_SAMPLE_BLOCK_BYTES):
            if b"\0" in block:
                return block
            block += file.readline(_SAMPLE_BLOCK_BYTES)  # ends the block at a character boundary
            if not block.isascii():
                return block
    return b"plain"
