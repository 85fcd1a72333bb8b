"""The cache must serve a program only to the code, libraries, settings and CPU that it was compiled for."""

import os
import py_compile
import runpy
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.tree_util import Partial

import ddre_cli
from ddre_cli.numerics.statistics import Estimate, compute_normal_log_prob
from ddre_cli.numerics.training import AdamStep
from ddre_cli.runtime import cache_key, source_snapshot
from ddre_cli.runtime.compilation_cache import CachedJit
from ddre_cli.runtime.process import evict_cache_entries, get_cache_directory

X = np.arange(3, dtype=np.float32)
ZEN_3 = "vendor_id\t: AuthenticAMD\ncpu family\t: 25\nmodel\t\t: 1\ncpu MHz\t\t: 2450\nflags\t\t: avx2 fma sse4a\n"


class ForeignRecord(NamedTuple):
    x: np.ndarray


def compute_foreign_value(x):
    return x


def compute_key(static_arguments=(), arguments=(X,), function=compute_normal_log_prob):
    leaves, structure = jax.tree.flatten(arguments)
    signature = cache_key.CallSignature.describe(static_arguments, structure, leaves)
    return cache_key.compute_program_key(function, signature)


def is_served_from_cache(monkeypatch):
    """Call a new `CachedJit`, as a new process would, and return whether it skipped compiling."""
    program = CachedJit(compute_normal_log_prob)
    compilations = []
    compile_program = program._compile_program
    monkeypatch.setattr(program, "_compile_program", lambda *args: compilations.append(1) or compile_program(*args))
    np.testing.assert_allclose(program(X), compute_normal_log_prob(X), rtol=1e-6)
    return not compilations


@pytest.fixture
def program_path(tmp_path, monkeypatch):
    """The only entry of a new cache, which is served."""
    monkeypatch.setenv("DDRE_CACHE", str(tmp_path / "cache"))
    assert not is_served_from_cache(monkeypatch)
    assert is_served_from_cache(monkeypatch)
    (path,) = (tmp_path / "cache" / "programs").iterdir()
    return path


def test_key_depends_on_arguments():
    calls = [((), (X,)), ((), (X[:2],)), ((), (X.astype(int),)), ((), (Estimate(X, X),)), ((1,), (X,)), ((2,), (X,))]
    calls.append(((AdamStep(partial(compute_normal_log_prob)),), (X,)))
    keys = {compute_key(*call) for call in calls}
    assert len(keys - {None}) == len(calls)
    assert compute_key((), (X + 1,)) in keys


@pytest.mark.parametrize(
    "call",
    [
        {"static_arguments": (compute_foreign_value,)},
        {"static_arguments": (AdamStep(compute_foreign_value),)},
        {"static_arguments": (partial(compute_foreign_value),)},
        {"static_arguments": (lambda x: x,)},
        {"static_arguments": (ForeignRecord(1),)},
        {"arguments": ({"nested": ForeignRecord(X)},)},
        {"arguments": (Partial(compute_foreign_value, X),)},
        {"function": compute_foreign_value},
    ],
)
def test_foreign_code_has_no_key(call):
    assert compute_key(**call) is None


def test_foreign_function_runs_without_being_stored(program_path):
    np.testing.assert_array_equal(CachedJit(compute_foreign_value)(X), X)
    assert list(program_path.parent.iterdir()) == [program_path]


@pytest.mark.parametrize("library", cache_key.LIBRARIES)
def test_key_depends_on_imported_library_version(monkeypatch, library):
    original = compute_key()
    monkeypatch.setitem(sys.modules, library, SimpleNamespace(__version__="0.0.1"))
    assert compute_key() not in (original, None)


def test_program_is_not_stored_if_tracing_imports_upgraded_library(program_path, monkeypatch):
    def compile_with_upgrade(*args):
        monkeypatch.setitem(sys.modules, "optax", SimpleNamespace(__version__="999"))
        return compile_program(*args)

    program = CachedJit(compute_normal_log_prob)
    compile_program = program._compile_program
    monkeypatch.setattr(program, "_compile_program", compile_with_upgrade)
    program(X[:2])
    assert list(program_path.parent.iterdir()) == [program_path]


@pytest.mark.parametrize(
    "setting",
    [
        partial(jax.enable_x64, True),
        partial(jax.default_matmul_precision, "bfloat16"),
        partial(jax.numpy_rank_promotion, "raise"),
    ],
)
def test_jax_setting_selects_another_program(program_path, setting):
    program = CachedJit(compute_normal_log_prob)
    program(X)
    with setting():
        program(X)
    assert len(list(program_path.parent.iterdir())) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_key_depends_on_cpu_model_and_flags(tmp_path, monkeypatch):
    def compute_key_on(cpu_info):
        (tmp_path / "cpuinfo").write_text(cpu_info)
        return compute_key()

    monkeypatch.setattr(cache_key, "CPU_INFO_FILE", tmp_path / "cpuinfo")
    monkeypatch.setattr(cache_key, "_describe_cpu", cache_key._describe_cpu.__wrapped__)
    original = compute_key_on(ZEN_3)
    assert compute_key_on(ZEN_3.replace("2450", "3100") * 2) == original
    for old, new in [("AuthenticAMD", "GenuineIntel"), (": 25", ": 23"), (": 1\n", ": 33\n"), (" sse4a", "")]:
        assert compute_key_on(ZEN_3.replace(old, new)) not in (original, None)
    assert compute_key_on("") is None


