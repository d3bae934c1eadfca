"""Real `riffle serve` processes for tests."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

RIFFLE = str(Path(sys.executable).with_name("riffle"))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def write_recipe(path, recipe):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(recipe, default=os.fspath))  # JSON is YAML too
    return path


def run_riffle(*arguments, **options):
    return subprocess.run([RIFFLE, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options)


class ServerProcess:
    """Serves `recipes`, with its state, cache and log in `home`. After `kill`, `start` listens on the same address."""

    def __init__(self, recipes, home, *flags, listen="127.0.0.1:0", env=None, prefix=()):
        self.recipes, self.home, self.flags = recipes, Path(home), flags
        self.address, self.env, self.prefix = listen, env or {}, prefix
        self.home.mkdir(parents=True, exist_ok=True)
        self.log = self.home / "server.log"
        self.process = None

    def launch(self):
        places = ["--state", self.home / "state", "--cache", self.home / "cache"]  # a later flag wins
        command = [*self.prefix, RIFFLE, "serve", self.recipes, "--listen", self.address, *places, *self.flags]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                list(map(str, command)), stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | self.env
            )
        return self

    def wait_until_listening(self):
        ready = select.select([self.process.stdout], [], [], 120)[0]
        line = self.process.stdout.readline() if ready else ""
        assert line.startswith("listening on "), f"the server did not start: {line!r}\n{self.log.read_text()}"
        self.address = line.removeprefix("listening on ").strip()
        return self

    def start(self):
        return self.launch().wait_until_listening()

    def kill(self):
        if self.process is not None:
            self.process.send_signal(signal.SIGKILL)
            self.process.wait()
            self.process.stdout.close()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()
