"""Merging configs, and overriding their keys as `--set` and `--grid` do."""

import re
from collections.abc import Mapping
from typing import Any

from ddre_cli import limits
from ddre_cli.config.yaml_loader import Document
from ddre_cli.errors import BadInput
from ddre_cli.limits import enforce_limit


def merge_documents(base: Mapping[str, Any], patch: Mapping[str, Any]) -> Document:
    """Return `base` updated by `patch`.

    Mappings are merged and lists are replaced. None removes a key, and a different `type` replaces its whole block.
    """
    merged = dict(base) if patch.get("type", base.get("type")) == base.get("type") else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        elif isinstance(value, Mapping):
            merged[key] = merge_documents(merged[key] if isinstance(merged.get(key), Mapping) else {}, value)
        else:
            merged[key] = value
    return merged


def _merge_or_replace(old: Any, new: Any) -> Any:
    return merge_documents(old, new) if isinstance(old, dict) and isinstance(new, dict) else new


def apply_override(document: Document, key: str, value: Any) -> Document:
    """Set one key of a config.

    Args:
        document: The config, which is not modified.
        key: A dotted path. A numeric component indexes a list.
        value: The new value, or None to remove the key.

    Returns:
        The updated config.

    Raises:
        BadInput: If `key` is too deep, or has an invalid list index.
    """

    def build_patch(node: Any, path: list[str]) -> Any:
        if not path:
            return value
        component, *rest = path
        if not isinstance(node, list):
            return {component: build_patch(node.get(component) if isinstance(node, dict) else None, rest)}
        if not component.isdecimal() or int(component) >= len(node):
            raise BadInput(f"{key}: '{component}' is not an index of a list of length {len(node)}. Indices start at 0.")
        return [
            _merge_or_replace(item, build_patch(item, rest)) if index == int(component) else item
            for index, item in enumerate(node)
        ]

    enforce_limit(key.count("."), limits.MAX_CONFIG_DEPTH, "levels of nesting in a key", "Check the key.")
    return merge_documents(document, build_patch(document, key.split(".")))


def apply_overrides(document: Document, overrides: Mapping[str, Any]) -> Document:
    """Return `document` with each dotted key of `overrides` set, in order."""
    for key, value in overrides.items():
        document = apply_override(document, key, value)
    return document


def split_setting(setting: str, option: str) -> tuple[str, str]:
    """Return the key and the unparsed value of a `key=value` `setting`. `option` is the flag that an error names."""
    key, separator, text = setting.partition("=")
    if not separator or not all(key.strip().split(".")):
        raise BadInput(f"{option} {setting}: expected key=value, such as train.steps=500.")
    return key.strip(), text


def split_values(text: str) -> list[str]:
    """Split `text` on the commas that are outside brackets and quotes."""
    values = [""]
    depth = 0
    for token in re.findall(r"\"[^\"]*\"|'[^']*'|.", text, re.DOTALL):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return values
