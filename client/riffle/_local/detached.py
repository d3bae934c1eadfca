"""Starts the processes that a machine's clients share, and gives the folder in which they meet."""

from __future__ import annotations

import os
import stat
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

from riffle._wire.errors import Unavailable

_LONGEST_FOLDER = 70  # the path of a Unix socket has at most 107 bytes


def runtime_folder() -> Path:
    """Only this user can enter it."""
    roots = (os.environ.get("XDG_RUNTIME_DIR", ""), tempfile.gettempdir(), "/tmp")
    folders = (Path(root, f"riffle-{os.getuid()}") for root in roots if root and os.access(root, os.W_OK))
    folder = next((folder for folder in folders if len(os.fsencode(folder)) <= _LONGEST_FOLDER), None)
    if folder is None:
        raise Unavailable("the private server needs a folder for its socket. Set XDG_RUNTIME_DIR to a short path.")
    folder.mkdir(mode=0o700, exist_ok=True)
    facts = folder.lstat()
    if not stat.S_ISDIR(facts.st_mode) or facts.st_uid != os.getuid() or facts.st_mode & 0o077:
        raise Unavailable(f"{folder} must be a folder that only you can enter. Remove it, or set XDG_RUNTIME_DIR.")
    return folder


def start_python(
    arguments: Sequence[str], environment: Mapping[str, str], log: IO[bytes], descriptors: Sequence[int] = ()
) -> None:
    """The program must fork and leave its work to the child. This waits for the parent, and so leaves no zombie."""
    subprocess.run(
        [sys.executable, "-P", *arguments],  # without -P, a nearby file such as this package's ray.py hides a library
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        env=environment,
        pass_fds=descriptors,
        start_new_session=True,  # Ctrl-C in one rank's terminal must not end what the others use
        check=False,
    )
