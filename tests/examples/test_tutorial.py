"""Follows docs/tutorial.md: writes its files, runs its commands, and kills its training."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = (Path(__file__).parents[2] / "docs" / "tutorial.md").read_text()
FILES = re.findall(r"```\w+\n# (\S+)\n(.*?)```", PAGE, re.DOTALL)
CONSOLE = "".join(re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL))
COMMANDS = dict(re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", CONSOLE, re.MULTILINE))


def run(command):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.check_output(command, shell=True, text=True, env=os.environ | {"PATH": path})


@pytest.mark.usefixtures("private_server")
def test_the_commands_print_what_is_shown_and_a_killed_run_ends_like_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES:
        Path(name).write_text(text)
    assert len(COMMANDS) == 5
    printed = {command: run(command) for command in COMMANDS}
    for command, shown in COMMANDS.items():
        # "..." stands for lines, or for digits that differ between processors.
        assert re.fullmatch(re.escape(shown).replace(r"\.\.\.", ".*"), printed[command], re.DOTALL), command

    Path("saved.json").unlink()
    with subprocess.Popen([sys.executable, "train.py"], stdout=subprocess.DEVNULL) as training:
        while not Path("saved.json").exists():
            with pytest.raises(subprocess.TimeoutExpired):
                training.wait(0.02)
        training.kill()
    start, end = run("python train.py").splitlines()

    assert 0 < int(start.split()[-1]) < 200
    assert end == printed["python train.py"].splitlines()[-1]
