"""A fitted model on disk: named arrays in safetensors, and a versioned JSON description. Reading one runs no code."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

lazy import numpy as np
lazy from safetensors import SafetensorError
lazy from safetensors import numpy as safetensors_numpy

from ddre_cli.errors import BadInput, DdreError
from ddre_cli.storage import format_v1
from ddre_cli.storage.input_references import (
    Digests,
    decode_reference,
    encode_reference,
    locate_inputs,
    make_references,
)
from ddre_cli.storage.run_directory import read_metrics, read_versioned_json


class SavedModel(NamedTuple):
    """A fitted model in its stored form, which its command's `ModelCodec` decodes."""

    description: dict[str, Any]  # JSON
    arrays: dict[str, Any]
    inputs: Digests = frozendict()  # the files needed to rebuild the target, by their path at fitting time
    locations: Mapping[str, Path] = frozendict()  # the current path of each input, for a model read from disk
    data: Mapping[str, Any] | None = None  # the target's in-memory data, which is never written


def _compute_checksum(description: Mapping[str, Any], array_bytes: bytes) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode() + array_bytes).hexdigest()


def encode_model_files(model: SavedModel, run_directory: Path) -> dict[str, bytes]:
    """Return the content of each file of `model`, by name, to be written to `run_directory`."""
    description = model.description
    if model.inputs:
        references = []
        for reference in make_references(model.inputs, run_directory):
            if location := model.locations.get(reference.path):
                reference = reference._replace(relative_path=os.path.relpath(location, run_directory.resolve()))
            references.append(encode_reference(reference))
        description = description | {format_v1.INPUTS_KEY: references}
    # safetensors writes the underlying buffer, so a transposed array must be copied into C order.
    array_bytes = safetensors_numpy.save({name: np.array(array, order="C") for name, array in model.arrays.items()})
    content = {
        format_v1.VERSION_KEY: format_v1.VERSION,
        format_v1.MODEL_CHECKSUM_KEY: _compute_checksum(description, array_bytes),
        format_v1.MODEL_DESCRIPTION_KEY: description,
    }
    return {
        format_v1.MODEL_ARRAYS_FILE: array_bytes,
        format_v1.MODEL_DESCRIPTION_FILE: json.dumps(content, indent=1).encode(),
    }


@contextmanager
def wrap_model_load_errors() -> Iterator[None]:
    """Report the errors that a malformed saved model causes, such as a missing array, as BadInput."""
    try:
        yield
    except DdreError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise BadInput(
            f"The saved model ({format_v1.MODEL_DESCRIPTION_FILE}) is damaged: {type(error).__name__}: {error}. "
            "Rerun the command that wrote it."
        ) from error


def _migrate_coordinates(description: dict[str, Any], metrics: Mapping[str, Any]) -> None:
    """Add the coordinates key to the `description` of a model that predates it, if `metrics` shows that it needs it."""
    is_legacy = metrics.get("versions", {}).get("ddre") in format_v1.OUTERMOST_SUPPORT_RELEASES
    if is_legacy and description.get(format_v1.ELBO_VARIABLE_SPECS_KEY, ()) is None:
        description.setdefault(format_v1.COORDINATES_KEY, format_v1.OUTERMOST_SUPPORT_COORDINATES)


def read_model(run_directory: Path) -> SavedModel:
    """Return the model saved in `run_directory`, or raise BadInput if its files are missing or fail the checksum."""
    content = read_versioned_json(run_directory / format_v1.MODEL_DESCRIPTION_FILE)
    description = content.get(format_v1.MODEL_DESCRIPTION_KEY, {})
    try:
        array_bytes = (run_directory / format_v1.MODEL_ARRAYS_FILE).read_bytes()
        if content.get(format_v1.MODEL_CHECKSUM_KEY) == _compute_checksum(description, array_bytes):
            with wrap_model_load_errors():
                references = [decode_reference(stored) for stored in description.pop(format_v1.INPUTS_KEY, ())]
                inputs = {Path(reference.path): reference.digest for reference in references}
                locations = locate_inputs(references, run_directory)
                _migrate_coordinates(description, read_metrics(run_directory))
            return SavedModel(description, safetensors_numpy.load(array_bytes), inputs, locations)
    except OSError, SafetensorError:
        pass
    raise BadInput(
        f"{run_directory}: {format_v1.MODEL_ARRAYS_FILE} or {format_v1.MODEL_DESCRIPTION_FILE} is damaged or missing. "
        "Rerun the command that wrote it."
    )
