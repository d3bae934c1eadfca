"""There may be no Docker engine, so the Dockerfile's commands run here, below a folder that stands for the root."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.deploy.isolation import ROOT, isolated, run
from tests.deploy.stand_ins import DEPLOY, first_batches, start, under, wait_until_listening, write_settings

SYSTEM_PYTHON = Path("/usr/bin/python3")  # like the base image's, it is one that any user may run


def instructions(word):
    lines = (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ").splitlines()
    return [line.removeprefix(word).strip() for line in lines if line.startswith(f"{word} ")]


def assignments(word):
    return dict(pair.split("=", 1) for line in instructions(word) for pair in line.split())


@pytest.fixture
def image(monkeypatch):
    """Installing needs the network, so it happens before the test is isolated."""
    if built := os.environ.get("TEST_IMAGE"):
        yield Path(built)
        return
    if os.getuid():
        pytest.skip("changing to the image's user needs root")
    if not SYSTEM_PYTHON.exists():
        pytest.skip(f"{SYSTEM_PYTHON} is missing. Run: tests/deploy/install-tools.sh")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        root.chmod(0o755)
        for kept in (line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")):
            (root / "src" / kept).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if (ROOT / kept).is_dir() else shutil.copy)(ROOT / kept, root / "src" / kept)
        (root / "bin").mkdir()
        (root / "bin/python").symlink_to(SYSTEM_PYTHON)
        variables = os.environ | assignments("ARG") | {"PATH": f"{root}/bin:{os.environ['PATH']}"}
        for command in instructions("RUN"):
            run("sh", "-c", under(root, command), env=variables, cwd=root)
        shutil.rmtree(root / "src")
        monkeypatch.setenv("TEST_IMAGE", folder)
        yield root


@isolated("openssl")
def test_the_image_installs_and_serves_as_its_own_user(image):
    recipe, server = write_settings(image)
    user, group = map(int, instructions("USER")[0].split(":"))
    variables = {name: value.replace("$PATH", "") for name, value in assignments("ENV").items()}
    command = json.loads(*instructions("ENTRYPOINT")) + json.loads(*instructions("CMD"))
    process = wait_until_listening(start(image, command, variables, user=user, group=group, extra_groups=[], cwd=image))

    assert user != 0
    assert first_batches(recipe, server) == first_batches(recipe, "local")
    assert list((image / "var/lib/riffle").rglob("*.record"))
    process.terminate()
    assert process.wait(60) == 0
    assert "stand-in" in run(image / "opt/riffle/bin/python", image / "opt/riffle/train.py", "--help")
