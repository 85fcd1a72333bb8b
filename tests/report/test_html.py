import html
import os
import re
import shutil
import subprocess

import pytest

import ddre_cli

MARKUP_COLUMN_NAME = "<img src=x onerror=alert(1)> $\\frac{$ [/red]"
MEASURING_PAGE = """<iframe src="run/report.html" style="width: 360px; border: 0" onload="
const page = this.contentDocument;
const loaded = [...page.images].map(image => image.naturalWidth > 0);
document.body.textContent = `RESULT ${page.documentElement.scrollWidth} ${loaded} ${page.body.innerText}`
"></iframe>"""


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_report_fits_narrow_viewport_and_escapes_markup(shifted, tmp_path):
    ddre_cli.ratio(
        *(shifted(mean).rename(columns={"a": MARKUP_COLUMN_NAME}) for mean in (1, 0)), method="gaussian"
    ).save(tmp_path / "run")
    (tmp_path / "phone.html").write_text(MEASURING_PAGE)
    flags = (
        "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update "
        "disable-sync"
    )
    flags += f" allow-file-access-from-files dump-dom user-data-dir={tmp_path / 'profile'}" + " no-sandbox" * (
        os.geteuid() == 0
    )
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), (tmp_path / "phone.html").as_uri()]
    rendered = html.unescape(subprocess.run(command, capture_output=True, text=True, timeout=120).stdout)
    width, images, text = re.search(r"RESULT (\d+) (\S+) (.*)", rendered, re.DOTALL).groups()
    assert int(width) <= 360 and images == "true,true,true,true"
    assert MARKUP_COLUMN_NAME in text and text.index("q differs from p") < text.index("Config")
