"""Serialization of a user's in-memory function for another process."""

import io
import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

lazy import cloudpickle


class PickledFunction(NamedTuple):
    """A function, and the `sys.path` on which the modules that it refers to are found."""

    content: bytes
    import_paths: tuple[str, ...]

    def load_function(self) -> Callable[..., Any]:
        """Replace this process's `sys.path`, and return the function."""
        sys.path[:] = self.import_paths
        return cloudpickle.loads(self.content)


def _is_importable(module: ModuleType) -> bool:
    """Return whether a new process finds `module` by its name, as it doesn't if that was loaded from a path."""
    name = module.__name__.partition(".")[0]
    loaded = getattr(sys.modules.get(name), "__spec__", None)
    found = next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)
    return found is not None and (loaded is None or found.origin == loaded.origin)


def pickle_function(function: Callable[..., Any]) -> PickledFunction:
    """Pickle `function`, with the code of any module that another process could not import."""
    checked_names = cloudpickle.list_registry_pickle_by_value()

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: Any) -> Any:
            owner = sys.modules.get(value.__module__) if isinstance(value, FunctionType | type) else value
            if isinstance(owner, ModuleType) and owner.__name__ in sys.modules and owner.__name__ not in checked_names:
                checked_names.add(owner.__name__)
                if not _is_importable(owner):
                    cloudpickle.register_pickle_by_value(owner)
                    registrations.callback(cloudpickle.unregister_pickle_by_value, owner)
            return super().reducer_override(value)

    with ExitStack() as registrations:
        Pickler(file := io.BytesIO()).dump(function)
    return PickledFunction(file.getvalue(), tuple(sys.path))
