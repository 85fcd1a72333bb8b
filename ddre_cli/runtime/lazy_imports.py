"""Lazy imports inside a library that does not declare them."""

import importlib
import sys


def import_with_lazy_submodules(package: str) -> None:
    """Import `package` as if each `from` import of its `__init__` were lazy, unless the process has its own filter."""
    if sys.get_lazy_imports_filter():
        return
    mode = sys.get_lazy_imports()
    sys.set_lazy_imports_filter(lambda importer, name, attributes: importer == package and bool(attributes))
    sys.set_lazy_imports("all")
    try:
        importlib.import_module(package)
    finally:
        sys.set_lazy_imports(mode)
        sys.set_lazy_imports_filter(None)
