"""References from a run to its input files: a path and a SHA-256 digest in place of the content."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ddre_cli.errors import BadInput
from ddre_cli.paths import compute_digest
from ddre_cli.storage import format_v1

type Digests = Mapping[Path, str | None]  # by absolute path


class InputReference(NamedTuple):
    """The location and digest of one input file."""

    path: str  # absolute, at the time of the run
    relative_path: str  # from the run directory, so that both can be moved together
    digest: str | None


def encode_reference(reference: InputReference) -> dict[str, str | None]:
    """Return the JSON form of `reference`."""
    return dict(zip(format_v1.INPUT_REFERENCE_KEYS, reference, strict=True))


def decode_reference(stored: Mapping[str, Any]) -> InputReference:
    """Return the reference whose JSON form is `stored`."""
    return InputReference(*(stored[key] for key in format_v1.INPUT_REFERENCE_KEYS))


def make_references(digests: Digests, run_directory: Path) -> list[InputReference]:
    """Return the references to store in `run_directory` for the files in `digests`."""
    return [
        InputReference(str(path), os.path.relpath(path, run_directory.resolve()), digest)
        for path, digest in digests.items()
    ]


def locate_inputs(references: Sequence[InputReference], run_directory: Path) -> dict[str, Path]:
    """Map the original path of each of `references` to its current path, preferring one relative to `run_directory`."""
    locations = {}
    for reference in references:
        relocated = Path(os.path.normpath(run_directory.resolve() / reference.relative_path))
        locations[reference.path] = relocated if relocated.exists() else Path(reference.path)
    return locations


def verify_input(path: Path, expected_digest: str | None) -> None:
    """Raise BadInput unless the file at `path` has `expected_digest`."""
    digest = compute_digest(path)
    if digest is None:
        raise BadInput(
            f"{path}: the saved model needs this input file, which is missing. Restore it, or refit the model."
        )
    if digest != expected_digest:
        raise BadInput(
            f"{path}: this input file has changed since the model was fitted. Restore it, or refit the model."
        )
