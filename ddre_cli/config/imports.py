"""Static discovery of the modules that a user's Python file imports, without executing it."""

import ast
from collections.abc import Iterator
from pathlib import Path


def _iter_module_paths(file: Path, root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield the base directory and dotted-name components of each import statement in `file`."""
    try:
        tree = ast.parse(file.read_bytes())
    except OSError, SyntaxError, ValueError:  # executing the file reports these with a line number
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((root, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(file.parents):
            base = file.parents[node.level - 1] if node.level else root
            package = node.module.split(".") if node.module else []
            yield from ((base, [*package, alias.name]) for alias in node.names)


def find_imported_files(file: Path) -> list[Path]:
    """Find the source files under `file`'s directory that it imports, transitively.

    Args:
        file: Absolute path of a Python source file.

    Returns:
        The imported files in discovery order, without `file` itself.
    """
    discovered = [file]
    for importer in discovered:  # a work queue: the loop body appends to it
        for path, components in _iter_module_paths(importer, file.parent):
            for component in components:
                path /= component
                candidates = (path / "__init__.py", path.with_suffix(".py"))
                discovered += [source for source in candidates if source not in discovered and source.is_file()]
    return discovered[1:]
