"""A program started by the benchmarks, and what it and its children use. Reads /proc, so it needs Linux."""

import os
import select
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.environment import ROOT


class Failed(Exception):
    """A loader, server or scenario did not do its job. The run reports it and goes on."""


class Usage(NamedTuple):
    """Of one process at one moment."""

    time: float
    memory: int  # its own bytes: resident private and shared memory, without mapped files
    threads: int


class Program:
    """Runs in a process group of its own, and is spoken to in lines."""

    def __init__(self, command: Sequence[object], environment: Mapping[str, str] | None = None) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the program)
        self._process = subprocess.Popen(
            [str(part) for part in command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,
            cwd=ROOT,
            env={**os.environ, **(environment or {})},
            start_new_session=True,
        )
        self.pid = self._process.pid

    def say(self, line: str) -> None:
        with suppress(BrokenPipeError):  # `listen` tells why it ended
            self._process.stdin.write(line.encode() + b"\n")

    def listen(self, seconds: float) -> str | None:
        """The next line of output, or None if none came in time."""
        if select.select([self._process.stdout], [], [], seconds)[0]:
            if line := self._process.stdout.readline():
                return line.decode().strip()
        elif self._process.poll() is None:
            return None
        raise self.failure("ended early")

    def finish(self) -> str:
        """Waits for its end, and returns its output."""
        try:
            output, _ = self._process.communicate()
            if self._process.returncode:
                raise self.failure(f"ended with status {self._process.returncode}")
            return output.decode()
        finally:
            self.close()

    def failure(self, what: str) -> Failed:
        self._log.seek(0)
        return Failed(f"{what}:\n{self._log.read().decode(errors='replace')[-3000:]}")

    def signal(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.pid, number)

    def close(self, *, terminate: bool = False) -> None:
        """Ends its input, gives it a moment to tidy up, and kills what is left of its group."""
        if self._log.closed:
            return
        self.signal(signal.SIGCONT)
        self._process.stdin.close()
        if terminate:
            self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        self.signal(signal.SIGKILL)
        self._process.wait()
        self._process.stdout.close()
        self._log.close()

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(self.pid)
            return [parent, *parent.children(recursive=True)]
        return []

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
        return total

    def memory_bytes(self) -> int:
        """Private and shared memory, without mapped files. A page that several processes map counts in part."""
        return self._sum_of("smaps_rollup", "Pss_Anon", "Pss_Shmem")

    def resident_bytes(self) -> int:
        """As `memory_bytes`, but every page counts in full. Asking costs next to nothing."""
        return self._sum_of("status", "RssAnon", "RssShmem")

    def _sum_of(self, file: str, *fields: str) -> int:
        kibibytes = 0
        for process in self._family():
            with suppress(FileNotFoundError, ProcessLookupError):
                lines = Path(f"/proc/{process.pid}/{file}").read_text().splitlines()
                kibibytes += sum(int(line.split()[1]) for line in lines if line.startswith(fields))
        return kibibytes * 1024

    def usage(self) -> Usage:
        """Leaves out children, and is cheap enough to ask for many times a second."""
        fields = dict(line.split(":", 1) for line in Path(f"/proc/{self.pid}/status").read_text().splitlines())
        if "RssAnon" not in fields:
            raise self.failure("ended early")
        kibibytes = sum(int(fields[name].split()[0]) for name in ("RssAnon", "RssShmem"))
        return Usage(time.monotonic(), kibibytes * 1024, int(fields["Threads"]))

    @contextmanager
    def watched(self, interval: float = 0.02) -> Iterator[list[Usage]]:
        """A list to which its usage is added every `interval` seconds, until the block ends."""
        history, done = [self.usage()], threading.Event()

        def watch() -> None:
            with suppress(Failed):  # the last look, below, says so
                while not done.wait(interval):
                    history.append(self.usage())

        thread = threading.Thread(target=watch)
        thread.start()
        try:
            yield history
        finally:
            done.set()
            thread.join()
        history.append(self.usage())

    def bytes_read(self) -> int:
        """What it got from read calls, whether or not the page cache had it."""
        return sum(process.io_counters().read_chars for process in self._family())


def peak_gibibytes(history: Sequence[Usage]) -> float:
    return max(usage.memory for usage in history) / 2**30
