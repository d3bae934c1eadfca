"""Finds this user's private server, or starts it, and holds a lease that keeps it alive."""

from __future__ import annotations

import fcntl
import hashlib
import os
import socket
import sys
from pathlib import Path

from riffle._local.detached import runtime_folder, start_python
from riffle._wire.errors import RecipeError, Unavailable

# Processes share a server only if they would have started the same one.
_SETTINGS = ("AWS_", "AZURE_", "FSSPEC_", "GOOGLE_", "HF_", "HOME", "PYTHONPATH", "RIFFLE_", "XDG_CACHE_", "XDG_STATE_")
_START_SECONDS = 120


class Lease:
    """A forked child shares its parent's. The server ends soon after the last is closed, however that happens."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._address = ""

    def address(self) -> str:
        if not self._is_held():
            self.close()
            self._take(_stem())
        return self._address

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def _is_held(self) -> bool:
        try:
            return self._socket is not None and bool(self._socket.recv(1, socket.MSG_PEEK))
        except BlockingIOError:
            return True
        except OSError:
            return False

    def _take(self, stem: Path) -> None:
        # A server that is just ending hangs up without a word, and the next attempt starts another.
        for _ in range(3):
            with _connect_or_start(stem) as lease:
                if (answer := _greeting(lease)).startswith("unix:"):
                    lease.setblocking(False)
                    self._socket, self._address = lease.dup(), answer
                    return
            if answer:
                raise RecipeError(f"the private server cannot start: {answer}")
        log = stem.with_suffix(".log")
        last_words = "".join(log.read_text(errors="replace").strip().splitlines()[-1:]) if log.exists() else ""
        raise Unavailable(f"the private server did not start: {last_words or 'it said nothing'} (its log is {log})")


def _greeting(lease: socket.socket) -> str:
    """The server's address, or what is wrong with its settings. Empty if it said neither."""
    lease.settimeout(_START_SECONDS)
    try:
        with lease.makefile("rb") as lines:
            line = os.fsdecode(lines.readline())
    except OSError:
        return ""
    return line[:-1] if line.endswith("\n") else ""


def _stem() -> Path:
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
    installation = sys.prefix, __file__, Path(__file__).stat().st_mtime, socket.gethostname()
    return runtime_folder() / hashlib.sha256(repr((settings, installation)).encode()).hexdigest()[:12]


def _connect_or_start(stem: Path) -> socket.socket:
    path = stem.with_suffix(".lease")
    lease = socket.socket(socket.AF_UNIX)
    with (stem.parent / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            lease.connect(str(path))
        except (FileNotFoundError, ConnectionRefusedError):
            for leftover in (path, *stem.parent.glob(f"{stem.name}.*.grpc")):
                leftover.unlink(missing_ok=True)
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(str(path))
                listener.listen(4096)
                lease.connect(str(path))
                _start(listener, stem)
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # closing would not do, if another thread has forked meanwhile
    return lease


def _start(listener: socket.socket, stem: Path) -> None:
    # Threads for linear algebra would only slow its start.
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    arguments = ["-m", "riffle_server.cli.private", str(listener.fileno()), str(stem)]
    with stem.with_suffix(".log").open("wb") as log:
        start_python(arguments, environment, log, [listener.fileno()])
