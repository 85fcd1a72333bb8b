import errno
import json
import os
from pathlib import Path

import pytest

from ddre_cli import BadInput, RunFailed
from ddre_cli.storage.format_v1 import MANIFEST_FILE
from ddre_cli.storage.run_directory import check_output_directory, is_complete_run, write_run

FIRST_FILES = {"metrics.json": b"1", "a.csv": b"1", "old.png": b"1"}
SECOND_FILES = {"metrics.json": b"2", "a.csv": b"2"}


def read_visible_files(path):
    return {file.name: file.read_bytes() for file in path.iterdir() if not file.name.startswith(".")}


def test_force_replaces_only_what_ddre_wrote(tmp_path):
    write_run(tmp_path, "one", FIRST_FILES, force=False)
    with pytest.raises(BadInput, match="another run"):
        write_run(tmp_path, "two", SECOND_FILES, force=False)
    (tmp_path / "notes.txt").write_bytes(b"mine")
    write_run(tmp_path, "two", SECOND_FILES, force=True)
    assert read_visible_files(tmp_path) == SECOND_FILES | {"notes.txt": b"mine"}
    with pytest.raises(BadInput, match=r"notes\.txt"):
        write_run(tmp_path, "two", {"notes.txt": b""}, force=True)


def test_manifest_cannot_name_a_file_outside_the_directory(tmp_path):
    (tmp_path / "outside").write_text("keep")
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / MANIFEST_FILE).write_text('{"identity": "x", "names": ["../outside"]}')
    write_run(tmp_path / "run", "two", SECOND_FILES, force=True)
    assert (tmp_path / "outside").exists()


@pytest.mark.parametrize("rename_count", range(4))
def test_write_interrupted_at_any_rename_can_be_repeated(tmp_path, monkeypatch, rename_count):
    replace = Path.replace
    remaining = iter(range(rename_count))
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(Path, "replace", lambda *paths: (next(remaining), replace(*paths)))
        write_run(tmp_path, "one", FIRST_FILES, force=False)
    assert not is_complete_run(tmp_path, "one")
    write_run(tmp_path, "one", FIRST_FILES, force=False)
    assert read_visible_files(tmp_path) == FIRST_FILES


def test_full_disk_preserves_existing_run(tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_run(tmp_path / "old", "one", FIRST_FILES, force=False)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    for name in ("old", "new"):
        with pytest.raises(RunFailed, match="No space"):
            write_run(tmp_path / name, "two", SECOND_FILES, force=True)
    assert (
        read_visible_files(tmp_path / "old") == FIRST_FILES
        and is_complete_run(tmp_path / "old", "one")
        and not (tmp_path / "new").exists()
    )


def test_read_only_directory_is_refused_before_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root could write to a real one
    with pytest.raises(BadInput, match="read-only"):
        check_output_directory(tmp_path / "run", "one", force=False)


def test_user_file_with_a_former_output_name_survives(tmp_path):
    write_run(tmp_path, "one", FIRST_FILES, force=False)
    write_run(tmp_path, "two", SECOND_FILES, force=True)
    (tmp_path / "old.png").write_bytes(b"mine")
    write_run(tmp_path, "two", SECOND_FILES, force=True)
    assert read_visible_files(tmp_path) == SECOND_FILES | {"old.png": b"mine"}


@pytest.mark.parametrize("has_digests", [True, False])
def test_output_that_the_user_replaced_is_not_deleted(tmp_path, has_digests):
    write_run(tmp_path, "one", FIRST_FILES, force=False)
    if not has_digests:
        (tmp_path / MANIFEST_FILE).write_text(json.dumps({"identity": "one", "names": list(FIRST_FILES)}))
    while (tmp_path / "old.png").stat().st_ctime_ns <= (tmp_path / "metrics.json").stat().st_ctime_ns:
        (tmp_path / "old.png").write_bytes(b"mine")
    write_run(tmp_path, "two", {"metrics.json": b"2"}, force=True)
    assert read_visible_files(tmp_path) == {"metrics.json": b"2", "old.png": b"mine"}


@pytest.mark.parametrize("name", ["metrics.json", "a.csv", MANIFEST_FILE])
def test_damaged_trial_is_unfinished_and_can_be_rewritten(tmp_path, name):
    trial = tmp_path / "trial"
    write_run(tmp_path, "sweep", {}, force=False, trial_names=["trial"])
    write_run(trial, "one", FIRST_FILES, force=False)
    (trial / name).write_bytes(b"")
    assert not is_complete_run(trial, "one")
    write_run(trial, "one", FIRST_FILES, force=False)
    assert is_complete_run(trial, "one") and read_visible_files(trial) == FIRST_FILES


def test_dropped_trial_is_removed_except_for_user_files(tmp_path):
    write_run(tmp_path, "sweep", {}, force=False, trial_names=["a", "b"])
    for name in "ab":
        write_run(tmp_path / name, name, FIRST_FILES, force=False)
    (tmp_path / "b" / "notes.txt").write_bytes(b"mine")
    write_run(tmp_path, "other sweep", {}, force=True)
    assert not (tmp_path / "a").exists() and read_visible_files(tmp_path / "b") == {"notes.txt": b"mine"}
