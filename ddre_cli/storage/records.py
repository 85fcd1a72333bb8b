"""Conversion between typed parameters and the named arrays of a saved model.

A record is a NamedTuple whose fields are arrays, tuples of arrays or other records. Its stored names are given by
`stored_as`, so they are independent of its field names.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import count, takewhile
from typing import Any

lazy import numpy as np

_STORED_NAMES: dict[type, Sequence[str]] = {}


def stored_as[Record: type](names: Sequence[str]) -> Callable[[Record], Record]:
    """Return a class decorator that gives each field of a record its stored name.

    Args:
        names: One name per field, in order. A nested record's name is a prefix, which may be empty. A tuple's name
            contains "{}", for the index. A field whose default is None is optional.
    """

    def register_names(record_type: Record) -> Record:
        _STORED_NAMES[record_type] = names
        return record_type

    return register_names


def add_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return `arrays` with each name under `prefix`. An empty prefix changes nothing."""
    return {f"{prefix}/{name}" if prefix else name: array for name, array in arrays.items()}


def select_by_prefix(prefix: str, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return the `arrays` whose names are under `prefix`, without it. This inverts `add_prefix`."""
    start = f"{prefix}/" if prefix else ""
    return {name.removeprefix(start): array for name, array in arrays.items() if name.startswith(start)}


def encode_record(record: Any) -> dict[str, np.ndarray]:
    """Return the arrays of `record` by their stored names."""
    arrays: dict[str, np.ndarray] = {}
    for name, value in zip(_STORED_NAMES[type(record)], record, strict=True):
        if type(value) in _STORED_NAMES:
            arrays |= add_prefix(name, encode_record(value))
        elif isinstance(value, tuple):
            arrays |= {name.format(index): array for index, array in enumerate(value)}
        elif value is not None:
            arrays[name] = value
    return arrays


def decode_record[Record](record_type: type[Record], arrays: Mapping[str, np.ndarray]) -> Record:
    """Return the record of `record_type` that `arrays` holds. Other arrays are ignored.

    Raises:
        KeyError: If a required array is missing.
    """
    fields = {}
    for name, (field, annotation) in zip(_STORED_NAMES[record_type], record_type.__annotations__.items(), strict=True):
        nested_type = next((t for t in (annotation, *getattr(annotation, "__args__", ())) if t in _STORED_NAMES), None)
        is_optional = field in getattr(record_type, "_field_defaults", ())
        if nested_type is not None:
            if (nested := select_by_prefix(name, arrays)) or not is_optional:
                fields[field] = decode_record(nested_type, nested)
        elif "{}" in name:
            names = takewhile(arrays.__contains__, map(name.format, count(1)))
            fields[field] = tuple(arrays[each] for each in (name.format(0), *names))
        elif name in arrays or not is_optional:
            fields[field] = arrays[name]
    return record_type(**fields)
