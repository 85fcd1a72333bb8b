"""Project-wide properties: the layers, the wheel, the reference, and the side effects of the API."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import typer

from ddre_cli import limits
from ddre_cli.cli.app import build_app
from ddre_cli.commands.registry import COMMANDS, build_json_schema

ROOT = Path(__file__).parents[1]
# A package may import only from the layers before its own.
LAYERS = [
    {"errors", "plugins", "progress", "runtime", "status"},
    {"limits", "string_utils"},
    {"paths"},
    {"config", "tables", "storage"},
    {"numerics", "user_code"},
    {"density_ratio", "expressions", "variational"},
    {"sampling"},
    {"evidence", "simulation"},
    {"discrete"},
    {"preprocessing"},
    {"targets"},
    {"report"},
    {"results"},
    {"commands"},
    {"sweeps"},
    {"api", "cli"},
    {"scikit_learn"},
    {"__init__", "__main__"},
]
NUMERICAL_PACKAGES = {"numerics", "density_ratio", "variational", "sampling", "evidence", "simulation", "discrete"}


def iter_imported_names(path):
    """Yield the components, after "ddre_cli", of each dotted name that the file at `path` imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        yield from (name.split(".")[1:] for name in names if name.startswith("ddre_cli."))


def test_imports_follow_the_layer_order():
    levels = {name: level for level, names in enumerate(LAYERS) for name in names}
    for path in (ROOT / "ddre_cli").rglob("*.py"):
        importer = path.relative_to(ROOT / "ddre_cli").parts[0].removesuffix(".py")
        for package, *components in iter_imported_names(path):
            message = f"{path} imports {'.'.join([package, *components])}"
            assert package == importer or levels[package] < levels[importer], message
            if importer in NUMERICAL_PACKAGES:
                assert package not in ("config", "tables"), message
                assert package != "storage" or components[:1] in (["format_v1"], ["records"]), message


def test_pyproject_lists_every_package():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    packages = {".".join(path.parent.relative_to(ROOT).parts) for path in (ROOT / "ddre_cli").rglob("*.py")}
    assert set(listed) == packages | {"ddre_cli.examples"}


def test_wheel_contains_every_file(tmp_path):
    source = tmp_path / "source"
    for name in ("ddre_cli", "configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    packed = set(zipfile.ZipFile(next((source / "dist").glob("*.whl"))).namelist())
    expected = {
        str(path.relative_to(source)).replace("configs", "ddre_cli/examples")
        for name in ("ddre_cli", "configs")
        for path in (source / name).rglob("*.*")
    }
    assert expected <= packed


def test_api_has_no_side_effects(tmp_path):
    script = """
import os, jax, matplotlib, ddre_cli
import polars, threadpoolctl  # each sets a variable of its own when imported
before = dict(jax.config.values), dict(os.environ), matplotlib.rcParams["font.size"]
draw = lambda key, n: jax.random.normal(key, (n,))
result = ddre_cli.ratio(draw, {"type": "normal", "n": 300}, n=300, method="gaussian")
assert result.kl < 0.05 and not os.listdir()
result.save("run")
assert before == (dict(jax.config.values), dict(os.environ), matplotlib.rcParams["font.size"])
"""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_", "DDRE_"))}
    env["XDG_CACHE_HOME"] = str(tmp_path)
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


def test_api_uses_the_cache_in_ddre_cache(tmp_path):
    script = """
import sys, ddre_cli
print(ddre_cli.ratio(*[{"type": "normal", "n": 300}] * 2, method="mlp").loss, "optax" in sys.modules)
"""
    env = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    env["DDRE_CACHE"] = str(tmp_path)
    first, second = (subprocess.check_output([sys.executable, "-c", script], env=env).split() for _ in range(2))
    assert first[0] == second[0]
    assert (first[1], second[1]) == (b"True", b"False")  # only tracing the training step imports it


def test_reference_documents_every_name():
    reference = (ROOT / "docs" / "reference.md").read_text()
    commands = typer.main.get_command(build_app()).commands
    keys = {key for part in build_json_schema()["$defs"].values() for key in part.get("properties", ())}
    options = {
        option
        for command in commands.values()
        for parameter in command.params
        for option in parameter.opts[:1]
        if option.startswith("-")
    }
    names = (
        keys
        | options
        | set(commands)
        | {name for spec in COMMANDS.values() for name in spec.schema.list_scalar_names()}
    )
    assert [name for name in names if not re.search(rf"`[^`\n]*(?<![\w-]){re.escape(name)}\b", reference)] == []
    assert [name for name, value in vars(limits).items() if name.isupper() and f"{value:,}" not in reference] == []
    assert all("Example: ddre" in command.help for command in commands.values())
