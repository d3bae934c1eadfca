"""What a run is given, and what it finds."""

import json
import operator
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import psutil

from benchmarks.loaders import Conversion, Loader, Tuning
from benchmarks.measuring import Measurement, Timing
from benchmarks.processes import Failed

_TESTS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


@dataclass(frozen=True)
class Figure:
    """One number, with its target if it has one."""

    name: str
    value: float
    test: Literal["at least", "at most", "under"] | None = None
    bound: float = 0.0
    detail: str = ""  # the measurements that the value comes from

    @property
    def met(self) -> bool | None:
        return None if self.test is None else bool(_TESTS[self.test](self.value, self.bound))

    def cells(self) -> list[str]:
        """Its name, value, target, verdict and detail, as text."""
        value = f"{self.value:,}" if isinstance(self.value, int) else f"{self.value:,.2f}"
        target = f"{self.test} {self.bound:g}" if self.test else ""
        return [self.name, value, target, {True: "met", False: "**missed**", None: ""}[self.met], self.detail]


@dataclass(frozen=True)
class Row:
    loader: Loader
    tuning: Tuning
    measurement: Measurement
    conversion: Conversion | None

    def record(self) -> dict[str, Any]:
        return {
            "workload": self.loader.workload,
            "name": self.loader.name,
            "kind": self.loader.kind,
            "rate": self.measurement.rate,
            "cpu_seconds_per_million": self.measurement.cpu_cost,
            **self.tuning._asdict(),
            **asdict(self.measurement),
            "conversion": self.conversion and asdict(self.conversion),
        }


@dataclass
class Run:
    """One command's results. They go to a file of its own as they come, so runs may overlap or be cut short."""

    work: Path  # keeps data, conversions and the peers' environment from one run to the next
    timing: Timing
    file: Path
    about: dict[str, Any]  # the command, the machine and the versions
    rows: dict[str, Row] = field(default_factory=dict)  # by the loader's key
    figures: dict[str, list[Figure]] = field(default_factory=dict)  # by scenario or target
    failures: dict[str, str] = field(default_factory=dict)  # by scenario or loader
    began: float = field(default_factory=time.monotonic)
    times_before: Any = field(default_factory=psutil.cpu_times)

    def stolen(self) -> float:
        """The share of the time that the cores were wanted for, which a virtual machine's host gave to others."""
        now, then = psutil.cpu_times(), self.times_before
        user, system, steal = (getattr(now, name) - getattr(then, name) for name in ("user", "system", "steal"))
        return steal and steal / (user + system + steal)

    def add(self, group: str, figure: Figure) -> None:
        self.figures.setdefault(group, []).append(figure)
        print(" | ".join(filter(None, figure.cells())), flush=True)
        self.save()

    def save(self) -> None:
        record = {
            **self.about,
            "seconds": time.monotonic() - self.began,
            "stolen": self.stolen(),
            "timing": asdict(self.timing),
            "rows": {key: row.record() for key, row in self.rows.items()},
            "figures": {group: [asdict(figure) for figure in figures] for group, figures in self.figures.items()},
            "failures": self.failures,
        }
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.file.with_suffix(".partial").write_text(json.dumps(record, indent=2) + "\n")
        self.file.with_suffix(".partial").replace(self.file)

    @contextmanager
    def attempt(self, name: str) -> Iterator[None]:
        """Records a failure instead of raising it, so that one broken part does not cost the whole run."""
        try:
            yield
        except Exception as error:
            self.failures[name] = str(error) if isinstance(error, Failed) else traceback.format_exc()
            print(f"FAILED {name}: {self.failures[name]}", file=sys.stderr)
            self.save()
