import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import hypothesis
import numpy as np
import pandas as pd
import pytest
import shape_checking

from ddre_cli.runtime.process import prepare_process

shape_checking.install_checks()

# As the CLI does, so that the tests share compiled programs with each other and with their subprocesses.
os.environ.setdefault("DDRE_CACHE", str(Path(__file__).parents[1] / ".pytest_cache" / "ddre"))
prepare_process()
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # each subprocess would compile ddre's source again

COMMON_SETTINGS = {"deadline": None, "database": None, "suppress_health_check": list(hypothesis.HealthCheck)}
hypothesis.settings.register_profile("quick", max_examples=150, derandomize=True, **COMMON_SETTINGS)
hypothesis.settings.register_profile("long", max_examples=4_000, **COMMON_SETTINGS)
hypothesis.settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Start with the manual's pages, which are the longest tests, so that parallel workers finish together."""
    items.sort(key=lambda item: item.path.name != "test_manual.py")


@pytest.fixture(scope="session")
def forked_programs():
    """A directory with the scripts `ddre` and `python`, which run in a fork server and so start quickly."""
    script = str(Path(__file__).with_name("fork_server.py"))
    with tempfile.TemporaryDirectory() as directory:  # pytest's own may be too long a path for a socket
        socket_path = f"{directory}/socket"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-P", script, "serve", socket_path], **pipes) as server:
            assert server.stdout.readline() == b"ready\n"
            yield Path(directory)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def shifted(rng):
    """A factory of two-column tables. The KL of shifted(m) from shifted(0) is m²/2, and the log ratio is m a - m²/2."""
    return lambda mean, n=2000: pd.DataFrame({"a": rng.normal(mean, 1, n), "b": rng.normal(size=n)})


class CliRunner:
    """`ddre`, run in a temporary directory. `start`, and a call with options for `Popen`, use the installed script."""

    program = str(Path(sys.executable).with_name("ddre"))
    small_config = "q: {type: normal, loc: 1, n: 2000}\np: {type: normal, n: 2000}\nmethod: mlp\ntrain: {steps: 200}\n"

    def __init__(self, directory, forked_programs):
        self.directory = directory
        self.forked_program = str(forked_programs / "ddre")
        (directory / "small.yaml").write_text(self.small_config)

    def start(self, *arguments, program=program, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([program, *map(str, arguments)], cwd=self.directory, **pipes, **options)

    def __call__(self, *arguments, status=0, **options):
        with self.start(*arguments, **(options or {"program": self.forked_program})) as process:
            stdout, stderr = process.communicate(timeout=300)
        assert (process.returncode, "Traceback" in stderr) == (status, False), stderr
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def run_json(self, *arguments, **options):
        (line,) = self(*arguments, "--json", "--no-plots", **options).stdout.splitlines()
        return json.loads(line)


@pytest.fixture
def ddre(tmp_path, forked_programs):
    return CliRunner(tmp_path, forked_programs)


@pytest.fixture(scope="module")
def module_ddre(tmp_path_factory, forked_programs):
    """A runner for a module's fixtures."""
    return CliRunner(tmp_path_factory.mktemp("module"), forked_programs)
