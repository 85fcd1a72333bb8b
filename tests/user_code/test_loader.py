"""User modules are private to one job, and the files that they read are recorded."""

import importlib
import sys

import pytest

from ddre_cli.config.validation import FunctionReference
from ddre_cli.user_code.loader import load_function, track_user_code

MODEL = """
def get_scale():
    from settings.priors import SCALE
    return SCALE
"""


def write_project(directory, scale):
    (directory / "settings").mkdir(parents=True, exist_ok=True)
    (directory / "settings" / "priors.py").write_text("from base_scale import SCALE\n")
    (directory / "base_scale.py").write_text(f"SCALE = {scale}\n")
    (directory / "model.py").write_text(MODEL)
    return FunctionReference(directory / "model.py", "get_scale")


def test_functions_do_not_share_modules_of_the_same_name(tmp_path):
    search_path = list(sys.path)
    functions = [load_function(write_project(tmp_path / name, scale)) for name, scale in (("a", 1), ("b", 2))]
    assert [function() for function in functions * 2] == [1, 2, 1, 2]
    assert sys.path == search_path and not {"settings", "settings.priors", "base_scale"} & set(sys.modules)


def test_edit_of_the_same_size_is_seen_by_the_next_load(tmp_path):
    assert [load_function(write_project(tmp_path, scale))() for scale in (1, 2)] == [1, 2]


def test_callers_module_is_neither_used_nor_replaced(tmp_path, monkeypatch):
    write_project(tmp_path / "caller", 1)
    monkeypatch.syspath_prepend(tmp_path / "caller")
    module = importlib.import_module("base_scale")
    assert load_function(write_project(tmp_path / "job", 2))() == 2
    assert sys.modules.pop("base_scale") is module


def test_user_module_does_not_shadow_a_library(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    (tmp_path / "colorsys.py").write_text("raise RuntimeError\n")
    (tmp_path / "model.py").write_text("from colorsys import rgb_to_hsv\n")
    assert load_function(FunctionReference(tmp_path / "model.py", "rgb_to_hsv"))(0, 0, 1) == pytest.approx(
        (2 / 3, 1, 1)
    )


def test_dynamic_imports_and_opened_files_are_recorded(tmp_path):
    write_project(tmp_path / "library", 3)
    (tmp_path / "offset.txt").write_text("4")
    (tmp_path / "model.py").write_text("""
import importlib, pathlib, sys, wave
directory = pathlib.Path(__file__).parent
sys.path.append(str(directory / "library"))
def get_total():
    (directory / "log.txt").write_text("0")
    offsets = [int((directory / name).read_text()) for name in ("log.txt", "offset.txt")]
    return importlib.import_module("base_scale").SCALE + sum(offsets)
""")
    with track_user_code() as inputs:
        assert load_function(FunctionReference(tmp_path / "model.py", "get_total"))() == 7
    assert set(inputs) == {tmp_path / name for name in ("model.py", "library/base_scale.py", "offset.txt")}
