"""Starts the demo's server and ranks as real processes, and leaves none behind."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import riffle
from riffle_server.service.state import Resources

Sample = tuple[str, str]  # its source, and a digest of its values


class Run(NamedTuple):
    samples: list[Sample]  # step by step, and within a step rank by rank
    steps: int
    checkpoint: str  # rank 0's, after the last step


class Processes:
    """They run in `folder`, and write their logs there. Closing kills them, and more can be started afterwards."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._running: dict[subprocess.Popen[str], Path] = {}  # with their logs

    def serve(self, recipe: Path, resources: Resources) -> str:
        """Starts a server, and returns its address."""
        flags = {"state": resources.state, "cache": resources.cache, "memory": f"{resources.memory}B"}
        flags |= {"disk": f"{resources.disk}B", "listen": "127.0.0.1:0"}
        server = self._start("replica", str(recipe), *(f"--{name}={value}" for name, value in flags.items()))
        return self._line_from(server).removeprefix("listening on ").strip()

    def train(self, ranks: int, samples: int, **stream_arguments: Any) -> Run:
        """Starts ranks, and keeps them in step, as an all-reduce would, until they have had that many samples."""
        arguments = (json.dumps(stream_arguments | {"rank": rank, "world_size": ranks}) for rank in range(ranks))
        job = [self._start("rehearsal.rank", each) for each in arguments]
        received: list[Sample] = []
        steps, checkpoint = 0, ""
        while len(received) < samples:
            reports = list(self._step(job))
            received += [(source, digest) for report in reports for source, digest in report["samples"]]
            steps, checkpoint = steps + 1, reports[0]["checkpoint"]
        return Run(received, steps, checkpoint)

    def close(self) -> None:
        with _uninterrupted():
            for process in self._running:
                process.kill()
            while self._running:
                with contextlib.suppress(BrokenPipeError), self._running.popitem()[0]:
                    pass  # leaving closes its pipes and waits for it

    def _step(self, job: list[subprocess.Popen[str]]) -> Iterator[dict[str, Any]]:
        for rank in job:
            report = json.loads(self._line_from(rank))
            if "error" in report:
                raise getattr(riffle, report["error"])(report["message"])
            with contextlib.suppress(BrokenPipeError):  # its next line tells why
                print(file=rank.stdin, flush=True)
            yield report

    def _start(self, program: str, *arguments: str) -> subprocess.Popen[str]:
        log = self._folder / f"{len(self._running)}.log"
        with log.open("wb") as errors, _uninterrupted():
            process = subprocess.Popen(
                [sys.executable, "-m", f"riffle_server.cli.{program}", *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
                cwd=self._folder,
                env={name: value for name, value in os.environ.items() if not name.startswith("RIFFLE_")},
            )
            self._running[process] = log
        return process

    def _line_from(self, process: subprocess.Popen[str]) -> str:
        line = process.stdout.readline() if process.stdout else ""
        if not line.endswith("\n"):
            status, log = process.wait(), self._running[process].read_text(errors="replace")
            raise riffle.RiffleError(f"a process of the demo ended early, with status {status}.\n{log[-2000:]}".strip())
        return line


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back until the end, so that no process is left half started or half ended."""
    held: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            signal.raise_signal(signal.SIGINT)
