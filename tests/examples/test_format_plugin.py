import os
import re
import shutil
import subprocess
import sys

import pytest

DETECTION = """
from riffle_server.formats.registry import format_by_name, format_class

print(format_by_name("vectors/SAMPLE.FVECS"), format_class("fvecs") is Fvecs)
"""


def test_the_installed_example_is_detected_and_keeps_the_contract_as_the_manual_shows(tmp_path, pytestconfig):
    pytest.importorskip("setuptools")
    source = shutil.copytree(pytestconfig.rootpath / "examples" / "format_plugin", tmp_path / "source")
    page = (pytestconfig.rootpath / "docs" / "format-plugins.md").read_text(encoding="utf-8")
    shown_class, shown_check = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    assert shown_class == (source / "riffle_fvecs.py").read_text(encoding="utf-8")

    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", *offline, "--target", tmp_path / "site", source], check=True
    )
    printed = subprocess.check_output(
        [sys.executable, "-c", shown_check + DETECTION],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])},
        text=True,
    )

    assert printed == "fvecs True\n"
