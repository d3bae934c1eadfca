"""Runs the commands that open docs/operations.md, on loopback."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import numbered_source
from tests.support.servers import free_port, write_recipe

PAGE = (Path(__file__).parents[2] / "docs" / "operations.md").read_text()
TRAINING = """python -c 'import riffle; print(next(iter(riffle.Stream("mix.yaml", 1)))["id"])'"""


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_training_program_reaches_the_server(tmp_path):
    write_recipe(tmp_path / "recipes" / "mix.yaml", {"sources": [numbered_source(tmp_path, "a", 1)]})
    page = PAGE.replace("data-1", "localhost").replace("0.0.0.0", "127.0.0.1").replace("7470", str(free_port()))
    serving, training = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": path}, "text": True}

    command = ["sh", "-ec", serving.replace("riffle serve", "exec riffle serve")]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as server:
        try:
            assert server.stdout.readline().startswith("listening on")
            printed = subprocess.check_output(["sh", "-ec", re.sub("torchrun.*", TRAINING, training)], **options)
        finally:
            server.kill()

    sample, status = printed.split("\n", 1)
    assert sample == "['a-0']"
    assert "mix" in status
