"""Locating config files, and parsing them as strict YAML 1.2."""

import re
from importlib import resources
from pathlib import Path
from typing import Any, ClassVar

import yaml

from ddre_cli import limits
from ddre_cli.errors import BadInput, format_suggestion
from ddre_cli.limits import enforce_limit
from ddre_cli.string_utils import detect_encoding

type Document = dict[str, Any]

CASE_INSENSITIVE_KEYS = ("type", "method", "family", "contrast")  # their values are converted to lower case


class LocatedString(str):
    """A string with the directories that it is resolved against if it is used as a path."""

    directories: tuple[Path, ...] = ()


class _Loader(yaml.CSafeLoader):
    """YAML 1.2's plain scalars: `1e-3` is a number, `no` is text and `010` is ten."""

    yaml_implicit_resolvers: ClassVar[dict] = {}  # type: ignore[misc]
    directories: tuple[Path, ...] = ()

    def construct_located_string(self, node: Any) -> LocatedString:
        text = LocatedString(self.construct_scalar(node))
        text.directories = self.directories
        return text


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9]+(?:_[0-9]{3})*",
    "float": r"[-+]?(?:\.[0-9]+|[0-9]+(?:\.[0-9]*)?)(?:[eE][-+]?[0-9]+)?|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda loader, node: int(node.value))
_Loader.add_constructor("tag:yaml.org,2002:str", _Loader.construct_located_string)


def _check_events(text: str) -> None:
    """Refuse text that is too deep or too long, before anything is built from it."""
    depth = 0
    value_count = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        value_count += isinstance(event, yaml.NodeEvent)
        enforce_limit(depth, limits.MAX_CONFIG_DEPTH, "levels of nesting", "Flatten the config.")
        enforce_limit(value_count, limits.MAX_CONFIG_VALUES, "values", "Put data in a table.")


def _check_nodes(node: yaml.Node, depth: int, sizes: dict[int, int]) -> int:
    """Reject duplicate keys and excessive alias expansion, tag every key as a string, and return the expanded size."""
    enforce_limit(
        depth, limits.MAX_CONFIG_DEPTH, "levels of nesting", "Flatten the config, and remove recursive aliases."
    )
    if id(node) not in sizes:
        children = node.value if isinstance(node, yaml.SequenceNode) else []
        if isinstance(node, yaml.MappingNode):
            seen_keys = set()
            for key, child in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise BadInput(f"line {line}: a key must be a plain name.")
                if key.value in seen_keys:
                    raise BadInput(f"line {line}: the key '{key.value}' is given twice. Keep one.")
                seen_keys.add(key.value)
                key.tag = key.tag if key.value == "<<" else "tag:yaml.org,2002:str"
                if key.value in CASE_INSENSITIVE_KEYS and isinstance(child.value, str) and child.value.isidentifier():
                    child.value = child.value.lower()
                children.append(child)
        sizes[id(node)] = 1 + sum(_check_nodes(child, depth + 1, sizes) for child in children)
        enforce_limit(
            sizes[id(node)], limits.MAX_CONFIG_VALUES, "values, with aliases expanded", "Put data in a table."
        )
    return sizes[id(node)]


def parse_yaml(text: str, source: object, *directories: Path) -> Any:
    """Parse one YAML document.

    Args:
        text: The document.
        source: Its name in an error message.
        *directories: The directories, in order, against which a path in the document is resolved.

    Returns:
        The parsed value, whose strings are `LocatedString`s.

    Raises:
        BadInput: If `text` is invalid, or exceeds a limit.
    """
    try:
        _check_events(text)
        loader = _Loader(text)
        loader.directories = directories
        if (node := loader.get_single_node()) is None:
            return None
        _check_nodes(node, 0, {})
        return loader.construct_document(node)
    except BadInput as error:
        raise BadInput(f"{source}: {error}") from None
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        advice = "Indent with spaces, and put expressions in quotes (single quotes for a path with backslashes)."
        raise BadInput(f"{source}: {line}not valid YAML ({error.problem}). {advice}") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, TypeError) as error:  # explicit tags raise these
        raise BadInput(f"{source}: not valid YAML ({error}).") from None


def read_config(path: Path) -> Document:
    """Return the unvalidated config in the YAML file at `path`."""
    try:
        with path.open("rb") as file:
            data = file.read(limits.MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path}: can't be read ({error.strerror}).") from None
    enforce_limit(
        len(data), limits.MAX_CONFIG_BYTES, f"{path}: bytes", "Put data in a table, and name it under 'data'."
    )
    document = parse_yaml(
        data.decode(detect_encoding(data, path), "replace").replace("\xa0", " "), path, path.absolute().parent
    )
    if not isinstance(document, dict):
        raise BadInput(f"{path}: a config is a mapping of keys to values. See `ddre examples gauss`.")
    return document


def list_examples(suffix: str = ".yaml") -> dict[str, Path]:
    """Return the bundled files whose names end in `suffix`, by name."""
    files = resources.files("ddre_cli.examples").iterdir()
    return dict(
        sorted((file.name, Path(str(file))) for file in files if file.name.endswith(suffix) and file.name[0] != "_")
    )


def find_config(name: Path, *, allow_bundled: bool = True) -> Path:
    """Resolve the value of `--config`.

    Args:
        name: A path, or a bare name to look up in ./configs/ and then among the bundled examples.
        allow_bundled: Whether `name` may resolve to a bundled example.

    Returns:
        The path of the config.

    Raises:
        BadInput: If there is no such config.
    """
    if name.exists():
        return name
    if len(name.parts) == 1:
        for file_name in (name.name, f"{name.name}.yaml"):
            if (local := Path("configs", file_name)).is_file():
                return local
            if file_name in list_examples():
                if allow_bundled:
                    return list_examples()[file_name]
                raise BadInput(f"{name}: no such file. With --check, a bundled example is never used in its place.")
    local_names = [path.name for directory in (name.parent, Path("configs")) for path in directory.glob("*.y*ml")]
    raise BadInput(f"{name}: no such config file. {format_suggestion(name.name, [*local_names, *list_examples()])}")
