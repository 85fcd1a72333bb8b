"""Isolation of the modules that user code imports, and a record of the files that it reads.

An `ImportScope` owns the user modules of one loaded function. They are in `sys.modules` only while the scope is
installed, so no later trial or API call sees them. Installed libraries are imported once per process, as usual.
"""

import importlib
import importlib.util
import os
import sys
import sysconfig
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from ddre_cli.paths import compute_digest

# ddre shares state with these, so they are never imported twice, even from an editable install.
SHARED_PACKAGES = frozenset({"__main__", "ddre_cli", "jax", "jaxlib", "numpyro"})
PSEUDO_FILESYSTEMS = ("/dev", "/proc", "/sys")
CACHE_VARIABLES = ("DDRE_CACHE", "JAX_COMPILATION_CACHE_DIR")

_lock = threading.RLock()  # sys.modules, sys.path and sys.meta_path are global to the process
_installed_scopes: list[ImportScope] = []


def _find_library_directories() -> list[Path]:
    """Return the directories of the standard library, installed distributions, caches and pseudo-filesystems."""
    directories = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    directories += [entry for entry in sys.path if any(Path(entry).glob("*.dist-info"))]
    directories += filter(None, map(os.environ.get, CACHE_VARIABLES))
    return [Path(directory).resolve() for directory in (*directories, *PSEUDO_FILESYSTEMS)]


def _audit_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and _installed_scopes:
        path, _, flags = arguments
        if not isinstance(path, int):  # a file descriptor
            _installed_scopes[-1].record_open(Path(os.fsdecode(path)), flags)


@cache
def _add_audit_hook() -> None:
    """Add the hook once, since audit hooks cannot be removed."""
    sys.addaudithook(_audit_open)


class _UncachedLoader(SourceFileLoader):
    """Compiles the source on each import. A bytecode cache misses a same-size edit made within one second."""

    def __init__(self, name: str, path: str, scope: ImportScope) -> None:
        super().__init__(name, path)
        self.scope = scope

    def get_code(self, fullname: str) -> CodeType:
        self.scope.source_files.add(self.path)
        self.scope.record_input(Path(self.path).resolve())
        return self.source_to_code(self.get_data(self.path), self.path)


class ImportScope:
    """The import state of one user file. While installed, it is the first finder on `sys.meta_path`.

    Args:
        directory: The directory of the user's file, which is searched for modules.
        input_digests: Receives the digest of each user module, and of each file that user code opens for reading.
    """

    def __init__(self, directory: Path, input_digests: dict[Path, str | None]) -> None:
        self.directory = directory
        self.input_digests = input_digests
        self.source_files: set[str] = set()
        self._written_files: set[Path] = set()
        self._library_directories = _find_library_directories()
        self._search_path = [str(directory), *sys.path]
        self._module_names: set[str] = set()
        self._modules: dict[str, ModuleType] = {}

    @property
    def is_installed(self) -> bool:
        """Whether an `install` context of this scope is active."""
        return self in _installed_scopes

    def _is_library_path(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._library_directories))

    def _is_user_module(self, spec: ModuleSpec | None) -> bool:
        """Whether `spec` is for user source or a user namespace package. Extension modules cannot be reimported."""
        if spec is None or spec.name.partition(".")[0] in SHARED_PACKAGES:
            return False
        locations = [spec.origin] if spec.has_location and spec.origin else spec.submodule_search_locations or ()
        is_user_location = any(not self._is_library_path(Path(location).resolve()) for location in locations)
        return is_user_location and not isinstance(spec.loader, ExtensionFileLoader)

    def _is_called_from_user_code(self) -> bool:
        """Whether user code is on the call stack, with no library being imported in between."""
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_filename not in self.source_files:
            if frame.f_code.co_name == "<module>":
                return False
            frame = frame.f_back
        return frame is not None

    def record_input(self, path: Path) -> None:
        """Add the digest of the file at `path` to `input_digests`, unless it is there."""
        if path not in self.input_digests:
            self.input_digests[path] = None  # hashing opens the file, which reenters the audit hook
            self.input_digests[path] = compute_digest(path)

    def record_open(self, path: Path, flags: int) -> None:
        """Record `path` as an input if user code is opening it, with `flags`, to read what it did not write."""
        if not self._is_called_from_user_code():
            return
        if path.suffix == ".pyc":  # an import that bypassed `find_spec`: the input is its source
            with suppress(ValueError):
                path = Path(importlib.util.source_from_cache(str(path)))
        path = path.resolve()
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_CREAT):
            self._written_files.add(path)
        elif path not in self._written_files and not self._is_library_path(path) and path.is_file():
            self.record_input(path)

    def adopt_spec(self, spec: ModuleSpec) -> ModuleSpec:
        """Make the module of `spec` private to this scope, and return `spec`."""
        self._module_names.add(spec.name)
        if type(spec.loader) is SourceFileLoader:
            spec.loader = _UncachedLoader(spec.name, spec.loader.path, self)
        return spec

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Delegate to the other finders, and adopt the result if it is a user module. It never shadows a library.

        Args:
            name: The module's full name.
            path: The search path of its parent package, or None for a top-level module.
            target: The module that is being reloaded, if any.

        Returns:
            The module's spec, or None if no finder has one.
        """
        finders = (finder for finder in sys.meta_path if not isinstance(finder, ImportScope))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None or not self._is_user_module(spec):
            return spec
        other_entries = [entry for entry in sys.path if entry != str(self.directory)]
        shadowed_spec = PathFinder.find_spec(name, other_entries) if path is None else None
        if shadowed_spec and shadowed_spec.has_location and not self._is_user_module(shadowed_spec):
            return shadowed_spec
        return self.adopt_spec(spec) if self._is_called_from_user_code() else spec

    def _find_conflicting_modules(self) -> list[str]:
        """Return the names of the caller's own imported modules that `directory` or this scope also provides."""
        provided_names = {entry.name.removesuffix(".py") for entry in self.directory.glob("*")} | self._module_names
        return [
            name
            for name, module in list(sys.modules.items())
            if name.partition(".")[0] in provided_names and self._is_user_module(getattr(module, "__spec__", None))
        ]

    @contextmanager
    def install(self) -> Iterator[None]:
        """Swap this scope's modules and search path into `sys`, and restore the caller's on exit."""
        with _lock:
            _add_audit_hook()
            importlib.invalidate_caches()
            caller_modules = _pop_modules(self._find_conflicting_modules())
            caller_path = sys.path[:]
            sys.modules.update(self._modules)
            sys.path[:] = self._search_path
            sys.meta_path.insert(0, self)
            _installed_scopes.append(self)
            try:
                yield
            finally:
                _installed_scopes.remove(self)
                sys.meta_path.remove(self)
                self._search_path = sys.path[:]
                self._modules = _pop_modules(self._module_names)
                sys.path[:] = caller_path
                sys.modules.update(caller_modules)


def _pop_modules(names: Iterable[str]) -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in names if name in sys.modules}
