"""Runs a test where it can reach nothing but itself, and leaves no process behind."""

import functools
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support.tools import TOOLS, find_tool

ROOT = Path(__file__).resolve().parents[2]
_UNSHARE = ["unshare", "--net", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]
_INSIDE = "TEST_IS_ISOLATED"


def tool(name):
    found = shutil.which(name, path=TOOLS.parent / "deploy" / "bin") or find_tool(name)
    return str(found) if found else pytest.skip(f"{name} is missing. Run: tests/deploy/install-tools.sh")


def run(*command, **options):
    """The standard output of a command that must succeed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}\n{done.stderr}"
    return done.stdout


def wait_for(condition, what, seconds=400):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return found


def isolated(*tools):
    """Marks a test as slow, and runs it in a new pytest inside network, process and mount namespaces of its own."""

    def decorate(test):
        @functools.wraps(test)
        def wrapper(**fixtures):
            for name in ("unshare", "ip", *tools):
                tool(name)
            if os.environ.get(_INSIDE):
                run(tool("ip"), "link", "set", "lo", "up")
                return test(**fixtures)
            if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
                pytest.skip("making namespaces needs root")
            name = os.environ["PYTEST_CURRENT_TEST"].rpartition(" ")[0]
            environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
            # The shell is process 1, which must reap orphans.
            again = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-m", "pytest", "-q", "-m", "slow", name]
            assert "1 passed" in run(*_UNSHARE, *again, cwd=ROOT, env=environment | {_INSIDE: "1"})

        return pytest.mark.slow(pytest.mark.timeout(900)(wrapper))

    return decorate
