"""Installs the last commit as users do, outside the checkout."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CORE_TESTS = ["tests/client", "tests/server", "tests/cases", "tests/promises", "tests/golden"]
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result.stdout


@pytest.fixture
def programs(tmp_path):
    run(sys.executable, "-m", "venv", "environment", cwd=tmp_path)
    return tmp_path / "environment" / "bin"


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo(tmp_path, programs, way):
    package = f"git+file://{ROOT}"
    if way == "wheel":
        run(programs / "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, package, cwd=tmp_path)
        [package] = tmp_path.glob("*.whl")
    run(programs / "pip", "install", package, cwd=tmp_path)

    assert "lost" in run(programs / "riffle", "demo", cwd=tmp_path)


def test_the_core_passes_its_tests_at_the_lowest_declared_versions(tmp_path, programs):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    lowest = [
        re.sub(">=", "==", each)
        for each in project["dependencies"] + extras["hdf5"] + extras["tokenize"] + extras["plot"]
    ]
    run(programs / "pip", "install", f"{ROOT}[test]", *lowest, cwd=tmp_path)

    assert " passed" in run(programs / "pytest", "-q", "-n", "2", "-p", "no:cacheprovider", *CORE_TESTS, cwd=ROOT)
