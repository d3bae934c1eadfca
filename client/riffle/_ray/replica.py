"""The Ray actor that stands for one replica."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import IO

_RETRY_SECONDS = 30


class Replica:
    """Runs `riffle serve`, and dies with it, so that Ray restarts both.

    The constructor never fails, since Ray would take that as final.
    """

    def __init__(self, arguments: list[str], folder: str) -> None:
        import ray

        self._host: str = ray.util.get_node_ip_address()
        self._address: str | None = None
        self._failure: str | None = None
        self._last_words = "it said nothing"
        threading.Thread(target=self._run, args=[arguments, folder], daemon=True).start()

    def address(self) -> str | None:
        """None until the server listens."""
        return self._address

    def failure(self) -> str | None:
        """Why the server did not start, if it did not."""
        return self._failure

    def _run(self, arguments: list[str], folder: str) -> None:
        try:
            self._serve(arguments, folder)
        except OSError as error:
            self._last_words = str(error)
        if self._address is None:
            self._failure = f"on {self._host}: {self._last_words}"
            time.sleep(_RETRY_SECONDS)
        os._exit(1)

    def _serve(self, arguments: list[str], folder: str) -> None:
        host = f"[{self._host}]" if ":" in self._host else self._host
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", "riffle_server.cli.replica", "--listen", f"{host}:0", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=folder if Path(folder).is_dir() else None,
            text=True,
            errors="replace",
        )
        assert server.stdout and server.stderr
        relay = threading.Thread(target=self._relay, args=[server.stderr], daemon=True)
        relay.start()
        for line in server.stdout:
            if line.startswith("listening on "):
                bound, _, port = line.split()[2].rpartition(":")
                self._address = f"{host if bound in ('0.0.0.0', '[::]') else bound}:{port}"
        relay.join()

    def _relay(self, log: IO[str]) -> None:
        for line in log:
            self._last_words = line.strip() or self._last_words
            print(line, end="", file=sys.stderr, flush=True)
