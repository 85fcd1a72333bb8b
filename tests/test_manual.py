"""Every `sh` and `python` block in the manual is run, a page at a time, in an empty directory."""

import os
import re
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCKS = {
    page.name: re.findall(r"```(sh|python)\n(.*?)```", page.read_text(), re.DOTALL)
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
}


@pytest.mark.parametrize("page", sorted(name for name, blocks in BLOCKS.items() if blocks))
def test_page_examples_run(page, tmp_path, forked_programs):
    env = os.environ | {"PATH": os.pathsep.join(map(str, [forked_programs, os.environ["PATH"]]))}
    for language, code in BLOCKS[page]:
        command = ["bash", "-euc", code] if language == "sh" else [forked_programs / "python", "-P", "-c", code]
        process = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert process.returncode == 0, f"{code}\n{process.stderr}"
