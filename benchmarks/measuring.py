"""Measures loaders, each in a process of its own, in interleaved rounds.

Starting a peer takes longer than measuring it. So a loader starts once, and between its rounds all its processes are
stopped: it can neither take time from the others nor work ahead.
"""

import json
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any, Self

from benchmarks.processes import Program
from benchmarks.servers import Setup, serve

PATIENCE_SECONDS = 180
MEMORY_SAMPLE_SECONDS = 0.5
MEMORY_GROWTH = 1.02  # a full count stalls a large process, so in a round it waits until memory has grown so much


@dataclass(frozen=True)
class Timing:
    rounds: int = 3
    warm_up: float = 1.5  # seconds after the first batch. Later rounds go on from a warm state, and take a third of it
    seconds: float = 4.0

    def halved(self) -> "Timing":
        """For loops that are steady from their start."""
        return Timing(self.rounds, self.warm_up / 2, self.seconds / 2)


@dataclass(frozen=True)
class Contender:
    """What `benchmarks.consumer` is to run."""

    function: str  # "module:name" of a generator
    arguments: Mapping[str, Any]
    workload: str = ""
    python: Path = Path(sys.executable)
    setup: Setup | None = None  # a Riffle server to start first; the function gets its address as `server`
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass
class Measurement:
    first_batch_seconds: float = 0.0  # from the start of the first process, which is the server if there is one
    rates: list[float] = field(default_factory=list)  # samples a second, in each round
    cpu_costs: list[float] = field(default_factory=list)  # CPU seconds of all processes for a million samples
    loop_cpu_costs: list[float] = field(default_factory=list)  # the same without the server
    peak_bytes: int = 0  # of all processes
    server_peak_bytes: int = 0

    @property
    def rate(self) -> float:
        return median(self.rates)

    @property
    def cpu_cost(self) -> float:
        return median(self.cpu_costs)


class Trial:
    """A contender that has started and given its first batch."""

    def __init__(self, contender: Contender) -> None:
        self.measurement = Measurement()
        self._servers: list[Program] = []
        self._most_resident = 0
        started, arguments = time.monotonic(), dict(contender.arguments)
        with ExitStack() as stack:
            if contender.setup:
                server = stack.enter_context(serve(contender.setup))
                arguments["server"] = server.address
                self._servers.append(server.program)
            task = [contender.function, json.dumps(arguments, default=str), contender.workload]
            self._consumer = Program([contender.python, "-m", "benchmarks.consumer", *task], contender.environment)
            stack.callback(self._consumer.close)
            self._programs = [self._consumer, *self._servers]
            self.measurement.first_batch_seconds = self._report()["time"] - started
            self._signal(signal.SIGSTOP)
            stack.callback(self._signal, signal.SIGCONT)
            self.close = stack.pop_all().close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run_round(self, timing: Timing) -> None:
        self._signal(signal.SIGCONT)
        self._consumer.say(json.dumps([timing.warm_up / (3 if self.measurement.rates else 1), timing.seconds]))
        start, cpu_before = self._report(), self._cpu_seconds()
        end, cpu_after = self._report(), self._cpu_seconds()
        self._signal(signal.SIGSTOP)
        self._sample_memory(in_full=True)
        self.measurement.rates.append(end["samples"] / (end["time"] - start["time"]))
        costs = [(after - before) / end["samples"] * 1e6 for before, after in zip(cpu_before, cpu_after, strict=True)]
        self.measurement.cpu_costs.append(sum(costs))
        self.measurement.loop_cpu_costs.append(costs[0])

    def _signal(self, number: signal.Signals) -> None:
        for program in self._programs:
            program.signal(number)

    def _cpu_seconds(self) -> list[float]:
        return [program.cpu_seconds() for program in self._programs]

    def _report(self) -> dict[str, float]:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (line := self._consumer.listen(MEMORY_SAMPLE_SECONDS)) is None:
            self._sample_memory()
            if time.monotonic() > deadline:
                raise self._consumer.failure(f"silent for {PATIENCE_SECONDS} s")
        return json.loads(line)

    def _sample_memory(self, in_full: bool = False) -> None:
        servers, seen = sum(server.resident_bytes() for server in self._servers), self.measurement
        seen.server_peak_bytes = max(seen.server_peak_bytes, servers)
        resident = servers + self._consumer.resident_bytes()
        if in_full or resident > MEMORY_GROWTH * self._most_resident:
            self._most_resident = max(self._most_resident, resident)
            seen.peak_bytes = max(seen.peak_bytes, sum(program.memory_bytes() for program in self._programs))


def measure(contenders: Sequence[Contender], timing: Timing) -> list[Measurement]:
    with ExitStack() as stack:
        trials = [stack.enter_context(Trial(contender)) for contender in contenders]
        for _ in range(timing.rounds):
            for trial in trials:
                trial.run_round(timing)
        return [trial.measurement for trial in trials]


def first_batch_seconds(contender: Contender) -> float:
    with Trial(contender) as trial:
        return trial.measurement.first_batch_seconds


def warm_page_cache(*folders: Path) -> None:
    buffer = bytearray(1 << 22)
    for path in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
