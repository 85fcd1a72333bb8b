"""Typed descriptions of fixed supports, and their JSON form. With them, a saved q is sampled without its target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ddre_cli.storage import format_v1


@dataclass(frozen=True)
class NamedSpec:
    """A NumPyro constraint that has no parameters."""

    name: str  # one of `format_v1.CONSTRAINT_NAMES`


@dataclass(frozen=True, eq=False)
class IntervalSpec:
    """Finite elementwise bounds, which broadcast to the variable's shape. None is no bound."""

    lower: np.ndarray | None
    upper: np.ndarray | None


@dataclass(frozen=True)
class IncreasingSpec:
    """Increasing vectors whose elements satisfy `element`."""

    element: ConstraintSpec


type ConstraintSpec = NamedSpec | IntervalSpec | IncreasingSpec

REAL_LINE = NamedSpec("real")


@dataclass(frozen=True)
class VariableSpec:
    """A continuous variable: the shape of its unconstrained coordinates, and the support that they map onto."""

    shape: tuple[int, ...]
    support: ConstraintSpec


def _encode_constraint_spec(spec: ConstraintSpec) -> dict[str, Any]:
    match spec:
        case NamedSpec(name):
            return {format_v1.NAMED_CONSTRAINT_KEY: name}
        case IncreasingSpec(element):
            return {format_v1.INCREASING_CONSTRAINT_KEY: _encode_constraint_spec(element)}
        case IntervalSpec(lower, upper):
            bounds = zip(format_v1.BOUND_KEYS, (lower, upper))
            return {key: bound.tolist() for key, bound in bounds if bound is not None}


def _decode_constraint_spec(document: Mapping[str, Any]) -> ConstraintSpec:
    if format_v1.INCREASING_CONSTRAINT_KEY in document:
        return IncreasingSpec(_decode_constraint_spec(document[format_v1.INCREASING_CONSTRAINT_KEY]))
    if format_v1.NAMED_CONSTRAINT_KEY in document:
        if (name := document[format_v1.NAMED_CONSTRAINT_KEY]) not in format_v1.CONSTRAINT_NAMES:
            raise ValueError(f"unknown constraint {name!r}")
        return NamedSpec(name)
    return IntervalSpec(*(np.asarray(document[key]) if key in document else None for key in format_v1.BOUND_KEYS))


def encode_variable_specs(specs: Sequence[VariableSpec] | None) -> list[dict[str, Any]] | None:
    """Return `specs` as JSON values. None, for variables that only the target can decode, stays None."""
    if specs is None:
        return None
    return [
        {
            format_v1.VARIABLE_SHAPE_KEY: list(spec.shape),
            format_v1.VARIABLE_SUPPORT_KEY: _encode_constraint_spec(spec.support),
        }
        for spec in specs
    ]


def decode_variable_specs(documents: Sequence[Mapping[str, Any]]) -> list[VariableSpec]:
    """Return the specs that `encode_variable_specs` stored as `documents`.

    Raises:
        KeyError: If a required key is missing.
        ValueError: If a constraint's name is unknown.
    """
    return [
        VariableSpec(
            tuple(document[format_v1.VARIABLE_SHAPE_KEY]),
            _decode_constraint_spec(document[format_v1.VARIABLE_SUPPORT_KEY]),
        )
        for document in documents
    ]
