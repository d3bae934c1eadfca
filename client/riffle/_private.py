"""Finds this user's private server, or starts it, and holds a lease that keeps it alive."""

from __future__ import annotations

import fcntl
import hashlib
import os
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

from riffle._discovery import Endpoint
from riffle._errors import RecipeError, Unavailable

# Processes share a server only if they would have started the same one.
_SETTINGS = ("AWS_", "AZURE_", "FSSPEC_", "GOOGLE_", "HF_", "HOME", "PYTHONPATH", "RIFFLE_", "XDG_CACHE_", "XDG_STATE_")
_START_SECONDS = 120
_LONGEST_FOLDER = 70  # the path of a Unix socket has at most 107 bytes


class Lease:
    """A forked child shares its parent's. The server ends soon after the last is closed, however that happens."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None
        self._target = ""

    def endpoint(self) -> Endpoint:
        if not self._is_held():
            self.close()
            self._take(_stem())
        return Endpoint(self._target, "", "the private server")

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
            lease = _connect_or_start(stem)
            try:
                answer = _greeting(lease)
                if answer.startswith("unix:"):
                    lease.setblocking(False)
                    self._socket, self._target = lease, answer
                    return
            finally:
                if self._socket is not lease:
                    lease.close()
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
    roots = (os.environ.get("XDG_RUNTIME_DIR", ""), tempfile.gettempdir(), "/tmp")
    folders = (Path(root, f"riffle-{os.getuid()}") for root in roots if root and os.access(root, os.W_OK))
    folder = next((folder for folder in folders if len(os.fsencode(folder)) <= _LONGEST_FOLDER), None)
    if folder is None:
        raise Unavailable("the private server needs a folder for its socket. Set XDG_RUNTIME_DIR to a short path.")
    folder.mkdir(mode=0o700, exist_ok=True)
    facts = folder.lstat()
    if not stat.S_ISDIR(facts.st_mode) or facts.st_uid != os.getuid() or facts.st_mode & 0o077:
        raise Unavailable(f"{folder} must be a folder that only you can enter. Remove it, or set XDG_RUNTIME_DIR.")
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
    installation = sys.prefix, __file__, Path(__file__).stat().st_mtime, socket.gethostname()
    return folder / hashlib.sha256(repr((settings, installation)).encode()).hexdigest()[:12]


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
    command = [sys.executable, "-P", "-m", "riffle_server.cli.private", str(listener.fileno()), str(stem)]
    with stem.with_suffix(".log").open("wb") as log:
        subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # Ctrl-C in one rank's terminal must not end the others' server
            check=False,
        )
