"""Namespaces of a run's own, in which it may drop packets and fill disks, and which end all its processes with it."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

_UNSHARE = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
_OUTER = "SOAK_OUTER_NAMESPACES"
_PATH = f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"
_RULES = """
table inet soak {
    set parted { type inet_service; }
    chain input { type filter hook input priority 0; tcp dport @parted drop; tcp sport @parted drop; }
}
"""


def _run(*command, **options):
    subprocess.run(command, check=True, capture_output=True, text=True, env=os.environ | {"PATH": _PATH}, **options)


def _namespaces():
    return [str(Path("/proc/self/ns", kind).readlink()) for kind in ("net", "mnt")]


def is_inside():
    return _OUTER in os.environ and not any(name in os.environ[_OUTER] for name in _namespaces())


@functools.cache
def obstacle():
    """Why no sandbox can be made here, or None."""
    if missing := [tool for tool in ("unshare", "ip", "nft", "mount") if not shutil.which(tool, path=_PATH)]:
        return f"{missing[0]} is not installed"
    try:
        _run(*_UNSHARE, "sh", "-c", "ip link set lo up && nft -f -", input=_RULES)
    except subprocess.CalledProcessError as error:
        return f"namespaces cannot be made ({error.stderr.strip()})"
    return None


def enter(module):
    """Starts `module` again in a sandbox, in place of this process. Returns None in there, or else the obstacle."""
    if not is_inside():
        if obstacle():
            return obstacle()
        # The shell stays as the first process of the namespace, to reap orphans.
        command = [*_UNSHARE, "sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-m", module, *sys.argv[1:]]
        os.execvpe(command[0], command, os.environ | {_OUTER: " ".join(_namespaces())})
    _run("ip", "link", "set", "lo", "up")
    _run("nft", "-f", "-", input=_RULES)
    return None


@contextlib.contextmanager
def dropping(ports):
    """No packet reaches or leaves these ports meanwhile."""
    assert is_inside()
    elements = f"element inet soak parted {{ {', '.join(map(str, ports))} }}"
    _run("nft", f"add {elements}")
    try:
        yield
    finally:
        _run("nft", f"delete {elements}")


@contextlib.contextmanager
def small_disk(folder, size):
    assert is_inside()
    _run("mount", "-t", "tmpfs", "-o", f"size={size}", "soak", folder)
    try:
        yield
    finally:
        _run("umount", "--lazy", folder)
