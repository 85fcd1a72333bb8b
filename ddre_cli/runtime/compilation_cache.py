"""`jax.jit` for ddre's own programs, with an on-disk cache that skips tracing as well as compiling.

JAX's cache is keyed by the traced program, so every run would still trace each one: a third of a short run's time.
A program that holds none of the user's code can be identified without tracing, as `cache_key` does.
"""

import hashlib
import logging
import os
import pickle
import tempfile
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

from ddre_cli.runtime.cache_key import CallSignature, compute_program_key
from ddre_cli.runtime.permissions import is_private, is_private_directory
from ddre_cli.runtime.process import evict_cache_entries, get_cache_directory

PROGRAM_SUFFIX = ".program"
CHECKSUM_BYTES = hashlib.sha256().digest_size

logger = logging.getLogger(__name__)


@cache
def _load_lapack() -> None:
    """Lower a factorization, which binds the LAPACK routines that a deserialized program expects to find."""
    jax.jit(jax.lax.linalg.cholesky).lower(np.ones((1, 1), np.float32))


def _read_program(path: Path) -> Callable[..., Any] | None:
    """Return the program at `path`, or None if it is missing, is corrupt, or another user could have written it."""
    try:
        with path.open("rb") as file:
            if not (is_private(os.fstat(file.fileno())) and is_private_directory(path.parent)):
                logger.info("Fallback: compiling, because another user can write to %s", path)
                return None
            checksum = file.read(CHECKSUM_BYTES)
            content = file.read()
    except OSError:
        return None
    if hashlib.sha256(content).digest() != checksum:
        logger.info("Fallback: compiling, because %s is corrupt", path)
        return None
    if b"lapack" in content:
        _load_lapack()
    with suppress(OSError):
        os.utime(path)  # for the eviction order
    payload, input_structure, output_structure = pickle.loads(content)
    return serialize_executable.deserialize_and_load(
        payload, input_structure, output_structure, None, jax.devices()[:1]
    )


def _write_program(path: Path, program: jax.stages.Compiled) -> None:
    content = pickle.dumps(serialize_executable.serialize(program))
    with suppress(OSError), tempfile.NamedTemporaryFile(dir=path.parent, delete_on_close=False) as file:
        file.write(hashlib.sha256(content).digest() + content)
        file.close()
        Path(file.name).replace(path)
        evict_cache_entries(path.parent)


class CachedJit:
    """A compiled function whose programs are stored in the cache directory. It is `jax.jit` where they cannot be.

    Args:
        function: A pure function, called with positional arguments only.
        static: The number of leading arguments that are fixed at compile time. They must be hashable.
    """

    def __init__(self, function: Callable[..., Any], static: int = 0) -> None:
        self._function = function
        self._static_count = static
        self._jitted = jax.jit(function, static_argnums=range(static))
        self._programs: dict[CallSignature, Callable[..., Any]] = {}
        self._lock = threading.Lock()

    def _compile_program(self, signature: CallSignature, arguments: tuple) -> jax.stages.Compiled:
        def call_function(*arguments: Any) -> Any:
            return self._function(*signature.static_arguments, *arguments)

        # A program that JAX reads from its own cache cannot be serialized again. A unique name is never found there.
        call_function.__name__ = f"{self._function.__name__}_{uuid.uuid4().hex}"
        return jax.jit(call_function).lower(*arguments).compile()

    def _load_or_compile(self, directory: Path, signature: CallSignature, arguments: tuple) -> Callable[..., Any]:
        key = compute_program_key(self._function, signature)
        # A stored program is always compiled, and always loaded onto the first device.
        if key is None or jax.config.jax_disable_jit or jax.config.jax_default_device is not None:
            return partial(self._jitted, *signature.static_arguments)
        path = directory / f"{key}{PROGRAM_SUFFIX}"
        if (program := _read_program(path)) is not None:
            return program
        program = self._compile_program(signature, arguments)
        # Tracing imports lazy modules, which may have been edited or upgraded since `key` was computed.
        if compute_program_key(self._function, signature) == key:
            _write_program(path, program)
        return program

    def __call__(self, *arguments: Any) -> Any:
        """Return the function's result for `arguments`."""
        dynamic_arguments = arguments[self._static_count :]
        leaves, structure = jax.tree.flatten(dynamic_arguments)
        directory = get_cache_directory("programs")
        if directory is None or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return self._jitted(*arguments)
        signature = CallSignature.describe(arguments[: self._static_count], structure, leaves)
        if (program := self._programs.get(signature)) is None:
            with self._lock:
                program = self._programs.get(signature) or self._load_or_compile(
                    directory, signature, dynamic_arguments
                )
                self._programs[signature] = program
        return program(*dynamic_arguments)
