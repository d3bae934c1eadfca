import shlex
import subprocess

from tests.deploy.isolation import isolated, tool
from tests.deploy.stand_ins import BIN, DEPLOY, first_batches, start, wait_until_listening, write_settings

UNIT = DEPLOY / "systemd" / "riffle.service"


def words_of(key):
    lines = UNIT.read_text().replace("\\\n", " ").splitlines()
    return [word for line in lines if line.startswith(f"{key}=") for word in shlex.split(line.partition("=")[2])]


@isolated("systemd-analyze", "openssl")
def test_systemd_accepts_the_unit_and_its_command_serves(tmp_path):
    (tmp_path / "opt/riffle").mkdir(parents=True)
    (tmp_path / "opt/riffle/bin").symlink_to(BIN)
    recipe, server = write_settings(tmp_path)
    wait_until_listening(start(tmp_path, words_of("ExecStart"), dict(w.split("=") for w in words_of("Environment"))))
    assert first_batches(recipe, server) == first_batches(recipe, "local")

    # systemd wants the program to exist, and only warns of a key that it does not know.
    moved = tmp_path / UNIT.name
    moved.write_text(UNIT.read_text().replace("/opt/riffle/bin", str(BIN)))
    verified = subprocess.run([tool("systemd-analyze"), "verify", moved], capture_output=True, text=True)
    assert (verified.returncode, verified.stderr) == (0, "")
