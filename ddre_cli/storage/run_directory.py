"""Atomic writing of a run directory: it is either complete or detectably incomplete, and user files are never lost.

A hidden manifest records which run the directory holds, and the digests of the files that ddre wrote and of the files
that user code read. New files are staged inside the directory and renamed under a lock, with metrics.json last.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

lazy import filelock

from ddre_cli.errors import BadInput, make_write_error
from ddre_cli.paths import compute_digest
from ddre_cli.storage import format_v1
from ddre_cli.storage.format_v1 import CONFIG_FILE, LOCK_FILE, MANIFEST_FILE, METRICS_FILE
from ddre_cli.storage.input_references import (
    Digests,
    InputReference,
    decode_reference,
    encode_reference,
    locate_inputs,
    make_references,
)
from ddre_cli.string_utils import make_slug

IGNORED_FILE_NAMES = (".DS_Store", "Thumbs.db", ".ipynb_checkpoints")  # created by file browsers
IDENTITY_PREFIX_LENGTH = 10  # in the name of a default directory


class Manifest(NamedTuple):
    """What ddre wrote to a directory. The defaults describe a directory without a readable manifest."""

    identity: str | None = None
    names: Collection[str] = ()  # the listed files and trial directories that exist
    digests: Mapping[str, str] | None = None  # by file name; None in a manifest from version 0.2.0
    inputs: Sequence[InputReference] = ()


def get_default_directory(name: str, identity: str) -> Path:
    """Return the output directory for the config called `name`, whose digest is `identity`."""
    return Path("results", f"{make_slug(name)}-{identity[:IDENTITY_PREFIX_LENGTH]}")


def _read_manifest(directory: Path) -> Manifest:
    try:
        stored = json.loads((directory / MANIFEST_FILE).read_bytes())
        existing_names = {path.name for path in directory.iterdir()}  # so that no name can point outside the directory
        has_digests = format_v1.MANIFEST_DIGESTS_KEY in stored
        return Manifest(
            identity=stored[format_v1.MANIFEST_IDENTITY_KEY],
            names=existing_names & set(stored[format_v1.MANIFEST_NAMES_KEY]),
            digests=dict(stored[format_v1.MANIFEST_DIGESTS_KEY]) if has_digests else None,
            inputs=[decode_reference(reference) for reference in stored.get(format_v1.INPUTS_KEY, ())],
        )
    except OSError, ValueError, KeyError, TypeError:
        return Manifest()


def _encode_manifest(manifest: Manifest) -> bytes:
    stored = {
        format_v1.MANIFEST_IDENTITY_KEY: manifest.identity,
        format_v1.MANIFEST_NAMES_KEY: sorted(manifest.names),
        format_v1.MANIFEST_DIGESTS_KEY: manifest.digests,
        format_v1.INPUTS_KEY: [encode_reference(reference) for reference in manifest.inputs],
    }
    return json.dumps(stored).encode()


def is_complete_run(directory: Path, identity: str, source_files: Collection[Path] = ()) -> bool:
    """Check whether a run can be reused.

    Args:
        directory: The run directory.
        identity: The identity that the run must have.
        source_files: Files that the run must have executed, since a copy in another directory may read other files.

    Returns:
        Whether the run is complete and undamaged, and no file that its user code read has changed.
    """
    manifest = _read_manifest(directory)
    if manifest.identity != identity or not manifest.digests or METRICS_FILE not in manifest.digests:
        return False
    locations = locate_inputs(manifest.inputs, directory)
    output_digests = {directory / name: digest for name, digest in manifest.digests.items()}
    input_digests = {locations[reference.path]: reference.digest for reference in manifest.inputs}
    is_unchanged = all(compute_digest(path) == digest for path, digest in (output_digests | input_digests).items())
    return is_unchanged and set(source_files) <= set(input_digests)


def check_output_directory(
    directory: Path, identity: str, *, force: bool, file_names: Collection[str] = (METRICS_FILE, CONFIG_FILE)
) -> None:
    """Check that a run can be written to `directory`.

    Args:
        directory: The output directory, which need not exist.
        identity: The identity of the new run.
        force: Whether to accept a directory that has another run or user files.
        file_names: The files that the new run will write.

    Raises:
        BadInput: If `directory` is not writable, if a user file would be overwritten, or if `force` is required.
    """
    existing_ancestor = next(path for path in (directory.absolute(), *directory.absolute().parents) if path.exists())
    if not existing_ancestor.is_dir() or not os.access(existing_ancestor, os.W_OK):
        cause = "read-only" if existing_ancestor.is_dir() else "a file"
        raise BadInput(
            f"{existing_ancestor}: this is {cause}, so the run can't be written there. Choose another --out."
        )
    if not directory.exists():
        return
    existing_names = {
        path.name
        for path in directory.iterdir()
        if not path.name.startswith(format_v1.HIDDEN_PREFIX) and path.name not in IGNORED_FILE_NAMES
    }
    manifest = _read_manifest(directory)  # read second: a concurrent run lists its files before it renames them
    is_manifest_damaged = manifest.identity is None and (directory / MANIFEST_FILE).exists()
    if is_manifest_damaged and directory.name in _read_manifest(directory.parent).names:
        return  # a trial: its sweep's manifest shows that ddre created it
    user_files = sorted(name for name in existing_names - set(manifest.names) if os.path.lexists(directory / name))
    if conflicts := set(user_files) & set(file_names):
        raise BadInput(
            f"{directory}: the run would overwrite {min(conflicts)}, which ddre did not write. Move it, "
            "or choose another --out."
        )
    if not force and (user_files or (existing_names and manifest.identity != identity)):
        contents = f"other files, such as {user_files[0]}" if user_files else "another run"
        raise BadInput(
            f"{directory}: this directory contains {contents}. "
            "Choose another --out, or add --force, which replaces only what ddre wrote."
        )


def check_output_file(output_path: Path, run_directory: Path, *input_paths: Path) -> None:
    """Raise BadInput if `output_path` is one of `input_paths`, or a file of the run in `run_directory`."""
    protected = [*input_paths, *(run_directory / name for name in _read_manifest(run_directory).names)]
    if output_path.exists() and any(path.exists() and output_path.samefile(path) for path in protected):
        raise BadInput(f"--out {output_path}: this would overwrite an input or a file of the run. Choose another name.")


def _is_unmodified(path: Path, manifest: Manifest) -> bool:
    """Whether the listed file at `path` is still the one that ddre wrote."""
    if path.is_symlink() or not path.is_file():
        return False
    if manifest.digests is not None:
        return path.name in manifest.digests and compute_digest(path) == manifest.digests[path.name]
    metrics = path.with_name(METRICS_FILE)  # written last, so any later file is the user's
    return metrics.exists() and path.stat().st_ctime_ns <= metrics.stat().st_ctime_ns


def _remove_outputs(directory: Path, kept_names: Collection[str] = ()) -> None:
    """Delete the unmodified files and trials that the manifest of `directory` lists, except `kept_names`."""
    manifest = _read_manifest(directory)
    paths = [directory / name for name in manifest.names if name not in kept_names and name != METRICS_FILE]
    files = [path for path in paths if _is_unmodified(path, manifest)]
    if METRICS_FILE in manifest.names:
        (directory / METRICS_FILE).unlink()  # first, since it marks the run as complete
    for path in files:
        path.unlink()
    for trial in paths:
        if not trial.is_symlink() and _read_manifest(trial).identity:
            _remove_outputs(trial)
            (trial / MANIFEST_FILE).unlink()
            (trial / LOCK_FILE).unlink(missing_ok=True)
            with suppress(OSError):  # not empty: it has user files
                trial.rmdir()


def _stage_files(staging_directory: Path, files: Mapping[str, bytes]) -> None:
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir()
    for name, content in files.items():
        with (staging_directory / name).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())


def write_run(
    directory: Path,
    identity: str,
    files: Mapping[str, bytes],
    *,
    force: bool,
    trial_names: Collection[str] = (),
    inputs: Digests = frozendict(),
) -> None:
    """Replace the run in `directory`.

    Args:
        directory: The run directory, which is created if necessary.
        identity: The identity of the new run.
        files: The content of each output file, by name.
        force: Whether to write to a directory that has another run or user files.
        trial_names: The names of the subdirectories that belong to the new run.
        inputs: The digests of the files that user code read.

    Raises:
        BadInput: If `check_output_directory` refuses `directory`.
        RunFailed: If writing fails.
    """
    staging_directory = directory / format_v1.STAGING_DIRECTORY
    is_new = not directory.exists()
    manifest = Manifest(
        identity=identity,
        names={*files, *trial_names},
        digests={name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
        inputs=make_references(inputs, directory),
    )
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(directory / LOCK_FILE):
            check_output_directory(directory, identity, force=force, file_names=files)
            try:
                _stage_files(staging_directory, {**files, MANIFEST_FILE: _encode_manifest(manifest)})
                _remove_outputs(directory, kept_names=manifest.names)
                (staging_directory / MANIFEST_FILE).replace(directory / MANIFEST_FILE)
                for name in sorted(files, key=lambda name: name == METRICS_FILE):
                    (staging_directory / name).replace(directory / name)
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)
    except OSError as error:
        if is_new and not (directory / MANIFEST_FILE).exists():
            with suppress(OSError):
                (directory / LOCK_FILE).unlink(missing_ok=True)
                directory.rmdir()
        raise make_write_error(directory, error.strerror) from None


def read_versioned_json(path: Path) -> dict[str, Any]:
    """Return the content of the run's JSON file at `path`, or raise BadInput if it is missing, damaged or too new."""
    try:
        content = json.loads(path.read_bytes())
        version = int(content[format_v1.VERSION_KEY])
    except FileNotFoundError, NotADirectoryError:
        raise BadInput(
            f"{path.parent}: this is not a finished run with a {path.name}. Name a directory that ddre wrote."
        ) from None
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise BadInput(
            f"{path}: the file is damaged ({type(error).__name__}). Rerun the command that wrote it."
        ) from None
    if version > format_v1.VERSION:
        raise BadInput(
            f"{path}: the file has format {version}, from a newer ddre. "
            f"This version reads format {format_v1.VERSION}; upgrade it."
        )
    return content


def read_metrics(run_directory: Path) -> dict[str, Any]:
    """Return the metrics of the finished run in `run_directory`."""
    return read_versioned_json(run_directory / METRICS_FILE)
