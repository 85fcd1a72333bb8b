"""The key of a compiled program: everything that tracing and compiling it depend on."""

import hashlib
import io
import operator
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, NotImplementedType
from typing import NamedTuple

import jax
from jax.tree_util import PyTreeDef

from ddre_cli.runtime.source_snapshot import get_source_digest

# The libraries whose code or constants can enter a program. SciPy supplies the LAPACK routines.
LIBRARIES = ("jax", "jaxlib", "numpy", "scipy", "ml_dtypes", "opt_einsum", "flax", "optax", "blackjax")
# The packages whose functions and classes the key identifies, through the source digest and the Python version.
IDENTIFIED_PACKAGES = frozenset({"ddre_cli", "builtins", "functools"})
CPU_INFO_FILE = Path("/proc/cpuinfo")
CPU_INFO_FIELDS = re.compile(r"^(?:vendor_id|cpu family|model|model name|flags|Features|CPU \w+)\s*:.*", re.MULTILINE)

# All of JAX's options count but these, so a new option is safe by default. The names are fixed here, because libraries
# that are imported later register more.
_IRRELEVANT_OPTIONS = re.compile(r"jax_log_|_logging_|(compilation|persistent)_cache")
_OPTION_NAMES = tuple(name for name in sorted(jax.config.values) if not _IRRELEVANT_OPTIONS.search(name))
_get_scoped_options = operator.attrgetter(*(name for name in _OPTION_NAMES if hasattr(jax.config, name)))


class CallSignature(NamedTuple):
    """What distinguishes the programs of one function within a process."""

    static_arguments: tuple[Hashable, ...]
    structure: PyTreeDef  # of the other arguments
    leaf_types: tuple[tuple | type, ...]  # (shape, dtype, weak type) of an array, or the type of a scalar
    options: tuple[Hashable, ...]  # JAX's, in the calling thread

    @classmethod
    def describe(cls, static_arguments: tuple[Hashable, ...], structure: PyTreeDef, leaves: list) -> CallSignature:
        """Return the signature of a call with `static_arguments`, and others that flatten to `structure`, `leaves`."""
        leaf_types = tuple(
            (leaf.shape, leaf.dtype, getattr(leaf, "weak_type", False)) if hasattr(leaf, "shape") else type(leaf)
            for leaf in leaves
        )
        return cls(static_arguments, structure, leaf_types, _get_scoped_options(jax.config))


class _IdentifyingPickler(pickle.Pickler):
    """Rejects functions and classes from other packages, since pickle records their names and not their code."""

    def reducer_override(self, value: object) -> NotImplementedType:
        definition = value if isinstance(value, type | FunctionType | BuiltinFunctionType) else type(value)
        if str(definition.__module__).partition(".")[0] not in IDENTIFIED_PACKAGES:
            raise pickle.PicklingError(f"{definition!r} is defined outside ddre")
        return NotImplemented


def _describe_structure(structure: PyTreeDef) -> tuple:
    return structure.node_data(), [_describe_structure(child) for child in structure.children()]


@cache
def _describe_cpu() -> str | None:
    """Return the CPU's model and feature flags, or None if they are unavailable."""
    with suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "darwin":
            return subprocess.check_output(["/usr/sbin/sysctl", "machdep.cpu", "hw.optional"], text=True)
        return "\n".join(sorted(set(CPU_INFO_FIELDS.findall(CPU_INFO_FILE.read_text())))) or None
    return None


@cache
def _describe_backend() -> tuple[str | None, ...]:
    """Return the device, the versions of its plugin and driver, and XLA's flags, which XLA reads only once."""
    device = jax.devices()[0]
    capability = getattr(device, "compute_capability", None)
    return device.platform, device.device_kind, capability, device.client.platform_version, os.environ.get("XLA_FLAGS")


@cache
def _get_installed_version(library: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(library)
    return None


def _get_version(library: str) -> str | None:
    """Return the version of `library` that is imported, or else the one that is installed."""
    return getattr(sys.modules.get(library), "__version__", None) or _get_installed_version(library)


def compute_program_key(function: Callable[..., object], signature: CallSignature) -> str | None:
    """Return a digest that identifies the program of `function` for a call with `signature`.

    Returns:
        None if the program cannot be identified: ddre's source has changed since it was imported, the CPU is unknown,
        or `function` or `signature` holds a closure or anything defined outside ddre, such as a target's density.
    """
    if not function.__module__.startswith("ddre_cli.") or "<" in function.__qualname__:  # <locals> or <lambda>
        return None
    source_digest = get_source_digest()
    cpu = _describe_cpu()
    if source_digest is None or cpu is None:
        return None
    call = io.BytesIO()
    pickler = _IdentifyingPickler(call)
    pickler.fast = True  # no memo, so that equal values give equal bytes
    try:
        pickler.dump((function.__module__, function.__qualname__))
        pickler.dump((signature.static_arguments, _describe_structure(signature.structure)))
    except pickle.PicklingError, TypeError:
        return None
    options = operator.itemgetter(*_OPTION_NAMES)(jax.config.values)
    versions = sys.version, [_get_version(library) for library in LIBRARIES]
    parts = source_digest, cpu, _describe_backend(), versions, _OPTION_NAMES, options, signature.leaf_types
    return hashlib.sha256(repr(parts).encode() + call.getvalue()).hexdigest()