def test_key_depends_on_device(monkeypatch):
    def compute_key_on(device_kind, driver):
        device = SimpleNamespace(
            platform="gpu", device_kind=device_kind, client=SimpleNamespace(platform_version=driver)
        )
        monkeypatch.setattr(jax, "devices", lambda: [device])
        return compute_key()

    monkeypatch.setattr(cache_key, "_describe_backend", cache_key._describe_backend.__wrapped__)
    assert len({compute_key_on("H100", "13.0"), compute_key_on("A100", "13.0"), compute_key_on("H100", "13.1")}) == 3


def test_corrupt_program_is_replaced(program_path, monkeypatch):
    program_path.write_bytes(program_path.read_bytes()[:-1])
    assert not is_served_from_cache(monkeypatch)
    assert is_served_from_cache(monkeypatch)


@pytest.mark.parametrize(("path", "mode"), [("", 0o666), ("..", 0o770), ("..", 0o707), ("../..", 0o777)])
def test_program_that_others_can_write_is_not_loaded(program_path, monkeypatch, path, mode):
    (program_path / path).resolve().chmod(mode)
    assert not is_served_from_cache(monkeypatch)


def test_program_of_another_user_is_not_loaded(program_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: program_path.stat().st_uid + 1)
    assert not is_served_from_cache(monkeypatch)


def test_shared_directory_is_not_given_to_jax(tmp_path, monkeypatch):
    monkeypatch.setenv("DDRE_CACHE", str(tmp_path))
    (tmp_path / "compiled").mkdir()
    (tmp_path / "compiled").chmod(0o777)
    assert get_cache_directory("compiled") is None


@pytest.fixture
def module_path(tmp_path):
    """A module in a package that has a copy of `source_snapshot`."""
    (tmp_path / "runtime").mkdir()
    shutil.copy(source_snapshot.__file__, tmp_path / "runtime")
    (tmp_path / "module.py").write_text("SIGN = +1")
    return tmp_path / "module.py"


def take_snapshot(module_path):
    return runpy.run_path(str(module_path.parent / "runtime" / "source_snapshot.py"))["get_source_digest"]


def test_source_digest_depends_on_content_and_not_on_timestamps(module_path):
    original = take_snapshot(module_path)()
    os.utime(module_path, (0, 0))
    assert take_snapshot(module_path)() == original
    module_path.write_text("SIGN = -1")
    assert take_snapshot(module_path)() not in (original, None)


@pytest.mark.parametrize("is_digest_computed", [False, True])
def test_edit_after_import_invalidates_source_digest(module_path, is_digest_computed):
    os.utime(module_path, (0, 0))
    get_source_digest = take_snapshot(module_path)
    if is_digest_computed:
        assert get_source_digest() is not None
    module_path.write_text("SIGN = -1")
    assert get_source_digest() is None


def test_source_digest_covers_bytecode_that_python_would_not_refresh(module_path):
    bytecode = Path(py_compile.compile(str(module_path)))
    module_path.write_text("SIGN = -1")
    os.utime(bytecode, (1000.1, 1000.1))
    os.utime(module_path, (1000.2, 1000.2))
    with_stale_bytecode = take_snapshot(module_path)()
    bytecode.unlink()
    assert take_snapshot(module_path)() != with_stale_bytecode


def test_process_whose_source_was_edited_bypasses_cache(tmp_path):
    """The edit comes before JAX and the edited module are imported."""
    shutil.copytree(Path(ddre_cli.__file__).parent, tmp_path / "ddre_cli", ignore=shutil.ignore_patterns("__pycache__"))
    script = """
import pathlib, ddre_cli
path = pathlib.Path("ddre_cli/numerics/statistics.py")
path.write_text(path.read_text() + "def compute_normal_log_prob(z): return z + 1")
from ddre_cli.numerics.statistics import compute_normal_log_prob
from ddre_cli.runtime.compilation_cache import CachedJit
assert CachedJit(compute_normal_log_prob)(1.0) == 2
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=os.environ | {"DDRE_CACHE": "cache"}, check=True)
    assert list((tmp_path / "cache" / "programs").iterdir()) == []


def test_eviction_keeps_recently_used_entries(tmp_path, monkeypatch):
    monkeypatch.setattr("ddre_cli.runtime.process.CACHE_BYTES", 25)
    for name, times in {"read": (9, 1), "old": (2, 2), "new": (3, 3)}.items():
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, times)
    evict_cache_entries(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "read"]


def test_library_stores_only_programs_in_the_default_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("DDRE_CACHE")
    monkeypatch.setattr("ddre_cli.runtime.process._get_default_cache_root", lambda: str(tmp_path))
    assert not is_served_from_cache(monkeypatch)
    assert is_served_from_cache(monkeypatch)
    assert get_cache_directory("simulations", is_opt_in=True) is None
    assert [path.name for path in tmp_path.iterdir()] == ["programs"]


def test_null_device_disables_the_cache(monkeypatch):
    monkeypatch.setenv("DDRE_CACHE", os.devnull)
    assert get_cache_directory("programs") is None
    np.testing.assert_allclose(CachedJit(compute_normal_log_prob)(X), compute_normal_log_prob(X), rtol=1e-6)
